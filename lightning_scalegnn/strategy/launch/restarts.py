"""Resumes a `fit` that SLURM or torchrun started again, from the last checkpoint that it wrote.

A restarted script logs to a new folder, so Lightning's "last" would find nothing. A note names that checkpoint instead.
"""

import itertools
import os
import re
import sys
import warnings
import zlib
from functools import partial
from pathlib import Path
from typing import Any

from lightning_scalegnn.comm import Group
from lightning_scalegnn.strategy.launch import rendezvous
from lightning_scalegnn.utils import atomic

_NOTED = 8  # The newest checkpoint may have been a temporary one, or never finished.
_strategies = itertools.count()


class Restarts:
    """Of one strategy. A script may have several, and fit several times with each."""

    def __init__(self) -> None:
        self._number, self._fits = next(_strategies), 0
        self._note: Path | None = None

    def begin(self, trainer: Any, everyone: Group) -> str | None:
        """Collective. Returns the checkpoint from which this call of the Trainer will resume, if any."""
        self._note = None
        if trainer.state.fn != "fit":
            return None
        self._fits += 1
        connector, job = trainer._checkpoint_connector, _job()
        if job and "://" not in str(trainer.default_root_dir):
            self._note = Path(trainer.default_root_dir, ".scalegnn", f"{job}-{self._number}-{self._fits}")
            # Under its own name, Lightning would load the requeue's checkpoint in every later `test` and job too.
            connector.hpc_save_path = self._requeue_checkpoint
        attempt = max(rendezvous.attempt(), int(os.environ.get("SLURM_RESTART_COUNT", 0)))
        (is_restart,) = everyone.all_reduce_ints([attempt], "max")
        path = everyone.broadcast_object(self._last_checkpoint(bool(is_restart)) if everyone.rank == 0 else None)
        if path is not None:
            connector._restore_modules_and_callbacks = partial(_restore, connector, path)
        return path

    def note(self, checkpoint: dict[str, object], path: str | Path) -> None:
        """On rank 0, once `path` is whole."""
        if self._note is not None and "optimizer_states" in checkpoint:
            paths = [str(path) if "://" in str(path) else os.path.abspath(path), *self._noted()]
            with atomic.writing(self._note) as file:
                file.write_text("\n".join(paths[:_NOTED]))

    def _requeue_checkpoint(self, _: object) -> str:
        return f"{self._note}.ckpt"

    def _noted(self) -> list[str]:
        return self._note.read_text().splitlines() if self._note is not None and self._note.exists() else []

    def _last_checkpoint(self, is_restart: bool) -> str | None:
        """A job's first attempt forgets any earlier job of its name."""
        if self._note is not None and not is_restart:
            self._note.unlink(missing_ok=True)
        noted = self._noted()
        path = next((path for path in noted if "://" in path or os.path.exists(path)), None)
        if noted and path is None:
            warnings.warn(f"This job was restarted, but its checkpoint {noted[0]} is gone.", stacklevel=1)
        return path


def _job() -> str | None:
    if "SLURM_JOB_ID" in os.environ:
        name = f"slurm-{os.environ['SLURM_JOB_ID']}"
    elif int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
        name = f"torchrun-{os.environ.get('TORCHELASTIC_RUN_ID')}"
    else:
        return None
    command = zlib.crc32(repr(sys.argv).encode())  # A job may run several scripts.
    return re.sub(r"[^\w-]", "_", f"{name}-{command:08x}")


def _restore(connector: Any, path: str, _: object = None, *args: object, **kwargs: object) -> None:
    """Lightning has chosen its checkpoint before the ranks can talk, so its next restore is given this one."""
    del connector._restore_modules_and_callbacks
    connector._restore_modules_and_callbacks(path, *args, **kwargs)
