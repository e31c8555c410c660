"""A graph with some of its edge types emptied."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from lightning_scalegnn.graph.attributes import Attribute, Kind
from lightning_scalegnn.graph.graph import Graph
from lightning_scalegnn.graph.typed import AnyGraph, EdgeKey, TypedGraph
from lightning_scalegnn.graph.values import Sparse
from scalegnn_kernels import Csr


class Edgeless(Graph):
    """Has the nodes and the pairs of `whole`. Its edge attributes have no rows."""

    has_loops = False

    def __init__(self, whole: Graph) -> None:
        none = torch.empty(0, dtype=torch.long, device="cpu")
        super().__init__(*Csr.from_coo(none, none, whole.adjacency.shape))
        self.whole = whole
        self.has_rows_by_id = whole.has_rows_by_id
        self.sparse_layout = whole.sparse_layout
        self.class_names = whole.class_names
        self.columns = whole.columns
        self.attributes = dict(whole.attributes)
        for name, (kind, value, dim) in whole.attributes.items():
            if kind in (Kind.EDGE, Kind.ADJACENCY):
                rows = whole.take(name, none)
                self.attributes[name] = Attribute(kind, Sparse(rows) if isinstance(value, Sparse) else rows, dim)

    def edge_rows(self, entries: Tensor) -> Tensor:
        return entries

    def slots_where(self, mask: Tensor) -> Tensor:
        return self.whole.slots_where(mask)

    def original_ids(self, slots: Tensor) -> np.ndarray | pa.Array:
        return self.whole.original_ids(slots)

    def take_as_held(self, name: str, rows: Tensor, is_pinned: bool = False) -> Tensor:
        return self.whole.take_as_held(name, rows, is_pinned)

    def widened(self, values: Tensor) -> Any:
        return self.whole.widened(values)

    def version_of(self, name: str) -> int:
        return self.whole.version_of(name)


def without_edges(graph: AnyGraph, edge_types: Collection[EdgeKey]) -> AnyGraph:
    if not edge_types:
        return graph
    if isinstance(graph, Graph):
        return Edgeless(graph)
    relations = {key: Edgeless(own) if key in edge_types else own for key, own in graph.relations.items()}
    return TypedGraph(graph.nodes, relations, graph.others)
