"""What a batch gets of the attributes that have a row neither for each node nor for each edge."""

import re
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_scalegnn.batch.guards import GraphIdArray, GraphIdList, GraphIds, GraphRows, Renumbered, Unusable
from lightning_scalegnn.graph import Graph, Kind, StoreKey, ends, ids_of, labels_name
from lightning_scalegnn.graph.oddities import wrong_length
from lightning_scalegnn.graph.values import AddOnLayout, Sparse, is_ids, length_of, rows_of
from lightning_scalegnn.sampling import LocalBatch
from lightning_scalegnn.sampling.like_training import SeedNodes

_NAMES_NODES = re.compile(r"(train|val|test|split|node).*(idx|index|indices|ids|nodes)")
_HELD_OUT = ("val_mask", "test_mask")
_WHOLE_GRAPH = "or train on the whole graph with `batch_size=None` and no `num_neighbors`."


class Others:
    """Those of one type. They arrive whole, unless that would give a step rows or ids that are not the batch's.

    Args:
        copied: Makes the batch's own copy of a value.
        num_edges: The batch's, of this type.
    """

    def __init__(
        self, local: LocalBatch, key: StoreKey, graph: Graph, copied: Callable[[Any], Any], num_edges: int | None
    ) -> None:
        self._local = local
        self._key = key
        self._graph = graph
        self._copied = copied
        self._num_edges = num_edges
        source, target = ends(key)
        sources = local.nodes[source].partition
        targets = local.nodes[target].partition
        self._partitions = [sources, targets]
        self._is_renumbered = not (sources.is_in_id_order and targets.is_in_id_order)
        self._is_sampled = not (sources.is_whole and targets.is_whole)
        self._is_of_hops = self._is_sampled and sources.is_in_hop_order

    def refused(self, name: str) -> Unusable | None:
        """The stand-in for an attribute of any kind that is of no use in this batch."""
        kind, value, _ = self._graph.attributes[name]
        is_edge_list = "index" in name and getattr(value, "ndim", 0) == 2 and not isinstance(self._key, str)
        if self._is_of_hops and (kind is Kind.MATRIX or (kind is Kind.OTHER and self._is_of_faces(name))):
            message: str | None = f"`{name}` cannot follow neighbourhoods. Train without `num_neighbors`."
            value = value if kind is Kind.OTHER else value.attributes["adj_t"].value
        elif kind is Kind.NODE and name in _HELD_OUT and (scored := self._other_scored_split(name)) is not None:
            message = (
                f"`{name}` would select mere neighbours, with too few hops of their own: the model needs batches like "
                f"training's, and this one is the neighbourhood of some nodes of `{scored}`. Score each split in its "
                "own step. If the mask is only an input, pass training's fan-outs as `eval_num_neighbors`."
            )
        elif kind is Kind.EDGE and self._sorts_entries():
            message = (
                f"`{name}` is in the order of the entries of `adj_t`, a `torch_sparse.SparseTensor`, which is sorted "
                "anew when the seeds come first. Make it that matrix's values, or give the graph an `edge_index`."
            )
        elif self._is_renumbered and is_edge_list:
            message = (
                f"`{name}` holds node ids, which a sample or `seeds_first` would renumber, and only `edge_index`, "
                "`face` and `edge_label_index` are renumbered with them. Rename it to end in `_edge_label_index`, "
                f"{_WHOLE_GRAPH}"
            )
        else:
            message = self._fault(name) if kind is Kind.OTHER else None
        if message is None:
            return None
        dtype = value.dtype if isinstance(value, Tensor) else torch.get_default_dtype()
        return Unusable(value.shape if hasattr(value, "shape") else (len(value),), dtype, message)

    def value(self, name: str, is_sharded: bool) -> object:
        _, value, dim = self._graph.attributes[name]
        if self._is_renumbered and self._is_of_faces(name) and self._faces is not None:
            kept, face = self._faces
            if name == "face":
                return self._copied(face)
            value = value.index_select(dim, kept) if isinstance(value, Tensor) else rows_of(value, kept, dim)
        value = self._copied(value.tensor if isinstance(value, Sparse) else value)
        are_edges = self._is_sampled and self._num_edges is not None and "edge" in name
        return guarded(self._local, name, value, [self._num_edges or 0] if are_edges else [], is_sharded)

    def _sorts_entries(self) -> bool:
        return isinstance(self._graph.sparse_layout, AddOnLayout) and not self._local.edges[self._key].keeps_order

    def _other_scored_split(self, name: str) -> str | None:
        """The mask of the split whose neighbourhoods evaluation took unasked, if `name` is of another held-out one."""
        nodes = self._local.nodes[ends(self._key)[1]]
        if isinstance(nodes, SeedNodes) and name != nodes.mask:
            return nodes.mask
        return None

    def _fault(self, name: str) -> str | None:
        _, value, dim = self._graph.attributes[name]
        length = length_of(value, dim) if isinstance(value, Tensor | np.ndarray | Sparse) else None
        if self._is_renumbered and isinstance(value, Sparse) and self._graph.num_nodes in value.shape[:2]:
            return (
                f"`{name}` is a sparse tensor of shape {list(value.shape)}, which cannot follow a sample or "
                f"`seeds_first`. Give it the layout COO or CSR and a row for each node, {_WHOLE_GRAPH}"
            )
        if length is not None and length > 1 and not self._is_of_faces(name):
            for (edge_type, pairs_name), pairs in self._local.pairs.items():
                is_cut = self._is_sampled or pairs.drawn is not None
                if edge_type == self._key and is_cut and length == pairs.graph.num_edges:
                    return _unnamed(name, length, "pair", labels_name(pairs_name))
            face = self._graph.tensor("face")
            if self._is_sampled and face is not None and face.ndim == 2 and length == face.size(1):
                return _unnamed(name, length, "face", "face")
        return wrong_length(self._graph, self._key, name) if self._is_sampled else None

    def _is_of_faces(self, name: str) -> bool:
        _, value, dim = self._graph.attributes[name]
        face = self._graph.tensor("face")
        if face is None or face.ndim != 2 or not is_ids(face) or isinstance(self._key, tuple):
            return False
        return name == "face" or (name.startswith("face_") and length_of(value, dim) == face.size(1))

    @cached_property
    def _faces(self) -> tuple[Tensor, Tensor] | None:
        """Which faces have all their corners in the batch, and those corners' rows. `None` if they name no nodes."""
        face, partition, num_nodes = (
            self._graph.attributes["face"].value,
            self._partitions[0].on_host,
            self._graph.num_nodes,
        )
        if face.numel() and not 0 <= face.min() <= face.max() < num_nodes:
            return None
        rows = torch.full((num_nodes,), -1, device="cpu")
        rows[ids_of(partition.all_slots, num_nodes)] = partition.positions(torch.arange(partition.num_nodes))
        corners = rows[face]
        kept = (corners >= 0).all(0).nonzero()[:, 0]
        return kept, corners[:, kept].to(face.dtype)


