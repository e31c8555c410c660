"""Which of the nodes along a block's side its entries refer to. Only those need travel."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from scalegnn_kernels import Csr
from scalegnn_kernels.selecting import column_marks


class Usage(NamedTuple):
    """The rank's own run counts as used: it does not travel, and loops may yet be added to it."""

    is_used: Tensor
    counts: list[int]  # in the run of each rank along the side


def usage_sizes(usage: Sequence[Usage | None], owns: Sequence[int]) -> list[int]:
    """What the replica's other ranks must learn: for each side that is split, its counts and then the own run's."""
    return [size for side, own in zip(usage, owns, strict=True) if side for size in (*side.counts, side.counts[own])]


def used_in_runs(is_used: Tensor, runs: Sequence[int], own: int) -> Tensor:
    """Mark the run `own` as used, and count each run, without making the host wait."""
    pieces = is_used.split(list(runs))
    pieces[own].fill_(True)
    return torch.stack([piece.sum() for piece in pieces])


def usage_of(block: Csr, runs: Sequence[int], own: int, of_columns: bool) -> Usage | None:
    """`None` for a side that is not split."""
    if len(runs) == 1:
        return None
    is_used = column_marks(block.indices, block.num_cols) if of_columns else block.indptr.diff() > 0
    return Usage(is_used, used_in_runs(is_used, runs, own).tolist())
