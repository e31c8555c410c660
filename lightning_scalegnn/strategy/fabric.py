"""The strategy for Lightning Fabric. Its hooks tell a `Loop` what the user's own loop does."""

import copy
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import lightning.fabric.strategies
import lightning_fabric.strategies
import torch
import torch.distributed as dist
from lightning.fabric.strategies import ParallelStrategy
from lightning.fabric.strategies.strategy import _BackwardSyncControl
from lightning.fabric.utilities import rank_zero_info
from torch import Tensor, nn
from torch.distributed.constants import default_pg_timeout
from torch.optim import Optimizer

from lightning_scalegnn.comm import Group
from lightning_scalegnn.embedding import optimizer as table_state
from lightning_scalegnn.embedding.stepping import parameters_of
from lightning_scalegnn.session import Options, agreement, metrics
from lightning_scalegnn.session.grids import Budget, GridOptions
from lightning_scalegnn.session.loop import Loop
from lightning_scalegnn.session.loop_session import LoopSession
from lightning_scalegnn.strategy import checkpoint as checkpoints
from lightning_scalegnn.strategy import fabric_checkpoint, passes, patches, wrappers
from lightning_scalegnn.strategy.base import GridStrategy
from lightning_scalegnn.strategy.launch import fabric_launchers, launchers
from lightning_scalegnn.strategy.trainer import ScaleGNNStrategy
from lightning_scalegnn.utils.callsite import users_line

T = TypeVar("T")


