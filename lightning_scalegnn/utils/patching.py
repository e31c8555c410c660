"""Changes an attribute or a function of another package."""

import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FunctionType
from typing import Any

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

_TARGETS = "_scalegnn_targets"  # a global of each module with a redirected function: what each of those calls
_PASSED: dict[object, str] = {
    inspect.Parameter.VAR_POSITIONAL: "*{0}",
    inspect.Parameter.KEYWORD_ONLY: "{0}={0}",
    inspect.Parameter.VAR_KEYWORD: "**{0}",
}
_REDIRECTIONS: dict[object, "_Redirection"] = {}
_LOCK = threading.Lock()


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    earlier = vars(owner).copy()
    vars(owner)[name] = value
    try:
        yield
    finally:
        if name in earlier:
            vars(owner)[name] = earlier[name]
        else:
            del vars(owner)[name]


class _Redirection:
    """A function and the decorators that it has now. They may go in any order, as when two threads' runs overlap."""

    def __init__(self, function: Any) -> None:
        self.decorators: list[Decorator] = []
        self._function = function
        original = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
        original.__kwdefaults__ = function.__kwdefaults__
        original.__annotations__ = function.__annotations__
        original.__module__ = function.__module__
        original.__dict__ = function.__dict__
        self._original = original
        self._targets: list[Callable[..., Any]] = function.__globals__.setdefault(_TARGETS, [])
        self._place = len(self._targets)
        self._targets.append(original)
        self._code = _forwarding_code(original, self._place)

    def apply(self) -> None:
        function, original = self._function, self._original
        decorated: Callable[..., Any] = original
        for decorator in self.decorators:
            decorated = decorator(decorated)
        self._targets[self._place] = decorated
        if self.decorators:
            function.__dict__ = original.__dict__ | {"__wrapped__": original}
            function.__code__ = self._code
        else:
            function.__code__ = original.__code__
            function.__dict__ = original.__dict__


def _forwarding_code(function: FunctionType, place: int) -> CodeType:
    """Code that passes its arguments to a target. It has the function's parameters, which torch.compile remembers."""
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    bare = inspect.Signature([inspect.Parameter(each.name, each.kind) for each in parameters])
    passed = ", ".join(_PASSED.get(each.kind, "{0}").format(each.name) for each in parameters)
    source = f"def forward{bare}: return {_TARGETS}[{place}]({passed})"
    defined: dict[str, Any] = {}
    exec(compile(source, "<patched by lightning_scalegnn>", "exec"), defined)
    return defined["forward"].__code__.replace(co_name=function.__name__, co_qualname=function.__qualname__)


def redirect(function: Any, decorator: Decorator) -> None:
    """Decorate a function in place, so that this also holds where it was imported by name, bound or stored.

    The function must have no closure. Its signature and source read as before, which TorchScript needs. The decorated
    function gets every argument, by position where it can.
    """
    with _LOCK:
        if function not in _REDIRECTIONS:
            _REDIRECTIONS[function] = _Redirection(function)
        _REDIRECTIONS[function].decorators.append(decorator)
        _REDIRECTIONS[function].apply()


def is_redirected(function: Any, decorator: Decorator) -> bool:
    return function in _REDIRECTIONS and decorator in _REDIRECTIONS[function].decorators


def _take_back(function: Any, decorator: Decorator) -> None:
    with _LOCK:
        _REDIRECTIONS[function].decorators.remove(decorator)
        _REDIRECTIONS[function].apply()


@contextmanager
def redirected(functions: Iterable[Any], decorator: Decorator) -> Iterator[None]:
    """As `redirect`, for a while."""
    with ExitStack() as undo:
        for function in functions:
            redirect(function, decorator)
            undo.callback(_take_back, function, decorator)
        yield
