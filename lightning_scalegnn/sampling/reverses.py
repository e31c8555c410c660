"""Which edge type holds the reverses of another, under whatever name."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from lightning_scalegnn.graph import AnyGraph, EdgeKey, Graph, Kind, edge_sets, ends
from lightning_scalegnn.graph.lookup import Probe, look_up
from lightning_scalegnn.sampling.relations import derived

_NEARLY_ALL = 0.9


def leading_back(graph: AnyGraph, edge_type: EdgeKey) -> list[EdgeKey]:
    """The types from its targets to its sources. It is one of them, if both its ends are of one node type."""
    return [other for other in edge_sets(graph) if ends(other) == ends(edge_type)[::-1]]


def is_reverse(graph: AnyGraph, other: EdgeKey, edge_type: EdgeKey, later: Sequence[Graph] = ()) -> bool:
    """Whether `other`, which leads back, is `edge_type` turned round. A type that is its own reverse is undirected.

    Args:
        later: The edges of `edge_type` in the graphs for evaluation, which hold what a split has taken out.
    """
    if other and edge_type and (other[1] == f"rev_{edge_type[1]}" or edge_type[1] == f"rev_{other[1]}"):
        return True
    if edge_type not in edge_sets(graph):  # Pairs may be of a type that has no edges.
        return False
    own, back = edge_sets(graph)[edge_type], edge_sets(graph)[other]

    def compare() -> bool:
        known = [own, *later]
        known += [value for edges in known for kind, value, _ in edges.attributes.values() if kind is Kind.PAIRS]
        return _reverses_among(back, known) and (other == edge_type or _reverses_among(own, [back]))

    return compare() if later else derived(back, f"reverses {edge_type}", None, compare)


def _reverses_among(edges: Graph, others: Iterable[Graph]) -> bool:
    """Whether the reverse of nearly each edge is in one of `others`."""
    flipped = Probe.of(edges).flipped()
    is_found: Tensor = torch.zeros_like(flipped.entries, dtype=torch.bool)
    for other in others:
        is_found |= look_up(other, flipped).is_edge
    return int(is_found.sum()) > _NEARLY_ALL * len(is_found)
