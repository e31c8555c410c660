"""Notes the calls that a part under `torch.compile` makes on sharded tensors, and computes them when it returns.

The part's Python code runs once, as written, on tensors with their global shapes. So its side effects, and whatever it
decides from a shape, are as in torch. A call that is not row-wise ends the noting: the calls before it are computed
uncompiled, and the rest go to their rules. Nothing here depends on a rank's own rows, so all ranks decide alike.
"""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_scalegnn.comm.gradients import enter
from lightning_scalegnn.lazy import may_defer
from lightning_scalegnn.tensor.compiled import row_wise
from lightning_scalegnn.tensor.compiled.program import Mode, ProgramInput, RowProgram, Runner
from lightning_scalegnn.tensor.fallback import operation_name
from lightning_scalegnn.tensor.layout import Layout
from lightning_scalegnn.tensor.sharded import (
    TAPES,
    ShardedTensor,
    TorchFunction,
    outside_inference_mode,
    writes_in_place,
)
from lightning_scalegnn.utils.callsite import callsite

# From a program to its compiled form, or to the reason why it gets none.
Compiler = Callable[[RowProgram], Runner | str]

_LITERALS = (bool, int, float, str, type(None), type(Ellipsis), slice, torch.dtype)
_REQUIRES_GRAD = Tensor.requires_grad.__get__  # type: ignore[attr-defined]


class _NotRowWise(Exception):
    """Its text follows the name of the call."""


@dataclass(eq=False)
class _Value:
    """A variable of the program.

    Attributes:
        reached: The numbers of the inputs that its gradient reaches.
        base: For a view, the value that it views, and `view` the call that takes it.
        source: The sharded tensor, for an input and for a result that has been computed.
        held: For a result, the tensor that the part was given for it.
    """

    name: str
    row_dim: int
    reached: frozenset[int]
    base: "_Value | None" = None
    view: Callable[[Tensor], Any] | None = None
    source: ShardedTensor | None = None
    held: Callable[[], ShardedTensor | None] = field(default=lambda: None)
    has_views: bool = False

    def root(self) -> "_Value":
        return self if self.base is None else self.base.root()


