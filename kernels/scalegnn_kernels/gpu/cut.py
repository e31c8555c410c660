"""Cutting a block in Triton: a program for each chosen row counts its kept entries, and later writes them."""

import triton
import triton.language as tl
from torch import Tensor

_OPTIONS = {"ENTRIES": 128, "num_warps": 1}


def cut(
    indptr: Tensor, indices: Tensor, rows: Tensor, positions: Tensor, with_entries: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    ends = indptr.new_zeros(len(rows) + 1)
    _count[(len(rows),)](indptr, indices, rows, positions, ends, **_OPTIONS)
    ends.cumsum_(0)
    nnz = int(ends[-1])  # the host has to wait, to learn the size of the result
    kept, entries = positions.new_empty(nnz), indptr.new_empty(nnz) if with_entries else None
    if nnz:
        _write[(len(rows),)](indptr, indices, rows, positions, ends, kept, entries, **_OPTIONS)
    return ends, kept, entries


@triton.jit
def _count(
    indptr: tl.tensor,
    indices: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    lengths: tl.tensor,
    ENTRIES: tl.constexpr,
) -> None:
    row = tl.load(rows + tl.program_id(0))
    start, stop = tl.load(indptr + row), tl.load(indptr + row + 1)
    counts = tl.zeros((ENTRIES,), tl.int64)
    while start < stop:
        counts += (_renumber(indices, positions, start + tl.arange(0, ENTRIES), stop) >= 0).to(tl.int64)
        start += ENTRIES
    tl.store(lengths + tl.program_id(0) + 1, tl.sum(counts))


@triton.jit
def _write(
    indptr: tl.tensor,
    indices: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    ends: tl.tensor,
    kept: tl.tensor,
    entries: tl.tensor,
    ENTRIES: tl.constexpr,
) -> None:
    row, cursor = tl.load(rows + tl.program_id(0)), tl.load(ends + tl.program_id(0))
    start, stop = tl.load(indptr + row), tl.load(indptr + row + 1)
    while start < stop:
        scanned = start + tl.arange(0, ENTRIES)
        columns = _renumber(indices, positions, scanned, stop)
        chosen = columns >= 0
        places = cursor + tl.cumsum(chosen.to(tl.int32), 0) - 1
        tl.store(kept + places, columns, chosen)
        if entries is not None:
            tl.store(entries + places, scanned, chosen)
        cursor += tl.sum(chosen.to(tl.int32))
        start += ENTRIES


@triton.jit
def _renumber(indices: tl.tensor, positions: tl.tensor, entries: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """The entries' columns in the block, or -1."""
    inside = entries < stop
    return tl.load(positions + tl.load(indices + entries, inside, 0), inside, -1)
