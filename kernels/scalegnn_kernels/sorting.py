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


def _prepare(keys: np.ndarray, shape: tuple[int, int]) -> tuple[np.ndarray, Tensor, Tensor, Tensor]:
    """Each part's first position in each bucket, the finished `indptr`, and empty `indices` and `order`."""
    nnz = len(keys)
    # The counters take no more memory than the result.
    parts = max(1, min(count_parts(2 * nnz, per_thread=1), nnz // (shape[0] + 1)))
    cursors = np.zeros((parts, shape[0]), np.int64)
    indptr = torch.empty(shape[0] + 1, dtype=torch.int64, device="cpu")
    launch(_count, parts, keys, cursors)
    _accumulate(cursors, as_array(indptr))
    indices, order = (per_entry(nnz, index_dtype(size), "cpu") for size in (shape[1], nnz))
    return cursors, indptr, indices, order


@kernel
def _count(keys: np.ndarray, counts: np.ndarray, part: int, parts: int) -> None:
    start, stop = even_range(len(keys), part, parts)
    for entry in range(start, stop):
        counts[part, np.uint64(keys[np.uint64(entry)])] += 1


@kernel
def _accumulate(counts: np.ndarray, indptr: np.ndarray) -> None:
    total = indptr[0] = 0
    for key in range(counts.shape[1]):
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
    keys: np.ndarray, indptr: np.ndarray, cursors: np.ndarray, out: np.ndarray, order: np.ndarray, part: int, parts: int
) -> None:
    start, stop = even_range(len(keys), part, parts)
    for row in range(len(indptr) - 1):
        for entry in range(max(start, indptr[row]), min(stop, indptr[row + 1])):
            key = np.uint64(keys[np.uint64(entry)])
            position = np.uint64(cursors[part, key])
            cursors[part, key] += 1
            out[position], order[position] = row, entry
