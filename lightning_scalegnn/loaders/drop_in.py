"""What `NeighborLoader` and `LinkNeighborLoader` share: a `Loader` that is also a `DataLoader`."""

import copy
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torch_geometric.data import Batch as JoinedGraphs
from torch_geometric.data import Data, HeteroData

from lightning_scalegnn.batch.ordinary import Batch, ordinary_batch, store_of
from lightning_scalegnn.comm import Group
from lightning_scalegnn.graph import AnyGraph, node_sets
from lightning_scalegnn.loaders import order
from lightning_scalegnn.loaders.epochs import PassDraws, SamplerEpochs, Teller
from lightning_scalegnn.loaders.index import GraphIndex
from lightning_scalegnn.loaders.loader import Batcher, Loader, checked_transform
from lightning_scalegnn.sampling import GridRank, LocalBatch, NeighbourSampler, arguments
from lightning_scalegnn.sampling.expansion import Neighbourhood
from lightning_scalegnn.sampling.neighbour_options import NeighbourOptions
from lightning_scalegnn.sampling.neighbours import brought_to_host
from lightning_scalegnn.sampling.seeds import Inputs, ListedSchedule
from lightning_scalegnn.sampling.sizes import whole_number
from lightning_scalegnn.utils.brackets import no_model
from lightning_scalegnn.utils.device import on_stream, pinned, side_stream
from lightning_scalegnn.utils.prefetch import one_ahead
from scalegnn_kernels import mix

SAME_SEEDS = " Pass all seeds on every rank: the strategy gives each replica its share."
_OF_CUT = {
    "seed": ("the loader's `seed`", "that `seed`"),
    "replicas": ("the number of replicas", "`data_parallel` and the devices"),
    "items": ("the number of seeds", "the loader's seeds"),
    "size": ("a batch's size", "`batch_size`"),
    "samples": ("the number of batches", "`batch_size` and `drop_last`"),
    "shuffles": ("`shuffle`", "`shuffle`"),
}


class _Unrecorded:
    """Lightning records what is assigned to a `DataLoader`, and assigns it to the one that it builds for each rank.

    That must not happen to a loader's own state, or a rank would get the schedule of all seeds in place of its share.
    """

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("_") or name in ("source", "replica"):
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)


