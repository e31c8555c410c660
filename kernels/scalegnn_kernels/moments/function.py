"""The columns' moments: the checks of its arguments, and the choice of a form for their device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels.autograd import Function
from scalegnn_kernels.fused import row_pass
from scalegnn_kernels.gpu import examples, guard
from scalegnn_kernels.jit import as_array, runs_numba
from scalegnn_kernels.moments import cpu
from scalegnn_kernels.moments.reference import moments_in_torch
from scalegnn_kernels.threads import count_parts, launch
from scalegnn_kernels.vectors import sum_dtype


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


class _Moments(Function):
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
        return (_moments_in_triton if x.dtype in guard.DTYPES else moments_in_torch)(x)
    # Deviations from the first row, summed in fp64, lose at most a factor of R to cancellation.
    pivot = as_array(x[0].double())
    sums = np.zeros((-(-num_rows // cpu.BLOCK_ROWS), 2, width))
    launch(cpu.sum_deviations, min(len(sums), count_parts(x.numel() // 4)), as_array(x), pivot, sums)
    first, second = torch.from_numpy(sums).sum(0)
    offset = first / num_rows
    return (torch.from_numpy(pivot) + offset).float(), (second - first * offset).float()


def _example(x: Tensor) -> tuple[Any, ...]:
    return (examples.normal(np.random.default_rng(0), x, examples.COLUMNS) + 3,)


_moments_in_triton = guard.Guard("moments.moments", moments_in_torch, _example)
