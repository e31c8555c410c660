"""Remembers the sizes of the samples that steps are working on, since an ordinary tensor cannot tell."""

import weakref

from torch_geometric.data.data import BaseData

from lightning_scalegnn.graph.edgeless import Edgeless
from lightning_scalegnn.sampling.local_batch import LocalBatch

_TOTALS: dict[int, dict[int, int]] = {}  # by batch: from a type's nodes in the sample to those in the graph
_WITHOUT_EDGES: set[int] = set()  # batches with pairs of an edge type that was left out


def note(batch: object, local: LocalBatch) -> None:
    """Call it for each batch that is handed out. A sample is forgotten when it dies, or the whole graph follows."""
    _WITHOUT_EDGES.clear()
    if local.pairs and any(
        key in local.edges and isinstance(local.edges[key].graph, Edgeless) for key, _ in local.pairs
    ):
        _WITHOUT_EDGES.add(id(batch))
        weakref.finalize(batch, _WITHOUT_EDGES.discard, id(batch))
    totals = {}
    whole = set()
    for nodes in local.nodes.values():
        if nodes.partition.is_whole:
            whole.add(nodes.partition.num_nodes)
        else:
            totals[nodes.partition.num_nodes] = nodes.graph.num_nodes
    if not totals:
        _TOTALS.clear()
        return
    _TOTALS[id(batch)] = {size: total for size, total in totals.items() if size != total and size not in whole}
    weakref.finalize(batch, _TOTALS.pop, id(batch), None)


def pass_on(batch: object, result: object) -> None:
    """A transform has made `result` of `batch`, which may now die."""
    if result is batch or not isinstance(result, BaseData):
        return
    if id(batch) in _TOTALS:
        _TOTALS[id(result)] = _TOTALS[id(batch)]
        weakref.finalize(result, _TOTALS.pop, id(result), None)
    if id(batch) in _WITHOUT_EDGES:
        _WITHOUT_EDGES.add(id(result))
        weakref.finalize(result, _WITHOUT_EDGES.discard, id(result))


def sampled_from(count: int) -> int | None:
    """If a living sample has `count` nodes of some type, how many the graph has of that type."""
    return next((totals[count] for totals in list(_TOTALS.values()) if count in totals), None)


def lacks_edges_of_pairs() -> bool:
    """Whether the latest batch lives, and has pairs of an edge type whose edges were left out."""
    return bool(_WITHOUT_EDGES)


def is_sample(batch: object) -> bool:
    return id(batch) in _TOTALS
