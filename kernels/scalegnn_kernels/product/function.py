"""The sparse product: the checks of its arguments, and the choice of a form for their device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels import vectors
from scalegnn_kernels.autograd import Function
from scalegnn_kernels.buffers import empty
from scalegnn_kernels.csr import Csr, Pattern
from scalegnn_kernels.gpu import examples, guard, parts
from scalegnn_kernels.gpu.picks import CallSizes
from scalegnn_kernels.jit import as_array, runs_numba
from scalegnn_kernels.product import cpu
from scalegnn_kernels.product.reference import dots_in_torch, multiply_in_torch
from scalegnn_kernels.rows import row_indices
from scalegnn_kernels.threads import count_parts, launch
from scalegnn_kernels.vectors import (
    sum_dtype,
)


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
        launch(cpu.add_rows, _parts(matrix, dense), *arrays, *cpu.panels_of(dense))


class _Product(Function):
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


class _SomeRows(Function):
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
        count = matrix.num_cols
        width = grad.size(1)
        if torch.is_grad_enabled():
            return None, spmm(matrix, grad.new_zeros(count, width).index_add_(0, rows, grad)), None
        # One launch zeroes both. The marks start at a multiple of 16 bytes, or the kernel would compile again.
        first_mark = -(-count * width // 16) * 16
        zeros = grad.new_zeros(first_mark + -(-count // grad.itemsize))
        spread = zeros[: count * width].view(count, width).index_add_(0, rows, grad)
        live = zeros[first_mark:].view(torch.bool)[:count].index_fill_(0, rows, True)
        return None, _multiply(matrix, spread, live=live), None


class _EntryDots(Function):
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
        multiply = _multiply_in_triton if dtype in guard.DTYPES else multiply_in_torch
        return multiply(dense, matrix.indptr, matrix.indices, values, rows, live)
    if rows is not None:
        return _multiply(matrix.take_rows(rows), dense)
    if dtype == torch.float16:
        return _multiply(matrix, dense.float()).half()

    out = empty((num_rows, width), dtype, dense.device)
    arrays = map(as_array, (matrix.indptr, matrix.indices, values, dense, out))
    launch(cpu.multiply_rows, _parts(matrix, dense), *arrays, *cpu.panels_of(dense))
    return out


def _parts(matrix: Csr, dense: Tensor) -> int:
    return count_parts((matrix.nnz + matrix.shape[0]) * (1 + dense.shape[1] // 16))


def entry_dots(pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
    """`left[row] · right[col]` for each entry, with no gradient."""
    nnz, width, dtype = len(pattern.indices), left.shape[1], sum_dtype(left.dtype)
    if not runs_numba(left):
        dots = _dots_in_triton if nnz and width and {left.dtype, right.dtype} <= {*guard.DTYPES} else dots_in_torch
        return dots(left, right, row_indices(pattern.indptr, nnz), pattern.indices)
    out = left.new_empty(nnz, dtype=dtype)
    if left.dtype == torch.float16:
        left, right = left.float(), right.float()
    arrays = map(as_array, (pattern.indptr, pattern.indices, left, right, out))
    count = count_parts(nnz * (2 + width // 16))
    launch(cpu.dot_rows, count, *arrays, vectors.count_lanes(dtype), cpu.lookahead_for(width, left.dtype))
    return out


def _product_example(
    dense: Tensor, indptr: Tensor, indices: Tensor, values: Tensor | None, rows: Tensor | None, live: Tensor | None
) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    indptr, indices = examples.short_pattern(rng, indices)
    factors = rng.choice([-1, 0.5, 1], len(indices))
    dense = examples.normal(rng, dense, examples.SHORT_COLUMNS)
    live = None if live is None else examples.like(rng.random(examples.SHORT_COLUMNS) < 0.5, live)
    dense = dense if live is None else dense * live[:, None]
    rows = None if rows is None else examples.like([5, 3, 0, 5], rows)
    return dense, indptr, indices, None if values is None else examples.like(factors, values), rows, live


def _dots_example(left: Tensor, right: Tensor, rows: Tensor, columns: Tensor) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    ends = (examples.like(rng.integers(0, examples.DENSE_ROWS, 50), model) for model in (rows, columns))
    return examples.normal(rng, left, examples.DENSE_ROWS), examples.normal(rng, right, examples.DENSE_ROWS), *ends


def _product_work(dense: Tensor, indptr: Tensor, indices: Tensor, *_: Any) -> CallSizes:
    return CallSizes(dense.dtype, dense.shape[1], len(indptr) - 1, len(indices))


def _dots_work(left: Tensor, _: Tensor, rows: Tensor, __: Tensor) -> CallSizes:
    return CallSizes(left.dtype, left.shape[1], len(rows))


def _dots_part(share: float, left: Tensor, right: Tensor, rows: Tensor, columns: Tensor) -> tuple[Any, ...]:
    return left, right, parts.of_rows(rows, share), parts.of_rows(columns, share)


_multiply_in_triton = guard.Guard("product.multiply", multiply_in_torch, _product_example, _product_work)
_dots_in_triton = guard.Guard("product.entry_dots", dots_in_torch, _dots_example, _dots_work, _dots_part)
