"""Multiplies the tiles of one piece: one after another, or several at once in panels that stay in the cache."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import scalegnn_kernels as kernels
from lightning_scalegnn.ops.tiled.tiling import Piece, Tile, Tiling
from scalegnn_kernels import Csr
from scalegnn_kernels.product import panels


class _Stack(NamedTuple):
    """Tiles of one piece that together are no larger than a tile may be."""

    tiles: list[Tile]
    in_panels: bool


class PieceProducts:
    """A matrix, or its transpose, times dense rows of this `width` and `dtype`, piece by piece."""

    def __init__(self, tiling: Tiling, matrix: Csr, width: int, dtype: torch.dtype, transposed: bool) -> None:
        self._tiling = tiling
        self._width = width
        self._dtype = dtype
        self._transposed = transposed
        # Transposing a tile and collecting its values take room, so they come before any rows are loaded.
        tiles = (tile for piece in tiling.pieces for stack in self._stacks(piece) for tile in stack.tiles)
        self._values = tiling.values(matrix, tiles)

    def add(self, sums: Tensor, piece: Piece, dense: Tensor) -> None:
        """Add the product of the piece's tiles and `dense` to `sums`."""
        for stack in self._stacks(piece):
            if not stack.in_panels:
                for _, rows, matrix in loaded_tiles(self._tiling, stack.tiles, self._values):
                    kernels.add_product(sums, rows, matrix, dense)
                continue
            add_product = panels.add_transposed_product if self._transposed else panels.add_product
            add_product(sums, [tile.load(self._values.get(tile)) for tile in stack.tiles], dense)
            for tile in stack.tiles:
                _release(tile, self._values)

    def _stacks(self, piece: Piece) -> Iterator[_Stack]:
        """Panels use a tile as it is in both directions. Whole rows need its transpose for the transposed product."""
        for tiles in _runs(piece.tiles, self._tiling.most_entries):
            entries = sum(len(tile.indices) for tile in tiles)
            if panels.pays(tiles[0].shape[1], entries, self._width, self._dtype, self._tiling.offloader.device):
                yield _Stack(tiles, in_panels=True)
            elif self._transposed:
                yield _Stack([tile.transposed for tile in tiles], in_panels=False)
            else:
                yield _Stack(tiles, in_panels=False)


def loaded_tiles(tiling: Tiling, tiles: list[Tile], values: dict[Tile, Tensor]) -> Iterator[tuple[Tile, Tensor, Csr]]:
    """Each tile, with its rows and its matrix in fast memory."""
    for visit in tiling.offloader.visits("Edges", tiles, lambda tile: (tile, *tile.load(values.get(tile)))):
        yield visit
        _release(visit[0], values)


def _release(tile: Tile, values: dict[Tile, Tensor]) -> None:
    tile.offloader.release(tile.rows, tile.indptr, tile.indices, tile.entries, values.get(tile))


def _runs(tiles: Sequence[Tile], most_entries: int) -> Iterator[list[Tile]]:
    run: list[Tile] = []
    entries = 0
    for tile in tiles:
        if run and entries + len(tile.indices) > most_entries:
            yield run
            run = []
            entries = 0
        run.append(tile)
        entries += len(tile.indices)
    if run:
        yield run
