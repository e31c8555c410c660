"""The job's grids: one with replicas for training, and one of all ranks for evaluation."""

import math
import numbers
import os
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from lightning_scalegnn import planner
from lightning_scalegnn.comm import Grid, GridShape, Group, World
from lightning_scalegnn.comm.grid import factorisations
from lightning_scalegnn.comm.hosts import spare_memory
from lightning_scalegnn.embedding.table import CurrentBatch
from lightning_scalegnn.paging import Offloader, scratch
from lightning_scalegnn.sampling import Residence
from lightning_scalegnn.sampling.holdings import Holdings
from lightning_scalegnn.sampling.resident_rows import Pinning
from lightning_scalegnn.utils.units import parse_bytes

_RESIDENT = "SCALEGNN_RESIDENT"
_PINNED = "SCALEGNN_PINNED"
_PINNED_SHARE = 0.5  # of the host's unused memory. The system cannot take pinned pages back.
_COPIES_OF_A_WEIGHT = 4  # with its gradient and two moments


@dataclass(frozen=True)
class GridOptions:
    """The user's `grid` and `data_parallel`."""

    axes: tuple[int, int, int] | None = None
    replicas: int | None = None

    @classmethod
    def parse(cls, grid: str | Sequence[int], data_parallel: int | None) -> "GridOptions":
        is_auto = isinstance(grid, str) and grid == "auto"
        if not is_auto and (isinstance(grid, str) or not isinstance(grid, Sequence) or len(grid) != 3):
            raise ValueError(
                f'`grid` is {grid!r}, but must be "auto" or three sizes (x, y, z), such as (2, 2, 2). '
                "Replicas are set by `data_parallel`."
            )
        if data_parallel is not None and (type(data_parallel) is not int or data_parallel < 1):
            raise ValueError(
                f"`data_parallel` is {data_parallel!r}, but must be a whole number of replicas, 1 or more."
            )
        return cls(None if isinstance(grid, str) else GridShape(grid[0], grid[1], grid[2]).axes, data_parallel)

    def replicas_among(self, world_size: int) -> int:
        if self.replicas and world_size % self.replicas:
            divisors = [size for size in range(1, world_size + 1) if world_size % size == 0]
            raise ValueError(
                f"`data_parallel={self.replicas}` does not divide the job's {world_size} devices. "
                f"Use one of {divisors}."
            )
        if self.axes is None:
            return self.replicas or 1
        size = GridShape(*self.axes).replica_size
        replicas = self.replicas or world_size // size
        if size * replicas != world_size:
            shapes = sorted(factorisations(world_size // (self.replicas or 1)), key=lambda axes: (max(axes), axes))
            needs = f"{size * replicas} for {replicas} replicas" if self.replicas else f"a multiple of {size}"
            raise ValueError(
                f"`grid={self.axes}` does not match the job's {world_size} devices: it needs {needs}. "
                f'Use `grid="auto"`, or one of {", ".join(map(str, shapes[:6]))}.'
            )
        return replicas


@dataclass(frozen=True)
class Budget:
    """The user's `memory_budget` and `offload_dir`."""

    nbytes: float = math.inf
    folder: str | None = None

    @classmethod
    def parse(cls, budget: float | str | None, folder: str | os.PathLike[str] | None) -> "Budget":
        if not isinstance(folder, str | os.PathLike | None):
            raise TypeError(f"`offload_dir` is {folder!r}, but must be the path of a folder.")
        if isinstance(budget, str):
            budget = parse_bytes("`memory_budget`", budget)
        if budget is not None and (isinstance(budget, bool) or not isinstance(budget, numbers.Real) or not budget >= 1):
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
    path = Path(folder).resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    return bool(mounts) and max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype in ("tmpfs", "ramfs")


class GridPool:
    """A world's grids. One is made when the first batch tells the planner its size, which is collective.

    Attributes:
        is_cut_off: Whether a fault has closed the world's groups.
    """

    def __init__(self, world: World, options: GridOptions, budget: Budget) -> None:
        # Chunks are cut alike on all ranks, so the smallest budget holds.
        budget = replace(budget, nbytes=min(world.everyone.all_gather_object(budget.nbytes)))
        self.world, self._options, self.budget = world, options, budget
        self.replicas = options.replicas_among(world.size)
        ranks = np.reshape(world.hosts.by_host, (self.replicas, -1))
        self._replica, self._data = world.group("replica", ranks), world.group("data", ranks.T)
        world.ledger.replica = frozenset(self._replica.members) if self.replicas > 1 else None
        self._cluster = self._survey()
        self._model = planner.Model((), 0)
        self.shapes: dict[bool, GridShape] = {}  # by whether it is for training
        self._grids: dict[tuple[GridShape, Offloader | None], Grid] = {}
        self._tiler: Offloader | None = None  # for evaluation, where the user has named no budget
        self.offloader: Offloader | None = None
        self.residence: Residence | None = None
        self.current: dict[bool, CurrentBatch] = {}  # by whether it is for training
        self.is_cut_off = False

    @classmethod
    def of(cls, world: World, options: GridOptions, budget: Budget) -> "GridPool":
        """Collective the first time. Later runs on this world share its groups, and what it has measured."""
        return world.memo.get((cls, options, budget), lambda: cls(world, options, budget))

    def replica(self, training: bool) -> Group:
        """The ranks that share this rank's batch."""
        return self._replica if training or self.replicas == 1 else self.world.everyone

    def across_replicas(self, training: bool) -> Group:
        """One rank for each batch of the current step."""
        if training and not self.is_cut_off:
            return self._data
        return Group("data", ledger=self.world.ledger)

    def current_batch(self, training: bool) -> CurrentBatch:
        return self.current.get(training) or CurrentBatch(self.flat_grid(training))

    def grid(self, shape: GridShape, offloader: Offloader | None = None) -> Grid:
        if (shape, offloader) not in self._grids:
            self._grids[shape, offloader] = Grid(self.world, shape, offloader)
        return self._grids[shape, offloader]

    def planned_grid(self, workload: planner.Workload) -> Grid:
        training, model, cluster = workload.training, self._model, self._cluster
        if training not in self.shapes:
            # Replicas with their own loaders see different batches.
            first = self.world.everyone.broadcast_object(workload)
            planner.require_budget(first, model, cluster)
            self.shapes[training] = self.world.everyone.broadcast_object(self._shape(first))
        shape = self.shapes[training]
        step = planner.estimate(shape, workload, model, cluster)
        if self.residence is not None and _RESIDENT not in os.environ:
            self.residence.shrink_to(min(self.residence.room, step.room))  # The larger of the two steps decides.
        if budget := planner.budget_to_fit(shape, workload, model, cluster):
            self._tiler = self._tiler or replace(self.budget, nbytes=budget).offloader(self.world)
            return self.grid(shape, self._tiler)
        return self.grid(shape, self.offloader if step.offloads else None)

    def most_replicas(self, workload: planner.Workload) -> int:
        return planner.most_replicas(workload, self._model, self._cluster)

    def flat_grid(self, training: bool) -> Grid:
        """For rows that belong to no graph."""
        return self.grid(GridShape(self.replica(training).size, data=self.replicas if training else 1))

    def reason(self, workload: planner.Workload) -> str:
        """Why the planner took its grid for this workload, if it had a choice."""
        if self._options.axes is not None:
            return ""
        chosen = planner.estimate(self.shapes[workload.training], workload, self._model, self._cluster)
        return planner.explain(chosen, workload, self._model, self._cluster)

    def require_fit(self, workload: planner.Workload, option: str | None) -> None:
        planner.require_fit(self._shape(workload), workload, self._model, self._cluster, option)

    def _shape(self, workload: planner.Workload) -> GridShape:
        if self._options.axes is not None:
            shape = GridShape(*self._options.axes, self.replicas)
            shape = shape if workload.training else shape.as_one_replica()
            return planner.estimate(shape, workload, self._model, self._cluster).shape
        return planner.choose(self.replicas if workload.training else 1, workload, self._model, self._cluster).shape

    def _survey(self) -> planner.Cluster:
        world, hosts = self.world, self.world.hosts
        cluster = planner.Cluster.of(world.device.type, world.size, hosts.ranks_per_host, hosts.memory, hosts.cores)
        stated = world.everyone.broadcast_object(os.environ.get("SCALEGNN_CLUSTER"))
        rates: dict[str, Any] = planner.read_rates(stated) if stated else {}
        needs_bandwidth = self._options.axes is None and world.size > hosts.ranks_per_host and "bandwidth" not in rates
        # Grids round differently, so a run that must repeat bit for bit does not let a clock choose.
        if needs_bandwidth and not world.everyone.broadcast_object(torch.are_deterministic_algorithms_enabled()):
            rates["bandwidth"] = hosts.measure_bandwidth(world.everyone, world.device)
        rates |= {"is_hierarchical": world.is_hierarchical, "has_communicators": world.has_native_collectives}
        return replace(cluster, budget=self.budget.nbytes, **rates)

    def start_run(self) -> None:
        self.end_run()  # A run that failed was not torn down.
        self.shapes, self.offloader = {}, self.budget.offloader(self.world)
        if self.world.device.type != "cpu":
            stated = os.environ.get(_RESIDENT)
            room = planner.most_room(self._cluster) if stated is None else parse_bytes(_RESIDENT, stated, True)
            self.residence = Residence.of_run(self.world.device, room, self._pinning())

    def _pinning(self) -> Pinning:
        ranks = len(self.world.hosts.neighbours)
        if (stated := os.environ.get(_PINNED)) is not None:
            return Pinning(parse_bytes(_PINNED, stated, True), ranks)
        pinned = Holdings.of_process(self.world.device).pinned_bytes
        return Pinning(max(pinned, _PINNED_SHARE * spare_memory(ranks, pinned)), ranks)

    def make_way_for(self, module: nn.Module) -> None:
        """Before it moves to the device, where an earlier run with a smaller model may have left a graph."""
        if self.residence is None or not self.residence.used or _RESIDENT in os.environ:
            return
        nbytes = 0.0
        for weight in module.parameters():
            if not is_lazy(weight):
                owners = self.world.size if weight.is_meta else 1
                nbytes += math.prod(weight.shape) * weight.dtype.itemsize / owners
        self.residence.make_way(_COPIES_OF_A_WEIGHT * nbytes)

    def plan_for(self, model: planner.Model) -> None:
        self._model = model

    def end_run(self) -> None:
        for grid in self._grids.values():
            grid.memo.clear()
        self.current, self.residence = {}, None
        self._grids = {key: grid for key, grid in self._grids.items() if grid.offloader is None}
        for offloader in filter(None, (self.offloader, self._tiler)):
            offloader.close()
        self._tiler = None
