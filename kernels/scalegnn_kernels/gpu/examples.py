"""Small arguments, shaped after real ones, on which each kernel is checked. They leave torch's generators alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels.attention.reference import Operands, Settings, Upstream
from scalegnn_kernels.attention.reference import forward_in_torch as attend_in_torch
from scalegnn_kernels.sorting import transpose
from scalegnn_kernels.stages import Stages, Vectors, forward_in_torch

# Empty rows, short ones, and a hub that several programs share.
_ROW_LENGTHS = (0, 3, 1, 1700, 0, 70, 2)
_COLUMNS = 301
_DENSE_ROWS = 37


def product(dense: Tensor, indptr: Tensor, indices: Tensor, values: Tensor | None) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    indptr, indices = _pattern(rng, indices)
    # Small values keep the hub's sum, and so the tolerance, near the size of the others.
    lengths = np.repeat(_ROW_LENGTHS, _ROW_LENGTHS)
    factors = rng.choice([-1, 0.5, 1], len(lengths)) / np.where(lengths > 100, 32, 1)
    return _normal(rng, dense, _COLUMNS), indptr, indices, None if values is None else _like(factors, values)


def cut(indptr: Tensor, indices: Tensor, rows: Tensor, positions: Tensor, with_entries: bool) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    chosen = rng.random(_COLUMNS) < 0.4
    numbers = np.where(chosen, chosen.cumsum() - 1, -1)
    return *_pattern(rng, indices), _like([0, 1, 3, 5, 6], rows), _like(numbers, positions), with_entries


def forward(x: Tensor, vectors: Vectors, residual: Tensor | None, stages: Stages) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    vectors = [None if vector is None else _normal(rng, vector, len(vector)) for vector in vectors]
    residual = None if residual is None else _normal(rng, residual, _DENSE_ROWS)
    if stages.keys is not None:
        stages = stages._replace(p=0.3, keys=_like(rng.integers(-(2**63), 2**63, _DENSE_ROWS), stages.keys))
    return _normal(rng, x, _DENSE_ROWS), vectors, residual, stages._replace(eps=0.1, slope=0.2)


def backward(grad: Tensor, x: Tensor, vectors: Vectors, stages: Stages, needed: Sequence[bool]) -> tuple[Any, ...]:
    x, vectors, grad, stages = forward(x, vectors, grad, stages)
    # Where an activation has a kink, rounding could put the two sides on different slopes.
    before = forward_in_torch(x.float(), vectors, None, Stages(stages.norm, stages.eps))
    return grad * (before.abs() > 1e-3), x, vectors, stages, needed


def attention_forward(indptr: Tensor, indices: Tensor, operands: Operands, settings: Settings) -> tuple[Any, ...]:
    rng, entries = np.random.default_rng(0), sum(_ROW_LENGTHS)
    indptr, indices = _pattern(rng, indices)
    indices[::3] = 0  # a hub among the columns too
    lengths = len(_ROW_LENGTHS), _COLUMNS, _COLUMNS, operands.key.size(1), entries, operands.key.size(1)
    # Few binary digits make the sums exact, so that both sides agree on the side of the leaky ReLU's kink.
    small: list[Any] = [
        None if tensor is None else _normal(rng, tensor, length).mul(4).round().div(8)
        for tensor, length in zip(operands, lengths, strict=True)
    ]
    if settings.keys is not None:
        settings = settings._replace(p=0.3, keys=_like(rng.integers(-(2**63), 2**63, entries), settings.keys))
    return indptr, indices, Operands(*small), settings._replace(slope=0.2)


def attention_backward(
    indptr: Tensor, indices: Tensor, _: Any, operands: Operands, settings: Settings, upstream: Upstream
) -> tuple[Any, ...]:
    rng = np.random.default_rng(1)
    indptr, indices, operands, settings = attention_forward(indptr, indices, operands, settings)
    lse = attend_in_torch(indptr, indices, operands, settings).lse
    grad, delta = (_normal(rng, like, len(lse)) for like in (upstream.grad, upstream.delta))
    grad_scores = None if upstream.grad_scores is None else _normal(rng, upstream.grad_scores, len(indices))
    transposed = transpose(indptr, indices, _COLUMNS)
    return indptr, indices, transposed, operands, settings, Upstream(grad, lse, delta, grad_scores)


def _pattern(rng: np.random.Generator, indices: Tensor) -> tuple[Tensor, Tensor]:
    indptr = torch.tensor([0, *np.cumsum(_ROW_LENGTHS)], device=indices.device)
    return indptr, _like(rng.integers(0, _COLUMNS, sum(_ROW_LENGTHS)), indices)


def _normal(rng: np.random.Generator, like: Tensor, length: int) -> Tensor:
    return _like(rng.standard_normal((length, *like.shape[1:])), like)


def _like(data: Any, like: Tensor) -> Tensor:
    return torch.tensor(data, dtype=like.dtype, device=like.device)
