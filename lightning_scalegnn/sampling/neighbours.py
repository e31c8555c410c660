"""Batches of seeds with their sampled neighbourhoods, in the form of PyG's `NeighborLoader`."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self, TypeAlias

import torch
from torch import Tensor

from lightning_scalegnn.graph import AnyGraph, EdgeKey, Graph, NodeKey, StoreKey, edge_sets, ends, node_sets, stores
from lightning_scalegnn.sampling.ahead import read_ahead
from lightning_scalegnn.sampling.device_expansion import DeviceExpansion
from lightning_scalegnn.sampling.expansion import Expansion, Neighbourhood, SmallExpansion
from lightning_scalegnn.sampling.hops import HopPartition, HopSubgraph
from lightning_scalegnn.sampling.links import stage_pairs
from lightning_scalegnn.sampling.local_batch import EDGE_IDS, Extra, GridRank, LocalBatch, LocalNodes
from lightning_scalegnn.sampling.relations import Relation
from lightning_scalegnn.sampling.reshaping import MixedEdges, Repeated, Reshaping, with_mixed_edges
from lightning_scalegnn.sampling.sample import has_edges
from lightning_scalegnn.sampling.seeds import Inputs, NodeInputs, PairInputs, Seeds, SeedSchedule
from lightning_scalegnn.sampling.subgraph import give_corners
from scalegnn_kernels import mix
from scalegnn_kernels.neighbours.barring import Barred
from scalegnn_kernels.transposing import CornersAsked

_HOST = torch.device("cpu")

AnyExpansion: TypeAlias = Expansion | SmallExpansion | DeviceExpansion


@dataclass(frozen=True)
class NeighbourSampler:
    """Every rank of a replica expands all of its seeds, and then reads the attributes of its own nodes only."""

    graph: AnyGraph
    schedule: SeedSchedule
    inputs: Inputs
    shape: Neighbourhood

    def among(self, replicas: int) -> Self:
        return replace(self, schedule=replace(self.schedule, replicas=replicas))

    def options(self) -> dict[str, object]:
        return self.schedule.options() | {"num_neighbors": self.shape, "seeds": self.inputs.describe()}

    def local_batch(self, epoch: int, step: int, replica: int, rank: GridRank) -> LocalBatch:
        key = mix(self.schedule.seed, epoch, step * self.schedule.replicas + replica)
        numbers = self.schedule.numbers(epoch, step, replica)
        seeds = self.inputs.seeds(numbers, key, self.shape.time_attr, self.shape.is_disjoint)
        expansion, edge_graphs, device = self._expanded(numbers, seeds, key, rank)
        extras = seeds.extras
        follows_hops = self.shape.subgraph_type == "directional"

        partitions: dict[NodeKey, HopPartition] = {}
        nodes = {}
        made = []
        for node_type, graph in node_sets(self.graph).items():
            sampled = expansion.nodes[node_type]
            slots = sampled.slots(sampled.names)
            partition = HopPartition(
                graph.num_nodes, slots, sampled.hop_sizes, rank.axes, rank.coordinates, sampled.positions
            )
            partitions[node_type] = partition
            own = extras.setdefault(node_type, {})
            if follows_hops:
                own["num_sampled_nodes"] = Extra(sampled.hop_sizes)
            if (trees := sampled.trees(sampled.names)) is not None:
                own_trees = trees if rank.axes == (1, 1, 1) else trees[partition.own_positions]
                own["batch"] = Extra(seeds.inputs_of(own_trees), "nodes")
                made.append(own["batch"].value)
            if rank.residence is not None and device == _HOST:
                partition = partition.uploaded(rank.device)
            nodes[node_type] = LocalNodes(graph, partition, rank.offloader, rank.residence)
            made += [partition.own_slots, partition.own_positions]

        residence = None if device == _HOST else rank.residence
        edges: dict[StoreKey, HopSubgraph] = {}
        for edge_type, graph in edge_graphs.items():
            matrix, entries, hop_sizes, reaches = expansion.edges(edge_type)
            source, target = ends(edge_type)
            subgraph = HopSubgraph(graph, partitions[target], partitions[source], matrix, entries, None, residence)
            edges[edge_type] = subgraph
            own = extras.setdefault(edge_type, {})
            subgraph.follows_hops = follows_hops
            if follows_hops:
                own["num_sampled_edges"] = Extra(hop_sizes)
            if "e_id" not in graph.attributes and type(graph) is not MixedEdges:
                own["e_id"] = EDGE_IDS
            if residence is not None:
                subgraph.reaches = reaches
                subgraph.num_loops = reaches[-1].loops
                made += [matrix.indptr, matrix.indices, entries]
                corners = give_corners(matrix.pattern, reaches, self._corners_asked[edge_type])
                made += corners.make_ahead() if rank.trains else []

        on_device = [] if rank.residence is None else [tensor for tensor in made if not tensor.is_cpu]
        local = LocalBatch(self._shown, nodes, edges, extras=extras, on_device=on_device)
        return read_ahead(local, rank) if rank.reads_ahead else local

    @cached_property
    def _corners_asked(self) -> dict[EdgeKey, CornersAsked]:
        """The hops whose transposes some step has needed. They come with later batches, which changes no result."""
        return defaultdict(CornersAsked)

    @cached_property
    def _shown(self) -> AnyGraph:
        """The graph whose attributes a batch has."""
        return with_mixed_edges(self.graph) if self.shape.subgraph_type == "bidirectional" else self.graph

    def _expanded(
        self, numbers: Tensor, seeds: Seeds, key: int, rank: GridRank
    ) -> tuple[AnyExpansion | Reshaping, dict[EdgeKey, Graph], torch.device]:
        """The seeds' neighbourhoods, with the graph of each edge type that they have, and the device that drew them."""
        inputs = self.inputs
        may_merge_seeds = not self.shape.is_disjoint
        barred = {}
        repeated = None
        if isinstance(inputs, PairInputs) and inputs.own_edges is not None:
            barred = inputs.barred(numbers, self._relations(), self.shape.is_disjoint)
        elif isinstance(inputs, NodeInputs) and may_merge_seeds and (inputs.has_repeats or self.schedule.may_repeat):
            repeated = Repeated.among(inputs.node_type, seeds.slots[inputs.node_type], inputs.nodes.num_nodes)
        if self.shape.subgraph_type == "directional" and repeated is None:
            return self._drawn(seeds, barred, key, rank)

        if repeated is not None:
            seeds = seeds._replace(slots={repeated.node_type: repeated.distinct})
        expansion, graphs, _ = self._drawn(seeds, barred, key, GridRank())
        reshaping = Reshaping(expansion.nodes, {edge_type: expansion.edges(edge_type) for edge_type in graphs})
        if self.shape.subgraph_type == "induced":
            reshaping.induce(graphs, barred)
        elif self.shape.subgraph_type == "bidirectional":
            reshaping.add_reverses()
        if repeated is not None:
            reshaping.repeat_seeds(repeated)
        return reshaping, {edge_type: edge_sets(self._shown)[edge_type] for edge_type in graphs}, _HOST

    def _drawn(
        self, seeds: Seeds, barred: Mapping[EdgeKey, Barred], key: int, rank: GridRank
    ) -> tuple[AnyExpansion, dict[EdgeKey, Graph], torch.device]:
        """The same for distinct seeds, with just the edges that were drawn."""
        graph = self.graph
        may_be_small = rank.residence is None and not barred
        if may_be_small and isinstance(graph, Graph) and SmallExpansion.suits(graph, self.shape, seeds):
            return SmallExpansion(graph, self.shape, seeds, key), {None: graph}, _HOST
        relations, device = self._placed(self._relations(), rank)
        sizes = {node_type: nodes.num_nodes for node_type, nodes in node_sets(graph).items()}
        arguments = sizes, relations, self.shape, seeds, barred, key
        expansion = Expansion(*arguments) if device == _HOST else DeviceExpansion(*arguments, device)
        return expansion, {edge_type: relation.graph for edge_type, relation in relations.items()}, device

    def _relations(self) -> dict[EdgeKey, Relation]:
        relation = partial(Relation.of, self.graph, time_attr=self.shape.time_attr, weight_attr=self.shape.weight_attr)
        return {key: relation(key) for key, graph in edge_sets(self.graph).items() if has_edges(key, graph)}

    def _placed(self, on_host: dict[EdgeKey, Relation], rank: GridRank) -> tuple[dict[EdgeKey, Relation], torch.device]:
        """On the device, if it has room for all and the replica is one rank. A grid's blocks are cut on the host."""
        shape, residence = self.shape, rank.residence
        if residence is None or rank.axes != (1, 1, 1) or shape.num_hops == 0:
            return on_host, _HOST
        on_device = {}
        for edge_type, each in on_host.items():
            if (moved := each.in_residence(residence, shape.is_shared)) is None:
                return on_host, _HOST
            on_device[edge_type] = moved
        return on_device, rank.device


