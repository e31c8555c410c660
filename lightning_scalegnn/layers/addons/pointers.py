"""Between an ascending index and its pointers, which say where each run of equal values starts."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_scalegnn.tensor import CacheKey, Layout, ShardedTensor, TensorCache, shard, whole
from lightning_scalegnn.tensor.rules.registry import require


class _Runs(NamedTuple):
    of_rows: ShardedTensor
    cache: TensorCache  # that tensor's, until it is written to


_POINTERS = CacheKey[Tensor]()  # of an index, given the number of runs
_RUNS = CacheKey[_Runs]()  # of pointers


def pointers_of(index: ShardedTensor, count: int) -> ShardedTensor:
    """They remember the index, so that a reduction by them keeps its layout and routes. Collective."""

    def count_runs() -> Tensor:
        sizes = index.executor.plain(index.bincount(minlength=count))
        return torch.cat([sizes.new_zeros(1), sizes[:count].cumsum(0)])

    rows = index.rows.block_distributed(count + 1, like_nodes=False)
    pointers = shard(index.remember(_POINTERS, count_runs, count), rows)
    pointers.current_cache().put(_RUNS, _Runs(index, index.current_cache()))
    return pointers


def known_index(pointers: object) -> ShardedTensor | None:
    """The index that `pointers_of` made these of, if neither has changed."""
    runs = pointers.recall(_RUNS) if isinstance(pointers, ShardedTensor) else None
    return runs.of_rows if runs is not None and runs.cache is runs.of_rows.current_cache() else None


def index_of(pointers: Tensor, like: Layout, length: int | None = None) -> ShardedTensor:
    """The run of each row, for a rule. It covers one list of pointers whose runs hold all rows. Collective.

    Args:
        like: The layout of the result, if it has as many rows.
        length: The number of rows, if it is known.
    """
    require(pointers.ndim > 0 and pointers.numel() == pointers.size(-1) > 0 and not pointers.is_floating_point())
    if (index := known_index(pointers)) is not None and length in (None, len(index)):
        return index
    bounds = like.executor.plain(whole(pointers) if isinstance(pointers, ShardedTensor) else pointers).flatten().long()
    first, last = bounds[[0, -1]].tolist()
    require(first == 0 and length in (None, last) and (bounds.diff() >= 0).all())
    rows = like if like.length == last else like.block_distributed(last)
    positions = rows.executor.plain(rows.positions()).to(bounds.device)
    return ShardedTensor((torch.searchsorted(bounds, positions, right=True) - 1).to(rows.grid.device), rows)
