"""Checkpoints are the plain module's, written atomically, plus one entry for the random state."""

from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from lightning_scalegnn.comm.checkpoint import Checkpoint
from lightning_scalegnn.strategy.batches import made_whole
from lightning_scalegnn.strategy.generators import Generators
from lightning_scalegnn.utils.patching import replaced

KEY, VERSION = "scalegnn", 1


def finished(checkpoint: Checkpoint, seed: int, device: torch.device) -> Checkpoint:
    return {**made_whole(checkpoint), KEY: {"version": VERSION, "seed": seed, "generators": Generators(device).state()}}


def read_entry(checkpoint: dict[str, Any], path: str | Path) -> dict[str, Any] | None:
    """`None` for a checkpoint that another strategy wrote."""
    state = checkpoint.get(KEY)
    if state is not None and state["version"] > VERSION:
        raise ValueError(
            f"{path} has checkpoint format {state['version']}, but this lightning-scalegnn reads up to {VERSION}. "
            "Upgrade the package."
        )
    return state


def finished_epochs_left_behind(fit_loop: Any, lightning: ModuleType) -> AbstractContextManager[None]:
    """With `max_steps`, Lightning would re-enter an epoch that had ended, and so skip the next one's samples."""
    load_state_dict = fit_loop.load_state_dict

    def load(*args: object, **kwargs: object) -> None:
        load_state_dict(*args, **kwargs)
        epochs = fit_loop.epoch_progress.current
        if epochs.ready == epochs.started == epochs.processed:
            lightning.loops._Loop.restarting.fset(fit_loop, False)

    return replaced(fit_loop, "load_state_dict", load)
