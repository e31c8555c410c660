"""The mean and the spread of each column, as batch norm needs them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels.fused import row_pass
from scalegnn_kernels.gpu import examples, guard
from scalegnn_kernels.jit import as_array, kernel, runs_numba
from scalegnn_kernels.threads import count_parts, even_range, launch
from scalegnn_kernels.vectors import sum_dtype, widen

# Each block has its own sums, so that the result does not depend on the number of threads.
_BLOCK_ROWS = 1024


def column_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's mean, and its sum of squared deviations from that mean.

    Args:
        x: `[R, F]`.

    Returns:
        Two `[F]` tensors in fp32, or in fp64 for fp64. They are zero if there are no rows.
    """
    if x.dim() != 2:
        raise ValueError(f"'x' must be [R, F], but is {list(x.shape)}.")
    if not x.is_floating_point():
        raise TypeError(f"'x' must hold floating-point numbers, but is {x.dtype}.")
    return _Moments.apply(x)


class _Moments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        mean, m2 = _moments(x)
        ctx.save_for_backward(x, mean)
        return mean, m2

    @staticmethod
    def backward(ctx: Any, grad_mean: Tensor | None, grad_m2: Tensor | None) -> Tensor | None:
        if grad_mean is None and grad_m2 is None:
            return None
        x, mean = ctx.saved_tensors
        grad_mean = torch.zeros_like(mean) if grad_mean is None else grad_mean
        grad_m2 = torch.zeros_like(mean) if grad_m2 is None else grad_m2
        return row_pass(x, bias=-mean, weight=2 * grad_m2, shift=grad_mean / max(len(x), 1))


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    (num_rows, width), dtype = x.shape, sum_dtype(x.dtype)
    if x.numel() == 0:
        return x.new_zeros(width, dtype=dtype), x.new_zeros(width, dtype=dtype)
    if not runs_numba(x) or x.dtype not in (torch.float32, torch.bfloat16):
        return (_moments_in_triton if x.dtype in guard.DTYPES else _moments_in_torch)(x)
    # Deviations from the first row, summed in fp64, lose at most a factor of R to cancellation.
    pivot = as_array(x[0].double())
    sums = np.zeros((-(-num_rows // _BLOCK_ROWS), 2, width))
    launch(_sum_deviations, min(len(sums), count_parts(x.numel() // 4)), as_array(x), pivot, sums)
    first, second = torch.from_numpy(sums).sum(0)
    offset = first / num_rows
    return (torch.from_numpy(pivot) + offset).float(), (second - first * offset).float()


def _moments_in_torch(x: Tensor) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(x.to(sum_dtype(x.dtype)), dim=0, correction=0)
    return mean, variance * len(x)


_moments_in_triton = guard.Guard("moments.moments", _moments_in_torch, examples.moments)


@kernel
def _sum_deviations(x: np.ndarray, pivot: np.ndarray, sums: np.ndarray, part: int, parts: int) -> None:
    start, stop = even_range(len(sums), part, parts)
    for block in range(start, stop):
        first, second = sums[block, 0], sums[block, 1]
        for row in range(block * _BLOCK_ROWS, min((block + 1) * _BLOCK_ROWS, len(x))):
            for column in range(x.shape[1]):
                deviation = widen(x[row, column]) - pivot[column]
                first[column] += deviation
                second[column] += deviation * deviation
