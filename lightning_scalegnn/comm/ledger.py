"""What a rank has communicated, and the error for a collective that could not finish."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from lightning_scalegnn.utils.profiling import Phases

OUT_OF_STEP_ADVICE = (
    "Code that runs on some ranks only, such as under `if self.global_rank == 0`, must not reduce, mask or gather "
    "a batch's tensors, and neither must `logger.experiment`, which works on rank 0 alone: compute the value on "
    "every rank, with `.numpy()` for a whole tensor, then use it on one."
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
    replica: frozenset[int] | None = None  # the ranks that share this rank's batches in training
    links_replicas: bool = False  # whether the step's backward will make a collective that leaves those ranks
    check_call: Callable[[bytes], None] | None = (
        None  # if set, all ranks compare a collective's line before they run it
    )
    phases: Phases = field(default_factory=Phases)
    explain: Callable[[], str | None] = lambda: None  # another rank's error, if one is known


def require_in_step(digests: np.ndarray, replica_size: int) -> None:
    """Given the digest of each rank, replica by replica."""
    by_replica = digests.reshape(len(digests) // replica_size, replica_size, -1)
    if (by_replica != by_replica[:, :1]).any():
        raise CollectiveError(
            "The ranks ran different collectives in this step, or drew different numbers from a global random "
            f"generator. {OUT_OF_STEP_ADVICE}"
        )
