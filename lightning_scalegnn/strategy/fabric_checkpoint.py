"""Fabric's checkpoints: the user's own dictionary, plus an entry for the random state and one for the loop."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lightning_scalegnn.embedding import checkpoint as table_files
from lightning_scalegnn.embedding import optimizer as table_state
from lightning_scalegnn.session.loop import Loop
from lightning_scalegnn.strategy import checkpoint as checkpoints
from lightning_scalegnn.strategy import passes

KEY, VERSION = "scalegnn_loop", 1


def entries(loop: Loop, checkpoint: dict[str, Any], precision: Any) -> dict[str, Any]:
    """What to add to the user's `checkpoint`."""
    if taken := sorted(checkpoint.keys() & {KEY, checkpoints.KEY, table_files.KEY}):
        raise ValueError(f"The state has the key {taken[0]!r}, which the strategy needs for itself. Rename it.")
    return {KEY: {"version": VERSION, "precision": precision.state_dict(), **loop.state()}}


def load(
    path: str | Path, read: Callable[[str | Path], Any], state: Any, strict: bool, loop: Loop, precision: Any
) -> dict[str, Any]:
    """As `Strategy.load_checkpoint`. A run is resumed, with its random state, only if an optimizer is loaded."""
    if table_files.is_sharded(path):
        checkpoint = table_files.opened(read(os.path.join(path, table_files.MAIN)), path)
    else:
        checkpoint = read(path)
    if isinstance(state, nn.Module | Optimizer):
        _load_into(state, checkpoint, strict, loop)
        return {}
    random = checkpoints.read_entry(checkpoint, path)
    checkpoint.pop(checkpoints.KEY, None)
    entry = checkpoint.pop(KEY, None)
    if entry is not None:
        checkpoints.require_version(entry["version"], VERSION, f"The loop in {path}")
    state = {} if state is None else state
    if strict and (missing := [name for name in state if name not in checkpoint]):
        raise KeyError(f"{path} has no {missing[0]!r}, but {list(checkpoint)}. Pass `strict=False` to load the rest.")
    names = [name for name in state if name in checkpoint]
    for name in names:
        target = passes.stand_in(state[name])
        saved = checkpoint.pop(name)
        if passes.load_later(target, saved):
            continue
        if hasattr(target, "state_dict") and hasattr(target, "load_state_dict"):
            _load_into(target, saved, strict, loop)
        else:
            state[name] = table_files.read_whole(saved)
    if entry is not None and random is not None and any(isinstance(state[name], Optimizer) for name in names):
        if entry["precision"]:
            precision.load_state_dict(entry["precision"])
        loop.resume(entry, random["generators"])
    return table_files.read_whole(checkpoint)


def _load_into(target: Any, saved: Any, strict: bool, loop: Loop) -> None:
    """Each rank reads only its own rows of a table that is sharded."""
    if isinstance(target, Optimizer):
        target.load_state_dict(table_state.with_own_state(target, saved))
    elif isinstance(target, nn.Module):
        _require_memory(target)
        target.load_state_dict(loop.session.tables.loadable(target, saved), strict=strict)
    else:
        target.load_state_dict(table_files.read_whole(saved))


def _require_memory(module: nn.Module) -> None:
    for name, parameter in module.named_parameters():
        if parameter.is_meta:
            raise ValueError(
                f"`{name}` is on the `meta` device, so it would drop the values that are loaded into it. Call "
                "`fabric.setup` on the model before `fabric.load`."
            )
