"""Stable counting sorts that build a sparse pattern or its transpose.

Each part counts its own keys, which tells it where in each bucket to write.
"""

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels.buffers import per_entry
from scalegnn_kernels.jit import as_array, index_dtype, kernel, runs_numba
from scalegnn_kernels.rows import row_indices
from scalegnn_kernels.threads import count_parts, even_range, launch


def sort_by_row(row: Tensor, col: Tensor, shape: tuple[int, int]) -> tuple[Tensor, Tensor, Tensor]:
    """The `indptr` and `indices` of these coordinates, and the input position of each entry."""
    if not runs_numba(row):
        order = row.argsort(stable=True)
        indptr = torch.searchsorted(row[order].long(), torch.arange(shape[0] + 1, device=row.device))
        return indptr, col[order].to(index_dtype(shape[1])), order.to(index_dtype(len(row)))
    keys = as_array(row)
    cursors, *outputs = _prepare(keys, shape)
    launch(_place_coordinates, len(cursors), keys, as_array(col), cursors, *map(as_array, outputs[1:]))
    return outputs[0], outputs[1], outputs[2]


def transpose(indptr: Tensor, indices: Tensor, num_cols: int) -> tuple[Tensor, Tensor, Tensor]:
    """The `indptr` and `indices` of the transpose, and the original position of each entry."""
    shape = (num_cols, len(indptr) - 1)
    if not runs_numba(indptr):
        return sort_by_row(indices, row_indices(indptr, len(indices)), shape)
    keys = as_array(indices)
    cursors, *outputs = _prepare(keys, shape)
    launch(_place_transposed, len(cursors), keys, as_array(indptr), cursors, *map(as_array, outputs[1:]))
    return outputs[0], outputs[1], outputs[2]


def transpose_without_order(indptr: Tensor, indices: Tensor, num_cols: int) -> tuple[Tensor, Tensor]:
    """The first two results of `transpose`, on the host. That halves the scattered writes."""
    keys = as_array(indices)
    cursors, bounds = _cursors(keys, num_cols)
    rows = per_entry(len(keys), index_dtype(len(indptr) - 1), "cpu")
    launch(_place_transposed, len(cursors), keys, as_array(indptr), cursors, as_array(rows), None)
    return bounds, rows


def _prepare(keys: np.ndarray, shape: tuple[int, int]) -> tuple[np.ndarray, Tensor, Tensor, Tensor]:
    """`_cursors`, and empty `indices` and `order`."""
    nnz = len(keys)
    cursors, indptr = _cursors(keys, shape[0])
    indices, order = (per_entry(nnz, index_dtype(size), "cpu") for size in (shape[1], nnz))
    return cursors, indptr, indices, order


def _cursors(keys: np.ndarray, buckets: int) -> tuple[np.ndarray, Tensor]:
    """Each part's first position in each bucket, and the finished `indptr`."""
    nnz = len(keys)
    # The counters take no more memory than the result.
    parts = max(1, min(count_parts(2 * nnz, per_thread=1), nnz // (buckets + 1)))
    cursors = np.zeros((parts, buckets), np.int64)
    indptr = torch.empty(buckets + 1, dtype=torch.int64, device="cpu")
    launch(_count, parts, keys, cursors)
    # With many parts there are as many counters as entries, so runs of buckets are summed side by side too.
    runs = 1 if parts == 1 else count_parts(cursors.size, per_thread=1)
    starts = np.zeros(runs, np.int64)
    if runs > 1:
        starts[1:] = np.cumsum(launch(_total, runs, cursors)[:-1])
    launch(_accumulate, runs, cursors, starts, as_array(indptr))
    return cursors, indptr


@kernel
def _count(keys: np.ndarray, counts: np.ndarray, part: int, parts: int) -> None:
    start, stop = even_range(len(keys), part, parts)
    for entry in range(start, stop):
        counts[part, np.uint64(keys[np.uint64(entry)])] += 1


@kernel
def _total(counts: np.ndarray, run: int, runs: int) -> int:
    start, stop = even_range(counts.shape[1], run, runs)
    total = 0
    for part in range(counts.shape[0]):
        for key in range(start, stop):
            total += counts[part, np.uint64(key)]
    return total


@kernel
def _accumulate(counts: np.ndarray, starts: np.ndarray, indptr: np.ndarray, run: int, runs: int) -> None:
    start, stop = even_range(counts.shape[1], run, runs)
    total = starts[run]
    if run == 0:
        indptr[0] = 0
    for key in range(start, stop):
        for part in range(counts.shape[0]):
            counts[part, key], total = total, total + counts[part, key]
        indptr[key + 1] = total


@kernel
def _place_coordinates(
    keys: np.ndarray, col: np.ndarray, cursors: np.ndarray, out: np.ndarray, order: np.ndarray, part: int, parts: int
) -> None:
    start, stop = even_range(len(keys), part, parts)
    for entry in range(start, stop):
        key = np.uint64(keys[np.uint64(entry)])
        position = np.uint64(cursors[part, key])
        cursors[part, key] += 1
        out[position], order[position] = col[np.uint64(entry)], entry


@kernel
def _place_transposed(
    keys: np.ndarray,
    indptr: np.ndarray,
    cursors: np.ndarray,
    out: np.ndarray,
    order: np.ndarray | None,
    part: int,
    parts: int,
) -> None:
    start, stop = even_range(len(keys), part, parts)
    for row in range(len(indptr) - 1):
        for entry in range(max(start, indptr[row]), min(stop, indptr[row + 1])):
            key = np.uint64(keys[np.uint64(entry)])
            position = np.uint64(cursors[part, key])
            cursors[part, key] += 1
            out[position] = row
            if order is not None:
                order[position] = entry
