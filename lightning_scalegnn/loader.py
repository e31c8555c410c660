"""The iterables behind the DataModule's loaders."""

import copy
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Self

from lightning_scalegnn.graph.graph import Graph
from lightning_scalegnn.graph.typed import TypedGraph
from lightning_scalegnn.planner import Workload
from lightning_scalegnn.sampling.schedule import Schedule
from lightning_scalegnn.sampling.uniform import FractionSampler, Sampler
from lightning_scalegnn.sampling.walks import Walker

Batcher = Callable[[Any, Iterator[Any]], Iterator[Any]]


class Loader(ABC):
    """Yields ordinary batches until the strategy takes it over.

    It is no `DataLoader`, since Lightning would give each rank of a replica different batches of one.

    Args:
        repeats: Serve the first epoch's samples in every epoch, for the Trainer's `overfit_batches`.
    """

    batch_sampler = None

    def __init__(self, schedule: Any, replica: int = 0, repeats: bool = False) -> None:
        self.schedule, self.replica = schedule, replica
        self._batcher: Batcher | None = None
        self._epoch, self._repeats = 0, repeats
        self._position: dict[str, int] = {"epoch": 0, "step": 0}
        self._resume_from: dict[str, int] | None = None

    @property
    def graph(self) -> Graph | TypedGraph:
        return self.schedule.graph

    def taken_over(self, batcher: Batcher, replica: int, replicas: int) -> Self:
        loader = copy.copy(self)
        loader._batcher, loader.replica, loader.schedule = batcher, replica, self.schedule.among(replicas)
        return loader

    @property
    def sampler(self) -> Self:
        """Where Lightning looks for `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return self.schedule.epoch.steps

    def __iter__(self) -> Iterator[Any]:
        # A generator: Lightning calls `iter` before `set_epoch`, so the epoch must be read at the first `next`.
        epoch, first = self._epoch, self._first_step()
        samples = (
            self.schedule.sample(epoch * (not self._repeats), step, self.replica) for step in range(first, len(self))
        )
        batches = self._ordinary(samples) if self._batcher is None else self._batcher(self, samples)
        for step, batch in enumerate(batches, first):
            self._position = {"epoch": epoch, "step": step + 1}
            yield batch

    def state_dict(self) -> dict[str, int]:
        return self._position | {"samples": self.schedule.epoch.num_samples, "replicas": self.schedule.epoch.replicas}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._resume_from, self._position = state, {"epoch": state["epoch"], "step": state["step"]}

    def _first_step(self) -> int:
        state, self._resume_from, plan = self._resume_from, None, self.schedule.epoch
        if state is None or state["epoch"] != self._epoch:
            return 0
        if (state["samples"], state["replicas"]) != (plan.num_samples, plan.replicas):
            warnings.warn(
                f"The checkpoint's epoch was cut into {state['samples']} samples for {state['replicas']} replicas, "
                f"and this run's into {plan.num_samples} for {plan.replicas}, so the rest of this epoch "
                "will repeat or skip some nodes. Keep `batch_size` and `data_parallel` to resume exactly.",
                stacklevel=2,
            )
        return state["step"]

    @abstractmethod
    def _ordinary(self, samples: Iterator[Any]) -> Iterator[Any]: ...


class SampleLoader(Loader):
    schedule: Schedule

    @property
    def plan(self) -> Sampler:
        return self.schedule.nodes

    def workload(self, training: bool) -> Workload:
        ends = 0 if self.schedule.by_pair is None else 2 * self.schedule.by_pair.sample_size
        workload = Workload.of(self.graph, min(self.plan.sample_size + ends, self.graph.num_nodes), training)
        if isinstance(self.plan, FractionSampler):
            return replace(workload, loss_share=self.plan.from_split / self.plan.sample_size)
        return workload

    def _ordinary(self, samples: Iterator[Any]) -> Iterator[Any]:
        if self.schedule.rescale:
            raise ValueError(
                '`rescale=True` changes how layers sum, which only `strategy="scalegnn"` can do. Use that strategy, '
                "or pass `rescale=False`."
            )
        return (sample.as_ordinary_batch() for sample in samples)


class WalkLoader(Loader):
    schedule: Walker

    def _ordinary(self, samples: Iterator[Any]) -> Iterator[Any]:
        return (starts.windows(0, 1) for starts in samples)
