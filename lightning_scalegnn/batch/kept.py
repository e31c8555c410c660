"""Finds the tensors, arrays and lists of ids that a module holds before its step runs."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, SimpleNamespace

import numpy as np
from torch import Tensor, nn
from torch_geometric.data.data import BaseData

from lightning_scalegnn.utils.callsite import is_users

_MOST_OBJECTS = 50_000
_MOST_ITEMS = 64  # of one list or dict, which may be a whole data set


def kept_by(owners: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    """Each with the name under which it was found: in attributes, containers, and the globals of the user's code."""
    queue = deque(owners.items())
    seen: dict[int, object] = {}
    while queue and len(seen) < _MOST_OBJECTS:
        name, value = queue.popleft()
        if id(value) in seen or isinstance(value, str | int | float | None):
            continue
        seen[id(value)] = value
        if isinstance(value, Tensor | np.ndarray) or _is_list_of_ids(value):
            yield name, value
        else:
            queue.extend(_parts(name, value))


def _is_list_of_ids(value: object) -> bool:
    return isinstance(value, list | range) and len(value) > 0 and isinstance(value[0], int | np.integer)


def _parts(name: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, nn.Module):
        for members in (value._parameters, value._buffers, value._modules):
            yield from ((f"{name}.{key}", member) for key, member in members.items())
    if isinstance(value, BaseData):
        yield name, value.to_dict()
    elif isinstance(value, dict):
        yield from ((f"{name}[{key!r}]", item) for key, item in islice(value.items(), _MOST_ITEMS))
    elif isinstance(value, list | tuple):
        yield from ((f"{name}[{at}]", item) for at, item in enumerate(value[:_MOST_ITEMS]))
    elif isinstance(value, MethodType):
        yield name, value.__func__
    elif isinstance(value, partial):
        yield from ((name, part) for part in (value.func, value.args, value.keywords))
    elif isinstance(value, FunctionType):
        yield from _variables(value)
    elif isinstance(value, nn.Module | SimpleNamespace) or is_users(type(value).__module__):
        yield from ((f"{name}.{key}", item) for key, item in _attributes(value).items())


def _attributes(value: object) -> dict[str, object]:
    """With those of the user's own classes, and so with their methods."""
    found: dict[str, object] = {}
    for base in reversed(type(value).__mro__):
        if is_users(base.__module__):
            found.update(vars(base))
    found.update(getattr(value, "__dict__", {}))
    return {key: item for key, item in found.items() if key not in ("_parameters", "_buffers", "_modules")}


def _variables(function: FunctionType) -> Iterator[tuple[str, object]]:
    if "__wrapped__" in vars(function):
        yield function.__name__, vars(function)["__wrapped__"]
    if not is_users(function.__globals__.get("__name__", "")):
        return
    yield function.__name__, function.__defaults__
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            yield name, cell.cell_contents
    yield from ((name, function.__globals__.get(name)) for name in _names(function.__code__))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
