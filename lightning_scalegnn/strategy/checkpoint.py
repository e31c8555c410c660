"""Checkpoints are the plain module's, written atomically, plus one entry for the random state."""

import os
import shutil
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.plugins import TorchCheckpointIO

from lightning_scalegnn.comm.group import Group
from lightning_scalegnn.strategy.generators import Generators
from lightning_scalegnn.utils.patching import replaced

KEY, VERSION = "scalegnn", 1


def entry(seed: int, device: torch.device) -> dict[str, Any]:
    return {"version": VERSION, "seed": seed, "generators": Generators(device).state()}


def read_entry(checkpoint: dict[str, Any], path: Any) -> dict[str, Any] | None:
    """`None` for a checkpoint that another strategy wrote."""
    state = checkpoint.get(KEY)
    if state is not None and state["version"] > VERSION:
        raise ValueError(
            f"{path} has checkpoint format {state['version']}, but this lightning-scalegnn reads up to {VERSION}. "
            "Upgrade the package."
        )
    return state


def finished_epochs_left_behind(fit_loop: Any, lightning: Any) -> AbstractContextManager[None]:
    """With `max_steps`, Lightning would re-enter an epoch that had ended, and so skip the next one's samples."""
    load_state_dict = fit_loop.load_state_dict

    def load(*args: Any, **kwargs: Any) -> None:
        load_state_dict(*args, **kwargs)
        epochs = fit_loop.epoch_progress.current
        if epochs.ready == epochs.started == epochs.processed:
            lightning.loops._Loop.restarting.fset(fit_loop, False)

    return replaced(fit_loop, "load_state_dict", load)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own copies across file systems and hides a refused write."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        filesystem, local_path = url_to_fs(str(path))
        if storage_options is not None or not isinstance(filesystem, LocalFileSystem):
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        target = Path(local_path)
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            with partial.open("xb") as file:
                torch.save(checkpoint, file)
                file.flush()
                os.fsync(file.fileno())
            if (target / "checkpoint.pt").exists():  # A sharded checkpoint was there.
                shutil.rmtree(target)
            partial.replace(target)
        except RuntimeError as error:  # torch's zip writer hides the file's own error behind one of its own.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
        finally:
            partial.unlink(missing_ok=True)


def on_rank_zero(write: Callable[[], None], path: Any, world: Group) -> None:
    """If it fails, every rank raises."""
    error = None
    if world.rank == 0:
        try:
            write()
        except Exception as caught:
            error = caught
    failure = world.broadcast_object(error and (getattr(error, "errno", None), f"{type(error).__name__}: {error}"))
    if failure:
        number, reason = failure
        message = f"Could not write the checkpoint {path} ({reason}). An earlier file at that path is unchanged."
        raise (OSError(number, message) if number else RuntimeError(message)) from error
