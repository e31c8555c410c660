"""Tells what each attribute runs over, so that a graph in memory and its store agree on it."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import is_torch_sparse_tensor, to_edge_index

from lightning_scalegnn.graph.attributes import Attribute, Kind, is_pairs_name, labels_name, offsets_name
from lightning_scalegnn.graph.validation import check_length

NODE_NAMES = frozenset({"x", "y", "pos", "node_type", "train_mask", "val_mask", "test_mask"})
EDGE_NAMES = frozenset({"edge_weight", "edge_attr", "edge_type"})


def classify(
    values: Mapping[str, object],
    num_nodes: int,
    num_edges: int,
    only: Kind | None,
    nest: Callable[[str, Kind], object],
    data: Data | None = None,
    check: bool = True,
) -> dict[str, Attribute]:
    """By length, as in PyG. It reads shapes and dtypes but no entries, so `values` may be meta tensors.

    Args:
        only: For one type of a typed graph, what its attributes may run over.
        nest: Makes the value of the pairs or the lists of that name, which takes in their labels or offsets.
        data: Its `__cat_dim__` tells which dim of an attribute to measure.
        check: If off, nothing is refused, and pairs or lists that do not fit are ordinary attributes.
    """
    nested, inside = {}, set()
    for name, value in values.items():
        offsets = values.get(offsets_name(name))
        with nullcontext() if check else suppress(TypeError, ValueError):
            if only is not Kind.NODE and is_pairs_name(name):
                nested[name] = Attribute(Kind.PAIRS, nest(name, Kind.PAIRS))
                inside.add(labels_name(name))
            elif only is not Kind.EDGE and _is_flat_ids(offsets) and _is_flat_ids(value):
                check_length(offsets_name(name), length_of(offsets), num_nodes, "node")
                nested[name] = Attribute(Kind.LISTS, nest(name, Kind.LISTS))
                inside.add(offsets_name(name))

    cat_dim = (data if isinstance(data, Data) else Data()).__cat_dim__

    def by_length(name: str, value: object) -> Attribute:
        if name == "edge_index":  # The adjacency replaces it, at half its size.
            return Attribute(Kind.EDGE_INDEX, None)
        ndim = getattr(value, "ndim", 0)
        dim = (cat_dim(name, value) or 0) % ndim if ndim else 0
        length = length_of(value, dim)
        fits_nodes = length == num_nodes and only is not Kind.EDGE
        fits_edges = length == num_edges and only is not Kind.NODE
        # The name settles a graph with as many edges as nodes.
        is_of_edges = fits_edges and (not fits_nodes or "edge" in name or name == "e_id")
        is_node_mask = name.endswith("_mask") and "edge" not in name and not is_of_edges
        if check and only is not Kind.EDGE and (name in NODE_NAMES or is_node_mask):
            check_length(name, length, num_nodes, "node")
        if check and name in EDGE_NAMES:
            check_length(name, length, num_edges, "edge")
        if is_of_edges:
            return Attribute(Kind.EDGE, value, dim)
        return Attribute(Kind.NODE if fits_nodes else Kind.OTHER, value, dim)

    return {name: nested.get(name) or by_length(name, value) for name, value in values.items() if name not in inside}


def length_of(value: object, dim: int = 0) -> int | None:
    if isinstance(value, Tensor | np.ndarray):
        return value.shape[dim] if value.ndim else None
    return len(value) if isinstance(value, list | tuple) else None


def _is_flat_ids(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 1 and value.dtype in (torch.int32, torch.int64)


def stated_num_nodes(values: Mapping[str, Any]) -> int | None:
    """The number of nodes, unless only the edges can tell it."""
    if values.get("num_nodes") is not None:
        return int(values["num_nodes"])
    sized = (values[name] for name in ("x", "pos", "y", "train_mask") if getattr(values.get(name), "ndim", 0))
    return next(map(len, sized), None)


def edges_of_adj_t(values: Mapping[str, Any], sizes: tuple[int, int] | None) -> tuple[Tensor, Tensor]:
    """The `edge_index` and the entries of a graph's `adj_t`. Without `sizes` it must be square."""
    adj_t = values["adj_t"]
    if "edge_index" in values:
        raise ValueError("The graph has both `edge_index` and `adj_t`. Delete the one that the module does not use.")
    if not is_torch_sparse_tensor(adj_t) or adj_t.shape[:2] != (sizes[::-1] if sizes else (adj_t.size(0),) * 2):
        raise TypeError(
            "`adj_t` must be a sparse tensor with a row for each target and a column for each source. Build it with "
            "`ToSparseTensor(layout=torch.sparse_csr)`."
        )
    positions, entries = to_edge_index(adj_t.coalesce() if adj_t.is_sparse else adj_t)
    return positions.flip(0), entries
