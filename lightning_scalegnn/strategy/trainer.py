"""The strategy for Lightning's Trainer. Its hooks say when things happen, and a `Session` does them."""

import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import Tensor
from torch.distributed import ReduceOp
from torch.distributed.constants import default_pg_timeout
from torch.optim import Optimizer

from lightning_scalegnn import schema
from lightning_scalegnn.batch.ordinary import Batch
from lightning_scalegnn.comm import Group
from lightning_scalegnn.comm.checkpoint import AtomicCheckpointIO, Checkpoint
from lightning_scalegnn.embedding import checkpoint as table_files
from lightning_scalegnn.embedding import optimizer as table_state
from lightning_scalegnn.loaders import following
from lightning_scalegnn.loaders.loader import Loader
from lightning_scalegnn.session import TRAINING, Options, Session, agreement, metrics, own_splits
from lightning_scalegnn.session.batches import made_whole
from lightning_scalegnn.session.embeddings import Tables, meta_hidden
from lightning_scalegnn.session.grids import Budget, GridOptions
from lightning_scalegnn.session.patches import patch_embedding_loading, patch_l1_loss
from lightning_scalegnn.strategy import checkpoint as checkpoints
from lightning_scalegnn.strategy import loops, packages, patches, refusals, users_loaders
from lightning_scalegnn.strategy.base import GridStrategy
from lightning_scalegnn.strategy.launch import fabric_launchers, launchers
from lightning_scalegnn.strategy.launch.restarts import Restarts
from lightning_scalegnn.strategy.predictions import needs_whole_predictions
from lightning_scalegnn.strategy.signals import Signals

T = TypeVar("T")


class _Run(NamedTuple):
    """What exists between `setup` and `teardown`."""

    session: Session
    signals: Signals
    undo: ExitStack


