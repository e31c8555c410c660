"""Reading and writing a paged tensor's rows by a list, one chunk of the list at a time."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from lightning_scalegnn.paging.chunks import spans
from lightning_scalegnn.paging.offloader import Tier
from lightning_scalegnn.paging.paged import Paged, backing


def take(tier: Tier, table: Tensor, dim: int, index: Tensor) -> Tensor:
    """`table.index_select(dim, index)`."""
    table, index = backing(table), backing(index)
    out = tier.empty([*table.shape[:dim], len(index), *table.shape[dim + 1 :]], table.dtype)
    source, target = table.movedim(dim, 0), out.movedim(dim, 0)

    def load(span: slice) -> tuple[slice, Tensor]:
        return span, tier.gather(source, index[span].cpu() if tier.is_slow(table) else index[span])

    for span, rows in tier.visits("Fetching rows", _spans(tier, target), load, ahead=tier.is_slow(table)):
        tier.store(target[span], rows)
        tier.release(out, index)
    tier.settle()
    return Paged(out, tier)


def write(
    tier: Tier, table: Tensor, dim: int, index: Tensor, values: Tensor, combine: Callable[[Tensor, Tensor, Tensor], Any]
) -> None:
    """`combine(table, index, values)` works along dim 0. Rows with one destination reach it in their order."""
    target, index, values = backing(table).movedim(dim, 0), backing(index), backing(values).movedim(dim, 0)
    for span in tier.visits("Writing rows", _spans(tier, values), lambda span: span, ahead=False):
        tier.update(target, index[span], values[span], combine)
        tier.release(values, index)
    tier.settle()


def _spans(tier: Tier, rows: Tensor) -> list[slice]:
    return spans(tier, len(rows), 2 * rows[:1].nbytes + 24)  # with the index, sorted, and its order