class ScaleGNNFabricStrategy(GridStrategy, ParallelStrategy):
    """Shares each batch of a plain loop among the ranks of a 3D grid, times data parallelism.

    It serves the `Fabric` of both `lightning` and `lightning_fabric`, and takes the arguments of `ScaleGNNStrategy`.
    """

    def __init__(
        self,
        grid: Literal["auto"] | tuple[int, int, int] = "auto",
        data_parallel: int | None = None,
        *,
        comm_dtype: Literal["auto", "fp32", "bf16"] = "auto",
        overlap: bool = True,
        strict: bool = False,
        memory_budget: int | float | str | None = None,
        offload_dir: str | os.PathLike | None = None,
        shard_tables: bool = True,
        shard_tensors: bool = False,
        sharded_checkpoints: bool | None = None,
        process_group_backend: str | None = None,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] | None = None,
        timeout: timedelta | None = default_pg_timeout,
        parallel_devices: Any = None,
        cluster_environment: Any = None,
        checkpoint_io: Any = None,
    ) -> None:
        super().__init__(None, parallel_devices, cluster_environment, checkpoint_io)
        options = Options(
            GridOptions.parse(grid, data_parallel),
            Budget.parse(memory_budget, offload_dir),
            comm_dtype=comm_dtype,
            overlap=overlap,
            strict=strict,
            shard_tables=shard_tables,
            shard_tensors=shard_tensors,
            casts_batches=False,
        )
        self._configure(options, sharded_checkpoints, process_group_backend, start_method, timeout)
        self._backward_sync_control = _SyncControl(self)
        self._num_nodes = 1  # Fabric sets it.
        self._loop: Loop | None = None
        self._undo = ExitStack()

    def __getstate__(self) -> dict[str, object]:
        """A model's wrapper holds the strategy. Rank 0's launcher holds the other ranks' processes."""
        launcher = self._launcher if self._is_in_child else None
        return vars(self) | {"_loop": None, "_undo": ExitStack(), "_launcher": launcher}

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """A copy of a model, such as a moving average, belongs to the same run."""
        if self._loop is not None:
            return self
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(self.__getstate__() | {"_launcher": None}, memo))
        return twin

    # Ranks and devices

    @property
    def num_nodes(self) -> int:
        return self._num_nodes

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return self._sampler_kwargs(self.data_parallel)

    def _set_world_ranks(self) -> None:
        self.set_world_ranks()

    def _configure_launcher(self) -> None:
        self._check_launch()
        self._launcher = fabric_launchers.choose(self, self._start_method)

    # A run

    def setup_environment(self) -> None:
        """Connect the ranks, until `teardown` or the end of the script."""
        if self._loop is not None:
            return
        fabric_launchers.end_earlier_run()
        fabric_launchers.keep_script_from_running_again()
        patches.patch_other_strategies(ScaleGNNStrategy)
        super().setup_environment()
        self.set_world_ranks()
        with ExitStack() as undo:
            if self.world_size > 1:
                undo.enter_context(self._joined())
            world = self._connection.world_or_alone(self.root_device)
            precision = self.precision.precision
            agreement.require_alike(world.everyone, {"Fabric's `precision`": precision})
            options = replace(self._options, precision=precision)
            scaler = getattr(self.precision, "scaler", None)
            self._loop = Loop(LoopSession(options, world, scaler, rank_zero_info, "ScaleGNNFabricStrategy"))
            undo.callback(self._loop.close)
            self._undo = undo.pop_all()
        fabric_launchers.end_with_script(self)

    def teardown(self) -> None:
        """Collective. The models become plain again, with whole tables, and the ranks part."""
        self._finish(keeps_tables=True)

    def _joined(self) -> AbstractContextManager[None]:
        assert self.cluster_environment is not None
        return self._connection.joined(
            self.cluster_environment,
            self.root_device,
            self.num_processes,
            os.getppid() if self._is_in_child else launchers.starting_script(),
            replica_size=lambda: self.world_size // self.data_parallel,
            owner="fabric",
        )

    def _finish(self, keeps_tables: bool) -> None:
        if self._loop is None:
            return
        try:
            self._loop.finish()
            if keeps_tables:
                self._loop.session.tables.restore(is_in_step=True, is_ending=False)
            if self._connection.watch is not None:
                self._connection.watch.stop()  # It asks rank 0's store, which may end right after the barrier.
            self.barrier()
        except BaseException as error:
            self._stop(error)
            raise
        self._stop(None)

    def _stop(self, error: BaseException | None) -> None:
        """End the run on this rank, without a collective. The others learn of an error."""
        self._loop = None
        fabric_launchers.forget(self)
        if error is None:
            self._undo.close()
        else:
            self._undo.__exit__(type(error), error, error.__traceback__)
        if self._connection.watch is not None:
            self._connection.watch.after_teardown()

    def _running(self) -> Loop:
        if self._loop is None:
            raise RuntimeError(
                f"At {users_line()}, the strategy is not running. Call `fabric.launch()` first. After `teardown`, an "
                "error or the launch of another Fabric, launch it and set up the models again."
            )
        return self._loop

    # Models and optimizers

    def module_to_device(self, module: nn.Module) -> None:
        module.to(self.root_device)

    def setup_module(self, module: nn.Module) -> nn.Module:
        self._running().session.add_model(module)
        return module

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._running().session.add_optimizer(optimizer)
        return optimizer

    # Batches

    def batch_to_device(self, batch: Any, device: torch.device | None = None) -> Any:
        """`batch` with its graphs sharded, such as the whole graph. It serves any number of steps. Collective."""
        return super().batch_to_device(self._running().shard(batch), device)

    def _passes(self, loader: object, splits: bool, moves: bool) -> passes.LoaderPasses:
        return passes.set_up(loader, self._running, self.root_device if moves else None, splits, self._is_in_child)

    # Gradients

    def backward(self, tensor: Tensor, module: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        self._running().backward(tensor, partial(super().backward, tensor, module, *args, **kwargs))

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        loop = self._running()
        loop.finish_gradients(optimizer)
        result = super().optimizer_step(optimizer, **kwargs)
        loop.after_optimizer_step(optimizer)
        return result

    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        self._running().finish_gradients(optimizer)
        if not _has_tables(optimizer) or norm_type != 2:
            return super().clip_gradients_norm(module, optimizer, max_norm, norm_type, error_if_nonfinite)
        self.precision.unscale_gradients(optimizer)
        norm = table_state.clip_by_norm(self._everyone, optimizer, max_norm)
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError(
                f"At {users_line()}, the gradients' norm is {float(norm)}, so they cannot be clipped. Pass "
                "`error_if_nonfinite=False` to go on."
            )
        return norm

    def clip_gradients_value(self, module: nn.Module, optimizer: Optimizer, clip_val: float) -> None:
        self._running().finish_gradients(optimizer)
        if not _has_tables(optimizer):
            return super().clip_gradients_value(module, optimizer, clip_val)
        self.precision.unscale_gradients(optimizer)
        return table_state.clip_by_value(optimizer, clip_val)

    # Collectives that users call

    def all_reduce(self, tensor: T, group: object = None, reduce_op: object = "mean") -> T | Tensor:
        """Combines the replicas, in place as under DDP. The ranks of one replica already hold the same value."""
        _require_default_group("all_reduce", group)
        if not isinstance(tensor, Tensor):
            return tensor
        reduced = metrics.reduce(tensor, self._replicas, reduce_op)
        if reduced is not tensor and reduced.dtype == tensor.dtype:
            with torch.inference_mode(tensor.is_inference()):
                tensor.detach().copy_(reduced)
        return reduced

    def all_gather(self, tensor: Tensor, group: object = None, sync_grads: bool = False) -> Tensor:
        _require_default_group("all_gather", group)
        return super().all_gather(tensor, sync_grads=sync_grads)

    # Checkpoints

    def save_checkpoint(
        self,
        path: str | Path,
        state: dict[str, Any],
        storage_options: object = None,
        filter: dict[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        state = {name: passes.stand_in(value) for name, value in state.items()}
        checkpoint = self._convert_stateful_objects_in_state(state, filter or {})
        checkpoint |= fabric_checkpoint.entries(self._running(), checkpoint, self.precision)
        write = partial(self.checkpoint_io.save_checkpoint, path=path, storage_options=storage_options)
        checkpoints.save(checkpoint, path, write, None, self._connection, self.root_device, self._sharded_checkpoints)

    def load_checkpoint(
        self, path: str | Path, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        read = partial(self.checkpoint_io.load_checkpoint, weights_only=weights_only)
        return fabric_checkpoint.load(path, read, state, strict, self._running(), self.precision)

    @property
    def _is_in_child(self) -> bool:
        return isinstance(self._launcher, fabric_launchers.FabricChildLauncher)

    @property
    def _replicas(self) -> Group:
        return self._connection.replicas(training=True)


class _SyncControl(_BackwardSyncControl):
    def __init__(self, strategy: ScaleGNNFabricStrategy) -> None:
        self._strategy = strategy

    def no_backward_sync(self, module: nn.Module, enabled: bool) -> AbstractContextManager[None]:
        return self._strategy._running().gradients.unsynced(module) if enabled else nullcontext()


def _has_tables(optimizer: Optimizer) -> bool:
    return any(map(table_state.is_table, parameters_of(optimizer)))


def _require_default_group(name: str, group: object) -> None:
    if group is not None and group is not dist.group.WORLD:
        raise ValueError(
            f"At {users_line()}, `fabric.{name}` is given a `group`, but here it combines the replicas. For a group of "
            f"processes, call `torch.distributed.{name}`."
        )


wrappers.patch_fabric(ScaleGNNFabricStrategy)
lightning_fabric.strategies.ParallelStrategy.register(ScaleGNNFabricStrategy)
for _registry in (lightning.fabric.strategies.STRATEGY_REGISTRY, lightning_fabric.strategies.STRATEGY_REGISTRY):
    _registry.register("scalegnn", ScaleGNNFabricStrategy, "A plain PyG loop on a 4D grid of ranks", override=True)
