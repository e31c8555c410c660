"""The parts of a model under `torch.compile`. torch's tracer would miss the collectives, so it never sees their code.

A part whose calls are all row-wise has those compiled instead (`tensor/compiled/`), with the user's own settings.
"""

import gc
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import eval_frame
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._pytree import tree_leaves
from torch_geometric.data.data import BaseData

from lightning_scalegnn.tensor import ShardedTensor
from lightning_scalegnn.tensor.compiled import RowProgram, Runner, Tape
from lightning_scalegnn.utils.private_names import unsupported

_PACKAGE = __name__.partition(".")[0]
_TORCHS_COMPILE = eval_frame._TorchDynamoContext.__call__
_NUMBERS = itertools.count()  # torch tells functions apart by their names, when it looks for sizes that vary.
_INSTALLED: list["CompiledParts"] = []  # The last is in charge.


@dataclass
class _Part:
    """A function that `torch.compile` has returned, as it was.

    Attributes:
        compiled: A copy of it.
        written: What it was given.
        context: Compiles a function as the user has asked.
        causes: Why it runs as written, with gradients and without.
    """

    compiled: FunctionType
    written: Callable[..., Any]
    context: Any
    causes: dict[bool, str] = field(default_factory=dict)
    programs: set[RowProgram] = field(default_factory=set)
    reported: set[str | None] = field(default_factory=set)


