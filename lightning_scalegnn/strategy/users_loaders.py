"""Gives each replica different batches of a loader that the user brought."""

import copy
import itertools
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch.trainer.connectors.data_connector import _get_distributed_sampler
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, Sampler

from lightning_scalegnn.comm import Group, World
from lightning_scalegnn.session.generators import Generators
from lightning_scalegnn.utils.callsite import is_users
from scalegnn_kernels import mix

_SAMPLER_ADVICE = (
    "Remove the sampler: the strategy adds one where it is needed. Or make it with "
    "`**trainer.strategy.distributed_sampler_kwargs`."
)


@contextmanager
def sampler_explained() -> Iterator[None]:
    """torch refuses `DistributedSampler(num_replicas=trainer.world_size, rank=trainer.global_rank)` on a grid."""
    try:
        yield
    except ValueError as error:
        stack = list(traceback.walk_tb(error.__traceback__))
        if stack[-1][0].f_code is not DistributedSampler.__init__.__code__:
            raise
        lines = [
            f"At {f.f_code.co_filename}:{line}, " for f, line in stack if is_users(f.f_globals.get("__name__", ""))
        ]
        raise ValueError(
            f"{''.join(lines[-1:])}a DistributedSampler is given a rank that it has no share for: {error}. "
            f"`trainer.world_size` counts replicas, while `global_rank` names a process. {_SAMPLER_ADVICE}"
        ) from error


def for_replica(loader: Iterable[object], across_replicas: Group, world: World, trainer: Any) -> Iterable[object]:
    """`loader` as this rank's replica iterates it."""
    replica, replicas = across_replicas.rank, across_replicas.size
    samplers = [getattr(loader, "sampler", None), getattr(getattr(loader, "batch_sampler", None), "sampler", None)]
    for sampler in samplers:
        if isinstance(sampler, DistributedSampler) and (sampler.num_replicas, sampler.rank) != (replicas, replica):
            raise ValueError(
                f"The loader's DistributedSampler splits the data {sampler.num_replicas} ways, but here the ranks "
                f"form {replicas} replica(s), whose ranks share each batch. {_SAMPLER_ADVICE}"
            )
    is_split = any(isinstance(sampler, DistributedSampler) for sampler in samplers)
    if replicas == 1 or is_split or not trainer._accelerator_connector.use_distributed_sampler:
        return loader
    if isinstance(loader, DataLoader) and _is_plain(loader):
        sampler = _get_distributed_sampler(loader, True, trainer.overfit_batches, num_replicas=replicas, rank=replica)
        return _with_sampler(loader, sampler)
    return (_SizedTurns if _has_length(loader) else _Turns)(loader, across_replicas, world, trainer)


def _is_plain(loader: DataLoader) -> bool:
    batches = loader.batch_sampler
    has_plain_batches = batches is None or (type(batches) is BatchSampler and batches.sampler is loader.sampler)
    return has_plain_batches and not isinstance(loader.dataset, IterableDataset)


def _has_length(loader: Any) -> bool:
    try:
        return len(loader) >= 0
    except (TypeError, ValueError, NotImplementedError):  # PyG's `DynamicBatchSampler` raises `ValueError`.
        return False


def _with_sampler(loader: DataLoader, sampler: Sampler[int]) -> DataLoader:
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

    def __init__(self, loader: Iterable[object], across_replicas: Group, world: World, trainer: Any) -> None:
        self._loader, self._replica, self._replicas = loader, across_replicas.rank, across_replicas.size
        self._trainer, self._world, self._generators = trainer, world, Generators(world.device)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[object]:
        epoch = 0 if self._trainer.overfit_batches else self._trainer.fit_loop.epoch_progress.current.processed
        batches = None
        first_round: list[object] = []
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
