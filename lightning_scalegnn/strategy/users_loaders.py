"""Gives each replica different batches of a loader that the user brought."""

import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lightning_scalegnn.strategy.generators import Generators
from lightning_scalegnn.tensor.randomness import STREAM
from scalegnn_kernels import mix


def for_replica(loader: Any, replica: int, replicas: int, device: torch.device, split: bool) -> Any:
    """`loader` as one replica iterates it.

    Args:
        split: The Trainer's `use_distributed_sampler`. By now Lightning has split a map-style `DataLoader`.
    """
    samplers = [getattr(loader, "sampler", None), getattr(getattr(loader, "batch_sampler", None), "sampler", None)]
    for sampler in samplers:
        if isinstance(sampler, DistributedSampler) and (sampler.num_replicas, sampler.rank) != (replicas, replica):
            raise ValueError(
                f"The loader's DistributedSampler splits the data {sampler.num_replicas} ways, but here the ranks "
                f"form {replicas} replica(s), whose ranks share each batch. Remove the sampler: the strategy adds "
                "one where it is needed."
            )
    is_map_style = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
    if replicas == 1 or is_map_style or not split:
        return loader
    has_length = isinstance(loader.dataset if isinstance(loader, DataLoader) else loader, Sized)
    return (_SizedTurns if has_length else _Turns)(loader, replica, replicas, Generators(device))


class _Turns:
    """Every replica runs the whole loader and keeps one batch in `replicas`.

    The last round is filled up from the first, since all ranks must take the same number of steps.
    """

    def __init__(self, loader: Iterable, replica: int, replicas: int, generators: Generators) -> None:
        self._loader, self._replica, self._replicas = loader, replica, replicas
        self._generators, self._passes = generators, itertools.count()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        this_pass, batches = next(self._passes), None
        first_round: list[Any] = []
        for step in itertools.count():
            # The replicas' generators differ, but a loader that shuffles must give them all one order.
            with self._generators.borrowed(mix(STREAM.seed, this_pass, step)):
                batches = batches or iter(self._loader)
                this_round = list(itertools.islice(batches, self._replicas))
            if not this_round:
                return
            first_round = first_round or this_round
            yield (this_round + first_round * self._replicas)[self._replica]


class _SizedTurns(_Turns):
    def __len__(self) -> int:
        return -(-len(self._loader) // self._replicas)  # type: ignore[arg-type]
