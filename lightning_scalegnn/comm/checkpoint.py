"""Rank 0 writes a checkpoint's file atomically, and all ranks learn whether it could."""

import errno
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.plugins import TorchCheckpointIO

from lightning_scalegnn.comm import checkpoint_folder
from lightning_scalegnn.comm.group import Group
from lightning_scalegnn.utils import atomic
from lightning_scalegnn.utils.paths import is_real_folder

Checkpoint = dict[str, object]


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own copies across file systems, hides a refused write, and removes whole folders unseen."""

    def save_checkpoint(self, checkpoint: Checkpoint, path: str | Path, storage_options: object = None) -> None:
        target = local_path(path)
        if storage_options is not None or target is None:
            return super().save_checkpoint(checkpoint, path, storage_options)
        check_place_of_file(target)
        with atomic.Workspace(target) as workspace:
            _write(checkpoint, workspace.new)
            check_place_of_file(target)  # The writing may have taken minutes.
            if is_real_folder(target):
                workspace.replace_target()
            else:
                atomic.publish(workspace.new, target)

    def remove_checkpoint(self, path: str | Path) -> None:
        target = local_path(path)
        if target is None:
            super().remove_checkpoint(path)
        elif not is_real_folder(target):
            target.unlink(missing_ok=True)
        else:
            checkpoint_folder.remove(target)
            if target.exists() and (others := checkpoint_folder.foreign(target)):
                warnings.warn(f"{target} stays, since it holds {others[0]}, which is no checkpoint's.", stacklevel=1)


def check_place_of_file(target: Path) -> None:
    """A file may replace a folder only if that is a sharded checkpoint and nothing else."""
    if not target.is_dir():
        return
    if not checkpoint_folder.has_own_main(target):
        raise FileExistsError(f"{target} is a folder, and no sharded checkpoint. Name a file, which may be inside it.")
    if others := checkpoint_folder.foreign(target):
        raise FileExistsError(
            f"{target} holds {others[0]}, which is no part of the checkpoint and would be deleted with it. Move it "
            "away, or name another path."
        )


def local_path(path: str | Path) -> Path | None:
    """`None` for the URL of a remote file system."""
    filesystem, name = url_to_fs(str(path))
    return Path(name) if isinstance(filesystem, LocalFileSystem) else None


def _write(checkpoint: Checkpoint, path: Path) -> None:
    try:
        with path.open("xb") as file:
            torch.save(checkpoint, file)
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
    is_refusal = isinstance(error, FileExistsError) and error.errno is None
    number = errno.EEXIST if is_refusal else getattr(error, "errno", None)
    failure = world.broadcast_object(error and (number, f"{type(error).__name__}: {error}"))
    if failure:
        number, reason = failure
        message = f"Could not write the checkpoint {path} ({reason}). An earlier file at that path is unchanged."
        raise (OSError(number, message) if number else RuntimeError(message)) from error
