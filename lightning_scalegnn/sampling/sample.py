"""Which nodes and pairs a step gets, on any grid; and from that, one rank's share."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from lightning_scalegnn.graph import AnyGraph, Graph, Kind, NodeKey, StoreKey, ends, node_sets, stores
from lightning_scalegnn.sampling import on_device
from lightning_scalegnn.sampling.links import Pairs, PairsKey, stage_pairs
from lightning_scalegnn.sampling.local_batch import EVERY_NODE, Extras, GridRank, LocalBatch, LocalNodes, applies_to
from lightning_scalegnn.sampling.partition import NodePartition, SeededPartition
from lightning_scalegnn.sampling.subgraph import LocalSubgraph
from lightning_scalegnn.sampling.subset import Subset


class Listing(NamedTuple):
    """Seeds that come first in a whole graph, in this order."""

    node_type: NodeKey
    slots: Tensor | None  # `None` for all nodes, in id order
    extras: Extras


@dataclass(frozen=True, eq=False)
class Sample:
    graph: AnyGraph
    subsets: Mapping[NodeKey, Subset | None] = field(default_factory=dict)  # A type without one is whole.
    seeds: str | None = None  # with `seeds_first`, the mask whose nodes come first
    rescale: bool = False
    pairs: Mapping[PairsKey, Pairs] | None = None  # `None` for all of the graph's, under their own names
    following: Mapping[NodeKey, Subset | None] = field(default_factory=dict)  # the next step's `subsets`, if known
    listing: Listing | None = None

    def local_batch(self, rank: GridRank) -> LocalBatch:
        graphs = node_sets(self.graph)
        partitions = {key: (graph, self._partition(key, graph, rank)) for key, graph in graphs.items()}
        edge_sets = {key: graph for key, graph in stores(self.graph).items() if has_edges(key, graph)}
        pairs = stage_pairs(self.graph, None) if self.pairs is None else self.pairs
        # The whole graph is cut once, and only as far as the module needs.
        reads_ahead = rank.reads_ahead and any(subset is not None for subset in self.subsets.values())
        if reads_ahead and rank.residence is not None:
            nodes, edges, made = on_device.nodes_and_edges(partitions, edge_sets, self.following, self.seeds, rank)
        else:
            nodes = {
                key: LocalNodes(graph, partition, rank.offloader) for key, (graph, partition) in partitions.items()
            }
            edges, made = {}, []
            for key, graph in edge_sets.items():
                sources, targets = (nodes[node_type].partition for node_type in ends(key))
                edges[key] = LocalSubgraph(graph, targets, sources, rank.offloader)
            if reads_ahead:
                _read_ahead(nodes.values(), edges.values())
        extras = {} if self.listing is None else self.listing.extras
        local = LocalBatch(self.graph, nodes, edges, pairs, (), self.seeds, self.rescale, extras, made)
        if reads_ahead:
            local.cut_pairs()
        return local

    def _partition(self, node_type: NodeKey, graph: Graph, rank: GridRank) -> NodePartition:
        subset, mask = self.subsets.get(node_type), self.seeds
        if self.listing is not None and self.listing.node_type == node_type and self.listing.slots is not None:
            return SeededPartition(graph.num_nodes, self.listing.slots, rank.axes, rank.coordinates)
        if mask is None or mask == EVERY_NODE or not applies_to(mask, graph):
            return NodePartition(graph.num_nodes, subset, rank.axes, rank.coordinates)

        def is_seed(slots: Tensor) -> Tensor:
            return graph.take(mask, graph.node_rows(slots))

        return NodePartition(graph.num_nodes, subset, rank.axes, rank.coordinates, is_seed)


def has_edges(key: StoreKey, graph: Graph) -> bool:
    return not isinstance(key, str) or bool({"edge_index", "adj_t"} & graph.attributes.keys())


def _read_ahead(node_types: Iterable[LocalNodes], edge_types: Iterable[LocalSubgraph]) -> None:
    """What nearly every step needs."""
    for nodes in node_types:
        nodes.partition.own_keys()
        has_features = nodes.graph.tensor("x") is not None and nodes.graph.attributes["x"].kind is Kind.NODE
        nodes.read_ahead.update({name: nodes.values(name) for name in nodes.split_masks + ["x"] * has_features})
    for subgraph in edge_types:
        subgraph.usage()
