"""Gives each replica different batches of a loader that the user brought."""

import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from lightning.pytorch.trainer.connectors.data_connector import _get_distributed_sampler
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from lightning_scalegnn.comm.grid import World
from lightning_scalegnn.comm.group import Group
from lightning_scalegnn.strategy.generators import Generators
from scalegnn_kernels import mix


def for_replica(loader: Any, across_replicas: Group, world: World, trainer: Any) -> Any:
    """`loader` as this rank's replica iterates it."""
    replica, replicas = across_replicas.rank, across_replicas.size
    samplers = [getattr(loader, "sampler", None), getattr(getattr(loader, "batch_sampler", None), "sampler", None)]
    for sampler in samplers:
        if isinstance(sampler, DistributedSampler) and (sampler.num_replicas, sampler.rank) != (replicas, replica):
            raise ValueError(
                f"The loader's DistributedSampler splits the data {sampler.num_replicas} ways, but here the ranks "
                f"form {replicas} replica(s), whose ranks share each batch. Remove the sampler: the strategy adds "
                "one where it is needed."
            )
    is_split = any(isinstance(sampler, DistributedSampler) for sampler in samplers)
    if replicas == 1 or is_split or not trainer._accelerator_connector.use_distributed_sampler:
        return loader
    is_map_style = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
    if is_map_style and (loader.batch_sampler is None or _has_plain_batches(loader)):
        split: dict[str, Any] = {"num_replicas": replicas, "rank": replica}
        return _with_sampler(loader, _get_distributed_sampler(loader, True, trainer.overfit_batches, **split))
    return (_SizedTurns if _has_length(loader) else _Turns)(loader, replica, replicas, world, trainer)


def _has_plain_batches(loader: DataLoader) -> bool:
    return type(loader.batch_sampler) is BatchSampler and loader.batch_sampler.sampler is loader.sampler


def _has_length(loader: Any) -> bool:
    try:
        return len(loader) >= 0
    except (TypeError, ValueError, NotImplementedError):  # PyG's `DynamicBatchSampler` raises `ValueError`.
        return False


def _with_sampler(loader: DataLoader, sampler: Any) -> DataLoader:
    """A copy. Lightning would call the constructor again, with arguments that it guesses wrong for PyG's loaders."""
    loader = copy.copy(loader)
    vars(loader).update(sampler=sampler, _iterator=None)
    if loader.batch_sampler is not None:
        assert loader.batch_size is not None
        vars(loader)["batch_sampler"] = BatchSampler(sampler, loader.batch_size, loader.drop_last)
    return loader


class _Turns:
    """Every replica runs the whole loader and keeps one batch in `replicas`.

    The last round is filled up from the first, since all ranks must take the same number of steps.
    """

    def __init__(self, loader: Iterable, replica: int, replicas: int, world: World, trainer: Any) -> None:
        self._loader, self._replica, self._replicas = loader, replica, replicas
        self._trainer, self._world, self._generators = trainer, world, Generators(world.device)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        epoch, batches = self._trainer.fit_loop.epoch_progress.current.processed, None
        epoch *= not self._trainer.overfit_batches
        first_round: list[Any] = []
        for step in itertools.count():
            # The replicas' generators differ, but a loader that shuffles must give them all one order.
            with self._generators.borrowed(mix(self._world.run.random.seed, epoch, step)):
                batches = batches or iter(self._loader)
                this_round = list(itertools.islice(batches, self._replicas))
            if not this_round:
                return
            first_round = first_round or this_round
            yield (this_round + first_round * self._replicas)[self._replica]


class _SizedTurns(_Turns):
    def __len__(self) -> int:
        return -(-len(self._loader) // self._replicas)  # type: ignore[arg-type]
