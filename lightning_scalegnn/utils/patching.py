"""Changes an attribute or a function of another package."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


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


def redirect(function: Any, decorator: Decorator) -> FunctionType:
    """Decorate a function in place, so that this also holds where it was imported by name, bound or stored.

    The function must have no closure. Its signature and source read as before, which TorchScript needs.

    Returns:
        A copy of the function as it was.
    """
    original = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    original.__annotations__ = function.__annotations__
    original.__module__ = function.__module__
    original.__dict__ = function.__dict__
    function.__dict__ = function.__dict__ | {"__wrapped__": original}
    # Another thread may call it between these lines, so the old code keeps its defaults.
    function.__kwdefaults__ = (original.__kwdefaults__ or {}) | {"_redirected_to": decorator(original)}
    function.__code__ = _forward.__code__
    return original


@contextmanager
def redirected(functions: Iterable[Any], decorator: Decorator) -> Iterator[None]:
    """As `redirect`, for a while."""
    originals = {function: redirect(function, decorator) for function in functions}
    try:
        yield
    finally:
        for function, original in originals.items():
            function.__code__ = original.__code__
            function.__kwdefaults__ = original.__kwdefaults__
            function.__dict__ = original.__dict__


def _forward(*args: object, _redirected_to: Callable[..., Any], **kwargs: object) -> Any:
    """Its code runs with the globals of another function, so it reads none."""
    return _redirected_to(*args, **kwargs)
