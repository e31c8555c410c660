"""The iterable behind each of the DataModule's loaders."""

import copy
import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from torch_geometric.data.data import BaseData

from lightning_scalegnn.batch.ordinary import Batch, ordinary_batch, store_of
from lightning_scalegnn.batch.provenance import FOLLOWED_STEPS
from lightning_scalegnn.comm import Group
from lightning_scalegnn.graph import NodeKey, TypedGraph
from lightning_scalegnn.graph.changes import Changes
from lightning_scalegnn.layers.lookout import Lookout
from lightning_scalegnn.loaders import renumbering
from lightning_scalegnn.planner import Workload
from lightning_scalegnn.sampling import GridRank, LocalBatch, NeighbourSampler, Sampler, UniformSampler, served
from lightning_scalegnn.sampling.like_training import SeedNodes
from lightning_scalegnn.sampling.schedule import FractionSchedule
from lightning_scalegnn.sampling.subset import Subset
from lightning_scalegnn.sampling.training import Training
from lightning_scalegnn.utils.brackets import no_model

# From a loader and the first step to the batches of the rest of the epoch.
Batcher = Callable[["Loader", int], Iterator[Batch]]

# For each part of a loader's state, what it is and what sets it. A cause comes before its effects.
_OF_CUT = {
    "seed": ("the DataModule's `seed`", "that `seed`"),
    "replicas": ("the number of replicas", "`data_parallel` and the devices"),
    "items": ("the number of nodes or pairs to cover", "the graph and its split"),
    "size": ("a batch's size", "`batch_size` and `edge_batch_size`"),
    "samples": ("the number of batches", "`batch_size` and `edge_batch_size`"),
}


