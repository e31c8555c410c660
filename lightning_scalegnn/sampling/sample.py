"""Which nodes and pairs a step gets, on any grid; and from that, one rank's share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from lightning_scalegnn.graph import AnyGraph, Graph, NodeKey, StoreKey, ends, node_sets, stores
from lightning_scalegnn.sampling import on_device
from lightning_scalegnn.sampling.ahead import read_ahead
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
        partitions = {key: (graph, self._partition(key, graph, rank)) for key, graph in node_sets(self.graph).items()}
        edge_sets = {key: graph for key, graph in stores(self.graph).items() if has_edges(key, graph)}
        # The whole graph is cut once, and only as far as the module needs.
        reads_ahead = rank.reads_ahead and any(self.subsets.values())
        if reads_ahead and rank.residence is not None:
            share = on_device.cut(partitions, edge_sets, self.following, self.seeds, rank)
            return read_ahead(self._batch(share.nodes, share.edges, share.made), rank, share.masks)
        nodes = {key: LocalNodes(graph, partition, rank.offloader) for key, (graph, partition) in partitions.items()}
        edges = {}
        for key, graph in edge_sets.items():
            source, target = ends(key)
            edges[key] = LocalSubgraph(graph, nodes[target].partition, nodes[source].partition, rank.offloader)
        local = self._batch(nodes, edges)
        return read_ahead(local, rank) if reads_ahead else local

    def _batch(
        self, nodes: Mapping[NodeKey, LocalNodes], edges: Mapping[StoreKey, LocalSubgraph], made: Sequence[Tensor] = ()
    ) -> LocalBatch:
        pairs = stage_pairs(self.graph, None) if self.pairs is None else self.pairs
        extras = {} if self.listing is None else self.listing.extras
        return LocalBatch(
            self.graph, nodes, edges, pairs, seeds=self.seeds, rescale=self.rescale, extras=extras, on_device=made
        )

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
