"""The whole graph in the form of one neighbourhood, for exact evaluation."""

import torch

from lightning_scalegnn.graph import AnyGraph, EdgeKey, NodeKey, edge_sets, ends, node_sets
from lightning_scalegnn.sampling.links import Pairs
from lightning_scalegnn.sampling.local_batch import EDGE_IDS, Extra, Extras
from lightning_scalegnn.sampling.sample import Listing, has_edges
from lightning_scalegnn.sampling.seeds import NodeInputs


def of_nodes(inputs: NodeInputs, num_hops: int) -> Listing:
    seeds = inputs.seeds(torch.arange(len(inputs)), 0, None, is_disjoint=False)
    extras = _with_hops(seeds.extras, inputs.graph, {inputs.node_type: len(inputs)}, num_hops)
    return Listing(inputs.node_type, None if inputs.ids is None else seeds.slots[inputs.node_type], extras)


def of_pairs(graph: AnyGraph, edge_type: EdgeKey, pairs: Pairs | None, num_hops: int) -> Listing:
    """All nodes of their two types count as seeds."""
    extras: Extras = {} if pairs is None else {edge_type: {"input_id": Extra(torch.arange(pairs.graph.num_edges))}}
    num_seeds = {node_type: node_sets(graph)[node_type].num_nodes for node_type in ends(edge_type)}
    return Listing(None, None, _with_hops(extras, graph, num_seeds, num_hops))


def _with_hops(extras: Extras, graph: AnyGraph, num_seeds: dict[NodeKey, int], num_hops: int) -> Extras:
    """The later hops are empty, so `trim_to_layer` trims nothing."""
    if num_hops == 0:
        return extras
    empty = [0] * (num_hops - 1)
    for node_type, nodes in node_sets(graph).items():
        first = num_seeds.get(node_type, 0)
        extras.setdefault(node_type, {})["num_sampled_nodes"] = Extra([first, nodes.num_nodes - first, *empty])
    for edge_type, edges in edge_sets(graph).items():
        extras.setdefault(edge_type, {})["num_sampled_edges"] = Extra([edges.num_edges, *empty])
        if has_edges(edge_type, edges) and "e_id" not in edges.attributes:
            extras[edge_type]["e_id"] = EDGE_IDS
    return extras
