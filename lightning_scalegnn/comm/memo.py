"""A cache that every rank fills and empties at the same moments."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Memo:
    """Keeps what this batch or the one before it used.

    A hit can spare a collective, so eviction may not depend on memory or on the garbage collector.
    """

    def __init__(self) -> None:
        self._current: dict[object, Any] = {}
        self._previous: dict[object, Any] = {}

    def get(self, key: object, build: Callable[[], T]) -> T:
        if key not in self._current:
            self._current[key] = self._previous.pop(key) if key in self._previous else build()
        return self._current[key]

    def next_batch(self) -> None:
        self._previous, self._current = self._current, {}

    def clear(self) -> None:
        self._previous, self._current = {}, {}
