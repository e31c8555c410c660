"""A sample of a graph, and the ordinary PyG batch that it stands for."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data

from lightning_scalegnn.graph.attributes import Kind
from lightning_scalegnn.graph.cut import Cut
from lightning_scalegnn.graph.graph import Graph
from lightning_scalegnn.graph.placement import Placement
from lightning_scalegnn.graph.subset import Subset

EVERY_NODE = "*"  # as `Sample.seeds`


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
    subset: Subset | None = None  # `None` for all nodes
    seeds: str | None = None  # with `seeds_first`, the mask whose nodes come first
    rescale: bool = False

    @property
    def num_nodes(self) -> int:
        return self.graph.num_nodes if self.subset is None else self.subset.size

    @property
    def is_whole(self) -> bool:
        return self.subset is None

    @property
    def is_reordered(self) -> bool:
        return self.seeds not in (None, EVERY_NODE)

    def placed(self, axes: tuple[int, int, int], coordinates: tuple[int, int, int]) -> Placement:
        return Placement(
            self.graph.num_nodes, self.subset, axes, coordinates, self._is_seed if self.is_reordered else None
        )

    def as_batch(self, values: dict[str, Any], n_id: Tensor, num_seeds: int) -> Data:
        """The batch with these values for the graph's attributes, in their order."""
        batch = SampleData()
        for name, value in values.items():
            batch[name] = self.num_nodes if name == "num_nodes" else value
        if "n_id" not in batch:
            batch.n_id = n_id
        if self.seeds is not None:
            batch.batch_size = num_seeds
        return batch

    def as_ordinary_batch(self) -> Data:
        """What `Data.subgraph` gives. It shares no memory with the graph."""
        graph, nodes = self.graph, self.placed((1, 1, 1), (0, 0, 0))
        places = nodes.places(torch.arange(self.num_nodes))
        node_rows = graph.node_rows(nodes.own_slots[places])
        if self.is_whole and not self.is_reordered:
            edge_rows, edge_index = graph.listed_edges
        else:
            edges = Cut(graph, nodes).own_edges
            order = edges.ids.argsort()
            edge_rows, edge_index = graph.edge_rows(edges.entries[order]), edges.edge_index[:, order]
        values = {}
        for name, (kind, value, _) in graph.attributes.items():
            if kind is Kind.EDGE_INDEX:
                values[name] = edge_index.to(torch.long, copy=True)
            elif kind is Kind.ADJACENCY:
                shape = (self.num_nodes,) * 2
                values[name] = sparse_adjacency(edge_index, graph.take(name, edge_rows), shape, graph.sparse_layout)
            elif kind is Kind.OTHER:
                values[name] = copy.deepcopy(value)
            else:
                values[name] = graph.take(name, node_rows if kind is Kind.NODE else edge_rows)
        num_seeds = int(values[self.seeds].sum()) if self.seeds in values else self.num_nodes
        return self.as_batch(values, nodes.own_ids[places], num_seeds)

    def _is_seed(self, slots: Tensor) -> Tensor:
        assert self.seeds is not None
        return self.graph.take(self.seeds, self.graph.node_rows(slots))


def sparse_adjacency(edge_index: Any, values: Tensor, shape: Any, layout: Any) -> Tensor:
    """`adj_t`: one row for each target."""
    shape = (*shape[:2], *values.shape[1:])
    adj_t = torch.sparse_coo_tensor(edge_index.flip(0), values, shape, check_invariants=False).coalesce()
    return adj_t if layout == torch.sparse_coo else adj_t.to_sparse(layout=layout)
