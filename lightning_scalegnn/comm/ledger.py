"""What a rank has communicated, and the error for a collective that could not finish."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from lightning_scalegnn.utils.profiling import Phases

OUT_OF_STEP_ADVICE = (
    "Code that runs on some ranks only, such as under `if self.global_rank == 0`, must not reduce, mask or gather "
    "a batch's tensors, and neither must `logger.experiment`, which works on rank 0 alone: compute the value on "
    "every rank, with `.numpy()` for a whole tensor, then use it on one. Every rank must also call "
    "`trainer.save_checkpoint` or `fabric.save`, read or `torch.save` a sharded table, and make any write to such an "
    "array or to the graph's masks."
)
DIFFERENT_WRITES = (
    "The ranks have written different values to the graph's tensors during this run. Each rank has its own `Data`, so "
    "make the same write on all of them, and not under `is_global_zero`."
)


class CollectiveError(RuntimeError):
    """A collective could not finish: a rank failed, or the ranks fell out of step."""


@dataclass
class Ledger:
    """Shared by all groups of a thread."""

    bytes_sent: Counter[str] = field(default_factory=Counter)
    calls: Counter[str] = field(default_factory=Counter)
    is_in_step: bool = False  # whether the module's step is running
    digest: int = 0  # of that step's collectives, in order; equal on ranks that are in step
    writes: int = 0  # a digest of the user's writes to the graph in this run
    replica: frozenset[int] | None = None  # the ranks that share this rank's batches in training
    links_replicas: bool = False  # whether the step's backward will make a collective that leaves those ranks
    # Of a step whose ranks did not align their random generators first: their checksum, and whether the step drew.
    generators: tuple[int, bool] = (0, False)
    generators_differ: bool = False  # as the end of backward has found
    check_call: Callable[[bytes], None] | None = None  # if set, ranks compare a collective's line before they run it
    phases: Phases = field(default_factory=Phases)
    explain: Callable[[], str | None] = lambda: None  # another rank's error, if one is known

    @property
    def marks(self) -> list[int]:
        """What the ranks compare of a step."""
        return [self.digest, self.writes, *self.generators]


def require_in_step(table: np.ndarray, replica_size: int) -> bool:
    """Given each rank's `Ledger.marks`, replica by replica. Returns whether a replica's generators started unequal."""
    digests, writes, starts, have_drawn = table.reshape(-1, replica_size, table.shape[1]).transpose(2, 0, 1)
    if (writes != writes[:, :1]).any():
        raise RuntimeError(DIFFERENT_WRITES)
    if (digests != digests[:, :1]).any():
        raise CollectiveError(f"The ranks ran different collectives in this step. {OUT_OF_STEP_ADVICE}")
    if any(len(set(own[drew > 0])) > 1 for own, drew in zip(starts, have_drawn, strict=True)):
        raise CollectiveError(
            "The ranks drew different random numbers in this step, since one of them had just drawn alone. Give the "
            "code that runs on some ranks only a generator of its own."
        )
    return bool((starts != starts[:, :1]).any())
