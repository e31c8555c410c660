"""The gradient of a tensor that a program computes only along the way, although the user holds it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from scalegnn_kernels.autograd import Function, used_gradients


class Tap:
    """Zeros that count as added to such a tensor, so that their gradient is its own. They take no memory.

    Attributes:
        columns: Those of the tensor's last dim that the program computes, unless it computes all.
        is_wanted: Whether the user has asked for that gradient. Until then a pass leaves the zeros out.
    """

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device, columns: range | None) -> None:
        self.zeros = torch.zeros((), dtype=dtype, device=device, requires_grad=True).expand(shape)
        self.columns = columns
        self.is_wanted = False

    def added_to(self, rows: Tensor, weight: Tensor | None) -> Tensor:
        """`rows + zeros`, or `rows + zeros @ weight.T`, at no cost unless the gradient is wanted."""
        return _Tapped.apply(self, rows, self.zeros, weight)


class _Tapped(Function):
    @staticmethod
    def forward(ctx: Any, tap: Tap, rows: Tensor, zeros: Tensor, weight: Tensor | None) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.tap = tap
        ctx.save_for_backward(weight)
        return rows.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        (weight,) = ctx.saved_tensors
        zeros = ctx.tap.zeros
        if grad is None or weight is None:
            return None, grad, grad if ctx.tap.is_wanted else None, None
        of_zeros = (grad @ weight).to(zeros.dtype) if ctx.tap.is_wanted else None
        of_weight = None
        if torch.is_grad_enabled() and used_gradients(ctx, (grad, zeros, weight))[2]:
            of_weight = grad.flatten(0, -2).t() @ zeros.flatten(0, -2).to(grad.dtype)  # It is zero, but has a gradient.
        return None, grad, of_zeros, of_weight
