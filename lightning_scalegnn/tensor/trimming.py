"""Computes an expression's first rows from as few rows of its inputs as that takes.

In hop order, the first k rows of a layer need only the first k' of its input. That demand flows back through all
deferred work, and each expression is then computed once, for the most rows that any of its users needs.
"""

import heapq

import torch
from torch import Tensor

from lightning_scalegnn.tensor.calls import Call
from lightning_scalegnn.tensor.deferred import Expr

# By source, count and whether gradients are on. Users share a slice, as backward pads each one to its source's size.
_Slices = dict[tuple[int, int, bool], Tensor]


def first_rows(expr: Expr, count: int) -> Tensor:
    """It may be a view of rows that others read."""
    wanted, waiting = {expr: count}, [(-expr.serial, expr)]
    steps: list[tuple[Expr, Call, list[int]]] = []
    while waiting:  # An expression is younger than its inputs, so all of its users come before it.
        _, user = heapq.heappop(waiting)
        if user.known_first(wanted[user]) is not None:
            continue
        call, counts = user.call_for(wanted[user])
        steps.append((user, call, counts))
        for source, needed in zip(call.rows, counts, strict=True):
            if isinstance(source, Expr):
                if source not in wanted:
                    heapq.heappush(waiting, (-source.serial, source))
                wanted[source] = max(wanted.get(source, 0), needed)
    slices: _Slices = {}
    for user, call, counts in reversed(steps):
        user.keep_first(user.as_when_deferred(_run, call, counts, slices))
    return _first(expr, count)


def _run(call: Call, counts: list[int], slices: _Slices) -> Tensor:
    keys = [(id(source), count, torch.is_grad_enabled()) for source, count in zip(call.rows, counts, strict=True)]
    for key, source in zip(keys, call.rows, strict=True):
        if key not in slices:
            slices[key] = _first(source, key[1])
    return call.function(*(slices[key] for key in keys), *call.weights)


def _first(source: Expr | Tensor, count: int) -> Tensor:
    if isinstance(source, Tensor):
        return source if source.size(0) == count else source[:count]
    rows = source.known_first(count)
    assert rows is not None
    return rows if rows.size(source.row_dim) == count else rows.narrow(source.row_dim, 0, count)
