"""Remembers the sizes of the samples that steps are working on, since an ordinary tensor cannot tell."""

import weakref

from lightning_scalegnn.sampling.local_batch import LocalBatch

_TOTALS: dict[int, dict[int, int]] = {}  # by batch: from a type's nodes in the sample to those in the graph


def note(batch: object, local: LocalBatch) -> None:
    """Call it for each batch that is handed out. A sample is forgotten when it dies, or the whole graph follows."""
    if local.is_whole:
        _TOTALS.clear()
        return
    sampled = [nodes for nodes in local.nodes.values() if not nodes.partition.is_whole]
    whole = {nodes.partition.num_nodes for nodes in local.nodes.values() if nodes.partition.is_whole}
    totals = {nodes.partition.num_nodes: nodes.graph.num_nodes for nodes in sampled}
    _TOTALS[id(batch)] = {size: total for size, total in totals.items() if size != total and size not in whole}
    weakref.finalize(batch, _TOTALS.pop, id(batch), None)


def sampled_from(count: int) -> int | None:
    """If a living sample has `count` nodes of some type, how many the graph has of that type."""
    return next((totals[count] for totals in list(_TOTALS.values()) if count in totals), None)


def is_sample(batch: object) -> bool:
    return id(batch) in _TOTALS
