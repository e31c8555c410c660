"""The dense product: the checks of its arguments, the choice of a form, and its gradients."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor

from scalegnn_kernels.autograd import Function, used_gradients
from scalegnn_kernels.buffers import MIN_BYTES, empty
from scalegnn_kernels.dense import cpu
from scalegnn_kernels.jit import runs_numba
from scalegnn_kernels.vectors import FEATURES

# MKL keeps its best code for Intel's processors. Only AMD's have SSE4a.
_HAS_WIDE_VECTORS = {"+avx2", "+fma"} <= set(FEATURES)
PREFERS_KERNEL = _HAS_WIDE_VECTORS and "+sse4a" in FEATURES
# With fewer multiplications than this, the call costs more than the kernel gains.
MIN_WORK = 2**23
# A narrower result would leave most of a tile empty.
MIN_SIDE = 8
# The rows that repay copying a transposed right operand.
MIN_ROWS_TO_TRANSPOSE = 128
# With so few, writing the result is most of the work, and MKL passes over it once more for a bias.
_FEW_INPUTS = 16

# From `x`, the weight and what computes their product, to that product.
Source = Callable[[Tensor, Tensor, Callable[[], Tensor]], Tensor]
_source: ContextVar[Source | None] = ContextVar("source", default=None)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias` for `[R, K]`, `[N, K]` and `[N]`, of one dtype, whatever autocast says."""
    if x.dim() != 2 or weight.dim() != 2 or x.shape[1] != weight.shape[1]:
        raise ValueError(f"'x' and 'weight' must be [R, K] and [N, K], but are {list(x.shape)}, {list(weight.shape)}.")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"'bias' must be [{len(weight)}], but is {list(bias.shape)}.")
    if _source.get() is None and not torch._C._is_any_autocast_enabled() and _suits_torch(x, weight):
        return torch.nn.functional.linear(x, weight, bias)
    if torch.is_grad_enabled():
        return _Linear.apply(x, weight, bias)
    return _linear_values(x, weight, bias)


@contextmanager
def products_through(source: Source) -> Iterator[None]:
    """On this thread, `linear` takes its values from `source`, which may know them. Its gradients stay the same."""
    token = _source.set(source)
    try:
        yield
    finally:
        _source.reset(token)


def matmul(a: Tensor, b: Tensor, out: Tensor | None = None, accumulate: bool = False) -> Tensor:
    """`a @ b`, with no gradient, whatever autocast says.

    Args:
        a: `[M, K]`. Like `b`, `[K, N]`, it may be a transposed or sliced view.
        out: Contiguous `[M, N]`, which must not overlap `a` or `b`.
        accumulate: Whether to add to `out`, rather than overwrite it.
    """
    if a.dim() != 2 or b.dim() != 2 or a.shape[1] != b.shape[0]:
        raise ValueError(f"Cannot multiply tensors of shapes {list(a.shape)} and {list(b.shape)}.")
    if out is None and accumulate:
        raise ValueError("'accumulate' needs an 'out' to add to.")
    if out is not None and (out.shape != (a.shape[0], b.shape[1]) or not out.is_contiguous()):
        raise ValueError(
            f"'out' must be contiguous and {[a.shape[0], b.shape[1]]}, "
            f"but is {list(out.shape)} with strides {out.stride()}."
        )
    with torch.no_grad():
        return _multiply(a, b, out if accumulate else None, out)


class _Linear(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.set_materialize_grads(False)
        needs_x, needs_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        return _linear_values(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        if grad is None:
            return None, None, None
        x, weight = ctx.saved_tensors
        uses_x, uses_weight, uses_bias = used_gradients(ctx, (grad, grad, grad if ctx.needs_input_grad[2] else None))
        grad_x = linear(grad, weight.t()) if uses_x else None
        grad_weight = _weight_gradient(grad, x) if uses_weight else None
        return grad_x, grad_weight, grad.sum(0) if uses_bias else None


def _linear_values(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    source = _source.get()
    if source is None:
        return _multiply(x, weight.t(), bias, None)
    return source(x, weight, partial(_multiply, x, weight.t(), bias, None))


def _weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """The product's columns fill the vectors, so a few inputs, such as an edge's features, become its rows."""
    if x.shape[1] <= _FEW_INPUTS < grad.shape[1]:
        return linear(x.t(), grad.t()).t()
    return linear(grad.t(), x.t())


def _multiply(a: Tensor, b: Tensor, addend: Tensor | None, out: Tensor | None) -> Tensor:
    """`a @ b + addend`, where the addend is a row, or `out` itself."""
    if out is None:
        out = empty((a.shape[0], b.shape[1]), a.dtype, a.device)
    if _suits_kernel(a, b, out if addend is None else addend, out):
        cpu.multiply(a, b, addend, out)
        torch.autograd.graph.increment_version(out)
        return out
    # Autocast leaves calls with `out` alone.
    return torch.mm(a, b, out=out) if addend is None else torch.addmm(addend, a, b, out=out)


def _suits_torch(x: Tensor, weight: Tensor) -> bool:
    """Where neither the kernel nor a recycled buffer would serve, torch's own backward spares the Python."""
    rows, (outputs, inputs) = x.shape[0], weight.shape
    return not x.is_cpu or (rows * outputs * inputs < MIN_WORK and rows * max(outputs, inputs) * x.itemsize < MIN_BYTES)


def _suits_kernel(a: Tensor, b: Tensor, *others: Tensor) -> bool:
    (num_rows, depth), width = a.shape, b.shape[1]
    return (
        (PREFERS_KERNEL or (_HAS_WIDE_VECTORS and depth <= _FEW_INPUTS))
        and num_rows * depth * width >= MIN_WORK
        and min(num_rows, width) >= MIN_SIDE
        and (b.stride(1) == 1 or num_rows >= MIN_ROWS_TO_TRANSPOSE)
        and all(tensor.dtype == torch.float32 and runs_numba(tensor) for tensor in (a, b, *others))
    )
