"""A block cut into tiles: the entries between some of a chunk's targets and one piece of its sources.

A target's entries may lie in many tiles, so a hub needs no more memory than any other node.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lightning_scalegnn.ops.block import Block, Side
from lightning_scalegnn.ops.tiled.chunking import chunks_of_targets
from lightning_scalegnn.ops.tiled.pieces import Delivery, deliveries
from lightning_scalegnn.paging import Offloader
from lightning_scalegnn.paging.offloader import PIECE, TARGETS, Rows
from scalegnn_kernels import Csr
from scalegnn_kernels.csr import Pattern
from scalegnn_kernels.jit import index_dtype
from scalegnn_kernels.rows import row_indices

_SORTING_BYTES = 56  # what an entry takes while it is sorted into its tile
_LEAST_ENTRIES = 16


@dataclass(eq=False)
class Tile:
    """Only its rows that have entries. The arrays are on the host."""

    offloader: Offloader
    shape: tuple[int, int]
    rows: Tensor
    indptr: Tensor
    indices: Tensor
    entries: Tensor  # their positions in the block

    @classmethod
    def of(cls, offloader: Offloader, shape: tuple[int, int], rows: Tensor, columns: Tensor, entries: Tensor) -> "Tile":
        """From coordinates whose rows ascend."""
        rows, lengths = rows.unique_consecutive(return_counts=True)
        arrays = rows.int(), torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]), columns.int(), entries
        return cls(offloader, shape, *map(offloader.stow, arrays))

    @cached_property
    def transposed(self) -> "Tile":
        rows = self.rows[row_indices(self.indptr, len(self.indices))]
        matrix, order = Csr.from_coo(self.indices, rows, self.shape[::-1])
        tile = Tile.of(self.offloader, matrix.shape, matrix.row_indices(), matrix.indices, self.entries[order])
        self.offloader.release(self.rows, self.indptr, self.indices, self.entries)
        return tile

    def load(self, values: Tensor | None = None) -> tuple[Tensor, Csr]:
        load = self.offloader.load
        pattern = Pattern(load(self.indptr), load(self.indices), self.shape[1])
        return load(self.rows), pattern.matrix(None if values is None else load(values))


class Piece(NamedTuple):
    own: Rows | None  # what this rank fetches for it; `None` for the rows that it still holds
    side: Side
    tiles: list[Tile]


class TargetChunk(NamedTuple):
    own: Rows  # this rank's targets
    side: Side
    pieces: list[Piece]


class Tiling:
    """Building it is collective.

    Args:
        row_bytes: What the work holds of a whole row, be it a source or a target.
        entry_bytes: What it holds of an entry, beside its column and value.
    """

    def __init__(self, block: Block, row_bytes: int, entry_bytes: int) -> None:
        assert block.grid.offloader is not None
        self.grid, self.offloader = block.grid, block.grid.offloader
        self.row_bytes, self.entry_bytes = row_bytes, entry_bytes
        self.num_targets, self.num_sources = (side.fibre[self.grid.z.rank] for side in (block.targets, block.sources))
        sorting_bytes = _SORTING_BYTES + entry_bytes
        self.most_entries = max(_LEAST_ENTRIES, int(2 * PIECE * self.offloader.budget / sorting_bytes))  # of a tile
        self._held = torch.empty(0, dtype=torch.long, device="cpu")
        self._values: WeakKeyDictionary[Csr, dict[Tile, Tensor]] = WeakKeyDictionary()
        targets, self._sources = self._limit(TARGETS, block.targets), self._limit(PIECE, block.sources)
        self.offloader.make_room()
        with self.offloader.streaming():
            chunks = chunks_of_targets(block, targets)
            pairs = zip(chunks, deliveries(block, chunks, self._sources), strict=True)
            self.chunks = [self._chunk(block, *pair) for pair in pairs]
        self.pieces = [piece for chunk in self.chunks for piece in chunk.pieces]

    @staticmethod
    def of(block: Block, row_bytes: int, entry_bytes: int = 0) -> "Tiling":
        """One made for somewhat wider rows serves too, which spares slow memory a copy of the edges."""
        known = block.tilings.setdefault(block.matrix.pattern, [])
        for tiling in known:
            if row_bytes <= tiling.row_bytes <= 2 * row_bytes and entry_bytes <= tiling.entry_bytes:
                return tiling
        known.append(Tiling(block, row_bytes, entry_bytes))
        return known[-1]

    def values(self, matrix: Csr, tiles: Iterable[Tile]) -> dict[Tile, Tensor]:
        """The matrix's values in these tiles, or transposed tiles, and in any that were asked for before."""
        known = self._values.setdefault(matrix, {})
        for tile in tiles:
            if matrix.values is not None and tile not in known:
                known[tile] = self.offloader.stow(self.offloader.gather(matrix.values.detach(), tile.entries).cpu())
                self.offloader.release(tile.entries)
        self.offloader.make_room()
        return known

    def _limit(self, share: float, side: Side) -> int:
        """The rows of one rank that fit in this share, with their copies that leave and arrive."""
        copies = 1 + 1.5 * side.axis.size * (side.axis.size > 1) + (self.grid.z.size > 1)
        return max(1, int(share * self.offloader.budget / (copies * self.row_bytes)))

    def _chunk(self, block: Block, rows: Tensor, arriving: list[Delivery]) -> TargetChunk:
        targets, k = block.targets, self.grid.z.rank
        runs, parts = [0, *accumulate(targets.counts)], list(accumulate(targets.fibre, initial=targets.start))
        run_starts, part_starts = (torch.searchsorted(rows, rows.new_tensor(bounds)) for bounds in (runs, parts))
        side = Side(targets.axis, run_starts.diff().tolist(), part_starts.diff().tolist())
        pieces = [self._piece(delivery) for delivery in arriving]
        for number, tile in self._tiles(block.matrix, rows, [delivery.columns for delivery in arriving]):
            pieces[number].tiles.append(tile)
        return TargetChunk(self._rows(rows[part_starts[k] : part_starts[k + 1]] - parts[k]), side, pieces)

    def _piece(self, delivery: Delivery) -> Piece:
        own, side, _ = delivery
        if side.served is not None:
            side = replace(side, served=(self.offloader.stow(side.served[0].clone()), side.served[1]))
        if len(own) and torch.equal(own, self._held):
            return Piece(None, side, [])
        self._held = own if len(own) else self._held
        return Piece(self._rows(own), side, [])

    def _rows(self, rows: Tensor) -> Rows:
        first, last = (int(rows[0]), int(rows[-1])) if len(rows) else (0, -1)
        return slice(first, last + 1) if last + 1 - first == len(rows) else self.offloader.stow(rows.clone())

    def _tiles(self, matrix: Csr, rows: Tensor, columns: list[Tensor]) -> Iterator[tuple[int, Tile]]:
        piece_of, position = (torch.empty(matrix.num_cols, dtype=torch.int32, device="cpu") for _ in range(2))
        for number, ids in enumerate(columns):
            piece_of[ids], position[ids] = number, torch.arange(len(ids), dtype=torch.int32, device="cpu")
        for local_rows, entries in self._bands(matrix, rows):
            named = matrix.indices.index_select(0, entries)
            shape = len(columns), max(map(len, columns))
            by_piece, order = Csr.from_coo(piece_of.index_select(0, named), position.index_select(0, named), shape)
            for number, (start, end) in enumerate(pairwise(by_piece.indptr.tolist())):
                if start < end:
                    at, shape = order[start:end], (len(rows), len(columns[number]))
                    coordinates = local_rows.index_select(0, at), by_piece.indices[start:end].clone()
                    yield number, Tile.of(self.offloader, shape, *coordinates, entries.index_select(0, at))

    def _bands(self, matrix: Csr, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The entries of these rows, a bounded number at a time, each with its row's position in `rows`."""
        starts = matrix.indptr[rows]
        indptr = torch.cat([starts.new_zeros(1), (matrix.indptr[rows + 1] - starts).cumsum(0)])
        start, total = 0, int(indptr[-1])
        while start < total:
            first = int(torch.searchsorted(indptr, start, right=True)) - 1
            last = min(first + self._sources * self.grid.z.size, len(rows))
            end = min(start + self.most_entries, int(indptr[last]))
            local = row_indices(indptr[first : last + 1].clamp(start, end) - start, end - start)
            entries = (starts - indptr[:-1])[first:last].index_select(0, local)
            entries += torch.arange(start, end, device="cpu")
            yield local.add_(first).int(), entries.to(index_dtype(matrix.nnz))
            start = end
