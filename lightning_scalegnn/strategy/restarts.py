"""Resumes a `fit` that SLURM or torchrun started again, from the last checkpoint that it wrote.

A restarted script logs to a new folder, so Lightning's "last" would find nothing. A note names that checkpoint instead.
"""

import itertools
import os
import re
import sys
import zlib
from pathlib import Path
from typing import Any

from lightning_scalegnn.comm.group import Group

_fits = itertools.count()  # A script may fit several times.


class Restarts:
    """For one call of `fit`."""

    def __init__(self, root: str) -> None:
        names = [f"slurm-{os.environ['SLURM_JOB_ID']}"] if "SLURM_JOB_ID" in os.environ else []
        if not names and int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
            names = [f"torchrun-{os.environ.get('TORCHELASTIC_RUN_ID')}"]
        command = zlib.crc32(repr(sys.argv).encode())  # A job may run several scripts.
        name = re.sub(r"[^\w-]", "_", "-".join([*names, f"{command:08x}", "fit", str(next(_fits))]))
        self._note = Path(root, ".scalegnn", name) if names and "://" not in root else None

    def last_checkpoint(self, everyone: Group) -> str | None:
        """Collective. `None` on a job's first attempt, which forgets any earlier job of its name."""
        attempts = (int(os.environ.get(name, 0)) for name in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"))
        (is_restart,), path = everyone.all_reduce_ints([max(attempts)], "max"), None
        if everyone.rank == 0 and self._note is not None and self._note.exists():
            path = self._note.read_text() if is_restart else self._note.unlink()  # type: ignore[func-returns-value]
        return everyone.broadcast_object(path if path and ("://" in path or os.path.exists(path)) else None)

    def note(self, checkpoint: dict[str, Any], path: Any) -> None:
        """On rank 0, once `path` is whole."""
        if self._note is not None and "optimizer_states" in checkpoint:
            self._note.parent.mkdir(parents=True, exist_ok=True)
            partial = self._note.with_suffix(".partial")
            partial.write_text(str(path) if "://" in str(path) else os.path.abspath(path))
            partial.replace(self._note)


def resume_from(path: str, connector: Any) -> None:
    """Lightning has chosen its checkpoint before the ranks can talk, so its next restore is given this one."""

    def restore(_: Any = None, *args: Any, **kwargs: Any) -> None:
        del connector._restore_modules_and_callbacks
        connector._restore_modules_and_callbacks(path, *args, **kwargs)

    connector._restore_modules_and_callbacks = restore
