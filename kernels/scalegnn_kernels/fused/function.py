"""The fused pass: the checks of its arguments, the choice of a form, and its gradients."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels.activations import ACTIVATIONS
from scalegnn_kernels.autograd import Function
from scalegnn_kernels.formulas import elementwise
from scalegnn_kernels.fused import cpu
from scalegnn_kernels.fused.reference import (
    NORMS,
    Gradients,
    Stages,
    Vectors,
    backward_in_torch,
    forward_in_torch,
)
from scalegnn_kernels.gpu import examples, guard, parts
from scalegnn_kernels.gpu.picks import CallSizes
from scalegnn_kernels.hashing import mix
from scalegnn_kernels.jit import runs_numba
from scalegnn_kernels.randomness import check_dropout

# A Triton program holds a whole row in registers.
_MAX_TRITON_WIDTH = 8192


def row_pass(
    x: Tensor,
    *,
    bias: Tensor | None = None,
    norm: str | None = None,
    weight: Tensor | None = None,
    shift: Tensor | None = None,
    eps: float = 1e-5,
    activation: str | None = None,
    slope: float = 0.01,
    p: float = 0.0,
    seed: int = 0,
    keys: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`residual + dropout(activation(normalise(x + bias) * weight + shift))`, where every stage is optional.

    Backward needs `x` at most, never the result, which may therefore be written in place.

    Args:
        x: `[R, F]`. The arithmetic is in fp32, or in fp64 for an fp64 result.
        bias: `[F]`, like `weight` and `shift`. All three apply without a norm too.
        norm: `"layer"` or `"rms"`, over each row.
        activation: One of `ACTIVATIONS`. `slope` is that of `"leaky_relu"`.
        p: With `seed` and `keys`, as in `dropout`.
        residual: `[R, F]`.

    Returns:
        A new `[R, F]` tensor in the common dtype of `x` and `residual`, whatever autocast says.
    """
    if x.dim() != 2:
        raise ValueError(f"'x' must be [R, F], but is {list(x.shape)}.")
    if not x.is_floating_point():
        raise TypeError(f"'x' must hold floating-point numbers, but is {x.dtype}.")
    if norm is not None and norm not in NORMS:
        raise ValueError(f"'norm' is {norm!r}, but must be None or one of {NORMS}.")
    if activation is not None and activation not in ACTIVATIONS:
        raise ValueError(f"'activation' is {activation!r}, but must be None or one of {ACTIVATIONS}.")
    for name, vector in (("bias", bias), ("weight", weight), ("shift", shift)):
        if vector is not None:
            _check_operand(name, vector, (x.shape[1],), x.device)
    if residual is not None:
        _check_operand("residual", residual, x.shape, x.device)
        if residual.dtype != x.dtype:
            residual = residual.to(torch.promote_types(x.dtype, residual.dtype))
    if p == 0:
        stages = Stages(norm, float(eps), activation, float(slope))
    elif keys is None:
        raise ValueError(f"Dropout with p={p} needs 'keys', an int64 id for each row.")
    else:
        check_dropout(x, p, keys)
        stages = Stages(norm, float(eps), activation, float(slope), float(p), mix(seed), keys)
    if torch.is_grad_enabled():
        return _RowPass.apply(x, bias, weight, shift, residual, stages)
    return _forward(x, (bias, weight, shift), residual, stages)[0]