class Tape:
    """For one call of a part.

    Args:
        arguments: The part's sharded ones.

    Attributes:
        cause: Why the part has not run compiled, as a clause.
    """

    def __init__(self, arguments: Sequence[ShardedTensor]) -> None:
        self.cause: str | None = None
        self._arguments = {id(tensor): tensor for tensor in arguments}
        self._values: dict[int, _Value] = {}  # by the id of the tensor. That of a result may have been reused.
        self._results: list[_Value] = []
        self._locals: dict[str, Tensor] = {}  # the inputs, by their names
        self._inputs: list[ProgramInput] = []
        self._lines: list[str] = []
        self._functions: list[TorchFunction] = []
        self._rows: Layout | None = None
        self._mode: Mode | None = None

    @staticmethod
    def is_any_open() -> bool:
        return bool(TAPES)

    @contextmanager
    def noting(self, compiler: Compiler) -> Iterator[None]:
        """Around the part's call."""
        TAPES.append(self._note)
        try:
            yield
        except BaseException:
            self._give_up("it has raised an error")
            raise
        if self.cause is None and not self._lines:
            self._give_up("it makes no row-wise call on its arguments")
        if self.cause is None:
            self._compute(compiler)

    def _give_up(self, cause: str) -> None:
        if self.cause is None:
            self.cause = cause
            self._compute(None)

    # Noting calls

    def _note(self, func: TorchFunction, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The call's result, or `NotImplemented` to leave it to its rule."""
        if func in row_wise.LEFT_TO_RULES:
            return NotImplemented
        TAPES.pop()
        try:
            return self._result_of(func, args, kwargs)
        except _NotRowWise as fault:
            cause = f"`{operation_name(func)}` at {callsite()} {fault}"
        finally:
            TAPES.append(self._note)
        self._give_up(cause)
        return NotImplemented

    def _result_of(self, func: TorchFunction, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        first = args[0] if args and isinstance(args[0], ShardedTensor) else None
        if first is not None:
            if func == _REQUIRES_GRAD:
                return bool(self._value_of(first).reached)
            if func is F.dropout:
                return self._dropout(first, *args[1:], **kwargs)
            if func is Tensor.contiguous and len(args) == 1 and not kwargs:
                return first if first.is_contiguous() else self._computed(Tensor.clone, args, {})
            if func is Tensor.type_as and len(args) == 2 and args[1].device == first.device:
                return self._computed(Tensor.to, (first, args[1].dtype), {})
            if func in row_wise.RESHAPES or (func is Tensor.__getitem__ and row_wise.takes_all_rows(first, args[1])):
                return self._view(func, first, args[1:], kwargs)
        return self._computed(func, args, kwargs)

    def _computed(self, func: TorchFunction, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        """For a call that computes values."""
        operands = _flattened([*args, *kwargs.values()])
        sharded = [operand for operand in operands if isinstance(operand, ShardedTensor)]
        row_dim = row_wise.ROW_DIMS[func](sharded, args, kwargs) if func in row_wise.ROW_DIMS and args else None
        if row_dim is None or not sharded or not all(map(_can_pass, operands)):
            raise _NotRowWise("is not known to treat each row by itself")
        values = [self._value_of(tensor) for tensor in sharded]
        self._require_same_mode(sharded[0])
        is_write = writes_in_place(func, kwargs)
        if is_write and (sharded[0] is not args[0] or values[0].source is not None or _shares_memory(values[0])):
            raise _NotRowWise("writes to an argument, or to a tensor with views")
        empty_args, empty_kwargs = _without_rows(args), {name: _without_rows(each) for name, each in kwargs.items()}
        example = _tried(func, empty_args, empty_kwargs)
        if example.device != sharded[0].device:
            raise _NotRowWise("moves a tensor to another device")
        if example is empty_args[0] and not is_write:
            return args[0]
        reached = {number for value in values for number in value.reached}
        call = self._call_text(func, args, kwargs, reached)
        has_gradient = torch.is_grad_enabled() and (example.is_floating_point() or example.is_complex())
        if is_write:
            self._lines.append(call)
            values[0].reached = frozenset(reached if has_gradient else ())
            return args[0]
        value = _Value(f"v{len(self._lines)}", row_dim, frozenset(reached if has_gradient else ()))
        self._lines.append(f"{value.name} = {call}")
        shape = [*example.shape[:row_dim], sharded[0].rows.length, *example.shape[row_dim + 1 :]]
        return self._stand_in(value, sharded[0], shape, example.dtype)

    def _view(self, func: TorchFunction, input: ShardedTensor, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        base = self._value_of(input)
        self._require_same_mode(input)
        if not all(type(operand) in _LITERALS for operand in _flattened([*args, *kwargs.values()])):
            raise _NotRowWise("is not known to treat each row by itself")
        source = input.twin()
        twin = _tried(func, (source, *args), kwargs)
        if twin is source:
            return input
        kept = input.row_dim + 1
        if twin.shape[:kept] != input.shape[:kept] or twin.dtype != input.dtype:
            raise _NotRowWise("moves values between rows")
        value = _Value(f"v{len(self._lines)}", input.row_dim, base.reached if torch.is_grad_enabled() else frozenset())
        value.base = base
        value.view = lambda tensor: func(tensor, *args, **kwargs)
        base.has_views = True
        if func is Tensor.__getitem__:
            self._lines.append(f"{value.name} = {base.name}[{args[0]!r}]")
        else:
            shape = f"{base.name}.shape[:{kept}] + {tuple(twin.shape[kept:])}"
            self._lines.append(f"{value.name} = {base.name}.reshape({shape})")
        return self._stand_in(value, input, twin.shape, twin.dtype, twin.stride())

    def _dropout(self, input: ShardedTensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        """Its mask is an input, which the rule draws. So it is the same on every grid."""
        if not (0 <= p <= 1 and input.is_floating_point()):
            raise _NotRowWise("is given invalid arguments")
        if p == 0 or not training:
            return input
        value = self._value_of(input)
        self._require_same_mode(input)
        if inplace and (value.source is not None or _shares_memory(value)):
            raise _NotRowWise("writes to an argument, or to a tensor with views")
        shape = [input.rows.size if dim == input.row_dim else size for dim, size in enumerate(input.shape)]
        ones = ShardedTensor(torch.ones(shape, dtype=input.dtype, device=input.device), input.rows, input.row_dim)
        mask: Any = F.dropout(ones, p)
        self._arguments[id(mask)] = mask
        return self._computed(Tensor.mul_ if inplace else Tensor.mul, (input, mask), {})

    def _require_same_mode(self, tensor: ShardedTensor) -> None:
        mode = Mode.now(tensor.device.type)
        self._mode = self._mode or mode
        if mode != self._mode or not may_defer():
            raise _NotRowWise("runs under another `no_grad`, `autocast` or `checkpoint` than the part")

    def _value_of(self, tensor: ShardedTensor) -> _Value:
        value = self._values.get(id(tensor))
        if value is not None and (value.source is tensor or value.held() is tensor):
            return value
        if id(tensor) not in self._arguments:
            raise _NotRowWise("reads a sharded tensor that comes from a graph layer, or from outside the part")
        self._rows = tensor.rows if self._rows is None else self._rows
        if tensor.rows is not self._rows or tensor.is_permuted:
            raise _NotRowWise("reads a tensor whose rows are laid out in another way")
        local = tensor.to_local()
        name, reached = self._add_input(local.clone() if tensor.mirrors else local, tensor.row_dim)
        value = self._values[id(tensor)] = _Value(name, tensor.row_dim, reached, source=tensor)
        return value

    def _add_input(self, local: Tensor, row_dim: int | None) -> tuple[str, frozenset[int]]:
        """Its name, and its number if it needs a gradient."""
        number = len(self._inputs)
        shape = tuple(size for dim, size in enumerate(local.shape) if dim != row_dim)
        self._inputs.append(ProgramInput(row_dim, shape, local.dtype, local.requires_grad))
        self._locals[f"x{number}"] = local
        return f"x{number}", frozenset([number] if local.requires_grad else [])

    def _call_text(self, func: TorchFunction, args: Sequence[Any], kwargs: dict[str, Any], reached: set[int]) -> str:
        texts = [self._text(value, reached) for value in args]
        texts += [f"{name}={self._text(value, reached)}" for name, value in kwargs.items()]
        if getattr(Tensor, func.__name__, None) is func:
            return f"{texts[0]}.{func.__name__}({', '.join(texts[1:])})"
        self._functions.append(func)
        return f"f{len(self._functions) - 1}({', '.join(texts)})"

    def _text(self, value: object, reached: set[int]) -> str:
        """An ordinary tensor becomes an input, and is added to `reached`."""
        if isinstance(value, tuple | list):
            return f"[{', '.join(self._text(item, reached) for item in value)}]"
        if isinstance(value, ShardedTensor):
            return self._value_of(value).name
        if isinstance(value, Tensor):
            assert self._rows is not None
            name, own = self._add_input(enter(value, self._rows.grid).clone(), None)  # The part may write to it.
            reached |= own
            return name
        return f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else repr(value)

    def _stand_in(self, value: _Value, like: ShardedTensor, shape: Any, dtype: Any, strides: Any = None) -> Tensor:
        compute = partial(self._local_of, value)
        tensor = ShardedTensor.deferred(compute, like.rows, value.row_dim, shape, dtype, like.device, strides)
        value.held = weakref.ref(tensor)
        self._values[id(tensor)] = value
        self._results.append(value)
        return tensor

    def _local_of(self, value: _Value) -> Tensor:
        """For whatever reads a result's rows before the part has returned."""
        self._give_up(f"a graph layer or a custom function at {callsite()} needs its values")
        tensor = value.held()
        assert tensor is not None
        return tensor.to_local()

    # Computing them

    def _compute(self, compiler: Compiler | None) -> None:
        """Give each result that is still held its rows."""
        TAPES.pop()
        held = {value: tensor for value in self._results if (tensor := value.held()) is not None}
        if not held:
            return
        assert self._mode is not None
        roots = {value.root() for value in held}
        outputs = [value for value in self._results if value in roots]
        with outside_inference_mode(), self._mode.restored():
            for value, local in zip(outputs, self._run(outputs, compiler) if outputs else (), strict=True):
                value.source = self._filled(held.get(value), local, value.row_dim)
            for value, tensor in held.items():
                if value.base is not None:
                    _take_view(value, tensor)

    def _run(self, outputs: list[_Value], compiler: Compiler | None) -> tuple[Tensor, ...]:
        assert self._mode is not None
        lines = (*self._lines, f"return {''.join(f'{value.name}, ' for value in outputs)}")
        reached = tuple(value.reached for value in outputs)
        program = RowProgram(
            tuple(self._locals), lines, tuple(self._functions), tuple(self._inputs), reached, self._mode
        )
        inputs = list(self._locals.values())
        if compiler is not None:
            runner = compiler(program)
            if not isinstance(runner, str):
                return program.run(runner, inputs)
            self.cause = runner
        return program.function()(*inputs)

    def _filled(self, tensor: ShardedTensor | None, local: Tensor, row_dim: int) -> ShardedTensor:
        assert self._rows is not None
        computed = ShardedTensor(local, self._rows, row_dim)
        if tensor is None:
            return computed
        tensor.pending = computed.to_local
        tensor.to_local()
        return tensor


def _take_view(value: _Value, tensor: ShardedTensor | None = None) -> ShardedTensor:
    """The view is taken again by its rule, which lets it share memory as it would in torch."""
    if value.source is None:
        assert value.base is not None
        assert value.view is not None
        value.source = value.view(_take_view(value.base))
        assert value.source is not None
        if tensor is not None:
            tensor.pending = None
            tensor.become(value.source)
            value.source = tensor
    return value.source


def _shares_memory(value: _Value) -> bool:
    return value.base is not None or value.has_views


def _flattened(arguments: Sequence[Any]) -> list[Any]:
    return [item for value in arguments for item in (value if isinstance(value, tuple | list) else [value])]


def _can_pass(operand: object) -> bool:
    if type(operand) in (Tensor, torch.nn.Parameter):
        return operand.layout == torch.strided  # type: ignore[attr-defined]
    return isinstance(operand, ShardedTensor) or type(operand) in _LITERALS


def _without_rows(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_without_rows(item) for item in value]
    if not isinstance(value, ShardedTensor):
        return value
    shape = [0 if dim == value.row_dim else size for dim, size in enumerate(value.shape)]
    return torch.empty(shape, dtype=value.dtype, device=value.device)


def _tried(func: TorchFunction, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """The call's result on tensors without values, which has its dtype and shape."""
    try:
        with torch.no_grad():
            example = func(*args, **kwargs)
    except (RuntimeError, TypeError, ValueError, IndexError):
        raise _NotRowWise("cannot be tried without values") from None  # Its rule raises, if the call is invalid.
    if not isinstance(example, Tensor):
        raise _NotRowWise("has several results")
    return example