class Loader:
    """Yields ordinary batches until the strategy takes it over. Each pass is a new epoch.

    The DataModule's are no `DataLoader`s, since Lightning would give each rank of a replica different batches of one.

    Args:
        repeats: Serve the first epoch's samples in every epoch, for evaluation and the Trainer's `overfit_batches`.

    Attributes:
        changes: Of the `Data` objects that its graphs were indexed from.
        follows: The record of training by which its graphs were chosen, if they were.
        before_pass: Called as each pass begins.
        for_trainer: If it was made outside a run, this makes it again for a Trainer's module.
        doubt: What to warn of if it is used without that.
        lookout: In that case, it refuses a model that the batches do not suit.
        transform: Applied to each batch, whether it is ordinary or sharded.
        is_drop_in: Whether the user made it, in place of one of PyG's loaders.
    """

    batch_sampler = None
    changes: Sequence[Changes] = ()
    follows: Training | None = None
    before_pass: Callable[[], None] | None = None
    for_trainer: Callable[[Any], "Loader"] | None = None
    doubt: str | None = None
    lookout: Lookout | None = None
    transform: Callable[[Any], Any] | None = None
    is_drop_in = False
    _of_cut = _OF_CUT

    def __init__(self, source: Sampler, replica: int = 0, repeats: bool = False) -> None:
        self.source, self.replica = source, replica
        self._batcher: Batcher = _ordinary_batches
        self.repeats = repeats
        self._epoch = 0  # of the latest pass
        self._next_epoch = 0  # by its own count
        self._named_epoch: int | None = None  # by `set_epoch`, for the next pass
        self._position: dict[str, int] = {"epoch": 0, "step": 0}
        self._resume_from: dict[str, int] | None = None
        self._served: Counter[tuple[str, int]] = Counter()  # ordinary batches, by a Trainer's stage and module

    def taken_over(self, batcher: Batcher, replica: int, replicas: int) -> Self:
        loader = copy.copy(self)
        loader._batcher, loader.replica, loader.source = batcher, replica, self.source.among(replicas)
        return loader

    @property
    def sampler(self) -> Self:
        """Where Lightning looks for `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        self._named_epoch = epoch

    def advance_to(self, epoch: int) -> None:
        """The next pass is this epoch or a later one, unless `set_epoch` or a loaded state has chosen another."""
        if self._named_epoch is None and self._resume_from is None:
            self.set_epoch(max(epoch, self._next_epoch))

    def __len__(self) -> int:
        return self.source.schedule.steps

    def __iter__(self) -> Iterator[Batch]:
        # A generator: Lightning calls `iter` twice, and before `set_epoch`, so a pass starts at its first `next`.
        self._require_current_graph()
        if self.doubt is not None:
            warnings.warn(self.doubt, stacklevel=2)
        if self.before_pass is not None:
            self.before_pass()
        epoch, first = self._start_pass()

        def noted(batch: Batch, step: int) -> Batch:
            self._position = {"epoch": epoch, "step": step + 1}
            if self.transform is not None or self.is_drop_in:
                batch = self._finished(batch)
            if self.lookout is not None and isinstance(batch, BaseData):
                self.lookout.follow(batch)
            return batch

        batches = iter(no_model(self._batcher(self, first).__next__), None)  # A watched step may draw one itself.
        # A loop's variable would keep the last batch alive, and the next one could not take over its memory.
        yield from map(noted, batches, itertools.count(first))

    def agree(self, everyone: Group, first: int, seed_for: Callable[[object], int]) -> None:
        """Called on every rank as a pass of sharded batches begins. The DataModule's options leave nothing open.

        Args:
            seed_for: Gives the run's seed for the loader that its argument stands for.
        """

    def local_batches(self, first: int, rank: GridRank) -> Iterator[LocalBatch]:
        epoch = 0 if self.repeats else self._epoch
        source = self.source  # A pass that begins beside this one replaces it.
        return (source.local_batch(epoch, step, self.replica, rank) for step in range(first, len(self)))

    def state_dict(self) -> dict[str, int]:
        return dict(self._resume_from or self._position | self._cut())

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._resume_from, self._position = state, {"epoch": state["epoch"], "step": state["step"]}

    def _finished(self, batch: Batch) -> Batch:
        if self.transform is None:
            return batch
        for store in batch.stores if isinstance(batch, BaseData) else ():
            if "input_id" in store:  # As in PyG, a transform may look up labels that are on the host.
                store["input_id"] = store["input_id"].cpu()
        if (result := self.transform(batch)) is None:
            raise TypeError("`transform` returned `None`, but must return the batch.")
        served.pass_on(batch, result)
        return result

    def _require_current_graph(self) -> None:
        if names := [name for each in self.changes for name in each.names()]:
            raise RuntimeError(
                f"The graph's {', '.join(dict.fromkeys(names))} has changed since this loader was made, and it would "
                "go on serving what was there before. Ask the DataModule for a new loader, as the Trainer does with "
                "`reload_dataloaders_every_n_epochs=1`. Dense features and labels may also be written to in place."
            )

    def _cut(self) -> dict[str, int]:
        """What decides which of an epoch's nodes or pairs each step gets."""
        schedule = self.source.schedule
        sizes = {"items": schedule.num_nodes, "samples": schedule.num_samples, "size": schedule.sample_size}
        return sizes | {"replicas": schedule.replicas, "seed": schedule.seed}

    def _start_pass(self) -> tuple[int, int]:
        """Its epoch and first step. A loaded position comes before `set_epoch`, unless that names a later epoch."""
        state, named = self._resume_from, self._named_epoch
        if state is None or (named is not None and named > state["epoch"]):
            epoch = self._next_epoch if named is None else named
            first = 0
        elif state["step"] * state["replicas"] < state["samples"]:
            self._require_same_cut(state)
            epoch = state["epoch"]
            first = state["step"]
        elif named == state["epoch"]:  # Lightning enters an epoch again that was saved at its last batch.
            epoch = state["epoch"]
            first = len(self)
        else:
            epoch = state["epoch"] + 1
            first = 0
        self._resume_from = self._named_epoch = None
        self._epoch = epoch
        self._next_epoch = epoch + 1
        return epoch, first

    def _require_same_cut(self, state: Mapping[str, int]) -> None:
        """Earlier releases saved only `samples` and `replicas`."""
        cut = self._cut()
        for name, (what, option) in self._of_cut.items():
            if state["step"] and state.get(name, cut[name]) != cut[name]:
                raise ValueError(
                    f"The checkpoint is from step {state['step']} of an epoch in which {what} was {state[name]}, but "
                    f"in this run it is {cut[name]}, so the rest of that epoch would repeat some nodes and skip "
                    f"others. Keep {option} until the epoch ends, or resume from a checkpoint of an epoch's end."
                )