def _check_operand(name: str, tensor: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    if tensor.shape != shape or tensor.device != device:
        raise ValueError(f"'{name}' must be {list(shape)} on {device}, but is {list(tensor.shape)} on {tensor.device}.")


class _RowPass(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *operands: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        *vectors, residual, stages = operands
        out, statistics = _forward(x, vectors, residual, stages)
        ctx.stages, ctx.dtype = stages, x.dtype
        if any(ctx.needs_input_grad[:4]):
            reads_x = stages.norm is not None or stages.activation is not None or ctx.needs_input_grad[2]
            ctx.save_for_backward(x if reads_x else None, statistics, *vectors)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        needed, stages = list(ctx.needs_input_grad[:4]), ctx.stages
        gradients: Gradients = [None] * 4
        if any(needed):
            x, statistics, *vectors = ctx.saved_tensors
            only_adds = x is None and vectors[1] is None and stages.keys is None
            passes_through = only_adds and needed[0]
            needed[0] &= not only_adds
            if any(needed):
                # Where `x` was not saved, any values give the same gradients.
                x = grad.detach().to(ctx.dtype) if x is None else x
                gradients = _backward(grad, x, vectors, statistics, stages, needed)
            if passes_through:
                gradients[0] = grad
        return *gradients, grad if ctx.needs_input_grad[4] else None, None


def _forward(x: Tensor, vectors: Vectors, residual: Tensor | None, stages: Stages) -> tuple[Tensor, Tensor | None]:
    """The result, and the rows' statistics if a kernel has kept them."""
    dtype = (x if residual is None else residual).dtype
    if _suits_numba(x, dtype):
        return cpu.forward(x, vectors, residual, stages)
    forward = _triton_forward if _suits_triton(x, dtype) else forward_in_torch
    return forward(x, vectors, residual, stages), None


def _backward(
    grad: Tensor, x: Tensor, vectors: Vectors, statistics: Tensor | None, stages: Stages, needed: list[bool]
) -> Gradients:
    # In grad mode the gradients must be differentiable themselves.
    final = not torch.is_grad_enabled()
    if final and _suits_numba(x, grad.dtype):
        return cpu.backward(grad, x, vectors, statistics, stages, needed)
    only_activates = stages.norm is None and stages.keys is None and all(vector is None for vector in vectors)
    if not final and only_activates and elementwise.suits(stages.activation, x, grad):
        return [elementwise.activation_gradient(stages.activation, x, grad), None, None, None]
    backward = _triton_backward if final and _suits_triton(x, grad.dtype) else backward_in_torch
    return backward(grad, x, vectors, stages, needed)


def _suits_numba(x: Tensor, result: torch.dtype) -> bool:
    return runs_numba(x) and x.dtype in cpu.DTYPES and result in cpu.DTYPES and x.numel() > 0


def _suits_triton(x: Tensor, result: torch.dtype) -> bool:
    return result in guard.DTYPES and x.numel() > 0 and x.shape[1] <= _MAX_TRITON_WIDTH


def _forward_example(x: Tensor, vectors: Vectors, residual: Tensor | None, stages: Stages) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    vectors = [None if vector is None else examples.normal(rng, vector, len(vector)) for vector in vectors]
    residual = None if residual is None else examples.normal(rng, residual, examples.DENSE_ROWS)
    if stages.keys is not None:
        stages = stages._replace(
            p=0.3, keys=examples.like(rng.integers(-(2**63), 2**63, examples.DENSE_ROWS), stages.keys)
        )
    return examples.normal(rng, x, examples.DENSE_ROWS), vectors, residual, stages._replace(eps=0.1, slope=0.2)


def _backward_example(
    grad: Tensor, x: Tensor, vectors: Vectors, stages: Stages, needed: Sequence[bool]
) -> tuple[Any, ...]:
    x, vectors, grad, stages = _forward_example(x, vectors, grad, stages)
    # Where an activation has a kink, rounding could put the two sides on different slopes.
    before = forward_in_torch(x.float(), vectors, None, Stages(stages.norm, stages.eps))
    return grad * (before.abs() > 1e-3), x, vectors, stages, needed


def _work(x: Tensor, *_: Any) -> CallSizes:
    return CallSizes(x.dtype, x.shape[1], len(x))


def _forward_part(
    share: float, x: Tensor, vectors: Vectors, residual: Tensor | None, stages: Stages
) -> tuple[Any, ...]:
    stages = stages._replace(keys=parts.of_optional(stages.keys, share))
    return parts.of_rows(x, share), vectors, parts.of_optional(residual, share), stages


def _backward_part(
    share: float, grad: Tensor, x: Tensor, vectors: Vectors, stages: Stages, needed: Sequence[bool]
) -> tuple[Any, ...]:
    x, vectors, grad, stages = _forward_part(share, x, vectors, grad, stages)
    return grad, x, vectors, stages, needed


_triton_forward = guard.Guard("fused.forward", forward_in_torch, _forward_example, _work, _forward_part)
_triton_backward = guard.Guard("fused.backward", backward_in_torch, _backward_example, _work, _backward_part)
