"""Cutting a block in Triton: a program for each chosen row counts its kept entries, and later writes them."""

import triton
import triton.language as tl
from torch import Tensor

_OPTIONS = {"ENTRIES": 128, "num_warps": 1}


def count(indptr: Tensor, indices: Tensor, rows: Tensor, table: Tensor, base: int) -> Tensor:
    lengths = indptr.new_empty(len(rows) + 1)
    _count[(len(rows),)](indptr, indices, rows, table, base, lengths, **_OPTIONS)
    return lengths.cumsum_(0)


def write(
    indptr: Tensor, indices: Tensor, rows: Tensor, table: Tensor, base: int, ends: Tensor, nnz: int
) -> tuple[Tensor, Tensor]:
    kept, entries = table.new_empty(nnz), indptr.new_empty(nnz)
    _write[(len(rows),)](indptr, indices, rows, table, base, ends, kept, entries, **_OPTIONS)
    return kept, entries


@triton.jit(do_not_specialize=["base"])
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


@triton.jit(do_not_specialize=["base"])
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
