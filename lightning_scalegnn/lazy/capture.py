"""Parts a node's graph into its structure, which is a plan's key, and its values, which the plan runs on."""

from collections.abc import Collection
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

from lightning_scalegnn.lazy import ops
from lightning_scalegnn.lazy.graph import KNOWN, Node

INDICES = 0  # the slot of the indices of the rows that are asked for
NOTHING = 1  # the slot that holds `None`

_SERIAL = attrgetter("serial")


class Capture(NamedTuple):
    """Each node has a *slot* in `values`, and its operands have the slots after it."""

    structure: tuple[tuple[Any, ...], ...]  # for each node and input, the fields of a `terms.Entry`
    root: int
    values: list[Any]  # `None` for a node that is yet to be computed
    nodes: dict[int, Node]


def capture(root: Node, indices: Tensor | None = None) -> Capture:
    """All that is still needed for `root`. This runs for each plan of each step, so its entries are plain tuples."""
    needed = _with_ancestors([root])
    has_edges = root.is_reduced or root.is_message
    if has_edges:
        needed = _with_ancestors([root, *_other_reductions(needed)])
    structure: list[tuple[Any, ...]] = []
    values: list[Any] = [indices, None]
    nodes: dict[int, Node] = {}
    slots: dict[object, int] = {}  # by node, and for an input by the id of its tensor
    all_ends: dict[int, int] = {}
    for node in sorted(needed, key=_SERIAL):
        rows = []
        for source in node.rows:
            key = source if source.value is None else id(source.value)
            if key not in slots:
                slots[key] = len(values)
                structure.append((len(values), KNOWN, source.dtype, source.row_dim, source.row_shape))
                values.append(source.value)
            rows.append(slots[key])
        slot = len(values)
        slots[node] = slot
        nodes[slot] = node
        values.append(None)
        values += node.operands
        selected = None
        if node.selections and (known := node.known_at(indices)) is not None:
            selected = len(values)
            values.append(known)
        ends = None
        if node.op.has_ends:
            ends = all_ends.setdefault(id(node.operands[0]), len(all_ends))
        is_owned = node.owner() is not None
        own_slot = None
        if has_edges and is_owned and node is not root:
            own_slot = len(values)
            values.append(node)
        is_shared = len(node.users) > 1 and not needed.issuperset(node.waiting_users())
        structure.append(
            (
                slot,
                node.op,
                node.dtype,
                node.row_dim,
                node.row_shape,
                node.attrs,
                tuple(rows),
                len(node.operands),
                node.records_grad,
                node.is_chunked,
                is_owned,
                is_shared,
                ends,
                selected,
                own_slot,
            )
        )
    return Capture(tuple(structure), slots[root], values, nodes)


def _with_ancestors(nodes: list[Node]) -> set[Node]:
    """`nodes`, and what they follow from and is yet to be computed."""
    found = set(nodes)
    for node in nodes:
        for source in node.rows:
            if source.value is None and source not in found:
                found.add(source)
                nodes.append(source)
    return found


def _other_reductions(needed: Collection[Node]) -> list[Node]:
    """The scatters of the same messages that are not needed yet. One pass over the edges may serve them too."""
    messages = [node for node in needed if node.is_chunked and len(node.users) > 1]
    seen = set(needed)
    scatters = []
    for message in messages:
        for user in message.waiting_users():
            if user in seen:
                continue
            seen.add(user)
            if user.op is ops.SCATTER:
                scatters.append(user)
            else:
                messages.append(user)
    return scatters
