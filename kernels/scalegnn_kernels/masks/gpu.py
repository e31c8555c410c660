"""Reading masks in Triton: a program for each run of the ids."""

import torch
import triton.language as tl
from torch import Tensor

from scalegnn_kernels.gpu.indexing import for_any_sizes, programs_for

_TILE = 1024


def take(bits: Tensor, ids: Tensor, first: int, count: int, run: int) -> tuple[list[Tensor], Tensor]:
    masks = tuple(ids.new_empty(len(ids), dtype=torch.bool) for _ in range(count))
    programs = programs_for(len(ids), run)
    counts = ids.new_empty((*programs, count))
    _take_masks[programs](bits, ids, len(ids), first, run, masks, counts, count, _TILE)
    return list(masks), counts


@for_any_sizes
def _take_masks(
    bits: tl.tensor,
    ids: tl.tensor,
    num_ids: tl.int64,
    first: tl.int64,
    run: tl.int64,
    masks: tl.tuple,
    counts: tl.tensor,
    COUNT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * run
    stop = tl.minimum(start + run, num_ids)
    numbers = tl.arange(0, 8)
    totals = tl.full((8,), 0, tl.int64)
    while start < stop:
        at = start + tl.arange(0, TILE)
        own = tl.load(bits + (tl.load(ids + at, at < stop, 0) - first), at < stop, 0).to(tl.int32)
        for bit in tl.static_range(COUNT):
            selects = own >> bit & 1
            tl.store(masks[bit] + at, selects != 0, at < stop)
            totals += tl.where(numbers == bit, tl.sum(selects), 0)
        start += TILE
    tl.store(counts + tl.program_id(0) * COUNT + numbers, totals, numbers < COUNT)
