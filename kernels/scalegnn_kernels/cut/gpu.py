"""Cutting a block in Triton: a program for each chosen row counts its kept entries, and later writes them.

Long rows are split into pieces first, which those kernels take for rows.
"""

import triton
import triton.language as tl
from torch import Tensor

from scalegnn_kernels.gpu.indexing import count_below, for_any_sizes, programs_for

_OPTIONS = {"ENTRIES": 128, "num_warps": 1}
_TILE = 256


def split(indptr: Tensor, rows: Tensor, piece: int, most_pieces: int) -> tuple[Tensor, Tensor, Tensor]:
    firsts = indptr.new_empty(len(rows) + 1)
    _count_pieces[programs_for(len(firsts), _TILE)](indptr, rows, len(rows), piece, firsts, _TILE)
    firsts.cumsum_(0)
    bounds = indptr.new_empty(2 * most_pieces)
    pieces = indptr.new_empty(most_pieces)
    arguments = indptr, rows, len(rows), piece, firsts, bounds, pieces, most_pieces
    _bound_pieces[programs_for(most_pieces, _TILE)](*arguments, _TILE)
    return bounds, pieces, firsts


def count(indptr: Tensor, indices: Tensor, rows: Tensor, table: Tensor, base: int, cols: Tensor) -> Tensor:
    _number_columns[programs_for(len(cols), _TILE)](cols, len(cols), table, base, _TILE)
    lengths = indptr.new_empty(len(rows) + 1)
    _count[(len(rows),)](indptr, indices, rows, table, base, lengths, **_OPTIONS)
    return lengths.cumsum_(0)


def write(
    indptr: Tensor, indices: Tensor, rows: Tensor, table: Tensor, base: int, ends: Tensor, nnz: int
) -> tuple[Tensor, Tensor]:
    kept, entries = table.new_empty(nnz), indptr.new_empty(nnz)
    _write[(len(rows),)](indptr, indices, rows, table, base, ends, kept, entries, **_OPTIONS)
    return kept, entries


@for_any_sizes
def _count_pieces(
    indptr: tl.tensor, rows: tl.tensor, num_rows: tl.int64, piece: tl.int64, counts: tl.tensor, TILE: tl.constexpr
) -> None:
    """After a zero, each row's."""
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    is_row = (at > 0) & (at <= num_rows)
    row = tl.load(rows + at - 1, is_row, 0)
    length = tl.load(indptr + row + 1, is_row, 0) - tl.load(indptr + row, is_row, 0)
    tl.store(counts + at, (length + piece - 1) // piece, at <= num_rows)


@for_any_sizes
def _bound_pieces(
    indptr: tl.tensor,
    rows: tl.tensor,
    num_rows: tl.int64,
    piece: tl.int64,
    firsts: tl.tensor,
    bounds: tl.tensor,
    pieces: tl.tensor,
    most_pieces: tl.int64,
    TILE: tl.constexpr,
) -> None:
    number = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    at = count_below(firsts + 1, num_rows, number + 1)
    is_piece = at < num_rows
    row = tl.load(rows + at, is_piece, 0)
    start = tl.where(is_piece, tl.load(indptr + row) + (number - tl.load(firsts + at)) * piece, 0)
    stop = tl.minimum(start + piece, tl.load(indptr + row + 1, is_piece, 0))
    tl.store(bounds + 2 * number, start, number < most_pieces)
    tl.store(bounds + 2 * number + 1, stop, number < most_pieces)
    tl.store(pieces + number, 2 * number, number < most_pieces)


@for_any_sizes
def _number_columns(cols: tl.tensor, num_cols: tl.int64, table: tl.tensor, base: tl.int64, TILE: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    tl.store(table + tl.load(cols + at, at < num_cols, 0), base + at, at < num_cols)


@for_any_sizes
def _count(
    indptr: tl.tensor,
    indices: tl.tensor,
    rows: tl.tensor,
    table: tl.tensor,
    base: tl.int64,
    lengths: tl.tensor,
    ENTRIES: tl.constexpr,
) -> None:
    row = tl.load(rows + tl.program_id(0))
    start, stop = tl.load(indptr + row), tl.load(indptr + row + 1)
    counts = tl.zeros((ENTRIES,), tl.int64)
    while start < stop:
        counts += (_renumber(indices, table, base, start + tl.arange(0, ENTRIES), stop) >= 0).to(tl.int64)
        start += ENTRIES
    tl.store(lengths + tl.program_id(0) + 1, tl.sum(counts))
    if tl.program_id(0) == 0:
        tl.store(lengths, 0)


@for_any_sizes
def _write(
    indptr: tl.tensor,
    indices: tl.tensor,
    rows: tl.tensor,
    table: tl.tensor,
    base: tl.int64,
    ends: tl.tensor,
    kept: tl.tensor,
    entries: tl.tensor,
    ENTRIES: tl.constexpr,
) -> None:
    row, cursor = tl.load(rows + tl.program_id(0)), tl.load(ends + tl.program_id(0))
    start, stop = tl.load(indptr + row), tl.load(indptr + row + 1)
    while start < stop:
        scanned = start + tl.arange(0, ENTRIES)
        columns = _renumber(indices, table, base, scanned, stop)
        chosen = columns >= 0
        places = cursor + tl.cumsum(chosen.to(tl.int32), 0) - 1
        tl.store(kept + places, columns, chosen)
        tl.store(entries + places, scanned, chosen)
        cursor += tl.sum(chosen.to(tl.int32))
        start += ENTRIES


@triton.jit
def _renumber(indices: tl.tensor, table: tl.tensor, base: tl.tensor, entries: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """The entries' columns in the block, or a negative number."""
    inside = entries < stop
    return tl.load(table + tl.load(indices + entries, inside, 0), inside, -1) - base
