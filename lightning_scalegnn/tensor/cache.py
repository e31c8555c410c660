"""What was worked out from a tensor's values, until they change."""

from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar, cast

from lightning_scalegnn.tensor.layout import Layout

T = TypeVar("T")


class CacheKey(Generic[T]):
    """Names one kind of entry, and gives its type."""


class TensorCache:
    """An entry is found by its key and by `given`, which is whatever else it was worked out from.

    A cache belongs to certain values. Tensors that have them may share it, and one that is written to takes a new one.
    """

    __slots__ = ("_entries",)

    def __init__(self) -> None:
        self._entries: dict[tuple[Hashable, ...], object] = {}

    def get(self, key: CacheKey[T], *given: Hashable) -> T | None:
        return cast("T | None", self._entries.get((key, *given)))

    def put(self, key: CacheKey[T], entry: T, *given: Hashable) -> None:
        self._entries[key, *given] = entry

    def keep_only_for(self, layouts: Sequence[Layout]) -> None:
        """Forget what involves any other layout. A step's own layouts never come again, so they would pile up."""
        for key, entry in list(self._entries.items()):
            if any(isinstance(given, Layout) and given not in layouts for given in key):
                del self._entries[key]
            elif isinstance(entry, TensorCache):
                entry.keep_only_for(layouts)
