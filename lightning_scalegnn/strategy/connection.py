"""A rank's link to the others, which outlasts the Trainer's calls."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta

import torch
from lightning.fabric.plugins import ClusterEnvironment

from lightning_scalegnn.comm import Group, World
from lightning_scalegnn.session import Options, agreement
from lightning_scalegnn.session.grids import GridPool
from lightning_scalegnn.strategy import default_group, users_loaders
from lightning_scalegnn.strategy.launch import descriptors, environments, rendezvous
from lightning_scalegnn.strategy.launch.faults import FaultWatch, MpiWatch


class Connection:
    """The world of a strategy's runs, and the watch for faults during each. A copy in another process has neither.

    Args:
        compared: What all ranks must have been given alike, by its name in a message.
    """

    def __init__(
        self, options: Options, compared: Mapping[str, object], backend: str | None, timeout: timedelta | None
    ) -> None:
        self._options = options
        self._compared = compared
        self.backend = backend
        self.timeout = timeout
        self.pool: GridPool | None = None
        self.watch: FaultWatch | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"pool": None, "watch": None}

    @property
    def is_cut_off(self) -> bool:
        """Whether a fault has closed the groups."""
        return self.pool is not None and self.pool.is_cut_off

    @property
    def everyone(self) -> Group:
        """All ranks. This one is alone before it is connected and after a fault, and so is its parent."""
        if self.pool is None or self.pool.is_cut_off:
            return Group("world")
        return self.pool.world.everyone

    def replicas(self, training: bool) -> Group:
        """One rank for each batch of a step, with the same exceptions."""
        return Group("data") if self.pool is None else self.pool.across_replicas(training)

    def world_or_alone(self, device: torch.device) -> World:
        """The world that `joined` has made. A lone rank has no launcher to call that, and gets its own here."""
        pool = self.pool or self._use(World(device, distributed=False))
        return pool.world

    @contextmanager
    def joined(
        self,
        environment: ClusterEnvironment,
        device: torch.device,
        num_processes: int,
        parent: int | None,
        replica_size: Callable[[], int],
        orderly_stop: type[BaseException] | tuple[()] = (),
        owner: str = "trainer",
    ) -> Iterator[None]:
        """Around a run, on every rank. A fault on one then ends the run on all.

        Args:
            num_processes: The devices that the user has asked for on each host.
            parent: The id of the process that started this rank, if the rank must not outlive it.
            replica_size: Returns how many ranks share a batch in the current stage.
            orderly_stop: What all ranks raise when they stop together, which is no fault.
            owner: What the user's code calls the strategy's owner: `"trainer"` or `"fabric"`.
        """
        watch = self.watch = MpiWatch(parent) if self.backend == "mpi" else FaultWatch(parent)
        try:
            on_host = environments.ranks_on_this_host(environment, num_processes)
            if self.backend != "mpi":
                descriptors.make_room(environment.world_size(), on_host)
            is_one_host = on_host == environment.world_size()
            backend = rendezvous.join_process_group(environment, device, self.backend, self.timeout, is_one_host)
            watch.connect()
            pool = self.pool
            if pool is None or pool.is_cut_off:
                world = World(device, self.timeout, backend=backend)
                agreement.require_alike(world.everyone, {**agreement.versions(), **self._compared})
                pool = self._use(world)
            watch.attach(pool.world)
            default_group.watch()
            with default_group.guarded(replica_size, owner), users_loaders.sampler_explained(owner):
                yield
        except orderly_stop:
            raise
        except BaseException as error:
            is_in_step = watch.fail(error)
            if self.pool is not None and not is_in_step:
                self.pool.is_cut_off = True
            raise
        finally:
            watch.stop()

    def _use(self, world: World) -> GridPool:
        self.pool = GridPool.of(world, self._options.grids, self._options.budget)
        return self.pool
