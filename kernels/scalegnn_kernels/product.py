"""The product of a sparse and a dense matrix, with its gradients.

One thread sums each row, in a fixed order, so the result does not depend on the number of threads.
"""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels import vectors
from scalegnn_kernels.buffers import empty
from scalegnn_kernels.csr import Csr, Pattern
from scalegnn_kernels.gpu import examples, guard
from scalegnn_kernels.jit import as_array, helper, kernel, lean_kernel, runs_numba
from scalegnn_kernels.rows import row_indices
from scalegnn_kernels.threads import count_parts, launch, row_range
from scalegnn_kernels.vectors import (
    load,
    multiply_add,
    overlapping_zeros,
    prefetch,
    prefetch_panel,
    store,
    sum_dtype,
    sum_lanes,
    zeros,
)

# How far ahead of their use the rows of `dense` are requested. Cores without AVX-512 keep fewer loads in flight.
_PREFETCH_BYTES = 12_288 if vectors.VECTOR_BYTES == 64 else 3_072
# A `dense` of at most this size stays near the core, where prefetching only costs instructions.
_CACHED_BYTES = 2**21
# The most elements that the plain-torch gradient of the values gathers at once.
_GATHER_LIMIT = 2**24


def spmm(matrix: Csr, dense: Tensor, rows: Tensor | None = None) -> Tensor:
    """`matrix @ dense`, differentiable any number of times in `dense` and in the matrix's values.

    Args:
        matrix: `[rows, cols]`.
        dense: `[cols, F]`, in fp64, fp32, bf16 or fp16. The last two are summed in fp32.
        rows: If given, only these rows of the result are computed. They are int64, and trusted to be in range.

    Returns:
        `[rows, F]` in the dtype of `dense`, whatever autocast says.
    """
    if dense.dim() != 2 or dense.shape[0] != matrix.num_cols or dense.device != matrix.device:
        raise ValueError(f"Cannot multiply {matrix} by a tensor of shape {list(dense.shape)} on {dense.device}.")
    if not dense.is_floating_point():
        raise TypeError(f"'dense' must hold floating-point numbers, but is {dense.dtype}.")
    values = matrix.values
    is_learnable = torch.is_grad_enabled() and values is not None and values.requires_grad
    if rows is not None:
        return spmm(matrix, dense)[rows] if is_learnable else _SomeRows.apply(matrix, dense, rows)
    if is_learnable or (torch.is_grad_enabled() and dense.requires_grad):
        return _Product.apply(matrix, values, dense)
    return _multiply(matrix, dense)


def add_product(out: Tensor, rows: Tensor, matrix: Csr, dense: Tensor) -> None:
    """`out[rows] += matrix @ dense`, with no gradient. `rows` are distinct; `out` is contiguous, in the sums' dtype."""
    if (out.dtype, out.shape[1:], len(rows), len(dense)) != (sum_dtype(dense.dtype), dense.shape[1:], *matrix.shape):
        raise ValueError(f"{matrix} times {list(dense.shape)} does not fit {len(rows)} rows of {list(out.shape)}.")
    if not (runs_numba(dense) and dense.dtype == out.dtype and out.is_contiguous()):
        out.index_add_(0, rows, _multiply(matrix, dense.to(out.dtype)))
    elif matrix.nnz and dense.numel():
        values = None if matrix.values is None else matrix.values.to(out.dtype)
        arrays = map(as_array, (matrix.indptr, matrix.indices, values, dense, out, rows))
        launch(_add_rows, _parts(matrix, dense), *arrays, *_panels(dense))


class _Product(torch.autograd.Function):
    """`matrix @ dense`. The values are passed again, as autograd follows only tensor arguments."""

    @staticmethod
    def forward(ctx: Any, matrix: Csr, values: Tensor | None, dense: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        if ctx.needs_input_grad[1]:
            ctx.matrix = matrix.with_values(None)
            ctx.save_for_backward(values, dense)
        else:
            ctx.matrix = matrix
        return _multiply(matrix, dense)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, Tensor | None, Tensor | None]:
        if grad is None:
            return None, None, None
        matrix, grad_values = ctx.matrix, None
        if ctx.needs_input_grad[1]:
            values, dense = ctx.saved_tensors
            matrix = matrix.with_values(values)
            grad_values = _EntryDots.apply(matrix.pattern, grad, dense).to(values.dtype)
        return None, grad_values, spmm(matrix.t(), grad) if ctx.needs_input_grad[2] else None


