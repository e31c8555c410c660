"""How a kernel's work is dealt to programs: a warp serves one row or several, and its lanes lie along the columns."""

import functools
import math
from typing import NamedTuple

import torch

LANES = 64 if torch.version.hip else 32
_LOAD_BYTES = 16  # the widest that a lane can load at once
# A wider row does not fit into one warp's registers.
_MOST_COLUMNS = 512
_CHUNK = 128
_LARGEST_CHUNK = 512


class WarpTile(NamedTuple):
    """A kernel's shape, for rows of any width."""

    warps: int = 1  # in a program
    loads: int = 1  # of 16 bytes, that a lane has of each row
    entries: int = 4  # of each row, that are loaded before the first is needed
    split_from: int = 512  # A matrix with fewer entries is not worth the launch that splits its hubs.

    def __str__(self) -> str:
        return f"warps={self.warps} loads={self.loads} entries={self.entries}"


class Extent(NamedTuple):
    """What a tile comes to at one width. All are powers of two."""

    rows: int
    columns: int
    entries: int
    warps: int


# The first serves wherever nothing is timed.
TILES = (WarpTile(), WarpTile(entries=8), WarpTile(loads=2, entries=2), WarpTile(warps=4))


@functools.cache
def of_slices(tile: WarpTile, width: int, itemsize: int) -> Extent:
    """For a kernel that treats each column by itself, so that programs may share a wide row."""
    elements = _elements_of_a_warp(tile, itemsize)
    columns = min(padded(width), elements)
    rows = min(elements // columns, _most_rows(width, itemsize))
    return Extent(rows * tile.warps, columns, tile.entries, tile.warps)


@functools.cache
def of_whole_rows(tile: WarpTile, width: int, itemsize: int) -> Extent:
    """For a kernel that sums along a row. No sum crosses warps, unless a row is too wide for one."""
    elements = _elements_of_a_warp(tile, itemsize)
    columns = padded(width)
    if columns > elements:
        entries = max(1, tile.entries * elements // columns)
        return Extent(1, columns, entries, max(1, columns // _MOST_COLUMNS))
    rows = min(elements // columns, _most_rows(width, itemsize))
    # Triton lays a second warp beside the first if one load does not cover a row, or if there are too few rows.
    in_a_load = min(width & -width, _LOAD_BYTES // itemsize)
    warps = tile.warps if columns <= LANES * in_a_load <= rows * columns else 1
    return Extent(rows * warps, columns, tile.entries, warps)


def stacked(extent: Extent, times: int) -> Extent:
    """For a dense kernel, which has no entries: up to so many times the rows, so that as many loads are under way."""
    rows = min(extent.rows * max(1, times), extent.warps * LANES // 2)
    return extent._replace(rows=max(extent.rows, rows))


def for_chunks(tile: WarpTile) -> WarpTile:
    """For the launch that serves a hub's chunks. Its lanes pass numbers on, which takes a barrier in a larger tile."""
    return WarpTile(entries=tile.entries * tile.loads)


def chunk_for(tile: WarpTile, width: int, entries: int) -> int:
    """How many of a hub's entries one warp takes, in a matrix with so many. It is a power of two.

    The root makes the longest wait the shortest. Beyond `_CHUNK` it grows only with the width, since each chunk's
    result takes a row of memory.
    """
    if entries < tile.split_from:
        return padded(tile.split_from)
    return min(padded(math.isqrt(entries)), max(padded(width), _CHUNK), _LARGEST_CHUNK)


def padded(width: int) -> int:
    return 1 << (width - 1).bit_length()


def count_blocks(length: int, size: int) -> int:
    return -(-length // size)


def _most_rows(width: int, itemsize: int) -> int:
    """Of a warp. Given a row for each lane, Triton loads each row's numbers in that lane alone, and passes them on."""
    lane_has_row = width == padded(width) and width * itemsize <= _LOAD_BYTES
    return LANES if lane_has_row else LANES // 2


def _elements_of_a_warp(tile: WarpTile, itemsize: int) -> int:
    return LANES * tile.loads * _LOAD_BYTES // itemsize