class ScaleGNNStrategy(GridStrategy, packages.EitherLightning):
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
        options = Options(
            GridOptions.parse(grid, data_parallel),
            Budget.parse(memory_budget, offload_dir),
            comm_dtype=comm_dtype,
            overlap=overlap,
            strict=strict,
            shard_tables=shard_tables,
            shard_tensors=shard_tensors,
        )
        self._configure(options, sharded_checkpoints, process_group_backend, start_method, timeout)
        self._tables = Tables(shard_tables)
        self._restarts = Restarts()
        self.num_nodes = 1
        self._resumed: dict[str, Any] | None = None
        self._run: _Run | None = None
        self._skipped = False  # whether the latest training step returned `None` on several ranks
        self._returns_predictions = False  # from a forked or spawned rank

    # Ranks and devices

    @property
    def replicas_in_stage(self) -> int:
        """What `trainer.world_size` gives. All ranks evaluate and predict as one replica."""
        return self.data_parallel if self._training else 1

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        return self._sampler_kwargs(self.replicas_in_stage)

    def _configure_launcher(self) -> None:
        self._check_launch()
        self._launcher = launchers.choose(self, self._start_method)

    # A run

    def _connected(self, parent: int | None) -> AbstractContextManager[None]:
        """The launcher runs each of the Trainer's calls inside this, on every rank."""
        fabric_launchers.end_earlier_run()
        super().setup_environment()
        self.set_world_ranks()
        assert self.cluster_environment is not None
        return self._connection.joined(
            self.cluster_environment,
            self.root_device,
            self.num_processes,
            parent,
            replica_size=lambda: self.world_size // self.replicas_in_stage,
            orderly_stop=self._lightning.utilities.exceptions.SIGTERMException,
        )

    def setup_environment(self) -> None:
        fabric_launchers.end_earlier_run()
        super().setup_environment()
        self.set_world_ranks()
        self._resumed = None
        everyone = self._connection.world_or_alone(self.root_device).everyone
        agreement.require_alike(everyone, loops.trainer_options(self._trainer))
        if path := self._restarts.begin(self._trainer, everyone):
            self._lightning.utilities.rank_zero_info(f"ScaleGNN: this job was restarted, and resumes from {path}.")

    def setup(self, trainer: Trainer) -> None:
        patches.patch_other_strategies(ScaleGNNStrategy)
        if self.world_size > 1:  # Lightning went by `trainer.world_size`, but each process writes a profile.
            vars(trainer)["profiler"]._local_rank = self.local_rank
        self.precision_plugin.convert_module(trainer.lightning_module)  # so that the shards have their final dtype
        session = Session(
            trainer.lightning_module,
            replace(self._options, precision=trainer.precision, sync_batchnorm=vars(self)["_layer_sync"] is not None),
            self._world,
            loops.driver_of(trainer, self._lightning, partial(_is_training, weakref.ref(self))),
            tables=self._tables,
            resumed=self._resumed if trainer.training else None,
        )
        session.prepare(hands_over=self._is_in_child and trainer.state.fn == "fit")
        super().setup(trainer)
        self._tables.shard_waiting([])  # Unless this call has made optimizers, the Trainer's are from an earlier one.
        undo = ExitStack()
        signals = undo.enter_context(loops.running(trainer, self._lightning, session))
        self._run = _Run(session, signals, undo)
        trainer.predict_loop._return_predictions |= self._returns_predictions

    def model_to_device(self) -> None:
        assert self.model is not None
        with self._tables.left_in_place():
            self.model.to(self.root_device)

    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        self._tables.shard_waiting(self.optimizers)

    def teardown(self) -> None:
        watch = self._connection.watch
        self._tables.restore(not self._connection.is_cut_off, is_ending=self._is_in_child)
        if watch is not None:
            watch.stop()  # From here on rank 0 may finish, and exit, before the others.
        if self._run is not None:
            self._run.undo.close()
            self._run = None
        with self._tables.as_local(), meta_hidden(self.lightning_module):
            super().teardown()
        if watch is not None:
            watch.after_teardown()

    def on_exception(self, exception: BaseException) -> None:
        is_sigterm = isinstance(exception, self._lightning.utilities.exceptions.SIGTERMException)
        if is_sigterm and self._run is not None and (trainer := self._trainer).state.fn == "fit":
            folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
            trainer.save_checkpoint(path := os.path.join(folder, "sigterm.ckpt"))
            self._lightning.utilities.rank_zero_info(f"Stopped by SIGTERM. Resume with `ckpt_path={path!r}`.")

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_run": None}

    # Batches

    def process_dataloader(self, dataloader: Any) -> object:
        trainer = self._trainer
        training = self._training
        replicas = self._replicas
        dataloader = following.admitted(dataloader, trainer, training)
        # Lightning may ask before the session is open, to count the steps for a scheduler.
        if isinstance(dataloader, Loader):
            loader = dataloader.taken_over(partial(self._batches_of, training), replicas.rank, replicas.size)
            if self._run is not None:
                self._session.admit(loader, self._stage, is_inherited=self._is_in_child)
            return loader
        refusals.check_own_loader(trainer)
        if self._run is not None and replicas.size < self.world_size:
            owners = vars(trainer).get("datamodule"), trainer.lightning_module
            self._session.batches.note_split(training, own_splits.find(dataloader, owners))
        if self._run is not None and training:
            self._session.before_workers(loops.position_of(trainer))
        return users_loaders.for_replica(dataloader, replicas, self._world, trainer)

    def _batches_of(self, training: bool, loader: Loader, first: int) -> Iterator[Batch]:
        return self._session.batches_of(training, loader, first)

    def batch_to_device(self, batch: object, device: torch.device | None = None, dataloader_idx: int = 0) -> object:
        if self._run is not None and batch is not None:
            batch = self._run.session.shard(batch, self._stage)
        return super().batch_to_device(batch, device, dataloader_idx)

    # Steps

    def on_train_start(self) -> None:
        self._session.start_training(loops.position_of(self._trainer), self._trainer.lightning_module.hparams)

    def on_validation_start(self) -> None:
        self._session.start_evaluation(self._stage)

    def on_validation_end(self) -> None:
        self._session.end_evaluation(loops.position_of(self._trainer))
        if self._trainer.state.fn == "validate":
            self._session.finish()

    def on_train_end(self) -> None:
        self._session.finish()
        if self.is_global_zero:
            self._restarts.finish()

    def on_test_end(self) -> None:
        self._session.finish()

    def on_predict_end(self) -> None:
        self._session.finish()

    def training_step(self, *args: object, **kwargs: object) -> STEP_OUTPUT:
        with self._session.training_step(loops.position_of(self._trainer)):
            out = super().training_step(*args, **kwargs)
        # Lightning refuses `None` on several ranks. This loss reaches no parameter, yet keeps the ranks in step.
        self._skipped = out is None and self.world_size > 1 and self._trainer.lightning_module.automatic_optimization
        return torch.zeros((), device=self.root_device, requires_grad=True) if self._skipped else out

    def validation_step(self, *args: object, **kwargs: object) -> STEP_OUTPUT:
        return self._evaluated(partial(super().validation_step, *args, **kwargs))

    def test_step(self, *args: object, **kwargs: object) -> STEP_OUTPUT:
        return self._evaluated(partial(super().test_step, *args, **kwargs))

    def predict_step(self, *args: object, **kwargs: object) -> object:
        step = partial(super().predict_step, *args, **kwargs)
        if needs_whole_predictions(self._trainer):
            return self._evaluated(lambda: made_whole(step()))
        return self._evaluated(step)

    def _evaluated(self, step: Callable[[], T]) -> T:
        assert self._run is not None
        with self._run.session.evaluation_step(self._stage):
            out = step()
        self._run.signals.after_evaluation_step()
        return out

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: object, **kwargs: object) -> Tensor:
        """As Lightning's, but the gradients are averaged before `on_after_backward`, as under DDP."""
        module: Any = self.lightning_module
        precision = self.precision_plugin
        self.pre_backward(closure_loss)
        closure_loss = precision.pre_backward(closure_loss, module)
        with self._session.backward():
            precision.backward(closure_loss, module, optimizer, *args, **kwargs)
        closure_loss = precision.post_backward(closure_loss, module)
        self.post_backward(closure_loss)
        return closure_loss

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], T], model: Any = None, **kwargs: Any) -> T:
        if self._run is None:
            return super().optimizer_step(optimizer, closure, model, **kwargs)
        result = super().optimizer_step(optimizer, partial(self._averaged, closure, optimizer), model, **kwargs)
        self._run.session.after_optimizer_step()
        return result

    def _averaged(self, closure: Callable[[], T], optimizer: Optimizer) -> T | None:
        """Run an optimizer's closure, and finish the gradients."""
        loss = closure()
        is_scaled = getattr(self.precision_plugin, "scaler", None) is not None
        is_manual = not self._trainer.lightning_module.automatic_optimization
        self._session.before_optimizer_step(optimizer, is_scaled, is_manual)
        # A gradient scaler must be told when there is nothing to unscale.
        if self._skipped and all(p.grad is None for group in optimizer.param_groups for p in group["params"]):
            return None
        return loss

    # Collectives that Lightning and users call

    def reduce(self, tensor: T, group: object = None, reduce_op: ReduceOp | str | None = "mean") -> T | Tensor:
        """Combines the replicas. The ranks of one replica already hold the same value."""
        return metrics.reduce(tensor, self._replicas, reduce_op) if isinstance(tensor, Tensor) else tensor

    # Checkpoints

    def save_checkpoint(self, checkpoint: Checkpoint, filepath: str | Path, storage_options: object = None) -> None:
        def write(whole: Checkpoint) -> None:
            self.checkpoint_io.save_checkpoint(whole, filepath, storage_options=storage_options)

        module = self.lightning_module
        checkpoints.save(
            checkpoint, filepath, write, module, self._connection, self.root_device, self._sharded_checkpoints
        )
        if self.is_global_zero:
            self._restarts.note(checkpoint, filepath, self._trainer.should_stop)

    def remove_checkpoint(self, filepath: str | Path) -> None:
        """A plugin would remove a sharded checkpoint's whole folder, which it did not write."""
        if not table_files.is_sharded(filepath):
            super().remove_checkpoint(filepath)
        elif self.is_global_zero:
            AtomicCheckpointIO().remove_checkpoint(filepath)

    def load_checkpoint(self, checkpoint_path: str | Path, *args: Any, **kwargs: Any) -> dict[str, Any]:
        read = super().load_checkpoint
        checkpoint = checkpoints.load(checkpoint_path, lambda path: read(path, *args, **kwargs))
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
    def _session(self) -> Session:
        assert self._run is not None
        return self._run.session

    @property
    def _is_in_child(self) -> bool:
        """Whether the ranks are forked or spawned for each call of the Trainer."""
        return isinstance(self._launcher, launchers.ChildLauncher)

    @property
    def _stage(self) -> str:
        module = self._lightning_module
        trainer = None if module is None else module._trainer
        stage = None if trainer is None else trainer.state.stage
        return TRAINING if stage is None else stage._value_

    @property
    def _training(self) -> bool:
        return self._stage == TRAINING

    @property
    def _replicas(self) -> Group:
        return self._connection.replicas(self._training)


patches.patch_cluster_detection()
patches.patch_pygs_datamodules()
patches.patch_loading()
patches.patch_spawned_results()
patches.patch_sampler_epochs()
patch_embedding_loading()
patch_l1_loss()
patches.patch_fetchers(ScaleGNNStrategy)
patches.patch_compile_check(ScaleGNNStrategy)
patches.patch_trainer_sizes(ScaleGNNStrategy)
packages.register("scalegnn", ScaleGNNStrategy, "A PyG module, unchanged, on a 4D grid of ranks")


def _is_training(reference: "weakref.ref[Any]") -> bool:
    """A strategy that is gone is in no stage, which counts as training."""
    strategy = reference()
    return strategy is None or strategy._training
