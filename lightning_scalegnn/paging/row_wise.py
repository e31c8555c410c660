"""A differentiable function of each row, chunk by chunk. It keeps only its inputs, and backward runs it again."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_scalegnn.paging.chunks import Placing, add_widely, in_chunks
from lightning_scalegnn.paging.derivatives import RowFunction, Tensors, connected, pull_back, without_rows
from lightning_scalegnn.paging.offloader import Offloader
from lightning_scalegnn.paging.paged import backing, loaded, paged


class _Map(NamedTuple):
    """A result that does not run over the rows is a sum over them."""

    function: RowFunction
    operands_by_row: list[bool]
    results_by_row: list[bool]
    row_bytes: int
    is_gradient: bool = False
    known: Tensors | None = None  # the results, if only their history is missing


def map_rows(
    offloader: Offloader,
    function: Callable[..., Tensor],
    rows: Sequence[Tensor],
    weights: Sequence[Tensor | None] = (),
    row_bytes: int = 0,
    summed: bool = False,
) -> Tensor:
    """`function(*rows, *weights)`, which gets plain tensors.

    Args:
        row_bytes: What the function makes of each row, along the way and as its result.
        summed: Whether the result is a sum over the rows, rather than a row for each.
    """
    weights = [loaded(weight) for weight in weights]
    row_bytes = max(row_bytes, *(tensor.nbytes // max(1, len(tensor)) for tensor in rows))
    if not any(offloader.is_slow(backing(tensor)) for tensor in rows) and offloader.has_room(len(rows[0]) * row_bytes):
        return paged(function(*map(loaded, rows), *weights), offloader, made_from=rows)
    by_row = [True] * len(rows) + [False] * len(weights)
    work = _Map(lambda *operands: [function(*operands)], by_row, [not summed], row_bytes)
    return _MapRows.apply(offloader, work, *rows, *weights)[0]


class _MapRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, offloader: Offloader, work: _Map, *operands: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.offloader, ctx.work = offloader, work._replace(known=None)
        ctx.save_for_backward(*operands)
        ctx.set_materialize_grads(False)
        function, operands_by_row, results_by_row, row_bytes, is_gradient, known = work
        if known is not None:
            return tuple(known)
        dims = [0 if by_row and t is not None else None for t, by_row in zip(operands, operands_by_row, strict=True)]
        placings: list[Placing] = [0 if by_row else add_widely for by_row in results_by_row]
        with torch._C._DisableAutocast():
            results = in_chunks(offloader, function, operands, dims, placings, row_bytes, may_alias=is_gradient)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        """The gradients are such a map themselves, so they can be differentiated again."""
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        offloader, work, needed = ctx.offloader, ctx.work, ctx.needs_input_grad[2:]
        by_row = [*work.operands_by_row, *work.results_by_row]
        function, is_last = partial(pull_back, work.function, needed), not torch.is_grad_enabled()
        pullback = _Map(function, by_row, work.operands_by_row, work.row_bytes, is_gradient=is_last)
        operands = [*ctx.saved_tensors, *grads]
        with torch.no_grad():
            found = _MapRows.apply(offloader, pullback, *operands)

        def attach(known: Tensors, inputs: Tensors) -> Tensors:
            own = partial(pull_back, work.function, [value is not None for value in known])
            return _MapRows.apply(offloader, pullback._replace(function=own, known=known), *inputs)

        if is_last:  # Autograd copies a gradient that is passed on only if it is the same object.
            found = [next((grad for grad in grads if g is not None and backing(g) is backing(grad)), g) for g in found]
        else:
            placed = [t if is_cut else loaded(t) for t, is_cut in zip(operands, by_row, strict=True)]
            found = connected(found, operands, function, without_rows(placed, by_row, offloader.device), attach)
        return None, None, *(g if by_row else loaded(g) for g, by_row in zip(found, work.operands_by_row, strict=True))
