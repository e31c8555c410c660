"""Checks the sizes that a user passes."""

import operator
from collections.abc import Mapping
from typing import SupportsIndex, TypeAlias

BatchSize: TypeAlias = int | dict[str, int] | None


def batch_size(value: BatchSize, least: int) -> BatchSize:
    if isinstance(value, Mapping):
        sizes = {key: whole_number("batch_size", size) for key, size in value.items()}
        return {key: at_least(f"batch_size[{key!r}]", size, 1) for key, size in sizes.items()}
    return None if value is None else at_least("batch_size", value, least)


def at_least(name: str, value: SupportsIndex, least: int) -> int:
    size = whole_number(name, value)
    if size >= least:
        return size
    if least == 1:
        raise ValueError(f"`{name}` is {size}, but must be 1 or more.")
    raise ValueError(
        f"`{name}` is {size}, but a sample needs at least 2 nodes to hold an edge. Pass the number of nodes in a "
        "sample, or `None` for the whole graph."
    )


def whole_number(name: str, value: SupportsIndex) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"`{name}` is {value!r}, but must be a whole number.") from None
