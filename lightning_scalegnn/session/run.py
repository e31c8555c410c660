"""What surrounds each step of one `fit`, `validate`, `test` or `predict`."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer

from lightning_scalegnn import planner
from lightning_scalegnn.batch.provenance import Provenance
from lightning_scalegnn.comm import Group, RunContext
from lightning_scalegnn.embedding import optimizer, stepping
from lightning_scalegnn.graph import stores
from lightning_scalegnn.layers.adapt import adapted
from lightning_scalegnn.loaders.datamodule import ScaleGNNDataModule
from lightning_scalegnn.loaders.loader import Loader, workload_of
from lightning_scalegnn.sampling import NeighbourSampler, UniformSampler
from lightning_scalegnn.sampling.seeds import PairInputs
from lightning_scalegnn.session import agreement, drift, metrics, patches, weights
from lightning_scalegnn.session.batches import Batches
from lightning_scalegnn.session.decisions import Decisions
from lightning_scalegnn.session.generators import Draws, Generators
from lightning_scalegnn.session.grids import GridPool
from lightning_scalegnn.session.report import Report
from lightning_scalegnn.session.sharing import share_on_host
from lightning_scalegnn.session.tensors import PlainTensors
from lightning_scalegnn.utils.patching import replaced
from lightning_scalegnn.utils.profiling import Phases, add_traffic_to_summary
from lightning_scalegnn.utils.randomness import RandomStream
from scalegnn_kernels import mix, release_buffers

_VALUE_BYTES = {"64-true": 8} | dict.fromkeys(("bf16-mixed", "16-mixed", "bf16-true", "16-true"), 2)
_TRUE_DTYPES = {"64-true": torch.float64, "bf16-true": torch.bfloat16, "16-true": torch.float16}
_WIRE_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


class RunOptions(NamedTuple):
    """The strategy's arguments of these names."""

    strict: bool
    comm_dtype: str
    overlap: bool
    shard_tensors: bool = False


