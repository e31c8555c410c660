"""Seeds for random operations on shards, so that their results do not depend on the grid."""

from dataclasses import dataclass, field

import torch

from scalegnn_kernels import mix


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