class _SomeRows(torch.autograd.Function):
    """It builds no matrix of those rows, whose size the host would have to wait for."""

    @staticmethod
    def forward(ctx: Any, matrix: Csr, dense: Tensor, rows: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.matrix, ctx.rows = matrix, rows
        return _multiply(matrix, dense, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, Tensor | None, None]:
        if grad is None:
            return None, None, None
        matrix, rows = ctx.matrix.t(), ctx.rows
        grad = grad.new_zeros(matrix.num_cols, grad.size(1)).index_add_(0, rows, grad)
        if torch.is_grad_enabled():
            return None, spmm(matrix, grad), None
        live = rows.new_zeros(len(grad), dtype=torch.bool).index_fill_(0, rows, True)
        return None, _multiply(matrix, grad, live=live), None


class _EntryDots(torch.autograd.Function):
    """`left[row] · right[col]` for each entry (SDDMM); its adjoints are sparse products."""

    @staticmethod
    def forward(ctx: Any, pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.pattern = pattern
        ctx.save_for_backward(left, right)
        return entry_dots(pattern, left, right)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, Tensor | None, Tensor | None]:
        if grad is None:
            return None, None, None
        left, right = ctx.saved_tensors
        matrix = ctx.pattern.matrix(grad)
        grad_left = spmm(matrix, right) if ctx.needs_input_grad[1] else None
        return None, grad_left, spmm(matrix.t(), left) if ctx.needs_input_grad[2] else None


def _multiply(matrix: Csr, dense: Tensor, rows: Tensor | None = None, live: Tensor | None = None) -> Tensor:
    """`live` may tell which rows of `dense` are not zero, so that the others need not be read."""
    dtype, num_rows, width = dense.dtype, matrix.shape[0] if rows is None else len(rows), dense.shape[1]
    if matrix.nnz == 0 or num_rows == 0 or width == 0:
        return dense.new_zeros(num_rows, width)
    values = None if matrix.values is None else matrix.values.to(sum_dtype(dtype))
    if not runs_numba(dense):
        multiply = _multiply_in_triton if dtype in guard.DTYPES else _multiply_in_torch
        return multiply(dense, matrix.indptr, matrix.indices, values, rows, live)
    if rows is not None:
        return _multiply(matrix.take_rows(rows), dense)
    if dtype == torch.float16:
        return _multiply(matrix, dense.float()).half()

    out = empty((num_rows, width), dtype, dense.device)
    arrays = map(as_array, (matrix.indptr, matrix.indices, values, dense, out))
    launch(_multiply_rows, _parts(matrix, dense), *arrays, *_panels(dense))
    return out


def _parts(matrix: Csr, dense: Tensor) -> int:
    return count_parts((matrix.nnz + matrix.shape[0]) * (1 + dense.shape[1] // 16))


def _panels(dense: Tensor) -> tuple[tuple[int, ...], int, int]:
    """A panel's registers and width, and how many entries ahead its rows are requested."""
    lanes, width = vectors.count_lanes(dense.dtype), dense.shape[1]
    needed = -(-width // lanes)
    panels = -(-needed // vectors.MAX_VECTORS)
    registers = (0,) * -(-needed // panels)
    panel_width = min(width, len(registers) * lanes)
    return registers, panel_width, _lookahead(panel_width, dense.dtype) if dense.nbytes > _CACHED_BYTES else 0


def _multiply_in_torch(
    dense: Tensor, indptr: Tensor, indices: Tensor, values: Tensor | None, rows: Tensor | None, live: Tensor | None
) -> Tensor:
    if rows is not None:
        return _multiply_in_torch(dense, indptr, indices, values, None, live).index_select(0, rows)
    shape, nnz, wide = (len(indptr) - 1, len(dense)), len(indices), dense.to(sum_dtype(dense.dtype))
    values = wide.new_ones(nnz) if values is None else values
    with torch.autocast(dense.device.type, enabled=False), warnings.catch_warnings():
        if nnz > shape[0] * shape[1]:  # duplicates; cuSPARSE refuses so many
            coordinates = (row_indices(indptr, nnz), indices.long())
            return (wide.new_zeros(shape).index_put_(coordinates, values, accumulate=True) @ wide).to(dense.dtype)
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        dtype = torch.int64 if nnz >= 2**31 else indices.dtype
        indptr, indices = indptr.to(dtype), indices.to(dtype)
        sparse = torch.sparse_csr_tensor(indptr, indices, values.contiguous(), shape, check_invariants=False)
        return (sparse @ wide.contiguous()).to(dense.dtype)


_multiply_in_triton = guard.Guard("product.multiply", _multiply_in_torch, examples.product)


def _dots_in_torch(left: Tensor, right: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    out, step = left.new_empty(len(rows), dtype=sum_dtype(left.dtype)), max(1, _GATHER_LIMIT // max(1, left.shape[1]))
    for row, col, piece in zip(rows.split(step), columns.split(step), out.split(step), strict=True):
        torch.sum(left[row].to(out.dtype) * right[col].to(out.dtype), dim=1, out=piece)
    return out


_dots_in_triton = guard.Guard("product.entry_dots", _dots_in_torch, examples.entry_dots)


def entry_dots(pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
    """`left[row] · right[col]` for each entry, with no gradient."""
    nnz, width, dtype = len(pattern.indices), left.shape[1], sum_dtype(left.dtype)
    if not runs_numba(left):
        dots = _dots_in_triton if nnz and width and {left.dtype, right.dtype} <= {*guard.DTYPES} else _dots_in_torch
        return dots(left, right, row_indices(pattern.indptr, nnz), pattern.indices)
    out = left.new_empty(nnz, dtype=dtype)
    if left.dtype == torch.float16:
        left, right = left.float(), right.float()
    arrays = map(as_array, (pattern.indptr, pattern.indices, left, right, out))
    parts = count_parts(nnz * (2 + width // 16))
    launch(_dot_rows, parts, *arrays, vectors.count_lanes(dtype), _lookahead(width, left.dtype))
    return out


def _lookahead(width: int, dtype: torch.dtype) -> int:
    """The prefetch distance, in entries."""
    return max(4, _PREFETCH_BYTES // max(width * dtype.itemsize, 2 * vectors.CACHE_LINE))


@helper
def _sum_row(
    first_entry: int,
    end: int,
    indices: np.ndarray,
    values: np.ndarray | None,
    dense: np.ndarray,
    out: np.ndarray,
    offset: int,
    registers: tuple[int, ...],
    panel_width: int,
    lookahead: int,
) -> None:
    width, last = dense.shape[1], len(indices) - 1
    # A narrow panel would wait for each addition to finish, so two sums take the entries in turn.
    alternate = len(registers) <= 2
    for column in range(0, width, panel_width):
        # The last panel overlaps the one before, so that all are equally wide.
        first = min(column, width - panel_width)
        total = other = overlapping_zeros(dense, registers)
        for entry in range(first_entry, end):
            if lookahead:
                ahead = indices[np.uint64(min(entry + lookahead, last))]
                prefetch_panel(total, dense, ahead * width + first, panel_width)
            source = load(total, dense, indices[np.uint64(entry)] * width + first, panel_width)
            total = multiply_add(1.0 if values is None else values[np.uint64(entry)], source, total)
            if alternate:
                total, other = other, total
        if alternate:
            total = multiply_add(1.0, other, total)
        store(total, out, offset + first, panel_width)


@lean_kernel
def _multiply_rows(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray | None,
    dense: np.ndarray,
    out: np.ndarray,
    registers: tuple[int, ...],
    panel_width: int,
    lookahead: int,
    part: int,
    parts: int,
) -> None:
    start, stop = row_range(indptr, part, parts)
    for row in range(start, stop):
        at = row * dense.shape[1]
        _sum_row(indptr[row], indptr[row + 1], indices, values, dense, out, at, registers, panel_width, lookahead)


@kernel
def _add_rows(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray | None,
    dense: np.ndarray,
    out: np.ndarray,
    rows: np.ndarray,
    registers: tuple[int, ...],
    panel_width: int,
    lookahead: int,
    part: int,
    parts: int,
) -> None:
    start, stop = row_range(indptr, part, parts)
    sums = np.empty(dense.shape[1], out.dtype)
    for row in range(start, stop):
        target = np.uint64(rows[row])
        for column in range(0, len(sums), vectors.CACHE_LINE // out.itemsize):
            prefetch(out, rows[row] * len(sums) + column)
        _sum_row(indptr[row], indptr[row + 1], indices, values, dense, sums, 0, registers, panel_width, lookahead)
        for column in range(len(sums)):
            out[target, column] += sums[column]


@kernel
def _dot_rows(
    indptr: np.ndarray,
    indices: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    out: np.ndarray,
    lanes: int,
    lookahead: int,
    part: int,
    parts: int,
) -> None:
    start, stop = row_range(indptr, part, parts)
    width, last = left.shape[1], len(indices) - 1
    for row in range(start, stop):
        for entry in range(indptr[row], indptr[row + 1]):
            source = indices[np.uint64(entry)] * width
            ahead = indices[np.uint64(min(entry + lookahead, last))] * width
            total = zeros(left, (0,))
            for column in range(0, width, lanes):
                prefetch(right, ahead + column)
                factor = load(total, left, row * width + column, width - column)
                total = multiply_add(factor, load(total, right, source + column, width - column), total)
            prefetch(right, ahead + width - 1)
            out[np.uint64(entry)] = sum_lanes(total)
