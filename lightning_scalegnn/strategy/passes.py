"""The passes of a plain loop over a loader that Fabric has set up, and where they stand for a checkpoint."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

import torch
from lightning.fabric import Fabric
from lightning.fabric.utilities import move_data_to_device
from lightning.fabric.utilities.data import _auto_add_worker_init_fn, _set_sampler_epoch
from torch.utils.data import IterableDataset

from lightning_scalegnn.batch.ordinary import Batch
from lightning_scalegnn.loaders.loader import Loader
from lightning_scalegnn.session import TRAINING, Position, own_splits
from lightning_scalegnn.session.generators import Generators
from lightning_scalegnn.session.loop import Loop, Pass
from lightning_scalegnn.session.table_choice import node_counts_of
from lightning_scalegnn.strategy import checkpoint, users_loaders

VERSION = 1
_END = object()


class Passes:
    """Each pass over it is one over the loader, with sharded batches.

    Args:
        loop: Returns the strategy's.
        name: The loader's, in messages.
        device: Where batches go. `None` leaves what is not sharded where it is.

    Attributes:
        loader: As this rank's replica iterates it.
    """

    loader: Any
    is_same_for_replicas = False  # whether each gets all the batches
    is_length_agreed = False  # whether all ranks are known to have as many batches

    def __init__(self, loop: Callable[[], Loop], name: str, device: torch.device | None) -> None:
        self.loop = loop
        self.name = name
        self.device = device
        self.count = 0  # of the passes that have begun
        self.epoch: int | None = None  # of the latest one, among all of the loop's training
        self.step: int | None = None  # its next one, until it has ended
        self._loaded: dict[str, Any] | None = None  # until a pass resumes from it

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[object]:
        return _PassIterator(self)

    def start(self) -> tuple[Pass, Iterator[object]]:
        """Collective. It sets `step`."""
        state, self._loaded = self._loaded, None
        if state is not None and state["step"] is None:
            state = None
        current = self.loop().start_pass(self.name, self.is_same_for_replicas, state and state["epoch"])
        self.epoch = current.epoch
        self.step = 0 if state is None else state["step"]
        if state is None:
            self.count += 1
        return current, self._batches(current, state)

    def state_dict(self) -> dict[str, Any]:
        if self._loaded is not None:
            return self._loaded
        own = self.loader.state_dict() if hasattr(self.loader, "state_dict") else None
        state = {"version": VERSION, "passes": self.count, "epoch": self.epoch, "step": self.step, "loader": own}
        return state | self._more_state()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "passes" not in state:  # Another strategy has saved the loader's own state.
            self.loader.load_state_dict(state)
            return
        checkpoint.require_version(state["version"], VERSION, "The loader's state")
        self._loaded = state
        self.count = state["passes"]
        if state["loader"] is not None:
            self.loader.load_state_dict(state["loader"])

    def _batches(self, current: Pass, resumed: dict[str, Any] | None) -> Iterator[object]:
        """`resumed` is the state of a pass that had not ended."""
        raise NotImplementedError

    def _more_state(self) -> dict[str, Any]:
        return {}


class _PassIterator:
    """One pass, from its first `next`. It is no generator, which would keep the last batch alive."""

    def __init__(self, passes: Passes) -> None:
        self._passes = passes
        self._started: tuple[Pass, Iterator[object]] | None = None
        self._step = 0
        self._has_ended = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> object:
        if self._has_ended:
            raise StopIteration
        passes = self._passes
        loop = passes.loop()
        if self._started is None:
            self._started = passes.start()
            self._step = passes.step or 0
        current, batches = self._started
        heading = f"asks for batch {self._step} of {passes.name}"
        if passes.is_length_agreed:  # The batch's sizes travel with the end of the step before.
            loop.between_batches(heading)
            batch = next(batches, _END)
        else:
            batch = next(batches, _END)
            loop.between_batches(f"finds no batch {self._step} in {passes.name}" if batch is _END else heading)
        if batch is _END:
            self._has_ended = True
            passes.step = None
            loop.end_pass(current)
            raise StopIteration
        batch = loop.start_batch(current, self._step, batch)
        self._step += 1
        passes.step = self._step
        return batch if passes.device is None else move_data_to_device(batch, passes.device)


class SampledPasses(Passes):
    """Over one of this package's loaders, whose ranks each cut their own part of a batch.

    Args:
        splits: Whether each replica gets other batches.
        is_inherited: Whether the ranks got the graph from their parent.
    """

    is_length_agreed = True

    def __init__(
        self,
        loop: Callable[[], Loop],
        name: str,
        device: torch.device | None,
        loader: Loader,
        splits: bool,
        is_inherited: bool,
    ) -> None:
        super().__init__(loop, name, device)
        session = loop().session
        replicas = session.replicas()
        # The DataModule's loaders for evaluation give everything to each replica, as they do under DDP.
        self.is_same_for_replicas = not splits or loader._repeats
        share = (0, 1) if self.is_same_for_replicas else (replicas.rank, replicas.size)
        self.loader = loader.taken_over(self._sharded_batches, *share)
        self._is_inherited = is_inherited
        self._stage = TRAINING
        self._admitted: set[str] = set()
        session.node_counts |= node_counts_of(loader.source.graph, loader.source)

    def _batches(self, current: Pass, resumed: dict[str, Any] | None) -> Iterator[object]:
        self._stage = current.stage
        if current.stage not in self._admitted:
            self.loop().session.admit(self.loader, current.stage, self._is_inherited)
            self._admitted.add(current.stage)
        if resumed is not None:  # If it was saved at its last batch, this pass is empty.
            self.loader.set_epoch(resumed["loader"]["epoch"])
        return iter(self.loader)

    def _sharded_batches(self, loader: Loader, first: int) -> Iterator[Batch]:
        return self.loop().session.batches_of(self._stage == TRAINING, loader, first)


class UsersPasses(Passes):
    """Over any other `DataLoader`. Each rank loads all of its replica's batch, and keeps its part.

    Args:
        splits: Whether to give each replica other batches.
    """

    def __init__(
        self, loop: Callable[[], Loop], name: str, device: torch.device | None, loader: Any, splits: bool
    ) -> None:
        super().__init__(loop, name, device)
        session = loop().session
        replicas = session.replicas()
        self._replicas = replicas.size
        self._own_split = own_splits.find(loader, ()) if replicas.size < session.world.size else None
        self._generators = Generators(session.world.device)
        self._at_start: dict[str, Any] = {}  # the generators' states when the latest pass began
        _auto_add_worker_init_fn(loader, replicas.rank)
        needs_split = users_loaders.needs_split(loader, replicas, "fabric")
        # Fabric leaves it to an `IterableDataset` to split itself.
        if splits and needs_split and not isinstance(loader.dataset, IterableDataset):
            epoch = partial(getattr, self, "count")
            loader = users_loaders.split(loader, replicas, session.world, Fabric._get_distributed_sampler, epoch)
        self.loader = loader

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        if state.get("generator") is not None:
            self.loader.generator.set_state(state["generator"])

    def _more_state(self) -> dict[str, Any]:
        if self.step is None:
            return {"replicas": self._replicas, "generator": self._own_generator()}
        return {"replicas": self._replicas, **self._at_start}

    def _own_generator(self) -> torch.Tensor | None:
        return None if self.loader.generator is None else self.loader.generator.get_state()

    def _batches(self, current: Pass, resumed: dict[str, Any] | None) -> Iterator[object]:
        self.loop().session.batches.note_split(current.stage == TRAINING, self._own_split)
        _set_sampler_epoch(self.loader, self.count - 1)
        if resumed is not None:
            self._require_resumable(resumed)
        if resumed is None or resumed["loader"] is not None:
            return self._from_start(current)
        # Its order is drawn again from the generators as they were, and the batches that were served are skipped.
        now = self._generators.state()
        self._generators.restore(resumed["generators"])
        batches = self._from_start(current)
        for _ in itertools.islice(batches, resumed["step"]):
            pass
        self._generators.restore(now)
        return batches

    def _from_start(self, current: Pass) -> Iterator[object]:
        self._at_start = {"generators": self._generators.state(), "generator": self._own_generator()}
        if current.epoch is not None:
            self.loop().session.before_workers(Position(current.epoch))
        return iter(self.loader)

    def _require_resumable(self, state: dict[str, Any]) -> None:
        if state["replicas"] != self._replicas:
            cause = f"it was split among {state['replicas']} replica(s), and this run has {self._replicas}"
            fix = "Keep `data_parallel` and the devices until the epoch ends"
        elif state["loader"] is None and self.loader.persistent_workers:
            cause = "a loader with `persistent_workers=True` cannot draw that epoch's order again"
            fix = "Drop that option"
        else:
            return
        raise ValueError(
            f"The checkpoint is from step {state['step']} of an epoch of {self.name}, whose rest would repeat some "
            f"batches and skip others: {cause}. {fix}, or resume from a checkpoint of an epoch's end."
        )
