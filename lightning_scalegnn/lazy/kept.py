"""Keeps the tensors that outlive a step from holding that step's graph, and so its batch."""

from lightning_scalegnn.comm import World
from lightning_scalegnn.lazy import ops
from lightning_scalegnn.lazy.graph import next_serial, waiting
from lightning_scalegnn.lazy.run import all_rows

_step_began = 0  # the serial of the step's first node


def finish_step(world: World) -> None:
    """Leave no node waiting that was recorded before this step. Each rank does this by itself.

    A tensor that the user keeps is computed, but only a step later: one that each step replaces need never be. A node
    that only slices of it refer to keeps just their rows, through which a write to one slice reaches the others.
    """
    global _step_began
    nodes = waiting()
    while nodes:
        node = nodes.pop()  # The youngest comes first, and may be the last to hold older ones.
        if node.value is not None or node.executor.grid.world is not world:
            continue
        if node.owner() is not None:
            if node.serial < _step_began:
                all_rows(node)
        elif node.selections and not node.waiting_users():
            node.replace_op(ops.ASSEMBLED, node.row_dim, (node.count, *node.selections))
    _step_began = next_serial()
    if world.run.shown_plans is not None:
        world.run.shown_plans.bytes_sent = world.ledger.bytes_sent.copy()
