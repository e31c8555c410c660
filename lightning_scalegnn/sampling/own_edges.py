"""Keeps a pair from seeing the edge that it stands for."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from lightning_scalegnn.graph import AnyGraph, EdgeKey, Kind, edge_sets
from lightning_scalegnn.sampling.relations import Relation, times_name
from lightning_scalegnn.sampling.reverses import is_reverse, leading_back
from scalegnn_kernels.neighbours import barring


class OwnEdgeTypes(NamedTuple):
    """The edge types in which a pair's own edge may be: as it is, and reversed.

    It is any edge between the pair's ends that has the pair's time, or has none. An earlier one is history.
    """

    forward: EdgeKey
    backward: tuple[EdgeKey, ...]

    @classmethod
    def of(cls, graph: AnyGraph, edge_type: EdgeKey, time_attr: str | None) -> "OwnEdgeTypes":
        """Without times, an edge of another type is the same event only if that whole type is the reverse."""
        backward = []
        for other in leading_back(graph, edge_type):
            has_times = times_name(edge_sets(graph)[other], time_attr, Kind.EDGE) is not None
            if has_times or other == edge_type or is_reverse(graph, other, edge_type):
                backward.append(other)
        return cls(edge_type, tuple(backward))

    def barred(
        self, relations: Mapping[EdgeKey, Relation], sources: torch.Tensor, targets: torch.Tensor, times: torch.Tensor
    ) -> dict[EdgeKey, barring.Barred]:
        """For each edge type that has some, a list of each pair's entries. The relations are those on the host."""
        found = {}
        for edge_type, relation in relations.items():
            rows, columns = [], []
            if edge_type == self.forward:
                rows.append(targets)
                columns.append(sources)
            if edge_type in self.backward:
                rows.append(sources.where(sources != targets, -1) if rows else sources)  # A loop is its own reverse.
                columns.append(targets)
            if not rows:
                continue
            barred = barring.find(
                relation.adjacency,
                torch.stack(rows, 1),
                torch.stack(columns, 1),
                times,
                relation.edge_times,
                relation.times,
                relation.times_of_sources,
                relation.timeline,
            )
            if len(barred.entries):
                found[edge_type] = barred
        return found
