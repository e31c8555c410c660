"""The iterable behind each of the DataModule's loaders."""

import copy
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from torch_geometric.data import Data

from lightning_scalegnn.graph.graph import Graph
from lightning_scalegnn.graph.sample import Sample
from lightning_scalegnn.graph.sampler import FractionSampler, Sampler
from lightning_scalegnn.planner import Workload

Batcher = Callable[["SampleLoader", Iterator[Sample]], Iterator[Data]]


class SampleLoader:
    """Yields ordinary batches until the strategy takes it over.

    It is no `DataLoader`, since Lightning would give each rank of a replica different batches of one.

    Args:
        seeds: With `seeds_first`, the name of the mask whose nodes come first.
        repeats: Serve the first epoch's samples in every epoch, for the Trainer's `overfit_batches`.
    """

    batch_sampler = None

    def __init__(
        self,
        graph: Graph,
        plan: Sampler,
        replica: int = 0,
        seeds: str | None = None,
        rescale: bool = False,
        repeats: bool = False,
    ) -> None:
        self.graph, self.plan, self.replica, self.seeds, self.rescale = graph, plan, replica, seeds, rescale
        self._batcher: Batcher = _ordinary_batches
        self._epoch, self._repeats = 0, repeats
        self._position: dict[str, int] = {"epoch": 0, "step": 0}
        self._resume_from: dict[str, int] | None = None

    def taken_over(self, batcher: Batcher, replica: int, replicas: int) -> "SampleLoader":
        loader = copy.copy(self)
        loader._batcher, loader.replica, loader.plan = batcher, replica, replace(self.plan, replicas=replicas)
        return loader

    @property
    def sampler(self) -> "SampleLoader":
        """Where Lightning looks for `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def workload(self, training: bool) -> Workload:
        workload = Workload.of(self.graph, self.plan.sample_size, training)
        if isinstance(self.plan, FractionSampler):
            return replace(workload, loss_share=self.plan.from_split / self.plan.sample_size)
        return workload

    def __len__(self) -> int:
        return self.plan.steps

    def __iter__(self) -> Iterator[Data]:
        # A generator: Lightning calls `iter` before `set_epoch`, so the epoch must be read at the first `next`.
        epoch, first = self._epoch, self._first_step()
        samples = (self._sample(epoch, step) for step in range(first, len(self)))
        for step, batch in enumerate(self._batcher(self, samples), first):
            self._position = {"epoch": epoch, "step": step + 1}
            yield batch

    def state_dict(self) -> dict[str, int]:
        return self._position | {"samples": self.plan.num_samples, "replicas": self.plan.replicas}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._resume_from, self._position = state, {"epoch": state["epoch"], "step": state["step"]}

    def _first_step(self) -> int:
        state, self._resume_from = self._resume_from, None
        if state is None or state["epoch"] != self._epoch:
            return 0
        if (state["samples"], state["replicas"]) != (self.plan.num_samples, self.plan.replicas):
            warnings.warn(
                f"The checkpoint's epoch was cut into {state['samples']} samples for {state['replicas']} replicas, "
                f"and this run's into {self.plan.num_samples} for {self.plan.replicas}, so the rest of this epoch "
                "will repeat or skip some nodes. Keep `batch_size` and `data_parallel` to resume exactly.",
                stacklevel=2,
            )
        return state["step"]

    def _sample(self, epoch: int, step: int) -> Sample:
        subset = self.plan.nodes(0 if self._repeats else epoch, step, self.replica)
        return Sample(self.graph, subset, self.seeds, self.rescale)


def _ordinary_batches(loader: SampleLoader, samples: Iterator[Sample]) -> Iterator[Data]:
    if loader.rescale:
        raise ValueError(
            '`rescale=True` changes how layers sum, which only `strategy="scalegnn"` can do. Use that strategy, '
            "or pass `rescale=False`."
        )
    return (sample.as_ordinary_batch() for sample in samples)
