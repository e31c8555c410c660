"""The sparse product in Triton: a program for each row and slice of the columns.

The entries are also cut into chunks of equal size. A first kernel sums each chunk that lies inside one row, and that
row's program adds those sums in place of their entries. So a hub is shared among many programs, with no atomics, a
fixed order of addition, and nothing for the host to read.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_CHUNK = 512
_MAX_COLUMNS = 128
_TILE = 1024


def multiply(
    dense: Tensor, indptr: Tensor, indices: Tensor, values: Tensor | None, rows: Tensor | None, live: Tensor | None
) -> Tensor:
    num_rows, width, chunks = len(indptr) - 1, dense.shape[1], len(indices) // _CHUNK
    columns = min(_MAX_COLUMNS, triton.next_power_of_2(width))
    slices = triton.cdiv(width, columns)
    options = {"CHUNK": _CHUNK, "ENTRIES": min(64, _TILE // columns), "COLUMNS": columns, "num_warps": 2}
    sums = dense.new_empty((max(1, chunks), width), dtype=torch.float32)
    out = dense.new_empty(num_rows if rows is None else len(rows), width)
    values, rows = (None if vector is None else vector.contiguous() for vector in (values, rows))
    operands = indptr, indices, values, live, dense.contiguous(), sums
    if chunks:
        _sum_chunks[chunks, slices](*operands, num_rows, width, **options)
    _sum_rows[len(out), slices](*operands, rows, out, width, **options)
    return out


def entry_dots(left: Tensor, right: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    out, width = left.new_empty(len(rows), dtype=torch.float32), left.shape[1]
    tile = min(_MAX_COLUMNS, triton.next_power_of_2(width))
    entries = min(128, 4 * _TILE // tile)
    operands = left.contiguous(), right.contiguous(), rows, columns, out, len(out), width
    _entry_dots[(triton.cdiv(len(out), entries),)](*operands, ENTRIES=entries, COLUMNS=tile)
    return out


@triton.jit(do_not_specialize=["nnz"])
def _entry_dots(
    left: tl.tensor,
    right: tl.tensor,
    rows: tl.tensor,
    indices: tl.tensor,
    out: tl.tensor,
    nnz: tl.int64,
    width: tl.tensor,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    entries = tl.program_id(0).to(tl.int64) * ENTRIES + tl.arange(0, ENTRIES)
    targets, sources = tl.load(rows + entries, entries < nnz, 0), tl.load(indices + entries, entries < nnz, 0)
    total, done = tl.zeros((ENTRIES, COLUMNS), tl.float32), 0
    while done < width:
        columns = done + tl.arange(0, COLUMNS)[None, :]
        inside = (entries < nnz)[:, None] & (columns < width)
        of_targets = tl.load(left + targets[:, None] * width + columns, inside, 0.0).to(tl.float32)
        total += of_targets * tl.load(right + sources.to(tl.int64)[:, None] * width + columns, inside, 0.0).to(
            tl.float32
        )
        done += COLUMNS
    tl.store(out + entries, tl.sum(total, 1), entries < nnz)


@triton.jit(do_not_specialize=["num_rows"])
def _sum_chunks(
    indptr: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    live: tl.tensor,
    dense: tl.tensor,
    sums: tl.tensor,
    num_rows: tl.int64,
    width: tl.tensor,
    CHUNK: tl.constexpr,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    chunk = tl.program_id(0).to(tl.int64)
    start = chunk * CHUNK
    if tl.load(indptr + row_of(indptr, num_rows, start) + 1) >= start + CHUNK:
        columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        total = tl.zeros((ENTRIES, COLUMNS), tl.float32)
        total = _add_entries(total, indices, values, live, dense, start, start + CHUNK, columns, width)
        tl.store(sums + chunk * width + columns, tl.sum(total, 0), columns < width)


@triton.jit
def row_of(indptr: tl.tensor, num_rows: tl.tensor, entry: tl.tensor) -> tl.tensor:
    low, high = tl.zeros_like(entry), num_rows.to(tl.int64)
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(indptr + middle) <= entry
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low


@triton.jit
def _sum_rows(
    indptr: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    live: tl.tensor,
    dense: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    CHUNK: tl.constexpr,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    row = program if rows is None else tl.load(rows + program)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    start, stop = tl.load(indptr + row), tl.load(indptr + row + 1)
    first, last = (start + CHUNK - 1) // CHUNK, stop // CHUNK
    total = tl.zeros((ENTRIES, COLUMNS), tl.float32)
    if first < last:
        total = _add_entries(total, indices, values, live, dense, start, first * CHUNK, columns, width)
        total = _add_entries(total, None, None, None, sums, first, last, columns, width)
        start = last * CHUNK
    total = _add_entries(total, indices, values, live, dense, start, stop, columns, width)
    tl.store(out + program * width + columns, tl.sum(total, 0), columns < width)


@triton.jit
def _add_entries(
    total: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    live: tl.tensor,
    dense: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:
    """Add a range of entries to the rows of `total`, in turn. Without `indices`, an entry's position is its column."""
    while start < stop:
        entries = start + tl.arange(0, total.shape[0])
        inside = entries < stop
        sources = entries if indices is None else tl.load(indices + entries, inside, 0).to(tl.int64)
        if live is not None:
            inside &= tl.load(live + sources, inside, 0) != 0
        mask = inside[:, None] & (columns < width)[None, :]
        rows = tl.load(dense + sources[:, None] * width + columns[None, :], mask, 0.0).to(tl.float32)
        if values is not None:
            rows *= tl.load(values + entries, inside, 0.0)[:, None]
        total += rows
        start += total.shape[0]
    return total
