"""The 4D grid: which ranks share an axis, and their process groups."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist

from lightning_scalegnn.comm import hierarchy
from lightning_scalegnn.comm.context import RunContext
from lightning_scalegnn.comm.group import Group
from lightning_scalegnn.comm.hierarchy import TwoLevelGroup
from lightning_scalegnn.comm.hosts import Hosts, host_name
from lightning_scalegnn.comm.ledger import Ledger
from lightning_scalegnn.comm.mailbox import Mailbox
from lightning_scalegnn.comm.memo import Memo
from lightning_scalegnn.comm.native import NativeGroup
from lightning_scalegnn.comm.process_groups import process_group
from lightning_scalegnn.paging import Offloader
from lightning_scalegnn.utils.caching import cached_method


@dataclass(frozen=True)
class GridShape:
    x: int = 1  # splits a block's destinations
    y: int = 1  # splits its sources
    z: int = 1  # splits the features
    data: int = 1  # replicas, each with its own batch
    nesting: str = "xyz"  # the axes from the outermost, which is the first to span hosts, to the innermost

    def __post_init__(self) -> None:
        for axis, size in zip(("x", "y", "z", "data"), (*self.axes, self.data), strict=True):
            if not isinstance(size, int) or isinstance(size, bool) or size < 1:
                raise ValueError(
                    f"Grid axis '{axis}' has size {size!r}, but needs a whole number of 1 or more. "
                    "Use 1 to leave it unsplit."
                )

    def __str__(self) -> str:
        return f"({self.x}, {self.y}, {self.z})" + (f" x {self.data} replicas" if self.data > 1 else "")

    @property
    def axes(self) -> tuple[int, int, int]:
        return self.x, self.y, self.z

    @property
    def replica_size(self) -> int:
        return self.x * self.y * self.z

    def placed(self, by_host: Sequence[int]) -> np.ndarray:
        """The rank at each `[replica, i, j, k]`, given all ranks host by host."""
        nested = np.reshape(by_host, (self.data, *(getattr(self, axis) for axis in self.nesting)))
        return nested.transpose(0, *(1 + self.nesting.index(axis) for axis in "xyz"))

    def as_one_replica(self) -> "GridShape":
        """The same ranks with the replicas laid along x, which keeps the y and z groups."""
        return GridShape(self.x * self.data, self.y, self.z)


def factorisations(ranks: int) -> list[tuple[int, int, int]]:
    """Every (x, y, z) whose product is `ranks`."""
    divisors = [size for size in range(1, ranks + 1) if ranks % size == 0]
    return [(x, y, ranks // (x * y)) for x in divisors for y in divisors if ranks % (x * y) == 0]


class World:
    """This process among all the job's ranks. With one rank it needs no process group.

    Args:
        backend: Of its groups, in torch's notation. By default that of the default group.
    """

    def __init__(
        self,
        device: torch.device,
        timeout: timedelta | None = None,
        distributed: bool = True,
        backend: str | None = None,
    ) -> None:
        self.device, self.timeout, self._backend = device, timeout, backend
        # Such a back end takes the device's tensors as they are, and has levels of its own.
        self.has_native_collectives = f"{device.type}:" in (backend or "") and device.type != "cpu"
        self.size, self.rank = (dist.get_world_size(), dist.get_rank()) if distributed else (1, 0)
        self.ledger = Ledger()
        self.run = RunContext()
        self.memo = Memo()  # for what outlasts a run
        self.mailbox: Mailbox | None = None
        self.is_hierarchical = False  # whether groups that span hosts work in two levels
        # Not the default group: Lightning and users send on that one, in an order of their own.
        self.everyone = self.group("world", np.arange(self.size).reshape(1, -1))
        self.hosts = Hosts.survey(self.everyone, device)
        if self.size > 1 and device.type == "cpu":
            self.mailbox = _connected_mailbox(self.everyone)
        if self.mailbox is not None:
            self.everyone.use(self.mailbox)
        stated, by_host = os.environ.get("SCALEGNN_HIERARCHY", "auto"), np.reshape(self.hosts.by_host, (1, -1))
        is_allowed = self.everyone.broadcast_object(stated != "0")
        self.is_hierarchical = is_allowed and self.size > 1 and not self.has_native_collectives
        # Only the training thread may launch a device's collectives.
        self.gradients = gradients = self.group("gradients", by_host, is_threaded=device.type == "cpu")
        # The two ways round differently, so a run that must repeat bit for bit does not let a clock choose.
        is_timed = stated != "1" and not torch.are_deterministic_algorithms_enabled()
        if isinstance(gradients, TwoLevelGroup) and self.everyone.broadcast_object(is_timed):
            self.is_hierarchical = hierarchy.is_faster(gradients, device)
            self.gradients = gradients if self.is_hierarchical else self.group("gradients", by_host)
        self.is_hierarchical = isinstance(self.gradients, TwoLevelGroup)

    def start_run(self, run: RunContext) -> None:
        self.run, self.ledger.phases = run, run.phases

    @cached_method
    def aside(self) -> Group:
        """All ranks, for a thread that runs beside the step. It shares no order, ledger or mailbox with the others."""
        everyone = np.arange(self.size).reshape(1, -1)
        handle = process_group(everyone, self._backend, self.timeout, self.device, "sampler") if self.size > 1 else None
        return Group("aside", self.hosts.by_host, self.hosts.by_host.index(self.rank), handle)

    def group(self, name: str, teams: np.ndarray, is_threaded: bool = False) -> Group:
        """This rank's row of `teams`, a partition of all ranks. Collective over the world.

        Args:
            is_threaded: Whether sums in two levels run in a thread, which must leave the mailbox alone.
        """
        levels = hierarchy.by_host(teams, self.hosts.of_rank) if self.is_hierarchical else None
        flat = NativeGroup if self.has_native_collectives else Group
        group = self._flat_group(flat if levels is None else TwoLevelGroup, name, teams)
        if isinstance(group, NativeGroup) and name != "world":
            group.spans_hosts = 1 < len({self.hosts.of_rank[member] for member in group.members}) < group.size
        if isinstance(group, TwoLevelGroup) and levels is not None:
            inside, across = (table.reshape(-1, table.shape[2]) for table in (levels, levels.swapaxes(1, 2)))
            group.inside = self._flat_group(Group, f"{name}, inside a host", inside, is_threaded)
            group.across = self._flat_group(Group, f"{name}, across hosts", across, is_threaded)
            group.is_threaded = is_threaded
        return group

    def _flat_group(self, kind: type[Group], name: str, teams: np.ndarray, is_threaded: bool = False) -> Group:
        if teams.shape[1] == 1:
            return Group(name, [self.rank], ledger=self.ledger)
        team, rank = np.argwhere(teams == self.rank)[0].tolist()
        own = self.ledger  # A thread's collectives count, but have no place in the order of the others.
        ledger = Ledger(own.bytes_sent, own.calls, explain=lambda: own.explain()) if is_threaded else own
        handle = process_group(teams, self._backend, self.timeout, self.device, "gradients" if is_threaded else "")
        group = kind(name, teams[team].tolist(), rank, handle, ledger)
        if self.mailbox is not None and not is_threaded:
            group.use(self.mailbox)
        return group


def _connected_mailbox(everyone: Group) -> Mailbox | None:
    """All ranks get one, or none does."""
    try:
        mailbox = None if os.environ.get("SCALEGNN_SHARED_MEMORY") == "0" else Mailbox(host_name())
    except (OSError, AttributeError):
        mailbox = None
    addresses = everyone.all_gather_object(None if mailbox is None else mailbox.address)
    works = mailbox is not None and mailbox.connect(addresses)
    return mailbox if everyone.all_reduce_ints([works], "min")[0] else None


class Grid:
    """This rank's groups. Rank (i·Y + j)·Z + k of the replica is at (i, j, k).

    Args:
        offloader: Where the batches' data lives, if it is offloaded.
    """

    def __init__(self, world: World, shape: GridShape, offloader: Offloader | None = None) -> None:
        self.world, self.shape, self.device, self.offloader = world, shape, world.device, offloader
        self.memo = Memo()
        ranks = shape.placed(world.hosts.by_host)

        def along(name: str, *dims: int) -> Group:
            size = math.prod(ranks.shape[dim] for dim in dims)
            group = world.group(name, np.moveaxis(ranks, dims, range(-len(dims), 0)).reshape(-1, size))
            group.offloader = offloader
            return group

        self.data, self.x, self.y, self.z = along("data", 0), along("x", 1), along("y", 2), along("z", 3)
        self.replica = along("replica", 1, 2, 3)

    @property
    def run(self) -> RunContext:
        return self.world.run

    @property
    def coordinates(self) -> tuple[int, int, int]:
        return self.x.rank, self.y.rank, self.z.rank


def even_bounds(length: int, parts: int) -> list[int]:
    """Where `parts` runs of near-equal size start and end."""
    return [length * part // parts for part in range(parts + 1)]


def even_counts(length: int, parts: int) -> list[int]:
    return np.diff(even_bounds(length, parts)).tolist()
