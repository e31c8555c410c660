"""Deferred gathers and scatters. With the row-wise work between them, they run on one chunk of edges at a time.

Nothing has to decide whether a layer's `message` treats each edge by itself. Its calls are deferred for as long as they
do, and any other call needs its operands' values, which are then computed whole.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from lightning_scalegnn.comm import sum_dtype
from lightning_scalegnn.ops.edgewise import CHUNK, Access, Chunk, Ends, Program, Reduction
from lightning_scalegnn.ops.executor import Executor
from lightning_scalegnn.tensor import deferred
from lightning_scalegnn.tensor.calls import Call
from lightning_scalegnn.tensor.deferred import (
    Expr,
    Known,
    Linear,
    RowMap,
    RowWise,
    Stage,
    is_linear,
    row_size,
    rows_first,
    rows_of,
)


def with_length(shape: Sequence[int], dim: int, length: int) -> tuple[int, ...]:
    return *shape[:dim], length, *shape[dim + 1 :]


class Gather(Expr):
    """A row of `source` for each edge."""

    def __init__(self, executor: Executor, source: Expr | Tensor, ends: Ends) -> None:
        super().__init__(executor, source)
        self.ends, self.shape = ends, with_length(self.shape, self.row_dim, len(ends.index))
        self.in_chunks, self.scattered_by = _in_chunks, None

    def spare(self) -> None:
        copy = self.as_when_deferred(lambda: rows_of(self.inputs[0], None).clone())
        self.inputs = (Known(self.executor, copy, self.row_dim),)


class Scatter(Expr):
    """The reduction of `source`, which has a row for each edge, to each of the `ends`."""

    def __init__(self, executor: Executor, source: Expr, ends: Ends, how: Reduction) -> None:
        super().__init__(executor, source)
        self.ends, self.how, self.shape = ends, how, with_length(self.shape, self.row_dim, ends.count)
        self.in_chunks, self.scattered_by = None, ends

    @property
    def is_all_or_nothing(self) -> bool:
        return True

    def compute(self, indices: Tensor | None) -> Tensor:
        others = _siblings(self)
        own, *rest = _Compiler([self, *others], self.ends).run()
        for other, rows in zip(others, rest, strict=True):
            other.keep_first(rows)
        return own


class View(Expr):
    """It shares the memory of `source` once it is computed, so that is then computed too."""

    def __init__(
        self, executor: Executor, source: Expr, function: Callable[[Tensor], Tensor], shape: tuple[int, ...]
    ) -> None:
        super().__init__(executor, source)
        self.function, self.shape = function, with_length(shape, self.row_dim, self.shape[self.row_dim])
        self.is_aliased = source.is_aliased = True

    @property
    def is_all_or_nothing(self) -> bool:
        return True

    def compute(self, indices: Tensor | None) -> Tensor:
        return self.function(rows_of(self.inputs[0], None))

    def call(self) -> Call:
        return Call(self.function, self.inputs)


def has_gradient(expr: Expr | Tensor) -> bool:
    """What `requires_grad` will be."""
    known: dict[Expr, bool] = {}

    def of(source: Expr | Tensor | None) -> bool:
        if not isinstance(source, Expr):
            return source is not None and source.requires_grad
        if source.value is not None or not isinstance(source, (*_ROW_WISE, Gather, Scatter)):
            return source().requires_grad
        if source not in known:
            call = source.call() if isinstance(source, _ROW_WISE) else Call(torch.clone, source.inputs)
            known[source] = _passes_gradient(source) and any(map(of, (*call.rows, *call.weights)))
        return known[source]

    return of(expr)


def widest_row(messages: Expr) -> int:
    """The values of an edge, in the widest step of the work on it."""
    return max(row_size(expr) for expr in (messages, *_ancestors([messages])) if expr.in_chunks is not None)


_ROW_WISE = (Linear, RowMap, RowWise, Stage, View)


def _in_chunks(expr: Expr) -> Tensor:
    return _Compiler([expr], None).run()[0]


def _passes_gradient(expr: Expr) -> bool:
    is_detached = isinstance(expr, View) and expr.function is Tensor.detach
    return expr.records_grad and not is_detached and (expr.dtype is None or expr.dtype.is_floating_point)


def _ancestors(exprs: list[Expr]) -> set[Expr]:
    """Those that are yet to be computed."""
    found: set[Expr] = set()
    while exprs:
        exprs = [
            e for e in {e for user in exprs for e in user.inputs if isinstance(e, Expr)} - found if e.value is None
        ]
        found.update(exprs)
    return found


def _siblings(scatter: Scatter) -> list[Expr]:
    """Other reductions of the same messages, which one pass can serve."""
    ancestors = _ancestors([scatter])
    if any(isinstance(expr, Scatter) for expr in ancestors):
        return []
    alike = [e for e in deferred.waiting() if isinstance(e, Scatter) and e.ends is scatter.ends and e is not scatter]
    return [
        other
        for other in alike
        if other.records_grad == scatter.records_grad
        and not ancestors.isdisjoint(own := _ancestors([other]))
        and not any(isinstance(expr, Scatter) for expr in own)
    ]


class _Compiler:
    """Makes one program of the `roots` and of all that only they need. Anything else is computed first, and read.

    The program has the rows of every tensor in its first dim.
    """

    def __init__(self, roots: list[Expr], targets: Ends | None) -> None:
        self._roots, self._targets, self._executor = roots, targets, roots[0].executor
        num_edges = roots[0].shape[roots[0].row_dim] if targets is None else len(targets.index)
        self._program = Program(self._executor.grid, num_edges, targets)
        self._slots: dict[tuple[int, Access], int] = {}
        self._widest, self._saves_memory = 0, False
        self._inside = set(roots)
        waiting = deferred.waiting()
        for expr in sorted(_ancestors(roots), key=lambda expr: -expr.serial):
            users = [user for user in waiting if any(source is expr for source in user.inputs)]
            # A tensor that the user holds must be one that autograd knows. A gather is cheap to repeat.
            is_free = expr.owner() is None and (isinstance(expr, Gather) or all(map(self._computes_inputs, users)))
            can_join = expr.ends is targets if isinstance(expr, Scatter) else isinstance(expr, (*_ROW_WISE, Gather))
            if is_free and can_join:
                self._inside.add(expr)

    def run(self) -> list[Tensor]:
        access = Access.EDGES if self._targets is None else Access.TARGETS
        outputs = [self._slot(root, access) for root in self._roots]
        results = self._program.run(outputs, 4 * self._widest, self._saves_memory)
        return [_in_dim(rows, root.row_dim) for rows, root in zip(results, self._roots, strict=True)]

    def _computes_inputs(self, user: Expr) -> bool:
        return user in self._inside and (not isinstance(user, Gather) or user.ends is self._targets)

    def _is_inside(self, source: Expr | Tensor) -> bool:
        return isinstance(source, Expr) and source.value is None and source in self._inside

    def _slot(self, source: Expr | Tensor, access: Access) -> int:
        if (key := (id(source), access)) not in self._slots:
            if isinstance(source, Expr) and self._is_inside(source):
                self._slots[key] = self._step(source, access)
            else:
                self._slots[key] = self._program.read(rows_first(source), access)
            if access is Access.EDGES:
                self._widest = max(self._widest, row_size(source))
                self._saves_memory |= self._is_inside(source) and source not in self._roots
        return self._slots[key]

    def _step(self, expr: Expr, access: Access) -> int:
        program, passes = self._program, _passes_gradient(expr)
        if isinstance(expr, Gather):
            slot = self._gathered(expr.inputs[0], expr.ends)
            return slot if passes else program.call(Tensor.detach, [slot], False)
        if isinstance(expr, Scatter):
            return self._scattered(expr, passes)
        if terms := self._linear_before_gather(expr):
            return program.call(_sum, terms)
        function, sources, weights = expr.call_on_first_dims()
        slots = [self._slot(source, access) for source in sources]
        slots += [program.read(weight, Access.ALL) for weight in weights if weight is not None]
        return program.call(partial(_with_weights, function, [weight is not None for weight in weights]), slots, passes)

    def _scattered(self, scatter: Scatter, passes: bool) -> int:
        """A linear layer commutes with a sum, after which it has fewer rows."""
        program, source = self._program, scatter.inputs[0]
        if scatter.how != "sum":
            return program.call(partial(_reduce, scatter.how), [CHUNK, self._slot(source, Access.EDGES)], passes)
        if isinstance(source, Linear | Stage) and self._serves_only(source, scatter) and _is_dense(scatter.ends):
            function, (rows, *_), weights = source.call()
            # In float16, the sum of its inputs could overflow where that of its results does not.
            is_float16 = any(weight is not None and weight.dtype == torch.float16 for weight in weights)
            if is_linear(function) and not is_float16 and not self._parts(source, rows):
                slots = [program.read(weight, Access.ALL) for weight in weights if weight is not None]
                self._saves_memory = True
                slots = [CHUNK, self._summed(rows, source, passes), *slots]
                return program.call(partial(_linear_after_sum, function), slots, passes)
        return self._summed(source, scatter, passes)

    def _summed(self, rows: Expr | Tensor, user: Expr, passes: bool) -> int:
        """The ReLU of a sum is applied while the messages are summed."""
        program = self._program
        if terms := self._rectified_terms(rows, user):
            self._widest, self._saves_memory = max(self._widest, row_size(rows)), True
            return program.call(_rectified_sum, [CHUNK, *terms], passes)
        return program.call(partial(_reduce, "sum"), [CHUNK, self._slot(rows, Access.EDGES)], passes)

    def _rectified_terms(self, rows: Expr | Tensor, user: Expr) -> list[int]:
        if not (isinstance(rows, Stage) and rows.options.get("activation") == "relu" and self._serves_only(rows, user)):
            return []
        if not (isinstance(total := rows.inputs[0], Expr) and self._serves_only(total, rows)):
            return []
        if isinstance(total, Stage) and total.order == deferred.RESIDUAL:
            return [self._slot(source, Access.EDGES) for source in total.inputs]
        return self._linear_before_gather(total)

    def _serves_only(self, source: Expr, user: Expr) -> bool:
        return self._is_inside(source) and source.is_private_to(user)

    def _gathered(self, source: Expr | Tensor, ends: Ends) -> int:
        if ends is self._targets:
            return self._program.call(Chunk.spread, [CHUNK, self._slot(source, Access.TARGETS)])
        return self._program.read(rows_first(source), ends)

    def _parts(self, linear: Expr, source: Expr | Tensor) -> list[Expr | Tensor]:
        """The runs of columns that make up a linear layer's input, if some have fewer rows before their gather."""
        is_joined = isinstance(source, RowMap) and source.joins_columns and self._is_inside(source)
        parts = list(source.inputs) if isinstance(source, Expr) and is_joined else [source]
        modes = {expr.records_grad for expr in (linear, source, *parts) if isinstance(expr, Expr)}
        return parts if modes == {torch.is_grad_enabled()} and any(map(self._expands, parts)) else []

    def _expands(self, part: Expr | Tensor) -> bool:
        if not isinstance(part, Gather) or not self._is_inside(part) or self._is_inside(part.inputs[0]):
            return False
        return _is_dense(part.ends)

    def _linear_before_gather(self, expr: Expr) -> list[int]:
        """The terms whose sum is `expr`, if it is a linear layer on gathered rows."""
        if not isinstance(expr, Linear | Stage):
            return []
        linear, sources, weights = expr.call()
        if not is_linear(linear) or not (parts := self._parts(expr, sources[0])):
            return []
        program, terms, (weight, bias) = self._program, [], weights
        assert weight is not None
        bounds = pairwise(accumulate((part.shape[-1] for part in parts), initial=0))
        for part, (start, stop) in zip(parts, bounds, strict=True):
            if isinstance(part, Gather) and self._expands(part):
                row_bytes = weight.itemsize * len(weight) * row_size(part) // max(1, stop - start)
                rows = [rows_first(part.inputs[0])]
                table = self._executor.map_rows(linear, rows, [weight[:, start:stop], bias], row_bytes)
                terms.append(self._gathered(table, part.ends))
                bias, self._saves_memory = None, True
            else:
                columns = program.read(weight[:, start:stop].contiguous(), Access.ALL)
                terms.append(program.call(partial(linear, bias=None), [self._slot(part, Access.EDGES), columns]))
        return terms


