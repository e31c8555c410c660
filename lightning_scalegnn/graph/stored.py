"""A graph that stays in its store: a rank reads the pages of its own rows and blocks, and no others."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from lightning_scalegnn.graph import validation
from lightning_scalegnn.graph.attributes import Attribute, Kind
from lightning_scalegnn.graph.graph import Graph
from lightning_scalegnn.graph.ownership import slots_of
from lightning_scalegnn.graph.pairs import nest_pair_attributes
from lightning_scalegnn.graph.store import Store
from lightning_scalegnn.graph.typed import AnyGraph, TypedGraph, splits_by_type
from scalegnn_kernels import Csr


class StoredGraph(Graph):
    """`splits` are masks or index lists that replace the store's own masks."""

    def __init__(self, store: Store, splits: Mapping[str, object] | None = None) -> None:
        super().__init__(Csr(store.indptr, store.indices, store.num_sources), store.edge_ids)
        self.store, self._splits = store, splits
        self.has_loops, self.class_names = store.has_loops, store.class_names
        self.attributes = dict(store.attributes)
        for name, (kind, value, _) in store.attributes.items():
            if kind is Kind.PAIRS:
                self.attributes[name] = Attribute(kind, StoredGraph(value))
        nest_pair_attributes(self, is_as_given=False)
        for name, mask in validation.split_masks(splits, self.num_nodes).items():
            ids, *columns = mask.nonzero(as_tuple=True)  # A mask may have a column for each of several splits.
            by_slot = torch.zeros_like(mask)
            by_slot[slots_of(ids.contiguous(), self.num_nodes), *columns] = True
            self.attributes[name] = Attribute(Kind.NODE, by_slot)

    def __reduce__(self) -> tuple[object, ...]:
        """A spawned rank maps the files again, rather than receive a copy of them."""
        return StoredGraph, (self.store, self._splits)

    def edge_rows(self, entries: Tensor) -> Tensor:
        return entries

    def slots_where(self, mask: Tensor) -> Tensor:
        return mask.nonzero()[:, 0]

    def original_ids(self, slots: Tensor) -> np.ndarray | pa.Array:
        ids = self.store.original_ids(slots)
        return super().original_ids(slots) if ids is None else ids

    def widened(self, values: Tensor) -> Tensor:
        """16 bits are a way to store features. The module gets what its float32 weights can take."""
        return values.float() if values.dtype in (torch.float16, torch.bfloat16) else values


def in_store(store: Store, splits: Mapping[str, object] | None = None) -> AnyGraph:
    if not store.nodes:
        return StoredGraph(store, splits)
    by_type = splits_by_type(splits, store.nodes)
    return TypedGraph(
        {node_type: StoredGraph(part, by_type[node_type]) for node_type, part in store.nodes.items()},
        {edge_type: StoredGraph(part) for edge_type, part in store.relations.items()},
        {name: attribute.value for name, attribute in store.attributes.items()},
    )
