"""Checks the operands, picks the kernel for their device, and ties forward to backward."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels.attention import cpu
from scalegnn_kernels.attention.reference import (
    Attended,
    Operands,
    Settings,
    Upstream,
    backward_in_torch,
    forward_in_torch,
)
from scalegnn_kernels.autograd import Function
from scalegnn_kernels.csr import Csr
from scalegnn_kernels.gpu import examples, guard, parts
from scalegnn_kernels.gpu.picks import CallSizes
from scalegnn_kernels.jit import runs_numba
from scalegnn_kernels.sorting import transpose
from scalegnn_kernels.vectors import sum_dtype

# A Triton program holds a whole head in registers.
_MAX_TRITON_CHANNELS = 2048


class Grads(NamedTuple):
    """Of the three results."""

    out: Tensor
    lse: Tensor | None
    scores: Tensor | None


def attend(matrix: Csr, operands: Operands, settings: Settings = Settings()) -> Attended:  # noqa: B008
    """For each row and head, the sum of its entries' messages, weighted by the softmax of their scores.

    All three results are differentiable in all operands, whatever autocast says. Backward computes the scores again
    from `lse`, so nothing of size entries x channels is kept. The matrix's values are not used.
    """
    _check(matrix, operands, settings)
    return attend_by(_OnMatrix(matrix, settings), operands)


def attend_backward(matrix: Csr, operands: Operands, settings: Settings, upstream: Upstream) -> Operands:
    """The gradients of `attend`, for a caller whose rows span several matrices. They are not differentiable."""
    kernel = cpu.backward if _suits_numba(operands) else _triton_backward if _suits_triton(matrix, operands) else None
    has_entry_data = any(data is not None for data in (operands.edge, settings.keys, upstream.grad_scores))
    pattern = matrix.pattern.t()
    order = matrix.pattern.order() if has_entry_data or kernel is cpu.backward else None
    transposed = pattern.indptr, pattern.indices, order
    with torch.autocast(matrix.device.type, enabled=False):
        return (kernel or backward_in_torch)(matrix.indptr, matrix.indices, transposed, operands, settings, upstream)


def row_deltas(grad: Tensor, out: Tensor) -> Tensor:
    """`grad · out` for each row and head."""
    if runs_numba(out) and out.dtype in cpu.DTYPES:
        return cpu.head_dots(grad, out)
    return (grad.to(sum_dtype(out.dtype)) * out).sum(2)


class Passes(Protocol):
    """One way to attend, such as on one matrix, on a grid of ranks, or tile by tile."""

    def forward(self, operands: Operands) -> Attended: ...

    def backward(self, operands: Operands, out: Tensor, lse: Tensor, grads: Grads) -> Operands: ...

    def differentiable(self, operands: Operands) -> Sequence[Tensor | None]:
        """`forward` by operations that autograd records, for a gradient that is differentiated again."""


def attend_by(passes: Passes, operands: Operands) -> Attended:
    """Ties `passes.forward` to `passes.backward`. In between, only the operands, `out` and `lse` are kept."""
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in operands):
        return Attended(*_Attend.apply(passes, *operands))
    return passes.forward(operands)


class _Attend(Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, *operands: Any) -> tuple[Tensor | None, ...]:
        out, lse, scores = passes.forward(Operands(*operands))
        ctx.passes = passes
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(out, lse, *operands)
        return out, lse, scores

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *others: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None and all(other is None for other in others):
            return (None,) * len(ctx.needs_input_grad)
        out, lse, *saved = ctx.saved_tensors
        grads = Grads(torch.zeros_like(out) if grad is None else grad, *others)
        if torch.is_grad_enabled():
            found = list(_differentiable_gradients(ctx.passes, Operands(*saved), grads))
        else:
            found = list(ctx.passes.backward(Operands(*saved), out, lse, grads))
        if grad is None:  # The scores do not depend on the values.
            found[Operands._fields.index("value")] = None
        return None, *found


def _differentiable_gradients(passes: Passes, operands: Operands, grads: Grads) -> list[Tensor | None]:
    # Nodes of their own, so that a gradient leaves out the paths by which one operand depends on another.
    inputs: list[Any] = [None if tensor is None else tensor.view_as(tensor) for tensor in operands]
    wanted = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
    pairs: list[Any] = list(zip(passes.differentiable(Operands(*inputs)), grads, strict=True))
    outputs, upstream = zip(
        *((out, grad) for out, grad in pairs if grad is not None and out.requires_grad), strict=True
    )
    found = iter(torch.autograd.grad(outputs, wanted, upstream, create_graph=True, materialize_grads=True))
    return [next(found) if tensor is not None and tensor.requires_grad else None for tensor in inputs]


class _OnMatrix(NamedTuple):
    matrix: Csr
    settings: Settings

    def forward(self, operands: Operands) -> Attended:
        matrix = self.matrix
        kernel = cpu.forward if _suits_numba(operands) else _triton_forward if _suits_triton(matrix, operands) else None
        with torch.autocast(matrix.device.type, enabled=False):
            return (kernel or forward_in_torch)(matrix.indptr, matrix.indices, operands, self.settings)

    def backward(self, operands: Operands, out: Tensor, lse: Tensor, grads: Grads) -> Operands:
        delta = row_deltas(grads.out, out)
        upstream = Upstream(grads.out, lse, delta if grads.lse is None else delta - grads.lse, grads.scores)
        return attend_backward(self.matrix, operands, self.settings, upstream)

    def differentiable(self, operands: Operands) -> Attended:
        return forward_in_torch(self.matrix.indptr, self.matrix.indices, operands, self.settings)


def _suits_numba(operands: Operands) -> bool:
    tables = operands.query, operands.key, operands.messages
    return runs_numba(operands.key) and all(table.dtype in cpu.DTYPES and table.size(1) for table in tables)


def _suits_triton(matrix: Csr, operands: Operands) -> bool:
    tables = operands.query, operands.key, operands.messages
    return matrix.nnz > 0 and all(
        table.dtype in guard.DTYPES and table.numel() and table.size(2) <= _MAX_TRITON_CHANNELS for table in tables
    )


def _check(matrix: Csr, operands: Operands, settings: Settings) -> None:
    query, _, _, att, edge, projection = operands
    if query.dim() != 3 or query.size(2) == 0:
        raise ValueError(f"'query' must be [rows, heads, channels], but is {list(query.shape)}.")
    if (edge is None) != (projection is None):
        raise ValueError("'edge' and 'projection' must be given together.")
    (rows, columns), (_, heads, width) = matrix.shape, query.shape
    depth = 0 if edge is None else edge.shape[-1]
    channels = width if att is None and edge is not None else max(operands.messages.shape[-1], 1)
    tables = (rows, heads, width), (columns, heads, width), (columns, heads, channels)
    shapes = *tables, (heads, width), (matrix.nnz, depth), (heads, width, depth)
    for name, tensor, shape in zip(Operands._fields, operands, shapes, strict=True):
        if tensor is not None and (tensor.shape != shape or tensor.device != matrix.device):
            found = f"{list(tensor.shape)} on {tensor.device}"
            raise ValueError(f"'{name}' must be {list(shape)} on {matrix.device}, but is {found}.")
        if tensor is not None and not tensor.is_floating_point():
            raise TypeError(f"'{name}' must hold floating-point numbers, but is {tensor.dtype}.")
    keys = settings.keys
    if not 0 <= settings.p <= 1:
        raise ValueError(f"The dropout probability is {settings.p}, but must be between 0 and 1.")
    if (settings.p or keys is not None) and (keys is None or (keys.dtype, keys.shape) != (torch.long, (matrix.nnz,))):
        raise ValueError(f"Dropout with p={settings.p} needs 'keys', an int64 id for each of the {matrix.nnz} entries.")


def _forward_example(indptr: Tensor, indices: Tensor, operands: Operands, settings: Settings) -> tuple[Any, ...]:
    rng, entries = np.random.default_rng(0), sum(examples.SHORT_LENGTHS)
    indptr, indices = examples.short_pattern(rng, indices)
    indices[::3] = 0  # a hub among the columns too
    lengths = (
        len(examples.SHORT_LENGTHS),
        examples.SHORT_COLUMNS,
        examples.SHORT_COLUMNS,
        operands.key.size(1),
        entries,
        operands.key.size(1),
    )
    # Few binary digits make the sums exact, so that both sides agree on the side of the leaky ReLU's kink.
    small: list[Any] = [
        None if tensor is None else examples.normal(rng, tensor, length).mul(4).round().div(8)
        for tensor, length in zip(operands, lengths, strict=True)
    ]
    if settings.keys is not None:
        settings = settings._replace(p=0.3, keys=examples.like(rng.integers(-(2**63), 2**63, entries), settings.keys))
    return indptr, indices, Operands(*small), settings._replace(slope=0.2)


def _backward_example(
    indptr: Tensor, indices: Tensor, given: Any, operands: Operands, settings: Settings, upstream: Upstream
) -> tuple[Any, ...]:
    rng = np.random.default_rng(1)
    indptr, indices, operands, settings = _forward_example(indptr, indices, operands, settings)
    lse = forward_in_torch(indptr, indices, operands, settings).lse
    grad, delta = (examples.normal(rng, model, len(lse)) for model in (upstream.grad, upstream.delta))
    grad_scores = None if upstream.grad_scores is None else examples.normal(rng, upstream.grad_scores, len(indices))
    *arrays, order = transpose(indptr, indices, examples.SHORT_COLUMNS)
    transposed = *arrays, None if given[2] is None else order.to(given[2].dtype)
    return indptr, indices, transposed, operands, settings, Upstream(grad, lse, delta, grad_scores)


def _forward_work(indptr: Tensor, indices: Tensor, operands: Operands, *_: Any) -> CallSizes:
    messages = operands.messages
    return CallSizes(messages.dtype, messages.shape[1:].numel(), len(indptr) - 1, len(indices))


def _backward_work(indptr: Tensor, indices: Tensor, _: Any, operands: Operands, *__: Any) -> CallSizes:
    return _forward_work(indptr, indices, operands)


def _forward_part(
    share: float, indptr: Tensor, indices: Tensor, operands: Operands, settings: Settings
) -> tuple[Tensor, Tensor, Operands, Settings]:
    indptr, indices = parts.of_pattern(indptr, indices, len(operands.key), share)
    operands = operands._replace(
        query=parts.of_rows(operands.query, share),
        key=parts.of_rows(operands.key, share),
        value=parts.of_optional(operands.value, share),
        edge=parts.of_optional(operands.edge, share),
    )
    return indptr, indices, operands, settings._replace(keys=parts.of_optional(settings.keys, share))


def _backward_part(
    share: float, indptr: Tensor, indices: Tensor, _: Any, operands: Operands, settings: Settings, upstream: Upstream
) -> tuple[Any, ...]:
    """torch's form needs no transpose."""
    indptr, indices, operands, settings = _forward_part(share, indptr, indices, operands, settings)
    upstream = Upstream._make(parts.of_optional(table, share) for table in upstream)
    return indptr, indices, None, operands, settings, upstream


_triton_forward = guard.Guard("attention.forward", forward_in_torch, _forward_example, _forward_work, _forward_part)
_triton_backward = guard.Guard(
    "attention.backward", backward_in_torch, _backward_example, _backward_work, _backward_part
)
