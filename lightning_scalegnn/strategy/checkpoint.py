"""Checkpoints are the plain module's, written atomically, plus one entry for the random state."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from lightning_scalegnn.comm.checkpoint import Checkpoint
from lightning_scalegnn.strategy.batches import made_whole
from lightning_scalegnn.strategy.generators import Generators
from lightning_scalegnn.utils.patching import replaced
from lightning_scalegnn.utils.randomness import RandomStream

KEY, VERSION = "scalegnn", 1


def finished(checkpoint: Checkpoint, random: RandomStream, device: torch.device) -> Checkpoint:
    entry = {"version": VERSION, "seed": random.seed, "generators": Generators(device).state()}
    return {**made_whole(checkpoint), KEY: entry | {"rules": 1 if random.first_rules else 2}}


def random_stream(resumed: Mapping[str, Any] | None) -> RandomStream:
    if resumed is None:
        return RandomStream(torch.initial_seed())
    return RandomStream(resumed["seed"], first_rules=resumed.get("rules", 1) == 1)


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