class Run:
    """Sets the process up for sharded batches; `close` undoes what was done to the module and the Trainer.

    Args:
        lightning: The package that the Trainer is from.
        replicas: Returns one rank for each batch, in training or not; or for `None`, in the current stage.
        resumed: This package's entry in the checkpoint that the run resumes from.
    """

    def __init__(
        self,
        trainer: Trainer,
        lightning: ModuleType,
        pool: GridPool,
        options: RunOptions,
        replicas: Callable[[bool | None], Group],
        resumed: Mapping[str, Any] | None,
    ) -> None:
        self._trainer, self._pool, self._undo = trainer, pool, ExitStack()
        self.world = pool.world
        module, everyone = trainer.lightning_module, pool.world.everyone
        self.generators = Generators(pool.world.device)
        if resumed is not None:
            self.generators.restore(resumed["generators"])
        self.generators.align(everyone)  # The state holds the initial seed too.
        self._draws = Draws(self.generators)
        random = random_stream(resumed)
        self.seed = random.seed
        with weights.broadcasting([*module.parameters(), *module.buffers()], everyone):
            if isinstance(datamodule := vars(trainer).get("datamodule"), ScaleGNNDataModule):
                datamodule._load(is_compared=everyone.size > 1)

        patches.patch_autograd()
        patches.patch_stored_applies(module)
        patches.patch_torchmetrics()
        self.context = self._undo.enter_context(self._context(options, random))
        self.report = Report(lightning.utilities.rank_zero_info, everyone.rank == 0, module)
        self.tensors = PlainTensors(module)
        tensors = self.tensors if options.shard_tensors else None
        self.batches = Batches(pool, _TRUE_DTYPES.get(trainer.precision), self.report, tensors)
        self._undo.callback(self.batches.forget_graphs)
        owners = {"self": module, "datamodule": datamodule, "callbacks": vars(trainer)["callbacks"]}
        self._provenance = Provenance(owners)
        self._undo.callback(self._provenance.close)
        self._decisions = Decisions(trainer, pool, self.batches, self._draws)
        size = _VALUE_BYTES.get(trainer.precision, 4)
        wire = self.context.wire_dtype.itemsize if self.context.wire_dtype else size
        pool.plan_for(replace(planner.Model.of(module), value_bytes=size, wire_bytes=wire))
        self._undo.callback(pool.end_run)
        if pool.offloader is not None:
            pool.offloader.shows_progress = everyone.rank == 0 and trainer.progress_bar_callback is not None
        self._undo.enter_context(adapted(module))
        self._undo.enter_context(metrics.synced_over(replicas))
        self._undo.enter_context(metrics.sync_dist_not_advised())
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            # Lightning does this under Gloo too. Caches must outlive evaluation, which inference tensors cannot.
            self._undo.enter_context(replaced(loop, "inference_mode", False))
        self._undo.enter_context(self._decisions.shared())
        self._undo.enter_context(finished_epochs_left_behind(trainer.fit_loop, lightning))
        end_epoch = partial(self._end_epoch, trainer.fit_loop.on_advance_end)
        self._undo.enter_context(replaced(trainer.fit_loop, "on_advance_end", end_epoch))
        if pool.replicas > 1:
            self._undo.enter_context(weights.lazy_layers_broadcast(module, everyone))
            self._undo.enter_context(metrics.stages_remembered(module, lambda: trainer.training))
            callbacks = vars(trainer)["callbacks"]
            callbacks.insert(0, combine := lightning.callbacks.LambdaCallback(on_train_epoch_end=self._combine_logs))
            self._undo.callback(callbacks.remove, combine)

    @contextmanager
    def _context(self, options: RunOptions, random: RandomStream) -> Iterator[RunContext]:
        trainer, world, profiler = self._trainer, self.world, self._trainer.profiler  # type: ignore[attr-defined]
        by_precision = torch.bfloat16 if trainer.precision.startswith("bf16") else None
        context = RunContext(
            strict=options.strict,
            sync_batchnorm=vars(trainer.strategy)["_layer_sync"] is not None,
            wire_dtype=_WIRE_DTYPES.get(options.comm_dtype, by_precision),
            overlap=options.overlap,
            random=random,
            phases=Phases(None if type(profiler).__name__ == "PassThroughProfiler" else profiler),
        )
        world.start_run(context)
        sent_before = world.ledger.bytes_sent.copy()
        try:
            yield context
        finally:
            # A script may still read what the run left sharded.
            world.start_run(RunContext(wire_dtype=context.wire_dtype, random=context.random, gathers=context.gathers))
            release_buffers()
            if world.mailbox is not None:
                world.mailbox.release()
            if context.phases.profiler is not None and world.size > 1:
                add_traffic_to_summary(profiler, world.ledger.bytes_sent - sent_before, world.rank)

    def close(self) -> None:
        self._undo.close()

    def step_tables(self) -> None:
        plugin, by_norm = self._trainer.precision_plugin, partial(optimizer.clip_by_norm, self.world.everyone)
        self._undo.enter_context(replaced(plugin, "clip_grad_by_norm", by_norm))
        self._undo.enter_context(replaced(plugin, "clip_grad_by_value", optimizer.clip_by_value))
        self._undo.enter_context(stepping.own_rows_stepped(self._trainer.optimizers, getattr(plugin, "scaler", None)))

    def admit(self, loader: Loader, training: bool, is_inherited: bool) -> None:
        """Refuse samples that differ or cannot fit. Ranks that did not inherit the graph then share it."""
        agreement.require_same_samples(self.world.everyone, loader.source)
        if not isinstance(loader.source, UniformSampler | NeighbourSampler):
            return
        source, is_of_pairs = loader.source, isinstance(getattr(loader.source, "inputs", None), PairInputs)
        if training:
            option: str | None = "edge_batch_size" if is_of_pairs else "batch_size"
        else:
            option = None if self._trainer.predicting and isinstance(source, UniformSampler) else "eval_batch_size"
        self._pool.require_fit(workload_of(source, training), option)
        if not is_inherited and self.world.hosts.ranks_per_host > 1:
            for graph in stores(loader.source.graph).values():
                share_on_host(graph, self.world.everyone, self.world.hosts.neighbours)

    def split_generators(self, *moment: int) -> None:
        """Replica 0 keeps the stream that one device would have. The others get their own, from no stored state."""
        if replica := self._pool.across_replicas(training=True).rank:
            progress = self._trainer.current_epoch, self._trainer.fit_loop.batch_idx
            self.generators.seed(mix(self.seed, replica, *progress, *moment))
            self._draws.settle()

    def start_training(self) -> None:
        """By now a checkpoint, or `lr_find`, has set the optimizers."""
        drift.require_same_settings(self.world.everyone, self._trainer)
        drift.require_same_hyperparameters(self.world.everyone, self._trainer)
        self.split_generators(1)
        self._draws.settle()

    def _end_epoch(self, on_advance_end: Callable[[], None]) -> None:
        drift.require_same_weights(self.world.everyone, self._trainer)
        self._draws.are_expected = True
        on_advance_end()

    def start_evaluation(self) -> None:
        """All ranks become one replica, with rank 0's running statistics."""
        if self._pool.replicas > 1:
            weights.broadcast(self._trainer.lightning_module.buffers(), self._pool.world.everyone)
        self.generators.align(self._pool.world.everyone)
        self._draws.settle()
        self._draws.are_expected = True

    def before_hooks(self, training: bool) -> None:
        """A batch has arrived, and none of the user's hooks has seen it."""
        self._provenance.before_hooks(self._trainer.state.stage, self._pool.current_batch(training).nodes)

    @contextmanager
    def step(self, training: bool) -> Iterator[None]:
        trainer, ledger, replica = self._trainer, self.world.ledger, self._pool.replica(training)
        draws = self._draws if replica.size > 1 else None
        if training:
            replicas = self._pool.across_replicas(training)
            sample = trainer.fit_loop.batch_idx * replicas.size + replicas.rank
            self.context.random.start_batch((trainer.current_epoch, sample))
            if draws:
                draws.look()
            self.split_generators()
        else:
            self.context.random.start_batch(None)
        if is_aligned := self._draws.are_expected or not training:
            self.generators.align(replica)
        generators = draws.settle() if draws else 0
        ledger.generators, ledger.generators_differ = (0 if is_aligned else generators, False), False
        ledger.digest, ledger.links_replicas, ledger.is_in_step = 0, False, True
        self.context.layers_called.clear()
        nodes = self._pool.current_batch(training).nodes
        try:
            with _eager(), self.tensors.step(), self._provenance.step(trainer.state.stage, nodes):
                yield
        finally:
            ledger.is_in_step = False
        if draws and not training:
            draws.settle()
        elif draws and draws.look(self.context.random.tickets):
            ledger.generators = ledger.generators[0], True
        self.report.layers(self.context.layer_tiers)
        if not training:
            self.report.hops(self.context.layers_called)
            self._decisions.after_evaluation_step()

    def after_backward(self) -> None:
        """The hooks around the optimizer may draw too."""
        if self.world.ledger.generators_differ:
            self.world.ledger.generators_differ = False
            self._draws.look()
            self.generators.align(self._pool.replica(training=True))

    def _combine_logs(self, trainer: Trainer, _: object) -> None:
        metrics.combine_epoch_logs(trainer._results or {}, self._pool.across_replicas(training=True))


def _eager() -> AbstractContextManager[object]:
    """A part of the module under `torch.compile` runs as written: a traced graph would miss the collectives."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else ExitStack()


def random_stream(resumed: Mapping[str, Any] | None) -> RandomStream:
    if resumed is None:
        return RandomStream(torch.initial_seed())
    return RandomStream(resumed["seed"])


def finished_epochs_left_behind(fit_loop: Any, lightning: ModuleType) -> AbstractContextManager[None]:
    """With `max_steps`, Lightning would re-enter an epoch that had ended, and so skip the next one's samples."""
    load_state_dict = fit_loop.load_state_dict

    def load(*args: object, **kwargs: object) -> None:
        load_state_dict(*args, **kwargs)
        epochs = fit_loop.epoch_progress.current
        if epochs.ready == epochs.started == epochs.processed:
            lightning.loops._Loop.restarting.fset(fit_loop, False)

    return replaced(fit_loop, "load_state_dict", load)
