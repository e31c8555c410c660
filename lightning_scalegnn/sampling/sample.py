"""A sample of a graph, and the ordinary PyG batch that it stands for."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from lightning_scalegnn.graph.attributes import Kind, offsets_name
from lightning_scalegnn.graph.graph import Graph
from lightning_scalegnn.graph.typed import TypedGraph, edge_sets, ends
from lightning_scalegnn.sampling.links import Pairs, Place, stage_pairs
from lightning_scalegnn.sampling.partition import NodePartition
from lightning_scalegnn.sampling.subgraph import LocalSubgraph
from lightning_scalegnn.sampling.subset import Subset

EVERY_NODE = "*"  # as `Sample.seeds`

Values = dict[Any, dict[str, Any]]  # a batch's attributes, by node type or edge type; `None` in a graph without types


class SampleData(Data):
    def __getattr__(self, key: str) -> Any:
        if key == "batch_size" and key not in self._store:
            raise AttributeError(
                "This batch has no `batch_size`, as its rows are in id order. For a module written for "
                "`NeighborLoader`, pass `seeds_first=True` to ScaleGNNDataModule: it puts the split's nodes first."
            )
        return super().__getattr__(key)


class AnySample(ABC):
    graph: Any
    chosen_pairs: Mapping[Place, Pairs] | None  # `None` for all of the graph's, under their own names

    @property
    @abstractmethod
    def node_sets(self) -> Mapping[Any, "Sample"]: ...

    @abstractmethod
    def as_batch(self, values: Values, n_ids: Mapping[Any, Tensor], num_seeds: int) -> Any:
        """The batch with these values for the graph's attributes, in their order."""

    @property
    def pairs(self) -> Mapping[Place, Pairs]:
        return stage_pairs(self.graph, None) if self.chosen_pairs is None else self.chosen_pairs

    @property
    def is_whole(self) -> bool:
        return all(nodes.subset is None for nodes in self.node_sets.values())

    def as_ordinary_batch(self) -> Any:
        """What `Data.subgraph` gives. It shares no memory with the graph."""
        placed = {kind: nodes.placed((1, 1, 1), (0, 0, 0)) for kind, nodes in self.node_sets.items()}
        values: Values = {}
        n_ids, node_rows = {}, {}
        for kind, nodes in placed.items():
            graph, places = self.node_sets[kind].graph, nodes.places(torch.arange(nodes.num_nodes))
            n_ids[kind], node_rows[kind] = nodes.own_ids[places], graph.node_rows(nodes.own_slots[places])
            values[kind] = {} if kind is None else _values(LocalSubgraph(graph, nodes), node_rows[kind])
        for kind, graph in edge_sets(self.graph).items():
            source, target = ends(kind)
            values[kind] = _values(LocalSubgraph(graph, placed[target], placed[source]), node_rows[target])
        for (kind, name), pairs in self.pairs.items():
            sources, targets = (placed[end] for end in ends(kind))
            rows, ids, index = _edges(LocalSubgraph(pairs.graph, targets, sources, drawn=pairs.drawn))
            labels = pairs.graph.take("edge_label", rows) if pairs.has_labels else None
            values[kind] |= pairs.as_attributes(name, index, labels, pairs.negatives(ids, targets.num_nodes))
        seeds = next(iter(self.node_sets.values())).seeds or ""
        num_seeds = int(values[None][seeds].sum()) if seeds in values.get(None, ()) else sum(map(len, n_ids.values()))
        return self.as_batch(values, n_ids, num_seeds)


