"""Gives each replica different batches of a loader that the user brought."""

import copy
import itertools
import traceback
from collections.abc import Callable, Iterable, Iterator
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
    "`**{owner}.strategy.distributed_sampler_kwargs`."
)


@contextmanager
def sampler_explained(owner: str = "trainer") -> Iterator[None]:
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
            f"`{owner}.world_size` counts replicas, while `global_rank` names a process. "
            f"{_SAMPLER_ADVICE.format(owner=owner)}"
        ) from error


def for_replica(loader: Iterable[object], across_replicas: Group, world: World, trainer: Any) -> Iterable[object]:
    """`loader` as this rank's replica iterates it under a Trainer."""
    if (
        not needs_split(loader, across_replicas, "trainer")
        or not trainer._accelerator_connector.use_distributed_sampler
    ):
        return loader

    def sampler(loader: DataLoader, **share: Any) -> Sampler[int]:
        return _get_distributed_sampler(loader, True, trainer.overfit_batches, **share)

    def epoch() -> int:
        return 0 if trainer.overfit_batches else trainer.fit_loop.epoch_progress.current.processed

    return split(loader, across_replicas, world, sampler, epoch)


def needs_split(loader: Iterable[object], across_replicas: Group, owner: str) -> bool:
    """Not if it has a `DistributedSampler`. One that splits the data in another way is refused."""
    replica, replicas = across_replicas.rank, across_replicas.size
    samplers = [getattr(loader, "sampler", None), getattr(getattr(loader, "batch_sampler", None), "sampler", None)]
    for sampler in samplers:
        if isinstance(sampler, DistributedSampler) and (sampler.num_replicas, sampler.rank) != (replicas, replica):
            raise ValueError(
                f"The loader's DistributedSampler splits the data {sampler.num_replicas} ways, but here the ranks "
                f"form {replicas} replica(s), whose ranks share each batch. {_SAMPLER_ADVICE.format(owner=owner)}"
            )
    return replicas > 1 and not any(isinstance(sampler, DistributedSampler) for sampler in samplers)


def split(
    loader: Iterable[object],
    across_replicas: Group,
    world: World,
    sampler: Callable[..., Sampler[int]],
    epoch: Callable[[], int],
) -> Iterable[object]:
    """This replica's share of `loader`.

    Args:
        sampler: From a loader, `num_replicas` and `rank` to its `DistributedSampler`.
        epoch: Returns the number of the current pass.
    """
    if isinstance(loader, DataLoader) and _is_plain(loader):
        return _with_sampler(loader, sampler(loader, num_replicas=across_replicas.size, rank=across_replicas.rank))
    return (_SizedTurns if _has_length(loader) else _Turns)(loader, across_replicas, world, epoch)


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

    def __init__(
        self, loader: Iterable[object], across_replicas: Group, world: World, epoch: Callable[[], int]
    ) -> None:
        self._loader, self._replica, self._replicas = loader, across_replicas.rank, across_replicas.size
        self._epoch = epoch
        self._world = world
        self._generators = Generators(world.device)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[object]:
        epoch = self._epoch()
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
