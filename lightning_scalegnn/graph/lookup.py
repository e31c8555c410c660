"""Looks pairs of nodes up among a graph's edges, in bounded memory."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_scalegnn.graph.graph import Graph
from scalegnn_kernels.selecting import row_entries

_PROBED_EDGES = 2_000
_RUN = 1 << 22


class Probe(NamedTuple):
    """Some edges or pairs: their entries, and their ends as slots."""

    entries: Tensor
    sources: Tensor
    targets: Tensor

    @classmethod
    def of(cls, edges: Graph, entries: Tensor | None = None, most: int = _PROBED_EDGES) -> "Probe":
        """By default an even sample. Slots are shuffled, so it is as good as a random one."""
        if entries is None:
            count = min(edges.num_edges, most)
            entries = torch.arange(count, device="cpu") * edges.num_edges // max(count, 1)
        targets = torch.searchsorted(edges.adjacency.indptr, entries, right=True) - 1
        return cls(entries, edges.adjacency.indices[entries].long(), targets)

    def flipped(self) -> "Probe":
        return Probe(self.entries, self.targets, self.sources)


class Found(NamedTuple):
    """For each pair: whether it is an edge, and the least and the greatest value of those edges, in float64."""

    is_edge: Tensor
    least: Tensor
    greatest: Tensor


def look_up(edges: Graph, pairs: Probe, name: str | None = None) -> Found:
    """`name` is an attribute with one number for each edge."""
    rows, row_of_pair = pairs.targets.unique(return_inverse=True)
    keys, key_of_pair = (row_of_pair * edges.num_sources + pairs.sources).unique(return_inverse=True)
    is_edge = torch.zeros_like(keys, dtype=torch.bool)
    least = torch.full_like(keys, torch.inf, dtype=torch.float64)
    greatest = -least
    for row_numbers, entries in _runs(edges.adjacency.indptr, rows):
        own = row_numbers * edges.num_sources + edges.adjacency.indices[entries]
        places = torch.searchsorted(keys, own).clamp_(max=len(keys) - 1)
        is_asked = keys[places] == own
        places = places[is_asked]
        is_edge[places] = True
        if name is not None:
            values = values_at(edges, name, entries[is_asked])
            least.scatter_reduce_(0, places, values, "amin")
            greatest.scatter_reduce_(0, places, values, "amax")
    return Found(is_edge[key_of_pair], least[key_of_pair], greatest[key_of_pair])


def values_at(edges: Graph, name: str, entries: Tensor) -> Tensor:
    """Of an attribute with one number for each edge, flat and in float64."""
    return edges.take(name, edges.edge_rows(entries)).reshape(-1).double()


def reciprocity(edges: Graph, most: int = _PROBED_EDGES) -> float:
    """The share of a sample of the edges that have a reverse. Both ends must be of one type."""
    return float(look_up(edges, Probe.of(edges, most=most).flipped()).is_edge.double().mean())


def _runs(indptr: Tensor, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The entries of these rows, each with its row's position in `rows`."""
    run_of_row = (indptr[rows + 1] - indptr[rows]).cumsum(0) // _RUN
    sizes = run_of_row.unique_consecutive(return_counts=True)[1].tolist()
    for numbers in torch.arange(len(rows), device="cpu").split(sizes):
        bounds, entries = row_entries(indptr, rows[numbers])
        yield numbers.repeat_interleave(bounds.diff()), entries
