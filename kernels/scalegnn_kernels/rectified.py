"""The sum of `relu(first + second)` over runs of rows, in one pass on the CPU: how many messages end."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels.autograd import Function
from scalegnn_kernels.buffers import empty
from scalegnn_kernels.jit import as_array, lean_kernel, runs_numba
from scalegnn_kernels.threads import count_parts, launch, row_range


def suits(first: Tensor, second: Tensor) -> bool:
    is_alike = (first.shape, first.dtype) == (second.shape, second.dtype)
    return is_alike and runs_numba(first) and first.dtype in (torch.float32, torch.float64)


def sums(indptr: Tensor, first: Tensor, second: Tensor, needs_values: bool = True) -> Tensor:
    """Differentiable. Row `r` sums the rows from `indptr[r]` to `indptr[r + 1]`, and the runs cover all rows.

    Without `needs_values` the result is uninitialised, and serves only for its gradient.
    """
    return _Sums.apply(indptr, first, second, needs_values)


class _Sums(Function):
    @staticmethod
    def forward(ctx: Any, indptr: Tensor, first: Tensor, second: Tensor, needs_values: bool) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(indptr, first, second)
        out = empty((len(indptr) - 1, *first.shape[1:]), first.dtype, first.device)
        if needs_values:
            _launch(_sum, indptr, first, second, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, Tensor | None, Tensor | None, None]:
        if grad is None:
            return None, None, None, None
        indptr, first, second = ctx.saved_tensors
        if torch.is_grad_enabled():
            # As torch's ReLU, which gives its input a second derivative of zeros, not `None`.
            out = torch.ops.aten.threshold_backward(grad.repeat_interleave(indptr.diff(), 0), first + second, 0)
        else:
            out = empty(first.shape, first.dtype, first.device)
            _launch(_spread, indptr, first, second, grad, out)
        return None, out, out, None


def _launch(task: Any, indptr: Tensor, *tensors: Tensor) -> None:
    width = math.prod(tensors[0].shape[1:])
    arrays = [as_array(tensor).reshape(len(tensor), width) for tensor in tensors]
    launch(task, count_parts(tensors[0].numel()), as_array(indptr), *arrays)


@lean_kernel
def _sum(indptr: np.ndarray, first: np.ndarray, second: np.ndarray, out: np.ndarray, part: int, parts: int) -> None:
    start, stop = row_range(indptr, part, parts)
    zero = out.dtype.type(0)
    for row in range(start, stop):
        total = out[row]
        total[:] = 0
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            for column in range(len(total)):
                value = first[entry, column] + second[entry, column]
                total[column] += zero if value <= 0 else value  # NaN stays


@lean_kernel
def _spread(
    indptr: np.ndarray, first: np.ndarray, second: np.ndarray, grad: np.ndarray, out: np.ndarray, part: int, parts: int
) -> None:
    start, stop = row_range(indptr, part, parts)
    zero = out.dtype.type(0)
    for row in range(start, stop):
        own = grad[row]
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            for column in range(len(own)):
                value = own[column]
                out[entry, column] = zero if first[entry, column] + second[entry, column] <= 0 else value