def guarded(local: LocalBatch, name: str, value: Any, edge_counts: list[int], is_sharded: bool) -> object:
    """`value`, with whatever may be an index list in it refusing to index the rows that the batch has renumbered."""
    partitions = [nodes.partition for nodes in local.nodes.values() if not nodes.partition.is_in_id_order]
    if not partitions:
        return value
    if type(value) is dict:
        return {key: guarded(local, f"{name}[{key!r}]", item, edge_counts, is_sharded) for key, item in value.items()}
    if type(value) in (list, tuple) and value and isinstance(value[0], Tensor | Mapping):
        items = (guarded(local, f"{name}[{at}]", item, edge_counts, is_sharded) for at, item in enumerate(value))
        return type(value)(items)
    if _is_plain_index_list(value) and _NAMES_NODES.search(name):
        ids = value.view(GraphIdArray) if isinstance(value, np.ndarray) else GraphIdList(value)
        ids.attribute = name
        return ids
    node_counts = [partition.num_nodes for partition in partitions]
    may_have_rows = isinstance(value, Tensor) and any(size in node_counts for size in value.shape[:2])
    if local.is_whole and may_have_rows and not is_ids(value):
        return GraphRows.of(value, name)
    if not is_ids(value):
        return value
    return GraphIds.of(value, name, Renumbered(node_counts, edge_counts, is_sharded, local.is_whole))


def may_hold_ids(name: str, value: Any) -> bool:
    """Whether it is or has a tensor, an array or an index list, which are all that `guarded` might replace."""
    if isinstance(value, Tensor | np.ndarray):
        return True
    if type(value) is dict:
        items = ((key, item) for key, item in value.items() if not isinstance(item, int | float | str))
        return any(may_hold_ids(f"{name}[{key!r}]", item) for key, item in items)
    if type(value) in (list, tuple) and value and isinstance(value[0], Tensor | Mapping):
        return any(may_hold_ids(name, item) for item in value)
    return _NAMES_NODES.search(name) is not None and _is_plain_index_list(value)


def _is_plain_index_list(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind == "i"
    return isinstance(value, list) and len(value) > 0 and all(type(item) is int for item in value)


def _unnamed(name: str, length: int, unit: str, prefix: str) -> str:
    return (
        f"`{name}` has length {length}, a row for each {unit}, and this batch has only some of the {unit}s. Rename it "
        f"to `{prefix}_{name}`, which follows them, {_WHOLE_GRAPH}"
    )
