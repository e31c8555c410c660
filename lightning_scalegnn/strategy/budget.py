"""The user's `memory_budget` and `offload_dir`."""

import math
import numbers
import os
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from lightning_scalegnn.comm.grid import World
from lightning_scalegnn.paging import Offloader, scratch
from lightning_scalegnn.utils.units import parse_bytes


@dataclass(frozen=True)
class Budget:
    nbytes: float = math.inf
    folder: str | None = None

    @classmethod
    def parse(cls, budget: Any, folder: Any) -> "Budget":
        if not isinstance(folder, str | os.PathLike | None):
            raise TypeError(f"`offload_dir` is {folder!r}, but must be the path of a folder.")
        if isinstance(budget, str):
            budget = parse_bytes("`memory_budget`", budget)
        if budget is not None and (isinstance(budget, bool) or not isinstance(budget, numbers.Real) or not budget >= 1):  # type: ignore[operator]
            raise ValueError(
                f'`memory_budget` is {budget!r}, but must be a number of bytes or a size such as "8GiB", or `None`.'
            )
        path = None if folder is None else os.path.abspath(Path(folder).expanduser())
        return cls(math.inf if budget is None else float(budget), path)

    def offloader(self, world: World) -> Offloader | None:
        """Collective: if one rank cannot write to its scratch folder, all raise."""
        if math.isinf(self.nbytes):
            return None
        folder, failure = self.folder or tempfile.gettempdir(), None
        if world.device.type == "cpu":
            try:
                scratch.check_folder(folder)
            except OSError as error:
                failure = error.errno, f"On rank {world.rank}, {error.strerror}"
        if failures := [failure for failure in world.everyone.all_gather_object(failure) if failure]:
            raise OSError(*failures[0])
        if world.device.type == "cpu" and world.rank == 0 and _is_in_memory(folder):
            warnings.warn(
                f"The scratch folder {folder} is itself in memory, so `memory_budget` saves none. Set `offload_dir` to "
                "a folder on a disk.",
                stacklevel=2,
            )
        return Offloader.of(int(self.nbytes), world.device, folder)


def _is_in_memory(folder: str) -> bool:
    mounts = [
        mount for mount in psutil.disk_partitions(all=True) if Path(folder).resolve().is_relative_to(mount.mountpoint)
    ]
    return bool(mounts) and max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype in ("tmpfs", "ramfs")
