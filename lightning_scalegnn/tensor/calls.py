"""Row-wise calls, and chains of them that run as one under a budget."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_scalegnn.ops.executor import Executor


class Call(NamedTuple):
    """`function(*rows, *weights)` works on each row by itself."""

    function: Callable[..., Tensor]
    rows: Sequence[Any]  # expressions or tensors
    weights: Sequence[Tensor | None] = ()


class Chain(NamedTuple):
    """A call on tensors, which also computes those of its inputs that are never stored."""

    call: Call  # with the rows in the first dim
    width: int  # of all that it makes of a row
    row_dim: int  # of the result

    def run(self, executor: Executor) -> Tensor:
        itemsize = max([4, *(rows.itemsize for rows in self.call.rows if rows.is_floating_point())])
        rows = executor.map_rows(*self.call, row_bytes=self.width * itemsize)
        return rows.movedim(0, self.row_dim).contiguous() if self.row_dim else rows

    def is_worth_keeping(self, width: int, executor: Executor) -> bool:
        """Backward reads a kept result, or else the inputs from which to compute it again.

        A kept result is also written, and read by the next call; and with gradients, the inputs are read either way.
        """
        _, rows, weights = self.call
        has_gradient = any(tensor is not None and tensor.requires_grad for tensor in (*rows, *weights))
        moves_less = torch.is_grad_enabled() and not has_gradient and 3 * width < sum(r.shape[1:].numel() for r in rows)
        return moves_less or executor.has_room(4 * width * len(rows[0]))


def compose(function: Callable[..., Tensor], inputs: list[Call | Tensor], weights: Sequence[Tensor | None]) -> Call:
    """`function` of the results of `inputs`, as one call on all their rows and weights."""
    if not any(isinstance(source, Call) for source in inputs):
        return Call(function, inputs, weights)
    calls = [source if isinstance(source, Call) else Call(lambda rows: rows, [source]) for source in inputs]
    # The closure must not hold the tensors, which autograd frees after backward.
    shapes = [(call.function, len(call.rows), len(call.weights)) for call in calls]
    all_rows = [rows for call in calls for rows in call.rows]
    split = len(all_rows)

    def composed(*operands: Tensor | None) -> Tensor:
        rows, rest = iter(operands[:split]), iter(operands[split:])
        results = [
            inner(*itertools.islice(rows, taken), *itertools.islice(rest, others)) for inner, taken, others in shapes
        ]
        return function(*results, *rest)

    return Call(composed, all_rows, [*(weight for call in calls for weight in call.weights), *weights])
