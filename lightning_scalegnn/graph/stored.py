"""A graph that stays in its store: a rank reads the pages of its own rows and blocks, and no others."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, cast

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from lightning_scalegnn.graph import validation
from lightning_scalegnn.graph.attributes import Attribute, Kind
from lightning_scalegnn.graph.columns import Columns, Match
from lightning_scalegnn.graph.graph import Graph
from lightning_scalegnn.graph.lookup import reciprocity
from lightning_scalegnn.graph.ownership import slots_of
from lightning_scalegnn.graph.pairs import nest_pair_attributes
from lightning_scalegnn.graph.statistics import Statistics, statistics_of
from lightning_scalegnn.graph.store import Store
from lightning_scalegnn.graph.typed import AnyGraph, TypedGraph, splits_by_type
from scalegnn_kernels import Csr

_PROBED_EDGES = 256  # Each costs every rank a read from the disk.


class StoredGraph(Graph):
    """`splits` are masks or index lists that replace the store's own masks. `columns` are the ones to serve."""

    def __init__(
        self, store: Store, splits: Mapping[str, object] | None = None, columns: Columns | None = None
    ) -> None:
        super().__init__(Csr(store.indptr, store.indices, store.num_sources), store.edge_ids)
        self.store, self._splits = store, splits
        self.has_loops, self.class_names = store.has_loops, store.class_names
        self.attributes, self.conversion = dict(store.attributes), store.conversion
        self.columns, self._recorded = columns or store.columns, store.manifest.get("statistics")
        self.has_gaps = bool(self._recorded and self._recorded["has_gaps"])
        self._match = Match(store.columns, columns) if store.columns and columns and columns != store.columns else None
        for name, positions in self._match.positions.items() if self._match else ():
            if len(positions):  # It has the right shape. The values come from `take`.
                self.attributes[name] = Attribute(Kind.NODE, store.attributes[name].value[:, : len(positions)])
            else:
                self.attributes.pop(name, None)
        if self._match and "x" not in self.attributes:  # as in a store that has none
            self.attributes["num_nodes"] = Attribute(Kind.OTHER, self.num_nodes)
        for name, (kind, value, _) in store.attributes.items():
            if kind is Kind.PAIRS:
                self.attributes[name] = Attribute(kind, StoredGraph(value))
        nest_pair_attributes(self, is_as_given=False)
        for name, mask in validation.split_masks(splits, self.num_nodes).items():
            ids, *others = mask.nonzero(as_tuple=True)  # A mask may have a column for each of several splits.
            by_slot = torch.zeros_like(mask)
            by_slot[slots_of(ids.contiguous(), self.num_nodes), *others] = True
            self.attributes[name] = Attribute(Kind.NODE, by_slot)

    def __reduce__(self) -> tuple[object, ...]:
        """A spawned rank maps the files again, rather than receive a copy of them."""
        return StoredGraph, (self.store, self._splits, self.columns)

    def with_columns(self, columns: Columns) -> "StoredGraph":
        return StoredGraph(self.store, self._splits, columns)

    def has_replaced(self, split: str) -> bool:
        """Whether the user named other nodes for it than the store's."""
        return (self._splits or {}).get(split) is not None

    @cached_property
    def reciprocity(self) -> float:
        return reciprocity(self, _PROBED_EDGES)

    def take_as_held(self, name: str, rows: Tensor, is_pinned: bool = False) -> Tensor:
        if self._match is None or name not in self._match.positions:
            return super().take_as_held(name, rows, is_pinned)
        values = self._match.apply(name, self.store.attributes[name].value.index_select(0, rows))
        return values.pin_memory() if is_pinned else values

    def statistics(self, name: str, mask: Tensor | None) -> Statistics:
        if name != "x":
            return super().statistics(name, mask)
        stored: Any = self._recorded
        if stored is None or mask is not self._recorded_mask():
            stored = statistics_of(self.store.attributes["x"].value.reshape(self.num_nodes, -1), mask)
        positions = self._match.positions["x"].tolist() if self._match else range(len(stored["mean"]))
        served = {key: [stored[key][position] for position in positions] for key in Statistics.__annotations__}
        return cast(Statistics, served)

    def _recorded_mask(self) -> Tensor | None:
        """The nodes that the manifest's statistics are of. `None` stands for all."""
        kind, mask, _ = self.store.attributes.get("train_mask", Attribute(Kind.OTHER, None))
        return mask if kind is Kind.NODE and mask.ndim == 1 and mask.dtype == torch.bool else None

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
