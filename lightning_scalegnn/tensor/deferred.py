"""Row-wise work that waits until its values are needed, so that it can be fused, or done for some rows only.

Nothing here communicates. So it does not matter when, or on which ranks, an expression is evaluated.
"""

import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor

import scalegnn_kernels as kernels
from lightning_scalegnn.comm.collectives import linear_map
from lightning_scalegnn.ops.edgewise import Ends
from lightning_scalegnn.ops.executor import Executor, RowFunction
from lightning_scalegnn.paging import Paged
from lightning_scalegnn.tensor.calls import Call, Chain, compose
from lightning_scalegnn.utils.memory import memory_of
from lightning_scalegnn.utils.profiling import Phases
from scalegnn_kernels.buffers import MIN_BYTES

T = TypeVar("T")

MAX_DEPTH = 64  # Evaluation recurses, and a chain keeps its inputs alive.
BIAS, NORM, ACTIVATION, DROPOUT, RESIDUAL = range(5)  # the order in which one pass applies them

# Each reference removes itself. A `WeakSet` would run Python for that.
_WAITING: "set[weakref.ref[Expr]]" = set()
_SERIALS = itertools.count()
_SAVED: "set[weakref.ref[_Saved]]" = set()


class _Saved:
    """A tensor kept for backward. A fused pass keeps its input where torch would not, so the user may write to it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.version = tensor.detach(), tensor._version
        _SAVED.add(weakref.ref(self, _SAVED.discard))

    def unpack(self) -> Tensor:
        if self.tensor._version != self.version:
            raise RuntimeError("A tensor needed for gradient computation has been modified by an inplace operation.")
        return self.tensor


_HOOKS = _Saved, _Saved.unpack


class Expr:
    """This rank's rows of a matrix that is yet to be computed.

    Attributes:
        selections: The selections that were computed on their own, as `(indices, rows)`. A range is the first rows.
        owner: The sharded tensor that the user may hold. While it lives, the expression is not fused away.
        in_chunks: For work on gathered rows, what computes it. See `edgewise.py`.
        scattered_by: For work on a scatter's result, the scatter's index.
        is_aliased: Whether it is a view, or has one.
    """

    in_chunks: "Callable[[Expr], Tensor] | None" = None
    scattered_by: Ends | None = None
    is_aliased = False

    def __init__(self, executor: Executor, *inputs: "Expr | Tensor") -> None:
        self.executor, self.phases, self.inputs, self.serial = (
            executor,
            executor.grid.run.phases,
            inputs,
            next(_SERIALS),
        )
        self.value: Tensor | None = None
        self.selections: list[tuple[Tensor | range, Tensor]] = []
        self.owner: Callable[[], object] = lambda: None
        self.records_grad, self.uses = torch.is_grad_enabled(), 0
        self.depth, self.first_version = 1, 0
        self.dtype: torch.dtype | None = None  # where it differs from the input's
        self.shape: tuple[int, ...] = inputs[0].shape  # of the local rows
        self.row_dim: int = inputs[0].row_dim if isinstance(inputs[0], Expr) else 0
        for expr in inputs:
            if isinstance(expr, Expr):
                expr.uses += 1
                self.depth = max(self.depth, expr.depth + 1)
                self.in_chunks = self.in_chunks or expr.in_chunks
                self.scattered_by = self.scattered_by or expr.scattered_by
        _WAITING.add(weakref.ref(self, _WAITING.discard))

    def __call__(self, indices: Tensor | None = None) -> Tensor:
        """All local rows, or those at `indices`."""
        if self.value is not None:
            return select(self.value, indices, self.row_dim)
        if indices is not None and self.is_all_or_nothing:
            return select(self(), indices, self.row_dim)
        for known, rows in self.selections:
            if known is indices:
                return rows
        rows = self.as_when_deferred(self.compute, indices)
        if indices is None:
            self._keep(rows)
        else:
            self.selections.append((indices, rows))
        return rows

    @property
    def is_all_or_nothing(self) -> bool:
        """Whether some rows cannot be computed without the others."""
        return self.in_chunks is not None

    def spare(self) -> None:
        """Stop depending on an input's memory, which is about to be written to."""
        self()

    def _keep(self, rows: Tensor) -> None:
        _WAITING.discard(weakref.ref(self))
        self.value, self.first_version, self.inputs, self.depth = rows, rows._version, (), 0

    def keep_first(self, rows: Tensor) -> None:
        if (count := rows.size(self.row_dim)) == self.shape[self.row_dim]:
            self._keep(rows)
        else:
            self.selections.append((range(count), rows))

    def known_first(self, count: int) -> Tensor | None:
        """At least so many of the first rows, if they have been computed."""
        if self.value is not None:
            return self.value
        return next((rows for known, rows in self.selections if isinstance(known, range) and len(known) >= count), None)

    def compute(self, indices: Tensor | None) -> Tensor:
        if self.in_chunks is not None:
            return self.in_chunks(self)
        if self.executor.recomputes:
            return _chain(self, indices).run(self.executor)
        function, sources, weights = self.call()
        return function(*[rows_of(source, indices) for source in sources], *weights)

    def call(self) -> Call:
        raise NotImplementedError

    def call_on_first_dims(self) -> Call:
        """`call`, for operands and a result that have their rows in the first dim."""
        call = self.call()
        if is_linear(call.function) or not any(dims := [*map(row_dim_of, (self, *call.rows))]):
            return call
        return call._replace(function=partial(_in_own_dims, call.function, dims))

    def call_for(self, count: int) -> tuple[Call, list[int]]:
        """A call that gives at least the first `count` rows, and how many it needs of each of its own `rows`."""
        call = Call(self, ()) if self.is_all_or_nothing else self.call()
        if is_linear(call.function) and isinstance(source := call.rows[0], Expr) and source.is_private_to(self):
            weight, bias = call.weights
            if weight is not None and (merged := source.then_linear(count, weight, bias)) is not None:
                return merged
        return call, [count] * len(call.rows)

    def then_linear(self, count: int, weight: Tensor, bias: Tensor | None) -> tuple[Call, list[int]] | None:
        """`call_for` of a linear layer on these rows, if the two together are cheaper."""
        return None

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def writes(self) -> int:
        return 0 if self.value is None else self.value._version - self.first_version

    def is_untouched(self) -> bool:
        is_unseen = self.value is None and not self.selections and not self.is_aliased
        return is_unseen and self.records_grad == torch.is_grad_enabled()

    def is_private_to(self, user: "Expr") -> bool:
        return self.value is None and self.uses == 1 and self.owner() is None and self.records_grad == user.records_grad

    def as_when_deferred(self, compute: Callable[..., Tensor], *args: object) -> Tensor:
        if torch.is_inference_mode_enabled() or torch._C._is_any_autocast_enabled():
            with torch.inference_mode(False), torch._C._DisableAutocast():
                return self._recording(compute, *args)
        return self._recording(compute, *args)

    def _recording(self, compute: Callable[..., Tensor], *args: object) -> Tensor:
        if torch.is_grad_enabled() != self.records_grad:
            with torch.set_grad_enabled(self.records_grad):
                return self._recording(compute, *args)
        if not self.records_grad or torch._C._autograd._top_saved_tensors_default_hooks(True) == _HOOKS:
            return compute(*args)
        # These also hide the work from a checkpoint, which would not repeat it.
        with torch.autograd.graph.saved_tensors_hooks(*_HOOKS):
            return compute(*args)


