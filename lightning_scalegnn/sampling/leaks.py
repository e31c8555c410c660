"""Warns where held-out pairs are also training edges, which would give the model its answers."""

import warnings
from collections.abc import Mapping

import torch

from lightning_scalegnn.graph import AnyGraph, EdgeKey, Graph, edge_sets, ends
from lightning_scalegnn.sampling.links import Pairs, PairsKey

_CHECKED_PAIRS = 10_000


def warn_of_leaks(graph: AnyGraph, split: str, held_out: Mapping[PairsKey, Pairs]) -> None:
    """Looks up some positive pairs among the training edges of their type, and reversed in any type that leads back."""
    for (edge_type, name), pairs in held_out.items():
        entries = torch.arange(0 if name.startswith("neg_") else min(pairs.graph.num_edges, _CHECKED_PAIRS))
        if pairs.has_labels and (labels := pairs.graph.tensor("edge_label")) is not None and labels.ndim == 1:
            entries = entries[labels[pairs.graph.edge_rows(entries)] > 0]
        adjacency = pairs.graph.adjacency
        sources = adjacency.indices[entries].long()
        targets = torch.searchsorted(adjacency.indptr, entries, right=True) - 1
        for other, edges in edge_sets(graph).items():
            ways = [(sources, targets)] if other == edge_type else []
            if _leads_back(other, edge_type):
                ways.append((targets, sources))
            if len(entries) and any(_share_found(edges, *way) > 0.5 for way in ways):
                warnings.warn(
                    f"Most {split} pairs are among the training graph's edges{f' of type {other}' if other else ''}, "
                    "in one direction or the other, so they carry messages. For `RandomLinkSplit`, set `is_undirected` "
                    "or `rev_edge_types`.",
                    stacklevel=4,
                )


def _leads_back(other: EdgeKey, edge_type: EdgeKey) -> bool:
    return ends(other) == ends(edge_type)[::-1]


def _share_found(edges: Graph, sources: torch.Tensor, targets: torch.Tensor) -> float:
    if int(targets.max()) >= edges.num_nodes or int(sources.max()) >= edges.num_sources:
        return 0
    rows, where = targets.unique(return_inverse=True)
    block = edges.adjacency.take_rows(rows)
    keys = block.row_indices() * edges.num_sources + block.indices
    return float(torch.isin(where * edges.num_sources + sources, keys).float().mean())
