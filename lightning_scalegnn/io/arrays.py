"""A source over arrays that can be sliced, whether they are in memory or mapped."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_scalegnn.graph import validation
from lightning_scalegnn.graph.attributes import offsets_name
from lightning_scalegnn.io.source import Source

RUN_VALUES = 4 << 20


@dataclass
class ArraySource(Source):
    """A source that knows more than its streams tell.

    Attributes:
        constants: Attributes of the whole graph: small tensors, or values that JSON holds.
        order: The attributes' order in a batch.
        added_edges: How many of the edges are reverses that the files did not list.
    """

    constants: dict[str, Any] = field(default_factory=dict)
    order: list[str] = field(default_factory=list)
    added_edges: int = 0


class Lazy(NamedTuple):
    """An array whose rows become a tensor only when they are asked for."""

    shape: tuple[int, ...]
    rows: Callable[[int, int], Tensor]


def lazy(array: Tensor | np.ndarray, dtype: Any = None) -> Lazy:
    """A tensor as it is, or a NumPy array in any order and byte order, cast to the NumPy `dtype`."""
    if isinstance(array, Tensor):
        return Lazy(tuple(array.shape), lambda start, stop: array[start:stop])
    dtype = dtype or array.dtype.newbyteorder("=")
    return Lazy(array.shape, lambda start, stop: torch.from_numpy(np.array(array[start:stop], dtype, order="C")))


def ranges(*shapes: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """Runs over arrays of one length. Empty arrays get one empty run, which tells their dtypes."""
    length, step = shapes[0][0], max(1, RUN_VALUES // (1 + sum(math.prod(shape[1:]) for shape in shapes)))
    return ((start, min(start + step, length)) for start in range(0, max(length, 1), step))


def parts(array: np.ndarray) -> Iterator[np.ndarray]:
    return (array[start:stop] for start, stop in ranges(array.shape))


def runs(arrays: Mapping[str, Lazy]) -> Iterator[dict[str, Tensor]]:
    """A source's stream. Here `edge_index` has a row for each edge, like any other array."""
    for start, stop in ranges(*(array.shape for array in arrays.values())) if arrays else ():
        run = {name: array.rows(start, stop) for name, array in arrays.items()}
        yield {name: rows.t() if name == "edge_index" else rows for name, rows in run.items()}


def list_runs(name: str, values: Lazy, offsets: Lazy, num_nodes: int) -> Iterator[tuple[str, Tensor, Tensor]]:
    """A source's stream of lists, from `EmbeddingBag`'s form. A long list may take several runs."""
    total = values.shape[0]
    validation.check_length(offsets_name(name), offsets.shape[0], num_nodes, "node")
    for start, stop in ranges(offsets.shape):
        bounds = offsets.rows(start, stop + 1).long()
        bounds = torch.cat([bounds, torch.tensor([total])]) if stop == num_nodes else bounds.contiguous()
        first, last = int(bounds[0]), int(bounds[-1])
        if (start == 0 and first != 0) or last > total or (bounds.diff() < 0).any():
            raise ValueError(
                f"`{offsets_name(name)}` must say where each node's list starts in `{name}`, as for `EmbeddingBag`: "
                f"from 0, never falling, and at most {total}. For lengths, use `lengths.cumsum(0) - lengths`."
            )
        for low, high in ranges((last - first,)):
            nodes = start + torch.searchsorted(bounds, torch.arange(first + low, first + high), right=True) - 1
            yield name, values.rows(first + low, first + high).long(), nodes
