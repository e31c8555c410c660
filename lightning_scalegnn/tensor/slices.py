"""Keeps a detached slice from holding the history of the tensor that it was cut from.

In torch, `out[:count].detach()` has no history. Here it has a link to `out`, which has one, and with it the batch's
blocks and whatever backward has not freed. Only views that are not detached need that history.
"""

import weakref

from lightning_scalegnn.lazy import Node, kept, ops
from lightning_scalegnn.tensor.mirror import Mirror

_RECENT: "list[weakref.ref[Mirror]]" = []  # of this step
_EARLIER: "list[weakref.ref[Mirror]]" = []  # of the step before, whose backward has run by the end of this one


def follow(link: Mirror) -> None:
    """`link` is that of a new slice. It must not communicate, since each rank drops histories by itself."""
    reference = weakref.ref(link)
    if isinstance(link.shard, Node):
        link.shard.slices += (reference,)
    if link.copy.requires_grad:
        _RECENT.append(reference)


def finish_step() -> None:
    """Drop the history of the last step's slices that have only detached views left."""
    while _EARLIER:
        link = _EARLIER.pop()()  # The youngest comes first, and may hold a view of an older one.
        if link is not None and not _has_views(link):
            _drop_history(link)
    _EARLIER.extend(_RECENT)
    _RECENT.clear()


def _has_views(link: Mirror) -> bool:
    """A view holds its base, and a detached one holds only the memory."""
    return link.copy._base is not None or link.copy._use_count() > 1  # type: ignore[attr-defined]


def _drop_history(link: Mirror) -> None:
    shard = link.shard
    if not isinstance(shard, Node):
        link.shard = shard.detach()
    elif shard.value is not None and shard.owner() is None:
        link.shard = kept.detached(shard)
    elif shard.op is ops.ASSEMBLED and not _has_other_views(shard):
        kept.detach_selections(shard)
    else:
        return
    link.copy = link.copy.detach()


def _has_other_views(node: Node) -> bool:
    links = [reference() for reference in node.slices]
    return any(link is not None and _has_views(link) for link in links)
