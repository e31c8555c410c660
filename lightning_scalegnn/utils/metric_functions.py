"""Lists functions of torchmetrics, which has no hook around a metric."""

import sys
from collections.abc import Callable, Iterator
from functools import lru_cache, wraps
from types import FunctionType
from typing import Any

import torchmetrics.clustering  # torchmetrics leaves it out of its own imports, and a step may be the first to want it.

from lightning_scalegnn.utils.brackets import no_model


def entry_points() -> list[FunctionType]:
    """The functional metrics, and `update` and `compute` of the classes."""
    return [function for function in _all_functions() if _is_entry_point(function)]


def result_functions() -> list[FunctionType]:
    """Those that work out a result from what was collected."""
    return [function for function in _all_functions() if "compute" in function.__name__]


def as_no_model(function: Callable[..., Any]) -> Callable[..., Any]:
    """An entry point in the bracket `no_model`, except for calls that may lead back to the user's code."""
    bracketed = no_model(function)

    @wraps(function)
    def entry_point(*args: object, **kwargs: object) -> Any:
        if any(map(_may_be_users_code, (*args, *kwargs.values()))):
            return function(*args, **kwargs)
        return bracketed(*args, **kwargs)

    return entry_point


def _may_be_users_code(argument: object) -> bool:
    """A function, a model, or what holds other metrics. Those of them that are torchmetrics' open the bracket."""
    if isinstance(argument, torchmetrics.Metric):
        return any(True for _ in argument.children())
    return callable(argument)


def _is_entry_point(function: FunctionType) -> bool:
    if function.__module__.startswith("torchmetrics.functional."):
        return not function.__name__.startswith("_")
    return function.__name__ in ("update", "compute")


def _all_functions() -> list[FunctionType]:
    """Of the modules that have been imported by now."""
    return _functions_of(tuple(name for name in list(sys.modules) if name.startswith("torchmetrics.")))


@lru_cache(maxsize=1)
def _functions_of(modules: tuple[str, ...]) -> list[FunctionType]:
    return [function for name in modules for function in _own_functions(vars(sys.modules[name]))]


def _own_functions(namespace: dict[str, Any]) -> Iterator[FunctionType]:
    """Each once. One with a closure cannot be redirected, and is left out. Most of those only call `super()`."""
    members = list(namespace.values())
    classes = [member for member in members if isinstance(member, type)]
    methods = [method for owner in classes for method in vars(owner).values()]
    for function in dict.fromkeys(value for value in members + methods if type(value) is FunctionType):
        if function.__globals__ is namespace and function.__closure__ is None:
            yield function
