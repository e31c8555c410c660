"""The largest of each row's neighbours, and the sums from which its gradient is made. Neither has a gradient."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels.buffers import empty
from scalegnn_kernels.csr import Csr
from scalegnn_kernels.gpu import examples, guard
from scalegnn_kernels.jit import as_array, helper, lean_kernel, runs_numba
from scalegnn_kernels.rows import row_indices
from scalegnn_kernels.threads import count_parts, launch, row_range
from scalegnn_kernels.vectors import CACHE_LINE, prefetch, sum_dtype

_AHEAD = 6  # entries
_GATHER_LIMIT = 2**24  # the most elements that the plain-torch forms gather at once


def row_maxima(matrix: Csr, dense: Tensor) -> Tensor:
    """For each row, the maximum of `dense[column]` over its entries: NaN if one is, and -inf if it has none."""
    _check(matrix, dense, matrix.num_cols)
    if matrix.nnz == 0 or dense.numel() == 0:
        return dense.new_full((matrix.shape[0], dense.size(1)), -math.inf)
    if not runs_numba(dense):
        maxima = _maxima_in_triton if dense.dtype in guard.DTYPES else _maxima_in_torch
        return maxima(dense.detach(), matrix.indptr, matrix.indices)
    out = empty((matrix.shape[0], dense.size(1)), sum_dtype(dense.dtype), dense.device)
    launch(_maxima, _parts(matrix, dense), *map(as_array, (matrix.indptr, matrix.indices, dense.to(out.dtype), out)))
    return out.to(dense.dtype)


def matched_sums(matrix: Csr, of_rows: Tensor, of_columns: Tensor, values: Tensor | None) -> Tensor:
    """For each row, the sum of `(of_rows[row] == of_columns[column]) * values[column]`, in at least fp32.

    Without `values` it counts the matches.
    """
    for dense, length in (of_rows, matrix.shape[0]), (of_columns, matrix.num_cols), (values, matrix.num_cols):
        _check(matrix, of_columns if dense is None else dense, length, of_rows.shape[1:])
    dtype = sum_dtype(of_rows.dtype)
    if matrix.nnz == 0 or of_rows.numel() == 0:
        return of_rows.new_zeros(of_rows.shape, dtype=dtype)
    values = None if values is None else values.detach().to(dtype)
    if not runs_numba(of_rows):
        sums = _matched_in_triton if of_rows.dtype in guard.DTYPES else _matched_in_torch
        return sums(of_rows.detach(), of_columns.detach(), values, matrix.indptr, matrix.indices)
    out = empty(of_rows.shape, dtype, of_rows.device)
    arrays = map(as_array, (matrix.indptr, matrix.indices, of_rows.to(dtype), of_columns.to(dtype), values, out))
    launch(_matched, _parts(matrix, out), *arrays)
    return out


def _check(matrix: Csr, dense: Tensor, length: int, width: tuple[int, ...] | None = None) -> None:
    if dense.ndim != 2 or dense.shape != (length, *(width or dense.shape[1:])) or dense.device != matrix.device:
        raise ValueError(f"{matrix} does not fit a tensor of shape {list(dense.shape)} on {dense.device}.")
    if not dense.is_floating_point():
        raise TypeError(f"Expected floating-point numbers, but got {dense.dtype}.")


def _parts(matrix: Csr, dense: Tensor) -> int:
    return count_parts((matrix.nnz + matrix.shape[0]) * (1 + dense.size(1) // 8))


def _pieces(indptr: Tensor, indices: Tensor, width: int) -> list[tuple[Tensor, Tensor]]:
    step = max(1, _GATHER_LIMIT // width)
    return list(zip(row_indices(indptr, len(indices)).split(step), indices.split(step), strict=True))


def _maxima_in_torch(dense: Tensor, indptr: Tensor, indices: Tensor) -> Tensor:
    out = dense.new_full((len(indptr) - 1, dense.size(1)), -math.inf)
    for rows, columns in _pieces(indptr, indices, dense.size(1)):
        out.scatter_reduce_(0, rows[:, None].expand(-1, dense.size(1)), dense.index_select(0, columns), "amax")
    return out


def _matched_in_torch(
    of_rows: Tensor, of_columns: Tensor, values: Tensor | None, indptr: Tensor, indices: Tensor
) -> Tensor:
    out = torch.zeros_like(of_rows, dtype=sum_dtype(of_rows.dtype))
    for rows, columns in _pieces(indptr, indices, out.size(1)):
        matches = (of_rows.index_select(0, rows) == of_columns.index_select(0, columns)).to(out.dtype)
        out.index_add_(0, rows, matches if values is None else matches * values.index_select(0, columns))
    return out


def _levels(rng: np.random.Generator, model: Tensor, length: int) -> Tensor:
    """Few values, so that many are equal."""
    return examples.like(rng.integers(-4, 3, (length, model.size(1))), model)


def _example_of_maxima(dense: Tensor, _: Tensor, indices: Tensor) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    return _levels(rng, dense, examples.num_columns()), *examples.pattern(rng, indices)


def _example_of_matches(
    of_rows: Tensor, of_columns: Tensor, values: Tensor | None, _: Tensor, indices: Tensor
) -> tuple[Any, ...]:
    rng, columns = np.random.default_rng(0), examples.num_columns()
    indptr, indices = examples.pattern(rng, indices)
    keys = _levels(rng, of_rows, len(indptr) - 1), _levels(rng, of_columns, columns)
    return *keys, None if values is None else _levels(rng, values, columns), indptr, indices


_maxima_in_triton = guard.Guard("maxima.row_maxima", _maxima_in_torch, _example_of_maxima)
_matched_in_triton = guard.Guard("maxima.matched_sums", _matched_in_torch, _example_of_matches)


@helper
def _prefetch_row(dense: np.ndarray, indices: np.ndarray, entry: int) -> None:
    start = indices[np.uint64(min(entry + _AHEAD, len(indices) - 1))] * dense.shape[1]
    for column in range(0, dense.shape[1], CACHE_LINE // dense.itemsize):
        prefetch(dense, start + column)


@lean_kernel
def _maxima(indptr: np.ndarray, indices: np.ndarray, dense: np.ndarray, out: np.ndarray, part: int, parts: int) -> None:
    start, stop = row_range(indptr, part, parts)
    for row in range(start, stop):
        best = out[row]
        best[:] = -np.inf
        for entry in range(indptr[row], indptr[row + 1]):
            _prefetch_row(dense, indices, entry)
            source = dense[np.uint64(indices[np.uint64(entry)])]
            for column in range(len(best)):
                value, known = source[column], best[column]
                best[column] = value if (value > known) | (value != value) else known


@lean_kernel
def _matched(
    indptr: np.ndarray,
    indices: np.ndarray,
    of_rows: np.ndarray,
    of_columns: np.ndarray,
    values: np.ndarray | None,
    out: np.ndarray,
    part: int,
    parts: int,
) -> None:
    start, stop = row_range(indptr, part, parts)
    zero, one = out.dtype.type(0), out.dtype.type(1)
    for row in range(start, stop):
        total, key = out[row], of_rows[row]
        total[:] = 0
        for entry in range(indptr[row], indptr[row + 1]):
            source = np.uint64(indices[np.uint64(entry)])
            _prefetch_row(of_columns, indices, entry)
            if values is not None:
                _prefetch_row(values, indices, entry)
            for column in range(len(total)):
                match = one if key[column] == of_columns[source, column] else zero
                total[column] += match if values is None else match * values[source, column]