def may_defer() -> bool:
    """Not under `torch.utils.checkpoint`, whose two passes must save the same tensors in the same order."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is None


def saving_for_writes() -> AbstractContextManager[object]:
    """What autograd saves inside it is copied before a write. Torch would not have saved it, or not written."""
    return torch.autograd.graph.saved_tensors_hooks(*_HOOKS) if may_defer() else nullcontext()


def rows_of(source: Expr | Tensor, indices: Tensor | None) -> Tensor:
    return source(indices) if isinstance(source, Expr) else select(source, indices)


def row_dim_of(source: Expr | Tensor) -> int:
    return source.row_dim if isinstance(source, Expr) else 0


def row_size(source: Expr | Tensor) -> int:
    return math.prod(size for dim, size in enumerate(source.shape) if dim != row_dim_of(source))


def rows_first(source: Expr | Tensor, indices: Tensor | None = None) -> Tensor:
    return _moved(rows_of(source, indices), row_dim_of(source), 0)


def _moved(rows: Tensor, source: int, destination: int) -> Tensor:
    return rows if source == destination else rows.movedim(source, destination)


def _in_own_dims(function: Callable[..., Tensor], dims: list[int], *operands: Tensor) -> Tensor:
    """`dims` are the row dims of the result, and of the first operands."""
    rows = [_moved(operand, 0, dim) for operand, dim in zip(operands, dims[1:], strict=False)]
    return _moved(function(*rows, *operands[len(rows) :]), dims[0], 0)


def select(rows: Tensor, indices: Tensor | None, dim: int = 0) -> Tensor:
    if indices is None:
        return rows
    # torch's backward takes a new buffer for its zeros, and copies paged ones.
    if dim or not (isinstance(rows, Paged) or (rows.is_cpu and rows.nbytes >= MIN_BYTES)):
        return rows.index_select(dim, indices)
    shape = rows.shape

    def spread(grad: Tensor) -> Tensor:
        out = grad.new_empty(shape) if isinstance(grad, Paged) else kernels.empty(shape, grad.dtype, grad.device)
        return out.zero_().index_add_(0, indices, grad)

    return linear_map(rows, lambda rows: rows.index_select(0, indices), spread)


def before_write(target: Tensor) -> None:
    """Evaluate whatever still has to read the memory of `target`, and copy what backward will read of it."""
    memory = memory_of(target)
    for expr in waiting():  # A view comes before its users, which then read that memory too.
        values = (source.value if isinstance(source, Expr) else source for source in expr.inputs)
        if any(value is not None and memory_of(value) == memory for value in values):
            expr.spare()
    for saved in _alive(_SAVED):
        if memory_of(saved.tensor) == memory and saved.tensor._version == saved.version:
            saved.tensor = saved.tensor.clone()
            saved.version = saved.tensor._version


def waiting() -> list[Expr]:
    """Those that are yet to be computed, the oldest first."""
    return sorted(_alive(_WAITING), key=attrgetter("serial"))


def _alive(references: "set[weakref.ref[T]]") -> list[T]:
    return [item for reference in references.copy() if (item := reference()) is not None]


def _chain(expr: Expr, indices: Tensor | None) -> Chain:
    (function, sources, weights), executor = expr.call_on_first_dims(), expr.executor
    inputs: list[Call | Tensor] = []
    width = row_size(expr)
    for source in sources:
        if not (isinstance(source, Linear | RowWise | Stage) and source.is_private_to(expr)):
            inputs.append(rows_first(source, indices))
        elif (inner := _chain(source, indices)).is_worth_keeping(row_size(source), executor):
            inputs.append(inner._replace(row_dim=0).run(executor))
        else:
            inputs.append(inner.call)
            width += inner.width
    return Chain(compose(function, inputs, weights), width, expr.row_dim)


def linear_rows(phases: Phases, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = rows if rows.dtype is weight.dtype else rows.to(weight.dtype)  # They differ under autocast.
    if rows.ndim > 2:
        return linear_rows(phases, rows.flatten(0, -2), weight, bias).unflatten(0, rows.shape[:-1])
    return phases.timed("dense", kernels.linear, rows, weight, bias)


def is_linear(function: Callable[..., Tensor]) -> bool:
    return getattr(function, "func", None) is linear_rows


class Known(Expr):
    """Rows that exist already. A plain tensor cannot say that they are in another dim than the first."""

    def __init__(self, executor: Executor, rows: Tensor, row_dim: int) -> None:
        super().__init__(executor, rows)
        self.row_dim = row_dim
        self._keep(rows)


class Linear(Expr):
    def __init__(self, executor: Executor, source: Expr | Tensor, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(executor, source)
        self.weight, self.bias, self.dtype, self.shape = weight, bias, weight.dtype, (*self.shape[:-1], len(weight))

    def call(self) -> Call:
        return Call(partial(linear_rows, self.phases), self.inputs, (self.weight, self.bias))


class RowWise(Expr):
    def __init__(self, executor: Executor, source: Expr | Tensor, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__(executor, source)
        self.function = function

    def call(self) -> Call:
        return Call(self.function, self.inputs)


class RowMap(Expr):
    """Any function that treats each row by itself. `example` is its result for no rows, which are in `row_dim`."""

    joins_columns = False  # whether it is a `cat` along the last dim, of one dtype

    def __init__(
        self,
        executor: Executor,
        sources: list[Expr | Tensor],
        function: RowFunction,
        example: Tensor,
        row_dim: int,
        weights: Sequence[Tensor] = (),
    ) -> None:
        super().__init__(executor, *sources)
        length = self.shape[self.row_dim]
        self.function, self.weights, self.row_dim, self.dtype = function, weights, row_dim, example.dtype
        self.shape = (*example.shape[:row_dim], length, *example.shape[row_dim + 1 :])

    def call(self) -> Call:
        function = self.function
        return Call(lambda *operands: function(*operands).contiguous(), self.inputs, self.weights)


def _row_pass(phases: Phases, names: Sequence[str], settings: dict[str, Any], *tensors: Tensor) -> Tensor:
    arguments: dict[str, Any] = settings | dict(zip(names, tensors, strict=True))
    return phases.timed("fused pass", kernels.row_pass, **arguments)


class Stage(Expr):
    """One stage of `kernels.row_pass`. Stages that follow each other in its order run as one pass."""

    def __init__(self, executor: Executor, order: int, *inputs: Expr | Tensor, **options: Any) -> None:
        super().__init__(executor, *inputs)
        self.order, self.options = order, options

    def call(self) -> Call:
        source, options, first, rows = self.inputs[0], dict(self.options), self, {}
        if self.order == RESIDUAL:
            # A sum commutes, so the pass continues whichever operand it can.
            source, rows["residual"] = self.inputs[::-1] if self._follows(self.inputs[1]) else self.inputs
        while first._follows(source):
            assert isinstance(source, Stage)
            first, source = source, source.inputs[0]
            options.update(first.options)
        if self.order == BIAS and isinstance(source, Linear) and source.is_private_to(self) and source.bias is None:
            return Call(partial(linear_rows, self.phases), source.inputs, (source.weight, options["bias"]))
        rows |= {"x": source} | ({"keys": options.pop("keys")} if "keys" in options else {})
        weights = {name: options.pop(name) for name in ("bias", "weight", "shift") if name in options}
        function = partial(_row_pass, self.phases, [*rows, *weights], options)
        return Call(function, [*rows.values()], [*weights.values()])

    def _follows(self, source: Expr | Tensor) -> bool:
        return isinstance(source, Stage) and source.order < self.order and source.is_private_to(self)
