"""A sample of a graph, and the ordinary PyG batch that it stands for."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data

from lightning_scalegnn.graph.cut import Cut
from lightning_scalegnn.graph.graph import Graph, Kind
from lightning_scalegnn.graph.placement import Placement


class SampleData(Data):
    def __getattr__(self, key: str) -> Any:
        if key == "batch_size" and key not in self._store:
            raise AttributeError(
                "This batch has no `batch_size`, as its rows are in id order. For a module written for "
                "`NeighborLoader`, pass `seeds_first=True` to ScaleGNNDataModule: it puts the split's nodes first."
            )
        return super().__getattr__(key)


@dataclass(frozen=True, eq=False)
class Sample:
    graph: Graph
    ids: Tensor | None = None  # in row order; `None` for all nodes in id order
    seeds: int | None = None  # with `seeds_first`, how many of the first rows belong to the split
    rescale: bool = False

    @property
    def num_nodes(self) -> int:
        return self.graph.num_nodes if self.ids is None else len(self.ids)

    @property
    def is_whole(self) -> bool:
        return self.num_nodes == self.graph.num_nodes

    def as_batch(self, values: dict[str, Any], n_id: Tensor) -> Data:
        """The batch with these values for the graph's attributes, in their order."""
        batch = SampleData()
        for name, value in values.items():
            batch[name] = self.num_nodes if name == "num_nodes" else value
        if "n_id" not in batch:
            batch.n_id = n_id
        if self.seeds is not None:
            batch.batch_size = self.seeds
        return batch

    def as_ordinary_batch(self) -> Data:
        """What `Data.subgraph` gives. It shares no memory with the graph."""
        graph = self.graph
        ids = torch.arange(graph.num_nodes) if self.ids is None else self.ids
        if self.ids is None:
            edge_ids = torch.arange(graph.num_edges)
            edge_index = graph.edge_index
        else:
            edges = Cut(graph, Placement(graph.num_nodes, ids, (1, 1, 1), (0, 0, 0))).own_edges
            edge_ids, order = edges.ids.sort()
            edge_index = edges.edge_index[:, order]
        values = {}
        for name, (kind, value, _) in graph.attributes.items():
            if kind is Kind.EDGE_INDEX:
                values[name] = edge_index.to(torch.long, copy=True)
            elif kind is Kind.ADJACENCY:
                values[name] = sparse_adjacency(
                    edge_index, graph.rows(name, edge_ids), (len(ids),) * 2, graph.sparse_layout
                )
            elif kind is Kind.OTHER:
                values[name] = copy.deepcopy(value)
            else:
                values[name] = graph.rows(name, ids if kind is Kind.NODE else edge_ids)
        return self.as_batch(values, ids)


def sparse_adjacency(edge_index: Any, values: Tensor, shape: Any, layout: Any) -> Tensor:
    """`adj_t`: one row for each target."""
    shape = (*shape[:2], *values.shape[1:])
    adj_t = torch.sparse_coo_tensor(edge_index.flip(0), values, shape, check_invariants=False).coalesce()
    return adj_t if layout == torch.sparse_coo else adj_t.to_sparse(layout=layout)
