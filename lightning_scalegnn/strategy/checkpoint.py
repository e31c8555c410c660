"""Checkpoints are the plain module's, written atomically, plus one entry for the random state."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_scalegnn import schema
from lightning_scalegnn.comm.checkpoint import Checkpoint, on_rank_zero
from lightning_scalegnn.embedding import checkpoint as table_files
from lightning_scalegnn.loaders import following
from lightning_scalegnn.session.batches import made_whole
from lightning_scalegnn.session.generators import Generators
from lightning_scalegnn.session.table_choice import LARGE
from lightning_scalegnn.strategy.connection import Connection
from lightning_scalegnn.utils.randomness import RandomStream

KEY, VERSION = "scalegnn", 1


def save(
    checkpoint: Checkpoint,
    path: str | Path,
    write: Callable[[Checkpoint], None],
    module: nn.Module | None,
    connection: Connection,
    device: torch.device,
    in_shards: bool | None,
) -> None:
    """Collective. Add this package's entries to Lightning's checkpoint, and write it.

    Args:
        write: Writes a whole checkpoint to `path`.
        in_shards: Whether each rank writes its own rows of the tables. By default, only if no rank could hold them.
    """
    if connection.watch is not None:
        connection.watch.require_sound_device()
    random = connection.pool.world.run.random if connection.pool else RandomStream()
    checkpoint = {**checkpoint, **schema.entry_of(module), **following.entry_of(module)}
    finish = partial(_finished, random=random, device=device)
    if _writes_shards(table_files.sharded_bytes(checkpoint), connection, in_shards):
        table_files.save(checkpoint, path, connection.everyone, finish)
    elif connection.pool is None or connection.pool.world.rank == 0 or not connection.is_cut_off:
        whole = finish(table_files.on_rank_zero_whole(checkpoint))
        on_rank_zero(partial(write, whole), path, connection.everyone)


def load(path: str | Path, read: Callable[[str | Path], dict[str, Any]]) -> dict[str, Any]:
    """A checkpoint, given what reads one file. The tables of a sharded one stay on disk."""
    if not table_files.is_sharded(path):
        return read(path)
    return table_files.opened_for_run(read(os.path.join(path, table_files.MAIN)), path)


def _writes_shards(table_bytes: int, connection: Connection, in_shards: bool | None) -> bool:
    pool = connection.pool
    if table_bytes == 0 or pool is None:
        return False
    if pool.is_cut_off:
        raise RuntimeError("A rank has failed, and its rows of the tables with it. Use an earlier checkpoint.")
    if in_shards is not None:
        return in_shards
    room = min(pool.world.hosts.memory / 2, pool.budget.nbytes)
    return table_bytes > max(room, LARGE)


def _finished(checkpoint: Checkpoint, random: RandomStream, device: torch.device) -> Checkpoint:
    entry = {"version": VERSION, "seed": random.seed, "generators": Generators(device).state()}
    return {**made_whole(checkpoint), KEY: entry}


def read_entry(checkpoint: dict[str, Any], path: str | Path) -> dict[str, Any] | None:
    """`None` for a checkpoint that another strategy wrote."""
    state = checkpoint.get(KEY)
    if state is not None and state["version"] > VERSION:
        raise ValueError(
            f"{path} has checkpoint format {state['version']}, but this lightning-scalegnn reads up to {VERSION}. "
            "Upgrade the package."
        )
    return state


def require_version(found: int, newest: int, what: str) -> None:
    if found > newest:
        raise ValueError(
            f"{what} has format {found}, but this lightning-scalegnn reads up to {newest}. Upgrade the package."
        )
