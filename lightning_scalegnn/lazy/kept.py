"""Keeps the tensors that outlive a step from holding that step's graph, and so its batch."""

from lightning_scalegnn.comm import World
from lightning_scalegnn.lazy import ops
from lightning_scalegnn.lazy.graph import Node, Selected, known, next_serial, waiting
from lightning_scalegnn.lazy.run import all_rows
from lightning_scalegnn.utils.brackets import no_model

_step_began = 0  # the serial of the step's first node


@no_model
def finish_step(world: World) -> None:
    """Leave no node waiting that was recorded before this step. Each rank does this by itself.

    A tensor that the user keeps is computed, but only a step later: one that each step replaces need never be. So is
    one that later nodes read, such as the last step's running sum. A node that only slices of it refer to keeps just
    their rows, through which a write to one slice reaches the others.
    """
    global _step_began
    nodes = waiting()
    while nodes:
        node = nodes.pop()  # The youngest comes first, and may be the last to hold older ones.
        if node.value is not None or node.executor.grid.world is not world:
            continue
        if node.owner() is not None or node.waiting_users():
            if node.serial < _step_began:
                all_rows(node)
        elif node.selections:
            node.replace_op(ops.ASSEMBLED, node.row_dim, (node.count, *node.selections))
    _step_began = next_serial()
    if world.run.shown_plans is not None:
        world.run.shown_plans.bytes_sent = world.ledger.bytes_sent.copy()


def detached(node: Node) -> Node:
    """A node that has the memory of a computed one, and counts its writes, but has no history."""
    assert node.value is not None
    alias = known(node.executor, node.value.detach(), node.row_dim)
    alias.first_version = node.first_version
    return alias


def detach_selections(node: Node) -> None:
    """Drop the history of a node that has kept just the rows of its slices."""
    node.selections = tuple(Selected(indices, rows.detach()) for indices, rows in node.selections)
    node.operands = (node.count, *node.selections)
