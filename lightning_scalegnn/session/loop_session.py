"""A session for a plain loop, which brings its models one by one and puts no brackets around a step."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_scalegnn.batch.nodes import NodeLayout
from lightning_scalegnn.comm import Grid, Group, World
from lightning_scalegnn.comm.averaging import average_gradients
from lightning_scalegnn.embedding import optimizer as table_state
from lightning_scalegnn.embedding.stepping import parameters_of
from lightning_scalegnn.embedding.table import CurrentBatch
from lightning_scalegnn.session import decisions, drift, embeddings, metrics, weights
from lightning_scalegnn.session.decisions import AnyFlags
from lightning_scalegnn.session.members import LoopMembers
from lightning_scalegnn.session.options import Driver, Options
from lightning_scalegnn.session.session import TRAINING, Session
from lightning_scalegnn.session.shared_batches import SharedBatchGuard
from lightning_scalegnn.session.steps import Position
from lightning_scalegnn.tensor import Layout
from lightning_scalegnn.utils.randomness import LastingStream

EVALUATION = "evaluation"


class LoopSession(Session):
    """It opens with no model. `Loop` says when its steps begin and end.

    Args:
        scaler: The gradient scaler, if the precision has one.
        say: As a `Driver`'s.
        strategy: The same.

    Attributes:
        node_counts: The numbers of rows that mark a table as having one for each node. The loop adds to them.
    """

    _stream_class = LastingStream

    def __init__(
        self, options: Options, world: World, scaler: object, say: Callable[[str], None], strategy: str
    ) -> None:
        self.members = members = LoopMembers()
        self.node_counts: set[int] = set()
        self.scaler = scaler
        driver = Driver(optimizers=lambda: members.optimizers, node_counts=self.node_counts, say=say, strategy=strategy)
        super().__init__(members, options, world, driver)
        self._newcomers: list[Tensor] = []  # since `settle`
        self._unmoved: list[Tensor] = []  # large tables, which go to the device only if they stay whole
        self._graph_grids: set[Grid] = set()  # those of the graphs that the loop may hold
        self.is_settled = True
        self.prepare()
        self.open(scaler)
        if self.pool.replicas > 1:
            self._undo.enter_context(SharedBatchGuard(world.everyone).watching())

    @property
    def random(self) -> LastingStream:
        assert isinstance(self._context.random, LastingStream)
        return self._context.random

    # Models and optimizers

    def place(self, model: nn.Module) -> None:
        """Move a model that is about to be added to the device."""
        self.pool.make_way_for(model)
        embeddings.move_without_tables(model, self.world.device)
        self._unmoved += embeddings.large_tables(model)

    def add_model(self, model: nn.Module) -> None:
        """Collective. It gets rank 0's weights. Only its tables on `meta` are sharded before `settle`."""
        self._attached.close()
        self.members.drop_abandoned(self.world.everyone)
        self.tables.keep_only(self.members.all_parameters())
        self._context.last_averaged = {}
        self.members.add_model(model)
        self._shard_more_tables()
        tensors = [*model.parameters(), *model.buffers()]
        large = set(map(id, embeddings.large_tables(model)))
        weights.broadcast([tensor for tensor in tensors if id(tensor) not in large], self.world.everyone)
        self._attach_again()
        self.note_new_weights(tensors)

    def add_optimizer(self, optimizer: Optimizer) -> None:
        """It starts from rank 0's weights, since a script may have drawn them anew for it."""
        self.members.add_optimizer(optimizer)
        self.note_new_weights(parameters_of(optimizer))

    def note_new_weights(self, tensors: Iterable[Tensor]) -> None:
        """They get rank 0's values before they are next used. Each replica may have drawn its own."""
        self._newcomers += tensors
        self.is_settled = False

    def settle(self) -> None:
        """Collective, before new members are first used. Only now are their optimizers and their graph known."""
        everyone = self.world.everyone
        self.is_settled = True
        self.node_counts |= set(chain.from_iterable(everyone.all_gather_object(self.node_counts)))
        reported = list(self.tables)
        self._place_tables()
        weights.broadcast({id(tensor): tensor for tensor in self._newcomers}.values(), everyone)
        self._newcomers = []
        self._unmoved = []
        self._attach_again()
        self._report.tables(table for table in self.tables if table not in reported)
        drift.require_same_settings(everyone, self._driver)
        drift.require_same_hyperparameters(everyone, self.members, {})

    @property
    def has_unmoved_tables(self) -> bool:
        return any(weight.device != self.world.device for weight in self._unmoved)

    @torch.inference_mode(False)  # A model's first use may be to evaluate, and its tables must still train.
    def _place_tables(self) -> None:
        self._shard_more_tables()
        self.tables.shard_waiting(self.members.optimizers)
        for weight in self._unmoved:
            if not table_state.is_table(weight):
                embeddings.move_table(weight, self.world.device)

    def _shard_more_tables(self) -> None:
        self.tables.shard_more(self._driver, self.world, self.pool.offloader, self._current_batch)
        self.tables.initialise(self.world, self.options.strict)
        self.world.start_run(self._context)  # Initialising has a context of its own.

    def _attach_again(self) -> None:
        self._attached.close()
        self._report.follow(self.members)
        self._attach(self.scaler)

    # Stages

    def replicas(self, training: bool | None = None) -> Group:
        """A plain loop has the same replicas in evaluation as in training."""
        return self.pool.across_replicas(training=True)

    def _replicas_afterwards(self) -> metrics.Replicas:
        pool = self.pool
        return lambda _: pool.across_replicas(training=True)

    def _is_training(self) -> bool:
        """A batch that all replicas share stays the current one only while the models evaluate."""
        return self._stage == TRAINING or (self.pool.replicas > 1 and not self.members.are_evaluating())

    def is_shared_by_replicas(self, rows: Layout) -> bool:
        return rows.grid.shape.data < self.pool.replicas

    def note_held(self, rows: Layout) -> None:
        """The loop holds a graph with these rows. A loader of ids alone then leaves no rank with all of the work."""
        self._graph_grids.add(rows.grid)
        self._report.allow_whole_batches()

    def follow(self, rows: Layout) -> None:
        """Make the batch with these rows the current one, since a loop may hold several."""
        self._graph_grids.add(rows.grid)
        if self.pool.replicas > 1:
            self._stage = EVALUATION if self.is_shared_by_replicas(rows) else TRAINING
        nodes = rows.nodes
        if isinstance(nodes, NodeLayout) and nodes not in self._current_batch().nodes:
            siblings = [each for each in nodes.siblings if isinstance(each, NodeLayout)]
            self.pool.current[self._is_training()] = CurrentBatch(rows.grid, siblings)

    def share_buffers(self, model: nn.Module) -> None:
        """Collective. Every replica evaluates with rank 0's running statistics."""
        if self.pool.replicas > 1:
            weights.broadcast(model.buffers(), self.world.everyone)

    # Steps

    def join_generators(self) -> None:
        """Collective. All ranks take rank 0's, and the random stream follows the script's latest seed."""
        self._lockstep.join_generators()
        self.random.seed = torch.initial_seed()

    def begin_step(self, position: Position | None, is_running: bool) -> None:
        """Collective. Without a position it is no step of training, and all ranks have the same generators.

        Args:
            is_running: Whether the user's code is known to work on a batch from now on.
        """
        if position is None:
            self._lockstep.start_evaluation_step()
        else:
            self._lockstep.start_training_step(position)
        self._context.layers_called.clear()
        self.world.ledger.is_in_step = is_running and self._may_stay_in_step

    @property
    def _may_stay_in_step(self) -> bool:
        """Outside a model's call, as for the loss. Not with tables: an optimizer made then would misplace its state."""
        return not self.tables

    def end_step(self, flags: AnyFlags) -> AnyFlags:
        """Collective. The highest of each flag over all ranks. It raises if a replica's ranks are out of step."""
        self.world.ledger.is_in_step = False
        if self._is_alone:
            return flags
        return decisions.after_training_step(flags, self.pool, self.batches, self._lockstep.draws)

    def tidy(self, is_batch_held: bool) -> None:
        """Let go of what earlier steps have recorded or cached. A new batch would see to the caches itself."""
        self._finish_recording()
        self._report.layers(self._context.layer_tiers)
        if is_batch_held:
            self._context.layers_called.clear()
            self._current_batch().grid.memo.next_batch()

    def age_caches(self) -> None:
        """For a batch that brings no graph, such as ids into one that the loop holds."""
        for grid in self._graph_grids:
            grid.memo.next_batch()

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Around a call of a model on a sharded batch."""
        ledger = self.world.ledger
        stays_in_step = ledger.is_in_step or (torch.is_grad_enabled() and self._may_stay_in_step)
        buffers = nullcontext() if self._tensors is None else self._tensors.step()
        ledger.is_in_step = True
        try:
            with self._compiled.step(), buffers, self._provenance.step(self._stage, self._current_batch().nodes):
                yield
        finally:
            ledger.is_in_step = stays_in_step

    def report_evaluation(self) -> None:
        self._report.layers(self._context.layer_tiers)
        self._report.hops(self._context.layers_called)

    # Gradients

    def before_backward(self) -> None:
        ledger = self.world.ledger
        ledger.is_in_step = False
        # A lookup outside a model's call may have gone unnoted.
        ledger.links_replicas |= bool(self.tables) and self.pool.replicas > 1
        self._lockstep.note_draws()

    @contextmanager
    def own_backward(self) -> Iterator[None]:
        """Around a backward pass that leaves each replica its own gradients."""
        with nullcontext() if self._tensors is None else self._tensors.in_place_of_buffers():
            yield

    def note_own_gradients(self) -> None:
        self._has_averaged = False

    def average(self) -> None:
        """Collective. Unless the gradients are known to be the mean over the replicas, make them so."""
        if not self._has_averaged and self.pool.replicas > 1:
            average_gradients(self._parameters(), self.replicas())
        self._has_averaged = True

    def finish_gradients(self, optimizer: Optimizer) -> None:
        """Collective. Before they are unscaled, clipped or applied."""
        self.world.ledger.is_in_step = False
        self.average()
        if self.scaler is not None and self.tables:
            table_state.share_overflow(self.world.everyone, optimizer)

    def after_optimizer_step(self) -> None:
        self._has_averaged = False
        super().after_optimizer_step()
