"""What sparse attention computes: its operands, and the reference in plain torch."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from scalegnn_kernels.hashing import mix
from scalegnn_kernels.nesting import nested_autograd
from scalegnn_kernels.randomness import keep_rule, levels_in_torch
from scalegnn_kernels.rows import row_indices
from scalegnn_kernels.vectors import sum_dtype

# The log-sum-exp of a row without entries. It is finite, so that differences of it are numbers.
LOWEST = -3e38
# The most elements that the reference gathers at once.
_GATHER_LIMIT = 2**22

# A pattern's `indptr` and `indices` once it is transposed, and the position that each entry had, if that matters.
Transposed = tuple[Tensor, Tensor, Tensor | None]


class Operands(NamedTuple):
    """For H heads. Entry e, in row i and column j, has the shift `s = projection @ edge[e]`, or none.

    Without `att` its score is `query[i] · (key[j] + s) / √S`, and its message `value[j] + s`.
    With `att` its score is `att · leaky_relu(query[i] + key[j] + s)`, and its message `value[j]`.
    """

    query: Tensor  # [rows, H, S]
    key: Tensor  # [columns, H, S]
    value: Tensor | None = None  # [columns, H, C]; by default the keys
    att: Tensor | None = None  # [H, S]
    edge: Tensor | None = None  # [entries, D]
    projection: Tensor | None = None  # [H, S, D]

    @property
    def messages(self) -> Tensor:
        return self.key if self.value is None else self.value


class Settings(NamedTuple):
    """The weights are dropped as `dropout(weights, p, seed, keys)` would, were `first_head` columns before them."""

    slope: float = 0.2
    p: float = 0.0
    seed: int = 0
    keys: Tensor | None = None  # int64 [entries]
    first_head: int = 0
    with_scores: bool = False


class Attended(NamedTuple):
    out: Tensor  # [rows, H, C], in the dtype of the values
    lse: Tensor  # [rows, H], the log-sum-exp of each row's scores
    scores: Tensor | None  # [entries, H]


class Upstream(NamedTuple):
    """What backward needs of each row. Where rows go on in other matrices, `lse` and `delta` cover those too."""

    grad: Tensor  # of `out`
    lse: Tensor
    delta: Tensor  # [rows, H]: `grad · out`, less the gradient of `lse`
    grad_scores: Tensor | None = None


def softmax_by_row(scores: Tensor, rows: Tensor, num_rows: int) -> tuple[Tensor, Tensor]:
    """For scores `[entries, H]` in these rows: their weights, and each row's log-sum-exp."""
    peak = scores.new_full((num_rows, scores.size(1)), LOWEST)
    peak.scatter_reduce_(0, rows[:, None].expand_as(scores), scores.detach(), "amax")
    weights = (scores - peak[rows]).exp()
    total = torch.zeros_like(peak).index_add(0, rows, weights)
    total = total.masked_fill(total == 0, 1)
    return weights / total[rows], peak + total.log()


def forward_in_torch(indptr: Tensor, indices: Tensor, operands: Operands, settings: Settings) -> Attended:
    """Differentiable, at the price of keeping what it gathers."""
    dtype, rows = operands.messages.dtype, row_indices(indptr, len(indices))
    operands = Operands._make(None if tensor is None else tensor.to(sum_dtype(dtype)) for tensor in operands)
    runs = list(_runs(len(indices), operands))
    scores = torch.cat([_scores(operands, rows, indices, run, settings.slope) for run in runs])
    weights, lse = softmax_by_row(scores, rows, len(operands.query))
    out = lse.new_zeros(len(lse), *operands.messages.shape[1:])
    for run in runs:
        kept = _dropped(weights[run], settings, run)
        out.index_add_(0, rows[run], kept[..., None] * _messages(operands, indices, run))
    return Attended(out.to(dtype), lse, scores if settings.with_scores else None)


def backward_in_torch(
    indptr: Tensor, indices: Tensor, _: Transposed, operands: Operands, settings: Settings, upstream: Upstream
) -> Operands:
    """With `lse` and `delta` held fixed, the gradients are those of a plain sum over the entries."""
    dtype, rows = sum_dtype(operands.messages.dtype), row_indices(indptr, len(indices))
    grad, lse, delta = (tensor.detach() for tensor in upstream[:3])
    with nested_autograd():
        leaves: list[Any] = [None if t is None else t.detach().to(dtype).requires_grad_() for t in operands]
        for run in _runs(len(indices), inputs := Operands(*leaves)):
            scores, at = _scores(inputs, rows, indices, run, settings.slope), rows[run]
            pulls = _dropped((grad[at] * _messages(inputs, indices, run)).sum(2), settings, run)
            terms = (scores - lse[at]).exp() * (pulls - delta[at])
            if upstream.grad_scores is not None:
                terms = terms + scores * upstream.grad_scores[run].detach()
            terms.sum().backward()
    return Operands._make(t if t is None else leaf.grad.to(t.dtype) for leaf, t in zip(leaves, operands, strict=True))


def _runs(entries: int, operands: Operands) -> Iterator[slice]:
    step = max(1, _GATHER_LIMIT // max(1, operands.messages.shape[1:].numel()))
    return (slice(start, start + step) for start in range(0, max(entries, 1), step))


def _shifts(operands: Operands, run: slice) -> Tensor | int:
    edge, projection = operands.edge, operands.projection
    return 0 if edge is None or projection is None else torch.einsum("ed,hsd->ehs", edge[run], projection)


def _scores(operands: Operands, rows: Tensor, columns: Tensor, run: slice, slope: float) -> Tensor:
    query, key = operands.query[rows[run]], operands.key[columns[run]] + _shifts(operands, run)
    if operands.att is None:
        return (query * key).sum(2) * query.size(2) ** -0.5
    return (F.leaky_relu(query + key, slope) * operands.att).sum(2)


def _messages(operands: Operands, columns: Tensor, run: slice) -> Tensor:
    return operands.messages[columns[run]] + (_shifts(operands, run) if operands.att is None else 0)


def _dropped(weights: Tensor, settings: Settings, run: slice) -> Tensor:
    if settings.keys is None:
        return weights
    (threshold, scale), first = keep_rule(settings.p), settings.first_head
    levels = levels_in_torch(mix(settings.seed), settings.keys[run], first + weights.size(1))[:, first:]
    return torch.where(levels >= threshold, weights * scale, 0)
