"""What the fused pass computes: its settings, and the reference in plain torch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from scalegnn_kernels.activations import IN_TORCH
from scalegnn_kernels.nesting import nested_autograd
from scalegnn_kernels.randomness import drop
from scalegnn_kernels.vectors import sum_dtype

NORMS = ("layer", "rms")

# The bias, the weight and the shift.
Vectors = Sequence[Tensor | None]
# Those of `x` and of the three vectors.
Gradients = list[Tensor | None]


class Stages(NamedTuple):
    """The pass's arguments that have no gradient. The seed is mixed already, and `keys` is `None` without dropout."""

    norm: str | None = None
    eps: float = 1e-5
    activation: str | None = None
    slope: float = 0.01
    p: float = 0.0
    seed: int = 0
    keys: Tensor | None = None


def forward_in_torch(x: Tensor, vectors: Vectors, residual: Tensor | None, stages: Stages) -> Tensor:
    """The pass, in the dtype of `residual` if there is one. The result never aliases an input."""
    dtype = (x if residual is None else residual).dtype
    bias, weight, shift = (None if vector is None else vector.to(sum_dtype(dtype)) for vector in vectors)
    y = x.to(sum_dtype(dtype))
    y = y if bias is None else y + bias
    if stages.norm == "layer":
        y = y - y.mean(1, keepdim=True)
    if stages.norm is not None:
        y = y * (y.square().mean(1, keepdim=True) + stages.eps).rsqrt()
    y = y if weight is None else y * weight
    y = y if shift is None else y + shift
    y = y if stages.activation is None else IN_TORCH[stages.activation](y, stages.slope)
    y = y if stages.keys is None else drop(y, stages.p, stages.seed, stages.keys)
    y = y if residual is None else residual + y
    return y.to(dtype, copy=y is x)


def backward_in_torch(grad: Tensor, x: Tensor, vectors: Vectors, stages: Stages, needed: Sequence[bool]) -> Gradients:
    """The gradients that are `needed`, by running the pass again. They are differentiable in grad mode."""
    create_graph = torch.is_grad_enabled()
    with nested_autograd():
        inputs = [None if tensor is None else _alias(tensor, create_graph) for tensor in (x, *vectors)]
        assert inputs[0] is not None
        out = forward_in_torch(inputs[0].to(grad.dtype), inputs[1:], None, stages)
        wanted = [tensor for tensor, need in zip(inputs, needed, strict=True) if need and tensor is not None]
        gradients = iter(torch.autograd.grad(out, wanted, grad, create_graph=create_graph))
    return [next(gradients) if need else None for need in needed]


def _alias(tensor: Tensor, connected: bool) -> Tensor:
    """A node of its own, so that a gradient leaves out the paths by which one input depends on another."""
    return tensor.view_as(tensor) if connected and tensor.requires_grad else tensor.detach().requires_grad_()
