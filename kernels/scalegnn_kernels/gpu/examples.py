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


def product(
    dense: Tensor, indptr: Tensor, indices: Tensor, values: Tensor | None, rows: Tensor | None, live: Tensor | None
) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    indptr, indices = pattern(rng, indices)
    # Small values keep the hub's sum, and so the tolerance, near the size of the others.
    lengths = np.repeat(_ROW_LENGTHS, _ROW_LENGTHS)
    factors = rng.choice([-1, 0.5, 1], len(lengths)) / np.where(lengths > 100, 32, 1)
    dense = _normal(rng, dense, _COLUMNS)
    live = None if live is None else like(rng.random(_COLUMNS) < 0.5, live)
    dense = dense if live is None else dense * live[:, None]
    rows = None if rows is None else like([5, 3, 0, 5], rows)
    return dense, indptr, indices, None if values is None else like(factors, values), rows, live


def entry_dots(left: Tensor, right: Tensor, rows: Tensor, columns: Tensor) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    ends = (like(rng.integers(0, _DENSE_ROWS, 50), model) for model in (rows, columns))
    return _normal(rng, left, _DENSE_ROWS), _normal(rng, right, _DENSE_ROWS), *ends


def cut_count(indptr: Tensor, indices: Tensor, rows: Tensor, table: Tensor, base: int) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    chosen = rng.random(_COLUMNS) < 0.4
    numbers = np.where(chosen, chosen.cumsum() + 6, rng.integers(0, 7, _COLUMNS))
    return *pattern(rng, indices), like([0, 1, 3, 5, 6], rows), like(numbers, table), 7


def cut_write(indptr: Tensor, indices: Tensor, rows: Tensor, table: Tensor, base: int, *_: object) -> tuple[Any, ...]:
    arguments = indptr, indices, rows, table, base = cut_count(indptr, indices, rows, table, base)
    is_kept, bounds = (table[indices] >= base).tolist(), indptr.tolist()
    ends = np.cumsum([0, *(sum(is_kept[bounds[row] : bounds[row + 1]]) for row in rows.tolist())])
    return *arguments, like(ends, indptr), int(ends[-1])


def permutation(values: Tensor, size: int, seed: int, inverse: bool) -> tuple[Any, ...]:
    size = 3 << 41
    return like([-1, size, *np.random.default_rng(0).integers(0, size, 9)], values), size, seed, inverse


def moments(x: Tensor) -> tuple[Any, ...]:
    return (_normal(np.random.default_rng(0), x, _COLUMNS) + 3,)


def walk_step(nodes: Tensor, numbers: Tensor, _: Tensor, indices: Tensor, seed: int, turn: int) -> tuple[Any, ...]:
    return like(range(-1, 7), nodes), like(range(8), numbers), *pattern(np.random.default_rng(0), indices), seed, turn


def wander(numbers: Tensor, sizes: Tensor, seed: int) -> tuple[Any, ...]:
    return like(range(8), numbers), like([5, 0, 1 << 40], sizes), seed


def forward(x: Tensor, vectors: Vectors, residual: Tensor | None, stages: Stages) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    vectors = [None if vector is None else _normal(rng, vector, len(vector)) for vector in vectors]
    residual = None if residual is None else _normal(rng, residual, _DENSE_ROWS)
    if stages.keys is not None:
        stages = stages._replace(p=0.3, keys=like(rng.integers(-(2**63), 2**63, _DENSE_ROWS), stages.keys))
    return _normal(rng, x, _DENSE_ROWS), vectors, residual, stages._replace(eps=0.1, slope=0.2)


def backward(grad: Tensor, x: Tensor, vectors: Vectors, stages: Stages, needed: Sequence[bool]) -> tuple[Any, ...]:
    x, vectors, grad, stages = forward(x, vectors, grad, stages)
    # Where an activation has a kink, rounding could put the two sides on different slopes.
    before = forward_in_torch(x.float(), vectors, None, Stages(stages.norm, stages.eps))
    return grad * (before.abs() > 1e-3), x, vectors, stages, needed


def attention_forward(indptr: Tensor, indices: Tensor, operands: Operands, settings: Settings) -> tuple[Any, ...]:
    rng, entries = np.random.default_rng(0), sum(_ROW_LENGTHS)
    indptr, indices = pattern(rng, indices)
    indices[::3] = 0  # a hub among the columns too
    lengths = len(_ROW_LENGTHS), _COLUMNS, _COLUMNS, operands.key.size(1), entries, operands.key.size(1)
    # Few binary digits make the sums exact, so that both sides agree on the side of the leaky ReLU's kink.
    small: list[Any] = [
        None if tensor is None else _normal(rng, tensor, length).mul(4).round().div(8)
        for tensor, length in zip(operands, lengths, strict=True)
    ]
    if settings.keys is not None:
        settings = settings._replace(p=0.3, keys=like(rng.integers(-(2**63), 2**63, entries), settings.keys))
    return indptr, indices, Operands(*small), settings._replace(slope=0.2)


def attention_backward(
    indptr: Tensor, indices: Tensor, given: Any, operands: Operands, settings: Settings, upstream: Upstream
) -> tuple[Any, ...]:
    rng = np.random.default_rng(1)
    indptr, indices, operands, settings = attention_forward(indptr, indices, operands, settings)
    lse = attend_in_torch(indptr, indices, operands, settings).lse
    grad, delta = (_normal(rng, model, len(lse)) for model in (upstream.grad, upstream.delta))
    grad_scores = None if upstream.grad_scores is None else _normal(rng, upstream.grad_scores, len(indices))
    *arrays, order = transpose(indptr, indices, _COLUMNS)
    transposed = *arrays, None if given[2] is None else order.to(given[2].dtype)
    return indptr, indices, transposed, operands, settings, Upstream(grad, lse, delta, grad_scores)


def num_columns() -> int:
    return _COLUMNS


def pattern(rng: np.random.Generator, indices: Tensor) -> tuple[Tensor, Tensor]:
    indptr = torch.tensor([0, *np.cumsum(_ROW_LENGTHS)], device=indices.device)
    return indptr, like(rng.integers(0, _COLUMNS, sum(_ROW_LENGTHS)), indices)


def _normal(rng: np.random.Generator, model: Tensor, length: int) -> Tensor:
    return like(rng.standard_normal((length, *model.shape[1:])), model)


def like(data: Any, model: Tensor) -> Tensor:
    return torch.tensor(data, dtype=model.dtype, device=model.device)
