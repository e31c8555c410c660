"""The one collective that ends a step. With it all ranks learn what any of them wants to do next."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from lightning_scalegnn.comm.ledger import require_in_step
from lightning_scalegnn.session.batches import Batches
from lightning_scalegnn.session.generators import Draws
from lightning_scalegnn.session.grids import GridPool


class Flags(NamedTuple):
    """What a rank has learnt alone, from a signal, a clock or its replica's loss. The highest value of each holds."""

    sigterm: int = 0
    requeue_signal: int = 0  # its number
    should_stop: int = 0


AnyFlags = TypeVar("AnyFlags", bound=tuple[int, ...])  # `Flags`, or a loop's own named tuple


def after_training_step(flags: AnyFlags, pool: GridPool, batches: Batches, draws: Draws) -> AnyFlags:
    """Collective. The flags travel with the step's digest and the next batch's sizes."""
    world = pool.world
    replica = pool.replica(training=True)
    has_drawn = replica.size > 1 and (draws.look() or draws.were_seen)
    upcoming = batches.upcoming()
    own_counts = upcoming.own_counts() if upcoming else []
    parts: list[Sequence[int]] = [flags, [has_drawn], world.ledger.marks, own_counts]
    all_flags, have_drawn, marks, counts = _gathered(parts, pool)
    require_in_step(marks[world.hosts.by_host], replica.size)
    if upcoming:
        upcoming.set_counts(counts[upcoming.grid.replica.members].T.tolist())
    draws.are_expected = bool(have_drawn.any())
    return type(flags)(*all_flags.max(0).tolist())


def after_evaluation_step(flags: Flags, pool: GridPool) -> Flags:
    """Collective. The flags travel with the step's digest."""
    all_flags, marks = _gathered([flags, pool.world.ledger.marks], pool)
    require_in_step(marks, pool.world.size)
    return Flags(*all_flags.max(0).tolist())


def _gathered(parts: Sequence[Sequence[int]], pool: GridPool) -> list[np.ndarray]:
    """For each part, a table with a row for each rank."""
    table = pool.world.everyone.all_gather_ints([value for part in parts for value in part])
    tables = []
    start = 0
    for part in parts:
        tables.append(table[:, start : start + len(part)])
        start += len(part)
    return tables