def _in_dim(rows: Tensor, dim: int) -> Tensor:
    """As a tensor of its own: a view has no `detach_`, and a write to it drops its hooks."""
    return rows.movedim(0, dim).clone(memory_format=torch.contiguous_format) if dim or rows._is_view() else rows


def _is_dense(ends: Ends) -> bool:
    return 2 * ends.count <= len(ends.index)


def _linear_after_sum(
    linear: Callable[..., Tensor], chunk: Chunk, sums: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    out = linear(sums, weight, None)
    if bias is None:
        return out
    degrees = chunk.degrees().view(-1, *[1] * (out.ndim - 1))
    return out + (degrees * bias.to(sum_dtype(bias.dtype))).to(out.dtype)


def _reduce(how: Reduction, chunk: Chunk, rows: Tensor) -> Tensor:
    return chunk.reduce(how, rows)


def _rectified_sum(chunk: Chunk, first: Tensor, *others: Tensor) -> Tensor:
    return chunk.rectified_sum(first, _sum(*others)) if others else chunk.reduce("sum", first.relu())


def _with_weights(function: Callable[..., Tensor], are_given: list[bool], *tensors: Tensor) -> Tensor:
    split = len(tensors) - sum(are_given)
    weights = iter(tensors[split:])
    return function(*tensors[:split], *(next(weights) if is_given else None for is_given in are_given))


def _sum(first: Tensor, *others: Tensor) -> Tensor:
    total = first + others[0] if others else first
    for other in others[1:]:
        total += other
    return total
