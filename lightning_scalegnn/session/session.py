"""One run of a module on a world of ranks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_scalegnn import lazy, planner
from lightning_scalegnn.batch.ordinary import Batch
from lightning_scalegnn.batch.provenance import Provenance
from lightning_scalegnn.comm import Group, RunContext, World
from lightning_scalegnn.comm.averaging import average_gradients, deferred_mean
from lightning_scalegnn.embedding import optimizer as table_state
from lightning_scalegnn.embedding import stepping
from lightning_scalegnn.embedding.table import CurrentBatch
from lightning_scalegnn.graph import stores
from lightning_scalegnn.layers.adapt import adapted
from lightning_scalegnn.layers.addons import lower_addons
from lightning_scalegnn.loaders.loader import Loader, workload_of
from lightning_scalegnn.sampling import NeighbourSampler, UniformSampler
from lightning_scalegnn.sampling.seeds import PairInputs
from lightning_scalegnn.session import agreement, decisions, drift, metrics, patches, weights
from lightning_scalegnn.session.batches import Batches
from lightning_scalegnn.session.compiled import CompiledParts
from lightning_scalegnn.session.decisions import Flags
from lightning_scalegnn.session.embeddings import Tables
from lightning_scalegnn.session.generators import Generators
from lightning_scalegnn.session.grids import GridPool
from lightning_scalegnn.session.options import Driver, Options
from lightning_scalegnn.session.report import Report
from lightning_scalegnn.session.sharing import share_on_host
from lightning_scalegnn.session.steps import Lockstep, Position
from lightning_scalegnn.session.tensors import PlainTensors
from lightning_scalegnn.tensor import blanks, slices
from lightning_scalegnn.utils.profiling import Phases, add_traffic_to_summary
from lightning_scalegnn.utils.randomness import RandomStream
from scalegnn_kernels import release_buffers

TRAINING = "train"  # a stage. Any other name is a stage of evaluation, in which all ranks are one replica.
_PREDICTING = "predict"
_NOTHING = nullcontext()
_NO_FLAGS = Flags()
_START = Position()
# The moments outside a step at which each replica gets generators of its own.
_BEFORE_WORKERS, _AT_START, _AFTER_EVALUATION = range(3)


class Session:
    """What a run needs, from its first batch to its last step. Leaving it undoes what it did to the module.

    Every rank makes the same calls in the same order, since most of them are collective:

        with Session(module, options, world, Driver(optimizers=lambda: [optimizer])) as session:
            session.start_training()
            for number, batch in enumerate(session.take_over(loader, TRAINING)):
                batch = session.shard(batch, TRAINING)
                with session.training_step(Position(0, number)):
                    loss = loss_of(module, batch)
                with session.backward():
                    loss.backward()
                session.before_optimizer_step(optimizer)
                optimizer.step()
                session.after_optimizer_step()
                session.end_training_step()
            session.end_epoch(0)

    Args:
        tables: Those that have set aside rows of a checkpoint, if one was loaded before the session.
        resumed: This package's entry in the checkpoint that the run resumes from.
    """

    _stream_class = RandomStream

    def __init__(
        self,
        module: nn.Module,
        options: Options,
        world: World,
        driver: Driver | None = None,
        *,
        tables: Tables | None = None,
        resumed: Mapping[str, Any] | None = None,
    ) -> None:
        self.module = module
        self.options = options
        self.world = world
        self.pool = GridPool.of(world, options.grids, options.budget)
        self.tables = Tables(options.shard_tables) if tables is None else tables
        self._driver = driver or Driver()
        self._resumed = resumed
        self._undo = ExitStack()
        self._attached = ExitStack()  # the part of that which depends on the layers and the optimizers
        self._is_alone = world.size == 1
        self._stage = TRAINING
        self._has_averaged = False  # since the last step of an optimizer

    # Entering and leaving

    def __enter__(self) -> Self:
        try:
            self.prepare()
            with self.tables.left_in_place():
                self.module.to(self.world.device)
            self.open()
        except BaseException:
            self.tables.restore(is_in_step=False, is_ending=False)
            raise
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        """After an error the other ranks may be anywhere, so nothing communicates."""
        try:
            self.tables.restore(is_in_step=error is None, is_ending=False)
        finally:
            self.close()

    def prepare(self, hands_over: bool = False) -> None:
        """The first half of entering, before the module moves to its device: shard the tables that fit nowhere whole.

        Args:
            hands_over: Whether the ranks end with the run, and give the trained tables to their parent.
        """
        self.pool.start_run()
        self.pool.make_way_for(self.module)
        self.tables.shard(self.module, self._driver, self.world, self.pool.offloader, self._current_batch)
        if hands_over:
            self.tables.require_room_for_handover(self.world.hosts.memory)
        self.tables.initialise(self.world, self.options.strict)

    def open(self, scaler: object = None, meanwhile: Callable[[], None] = lambda: None) -> None:
        """The second half of entering, once the module is on its device and has its optimizers.

        Args:
            scaler: The gradient scaler, if the precision has one.
            meanwhile: Work to do while rank 0's weights travel to the others.
        """
        module = self.module
        everyone = self.world.everyone
        self.tables.shard_waiting(self._driver.optimizers())
        generators = Generators(self.world.device)
        if self._resumed is not None:
            generators.restore(self._resumed["generators"])
        generators.align(everyone)  # The state holds the initial seed too.
        random = self._stream_class(torch.initial_seed() if self._resumed is None else self._resumed["seed"])
        self._lockstep = Lockstep(self.pool, generators, random)
        with weights.broadcasting([*module.parameters(), *module.buffers()], everyone):
            meanwhile()

        patches.patch_autograd()
        patches.patch_torchmetrics()
        patches.patch_metric_results()
        lower_addons()
        self._report = Report(self._driver.say, everyone.rank == 0, module, self._driver.strategy)
        self._tensors = PlainTensors(module) if self.options.shard_tensors else None
        self.batches = Batches(self.pool, self.options.batch_dtype, self._report, self._tensors)
        self._provenance = Provenance({"self": module, **self._driver.owners})
        self._compiled = CompiledParts(module, self._report.compiled_part)
        with ExitStack() as undo:
            undo.enter_context(self._compiled.installed())
            self._context = undo.enter_context(self._run_context(random))
            undo.callback(self.batches.forget_graphs)
            undo.callback(self._provenance.close)
            undo.callback(self.pool.end_run)
            undo.enter_context(metrics.synced_over(self.replicas, self._replicas_afterwards))
            undo.callback(self._attached.close)
            self._attach(scaler)
            self._report.tables(self.tables)
            self._undo = undo.pop_all()

    def _attach(self, scaler: object) -> None:
        module = self.module
        patches.patch_stored_applies(module)
        self._plan()
        self._attached.enter_context(adapted(module))
        if self.pool.replicas > 1:
            self._attached.enter_context(weights.lazy_layers_broadcast(module, self.world.everyone))
            self._attached.enter_context(metrics.stages_remembered(module, self._is_training))
        if self.tables:
            self._attached.enter_context(stepping.own_rows_stepped(self._driver.optimizers(), scaler))

    def close(self) -> None:
        """The second half of leaving, after `tables.restore`. It does not communicate."""
        self._undo.close()

    @contextmanager
    def _run_context(self, random: RandomStream) -> Iterator[RunContext]:
        world = self.world
        profiler = self._driver.profiler
        context = RunContext(
            strict=self.options.strict,
            sync_batchnorm=self.options.sync_batchnorm,
            wire_dtype=self.options.wire_dtype,
            overlap=self.options.overlap,
            random=random,
            phases=Phases(profiler),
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
            if profiler is not None and world.size > 1:
                add_traffic_to_summary(profiler, world.ledger.bytes_sent - sent_before, world.rank)

    def _plan(self) -> None:
        value_bytes = self.options.value_bytes
        wire_bytes = self.options.wire_dtype.itemsize if self.options.wire_dtype else value_bytes
        self.pool.plan_for(replace(planner.Model.of(self.module), value_bytes=value_bytes, wire_bytes=wire_bytes))
        if self.pool.offloader is not None:
            self.pool.offloader.shows_progress = self.world.rank == 0 and self._driver.shows_progress

    # Stages

    def replicas(self, training: bool | None = None) -> Group:
        """One rank for each batch of a step, in training or not. By default, in the current stage."""
        return self.pool.across_replicas(self._is_training() if training is None else training)

    def _replicas_afterwards(self) -> metrics.Replicas:
        """`replicas` without the session, through which the graph and its copies on a device would stay alive."""
        pool = self.pool
        was_training = self._stage == TRAINING
        is_training = self._driver.is_training or (lambda: was_training)
        return lambda training: pool.across_replicas(is_training() if training is None else training)

    def start_training(self, position: Position = _START, hyperparameters: Mapping[str, Any] | None = None) -> None:
        """Refuse ranks whose settings differ. Call it once a checkpoint has set the optimizers."""
        self._stage = TRAINING
        drift.require_same_settings(self.world.everyone, self._driver)
        drift.require_same_hyperparameters(self.world.everyone, self.module, hyperparameters or {})
        self._lockstep.split_generators(position, _AT_START)
        self._lockstep.draws.settle()

    def end_epoch(self, epoch: int) -> None:
        """Refuse ranks whose weights have drifted apart."""
        drift.require_same_weights(self.world.everyone, self.module, self._driver, epoch)
        self._lockstep.draws.are_expected = True

    def start_evaluation(self, stage: str) -> None:
        """All ranks become one replica, with rank 0's running statistics and generators."""
        self._stage = stage
        if self.pool.replicas > 1:
            weights.broadcast(self.module.buffers(), self.world.everyone)
        self._lockstep.join_generators()

    def end_evaluation(self, position: Position = _START) -> None:
        """The replicas part again, at this position of training."""
        self._stage = TRAINING
        self._lockstep.split_generators(position, _AFTER_EVALUATION)

    def finish(self) -> None:
        """After the run's last step: refuse a write to the graph that no step has noticed."""
        self.batches.writes.finish()

    def _is_training(self) -> bool:
        if self._driver.is_training is not None:
            return self._driver.is_training()
        return self._stage == TRAINING

    def _current_batch(self) -> CurrentBatch:
        return self.pool.current_batch(self._is_training())

    # Batches

    def take_over(self, loader: Loader, stage: str) -> Loader:
        """A copy of one of this package's loaders, which yields the sharded batches of this rank's replica."""
        training = stage == TRAINING
        replicas = self.replicas(training)
        loader = loader.taken_over(partial(self.batches_of, training), replicas.rank, replicas.size)
        self.admit(loader, stage)
        return loader

    def admit(self, loader: Loader, stage: str, is_inherited: bool = False) -> None:
        """Refuse samples that differ between ranks or cannot fit.

        Args:
            is_inherited: Whether the ranks got the graph from their parent. If not, those of a host now share it.
        """
        source = loader.source
        agreement.require_same_samples(self.world.everyone, source, loader.is_drop_in)
        if not isinstance(source, UniformSampler | NeighbourSampler):
            return
        if len(loader):
            option = "batch_size" if loader.is_drop_in else _option_of_size(source, stage)
            self.pool.require_fit(workload_of(source, stage == TRAINING), option)
        if not is_inherited and self.world.hosts.ranks_per_host > 1:
            for graph in stores(source.graph).values():
                share_on_host(graph, self.world.everyone, self.world.hosts.neighbours)

    def batches_of(self, training: bool, loader: Loader, first: int) -> Iterator[Batch]:
        """The sharded batches of a pass over `loader`, from step `first` on."""
        return self.batches.of_loader(training, [len(table) for table in self.tables], loader, first)

    def before_workers(self, position: Position = _START) -> None:
        """Call it before a pass over a `DataLoader` for training, which seeds its workers from the generators."""
        self._lockstep.split_generators(position, _BEFORE_WORKERS)

    def shard(self, batch: object, stage: str, is_held: bool = False) -> object:
        """`batch` with its graphs sharded. Every batch passes through here, before the user's code sees it.

        Args:
            is_held: Whether it may serve more than one step.
        """
        training = stage == TRAINING
        self._stage = stage
        batch = self.batches.of_users_loader(batch, training, is_held)
        self._provenance.before_hooks(stage, self.pool.current_batch(training).nodes)
        return batch

    # Steps

    @contextmanager
    def training_step(self, position: Position) -> Iterator[None]:
        """Around the forward pass and the loss."""
        self._lockstep.start_training_step(position)
        with self._step(TRAINING):
            yield
        self._lockstep.finish_training_step()
        self._report.layers(self._context.layer_tiers)

    @contextmanager
    def evaluation_step(self, stage: str) -> Iterator[None]:
        self._lockstep.start_evaluation_step()
        with self._step(stage):
            yield
        blanks.stop_adopting(self._context)
        self._lockstep.finish_evaluation_step()
        self._report.layers(self._context.layer_tiers)
        self._report.hops(self._context.layers_called)

    @contextmanager
    def _step(self, stage: str) -> Iterator[None]:
        self._stage = stage
        self._context.layers_called.clear()
        nodes = self.pool.current_batch(stage == TRAINING).nodes
        buffers = _NOTHING if self._tensors is None else self._tensors.step()
        blanks.start_adopting(self._context)
        self.world.ledger.is_in_step = True
        try:
            with self._compiled.step(), buffers, self._provenance.step(stage, nodes):
                yield
        finally:
            self.world.ledger.is_in_step = False
        self._finish_recording()

    def _finish_recording(self) -> None:
        """Let go of what earlier steps have recorded."""
        lazy.finish_step(self.world)
        slices.finish_step()

    @contextmanager
    def backward(self) -> Iterator[None]:
        """Around a backward pass. When it ends, each gradient is the mean over the replicas."""
        mean = _NOTHING if self._is_alone else deferred_mean(self._parameters(), self.world)
        buffers = _NOTHING if self._tensors is None else self._tensors.in_place_of_buffers()
        with mean, buffers:
            yield
        blanks.stop_adopting(self._context)
        self._has_averaged = True
        self._lockstep.after_backward()

    def before_optimizer_step(self, optimizer: Optimizer, is_scaled: bool = False, is_manual: bool = False) -> None:
        """Finish the gradients. A backward pass outside `backward` has given each replica its own.

        Args:
            is_scaled: Whether a gradient scaler will look for an overflow, which all ranks must then see.
            is_manual: Whether such a pass may have run even though `backward` did. Averaging twice changes nothing.
        """
        if self.pool.replicas > 1 and (is_manual or not self._has_averaged):
            average_gradients(self._parameters(), self.replicas())
        self._has_averaged = False
        if is_scaled and self.tables:
            table_state.share_overflow(self.world.everyone, optimizer)

    def after_optimizer_step(self) -> None:
        self.tables.update_views()

    def end_training_step(self, flags: Flags = _NO_FLAGS) -> Flags:
        """The highest of each flag over all ranks. It raises if they ran different collectives in the step."""
        if self._is_alone:
            return flags
        blanks.stop_adopting(self._context)  # The step may have had no backward.
        return decisions.after_training_step(flags, self.pool, self.batches, self._lockstep.draws)

    def end_evaluation_step(self, flags: Flags = _NO_FLAGS) -> Flags:
        """As `end_training_step`."""
        if self._is_alone:
            return flags
        return decisions.after_evaluation_step(flags, self.pool)

    def _parameters(self) -> list[Tensor]:
        """The trained ones that every rank holds: the module's, and any others that the optimizers have."""
        found: dict[int, Tensor] = {id(parameter): parameter for parameter in self.module.parameters()}
        for optimizer in self._driver.optimizers():
            found |= {id(parameter): parameter for parameter in stepping.parameters_of(optimizer)}
        return [p for p in found.values() if not is_lazy(p) and p.requires_grad and not table_state.is_table(p)]


def _option_of_size(sampler: UniformSampler | NeighbourSampler, stage: str) -> str | None:
    """The DataModule's option that would make this stage's batches smaller, if it has one."""
    if stage == TRAINING:
        is_of_pairs = isinstance(getattr(sampler, "inputs", None), PairInputs)
        return "edge_batch_size" if is_of_pairs else "batch_size"
    if stage == _PREDICTING and isinstance(sampler, UniformSampler):
        return None
    return "eval_batch_size"
