"""The fused pass on the CPU. Stages are chosen at run time, and a row stays in the first cache while it is reread."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels.activations import ACTIVATIONS, activate, pull_back
from scalegnn_kernels.buffers import empty
from scalegnn_kernels.fused.reference import NORMS, Gradients, Stages, Vectors
from scalegnn_kernels.hashing import stream
from scalegnn_kernels.jit import as_array, kernel
from scalegnn_kernels.lanes import LANES, full, keep_drawn, keep_first, read, write
from scalegnn_kernels.randomness import keep_rule
from scalegnn_kernels.threads import count_parts, even_range, launch
from scalegnn_kernels.vectors import multiply_add, prefetch, sum_lanes

DTYPES = (torch.float32, torch.bfloat16)

_LAYER = NORMS.index("layer")
# Each block has its own column sums, so that the gradients do not depend on the number of threads.
_BLOCK_ROWS = 256
_PREFETCH_ELEMENTS = 1024
# An absent operand is an empty array, as `None` would be another signature to compile.
_NO_KEYS = np.empty(0, np.int64)
_NO_STATISTICS = np.empty((0, 2), np.float32)


def forward(x: Tensor, vectors: Vectors, residual: Tensor | None, stages: Stages) -> tuple[Tensor, Tensor | None]:
    """The result, and with a norm each row's mean and reciprocal deviation."""
    out = empty(x.shape, (x if residual is None else residual).dtype, x.device)
    statistics = None if stages.norm is None else x.new_empty((x.shape[0], 2), dtype=torch.float32)
    target = as_array(out)
    added = target[:0] if residual is None else as_array(residual)
    arguments = _arguments(x, vectors, statistics, stages)
    launch(_forward, count_parts(x.numel() // 4), *arguments, stages.eps, added, target)
    return out, statistics


def backward(
    grad: Tensor, x: Tensor, vectors: Vectors, statistics: Tensor | None, stages: Stages, needed: Sequence[bool]
) -> Gradients:
    """The gradients that are `needed`; those of the vectors in fp32."""
    num_rows, width = x.shape
    grad_x = empty((num_rows if needed[0] else 0, width), x.dtype, x.device)
    blocks = -(-num_rows // _BLOCK_ROWS)
    sums = np.empty((blocks, 4, -(-width // LANES) * LANES), np.float32)
    arguments = _arguments(x, vectors, statistics, stages)
    launch(_backward, min(blocks, count_parts(x.numel() // 4)), *arguments, as_array(grad), as_array(grad_x), sums)
    totals = [torch.from_numpy(_total(sums, i, width)) if need else None for i, need in enumerate(needed[1:])]
    return [grad_x if needed[0] else None, *totals]


def _arguments(x: Tensor, vectors: Vectors, statistics: Tensor | None, stages: Stages) -> tuple[Any, ...]:
    """What both kernels start with."""
    pairs = zip(vectors, _neutral_vectors(x.shape[1]), strict=True)
    bias, weight, shift = [neutral if vector is None else as_array(vector.float()) for vector, neutral in pairs]
    kept = _NO_STATISTICS if statistics is None else as_array(statistics)
    norm = -1 if stages.norm is None else NORMS.index(stages.norm)
    activation = -1 if stages.activation is None else ACTIVATIONS.index(stages.activation)
    keys = _NO_KEYS if stages.keys is None else as_array(stages.keys)
    dropout = (np.uint64(stages.seed), keys, *keep_rule(stages.p))
    return as_array(x), bias, weight, shift, kept, norm, activation, stages.slope, *dropout


@functools.lru_cache(maxsize=32)
def _neutral_vectors(width: int) -> tuple[np.ndarray, ...]:
    return tuple(np.full(width, value, np.float32) for value in (0, 1, 0))


@kernel
def _forward(
    x: np.ndarray,
    bias: np.ndarray,
    weight: np.ndarray,
    shift: np.ndarray,
    statistics: np.ndarray,
    norm: int,
    activation: int,
    slope: float,
    seed: np.uint64,
    keys: np.ndarray,
    threshold: int,
    scale: float,
    eps: float,
    residual: np.ndarray,
    out: np.ndarray,
    part: int,
    parts: int,
) -> None:
    start, stop = even_range(len(x), part, parts)
    width = x.shape[1]
    for row in range(start, stop):
        first, mean, factor = row * width, np.float32(0), np.float32(1)
        if norm == _LAYER:
            total = full(0)
            for column in range(0, width, LANES):
                total = total + (read(x, first + column, width - column) + read(bias, column, width - column))
            mean = sum_lanes(total) / np.float32(width)
        if norm >= 0:
            total = full(0)
            for column in range(0, width, LANES):
                count = width - column
                deviation = keep_first(read(x, first + column, count) + read(bias, column, count) - mean, count)
                total = multiply_add(deviation, deviation, total)
            factor = np.float32(1) / np.sqrt(sum_lanes(total) / np.float32(width) + np.float32(eps))
            statistics[row, 0], statistics[row, 1] = mean, factor

        state = stream(seed, keys[row]) if len(keys) else seed
        for column in range(0, width, LANES):
            at, count = first + column, width - column
            prefetch(x, at + _PREFETCH_ELEMENTS)
            prefetch(out, at + _PREFETCH_ELEMENTS)
            normal = (read(x, at, count) + read(bias, column, count) - mean) * factor
            y = multiply_add(normal, read(weight, column, count), read(shift, column, count))
            y = activate(activation, y, slope)
            if len(keys):
                y = keep_drawn(y * scale, state, column, threshold)
            if len(residual):
                prefetch(residual, at + _PREFETCH_ELEMENTS)
                y = y + read(residual, at, count)
            write(y, out, at, count)


@kernel
def _backward(
    x: np.ndarray,
    bias: np.ndarray,
    weight: np.ndarray,
    shift: np.ndarray,
    statistics: np.ndarray,
    norm: int,
    activation: int,
    slope: float,
    seed: np.uint64,
    keys: np.ndarray,
    threshold: int,
    scale: float,
    grad: np.ndarray,
    grad_x: np.ndarray,
    sums: np.ndarray,
    part: int,
    parts: int,
) -> None:
    """A block's `sums` are the gradients of bias, weight and shift, and scratch for that of a normalised row."""
    start, stop = even_range(len(sums), part, parts)
    width, padded = x.shape[1], sums.shape[2]
    for block in range(start, stop):
        of_bias = 4 * block * padded
        of_weight, of_shift, of_normal = of_bias + padded, of_bias + 2 * padded, of_bias + 3 * padded
        for at in range(of_bias, of_normal, LANES):
            write(full(0), sums, at, LANES)
        for row in range(block * _BLOCK_ROWS, min((block + 1) * _BLOCK_ROWS, len(x))):
            first, mean, factor = row * width, np.float32(0), np.float32(1)
            if norm >= 0:
                mean, factor = statistics[row, 0], statistics[row, 1]
            state = stream(seed, keys[row]) if len(keys) else seed
            total = along = full(0)
            for column in range(0, width, LANES):
                at, count = first + column, width - column
                prefetch(x, at + _PREFETCH_ELEMENTS)
                prefetch(grad, at + _PREFETCH_ELEMENTS)
                normal = (read(x, at, count) + read(bias, column, count) - mean) * factor
                gain, g = read(weight, column, count), read(grad, at, count)
                if len(keys):
                    g = keep_drawn(g * scale, state, column, threshold)
                g = pull_back(activation, multiply_add(normal, gain, read(shift, column, count)), slope, g)
                write(read(sums, of_shift + column, LANES) + g, sums, of_shift + column, LANES)
                write(multiply_add(g, normal, read(sums, of_weight + column, LANES)), sums, of_weight + column, LANES)
                g = g * gain
                write(g, sums, of_normal + column, LANES)
                total, along = total + g, multiply_add(g, normal, along)

            # A norm removes the gradient's part along the row itself, and layer norm its mean too.
            offset = sum_lanes(total) / np.float32(width) if norm == _LAYER else np.float32(0)
            projection = sum_lanes(along) / np.float32(width)
            for column in range(0, width, LANES):
                at, count = first + column, width - column
                g = read(sums, of_normal + column, LANES)
                if norm >= 0:
                    normal = (read(x, at, count) + read(bias, column, count) - mean) * factor
                    g = (g - offset - normal * projection) * factor
                write(read(sums, of_bias + column, LANES) + g, sums, of_bias + column, LANES)
                if len(grad_x):
                    prefetch(grad_x, at + _PREFETCH_ELEMENTS)
                    write(g, grad_x, at, count)


@kernel
def _total(sums: np.ndarray, which: int, width: int) -> np.ndarray:
    total = np.zeros(width)
    for block in range(len(sums)):
        for column in range(width):
            total[column] += sums[block, which, column]
    return total.astype(np.float32)