class CompiledParts:
    """Lasts for one run.

    Args:
        report: Is told a part's name, and why it runs as written, or `None` if it runs compiled.
    """

    def __init__(self, module: nn.Module, report: Callable[[str, str | None], None]) -> None:
        self._module = module
        self._report = report
        self._taken: weakref.WeakSet[FunctionType] = weakref.WeakSet()
        self._runners: dict[RowProgram, list[tuple[object, Runner]]] = {}  # for each back end
        self._users_stance: Any = None  # during a step
        self._call = torch.compiler.disable(self._call_part)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Take over each compiled function there is, and those that are made from now on."""
        if _INSTALLED:  # A run under Fabric stays open while later ones come and go.
            _INSTALLED[-1]._give_back()
        _INSTALLED.append(self)
        self._take_all()
        try:
            yield
        finally:
            was_in_charge = _INSTALLED[-1] is self
            _INSTALLED.remove(self)
            if was_in_charge:
                self._give_back()
                if _INSTALLED:
                    _INSTALLED[-1]._take_all()

    def _take_all(self) -> None:
        def compile_and_take(context: Any, function: Any) -> Any:
            compiled = _TORCHS_COMPILE(context, function)
            self._take(compiled)
            return compiled

        eval_frame._TorchDynamoContext.__call__ = compile_and_take  # type: ignore[method-assign, assignment]
        if eval_frame.always_optimize_code_objects.values:  # Something has been compiled.
            for function in gc.get_referrers(_wrapper_code()):
                self._take(function)

    def _give_back(self) -> None:
        eval_frame._TorchDynamoContext.__call__ = _TORCHS_COMPILE  # type: ignore[method-assign]
        for function in self._taken:
            function.__code__ = _wrapper_code()
            function.__kwdefaults__ = None
        self._taken.clear()

    @contextmanager
    def step(self) -> Iterator[None]:
        """Around code that may reach a sharded tensor in any way. torch compiles nothing there by itself."""
        outer = self._users_stance
        self._users_stance = outer or eval_frame._stance
        try:
            with torch.compiler.set_stance("force_eager"):
                yield
        finally:
            self._users_stance = outer

    def _take(self, function: Any) -> None:
        if type(function) is not FunctionType or function.__code__ is not _wrapper_code():
            return
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        written = cells["fn"].cell_contents
        context = cells["self"].cell_contents
        is_ours = getattr(written, "__globals__", {}).get("__name__", "").startswith(f"{_PACKAGE}.tensor")
        if is_ours or context.export or not isinstance(context, eval_frame.OptimizeContext) or _is_copy(function):
            return
        copy = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
        function.__kwdefaults__ = {"_scalegnn_call": partial(self._call, _Part(copy, written, context))}
        function.__code__ = _forwarding_code()
        self._taken.add(function)

    def _call_part(self, part: _Part, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        sharded = _sharded_among((args, kwargs))
        if not sharded and self._users_stance is None:
            return part.compiled(*args, **kwargs)
        if Tape.is_any_open() or _is_watched():
            return part.written(*args, **kwargs)
        has_gradients = torch.is_grad_enabled()
        cause = part.causes.get(has_gradients) or _obstacle(sharded)
        if cause is not None:
            self._tell(part, cause)
            return part.written(*args, **kwargs)
        tape = Tape(sharded)
        with tape.noting(partial(self._runner, part)):
            result = part.written(*args, **kwargs)
        if tape.cause is not None:
            part.causes[has_gradients] = tape.cause
        self._tell(part, tape.cause)
        return result

    def _runner(self, part: _Part, program: RowProgram) -> Runner | str:
        part.programs.add(program)
        if len(part.programs) > torch._dynamo.config.recompile_limit:
            return f"its calls or numbers keep changing, and it has been compiled {len(part.programs) - 1} times"
        backend = eval_frame.innermost_backend(part.context.callback)
        known = self._runners.setdefault(program, [])
        runner = next((runner for other, runner in known if other == backend), None)
        if runner is None:
            function = program.function(f"rows_{next(_NUMBERS)}")
            runner = partial(self._run_compiled, program, function, part.context(function))
            known.append((backend, runner))
        return runner

    def _run_compiled(self, program: RowProgram, function: Runner, compiled: Runner, *inputs: Tensor) -> Any:
        for tensor, form in zip(inputs, program.inputs, strict=True):
            if form.row_dim is None:
                continue
            if tensor.size(form.row_dim) <= 1:  # torch would compile again for these sizes.
                return function(*inputs)
            torch._dynamo.maybe_mark_dynamic(tensor, form.row_dim)
        stance = self._users_stance or eval_frame._stance
        with torch.compiler.set_stance(stance.stance, force_backend=stance.backend):
            return compiled(*inputs)

    def _tell(self, part: _Part, cause: str | None) -> None:
        if cause not in part.reported:
            part.reported.add(cause)
            self._report(self._name_of(part.written), cause)

    def _name_of(self, written: Callable[..., Any]) -> str:
        target = inspect.unwrap(written, stop=inspect.ismethod)
        owner = getattr(target, "__self__", target)
        if not isinstance(owner, nn.Module):
            return getattr(target, "__qualname__", type(target).__name__)
        path = next((name for name, layer in self._module.named_modules() if layer is owner), "")
        name = path.removesuffix("_orig_mod").removesuffix(".") or type(owner).__name__
        is_call = owner is target or target.__name__.endswith("_call_impl")
        return name if is_call else f"{name}.{target.__name__}"


@cache
def _wrapper_code() -> CodeType:
    """The code of every function that `torch.compile` returns."""
    for code in _TORCHS_COMPILE.__code__.co_consts:
        if getattr(code, "co_name", None) == "compile_wrapper" and {"fn", "self"} <= set(code.co_freevars):
            return code
    unsupported("torch", "the functions that `torch.compile` returns cannot be told")


@cache
def _forwarding_code() -> CodeType:
    """Code that can take that one's place, for which it needs the same closure."""
    closure = ", ".join(_wrapper_code().co_freevars)
    source = f"""
def outer({closure}):
    def compile_wrapper(*args, _scalegnn_call, **kwargs):
        nonlocal {closure}
        return _scalegnn_call(args, kwargs)
    return compile_wrapper
"""
    defined: dict[str, Any] = {}
    exec(compile(source, "<patched by lightning_scalegnn>", "exec"), defined)
    code = defined["outer"](*_wrapper_code().co_freevars).__code__
    eval_frame.skip_code(code)
    return code


def _is_copy(function: FunctionType) -> bool:
    """Whether it is the `compiled` of an earlier part."""
    return not hasattr(function, "__wrapped__")


def _sharded_among(arguments: object) -> list[ShardedTensor]:
    found = []
    for leaf in tree_leaves(arguments):
        values = [value for store in leaf.stores for value in store.values()] if isinstance(leaf, BaseData) else [leaf]
        found += [value for value in values if isinstance(value, ShardedTensor)]
    return found


def _is_watched() -> bool:
    """Whether something follows this step's calls, as happens in a few of a run's steps."""
    return any(not isinstance(mode, DeviceContext) for mode in _get_current_function_mode_stack())


def _obstacle(sharded: Sequence[ShardedTensor]) -> str | None:
    if not sharded:
        return "no sharded tensor is among its arguments"
    if any(tensor.rows.grid.offloader is not None for tensor in sharded):
        return "`memory_budget` has its rows computed a chunk at a time"
    if any(tensor.rows.nodes.tensor_class is not None for tensor in sharded):
        return "it is given a table, or a batch that all replicas share"
    return None