def checked_transform(transform: Callable[[Any], Any] | None) -> Callable[[Any], Any] | None:
    if transform is not None and not callable(transform):
        raise TypeError(f"`transform` is {transform!r:.60}, but must be a function from a batch to a batch.")
    return transform


def workload_of(sampler: UniformSampler | NeighbourSampler, training: bool) -> Workload:
    graph = sampler.graph
    if isinstance(sampler, NeighbourSampler):
        return _of_neighbourhoods(sampler, training)
    by_node, ends = sampler.by_node, 0 if sampler.by_pair is None else 2 * sampler.by_pair.sample_size
    workload = Workload.of(graph, min(by_node.sample_size + ends, graph.num_nodes), training)
    if isinstance(graph, TypedGraph):
        return replace(workload, totals=_typed_totals(graph, sampler.sample(0, 0, 0).subsets))
    if isinstance(by_node, FractionSchedule):
        return replace(workload, loss_share=by_node.from_split / by_node.sample_size)
    return workload


def _typed_totals(graph: TypedGraph, subsets: Mapping[NodeKey, Subset | None]) -> tuple[int, int]:
    sizes = {key: nodes.num_nodes if (own := subsets[key]) is None else own.size for key, nodes in graph.nodes.items()}
    shares = {key: size / max(graph.nodes[key].num_nodes, 1) for key, size in sizes.items()}
    edges = sum(
        each.num_edges * shares[source] * shares[target] for (source, _, target), each in graph.relations.items()
    )
    return sum(sizes.values()), round(edges)


def _of_neighbourhoods(sampler: NeighbourSampler, training: bool) -> Workload:
    """The first batch stands for all."""
    local, graph = sampler.local_batch(0, 0, 0, GridRank()), sampler.graph
    hop_nodes = np.diff(np.sum([nodes.partition.hop_bounds for nodes in local.nodes.values()], 0), prepend=0)
    edges, features = sum(subgraph.span for subgraph in local.edges.values()), Workload.of(graph).features
    sizes = hop_nodes / len(local.nodes), edges / max(len(local.edges), 1)
    workload = Workload.of_hops(*sizes, features, sampler.schedule.sample_size, training)
    return replace(workload, totals=(int(hop_nodes.sum()), edges))


def _ordinary_batches(loader: Loader, first: int) -> Iterator[Batch]:
    def ordinary(local: LocalBatch) -> Batch:
        if local.rescale:
            raise ValueError(
                '`rescale=True` changes how layers sum, which only `strategy="scalegnn"` can do. Use that strategy, '
                "or pass `rescale=False`."
            )
        batch = _with_masks_of_seeds(ordinary_batch(local), local)
        if (follower := renumbering.FETCHING.follower) is not None:
            if loader._served[follower.stage] in FOLLOWED_STEPS:
                follower.expect(batch, local, loader)
            loader._served[follower.stage] += 1
        return batch

    return map(ordinary, loader.local_batches(first, GridRank()))


def _with_masks_of_seeds(batch: Batch, local: LocalBatch) -> Batch:
    """An ordinary batch reads the graph itself, and not what its `LocalNodes` make of that."""
    for node_type, nodes in local.nodes.items():
        if isinstance(nodes, SeedNodes):
            store_of(batch, node_type)[nodes.mask][nodes.num_seeds :] = False
    return batch
