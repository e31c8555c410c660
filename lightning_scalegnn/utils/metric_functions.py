"""Lists functions of torchmetrics, which has no hook around a metric."""

import sys
from collections.abc import Iterator
from functools import cache
from types import FunctionType

import torchmetrics  # noqa: F401  It imports its own modules.


@cache
def entry_points() -> list[FunctionType]:
    """The functional metrics, and `update` and `compute` of the classes."""
    return [function for function in _all_functions() if _is_entry_point(function)]


def result_functions() -> list[FunctionType]:
    """Those that work out a result from what was collected."""
    return [function for function in _all_functions() if "compute" in function.__name__]


def _is_entry_point(function: FunctionType) -> bool:
    if function.__module__.startswith("torchmetrics.functional."):
        return not function.__name__.startswith("_")
    return function.__name__ in ("update", "compute")


def _all_functions() -> Iterator[FunctionType]:
    """Each once. One with a closure cannot be redirected, and is left out. Most of those only call `super()`."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("torchmetrics.")]
    for module in modules:
        members = list(vars(module).values())
        classes = [member for member in members if isinstance(member, type)]
        methods = [method for owner in classes for method in vars(owner).values()]
        functions = dict.fromkeys(value for value in members + methods if type(value) is FunctionType)
        for function in functions:
            if function.__globals__ is vars(module) and function.__closure__ is None:
                yield function
