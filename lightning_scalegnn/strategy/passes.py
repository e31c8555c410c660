"""The passes of a plain loop over a loader that Fabric has set up, and where they stand for a checkpoint."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
from lightning.fabric import Fabric
from lightning.fabric.utilities import move_data_to_device
from lightning.fabric.utilities.data import _auto_add_worker_init_fn, _set_sampler_epoch
from torch.utils.data import DataLoader, IterableDataset

from lightning_scalegnn.batch.ordinary import Batch
from lightning_scalegnn.loaders.loader import Loader
from lightning_scalegnn.session import TRAINING, Position, own_splits
from lightning_scalegnn.session.generators import Generators
from lightning_scalegnn.session.loop import LoaderPass, Loop
from lightning_scalegnn.session.table_choice import node_counts_of
from lightning_scalegnn.strategy import checkpoint, users_loaders

KEY, VERSION = "scalegnn_pass", 1  # in a loader's state, beside its own entries
_RECORD = "_scalegnn_record"  # an attribute of a loader
_END = object()


class LoaderPasses:
    """Each pass over it is one over the loader, with sharded batches.

    Args:
        loop: Returns the strategy's.
        number: The loader's, in the order in which the loop has set them up.
        device: Where batches go. `None` leaves what is not sharded where it is.

    Attributes:
        loader: As this rank's replica iterates it.
        epoch: Of the latest pass, among all of the loop's training.
        step: That pass's next one, until it has ended.
        loaded: A state from which the next pass will start.
        paused: The state of a training pass, while the loop evaluates on the same loader in the middle of it.
    """

    loader: Any
    is_same_for_replicas = False  # whether each gets all the batches
    is_length_agreed = False  # whether all ranks are known to have as many batches

    def __init__(self, loop: Callable[[], Loop], number: int, device: torch.device | None) -> None:
        self.loop = loop
        self.number = number
        self.name = f"loader {number}"
        self.device = device
        self.epoch: int | None = None
        self.step: int | None = None
        self.loaded: dict[str, Any] | None = None
        self.paused: dict[str, Any] | None = None

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[object]:
        return _PassIterator(self)

    def count(self) -> int:
        """How many passes have begun."""
        return self.loop().pass_counts[self.number]

    def start(self) -> tuple[LoaderPass, Iterator[object]]:
        """Collective. It sets `epoch` and `step`."""
        loop = self.loop()
        loaded = self.loaded
        self.loaded = None
        own = {} if loaded is None else loaded.get(KEY, {})
        is_resumed = own.get("step") is not None
        current = loop.start_pass(self.name, self.is_same_for_replicas, own["epoch"] if is_resumed else None)
        if current.epoch is not None or loaded is not None:
            self.paused = None
        elif self.epoch is not None and self.step is not None:
            self.paused = self.state_dict()
        self.epoch = current.epoch
        self.step = own["step"] if is_resumed else 0
        loop.pass_counts[self.number] = own.get("passes", self.count()) + (not is_resumed)
        return current, self._batches(current, loaded, is_resumed)

    def go_on(self, paused: dict[str, Any]) -> None:
        """The training pass that had this state asks for its next batch."""
        self.epoch = paused[KEY]["epoch"]
        self.paused = None

    def state_dict(self) -> dict[str, Any]:
        """The loader's own state, if it has one, and an entry for the pass."""
        if self.loaded is not None:
            return self.loaded
        if self.paused is not None:
            return self.paused | {KEY: self.paused[KEY] | {"passes": self.count()}}
        entry = {"version": VERSION, "passes": self.count(), "epoch": self.epoch, "step": self.step}
        own = self.loader.state_dict() if hasattr(self.loader, "state_dict") else {}
        return {**own, KEY: entry | self._more_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if KEY in state:  # Another strategy saves only the loader's own.
            checkpoint.require_version(state[KEY]["version"], VERSION, "The loader's state")
        self.loaded = state

    def _batches(self, current: LoaderPass, loaded: dict[str, Any] | None, is_resumed: bool) -> Iterator[object]:
        """`is_resumed`: whether the state was saved before its pass had ended."""
        raise NotImplementedError

    def _more_state(self) -> dict[str, Any]:
        return {}


class _PassIterator:
    """One pass, from its first `next`. It is no generator, which would keep the last batch alive."""

    def __init__(self, passes: LoaderPasses) -> None:
        self._passes = passes
        self._started: tuple[LoaderPass, Iterator[object]] | None = None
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
        if current.epoch is not None and passes.paused is not None:
            passes.go_on(passes.paused)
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


class _SampledPasses(LoaderPasses):
    """Over one of this package's loaders, whose ranks each cut their own part of a batch.

    Args:
        splits: Whether each replica gets other batches.
        is_inherited: Whether the ranks got the graph from their parent.
    """

    loader: Loader
    is_length_agreed = True

    def __init__(
        self,
        loop: Callable[[], Loop],
        number: int,
        device: torch.device | None,
        loader: Loader,
        splits: bool,
        is_inherited: bool,
    ) -> None:
        super().__init__(loop, number, device)
        replicas = loop().session.replicas()
        # The DataModule's loaders for evaluation give everything to each replica, as they do under DDP.
        self.is_same_for_replicas = not (splits or _has_own_split(loader)) or loader.repeats
        share = (0, 1) if self.is_same_for_replicas else (replicas.rank, replicas.size)
        self.loader = loader.taken_over(self._sharded_batches, *share)
        self._is_inherited = is_inherited
        self._stage = TRAINING
        self._admitted: set[str] = set()
        counts = node_counts_of(loader.source.graph, loader.source)
        if not counts <= loop().session.node_counts:
            loop().note_nodes(counts)

    def _batches(self, current: LoaderPass, loaded: dict[str, Any] | None, is_resumed: bool) -> Iterator[object]:
        loader = self.loader
        self._stage = current.stage
        if current.stage not in self._admitted:
            self.loop().session.admit(loader, current.stage, self._is_inherited)
            self._admitted.add(current.stage)
        if loaded is not None and KEY in loaded:
            position = _without_entry(loaded)
            if not is_resumed and loaded[KEY]["passes"]:
                position |= {"epoch": max(position["epoch"] + 1, loaded[KEY]["passes"]), "step": 0}
            loader.load_state_dict(position)
            loader.set_epoch(position["epoch"])  # So a pass that was saved at its last batch is now empty.
        elif loaded is not None:
            loader.load_state_dict(loaded)
        else:
            loader.advance_to(self.count() - 1)
        return iter(loader)

    def _sharded_batches(self, loader: Loader, first: int) -> Iterator[Batch]:
        return self.loop().session.batches_of(self._stage == TRAINING, loader, first)


class _UsersPasses(LoaderPasses):
    """Over any other `DataLoader`. Each rank loads all of its replica's batch, and keeps its part.

    Args:
        splits: Whether to give each replica other batches.
    """

    def __init__(
        self, loop: Callable[[], Loop], number: int, device: torch.device | None, loader: Any, splits: bool
    ) -> None:
        super().__init__(loop, number, device)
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
            loader = users_loaders.split(loader, replicas, session.world, Fabric._get_distributed_sampler, self.count)
        self.loader = loader

    def go_on(self, paused: dict[str, Any]) -> None:
        super().go_on(paused)
        self._at_start = {name: paused[KEY][name] for name in self._at_start}

    def _more_state(self) -> dict[str, Any]:
        if self.step is None:
            return {"replicas": self._replicas, "generator": self._own_generator()}
        return {"replicas": self._replicas, **self._at_start}

    def _own_generator(self) -> torch.Tensor | None:
        return None if self.loader.generator is None else self.loader.generator.get_state()

    def _batches(self, current: LoaderPass, loaded: dict[str, Any] | None, is_resumed: bool) -> Iterator[object]:
        self.loop().session.batches.note_split(current.stage == TRAINING, self._own_split)
        _set_sampler_epoch(self.loader, self.count() - 1)
        if loaded is None:
            return self._from_start(current)
        entry = loaded.get(KEY, {})
        has_own_state = hasattr(self.loader, "load_state_dict")
        if is_resumed:
            self._require_resumable(entry, has_own_state)
        if has_own_state:
            self.loader.load_state_dict(_without_entry(loaded))
        elif entry.get("generator") is not None and self.loader.generator is not None:
            self.loader.generator.set_state(entry["generator"])
        if has_own_state or not is_resumed:
            return self._from_start(current)
        # Its order is drawn again from the generators as they were, and the batches that were served are skipped.
        now = self._generators.state()
        self._generators.restore(entry["generators"])
        batches = self._from_start(current)
        for _ in itertools.islice(batches, entry["step"]):
            pass
        self._generators.restore(now)
        return batches

    def _from_start(self, current: LoaderPass) -> Iterator[object]:
        self._at_start = {"generators": self._generators.state(), "generator": self._own_generator()}
        if current.epoch is not None:
            self.loop().session.before_workers(Position(current.epoch))
        return iter(self.loader)

    def _require_resumable(self, entry: dict[str, Any], has_own_state: bool) -> None:
        if entry["replicas"] != self._replicas:
            cause = f"it was split among {entry['replicas']} replica(s), and this run has {self._replicas}"
            fix = "Keep `data_parallel` and the devices until the epoch ends"
        elif self.loader.persistent_workers and not has_own_state:
            cause = "a loader with `persistent_workers=True` cannot draw that epoch's order again"
            fix = "Drop that option"
        else:
            return
        raise ValueError(
            f"The checkpoint is from step {entry['step']} of an epoch of {self.name}, whose rest would repeat some "
            f"batches and skip others: {cause}. {fix}, or resume from a checkpoint of an epoch's end."
        )


@dataclass
class _Record:
    """Kept on a loader, which a script may set up again in each epoch, or put into a checkpoint's state itself.

    Attributes:
        owner: The loader's id, since a shallow copy of it has the same record.
        loaded: A state that came before the loader was set up.
    """

    owner: int = 0
    passes: LoaderPasses | None = None
    loaded: dict[str, Any] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return _Record, ()

    @staticmethod
    def of(loader: object) -> "_Record":
        record = vars(loader).get(_RECORD)
        if record is None or record.owner != id(loader):
            record = vars(loader)[_RECORD] = _Record(id(loader))
        return record


def set_up(
    loader: object, loop: Callable[[], Loop], device: torch.device | None, splits: bool, is_inherited: bool
) -> LoaderPasses:
    """The passes over `loader`. If this loop has set it up before, they go on from those."""
    if not isinstance(loader, Loader | DataLoader):
        raise TypeError(
            f"`setup_dataloaders` was given a {type(loader).__name__}, but takes a `DataLoader` or a loader of "
            "ScaleGNNDataModule. For a single graph or batch, use `fabric.strategy.batch_to_device`."
        )
    record = _Record.of(loader)
    earlier = record.passes if record.passes is not None and record.passes.loop == loop else None
    number = loop().number_loader() if earlier is None else earlier.number
    passes: LoaderPasses
    if isinstance(loader, Loader):
        passes = _SampledPasses(loop, number, device, loader, splits, is_inherited)
    else:
        passes = _UsersPasses(loop, number, device, loader, splits)
    passes.loaded = record.loaded if earlier is None else earlier.loaded
    record.passes = passes
    record.loaded = None
    return passes


def stand_in(value: object) -> object:
    """For a value of a checkpoint's state. A loader that was set up does not know its own position."""
    if not isinstance(value, Loader | DataLoader) or _RECORD not in vars(value):
        return value
    passes = _Record.of(value).passes
    return value if passes is None else passes


def load_later(value: object, state: object) -> bool:
    """Whether `value` is a loader that has yet to be set up, and will then take this state of a pass."""
    if not (isinstance(value, Loader | DataLoader) and isinstance(state, dict) and KEY in state):
        return False
    checkpoint.require_version(state[KEY]["version"], VERSION, "The loader's state")
    _Record.of(value).loaded = state
    return True


def _without_entry(state: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in state.items() if name != KEY}


def _has_own_split(loader: Loader) -> bool:
    """As with a `DistributedSampler`."""
    return getattr(loader.source.schedule, "is_one_share", False)
