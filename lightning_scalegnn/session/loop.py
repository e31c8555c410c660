"""Works out where the steps of a plain loop begin and end, from the calls that all ranks make alike.

Some step is always open, and each ends where the next begins. That is at one of these moments:

- a loader is asked for a batch, or a graph is sharded;
- outside a pass over a loader, a model first trains on a graph that the loop holds, or an optimizer has stepped.

No boundary depends on an object's lifetime, so a loop that is left early just has a longer last step.
"""

import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.data import BaseData

from lightning_scalegnn.comm import CollectiveError
from lightning_scalegnn.session.batches import is_same_on
from lightning_scalegnn.session.generators import Generators
from lightning_scalegnn.session.loop_gradients import LoopGradients
from lightning_scalegnn.session.loop_session import EVALUATION, LoopSession
from lightning_scalegnn.session.session import TRAINING
from lightning_scalegnn.session.steps import Position
from lightning_scalegnn.tensor import Layout, ShardedAdjacency, ShardedTensor
from lightning_scalegnn.utils.callsite import users_line

LEAVING_ADVICE = (
    "Every rank must take the same batches, and leave a loop at the same step. Where a clock, a signal or a replica's "
    "own loss decides, agree first: `if fabric.strategy.reduce_boolean_decision(stop, all=False): break`."
)


class _Flags(NamedTuple):
    """What travels at the end of a step. The highest value of each holds."""

    heading: int  # a checksum of what the rank does next
    negated_heading: int
    spends_epoch: int


@dataclass
class _Step:
    """The open step.

    Attributes:
        trains: Whether its random numbers follow from a position, and differ between replicas.
        is_of_pass: Whether a loader's batch began it. A step that trains without one is an epoch of its own.
        stepped: The ids of the optimizers that have stepped in it.
    """

    trains: bool = False
    is_of_pass: bool = False
    has_run: bool = False
    has_inferred: bool = False
    has_backward: bool = False
    stepped: set[int] = field(default_factory=set)


class LoaderPass(NamedTuple):
    """One pass over a loader. `epoch` is `None` if it evaluates."""

    epoch: int | None
    stage: str


