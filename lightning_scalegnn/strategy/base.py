"""What the strategies for the Trainer and for Fabric have in common: their options, ranks and collectives."""

from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor

from lightning_scalegnn.comm import Group, World, collectives
from lightning_scalegnn.comm.checkpoint import AtomicCheckpointIO
from lightning_scalegnn.session import Options
from lightning_scalegnn.session.batches import made_whole
from lightning_scalegnn.session.grids import GridPool
from lightning_scalegnn.strategy import refusals
from lightning_scalegnn.strategy.connection import Connection
from lightning_scalegnn.strategy.launch import environments, launchers, rendezvous
from lightning_scalegnn.utils.brackets import no_model

T = TypeVar("T")


class GridStrategy:
    """A base that comes before one of Lightning's `ParallelStrategy` classes, which has the ranks and devices."""

    _checkpoint_io: Any

    def _configure(
        self,
        options: Options,
        sharded_checkpoints: bool | None,
        backend: str | None,
        start_method: str | None,
        timeout: timedelta | None,
    ) -> None:
        refusals.check_choice("process_group_backend", backend, rendezvous.BACKENDS)
        refusals.check_choice("comm_dtype", options.comm_dtype, ("auto", "fp32", "bf16"))
        refusals.check_choice("start_method", start_method, launchers.START_METHODS)
        refusals.check_timeout(timeout)
        compared = options.compared() | {"sharded_checkpoints": sharded_checkpoints}
        compared = {f"the strategy's `{name}`": value for name, value in compared.items()}
        self._options = options
        self._connection = Connection(options, compared, backend, timeout)
        self._start_method = start_method
        self._sharded_checkpoints = sharded_checkpoints

    # Ranks and devices

    @property
    def root_device(self: Any) -> torch.device:
        return environments.device_of(self.local_rank, self.parallel_devices)

    @property
    def num_processes(self: Any) -> int:
        return len(self.parallel_devices or ())

    @property
    def data_parallel(self: Any) -> int:
        """The number of replicas."""
        return self._options.grids.replicas_among(self.world_size)

    @property
    def grid(self) -> tuple[int, int, int] | None:
        """A replica's `(x, y, z)`. With `"auto"`, it is `None` until the run has seen its data."""
        shapes = self._pool.shapes if self._pool else {}
        return self._options.grids.axes or (shapes[max(shapes)].axes if shapes else None)

    def set_world_ranks(self: Any) -> None:
        size = self.num_nodes * self.num_processes
        self.cluster_environment = environments.of_this_job(self.cluster_environment, size)
        self.cluster_environment.set_global_rank(self.node_rank * self.num_processes + self.local_rank)
        self.cluster_environment.set_world_size(size)
        rendezvous.announce_rank(self.global_rank)

    def _sampler_kwargs(self: Any, replicas: int) -> dict[str, int]:
        place = self._pool.world.hosts.by_host.index(self.global_rank) if self._pool else self.global_rank
        return {"num_replicas": replicas, "rank": place * replicas // self.world_size}

    def _check_launch(self: Any) -> None:
        """What cannot work fails before any rank starts."""
        self._options.grids.replicas_among(self.world_size)
        refusals.check_device(self.parallel_devices[0] if self.parallel_devices else None, self._connection.backend)
        if self._connection.backend == "mpi":
            refusals.check_mpi(self.cluster_environment)

    # Collectives that Lightning and users call

    @no_model
    def all_gather(self: Any, tensor: Tensor, group: object = None, sync_grads: bool = False) -> Tensor:
        """One entry for each replica, along a new first dim unless there is only one device."""
        replicas = self._replicas
        if self.world_size == 1:
            return tensor
        with torch.set_grad_enabled(sync_grads and torch.is_grad_enabled()):
            own = made_whole(tensor) if replicas.size > 1 else tensor
            return collectives.all_gather(own[None], replicas, [1] * replicas.size)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return bool(self._everyone.all_reduce_ints([bool(decision)], "min" if all else "max")[0])

    def barrier(self, name: str | None = None) -> None:
        self._everyone.barrier()

    def broadcast(self, obj: T, src: int = 0) -> T:
        return self._everyone.broadcast_object(made_whole(obj), src)

    @property
    def checkpoint_io(self) -> Any:
        if self._checkpoint_io is None:
            self._checkpoint_io = AtomicCheckpointIO()
        elif getattr(self._checkpoint_io, "checkpoint_io", ...) is None:  # a wrapper, such as AsyncCheckpointIO
            self._checkpoint_io.checkpoint_io = AtomicCheckpointIO()
        return self._checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: Any) -> None:
        self._checkpoint_io = io

    @property
    def _pool(self) -> GridPool | None:
        return self._connection.pool

    @property
    def _world(self) -> World:
        assert self._pool is not None
        return self._pool.world

    @property
    def _everyone(self) -> Group:
        return self._connection.everyone
