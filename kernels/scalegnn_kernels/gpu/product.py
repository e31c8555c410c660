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


def multiply(dense: Tensor, indptr: Tensor, indices: Tensor, values: Tensor | None) -> Tensor:
    num_rows, width, chunks = len(indptr) - 1, dense.shape[1], len(indices) // _CHUNK
    columns = min(_MAX_COLUMNS, triton.next_power_of_2(width))
    slices = triton.cdiv(width, columns)
    options = {"CHUNK": _CHUNK, "ENTRIES": min(64, _TILE // columns), "COLUMNS": columns, "num_warps": 2}
    sums, out = dense.new_empty((max(1, chunks), width), dtype=torch.float32), dense.new_empty(num_rows, width)
    operands = (indptr, indices, None if values is None else values.contiguous(), dense.contiguous(), sums)
    if chunks:
        _sum_chunks[chunks, slices](*operands, num_rows, width, **options)
    _sum_rows[num_rows, slices](*operands, out, width, **options)
    return out


@triton.jit(do_not_specialize=["num_rows"])
def _sum_chunks(
    indptr: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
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
        total = _add_entries(total, indices, values, dense, start, start + CHUNK, columns, width)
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
    dense: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    CHUNK: tl.constexpr,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    start, stop = tl.load(indptr + row), tl.load(indptr + row + 1)
    first, last = (start + CHUNK - 1) // CHUNK, stop // CHUNK
    total = tl.zeros((ENTRIES, COLUMNS), tl.float32)
    if first < last:
        total = _add_entries(total, indices, values, dense, start, first * CHUNK, columns, width)
        total = _add_entries(total, None, None, sums, first, last, columns, width)
        start = last * CHUNK
    total = _add_entries(total, indices, values, dense, start, stop, columns, width)
    tl.store(out + row * width + columns, tl.sum(total, 0), columns < width)


@triton.jit
def _add_entries(
    total: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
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
        mask = inside[:, None] & (columns < width)[None, :]
        rows = tl.load(dense + sources[:, None] * width + columns[None, :], mask, 0.0).to(tl.float32)
        if values is not None:
            rows *= tl.load(values + entries, inside, 0.0)[:, None]
        total += rows
        start += total.shape[0]
    return total
