"""Moves a table's rows between slow memory of their owners and the fast memory of the ranks that work on them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import scalegnn_kernels as kernels
from lightning_scalegnn.comm.group import sum_dtype
from lightning_scalegnn.ops.block import Side
from lightning_scalegnn.ops.tiled.tiling import Chunk, Piece, Tiling
from lightning_scalegnn.paging import Paged, backing


class Table:
    """This rank's whole rows.

    Args:
        widths: The columns that each rank along z works on.
        wire: What the rows travel as between ranks, if not as they are.
    """

    def __init__(self, tiling: Tiling, rows: Tensor, widths: list[int], wire: torch.dtype | None = None) -> None:
        self.values, self._offloader, self._z, self._widths = backing(rows), tiling.offloader, tiling.grid.z, widths
        self._wire = (wire if tiling.grid.replica.size > 1 else None) or rows.dtype
        self._is_alone = tiling.grid.replica.size == 1
        self._last: slice | None = None  # the rows that are being summed in place
        self._unwritten: tuple[Any, Tensor] | None = None

    @property
    def width(self) -> int:
        return self._widths[self._z.rank]

    def fetch(self, own: Any) -> Tensor:
        return self._offloader.gather(self.values, own)

    def spread(self, side: Side, rows: Tensor) -> Tensor:
        """From this rank's whole rows to its columns of all the rows of `side`."""
        rows = rows.to(self._wire) if self._z.size * side.axis.size > 1 else rows
        if self._z.size > 1:
            rows = self._z.start_rows_to_columns(rows, side.fibre, self._widths)()
        rows = self._loaded(side).gather(rows)
        return rows.to(self.values.dtype)

    def of_targets(self, chunk: Chunk) -> Tensor:
        return self.spread(chunk.side, self.fetch(chunk.own))

    def sums_for(self, part: Chunk | Piece) -> Tensor:
        """Where to add up this rank's columns for `part`: in the table itself if it can be, and else from zero."""
        dtype, own = sum_dtype(self.values.dtype), self._last if part.own is None else part.own
        is_mapped = self._is_alone and self.values.device == self._offloader.device
        if is_mapped and isinstance(own, slice) and dtype == self.values.dtype:
            self._last = own
            return self.values[own].zero_() if isinstance(part, Chunk) else self.values[own]
        self._last = None
        return kernels.empty((sum(part.side.counts), self.width), dtype, self._offloader.device).zero_()

    def write(self, chunk: Chunk, columns: Tensor, is_summed: bool = False) -> None:
        """`is_summed`: the ranks along the chunk's side have added up their columns already."""
        if self._last is not None:
            return self._offloader.release(self.values)
        self._offloader.put(
            self.values, chunk.own, self._collect(None if is_summed else chunk.side, chunk.side, columns)
        )

    def add(self, piece: Piece, columns: Tensor) -> None:
        """The sums for a piece that the next chunk shares wait for those of that chunk."""
        if self._last is not None:
            return self._offloader.release(self.values)
        rows = self._collect(piece.side, piece.side, columns)
        if piece.own is None:
            assert self._unwritten is not None
            self._unwritten[1].add_(rows)
        elif len(rows):
            self._flush()
            self._unwritten = piece.own, rows

    def result(self) -> Tensor:
        self._flush()
        self._offloader.flush(self.values)
        self._offloader.make_room()
        return Paged(self.values, self._offloader)

    def _flush(self) -> None:
        if self._unwritten is not None:
            self._offloader.put(self.values, *self._unwritten, add=True)
        self._unwritten = None

    def _collect(self, summed_over: Side | None, side: Side, columns: Tensor) -> Tensor:
        dtype = columns.dtype
        if summed_over is not None and side.axis.size > 1:
            columns = self._loaded(side).start_reduce(columns.to(self._wire), dtype)()
        if self._z.size > 1:
            columns = self._z.start_columns_to_rows(columns.to(self._wire), side.fibre, self._widths)()
        return columns.to(dtype)

    def _loaded(self, side: Side) -> Side:
        return (
            side
            if side.served is None
            else replace(side, served=(self._offloader.load(side.served[0]), side.served[1]))
        )


def passing_by(tiling: Tiling, what: str, tables: Sequence[Table]) -> Iterator[list[Tensor]]:
    """For each piece of each chunk, this rank's columns of its rows in these tables. Collective."""
    offloader = tiling.offloader
    held: list[Tensor] = []

    def fetch(piece: Piece) -> tuple[Piece, list[Tensor] | None]:
        return piece, None if piece.own is None else [table.fetch(piece.own) for table in tables]

    for piece, rows in offloader.visits(what, tiling.pieces, fetch):
        if rows is None:
            rows = held
        elif len(rows[0]):
            held = rows
            offloader.moved["source rows"] += len(rows[0])
        yield [table.spread(piece.side, part) for table, part in zip(tables, rows, strict=True)]
        offloader.release(piece.own if isinstance(piece.own, Tensor) else None, *(table.values for table in tables))
