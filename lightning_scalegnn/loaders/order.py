"""In which order a `DataLoader`'s arguments put the seeds."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from lightning_scalegnn.sampling.seeds import ListedSchedule, SeedSchedule


class OwnSampler:
    """Stands for an order that the schedule computes, and is where Lightning looks for `set_epoch`."""

    epoch: int | None = None  # until the next pass has read it

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch


class InOrder(OwnSampler, SequentialSampler):
    """The sampler of a loader that does not shuffle."""


class Shuffled(OwnSampler, RandomSampler):
    """The sampler of a loader that shuffles."""


def with_own_sampler(count: int, options: dict[str, Any]) -> dict[str, Any]:
    """A `DataLoader`'s keywords, with an `OwnSampler` unless they name another."""
    if options.get("sampler") is not None or options.get("batch_sampler") is not None:
        return options
    if options.get("batch_size", 1) is None:
        raise ValueError("`batch_size` is `None`, which needs a `sampler` of whole batches. Pass a number of seeds.")
    if options.get("shuffle") and count:
        sampler: OwnSampler = Shuffled(range(count), generator=options.get("generator"))
    else:
        sampler = InOrder(range(count))
    return options | {"sampler": sampler, "shuffle": False}


def schedule_of(loader: DataLoader, count: int, lists_batches: bool) -> SeedSchedule:
    """For `count` seeds. `lists_batches`: whether the loader was given a `batch_sampler`."""
    if isinstance(loader.sampler, OwnSampler) and not lists_batches and loader.batch_size is not None:
        shuffles = isinstance(loader.sampler, Shuffled)
        return SeedSchedule(count, loader.batch_size, shuffles=shuffles, drops_last=bool(loader.drop_last))
    try:
        num_batches = len(batches_of(loader))
    except TypeError:
        name = "batch_sampler" if lists_batches else "sampler"
        raise TypeError(
            f"`{name}` has no length, but an epoch needs one. Give it a `__len__`, or pass a list."
        ) from None
    size = getattr(loader.batch_sampler, "batch_size", None) or max(-(-count // max(num_batches, 1)), 1)
    share = sampler_of(loader)
    if not isinstance(share, DistributedSampler):
        return ListedSchedule(count, size, shuffles=False, num_batches=num_batches)
    return ListedSchedule(
        count, size, replicas=share.num_replicas, shuffles=False, num_batches=num_batches, is_one_share=True
    )


def sampler_of(loader: DataLoader) -> Any:
    """The one that orders the seeds. Beside a `batch_sampler`, the loader's own is not used."""
    if loader.batch_sampler is None:
        return loader.sampler
    return getattr(loader.batch_sampler, "sampler", loader.batch_sampler)


def batches_of(loader: DataLoader) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def listed(batches: Iterable[Any], count: int, seed: int) -> list[Tensor]:
    """One epoch of a sampler of batches. If it draws from torch's global generator, `seed` decides what it draws."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return [positions("The sampler", batch, count) for batch in batches]


def positions(source: str, given: Any, count: int) -> Tensor:
    """One batch's positions among `count` seeds."""
    numbers = torch.as_tensor(given, device="cpu").reshape(-1)
    if len(numbers) == 0 or numbers.is_floating_point() or numbers.dtype == torch.bool:
        raise ValueError(f"{source} gives the batch {given!r:.60}, but must list one position or more among the seeds.")
    lowest, highest = (int(bound) for bound in numbers.aminmax())
    if lowest < 0 or highest >= count:
        raise IndexError(
            f"{source} gives the position {lowest if lowest < 0 else highest}, but the loader has {count} seeds. It "
            f"must give positions among those, from 0 to {count - 1}, and not node ids."
        )
    return numbers.to(torch.long, copy=True)
