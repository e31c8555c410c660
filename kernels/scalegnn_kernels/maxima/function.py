"""The maximum over neighbours: the checks of its arguments, and the choice of a form for their device."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from scalegnn_kernels.buffers import empty
from scalegnn_kernels.csr import Csr
from scalegnn_kernels.gpu import examples, guard, parts
from scalegnn_kernels.gpu.picks import CallSizes
from scalegnn_kernels.jit import as_array, runs_numba
from scalegnn_kernels.maxima import cpu
from scalegnn_kernels.maxima.reference import matched_in_torch, maxima_in_torch
from scalegnn_kernels.threads import count_parts, launch
from scalegnn_kernels.vectors import sum_dtype


def row_maxima(matrix: Csr, dense: Tensor) -> Tensor:
    """For each row, the maximum of `dense[column]` over its entries: NaN if one is, and -inf if it has none."""
    _check(matrix, dense, matrix.num_cols)
    if matrix.nnz == 0 or dense.numel() == 0:
        return dense.new_full((matrix.shape[0], dense.size(1)), -math.inf)
    if not runs_numba(dense):
        maxima = _maxima_in_triton if dense.dtype in guard.DTYPES else maxima_in_torch
        return maxima(dense.detach(), matrix.indptr, matrix.indices)
    out = empty((matrix.shape[0], dense.size(1)), sum_dtype(dense.dtype), dense.device)
    launch(cpu.maxima, _parts(matrix, dense), *map(as_array, (matrix.indptr, matrix.indices, dense.to(out.dtype), out)))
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
        sums = _matched_in_triton if of_rows.dtype in guard.DTYPES else matched_in_torch
        return sums(of_rows.detach(), of_columns.detach(), values, matrix.indptr, matrix.indices)
    out = empty(of_rows.shape, dtype, of_rows.device)
    arrays = map(as_array, (matrix.indptr, matrix.indices, of_rows.to(dtype), of_columns.to(dtype), values, out))
    launch(cpu.matched, _parts(matrix, out), *arrays)
    return out


def _check(matrix: Csr, dense: Tensor, length: int, width: tuple[int, ...] | None = None) -> None:
    if dense.ndim != 2 or dense.shape != (length, *(width or dense.shape[1:])) or dense.device != matrix.device:
        raise ValueError(f"{matrix} does not fit a tensor of shape {list(dense.shape)} on {dense.device}.")
    if not dense.is_floating_point():
        raise TypeError(f"Expected floating-point numbers, but got {dense.dtype}.")


def _parts(matrix: Csr, dense: Tensor) -> int:
    return count_parts((matrix.nnz + matrix.shape[0]) * (1 + dense.size(1) // 8))


def _levels(rng: np.random.Generator, model: Tensor, length: int) -> Tensor:
    """Few values, so that many are equal."""
    return examples.like(rng.integers(-4, 3, (length, model.size(1))), model)


def _example_of_maxima(dense: Tensor, _: Tensor, indices: Tensor) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    return _levels(rng, dense, examples.SHORT_COLUMNS), *examples.short_pattern(rng, indices)


def _example_of_matches(
    of_rows: Tensor, of_columns: Tensor, values: Tensor | None, _: Tensor, indices: Tensor
) -> tuple[Any, ...]:
    rng, columns = np.random.default_rng(0), examples.SHORT_COLUMNS
    indptr, indices = examples.short_pattern(rng, indices)
    keys = _levels(rng, of_rows, len(indptr) - 1), _levels(rng, of_columns, columns)
    return *keys, None if values is None else _levels(rng, values, columns), indptr, indices


def _work(dense: Tensor, *others: Any) -> CallSizes:
    indptr, indices = others[-2:]
    return CallSizes(dense.dtype, dense.size(1), len(indptr) - 1, len(indices))


def _part_of_maxima(share: float, dense: Tensor, indptr: Tensor, indices: Tensor) -> tuple[Any, ...]:
    return parts.of_rows(dense, share), *parts.of_pattern(indptr, indices, len(dense), share)


def _part_of_matches(
    share: float, of_rows: Tensor, of_columns: Tensor, values: Tensor | None, indptr: Tensor, indices: Tensor
) -> tuple[Any, ...]:
    tables = (parts.of_optional(table, share) for table in (of_rows, of_columns, values))
    return *tables, *parts.of_pattern(indptr, indices, len(of_columns), share)


_maxima_in_triton = guard.Guard("maxima.row_maxima", maxima_in_torch, _example_of_maxima, _work, _part_of_maxima)
_matched_in_triton = guard.Guard("maxima.matched_sums", matched_in_torch, _example_of_matches, _work, _part_of_matches)
