"""GCN's normalisation in Triton: a program has a few rows, and walks along all of them at once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from scalegnn_kernels.gpu.indexing import count_below, for_any_sizes, programs_for
from scalegnn_kernels.normalising import Loops

_OPTIONS = {"ROWS": 8, "ENTRIES": 32, "num_warps": 2}
_TILE = 256


def degrees(indptr: Tensor, indices: Tensor, values: Tensor | None, loops: Loops) -> tuple[Tensor, Tensor]:
    num_rows = len(indptr) - 1
    sums, weights = (indptr.new_empty(length, dtype=torch.float32) for length in (num_rows, loops.count))
    values = None if values is None else values.contiguous()
    _degrees[_programs(num_rows)](indptr, indices, values, sums, weights, num_rows, *loops, **_OPTIONS)
    return sums, weights


def normalise(
    indptr: Tensor,
    indices: Tensor,
    values: Tensor | None,
    loops: Loops,
    weights: Tensor | None,
    rows: Tensor | None,
    cols: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    num_rows, nnz = len(indptr) - 1, len(indices) + loops.count
    outputs = indptr.new_empty(num_rows + 1), indices.new_empty(nnz), indptr.new_empty(nnz, dtype=torch.float32)
    vectors = (None if vector is None else vector.contiguous() for vector in (values, weights, rows, cols))
    _normalise[_programs(num_rows)](indptr, indices, *vectors, *outputs, num_rows, *loops, **_OPTIONS)
    return outputs


def shares(indptr: Tensor, rows: Tensor | None, nnz: int) -> Tensor:
    out = indptr.new_empty(nnz, dtype=torch.float32)
    _shares[programs_for(nnz, _TILE)](indptr, len(indptr) - 1, rows, out, nnz, _TILE)
    return out


def _programs(num_rows: int) -> tuple[int]:
    return (triton.cdiv(num_rows, _OPTIONS["ROWS"]),)


@for_any_sizes
def _degrees(
    indptr: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    sums: tl.tensor,
    weights: tl.tensor,
    num_rows: tl.int64,
    first_row: tl.int64,
    first_col: tl.int64,
    count: tl.int64,
    weight: tl.float32,
    REPLACE: tl.constexpr,
    ROWS: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    start, stop = tl.load(indptr + rows, rows < num_rows, 0), tl.load(indptr + rows + 1, rows < num_rows, 0)
    nodes = rows - first_row
    has_loop = (nodes >= 0) & (nodes < count)
    total, own = (stop - start).to(tl.float32), tl.zeros((ROWS,), tl.float32) + weight
    if values is not None or REPLACE:
        terms, last = tl.zeros((ROWS, ENTRIES), tl.float32), tl.full((ROWS, ENTRIES), -1, tl.int64)
        done, longest = tl.zeros((), tl.int64), tl.max(stop - start)
        while done < longest:
            entries = (start + done)[:, None] + tl.arange(0, ENTRIES)[None, :]
            inside = entries < stop[:, None]
            if REPLACE:
                is_loop = has_loop[:, None] & (tl.load(indices + entries, inside, -1) == (nodes + first_col)[:, None])
                last, inside = tl.where(is_loop, entries, last), inside & ~is_loop
            terms += inside.to(tl.float32) if values is None else tl.load(values + entries, inside, 0.0)
            done += ENTRIES
        total, loop = tl.sum(terms, 1), tl.max(last, 1)
        own = tl.where(loop >= 0, 1.0 if values is None else tl.load(values + loop, loop >= 0, 0.0), own)
    tl.store(sums + rows, total + tl.where(has_loop, own, 0.0), rows < num_rows)
    tl.store(weights + nodes, own, has_loop)


@for_any_sizes
def _normalise(
    indptr: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    weights: tl.tensor,
    row_degrees: tl.tensor,
    col_degrees: tl.tensor,
    new_indptr: tl.tensor,
    new_indices: tl.tensor,
    new_values: tl.tensor,
    num_rows: tl.int64,
    first_row: tl.int64,
    first_col: tl.int64,
    count: tl.int64,
    weight: tl.float32,
    REPLACE: tl.constexpr,
    ROWS: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    start, stop = tl.load(indptr + rows, rows < num_rows, 0), tl.load(indptr + rows + 1, rows < num_rows, 0)
    nodes = rows - first_row
    has_loop, earlier_loops = (nodes >= 0) & (nodes < count), tl.minimum(tl.maximum(nodes, 0), count)
    end = stop + has_loop.to(tl.int64)  # A new loop is the entry after a row's own.
    tl.store(new_indptr + rows + 1, end + earlier_loops, rows < num_rows)
    tl.store(new_indptr + rows, start, rows == 0)
    if row_degrees is None:
        own = tl.where(has_loop, weight, 0.0)
        degree = (stop - start).to(tl.float32) + own
    else:
        own = tl.load(weights + nodes, has_loop, 0.0)
        degree = tl.load(row_degrees + rows, rows < num_rows, 0.0)
    row_scale = tl.where(degree == 0, 0.0, tl.rsqrt(tl.where(degree == 0, 1.0, degree)))
    done, longest = tl.zeros((), tl.int64), tl.max(end - start)
    while done < longest:
        entries = (start + done)[:, None] + tl.arange(0, ENTRIES)[None, :]
        is_old, inside = entries < stop[:, None], entries < end[:, None]
        columns = tl.where(is_old, tl.load(indices + entries, is_old, 0), (nodes + first_col)[:, None])
        value = is_old.to(tl.float32) if values is None else tl.load(values + entries, is_old, 0.0)
        if REPLACE:
            value = tl.where(has_loop[:, None] & (columns == (nodes + first_col)[:, None]), 0.0, value)
        if col_degrees is None:
            lengths = tl.load(indptr + columns + 1, inside, 0) - tl.load(indptr + columns, inside, 0)
            degrees = lengths.to(tl.float32) + tl.where(columns < count, weight, 0.0)
        else:
            degrees = tl.load(col_degrees + columns, inside, 0.0)
        scale = row_scale[:, None] * tl.where(degrees == 0, 0.0, tl.rsqrt(tl.where(degrees == 0, 1.0, degrees)))
        tl.store(new_indices + entries + earlier_loops[:, None], columns, inside)
        tl.store(new_values + entries + earlier_loops[:, None], tl.where(is_old, value, own[:, None]) * scale, inside)
        done += ENTRIES


@for_any_sizes
def _shares(
    indptr: tl.tensor, num_rows: tl.int64, rows: tl.tensor, out: tl.tensor, nnz: tl.int64, TILE: tl.constexpr
) -> None:
    entries = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    inside = entries < nnz
    row = count_below(indptr + 1, num_rows, entries + 1) if rows is None else tl.load(rows + entries, inside, 0)
    length = tl.load(indptr + row + 1, inside, 1) - tl.load(indptr + row, inside, 0)
    tl.store(out + entries, 1 / length.to(tl.float32), inside)
