"""Checkpoints are the plain module's, written atomically, plus one entry for the random state."""

from pathlib import Path
from typing import Any

import torch

from lightning_scalegnn.comm.checkpoint import Checkpoint
from lightning_scalegnn.session.batches import made_whole
from lightning_scalegnn.session.generators import Generators
from lightning_scalegnn.utils.randomness import RandomStream

KEY, VERSION = "scalegnn", 1


def finished(checkpoint: Checkpoint, random: RandomStream, device: torch.device) -> Checkpoint:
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
