"""Rank 0 writes a checkpoint's file atomically, and all ranks learn whether it could."""

import shutil
from collections.abc import Callable
from pathlib import Path

import torch
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.plugins import TorchCheckpointIO

from lightning_scalegnn.comm.group import Group
from lightning_scalegnn.utils import atomic

Checkpoint = dict[str, object]
MAIN = "checkpoint.pt"  # in the folder of a sharded checkpoint


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own copies across file systems and hides a refused write."""

    def save_checkpoint(self, checkpoint: Checkpoint, path: str | Path, storage_options: object = None) -> None:
        filesystem, local_path = url_to_fs(str(path))
        if storage_options is not None or not isinstance(filesystem, LocalFileSystem):
            return super().save_checkpoint(checkpoint, path, storage_options)
        try:
            with atomic.writing(target := Path(local_path)) as unfinished:
                with unfinished.open("xb") as file:
                    torch.save(checkpoint, file)
                if (target / MAIN).exists():  # A sharded checkpoint is there, which goes only once this one is safe.
                    atomic.sync(unfinished)
                    shutil.rmtree(target)
        except RuntimeError as error:  # torch's zip writer hides the file's own error behind one of its own.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def on_rank_zero(write: Callable[[], object], path: str | Path, world: Group) -> None:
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
