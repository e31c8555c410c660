"""Seeds for random operations on shards, so that their results do not depend on the grid."""

from collections import OrderedDict
from dataclasses import dataclass, field

import torch

from scalegnn_kernels import mix

_LASTING_SEEDS = 1 << 16


def draw_ticket(generator: torch.Generator | None = None) -> int:
    return int(torch.randint(1 << 62, (), device="cpu", generator=generator))


@dataclass
class RandomStream:
    """A call's seed comes from the run's seed, the batch, and how many random calls the batch has seen."""

    seed: int = 0
    batch: tuple[int, ...] | None = None
    _calls: dict[int, int] = field(default_factory=dict)

    def start_batch(self, batch: tuple[int, ...] | None) -> None:
        """`None` is for evaluation, where a repeated pass should draw anew, as Monte Carlo dropout expects."""
        self.batch, self._calls = batch, {}

    @property
    def tickets(self) -> int:
        """How many this training batch has drawn. Their values change no result."""
        return len(self._calls)

    def next_seed(self) -> int:
        # `torch.utils.checkpoint` rewinds the global generator, so a number seen before marks a recomputation.
        ticket = draw_ticket()
        if self.batch is None:
            return mix(self.seed, ticket)
        return mix(self.seed, *self.batch, self._calls.setdefault(ticket, len(self._calls)))


@dataclass
class LastingStream(RandomStream):
    """For a loop that may take another batch before its backward pass, which must still recompute the same masks."""

    _seeds: OrderedDict[int, int] = field(default_factory=OrderedDict)  # of the latest calls, by ticket

    def next_seed(self) -> int:
        ticket = draw_ticket()
        if ticket not in self._seeds:
            if len(self._seeds) == _LASTING_SEEDS:
                self._seeds.popitem(last=False)
            call = (ticket,) if self.batch is None else (*self.batch, self._calls.setdefault(ticket, len(self._calls)))
            self._seeds[ticket] = mix(self.seed, *call)
        return self._seeds[ticket]

    def forget(self) -> None:
        """For a run that starts over from a checkpoint."""
        self._seeds.clear()
