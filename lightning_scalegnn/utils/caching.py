"""`cached_property` for work that must look like the call that it is: it communicates, or is done ahead of time."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar

S = TypeVar("S")
T = TypeVar("T")


def cached_method(method: Callable[[S], T]) -> Callable[[S], T]:
    key = f"_cached_{method.__name__}"

    @wraps(method)
    def cached(self: S) -> T:
        if key not in vars(self):
            vars(self)[key] = method(self)
        return vars(self)[key]

    return cached
