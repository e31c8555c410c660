"""Reading and writing a paged tensor's rows by a list, one chunk of the list at a time."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from lightning_scalegnn.paging.chunks import spans
from lightning_scalegnn.paging.offloader import Offloader
from lightning_scalegnn.paging.paged import Paged, backing


def take(offloader: Offloader, table: Tensor, dim: int, index: Tensor) -> Tensor:
    """`table.index_select(dim, index)`."""
    table, index = backing(table), backing(index)
    out = offloader.empty([*table.shape[:dim], len(index), *table.shape[dim + 1 :]], table.dtype)
    source, target = table.movedim(dim, 0), out.movedim(dim, 0)

    def load(span: slice) -> tuple[slice, Tensor]:
        return span, offloader.gather(source, index[span].cpu() if offloader.is_slow(table) else index[span])

    for span, rows in offloader.visits(
        "Fetching rows", _spans(offloader, target), load, ahead=offloader.is_slow(table)
    ):
        offloader.store(target[span], rows)
        offloader.release(out, index)
    offloader.flush()
    return Paged(out, offloader)


def write(
    offloader: Offloader,
    table: Tensor,
    dim: int,
    index: Tensor,
    values: Tensor,
    combine: Callable[[Tensor, Tensor, Tensor], Any],
) -> None:
    """`combine(table, index, values)` works along dim 0. Rows with one destination reach it in their order."""
    target, index, values = backing(table).movedim(dim, 0), backing(index), backing(values).movedim(dim, 0)
    for span in offloader.visits("Writing rows", _spans(offloader, values), lambda span: span, ahead=False):
        offloader.update(target, index[span], values[span], combine)
        offloader.release(values, index)
    offloader.flush()


def _spans(offloader: Offloader, rows: Tensor) -> list[slice]:
    return spans(offloader, len(rows), 2 * rows[:1].nbytes + 24)  # with the index, sorted, and its order
