"""Batches of seeds with their sampled neighbourhoods, in the form of PyG's `NeighborLoader`."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from lightning_scalegnn.graph import AnyGraph, EdgeKey, Kind, NodeKey, StoreKey, edge_sets, ends, node_sets, stores
from lightning_scalegnn.sampling.expansion import Expansion, Neighbourhood
from lightning_scalegnn.sampling.hops import HopPartition, HopSubgraph
from lightning_scalegnn.sampling.links import stage_pairs
from lightning_scalegnn.sampling.local_batch import EDGE_IDS, Extra, GridRank, LocalBatch, LocalNodes
from lightning_scalegnn.sampling.relations import Relation
from lightning_scalegnn.sampling.sample import has_edges
from lightning_scalegnn.sampling.seeds import Inputs, PairInputs, SeedSchedule
from scalegnn_kernels import mix

_HOST = torch.device("cpu")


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
        shape, graphs = self.shape, node_sets(self.graph)
        key = mix(self.schedule.seed, epoch, step * self.schedule.replicas + replica)
        numbers = self.schedule.numbers(epoch, step, replica)
        seeds = self.inputs.seeds(numbers, key, shape.time_attr, shape.is_disjoint)
        on_host = self._relations()
        barred = self.inputs.barred(numbers, on_host) if isinstance(self.inputs, PairInputs) else {}
        relations, device = self._placed(on_host, rank)
        sizes = {node_type: graph.num_nodes for node_type, graph in graphs.items()}
        expansion, extras = Expansion(sizes, relations, shape, seeds, barred, key, device), seeds.extras

        partitions: dict[NodeKey, HopPartition] = {}
        for node_type, count in sizes.items():
            sampled, own = expansion.nodes[node_type], extras.setdefault(node_type, {})
            slots = sampled.slots(sampled.names)
            partitions[node_type] = nodes = HopPartition(count, slots, sampled.hop_sizes, rank.axes, rank.coordinates)
            own["num_sampled_nodes"] = Extra(sampled.hop_sizes)
            if (trees := sampled.trees(sampled.names)) is not None:
                own["batch"] = Extra(trees[nodes.own_positions] % seeds.num_inputs, "nodes")
        edges: dict[StoreKey, HopSubgraph] = {}
        made = [extra.value for own in extras.values() for extra in own.values() if extra.over == "nodes"]
        for edge_type, relation in relations.items():
            (matrix, entries, hop_sizes, reaches), own = expansion.edges(edge_type), extras.setdefault(edge_type, {})
            sources, targets = (partitions[node_type] for node_type in ends(edge_type))
            residence = None if device == _HOST else rank.residence
            edges[edge_type] = subgraph = HopSubgraph(
                relation.graph, targets, sources, matrix, entries, None, residence
            )
            own["num_sampled_edges"] = Extra(hop_sizes)
            if "e_id" not in relation.graph.attributes:
                own["e_id"] = EDGE_IDS
            if residence is not None:
                subgraph.reaches, subgraph.num_loops = reaches, reaches[-1].loops
                made += [matrix.indptr, matrix.indices, entries]
            elif rank.residence is not None:
                made += subgraph.upload_block(rank.device)
            elif rank.reads_ahead:
                subgraph.usage()

        local = {}
        for node_type, nodes in partitions.items():
            nodes = nodes.uploaded(rank.device) if rank.residence is not None and device == _HOST else nodes
            local[node_type] = each = LocalNodes(graphs[node_type], nodes, rank.offloader, rank.residence)
            if rank.reads_ahead and each.graph.tensor("x") is not None and each.graph.attributes["x"].kind is Kind.NODE:
                each.read_ahead["x"] = each.values("x")
            made += [nodes.own_slots, nodes.own_positions, *each.read_ahead.values()]
        on_device = [tensor for tensor in made if isinstance(tensor, Tensor) and not tensor.is_cpu]
        return LocalBatch(self.graph, local, edges, extras=extras, on_device=on_device)

    def _relations(self) -> dict[EdgeKey, Relation]:
        relation = partial(Relation.of, self.graph, time_attr=self.shape.time_attr, weight_attr=self.shape.weight_attr)
        return {key: relation(key) for key, graph in edge_sets(self.graph).items() if has_edges(key, graph)}

    def _placed(self, on_host: dict[EdgeKey, Relation], rank: GridRank) -> tuple[dict[EdgeKey, Relation], torch.device]:
        """On the device, if it has room for all and the replica is one rank. A grid's blocks are cut on the host."""
        shape, residence = self.shape, rank.residence
        if residence is None or rank.axes != (1, 1, 1):
            return on_host, _HOST
        on_device = {}
        for edge_type, each in on_host.items():
            if (moved := each.in_residence(residence, shape.is_shared)) is None:
                return on_host, _HOST
            on_device[edge_type] = moved
        return on_device, rank.device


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
