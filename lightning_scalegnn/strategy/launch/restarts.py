"""Resumes a `fit` that SLURM or torchrun started again, from the last checkpoint that it wrote.

A restarted script logs to a new folder, so Lightning's "last" would find nothing. A note names that checkpoint instead.
"""

import itertools
import os
import re
import sys
import warnings
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lightning_scalegnn.comm import Group
from lightning_scalegnn.strategy.launch import rendezvous
from lightning_scalegnn.utils import atomic
from lightning_scalegnn.utils.patching import replaced

_NOTED = 8  # The newest checkpoint may have been a temporary one, or never finished.
_STOPPED = "\tstopped"  # ends the line of a checkpoint after which `fit` was to stop early
_RUNNING = "running"
# Variables that a scheduler or a launcher sets anew for each attempt.
_OF_ATTEMPT = re.compile(
    r"SLURM|SRUN|SBATCH|PMI|MPI|MASTER_|TORCH|NCCL|CUDA|GPU|VISIBLE|HOST|TMP|SSH|XDG|RANK|^PL_|^_$"
)
_strategies = itertools.count()


class Restarts:
    """Of one strategy. A script may have several, and fit several times with each."""

    def __init__(self) -> None:
        self._number, self._fits = next(_strategies), 0
        self._note: Path | None = None
        self._identity = ""

    def begin(self, trainer: Any, everyone: Group) -> str | None:
        """Collective. Returns the checkpoint from which this call of the Trainer will resume, if any."""
        self._note = None
        if trainer.state.fn != "fit":
            return None
        self._fits += 1
        connector, job = trainer._checkpoint_connector, _job()
        if job and "://" not in str(trainer.default_root_dir):
            self._note = Path(trainer.default_root_dir, ".scalegnn", f"{job}-{self._number}-{self._fits}")
            self._identity = _identity(trainer.lightning_module)
            # Under its own name, Lightning would load the requeue's checkpoint in every later `test` and job too.
            connector.hpc_save_path = self._requeue_checkpoint
        own = [rendezvous.attempt(), int(os.environ.get("SLURM_RESTART_COUNT", 0))]
        restarts, requeues = everyone.all_reduce_ints(own, "max")
        line = everyone.broadcast_object(self._last_checkpoint(restarts, requeues) if everyone.rank == 0 else None)
        if line is None:
            return None
        path = line.removesuffix(_STOPPED)
        trainer.should_stop = line.endswith(_STOPPED)
        unplaced = [callback for callback in trainer.checkpoint_callbacks if getattr(callback, "dirpath", "") is None]
        connector._restore_modules_and_callbacks = partial(_restore, connector, path, unplaced)
        return path

    def note(self, checkpoint: dict[str, object], path: str | Path, should_stop: bool) -> None:
        """On rank 0, once `path` is whole."""
        if self._note is not None and "optimizer_states" in checkpoint:
            line = str(path) if "://" in str(path) else os.path.abspath(path)
            paths = [line + _STOPPED if should_stop else line, *self._noted()]
            with atomic.writing(self._note) as file:
                file.write_text("\n".join(paths[:_NOTED]))

    def finish(self) -> None:
        """On rank 0, once `fit` has trained to its end."""
        if self._note is not None:
            self._record_state(self._identity)

    def _record_state(self, state: str) -> None:
        with atomic.writing(Path(f"{self._note}.state")) as file:
            file.write_text(state)

    def _may_be_another_runs(self, note: Path) -> bool:
        """A script may skip a command that has ended, and go on to the same command line with other settings."""
        job = note.name.rsplit("-", 2)[0]
        states = {path.stem: path.read_text() for path in note.parent.glob(f"{job}-*.state")}
        was_interrupted = _RUNNING in states.values()
        return not was_interrupted and states.get(note.name, self._identity) != self._identity

    def _requeue_checkpoint(self, _: object) -> str:
        return f"{self._note}.ckpt"

    def _noted(self) -> list[str]:
        return self._note.read_text().splitlines() if self._note is not None and self._note.exists() else []

    def _last_checkpoint(self, restarts: int, requeues: int) -> str | None:
        """Its line in the note, given how often torchrun and SLURM have started the job again."""
        if self._note is None:
            return None
        if restarts == 0:
            is_repeated = "SLURM_JOB_ID" in os.environ and self._count_start(requeues)
            if requeues and is_repeated and self._noted():
                warnings.warn(
                    "This job runs the same command line more than once, so its checkpoints cannot be told apart, and "
                    "it starts over. Give each run an argument of its own.",
                    stacklevel=1,
                )
            is_another_runs = bool(requeues) and not is_repeated and self._may_be_another_runs(self._note)
            if is_another_runs:
                warnings.warn(
                    "This command line has run to its end in this job, with another seed, `hparams` or environment, so "
                    "it starts over. Seed the script, and give each run an argument of its own.",
                    stacklevel=1,
                )
            if (
                is_repeated or is_another_runs or not requeues
            ):  # A job's first attempt forgets any earlier job of its name.
                self._note.unlink(missing_ok=True)
        self._record_state(_RUNNING)
        paths = {line: line.removesuffix(_STOPPED) for line in self._noted()}
        found = next((line for line, path in paths.items() if "://" in path or os.path.exists(path)), None)
        if paths and found is None:
            newest = next(iter(paths.values()))
            warnings.warn(f"This job was restarted, but its checkpoint {newest} is gone.", stacklevel=1)
        return found

    def _count_start(self, requeues: int) -> bool:
        """Whether this command line has run twice in one attempt, as in a loop over an environment variable."""
        record = Path(f"{self._note}.starts")
        starts = record.read_text().split() if record.exists() else []
        starts.append(str(requeues))
        with atomic.writing(record) as file:
            file.write_text(" ".join(starts))
        return len(set(starts)) < len(starts)


def _identity(module: Any) -> str:
    """A checksum of what may differ between two runs of one command line."""
    variables = sorted(item for item in os.environ.items() if _OF_ATTEMPT.search(item[0]) is None)
    return f"{zlib.crc32(repr((torch.initial_seed(), module.hparams, variables)).encode()):08x}"


def _job() -> str | None:
    if "SLURM_JOB_ID" in os.environ:
        name = f"slurm-{os.environ['SLURM_JOB_ID']}"
    elif int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
        name = f"torchrun-{os.environ.get('TORCHELASTIC_RUN_ID')}"
    else:
        return None
    command = zlib.crc32(repr(sys.argv).encode())  # A job may run several scripts.
    return re.sub(r"[^\w-]", "_", f"{name}-{command:08x}")


def _restore(connector: Any, path: str, unplaced: list[Any], _: object = None, *args: object, **kwargs: object) -> None:
    """Lightning has chosen its checkpoint before the ranks can talk, so its next restore is given this one.

    Args:
        unplaced: The `ModelCheckpoint`s without a `dirpath`. In a new folder they would forget their best checkpoint.
    """
    del connector._restore_modules_and_callbacks
    with ExitStack() as undo:
        for callback in unplaced:
            load = partial(_load_with_folder, callback, callback.load_state_dict)
            undo.enter_context(replaced(callback, "load_state_dict", load))
        connector._restore_modules_and_callbacks(path, *args, **kwargs)


def _load_with_folder(callback: Any, load: Callable[[dict[str, Any]], None], state: dict[str, Any]) -> None:
    callback.dirpath = state.get("dirpath", callback.dirpath)
    load(state)
