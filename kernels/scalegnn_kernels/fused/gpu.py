"""The fused pass in Triton. With a norm, a warp holds a few whole rows, so backward finds their statistics for free."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from scalegnn_kernels.fused.reference import Gradients, Stages, Vectors
from scalegnn_kernels.gpu import tiles
from scalegnn_kernels.gpu.elements import activate, dropped
from scalegnn_kernels.gpu.spans import own_columns, own_slots, read_rows, write_rows
from scalegnn_kernels.gpu.tiles import TILES, Extent, WarpTile, count_blocks
from scalegnn_kernels.hashing import signed
from scalegnn_kernels.randomness import keep_rule

# Each program of backward has its own column sums, which are then added in a fixed order.
_MOST_WARPS = 4096
_LEAST_TURNS = 4  # so that those sums are small beside the rows
_jit = triton.jit(do_not_specialize=["num_rows", "seed", "threshold"], do_not_specialize_on_alignment=["keys"])


def forward(x: Tensor, vectors: Vectors, residual: Tensor | None, stages: Stages, tile: WarpTile = TILES[0]) -> Tensor:
    out = x.new_empty(x.shape, dtype=(x if residual is None else residual).dtype)
    extent = _extent(x, stages, tile, tables=1)
    grid = count_blocks(len(x), extent.rows), count_blocks(x.shape[1], extent.columns)
    _forward[grid](_contiguous(residual), out, *_arguments(x, vectors, stages), **_options(x, stages, extent))
    return out


def backward(
    grad: Tensor, x: Tensor, vectors: Vectors, stages: Stages, needed: Sequence[bool], tile: WarpTile = TILES[0]
) -> Gradients:
    extent = _extent(x, stages, tile, tables=2)
    slices = count_blocks(x.shape[1], extent.columns)
    most = max(1, _MOST_WARPS // (extent.warps * slices))
    programs = min(most, count_blocks(len(x), _LEAST_TURNS * extent.rows))
    grad_x = x.new_empty(x.shape) if needed[0] else None
    sums = x.new_empty((sum(needed[1:]), programs, x.shape[1]), dtype=torch.float32)
    outputs = grad_x, *_where_needed(sums, needed[1:])
    _backward[programs, slices](
        grad.contiguous(), *outputs, *_arguments(x, vectors, stages), **_options(x, stages, extent)
    )
    return [grad_x, *_where_needed(sums.sum(1) if len(sums) else sums, needed[1:])]


def _where_needed(stack: Tensor, needed: Sequence[bool]) -> list[Tensor | None]:
    return [stack[sum(needed[:place])] if need else None for place, need in enumerate(needed)]


def _extent(x: Tensor, stages: Stages, tile: WarpTile, tables: int) -> Extent:
    """A program has fewer rows where it holds several tables in registers, or widens 16 bits to 32."""
    fit = tiles.of_slices if stages.norm is None else tiles.of_whole_rows
    extent = fit(tile, x.shape[1], x.itemsize)
    return tiles.stacked(extent, extent.entries * x.itemsize // (4 * tables))


def _arguments(x: Tensor, vectors: Vectors, stages: Stages) -> tuple[Any, ...]:
    """What both kernels end with."""
    tensors = map(_contiguous, (x, *vectors, stages.keys))
    return *tensors, len(x), stages.eps, stages.slope, signed(stages.seed), *keep_rule(stages.p)


def _options(x: Tensor, stages: Stages, extent: Extent) -> dict[str, Any]:
    sizes = {"WIDTH": x.shape[1], "ROWS": extent.rows, "COLUMNS": extent.columns, "num_warps": extent.warps}
    return {"NORM": stages.norm, "ACTIVATION": stages.activation, **sizes}


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


@_jit
def _forward(
    residual: tl.tensor,
    out: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    weight: tl.tensor,
    shift: tl.tensor,
    keys: tl.tensor,
    num_rows: tl.int64,
    eps: tl.float32,
    slope: tl.float32,
    seed: tl.int64,
    threshold: tl.int32,
    scale: tl.float32,
    NORM: tl.constexpr,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = own_slots(ROWS)
    columns = own_columns(COLUMNS)
    exists = rows < num_rows
    normal, _ = _normalise(read_rows(x, rows, exists, columns, WIDTH), bias, columns, eps, WIDTH, NORM)
    y = _affine(normal, weight, shift, columns, WIDTH)
    if ACTIVATION is not None:
        y, _derivative = activate(y, slope, ACTIVATION)
    if keys is not None:
        y = dropped(y, keys, rows, exists, columns, seed, threshold, scale)
    if residual is not None:
        y += read_rows(residual, rows, exists, columns, WIDTH)
    write_rows(out, rows, exists, columns, WIDTH, y)


@_jit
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
    eps: tl.float32,
    slope: tl.float32,
    seed: tl.int64,
    threshold: tl.int32,
    scale: tl.float32,
    NORM: tl.constexpr,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    columns = own_columns(COLUMNS)
    of_bias = tl.zeros((ROWS, COLUMNS), tl.float32)
    of_weight = of_bias
    of_shift = of_bias
    first = tl.program_id(0).to(tl.int64) * ROWS
    while first < num_rows:
        rows = first + tl.arange(0, ROWS)[:, None]
        exists = rows < num_rows
        g = read_rows(grad, rows, exists, columns, WIDTH)
        normal, factor = _normalise(read_rows(x, rows, exists, columns, WIDTH), bias, columns, eps, WIDTH, NORM)
        if keys is not None:
            g = dropped(g, keys, rows, exists, columns, seed, threshold, scale)
        if ACTIVATION is not None:
            _value, derivative = activate(_affine(normal, weight, shift, columns, WIDTH), slope, ACTIVATION)
            # ReLU stops even an infinite gradient.
            g = tl.where(derivative > 0, g, 0.0) if ACTIVATION == "relu" else g * derivative
        # With `eps=0`, the rows beyond the last are NaN.
        of_shift += tl.where(exists, g, 0.0)
        of_weight += tl.where(exists, g * normal, 0.0)
        g = _affine(g, weight, None, columns, WIDTH)
        # A norm removes the gradient's part along the row itself, and layer norm its mean too.
        if NORM is not None:
            removed = normal * tl.sum(g * normal, 1, keep_dims=True)
            if NORM == "layer":
                removed += tl.sum(g, 1, keep_dims=True)
            g = (g - removed * (1 / WIDTH)) * factor
        of_bias += tl.where(exists, g, 0.0)
        if grad_x is not None:
            write_rows(grad_x, rows, exists, columns, WIDTH, g)
        first += tl.num_programs(0) * ROWS
    _store_sums(bias_sums, of_bias, columns, WIDTH)
    _store_sums(weight_sums, of_weight, columns, WIDTH)
    _store_sums(shift_sums, of_shift, columns, WIDTH)


@triton.jit
def _normalise(
    y: tl.tensor, bias: tl.tensor, columns: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, NORM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The normalised rows, zero beyond their width, and the factor that each was multiplied by."""
    y = _affine(y, None, bias, columns, WIDTH)
    if NORM == "layer":
        y = tl.where(columns < WIDTH, y - tl.sum(y, 1, keep_dims=True) / WIDTH, 0.0)
    factor = tl.full((y.shape[0], 1), 1.0, tl.float32)
    if NORM is not None:
        factor = tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / WIDTH + eps)
    return y * factor, factor


@triton.jit
def _affine(y: tl.tensor, weight: tl.tensor, shift: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    if weight is not None:
        y *= _read_vector(weight, y, columns, WIDTH)
    if shift is not None:
        y += _read_vector(shift, y, columns, WIDTH)
    return y


@triton.jit
def _read_vector(vector: tl.tensor, like: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Once for each row, so that each lane loads the columns that it needs itself."""
    pointers = tl.broadcast_to(vector + columns, like.shape)
    return tl.load(pointers, columns < WIDTH, 0.0).to(tl.float32)


@triton.jit
def _store_sums(sums: tl.tensor, tile: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> None:
    if sums is not None:
        tl.store(sums + tl.program_id(0) * WIDTH + columns, tl.sum(tile, 0, keep_dims=True), columns < WIDTH)
