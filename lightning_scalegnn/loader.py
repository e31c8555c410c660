"""The iterable behind each of the DataModule's loaders."""

import copy
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Self

import numpy as np

from lightning_scalegnn.batch.ordinary import Batch, ordinary_batch
from lightning_scalegnn.graph import NodeKey, TypedGraph
from lightning_scalegnn.planner import Workload
from lightning_scalegnn.sampling import GridRank, LocalBatch, NeighbourSampler, Sampler, UniformSampler
from lightning_scalegnn.sampling.schedule import FractionSchedule
from lightning_scalegnn.sampling.subset import Subset

# From a loader and the first step to the batches of the rest of the epoch.
Batcher = Callable[["Loader", int], Iterator[Batch]]


class Loader:
    """Yields ordinary batches until the strategy takes it over.

    It is no `DataLoader`, since Lightning would give each rank of a replica different batches of one.

    Args:
        repeats: Serve the first epoch's samples in every epoch, for the Trainer's `overfit_batches`.
    """

    batch_sampler = None

    def __init__(self, source: Sampler, replica: int = 0, repeats: bool = False) -> None:
        self.source, self.replica = source, replica
        self._batcher: Batcher = _ordinary_batches
        self._epoch, self._repeats = 0, repeats
        self._position: dict[str, int] = {"epoch": 0, "step": 0}
        self._resume_from: dict[str, int] | None = None

    def taken_over(self, batcher: Batcher, replica: int, replicas: int) -> Self:
        loader = copy.copy(self)
        loader._batcher, loader.replica, loader.source = batcher, replica, self.source.among(replicas)
        return loader

    @property
    def sampler(self) -> Self:
        """Where Lightning looks for `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return self.source.schedule.steps

    def __iter__(self) -> Iterator[Batch]:
        # A generator: Lightning calls `iter` before `set_epoch`, so the epoch must be read at the first `next`.
        epoch, first = self._epoch, self._first_step()

        def noted(batch: Batch, step: int) -> Batch:
            self._position = {"epoch": epoch, "step": step + 1}
            return batch

        # A loop's variable would keep the last batch alive, and the next one could not take over its memory.
        yield from map(noted, self._batcher(self, first), itertools.count(first))

    def local_batches(self, first: int, rank: GridRank) -> Iterator[LocalBatch]:
        epoch = 0 if self._repeats else self._epoch
        return (self.source.local_batch(epoch, step, self.replica, rank) for step in range(first, len(self)))

    def state_dict(self) -> dict[str, int]:
        schedule = self.source.schedule
        return self._position | {"samples": schedule.num_samples, "replicas": schedule.replicas}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._resume_from, self._position = state, {"epoch": state["epoch"], "step": state["step"]}

    def _first_step(self) -> int:
        state, schedule = self._resume_from, self.source.schedule
        self._resume_from = None
        if state is None or state["epoch"] != self._epoch:
            return 0
        if (state["samples"], state["replicas"]) != (schedule.num_samples, schedule.replicas):
            warnings.warn(
                f"The checkpoint's epoch was cut into {state['samples']} samples for {state['replicas']} replicas, "
                f"and this run's into {schedule.num_samples} for {schedule.replicas}, so the rest of this epoch "
                "will repeat or skip some nodes. Keep `batch_size` and `data_parallel` to resume exactly.",
                stacklevel=2,
            )
        return state["step"]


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
    for local in loader.local_batches(first, GridRank()):
        if local.rescale:
            raise ValueError(
                '`rescale=True` changes how layers sum, which only `strategy="scalegnn"` can do. Use that strategy, '
                "or pass `rescale=False`."
            )
        yield ordinary_batch(local)
