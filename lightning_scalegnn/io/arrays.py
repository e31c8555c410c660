"""Streams over arrays that can be sliced, whether they are in memory or mapped."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from lightning_scalegnn.graph import validation

RUN_VALUES = 4 << 20


class Lazy(NamedTuple):
    """An array whose rows become a tensor only when they are asked for."""

    shape: tuple[int, ...]
    rows: Callable[[int, int], Tensor]

    def meta(self) -> Tensor:
        """A tensor with this shape and dtype, and no memory."""
        return torch.empty(self.shape, dtype=self.rows(0, 0).dtype, device="meta")


def lazy(array: Tensor | np.ndarray, dtype: DTypeLike | None = None) -> Lazy:
    """A tensor as it is, or a NumPy array in any order and byte order, cast to the NumPy `dtype`."""
    if isinstance(array, Tensor):
        return Lazy(tuple(array.shape), lambda start, stop: array[start:stop])
    dtype = dtype or array.dtype.newbyteorder("=")
    return Lazy(array.shape, lambda start, stop: torch.from_numpy(np.array(array[start:stop], dtype, order="C")))


def ranges(*shapes: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """Runs over arrays of one length. Empty arrays get one empty run, which tells their dtypes."""
    length, step = shapes[0][0], max(1, RUN_VALUES // (1 + sum(math.prod(shape[1:]) for shape in shapes)))
    return ((start, min(start + step, length)) for start in range(0, max(length, 1), step))


def chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    return (array[start:stop] for start, stop in ranges(array.shape))


def runs(arrays: Mapping[str, Lazy]) -> Iterator[dict[str, Tensor]]:
    """A source's stream. Here `edge_index` has a row for each edge, like any other array."""
    if not arrays:
        return
    for start, stop in ranges(*(array.shape for array in arrays.values())):
        run = {name: array.rows(start, stop) for name, array in arrays.items()}
        yield {name: rows.t() if name == "edge_index" else rows for name, rows in run.items()}


def list_runs(name: str, values: Lazy, offsets: Lazy) -> Iterator[tuple[str, Tensor, Tensor]]:
    """A source's stream of lists, from `EmbeddingBag`'s form. A long list may take several runs."""
    total, num_nodes = values.shape[0], offsets.shape[0]
    for start, stop in ranges(offsets.shape):
        bounds = offsets.rows(start, stop + 1).long()
        bounds = torch.cat([bounds, torch.tensor([total])]) if stop == num_nodes else bounds.contiguous()
        validation.check_list_bounds(name, bounds, total, is_first=start == 0)
        first, last = int(bounds[0]), int(bounds[-1])
        for low, high in ranges((last - first,)):
            nodes = start + torch.searchsorted(bounds, torch.arange(first + low, first + high), right=True) - 1
            yield name, values.rows(first + low, first + high).long(), nodes
