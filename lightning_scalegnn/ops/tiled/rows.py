"""Moves rows between the slow memory of their owners and the fast memory of the ranks that work on them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

import scalegnn_kernels as kernels
from lightning_scalegnn.comm import sum_dtype
from lightning_scalegnn.ops.block import Side
from lightning_scalegnn.ops.exchange import Exchange, finish
from lightning_scalegnn.ops.tiled.tiling import Piece, TargetChunk, Tiling
from lightning_scalegnn.paging import Paged, backing
from lightning_scalegnn.paging.offloader import Rows


class TiledRows:
    """This rank's whole rows of an operand or a result.

    Args:
        widths: The columns that each rank along z works on.
        wire: What the rows travel as between ranks, if not as they are.
    """

    def __init__(self, tiling: Tiling, rows: Tensor, widths: list[int], wire: torch.dtype | None = None) -> None:
        self.values, self._offloader, self._z, self._widths = backing(rows), tiling.offloader, tiling.grid.z, widths
        self._wire, self._is_alone = wire or rows.dtype, tiling.grid.replica.size == 1
        self._last: slice | None = None  # the rows that are being summed in place
        self._unwritten: tuple[Rows, Tensor] | None = None

    def fetch(self, own: Rows) -> Tensor:
        return self._offloader.gather(self.values, own)

    def spread(self, side: Side, rows: Tensor) -> Tensor:
        return finish(self._exchange(side).spread(rows)).to(self.values.dtype)

    def of_targets(self, chunk: TargetChunk) -> Tensor:
        return self.spread(chunk.side, self.fetch(chunk.own))

    def sums_for(self, part: TargetChunk | Piece) -> Tensor:
        """Where to add up this rank's columns for `part`: in place if that can be, and else from zero."""
        dtype, own = sum_dtype(self.values.dtype), self._last if part.own is None else part.own
        is_mapped = self._is_alone and self.values.device == self._offloader.device
        if is_mapped and isinstance(own, slice) and dtype == self.values.dtype:
            self._last = own
            return self.values[own].zero_() if isinstance(part, TargetChunk) else self.values[own]
        self._last = None
        return kernels.empty((sum(part.side.counts), self._widths[self._z.rank]), dtype, self._offloader.device).zero_()

    def write(self, chunk: TargetChunk, columns: Tensor, is_summed: bool = False) -> None:
        """`is_summed`: the ranks along the chunk's side have added up their columns already."""
        if self._last is not None:
            return self._offloader.release(self.values)
        rows = finish(self._exchange(chunk.side).collect(columns, columns.dtype, is_summed))
        self._offloader.put(self.values, chunk.own, rows)

    def add(self, piece: Piece, columns: Tensor) -> None:
        """The sums for a piece that the next chunk shares wait for those of that chunk."""
        if self._last is not None:
            return self._offloader.release(self.values)
        rows = finish(self._exchange(piece.side).collect(columns, columns.dtype))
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

    def _exchange(self, side: Side) -> Exchange:
        if side.served is not None:
            side = replace(side, served=(self._offloader.load(side.served[0]), side.served[1]))
        return Exchange(self._z, side, self._widths, self._wire)


def passing_by(tiling: Tiling, what: str, operands: Sequence[TiledRows]) -> Iterator[list[Tensor]]:
    """For each piece of each chunk, this rank's columns of its rows in these operands. Collective."""
    offloader = tiling.offloader
    held: list[Tensor] = []

    def fetch(piece: Piece) -> tuple[Piece, list[Tensor] | None]:
        return piece, None if piece.own is None else [operand.fetch(piece.own) for operand in operands]

    for piece, rows in offloader.visits(what, tiling.pieces, fetch):
        if rows is None:
            rows = held
        elif len(rows[0]):
            held = rows
            offloader.moved["source rows"] += len(rows[0])
        yield [operand.spread(piece.side, part) for operand, part in zip(operands, rows, strict=True)]
        own = piece.own if isinstance(piece.own, Tensor) else None
        offloader.release(own, *(operand.values for operand in operands))