def brought_to_host(local: LocalBatch) -> LocalBatch:
    """Neighbourhoods that a device has drawn for a lone rank, as the host would have drawn them. It waits."""
    nodes = {node_type: LocalNodes(own.graph, own.partition.on_host) for node_type, own in local.nodes.items()}
    edges = {edge_type: own.on_host for edge_type, own in local.edges.items()}
    extras = {
        key: {name: Extra(each.value.cpu(), "nodes") if each.over == "nodes" else each for name, each in own.items()}
        for key, own in local.extras.items()
    }
    return LocalBatch(local.graph, nodes, edges, extras=extras)


def as_given(graph: AnyGraph) -> LocalBatch:
    """A batch from the user's `NeighborLoader`, for a replica of one rank. Its rows keep their order."""
    graphs = node_sets(graph)
    partitions = {node_type: HopPartition.as_given(nodes.num_nodes) for node_type, nodes in graphs.items()}
    edges = {
        key: HopSubgraph.as_given(each, *(partitions[end] for end in ends(key)[::-1]))
        for key, each in stores(graph).items()
        if has_edges(key, each)
    }
    nodes = {node_type: LocalNodes(graphs[node_type], partition) for node_type, partition in partitions.items()}
    return LocalBatch(graph, nodes, edges, stage_pairs(graph, None))
