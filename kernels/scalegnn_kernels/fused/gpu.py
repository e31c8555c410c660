"""The fused pass in Triton. A program holds a few whole rows, so backward finds their statistics again for free."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from scalegnn_kernels.fused.reference import Gradients, Stages, Vectors
from scalegnn_kernels.gpu.elements import activate, levels
from scalegnn_kernels.hashing import signed
from scalegnn_kernels.randomness import keep_rule

_TILE = 1024
# Each program of backward has its own column sums, which are then added in a fixed order.
_MAX_PROGRAMS = 1024
_CHANGING = ["num_rows", "seed", "threshold"]


def forward(x: Tensor, vectors: Vectors, residual: Tensor | None, stages: Stages) -> Tensor:
    out = x.new_empty(x.shape, dtype=(x if residual is None else residual).dtype)
    arguments, options = _arguments(x, vectors, stages)
    _forward[(triton.cdiv(len(x), options["ROWS"]),)](_contiguous(residual), out, *arguments, **options)
    return out


def backward(grad: Tensor, x: Tensor, vectors: Vectors, stages: Stages, needed: Sequence[bool]) -> Gradients:
    arguments, options = _arguments(x, vectors, stages)
    programs = min(_MAX_PROGRAMS, triton.cdiv(len(x), options["ROWS"]))
    grad_x = x.new_empty(x.shape) if needed[0] else None
    sums = [x.new_empty((programs, x.shape[1]), dtype=torch.float32) if need else None for need in needed[1:]]
    _backward[(programs,)](grad.contiguous(), grad_x, *sums, *arguments, **options)
    return [grad_x, *(None if partial is None else partial.sum(0) for partial in sums)]


def _arguments(x: Tensor, vectors: Vectors, stages: Stages) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """What both kernels end with."""
    columns = triton.next_power_of_2(x.shape[1])
    tensors = map(_contiguous, (x, *vectors, stages.keys))
    arguments = (*tensors, *x.shape, stages.eps, stages.slope, signed(stages.seed), *keep_rule(stages.p))
    tile = {"ROWS": max(1, _TILE // columns), "COLUMNS": columns, "num_warps": 4 if columns <= 2 * _TILE else 16}
    return arguments, {"NORM": stages.norm, "ACTIVATION": stages.activation, **tile}


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


@triton.jit(do_not_specialize=_CHANGING)
def _forward(
    residual: tl.tensor,
    out: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    weight: tl.tensor,
    shift: tl.tensor,
    keys: tl.tensor,
    num_rows: tl.int64,
    width: tl.tensor,
    eps: tl.float32,
    slope: tl.float32,
    seed: tl.int64,
    threshold: tl.int32,
    scale: tl.float32,
    NORM: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    at, inside = rows * width + columns, (rows < num_rows) & (columns < width)
    normal, _ = _normalise(_read(x, at, inside), bias, columns, width, eps, NORM)
    y = _affine(normal, weight, shift, columns, width)
    if ACTIVATION is not None:
        y, _derivative = activate(y, slope, ACTIVATION)
    if keys is not None:
        y = tl.where(levels(seed, tl.load(keys + rows, rows < num_rows, 0), columns) >= threshold, y * scale, 0.0)
    if residual is not None:
        y += _read(residual, at, inside)
    tl.store(out + at, y, inside)


@triton.jit(do_not_specialize=_CHANGING)
def _backward(
    grad: tl.tensor,
    grad_x: tl.tensor,
    bias_sums: tl.tensor,
    weight_sums: tl.tensor,
    shift_sums: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    weight: tl.tensor,
    shift: tl.tensor,
    keys: tl.tensor,
    num_rows: tl.int64,
    width: tl.tensor,
    eps: tl.float32,
    slope: tl.float32,
    seed: tl.int64,
    threshold: tl.int32,
    scale: tl.float32,
    NORM: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    columns = tl.arange(0, COLUMNS)[None, :]
    of_bias = tl.zeros((ROWS, COLUMNS), tl.float32)
    of_weight, of_shift = of_bias, of_bias
    first = tl.program_id(0).to(tl.int64) * ROWS
    while first < num_rows:
        rows = first + tl.arange(0, ROWS)[:, None]
        at, inside = rows * width + columns, (rows < num_rows) & (columns < width)
        normal, factor = _normalise(_read(x, at, inside), bias, columns, width, eps, NORM)
        g = _read(grad, at, inside)
        if keys is not None:
            g = tl.where(levels(seed, tl.load(keys + rows, rows < num_rows, 0), columns) >= threshold, g * scale, 0.0)
        if ACTIVATION is not None:
            _value, derivative = activate(_affine(normal, weight, shift, columns, width), slope, ACTIVATION)
            # ReLU stops even an infinite gradient.
            g = tl.where(derivative > 0, g, 0.0) if ACTIVATION == "relu" else g * derivative
        # With `eps=0`, the rows beyond the last are NaN.
        of_shift += tl.where(inside, g, 0.0)
        of_weight += tl.where(inside, g * normal, 0.0)
        g = _affine(g, weight, None, columns, width)
        # A norm removes the gradient's part along the row itself, and layer norm its mean too.
        if NORM is not None:
            removed = normal * tl.sum(g * normal, 1, keep_dims=True)
            if NORM == "layer":
                removed += tl.sum(g, 1, keep_dims=True)
            g = (g - removed / width) * factor
        of_bias += tl.where(inside, g, 0.0)
        if grad_x is not None:
            tl.store(grad_x + at, g, inside)
        first += tl.num_programs(0) * ROWS
    _store_sums(bias_sums, of_bias, columns, width)
    _store_sums(weight_sums, of_weight, columns, width)
    _store_sums(shift_sums, of_shift, columns, width)


@triton.jit
def _read(tensor: tl.tensor, at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(tensor + at, inside, 0.0).to(tl.float32)


@triton.jit
def _normalise(
    y: tl.tensor, bias: tl.tensor, columns: tl.tensor, width: tl.tensor, eps: tl.tensor, NORM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The normalised rows, zero beyond their width, and the factor that each was multiplied by."""
    y = _affine(y, None, bias, columns, width)
    if NORM == "layer":
        y = tl.where(columns < width, y - tl.sum(y, 1, keep_dims=True) / width, 0.0)
    factor = tl.full((y.shape[0], 1), 1.0, tl.float32)
    if NORM is not None:
        factor = tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / width + eps)
    return y * factor, factor


@triton.jit
def _affine(y: tl.tensor, weight: tl.tensor, shift: tl.tensor, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    if weight is not None:
        y *= _read(weight, columns, columns < width)
    if shift is not None:
        y += _read(shift, columns, columns < width)
    return y


@triton.jit
def _store_sums(sums: tl.tensor, tile: tl.tensor, columns: tl.tensor, width: tl.tensor) -> None:
    if sums is not None:
        tl.store(sums + tl.program_id(0) * width + columns, tl.sum(tile, 0, keep_dims=True), columns < width)
