"""A matrix whose rows are split across all ranks as a graph's nodes are: a table, or its optimizer's state."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_scalegnn.comm import Grid, even_bounds, even_counts
from lightning_scalegnn.graph import ids_of, slots_of
from lightning_scalegnn.tensor import Layout

_ROUND_BYTES = 32 << 20


class TableLayout(Layout):
    """So a table with a row for each node has the rows of a rank's own nodes."""

    is_of_table = True
    of_batch: Callable[[], Layout]  # on a table's own grid: returns a layout on the current batch's

    def __init__(self, grid: Grid, length: int, nodes: Layout | None = None) -> None:
        self.own = own = range(*even_bounds(length, grid.replica.size)[grid.replica.rank : grid.replica.rank + 2])
        super().__init__(grid, length, length, lambda: ids_in(own, length).to(grid.device), nodes)

    def counts(self) -> list[int]:
        return even_counts(self.length, self.group.size)

    @property
    def size(self) -> int:
        return len(self.own)

    def places(self, positions: Tensor) -> Tensor:
        return slots_of(positions, self.length)


def layout_on(grid: Grid, length: int, like: Layout) -> TableLayout:
    """Of a table's rows on a batch's grid. Tables of one length share it, and so combine locally."""
    return grid.memo.get(("table", length, like), lambda: TableLayout(grid, length, like))


def ids_in(slots: range, length: int) -> Tensor:
    return ids_of(torch.arange(slots.start, slots.stop, device="cpu"), length)


class _Round(NamedTuple):
    own: slice
    counts: list[int]
    slots: list[range]  # of each rank


def _rounds(rows: TableLayout, row_bytes: int) -> Iterator[_Round]:
    bounds, count = even_bounds(rows.length, rows.group.size), max(1, -(-rows.length * row_bytes // _ROUND_BYTES))
    for turn in range(count):
        slots = [
            range(start + size * turn // count, start + size * (turn + 1) // count)
            for start, size in zip(bounds, rows.counts(), strict=False)
        ]
        own = slots[rows.group.rank]
        yield _Round(slice(own.start - rows.own.start, own.stop - rows.own.start), list(map(len, slots)), slots)


def _row_bytes(local: Tensor) -> int:
    return local.shape[1:].numel() * local.itemsize


@torch.no_grad()
def gathered(local: Tensor, rows: TableLayout, everywhere: bool) -> Tensor | None:
    """The whole matrix on the host, on rank 0 or on all. Collective, and it needs little more room than that."""
    group, wants = rows.group, everywhere or rows.group.rank == 0
    out = torch.empty((rows.length, *local.shape[1:]), dtype=local.dtype, device="cpu") if wants else None
    for own, counts, slots in _rounds(rows, _row_bytes(local)):
        part = rows.executor.plain(local[own])
        if everywhere:
            arrived = group.all_gather(part, counts)
        else:
            to_first = [counts[group.rank]] + [0] * (group.size - 1)
            arrived = group.all_to_all(part, to_first, counts if wants else [0] * group.size)
        if out is not None:
            out.index_copy_(0, torch.cat([ids_in(run, rows.length) for run in slots]), arrived.cpu())
    return out


@torch.no_grad()
def scatter(whole: Tensor, rows: TableLayout, local: Tensor) -> None:
    """Fill `local` from rank 0's `whole`. Collective."""
    group = rows.group
    for own, counts, slots in _rounds(rows, _row_bytes(local)):
        ids = torch.cat([ids_in(run if group.rank == 0 else range(0), rows.length) for run in slots])
        sent = counts if group.rank == 0 else [0] * group.size
        from_first = [counts[group.rank]] + [0] * (group.size - 1)
        local[own] = group.all_to_all(whole[ids.to(whole.device)].to(local.device), sent, from_first)


@torch.no_grad()
def copy_own(whole: Tensor, rows: TableLayout, local: Tensor) -> None:
    """Fill `local` from this rank's own `whole`."""
    for own, _, slots in _rounds(rows, _row_bytes(local)):
        local[own] = whole[ids_in(slots[rows.group.rank], rows.length).to(whole.device)].to(local.device)
