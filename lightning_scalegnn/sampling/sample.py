"""Which nodes and pairs a step gets, on any grid; and from that, one rank's share."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from lightning_scalegnn.graph import AnyGraph, Graph, Kind, NodeKey, StoreKey, ends, node_sets, stores
from lightning_scalegnn.sampling.links import Pairs, PairsKey, stage_pairs
from lightning_scalegnn.sampling.local_batch import GridRank, LocalBatch, LocalNodes
from lightning_scalegnn.sampling.partition import NodePartition
from lightning_scalegnn.sampling.subgraph import LocalSubgraph
from lightning_scalegnn.sampling.subset import Subset
from lightning_scalegnn.utils import device

EVERY_NODE = "*"  # as `Sample.seeds`


@dataclass(frozen=True, eq=False)
class Sample:
    graph: AnyGraph
    subsets: Mapping[NodeKey, Subset | None] = field(default_factory=dict)  # A type without one is whole.
    seeds: str | None = None  # with `seeds_first`, the mask whose nodes come first
    rescale: bool = False
    pairs: Mapping[PairsKey, Pairs] | None = None  # `None` for all of the graph's, under their own names

    def local_batch(self, rank: GridRank) -> LocalBatch:
        # The whole graph is cut once, and only as far as the module needs.
        is_whole = all(subset is None for subset in self.subsets.values())
        reads_ahead = rank.reads_ahead and not is_whole
        nodes = {}
        edges: dict[StoreKey, LocalSubgraph] = {}
        with device.using(rank.device):
            for node_type, graph in node_sets(self.graph).items():
                partition = self._partition(graph, self.subsets.get(node_type), rank)
                read_ahead = _read_ahead(LocalNodes(graph, partition), rank) if reads_ahead else {}
                nodes[node_type] = LocalNodes(graph, partition, rank.offloader, read_ahead)
            for key, graph in stores(self.graph).items():
                if isinstance(key, str) and not {"edge_index", "adj_t"} & graph.attributes.keys():
                    continue  # a node type
                sources, targets = (nodes[node_type].partition for node_type in ends(key))
                adjacency = graph.adjacency_for(rank.device) if reads_ahead else None
                edges[key] = LocalSubgraph(graph, targets, sources, adjacency, rank.offloader)
                if reads_ahead:
                    edges[key].block()
        pairs = stage_pairs(self.graph, None) if self.pairs is None else self.pairs
        return LocalBatch(self.graph, nodes, edges, pairs, seeds=self.seeds, rescale=self.rescale)

    def _partition(self, graph: Graph, subset: Subset | None, rank: GridRank) -> NodePartition:
        if (mask := self.seeds) is None or mask == EVERY_NODE:
            return NodePartition(graph.num_nodes, subset, rank.axes, rank.coordinates)

        def is_seed(slots: Tensor) -> Tensor:
            return graph.take(mask, graph.node_rows(slots))

        return NodePartition(graph.num_nodes, subset, rank.axes, rank.coordinates, is_seed)


def _read_ahead(nodes: LocalNodes, rank: GridRank) -> dict[str, Tensor]:
    """What nearly every step needs."""
    nodes.partition.own_keys()
    values = {name: nodes.values(name) for name in nodes.split_masks}
    if nodes.graph.tensor("x") is not None and nodes.graph.attributes["x"].kind is Kind.NODE:
        values["x"] = device.pinned(nodes.values("x"), rank.device)
    return values