class Loop:
    """Drives a session. Every method is collective, apart from `calling` with ordinary tensors."""

    def __init__(self, session: LoopSession) -> None:
        self.session = session
        self._members = session.members
        self._everyone = session.world.everyone
        self._has_replicas = session.pool.replicas > 1
        self._epochs = 0  # that have been spent on training, over any loader or none
        self._unchecked_epoch: int | None = None  # of a pass that has not reached its end, and its check for drift
        self._step = _Step()
        self.pass_counts: Counter[int] = Counter()  # how many passes have begun, by the loader's number
        self._loaders = 0
        self._has_graph = False
        self._has_trained = False
        self._lookout = ExitStack()  # for a model that was not set up
        self._strangers: WeakSet[nn.Module] = WeakSet()
        self._with_own_buffers: WeakSet[nn.Module] = WeakSet()  # models that have trained since they last evaluated
        self.gradients = LoopGradients(
            session, self._note_backward, lambda: self._step.is_of_pass and self._step.trains
        )
        self._undo = ExitStack()
        self._undo.callback(session.close)
        self._undo.callback(self._lookout.close)
        self._undo.enter_context(self.gradients.watching())
        self._begin(trains=False)

    def finish(self) -> None:
        """The last collective, which finds ranks that are still in the loop."""
        self._end("has finished")
        self.session.finish()

    def close(self) -> None:
        """It does not communicate."""
        self.session.world.ledger.is_in_step = False
        self._undo.close()

    # Steps

    def _end(self, heading: str, is_batch_held: bool = False) -> None:
        """End the open step. `heading` says what this rank does next, and must be the same on all."""
        step, session = self._step, self.session
        is_used = step.has_backward or session.random.tickets > 0
        code = zlib.crc32(heading.encode())
        try:
            flags = session.end_step(_Flags(code, -code, step.trains and not step.is_of_pass and is_used))
        except CollectiveError as error:
            raise CollectiveError(f"{error} {LEAVING_ADVICE}") from error
        if flags.heading != -flags.negated_heading:
            headings = self._everyone.all_gather_object(heading)
            other = next(rank for rank, own in enumerate(headings) if own != headings[0])
            raise RuntimeError(
                f"At {users_line()}, rank 0 {headings[0]}, but rank {other} {headings[other]}. {LEAVING_ADVICE}"
            )
        if step.has_run or step.has_backward:
            if step.is_of_pass and not step.trains:
                session.report_evaluation()
            session.tidy(is_batch_held)
        self._step = _Step()
        if flags.spends_epoch:
            self._epochs += 1
            if self._epochs.bit_count() == 1:  # Such an epoch is one step, so not each is worth a check.
                session.end_epoch(self._epochs - 1)

    def _begin(self, trains: bool) -> None:
        """A step outside any pass."""
        self.session.join_generators()
        self.session.begin_step(Position(self._epochs) if trains else None, is_running=False)
        self._step = _Step(trains)

    def _turn(self, heading: str, trains: bool, is_batch_held: bool = False) -> None:
        self._end(heading, is_batch_held)
        self._begin(trains)

    def _settle(self) -> None:
        if self.session.is_settled:
            return
        self.session.settle()
        self.gradients.checks_leaves = True
        if not self._step.is_of_pass:
            self._turn("first uses a model", trains=False)

    # Batches

    def number_loader(self) -> int:
        """For one that is set up for the first time."""
        self._loaders += 1
        return self._loaders

    def note_nodes(self, counts: set[int]) -> None:
        """Tables with so many rows have one for each node. They are sharded, unless training has begun."""
        self.session.node_counts |= counts
        if not self._has_trained:
            self.session.is_settled = False

    def start_pass(self, name: str, may_share: bool, epoch: int | None = None) -> LoaderPass:
        """Before a loader's first batch.

        Args:
            name: The loader's, for messages.
            may_share: Whether all replicas get the same batches, so that all ranks can evaluate each together.
            epoch: That of a pass which is resumed.
        """
        self._require_model_for_budget()
        self._settle()
        evaluates = self._members.are_evaluating()
        self._end(f"starts to {'evaluate' if evaluates else 'train'} on {name}")
        self.session.join_generators()
        self.gradients.checks_leaves = True
        self._look_out()
        if evaluates:
            for model in self._members.children():
                self._share_buffers(model)
            return LoaderPass(None, EVALUATION if may_share or not self._has_replicas else TRAINING)
        if self._unchecked_epoch is not None:  # The loop may leave every pass early.
            self._check_drift(self._unchecked_epoch)
        epoch = self._epochs if epoch is None else epoch
        self._epochs = max(self._epochs, epoch + 1)
        return LoaderPass(epoch, TRAINING)

    def between_batches(self, heading: str) -> None:
        self._end(heading)

    def start_batch(self, current: LoaderPass, step: int, batch: object) -> object:
        """After `between_batches`. Returns the batch, sharded."""
        batch = self.session.shard(batch, current.stage)
        if _rows_among([batch]) is None:
            self.session.age_caches()
        position = None
        if current.epoch is not None:
            position = Position(current.epoch, step)
            self._unchecked_epoch = current.epoch
        self.session.begin_step(position, is_running=True)
        self._step = _Step(position is not None, is_of_pass=True, has_run=True)
        return batch

    def end_pass(self, current: LoaderPass) -> None:
        """After `between_batches`, once the loader has no more."""
        self._lookout.close()
        if current.epoch is not None:
            self._check_drift(current.epoch)
        self._begin(trains=False)

    def _check_drift(self, epoch: int) -> None:
        self._unchecked_epoch = None
        self.session.end_epoch(epoch)

    def shard(self, batch: object) -> object:
        """A batch that comes from no loader, and that the loop may hold for any number of steps."""
        session = self.session
        if _rows_among([batch]) is not None:
            return batch
        self._require_model_for_budget()
        if not self._has_graph:
            self._has_graph = True
            self.note_nodes(_node_counts(batch))
        self._settle()
        evaluates = self._members.are_evaluating()
        step = self._step
        is_fresh = step.trains and not (evaluates or step.has_run or step.has_backward)
        if not step.is_of_pass and not is_fresh:
            self._turn(f"shards a graph to {'evaluate' if evaluates else 'train'} on", trains=not evaluates)
        is_shared = evaluates and (not self._has_replicas or is_same_on(self._everyone, batch))
        if is_shared:
            session.pool.shapes.pop(False, None)  # It is planned anew, since it may be far larger than the last one.
        self._look_out()
        batch = session.shard(batch, EVALUATION if is_shared else TRAINING, is_held=True)
        if (rows := _rows_among([batch])) is not None:
            session.note_held(rows)
        return batch

    def _require_model_for_budget(self) -> None:
        if self.session.pool.offloader is not None and not list(self._members.children()):
            raise RuntimeError(
                f"At {users_line()}, a batch is sharded before any model was set up. What `memory_budget` keeps in "
                "slow memory depends on the model, so call `fabric.setup` first."
            )

    def _look_out(self) -> None:
        """Watch all layers, until a model that was set up is called."""
        self._lookout.close()
        if self._everyone.size > 1:
            self._lookout.enter_context(register_module_forward_pre_hook(self._before_any_layer))

    def _before_any_layer(self, layer: nn.Module, args: tuple[object, ...]) -> None:
        if torch.compiler.is_compiling() or layer in self._strangers or (rows := _rows_among(args)) is None:
            return
        self._strangers.add(layer)
        self._members.require_alike_if_unknown(layer, rows.grid.replica)

    # Models

    @contextmanager
    def calling(self, model: nn.Module, arguments: Iterable[object], is_forward: bool) -> Iterator[None]:
        """Around a call of a model's method. On ordinary tensors it may be one rank's own."""
        session = self.session
        rows = _rows_among(arguments)
        if rows is None:
            if is_forward or session.has_unmoved_tables:
                self._settle()
            yield
            return
        self._lookout.close()
        self._settle()
        evaluates = self._members.are_evaluating()
        if session.is_shared_by_replicas(rows):
            self._before_shared_batch(evaluates)
        elif not evaluates and not self._step.is_of_pass and (not self._step.trains or self._step.has_backward):
            self._turn("trains on a graph that it holds", trains=True, is_batch_held=True)
        session.follow(rows)
        step = self._step
        if not torch.is_grad_enabled():
            if step.has_inferred and not step.is_of_pass:
                session.tidy(is_batch_held=True)
            step.has_inferred = True
        step.has_run = True
        if not model.training:
            self._share_buffers(model)
        elif self._has_replicas:
            self._with_own_buffers.add(model)
        with session.calling():
            yield

    def _before_shared_batch(self, evaluates: bool) -> None:
        if not evaluates:
            raise RuntimeError(
                f"At {users_line()}, a model trains on a batch that was sharded for evaluation, under `no_grad` or "
                "with every model in `eval` mode, and so is spread over all replicas. Call `model.train()` before the "
                "loop over the loader, or before `batch_to_device`."
            )
        if self._step.trains:
            self._turn("evaluates on a graph that it holds", trains=False, is_batch_held=True)

    def _share_buffers(self, model: nn.Module) -> None:
        if model in self._with_own_buffers:
            self._with_own_buffers.remove(model)
            self.session.share_buffers(model)

    # Gradients

    def backward(self, loss: Tensor, run: Callable[[], object]) -> None:
        """`run` is the precision's backward pass."""
        self._settle()
        try:
            self.gradients.backward(loss, run)
        except CollectiveError as error:
            raise CollectiveError(f"{error} {LEAVING_ADVICE}") from error

    def _note_backward(self) -> None:
        self._lookout.close()
        if self._step.has_backward:  # With a bare optimizer or model, nothing else may ever end the step.
            self.session.tidy(is_batch_held=True)
        self._step.has_backward = True
        self._has_trained = True
        if self._has_replicas:
            self._with_own_buffers.update(model for model in self._members.children() if model.training)

    def finish_gradients(self, optimizer: Optimizer) -> None:
        self._settle()
        self.session.finish_gradients(optimizer)

    def after_optimizer_step(self, optimizer: Optimizer) -> None:
        """A pass's step goes on to the next batch, unless the loop keeps training on this one."""
        step = self._step
        self.session.after_optimizer_step()
        if step.is_of_pass and id(optimizer) not in step.stepped:
            step.stepped.add(id(optimizer))
        else:
            self._turn("has stepped an optimizer", trains=True, is_batch_held=True)

    # Checkpoints

    def state(self) -> dict[str, Any]:
        """With rank 0's generators, it decides every later random number. It does not communicate."""
        step = self._step
        is_own_epoch = step.trains and not step.is_of_pass
        is_spent = is_own_epoch and (step.has_backward or self.session.random.tickets > 0)
        return {"epochs": self._epochs + is_spent, "trains": is_own_epoch, "passes": dict(self.pass_counts)}

    def resume(self, state: Mapping[str, Any], generators: dict[str, Any]) -> None:
        self._settle()
        self._end("loads a checkpoint")
        Generators(self.session.world.device).restore(generators)
        self.session.random.forget()
        self._epochs = state["epochs"]
        self.pass_counts = Counter(state["passes"])
        self._begin(state["trains"])


def _rows_among(values: Iterable[object]) -> Layout | None:
    """The layout of the first of a batch's sharded tensors, in containers and graphs too."""
    for value in values:
        rows = None
        if isinstance(value, ShardedAdjacency):
            rows = value.edge_index.rows
        elif isinstance(value, ShardedTensor):
            rows = None if value.rows.nodes.is_of_table else value.rows
        elif isinstance(value, BaseData):
            rows = _rows_among(item for store in value.stores for item in store.values())
        elif isinstance(value, dict | list | tuple):
            rows = _rows_among(value.values() if isinstance(value, dict) else value)
        if rows is not None:
            return rows
    return None


def _node_counts(batch: object) -> set[int]:
    if not isinstance(batch, Data | HeteroData):
        return set()
    counts = [store.num_nodes or 0 for store in batch.node_stores]
    return {*counts, sum(counts), sum(counts) + 1} - {0}
