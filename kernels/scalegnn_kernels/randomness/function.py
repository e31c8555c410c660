"""Keyed random numbers: the checks of its arguments, and the choice of a form for their device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels.autograd import Function
from scalegnn_kernels.buffers import empty
from scalegnn_kernels.gpu import examples, guard, parts
from scalegnn_kernels.gpu.picks import CallSizes
from scalegnn_kernels.hashing import mix
from scalegnn_kernels.jit import as_array, runs_numba
from scalegnn_kernels.randomness import cpu
from scalegnn_kernels.randomness.reference import drop_in_torch, keep_rule, uniform_in_torch
from scalegnn_kernels.threads import count_parts, launch


def uniform(seed: int, keys: Tensor, width: int) -> Tensor:
    """Uniform numbers in `[0, 1)`: fp32 `[R, width]` for int64 `keys` of shape `[R]`."""
    _check_keys(keys)
    if not runs_numba(keys):
        return (_uniform_in_triton if len(keys) and width else uniform_in_torch)(keys, mix(seed), width)
    out = empty((len(keys), width), torch.float32, keys.device)
    launch(cpu.uniform, count_parts(out.numel() // 4 + len(keys)), np.uint64(mix(seed)), as_array(keys), as_array(out))
    return out


def _uniform_example(keys: Tensor, seed: int, width: int) -> tuple[Tensor, int, int]:
    return keys.new_tensor([0, 5, -(2**63)]), seed, 3


_uniform_in_triton = guard.Guard("randomness.uniform", uniform_in_torch, _uniform_example)


def dropout(x: Tensor, p: float, seed: int, keys: Tensor) -> Tensor:
    """Keep the elements of `x`, `[R, F]`, where `uniform(seed, keys, F) >= p`, and divide them by `1 - p`.

    Backward draws the mask again instead of storing it.
    """
    check_dropout(x, p, keys)
    return drop(x, p, mix(seed), keys)


def drop(x: Tensor, p: float, seed: int, keys: Tensor) -> Tensor:
    """`dropout`, for checked arguments and a mixed seed."""
    return _Dropout.apply(x, p, seed, keys)


def check_dropout(x: Tensor, p: float, keys: Tensor) -> None:
    _check_keys(keys)
    if not 0 <= p <= 1:
        raise ValueError(f"The dropout probability is {p}, but must be between 0 and 1.")
    if x.dim() != 2 or x.shape[:1] != keys.shape or x.device != keys.device:
        raise ValueError(f"'x' must be [{len(keys)}, F] on {keys.device}, but is {list(x.shape)} on {x.device}.")
    if not x.is_floating_point():
        raise TypeError(f"'x' must hold floating-point numbers, but is {x.dtype}.")


class _Dropout(Function):
    """A diagonal linear map, and so its own adjoint."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, p: float, seed: int, keys: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.mask = (p, seed, keys)
        return _drop(x, p, seed, keys)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None, None]:
        if grad is None:
            return None, None, None, None
        return _Dropout.apply(grad, *ctx.mask), None, None, None


def _drop(x: Tensor, p: float, seed: int, keys: Tensor) -> Tensor:
    if not runs_numba(x):
        return (_drop_in_triton if x.dtype in guard.DTYPES and x.numel() else drop_in_torch)(x, p, seed, keys)
    if x.dtype == torch.float16:
        return _drop(x.float(), p, seed, keys).half()
    threshold, scale = keep_rule(p)
    out = empty(x.shape, x.dtype, x.device)
    factor = np.float64(scale) if x.dtype == torch.float64 else np.float32(scale)
    arguments = (np.uint64(seed), as_array(keys), threshold, factor, as_array(x), as_array(out))
    launch(cpu.dropout, count_parts(x.numel() // 4 + len(keys)), *arguments)
    return out


def _drop_example(x: Tensor, p: float, seed: int, keys: Tensor) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    keys = examples.like(rng.integers(-(2**63), 2**63, examples.DENSE_ROWS), keys)
    return examples.normal(rng, x, examples.DENSE_ROWS), 0.3, seed, keys


def _drop_work(x: Tensor, *_: Any) -> CallSizes:
    return CallSizes(x.dtype, x.shape[1], len(x))


def _drop_part(share: float, x: Tensor, p: float, seed: int, keys: Tensor) -> tuple[Any, ...]:
    return parts.of_rows(x, share), p, seed, parts.of_rows(keys, share)


_drop_in_triton = guard.Guard("randomness.drop", drop_in_torch, _drop_example, _drop_work, _drop_part)


def _check_keys(keys: Tensor) -> None:
    if keys.dtype != torch.int64 or keys.dim() != 1:
        raise ValueError(f"'keys' must be an int64 vector, but is {keys.dtype} of shape {list(keys.shape)}.")