@dataclass(frozen=True, eq=False)
class Sample(AnySample):
    graph: Graph
    subset: Subset | None = None  # `None` for all nodes
    seeds: str | None = None  # with `seeds_first`, the mask whose nodes come first
    rescale: bool = False
    chosen_pairs: Mapping[Place, Pairs] | None = None

    @property
    def node_sets(self) -> Mapping[Any, "Sample"]:
        return {None: self}

    @property
    def num_nodes(self) -> int:
        return self.graph.num_nodes if self.subset is None else self.subset.size

    @property
    def is_reordered(self) -> bool:
        return self.seeds not in (None, EVERY_NODE)

    def placed(self, axes: tuple[int, int, int], coordinates: tuple[int, int, int]) -> NodePartition:
        return NodePartition(
            self.graph.num_nodes, self.subset, axes, coordinates, self._is_seed if self.is_reordered else None
        )

    def as_batch(self, values: Values, n_ids: Mapping[Any, Tensor], num_seeds: int) -> Data:
        batch = SampleData()
        self.fill(batch, values[None], n_ids[None])
        if self.seeds is not None:
            batch.batch_size = num_seeds
        return batch

    def fill(self, store: Any, values: dict[str, Any], n_id: Tensor) -> None:
        for name, value in values.items():
            store[name] = self.num_nodes if name == "num_nodes" else value
        if "n_id" not in store:
            store.n_id = n_id

    def _is_seed(self, slots: Tensor) -> Tensor:
        assert self.seeds is not None
        return self.graph.take(self.seeds, self.graph.node_rows(slots))


@dataclass(frozen=True, eq=False)
class TypedSample(AnySample):
    graph: TypedGraph
    subsets: Mapping[str, Subset | None] = field(default_factory=dict)  # A type that is left out is whole.
    chosen_pairs: Mapping[Place, Pairs] | None = None

    @property
    def node_sets(self) -> Mapping[Any, Sample]:
        return {kind: Sample(nodes, self.subsets.get(kind)) for kind, nodes in self.graph.nodes.items()}

    def as_batch(self, values: Values, n_ids: Mapping[Any, Tensor], num_seeds: int) -> HeteroData:
        batch = HeteroData(copy.deepcopy(self.graph.others))
        for kind, nodes in self.node_sets.items():
            nodes.fill(batch[kind], values[kind], n_ids[kind])
        for kind in self.graph.relations:
            batch[kind].update(values[kind])
        return batch


def whole_sample(graph: Graph | TypedGraph) -> Sample | TypedSample:
    return TypedSample(graph) if isinstance(graph, TypedGraph) else Sample(graph)


def _edges(subgraph: LocalSubgraph) -> tuple[Tensor, Tensor, Tensor]:
    """In the user's order: their `edge_rows`, their ids, and the `edge_index`."""
    if subgraph.drawn is None and subgraph.nodes.is_in_id_order and subgraph.sources.is_in_id_order:
        rows, edge_index = subgraph.graph.listed_edges
        return rows, torch.arange(len(rows)), edge_index.to(torch.long, copy=True)
    ids, order = (edges := subgraph.own_edges).ids.sort()
    return subgraph.graph.edge_rows(edges.entries[order]), ids, edges.edge_index[:, order]


def _values(subgraph: LocalSubgraph, node_rows: Tensor) -> dict[str, Any]:
    graph, (edge_rows, _, edge_index) = subgraph.graph, _edges(subgraph)
    values = {}
    for name, (kind, value, _) in graph.attributes.items():
        if kind is Kind.EDGE_INDEX:
            values[name] = edge_index
        elif kind is Kind.ADJACENCY:
            shape = subgraph.nodes.num_nodes, subgraph.sources.num_nodes
            values[name] = sparse_adjacency(edge_index, graph.take(name, edge_rows), shape, graph.sparse_layout)
        elif kind is Kind.LISTS:
            values[name], bounds = graph.take_lists(name, node_rows)
            values[offsets_name(name)] = bounds[:-1]
        elif kind is Kind.OTHER:
            values[name] = copy.deepcopy(value)
        elif kind is not Kind.PAIRS:
            values[name] = graph.take(name, node_rows if kind is Kind.NODE else edge_rows)
    return values


def sparse_adjacency(edge_index: Any, values: Tensor, shape: Any, layout: Any) -> Tensor:
    """`adj_t`: one row for each target."""
    shape = (*shape[:2], *values.shape[1:])
    adj_t = torch.sparse_coo_tensor(edge_index.flip(0), values, shape, check_invariants=False).coalesce()
    return adj_t if layout == torch.sparse_coo else adj_t.to_sparse(layout=layout)