class DropInLoader(_Unrecorded, Loader, DataLoader):  # type: ignore[misc]
    """A subclass stores its arguments under their own names, from which Lightning builds a loader for each rank.

    Args:
        options: The keywords of a `DataLoader`.
    """

    is_drop_in = True
    sampler: Any = None  # in place of `Loader`'s property
    batch_sampler: Any
    source: NeighbourSampler
    _of_cut = _OF_CUT

    data: Any
    num_neighbors: Any
    replace: bool
    subgraph_type: Any
    disjoint: bool
    temporal_strategy: Any
    time_attr: str | None
    weight_attr: str | None
    shared_neighbors: bool
    directed: bool
    filter_per_worker: bool | None
    seed: int | None

    def __init__(self, options: dict[str, Any], neighbor_sampler: object, transform_sampler_output: object) -> None:
        _refuse_hooks(neighbor_sampler, transform_sampler_output, options.pop("custom_cls", None))
        if type(self).collate_fn is not DropInLoader.collate_fn:
            raise TypeError(
                f"`{type(self).__name__}` overrides `collate_fn`, which a pass over this loader never calls. Choose "
                "the seeds with a `batch_sampler`, and change the batch in `filter_fn` or `transform`."
            )
        checked_transform(self.transform)
        if not self.directed:
            self.subgraph_type = "induced"
        if self.time_attr is None and self.temporal_strategy == "last":  # PyG ignores it.
            self.temporal_strategy = "uniform"
        self._seed = None if self.seed is None else whole_number("seed", self.seed)
        self._draws = PassDraws()
        self._identity = object()  # which its copies share
        self._is_taken_over = False

        # As in PyG, these are read once.
        self._options = SimpleNamespace(**{name: getattr(self, name) for name in NeighbourOptions.__annotations__})
        self._options.num_neighbors = copy.deepcopy(self.num_neighbors)

        self._index, shape = self._indexed()
        inputs = self._inputs(self._index.graph, shape)
        options.pop("dataset", None)
        original = getattr(options.pop("collate_fn", None), "__self__", None)  # if Lightning is building one again
        options = order.with_own_sampler(len(inputs), options)
        DataLoader.__init__(self, range(len(inputs)), collate_fn=self.collate_fn, **options)  # type: ignore[arg-type]
        schedule = order.schedule_of(self, len(inputs), options.get("batch_sampler") is not None)
        sampler = order.sampler_of(self)
        replica = sampler.rank if isinstance(schedule, ListedSchedule) and schedule.is_one_share else 0
        Loader.__init__(self, NeighbourSampler(self._index.graph, schedule, inputs, shape), replica)
        self._batcher = _batches_alone  # type: ignore[assignment]
        self._set_seed(self._seed)
        self._sampler_epochs = SamplerEpochs(told=getattr(sampler, "epoch", None))
        self._resumed: dict[str, int] | None = None  # the state that the latest pass took up in mid-epoch
        self._rebuilt: DropInLoader | None = None
        self._original = original if isinstance(original, DropInLoader) else None
        self._running: DropInLoader | None = None  # the rebuilt one, if it made the latest pass
        # If Lightning has recorded the arguments, it passes only those. This one leads back here.
        vars(self).get("__pl_saved_kwargs", {})["collate_fn"] = self.collate_fn
        if self._original is not None:
            self._original._rebuilt = self
            if self._original._resume_from is not None:
                self.load_state_dict(self._original._resume_from)

    def _inputs(self, graph: AnyGraph, shape: Neighbourhood) -> Inputs:
        """The seeds that the arguments name."""
        raise NotImplementedError

    @no_model
    def _indexed(self) -> tuple[GraphIndex, Neighbourhood]:
        """The index of `data` as it is now, and the neighbourhoods that the arguments ask of it."""
        index = GraphIndex.of(self.data)
        shape = arguments.neighbourhood(index.graph, self._options)
        index.watch(shape)
        return index, shape

    # PyG's interface

    def __call__(self, index: Tensor | list[int]) -> Any:
        """An ordinary batch of the seeds at these positions. Each call draws anew, from torch's generator."""
        return self.filter_fn(self._at_positions(index))

    def collate_fn(self, index: Tensor | list[int]) -> Any:
        """That batch. As PyG's `ZipLoader` expects, it has been through `filter_fn` only with `filter_per_worker`."""
        return self(index) if self.filter_per_worker else self._at_positions(index)

    def filter_fn(self, out: Batch) -> Any:
        """Applies `transform`. Every batch passes through this once, so a subclass may override it."""
        return super()._finished(out)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def enable_cpu_affinity(self, *args: object, **kwargs: object) -> AbstractContextManager[None]:
        """It concerns worker processes, and there are none."""
        return nullcontext()

    enable_multithreading = enable_memory_log = enable_cpu_affinity

    def check_worker_number_rationality(self) -> None:
        """No worker is ever started."""

    # Copies

    def taken_over(self, batcher: Batcher, replica: int, replicas: int) -> Self:
        self._follow_data()
        schedule = self.source.schedule
        is_split = isinstance(schedule, ListedSchedule) and schedule.is_one_share
        if is_split and (schedule.replicas, self.replica) != (replicas, replica):
            raise ValueError(
                f"The loader's DistributedSampler splits the seeds {schedule.replicas} ways, but here the ranks form "
                f"{replicas} replica(s), whose ranks share each batch. Remove the sampler: the strategy gives each "
                "replica its share."
            )
        self._require_no_gradients()
        loader = super().taken_over(batcher, replica, replicas)
        loader._is_taken_over = True
        loader._rebuilt = loader._running = loader._original = None
        if self.seed is None and self._resume_from is None and not self._is_taken_over:
            loader._set_seed(None)  # The run chooses it.
            loader._next_epoch = 0
        if isinstance(self.sampler, order.OwnSampler) and not isinstance(schedule, ListedSchedule):
            sampler = copy.copy(self.sampler)  # Each copy is told its own epochs.
            batch_sampler = copy.copy(self.batch_sampler)
            batch_sampler.sampler = sampler
            vars(loader).update(sampler=sampler, batch_sampler=batch_sampler)
        return loader

    def __copy__(self) -> Self:
        loader = object.__new__(type(self))
        vars(loader).update(vars(self))
        loader._sampler_epochs = copy.copy(self._sampler_epochs)
        loader._draws = copy.deepcopy(self._draws)
        return loader

    def __getstate__(self) -> dict[str, Any]:
        """Another process indexes its own copy of the data, whose changes it can then follow."""
        inputs = None  # A store's pairs may be too many to copy, and cannot have changed.
        if isinstance(self.data, Data | HeteroData):
            inputs = replace(self.source.inputs, graph=None)  # type: ignore[arg-type]
        return vars(self) | {"_index": None, "source": (_sizes(self.source.graph), self.source.schedule, inputs)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._index, shape = self._indexed()
        graph = self._index.graph
        sizes, schedule, inputs = state["source"]
        _require_sizes(graph, sizes)
        inputs = self._inputs(graph, shape) if inputs is None else arguments.followed(inputs, graph, shape)
        if len(inputs) != schedule.num_nodes:
            raise ValueError(
                f"{self.data} had {schedule.num_nodes} seeds when this loader was made, and now has {len(inputs)}. "
                "Make a new loader."
            )
        self.source = NeighbourSampler(graph, schedule, inputs, shape)

    # State

    def state_dict(self) -> dict[str, int]:
        if self._running is not None:
            return self._running.state_dict()
        state = super().state_dict()
        if self._resume_from is None and self._seed is None:
            del state["seed"]
        return state

    def load_state_dict(self, state: dict[str, int]) -> None:
        super().load_state_dict(state)
        self._running = None
        if self.seed is None:
            self._set_seed(state.get("seed"))
            self._draws = PassDraws()
        if self._rebuilt is not None:
            self._rebuilt.load_state_dict(state)

    def _cut(self) -> dict[str, int]:
        schedule = self.source.schedule
        cut = super()._cut() | {"shuffles": int(schedule.shuffles)}
        if isinstance(schedule, ListedSchedule) and schedule.batches and not schedule.is_one_share:
            cut["order"] = _checksum(schedule.batches)
        if isinstance(schedule, ListedSchedule) and isinstance(self._sampler_epochs.told, int):
            cut["sampler_epoch"] = self._sampler_epochs.told
        return cut

    # A pass

    def note_teller(self, teller: Teller) -> None:
        """Lightning has just named an epoch to the sampler."""
        self._sampler_epochs.teller = teller

    def _require_current_graph(self) -> None:
        if not self._is_taken_over:
            self._index.read_watched()
        self._follow_data()
        if self._is_taken_over:
            self._require_no_gradients()

    def _start_pass(self) -> tuple[int, int]:
        state = self._resume_from
        is_named = self._named_epoch is not None
        sampler = order.sampler_of(self)
        if not is_named:
            self._named_epoch = self._sampler_epochs.take_named(sampler)
        if self.seed is None and not self._is_taken_over:
            self._follow_generator()
        epoch, first = super()._start_pass()
        self._running = None
        if self._original is not None:
            self._original._running = self
            self._original._resume_from = None
        self._resumed = state if first else None
        if isinstance(self.source.schedule, ListedSchedule):
            self._sampler_epochs.tell(sampler, epoch, is_named, state, first)
        self._sampler_epochs.teller = None
        if isinstance(self.source.schedule, ListedSchedule) and not self._is_taken_over:
            self._list_batches(self._listed())
        return epoch, first

    def agree(self, everyone: Group, first: int, seed_for: Callable[[object], int]) -> None:
        """Every rank takes the first one's seed and epoch, and the order in which its sampler lists the seeds."""
        if everyone.size > 1 and not everyone.agree(str(self.source.inputs.describe())):
            raise ValueError(f"The ranks differ in this loader's seeds.{SAME_SEEDS}")
        if not everyone.agree(first):
            raise ValueError("The ranks would resume this loader at different steps. Load one state on all of them.")
        seed = self._seed
        if seed is None:
            seed = seed_for(self._identity) if self.generator is None else self._drawn()
        seed, self._epoch = everyone.broadcast_object((seed, self._epoch))
        self._next_epoch = self._epoch + 1
        self._set_seed(seed)
        schedule = self.source.schedule
        if isinstance(schedule, ListedSchedule):
            batches = self._listed()
            self._list_batches(batches if schedule.is_one_share else everyone.broadcast_object(batches))

    def _follow_generator(self) -> None:
        """One seed serves all epochs, so that a state can hold it. Each pass draws a number all the same.

        If an earlier pass drew that number, the user has seeded torch as then, and that epoch comes again.
        """
        number = self._drawn()
        initial_seed = (self.generator or torch.default_generator).initial_seed()
        is_seeded_anew = self._draws.initial_seed not in (None, initial_seed)
        if self._seed is None or is_seeded_anew:
            self._set_seed(number)
            self._next_epoch = 0
            self._draws = PassDraws()
        self._draws.initial_seed = initial_seed
        if self._resume_from is None:
            self._next_epoch = self._draws.epochs.setdefault(number, self._next_epoch)

    def _drawn(self) -> int:
        generator = self.generator or torch.default_generator
        return int(torch.empty((), dtype=torch.long, device=generator.device).random_(generator=generator))

    def _set_seed(self, seed: int | None) -> None:
        self._seed = seed
        self.source = replace(self.source, schedule=replace(self.source.schedule, seed=seed or 0))

    def _listed(self) -> list[Tensor]:
        return order.listed(order.batches_of(self), len(self.source.inputs), mix(self._seed or 0, self._epoch))

    def _list_batches(self, batches: list[Tensor]) -> None:
        schedule = self.source.schedule
        assert isinstance(schedule, ListedSchedule)
        self.source = replace(self.source, schedule=replace(schedule, batches=batches, num_batches=len(batches)))
        state = self._resumed
        if state is not None and state["step"] < len(self) and state.get("order") != self._cut().get("order"):
            raise ValueError(
                f"The loader's state is from step {state['step']} of an epoch in which the sampler gave the seeds in "
                "another order, so the rest of that epoch would repeat some and skip others. Let the sampler draw from "
                "torch's global generator, or resume from an epoch's end."
            )

    # Batches

    @no_model
    def _follow_data(self) -> None:
        """As in PyG, a batch has the attributes that `data` has now."""
        # A run looks for writes by itself, and compares the ranks'.
        is_written = not self._is_taken_over and self._index.is_watched_written()
        if self._index.data is self.data and self._index.is_current() and not is_written:
            return
        index, shape = self._indexed()
        _require_sizes(index.graph, _sizes(self.source.graph))
        inputs = arguments.followed(self.source.inputs, index.graph, shape)
        self.source = replace(self.source, graph=index.graph, inputs=inputs, shape=shape)
        self._index = index

    def _require_no_gradients(self) -> None:
        for own in self._index.originals.values():
            if name := next((name for name, value in own.items() if value.requires_grad), None):
                raise ValueError(
                    f"The graph's `{name}` needs a gradient, which the sharded batches of this loader would not give "
                    f"it. Hold it in the model and index it with `batch.n_id`, or pass `{name}.detach()`."
                )

    @no_model
    def _at_positions(self, index: Tensor | list[int]) -> Batch:
        self._follow_data()
        count = len(self.source.inputs)
        batches = [order.positions("The call", index, count)]
        seed = self._drawn()
        schedule = ListedSchedule(count, len(batches[0]), seed, shuffles=False, num_batches=1, batches=batches)
        return self._in_pygs_form(self._ordinary(self._sampled(replace(self.source, schedule=schedule), 0, 0)))

    def _sampled(self, source: NeighbourSampler, epoch: int, step: int) -> LocalBatch:
        """On the host, wherever it was drawn. It may run in a thread."""
        replica = self.replica % source.schedule.replicas
        if (residence := self._index.residence) is None:
            return source.local_batch(epoch, step, replica, GridRank())
        with on_stream(side_stream(residence.device)):
            rank = GridRank(device=residence.device, residence=residence)
            return brought_to_host(source.local_batch(epoch, step, replica, rank))

    def _ordinary(self, local: LocalBatch) -> Batch:
        """As in PyG, each attribute is on its own device, and what the sampler adds is on the host."""
        batch = ordinary_batch(local, self._index.originals)
        assert not isinstance(batch, tuple)
        if not isinstance(batch, HeteroData):
            object.__setattr__(batch, "__class__", Data)
        for key, own in self._index.originals.items():
            store = store_of(batch, key)
            for name in (own.keys() & set(store.keys())) - local.extras.get(key, {}).keys():
                store[name] = store[name].to(own[name].device)
        if self.pin_memory and (device := torch.accelerator.current_accelerator(check_available=True)) is not None:
            batch.apply(partial(_pinned, device=device))
        return batch

    def _in_pygs_form(self, batch: Batch) -> Batch:
        """An ordinary or sharded batch, with the class of `data` and the objects that it shares with that."""
        assert not isinstance(batch, tuple)
        for key, own in self._index.objects.items():
            store = batch.stores[0] if key is None else batch[key]
            for name, value in own.items():
                if name not in store:
                    store[name] = value
        if isinstance(self.data, Data | HeteroData) and type(self.data) not in (Data, HeteroData):
            object.__setattr__(batch, "__class__", _class_of_batches(self.data))
        return batch

    def _finished(self, batch: Batch) -> Batch:
        return self.filter_fn(self._in_pygs_form(batch))


def _batches_alone(loader: DropInLoader, first: int) -> Iterator[Batch]:
    """A thread draws the next batch. Its attributes are read only when it is due, so it shows every earlier write."""
    epoch = loader._epoch
    steps = len(loader)

    def drawn(source: NeighbourSampler, start: int) -> Iterator[LocalBatch]:
        yield loader._sampled(source, epoch, start)  # After a mere look at the first batch, no thread is left at work.
        yield from one_ahead((loader._sampled(source, epoch, step) for step in range(start + 1, steps)), "sampler")

    source = loader.source
    upcoming = drawn(source, first)
    for step in range(first, steps):
        loader._follow_data()
        if loader.source.graph is not source.graph:
            source = replace(loader.source, schedule=source.schedule)
            upcoming = drawn(source, step)
        yield loader._ordinary(next(upcoming))


def _refuse_hooks(neighbor_sampler: object, transform_sampler_output: object, custom_cls: object) -> None:
    if custom_cls is not None:
        raise TypeError("`custom_cls` is for feature stores, which cannot be served. A batch has the class of `data`.")
    if neighbor_sampler is not None:
        raise TypeError(
            "`neighbor_sampler` cannot be served, since this loader has its own sampler. Pass that sampler's "
            "arguments to the loader, or use PyG's loader."
        )
    if transform_sampler_output is not None:
        raise TypeError(
            "`transform_sampler_output` cannot be served, since this loader makes no `SamplerOutput`. Change the "
            "batch in `transform`, or use PyG's loader."
        )


def _class_of_batches(data: Data | HeteroData) -> type:
    """Never PyG's `Batch`, whose `batch_size` would count the joined graphs in place of the seeds."""
    classes = (each for each in type(data).__mro__ if issubclass(each, Data | HeteroData))
    return next(each for each in classes if not issubclass(each, JoinedGraphs))


def _sizes(graph: AnyGraph) -> object:
    sizes = {node_type: nodes.num_nodes for node_type, nodes in node_sets(graph).items()}
    return sizes.get(None, sizes)


def _require_sizes(graph: AnyGraph, before: object) -> None:
    if (now := _sizes(graph)) != before:
        raise ValueError(
            f"The graph had {before} nodes when this loader was made, and now has {now}. Make a new loader. If you "
            "have deleted `x`, set `num_nodes`."
        )


def _checksum(batches: Any) -> int:
    return zlib.crc32(torch.cat(batches).numpy().data)


def _pinned(value: Any, device: torch.device) -> Any:
    may_be_pinned = isinstance(value, Tensor) and value.is_cpu and value.layout == torch.strided
    return pinned(value, device) if may_be_pinned else value
