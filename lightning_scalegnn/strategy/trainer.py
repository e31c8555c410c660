"""The Lightning strategy."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor
from torch.distributed import ReduceOp
from torch.distributed.constants import default_pg_timeout
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_scalegnn import schema
from lightning_scalegnn.batch.ordinary import Batch
from lightning_scalegnn.comm import Group, World, collectives
from lightning_scalegnn.comm.averaging import average_gradients, deferred_mean
from lightning_scalegnn.comm.checkpoint import AtomicCheckpointIO, Checkpoint, on_rank_zero
from lightning_scalegnn.embedding import checkpoint as table_files
from lightning_scalegnn.embedding import optimizer as table_state
from lightning_scalegnn.loaders import following
from lightning_scalegnn.loaders.loader import Loader
from lightning_scalegnn.session import agreement, metrics, own_splits
from lightning_scalegnn.session.batches import made_whole
from lightning_scalegnn.session.embeddings import Tables, meta_hidden
from lightning_scalegnn.session.grids import Budget, GridOptions, GridPool
from lightning_scalegnn.session.patches import patch_embedding_loading
from lightning_scalegnn.session.run import Run, RunOptions
from lightning_scalegnn.session.table_choice import LARGE
from lightning_scalegnn.strategy import checkpoint as checkpoints
from lightning_scalegnn.strategy import (
    default_group,
    packages,
    patches,
    refusals,
    users_loaders,
)
from lightning_scalegnn.strategy.launch import descriptors, environments, launchers, rendezvous
from lightning_scalegnn.strategy.launch.faults import FaultWatch, MpiWatch
from lightning_scalegnn.strategy.launch.restarts import Restarts
from lightning_scalegnn.strategy.predictions import needs_whole_predictions
from lightning_scalegnn.utils.randomness import RandomStream

T = TypeVar("T")


class ScaleGNNStrategy(packages.EitherLightning):
    """Shares each batch among the ranks of a 3D grid, times data parallelism.

    It serves the Trainers of both `lightning.pytorch` and `pytorch_lightning`.

    Args:
        grid: The ranks of one replica as `(x, y, z)`, or `"auto"` to let a cost model choose.
        data_parallel: Replicas, each with its own batches. By default the devices over x·y·z, or 1 with `"auto"`.
        comm_dtype: What the product's activations travel as. `"auto"` follows the Trainer's `precision`.
        overlap: Hide communication and sampling behind computation.
        strict: Raise, rather than warn, where an operation has to gather a whole tensor.
        memory_budget: Bytes, or text such as `"8GiB"`: the fast memory that a rank may use for node and edge data.
        offload_dir: Where CPU ranks keep the rest. By default the system's temporary folder.
        shard_tables: Split embedding tables that have a row for each node, or exceed 64 MiB, across all ranks.
        shard_tensors: Split batches of plain tensors, and the module's buffers, along their longest dim.
        sharded_checkpoints: Let each rank write its own rows of tables. By default, only if no rank could hold them.
        process_group_backend: `"gloo"`, `"nccl"` or `"mpi"`. By default NCCL on GPUs and Gloo otherwise.
        start_method: As on `DDPStrategy`. By default `"popen"`, or `"fork"` in a notebook.
        timeout: How long a rank waits for the others.
    """

    # Or Lightning would rebuild the user's `DataLoader`, which `process_dataloader` splits with more care.
    is_distributed = False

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
        refusals.check_choice("process_group_backend", process_group_backend, rendezvous.BACKENDS)
        refusals.check_choice("comm_dtype", comm_dtype, ("auto", "fp32", "bf16"))
        refusals.check_choice("start_method", start_method, launchers.START_METHODS)
        refusals.check_timeout(timeout)
        self._grid_options = GridOptions.parse(grid, data_parallel)
        self._budget = Budget.parse(memory_budget, offload_dir)
        self._run_options = RunOptions(strict, comm_dtype, overlap, shard_tensors)
        self._backend, self._start_method, self._timeout = process_group_backend, start_method, timeout
        self._tables, self._sharded_checkpoints = Tables(shard_tables), sharded_checkpoints
        self.num_nodes = 1
        self._pool: GridPool | None = None
        self._run: Run | None = None
        self._resumed: dict[str, Any] | None = None
        self._watch: FaultWatch | None = None
        self._restarts = Restarts()
        self._averaged = self._skipped = self._is_cut_off = False
        self._returns_predictions = False  # from a forked or spawned rank

    # Ranks and devices

    @property
    def root_device(self) -> torch.device:
        assert self.parallel_devices is not None
        return environments.device_of(self.local_rank, self.parallel_devices)

    @property
    def num_processes(self) -> int:
        return len(self.parallel_devices or ())

    @property
    def data_parallel(self) -> int:
        """The number of replicas."""
        return self._grid_options.replicas_among(self.world_size)

    @property
    def replicas_in_stage(self) -> int:
        """What `trainer.world_size` gives. All ranks evaluate and predict as one replica."""
        return self.data_parallel if self._training else 1

    @property
    def grid(self) -> tuple[int, int, int] | None:
        """A replica's `(x, y, z)`. With `"auto"`, it is `None` until the run has seen its data."""
        shapes = self._pool.shapes if self._pool else {}
        return self._grid_options.axes or (shapes[max(shapes)].axes if shapes else None)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        place = self._pool.world.hosts.by_host.index(self.global_rank) if self._pool else self.global_rank
        return {"num_replicas": self.replicas_in_stage, "rank": place * self.replicas_in_stage // self.world_size}

    def set_world_ranks(self) -> None:
        self.cluster_environment = environments.of_this_job(
            self.cluster_environment, self.num_nodes * self.num_processes
        )
        assert self.cluster_environment is not None
        self.cluster_environment.set_global_rank(self.node_rank * self.num_processes + self.local_rank)
        self.cluster_environment.set_world_size(self.num_nodes * self.num_processes)
        rendezvous.announce_rank(self.global_rank)

    def _configure_launcher(self) -> None:
        self._grid_options.replicas_among(self.world_size)  # A grid that does not fit fails before any rank starts.
        refusals.check_device(self.parallel_devices[0] if self.parallel_devices else None, self._backend)
        if self._backend == "mpi":
            refusals.check_mpi(self.cluster_environment)
        self._launcher = launchers.choose(self, self._start_method)

    # A run

    @contextmanager
    def _connected(self, parent: int | None) -> Iterator[None]:
        """The launcher runs each of the Trainer's calls inside this, on every rank."""
        watch = self._watch = (MpiWatch if self._backend == "mpi" else FaultWatch)(parent)
        try:
            super().setup_environment()
            self.set_world_ranks()
            environment = self.cluster_environment
            assert environment is not None
            on_host = environments.ranks_on_this_host(environment, self.num_processes)
            if self._backend != "mpi":
                descriptors.make_room(self.world_size, on_host)
            device, is_one_host = self.root_device, on_host == self.world_size
            backend = rendezvous.join_process_group(environment, device, self._backend, self._timeout, is_one_host)
            watch.connect()
            if self._pool is None or self._is_cut_off:
                world = World(device, self._timeout, backend=backend)
                agreement.require_alike(world.everyone, agreement.versions() | self._options())
                self._use(world)
            assert self._pool is not None
            watch.attach(self._pool.world)
            default_group.watch()
            with default_group.guarded(lambda: self.world_size // self.replicas_in_stage):
                yield
        except self._lightning.utilities.exceptions.SIGTERMException:
            raise
        except BaseException as error:
            self._is_cut_off = not watch.fail(error)
            raise
        finally:
            watch.stop()

    def _options(self) -> dict[str, object]:
        options: dict[str, object] = {"grid": self._grid_options.axes, "data_parallel": self._grid_options.replicas}
        options |= self._run_options._asdict()
        options |= {"shard_tables": self._tables.is_enabled, "sharded_checkpoints": self._sharded_checkpoints}
        return {f"the strategy's `{name}`": value for name, value in options.items()}

    def _use(self, world: World) -> None:
        self._pool, self._is_cut_off = GridPool(world, self._grid_options, self._budget), False

    def setup_environment(self) -> None:
        super().setup_environment()
        self.set_world_ranks()
        self._resumed = None
        if self._pool is None:
            self._use(World(self.root_device, distributed=False))
        trainer = self._trainer
        agreement.require_alike(self._everyone, agreement.trainer_options(trainer))
        if path := self._restarts.begin(trainer, self._everyone):
            self._lightning.utilities.rank_zero_info(f"ScaleGNN: this job was restarted, and resumes from {path}.")

    def setup(self, trainer: Trainer) -> None:
        assert self._pool is not None and self.lightning_module is not None
        pool, tables = self._pool, self._tables
        pool.start_run()
        if self.world_size > 1:  # Lightning went by `trainer.world_size`, but each process writes a profile.
            vars(trainer)["profiler"]._local_rank = self.local_rank
        self.precision_plugin.convert_module(self.lightning_module)  # so that the shards have their final dtype
        tables.shard(trainer, pool.world, pool.offloader, lambda: pool.current_batch(self._training))
        if isinstance(self._launcher, launchers.ChildLauncher) and trainer.state.fn == "fit":
            tables.require_room_for_handover(pool.world.hosts.memory)
        tables.initialise(pool.world, self._run_options.strict)
        super().setup(trainer)
        tables.shard_waiting([])  # This call of the Trainer may have no optimizers.
        resumed = self._resumed if trainer.training else None
        self._run = Run(trainer, self._lightning, pool, self._run_options, self._replicas, resumed)
        if tables:
            self._run.step_tables()
        self._run.report.tables(tables)
        trainer.predict_loop._return_predictions |= self._returns_predictions

    def model_to_device(self) -> None:
        assert self.model is not None
        with self._tables.left_in_place():
            self.model.to(self.root_device)

    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        self._tables.shard_waiting(self.optimizers)

    def teardown(self) -> None:
        self._tables.restore(not self._is_cut_off, is_ending=isinstance(self._launcher, launchers.ChildLauncher))
        if self._watch is not None:
            self._watch.stop()  # From here on rank 0 may finish, and exit, before the others.
        if self._run is not None:
            self._run.close()
            self._run = None
        with self._tables.as_local(), meta_hidden(self.lightning_module):
            super().teardown()
        if self._watch is not None:
            self._watch.after_teardown()

    def on_exception(self, exception: BaseException) -> None:
        is_sigterm = isinstance(exception, self._lightning.utilities.exceptions.SIGTERMException)
        if is_sigterm and self._run is not None and (trainer := self._trainer).state.fn == "fit":
            folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
            trainer.save_checkpoint(path := os.path.join(folder, "sigterm.ckpt"))
            self._lightning.utilities.rank_zero_info(f"Stopped by SIGTERM. Resume with `ckpt_path={path!r}`.")

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | dict.fromkeys(("_pool", "_run", "_watch"))

    # Batches

    def process_dataloader(self, dataloader: Any) -> object:
        assert self._pool is not None
        training, replicas = self._training, self._replicas()
        dataloader = following.admitted(dataloader, self._trainer, training)
        if isinstance(dataloader, Loader):
            loader = dataloader.taken_over(partial(self._batches_of, training), replicas.rank, replicas.size)
            if self._run is not None:
                self._run.admit(loader, training, is_inherited=isinstance(self._launcher, launchers.ChildLauncher))
            return loader
        refusals.check_own_loader(self._trainer)
        if self._run is not None and replicas.size < self.world_size:
            self._run.batches.note_split(training, own_splits.find(dataloader, self._trainer))
        if training and self._run is not None:
            self._run.split_generators(0)  # A DataLoader seeds its workers before training starts.
        return users_loaders.for_replica(dataloader, replicas, self._pool.world, self._trainer)

    def _batches_of(self, training: bool, loader: Loader, first: int) -> Iterator[Batch]:
        return self._active_run.batches.of_loader(training, [len(table) for table in self._tables], loader, first)

    def batch_to_device(self, batch: object, device: torch.device | None = None, dataloader_idx: int = 0) -> object:
        if self._run is not None and batch is not None:
            batch = self._run.batches.of_users_loader(batch, self._training)
            self._run.before_hooks(self._training)
        return super().batch_to_device(batch, device, dataloader_idx)

    # Steps

    def on_train_start(self) -> None:
        self._active_run.start_training()

    def on_validation_start(self) -> None:
        self._active_run.start_evaluation()

    def on_validation_end(self) -> None:
        self._active_run.split_generators(2)
        if self._trainer.state.fn == "validate":
            self._active_run.batches.writes.finish()

    def on_train_end(self) -> None:
        self._active_run.batches.writes.finish()

    def on_test_end(self) -> None:
        self._active_run.batches.writes.finish()

    def on_predict_end(self) -> None:
        self._active_run.batches.writes.finish()

    def training_step(self, *args: object, **kwargs: object) -> STEP_OUTPUT:
        with self._active_run.step(training=True):
            out = super().training_step(*args, **kwargs)
        # Lightning refuses `None` on several ranks. This loss reaches no parameter, yet keeps the ranks in step.
        self._skipped = out is None and self.world_size > 1 and self._trainer.lightning_module.automatic_optimization
        return torch.zeros((), device=self.root_device, requires_grad=True) if self._skipped else out

    def validation_step(self, *args: object, **kwargs: object) -> STEP_OUTPUT:
        with self._active_run.step(training=False):
            return super().validation_step(*args, **kwargs)

    def test_step(self, *args: object, **kwargs: object) -> STEP_OUTPUT:
        with self._active_run.step(training=False):
            return super().test_step(*args, **kwargs)

    def predict_step(self, *args: object, **kwargs: object) -> object:
        with self._active_run.step(training=False):
            out = super().predict_step(*args, **kwargs)
            return made_whole(out) if needs_whole_predictions(self._trainer) else out

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: object, **kwargs: object) -> Tensor:
        """As Lightning's, but the gradients are averaged before `on_after_backward`, as under DDP."""
        module, precision = self._trainer.lightning_module, self.precision_plugin
        self.pre_backward(closure_loss)
        closure_loss = precision.pre_backward(closure_loss, module)
        run, parameters = self._active_run, self._parameters() if self.world_size > 1 else []
        with deferred_mean(parameters, run.world), run.tensors.in_place_of_buffers():
            precision.backward(closure_loss, module, optimizer, *args, **kwargs)
        self._averaged = True
        run.after_backward()
        closure_loss = precision.post_backward(closure_loss, module)
        self.post_backward(closure_loss)
        return closure_loss

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], T], model: Any = None, **kwargs: Any) -> T:
        def averaged_closure() -> T | None:
            loss = closure()
            if not self._averaged or not self._trainer.lightning_module.automatic_optimization:
                # A bare `loss.backward()` gives each replica its own gradient. Averaging twice changes nothing.
                average_gradients(self._parameters(), self._replicas())
            self._averaged = False
            if self._tables and getattr(self.precision_plugin, "scaler", None) is not None:
                table_state.share_overflow(self._everyone, optimizer)
            # A gradient scaler must be told when there is nothing to unscale.
            if self._skipped and all(p.grad is None for group in optimizer.param_groups for p in group["params"]):
                return None
            return loss

        result = super().optimizer_step(optimizer, averaged_closure, model, **kwargs)
        self._tables.update_views()
        return result

    def _parameters(self) -> list[Tensor]:
        """Those that every rank holds: the module's, and any others that its optimizers train."""
        trained = [p for optimizer in self.optimizers for group in optimizer.param_groups for p in group["params"]]
        found = {id(p): p for p in (*self._trainer.lightning_module.parameters(), *trained)}
        return [p for p in found.values() if not is_lazy(p) and p.requires_grad and not table_state.is_table(p)]

    # Collectives that Lightning and users call

    def reduce(self, tensor: T, group: object = None, reduce_op: ReduceOp | str | None = "mean") -> T | Tensor:
        """Combines the replicas. The ranks of one replica already hold the same value."""
        return metrics.reduce(tensor, self._replicas(), reduce_op) if isinstance(tensor, Tensor) else tensor

    def all_gather(self, tensor: Tensor, group: object = None, sync_grads: bool = False) -> Tensor:
        """One entry for each replica, along a new first dim unless there is only one device."""
        replicas = self._replicas()
        if self.world_size == 1:
            return tensor
        with torch.set_grad_enabled(sync_grads and torch.is_grad_enabled()):
            own = made_whole(tensor) if replicas.size > 1 else tensor
            return collectives.all_gather(own[None], replicas, [1] * replicas.size)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return bool(self._everyone.all_reduce_ints([bool(decision)], "min" if all else "max")[0])

    def barrier(self, name: str | None = None) -> None:
        if self._everyone.size > 1:
            self._everyone.start_all_reduce(torch.zeros(1, device="cpu"))()

    def broadcast(self, obj: T, src: int = 0) -> T:
        return self._everyone.broadcast_object(made_whole(obj), src)

    # Checkpoints

    @property
    def checkpoint_io(self) -> CheckpointIO:
        if self._checkpoint_io is None:
            self._checkpoint_io = AtomicCheckpointIO()
        elif getattr(self._checkpoint_io, "checkpoint_io", ...) is None:  # a wrapper, such as AsyncCheckpointIO
            self._checkpoint_io.checkpoint_io = AtomicCheckpointIO()  # type: ignore[attr-defined]
        return self._checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: CheckpointIO) -> None:
        self._checkpoint_io = io

    def save_checkpoint(self, checkpoint: Checkpoint, filepath: str | Path, storage_options: object = None) -> None:
        if self._watch is not None:
            self._watch.require_sound_device()
        random = self._pool.world.run.random if self._pool else RandomStream()
        checkpoint = {**checkpoint, **schema.entry_of(self.lightning_module)}
        checkpoint |= following.entry_of(self.lightning_module)
        finish = partial(checkpoints.finished, random=random, device=self.root_device)
        if self._writes_shards(table_files.sharded_bytes(checkpoint)):
            table_files.save(checkpoint, filepath, self._everyone, finish)
        elif self.is_global_zero or not self._is_cut_off:
            whole = finish(table_files.on_rank_zero_whole(checkpoint))
            write = partial(self.checkpoint_io.save_checkpoint, whole, filepath, storage_options=storage_options)
            on_rank_zero(write, filepath, self._everyone)
        if self.is_global_zero:
            self._restarts.note(checkpoint, filepath, self._trainer.should_stop)

    def remove_checkpoint(self, filepath: str | Path) -> None:
        """A plugin would remove a sharded checkpoint's whole folder, which it did not write."""
        if not table_files.is_sharded(filepath):
            super().remove_checkpoint(filepath)
        elif self.is_global_zero:
            AtomicCheckpointIO().remove_checkpoint(filepath)

    def _writes_shards(self, table_bytes: int) -> bool:
        if table_bytes == 0 or self._pool is None:
            return False
        if self._is_cut_off:
            raise RuntimeError("A rank has failed, and its rows of the tables with it. Use an earlier checkpoint.")
        if self._sharded_checkpoints is not None:
            return self._sharded_checkpoints
        return table_bytes > max(min(self._pool.world.hosts.memory / 2, self._pool.budget.nbytes), LARGE)

    def load_checkpoint(self, checkpoint_path: str | Path, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if table_files.is_sharded(checkpoint_path):
            main = super().load_checkpoint(os.path.join(checkpoint_path, table_files.MAIN), *args, **kwargs)
            checkpoint = table_files.opened_for_run(main, checkpoint_path)
        else:
            checkpoint = super().load_checkpoint(checkpoint_path, *args, **kwargs)
        self._resumed = checkpoints.read_entry(checkpoint, checkpoint_path)
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        schema.remember(self.lightning_module, schema.in_checkpoint(checkpoint))
        following.restore(self.lightning_module, checkpoint)
        state = self._tables.loadable(self.lightning_module, checkpoint["state_dict"])
        super().load_model_state_dict({**checkpoint, "state_dict": state}, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        states = [*map(table_state.with_own_state, self.optimizers, checkpoint["optimizer_states"])]
        super().load_optimizer_state_dict({**checkpoint, "optimizer_states": states})

    @property
    def _trainer(self) -> Trainer:
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    @property
    def _world(self) -> World:
        assert self._pool is not None
        return self._pool.world

    @property
    def _active_run(self) -> Run:
        assert self._run is not None
        return self._run

    @property
    def _training(self) -> bool:
        trainer = self.lightning_module._trainer if self.lightning_module is not None else None
        return trainer is None or not (trainer.evaluating or trainer.sanity_checking or trainer.predicting)

    @property
    def _everyone(self) -> Group:
        """This rank is alone before it is connected and after a fault, and so is the process that forked it."""
        return self._pool.world.everyone if self._pool and not self._is_cut_off else Group("world")

    def _replicas(self, training: bool | None = None) -> Group:
        training = self._training if training is None else training
        return self._pool.across_replicas(training) if self._pool and not self._is_cut_off else Group("data")


patches.patch_cluster_detection()
patches.patch_pygs_datamodules()
patches.patch_loading()
patch_embedding_loading()
patches.patch_trainer_sizes(ScaleGNNStrategy)
packages.register("scalegnn", ScaleGNNStrategy, "A PyG module, unchanged, on a 4D grid of ranks")
