"""Finds the tensors, arrays and lists of ids that a module holds before its step runs."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple
from weakref import ProxyTypes

import numpy as np
from torch import Tensor, nn
from torch_geometric.data import InMemoryDataset
from torch_geometric.data.data import BaseData
from torch_geometric.typing import SparseTensor

from lightning_scalegnn.utils.callsite import is_users
from lightning_scalegnn.utils.source import names_in

_MOST_OBJECTS = 50_000
_MOST_ITEMS = 64  # of one list or dict, which may be a whole data set


class Kept(NamedTuple):
    """A value with the name under which it was found, and the dict, list or cell that holds it, if one does."""

    name: str
    value: Any
    holder: Any = None
    key: Any = None

    @contextmanager
    def replaced(self, other: object) -> Iterator[None]:
        """What the user's code assigns meanwhile stays."""
        self._swap(self.value, other)
        try:
            yield
        finally:
            self._swap(other, self.value)

    def _swap(self, old: object, new: object) -> None:
        with suppress(LookupError, ValueError):  # It has been deleted.
            if type(self.holder) is CellType and self.holder.cell_contents is old:
                self.holder.cell_contents = new
            elif type(self.holder) in (dict, list) and self.holder[self.key] is old:
                self.holder[self.key] = new


def kept_by(owners: Mapping[str, object]) -> Iterator[Kept]:
    """In attributes, containers, and the globals of the user's code. An array comes once for each of its holders."""
    queue = deque(Kept(name, value) for name, value in owners.items())
    seen: dict[int, object] = {}
    while queue and len(seen) < _MOST_OBJECTS:
        kept = queue.popleft()
        value = kept.value
        if id(value) in seen or type(value) in ProxyTypes or isinstance(value, str | int | float | None):
            continue
        if isinstance(value, np.ndarray):
            yield kept
            continue
        seen[id(value)] = value
        if isinstance(value, Tensor) or _is_list_of_ids(value):
            yield kept
        else:
            queue.extend(_parts(kept.name, value))


def _is_list_of_ids(value: object) -> bool:
    return isinstance(value, list | range) and bool(value) and issubclass(type(value[0]), int | np.integer)


def _parts(name: str, value: object) -> Iterator[Kept]:
    if isinstance(value, nn.Module):
        for members in (value._parameters, value._buffers, value._modules):
            yield from (Kept(f"{name}.{key}", member) for key, member in members.items())
    if isinstance(value, BaseData):
        yield Kept(name, value.to_dict())
    elif isinstance(value, SparseTensor):
        yield from (Kept(name, part) for part in vars(value.storage).values())
    elif isinstance(value, dict):
        yield from (Kept(f"{name}[{key!r}]", item, value, key) for key, item in islice(value.items(), _MOST_ITEMS))
    elif isinstance(value, list | tuple):
        yield from (Kept(f"{name}[{at}]", item, value, at) for at, item in enumerate(value[:_MOST_ITEMS]))
    elif isinstance(value, MethodType):
        yield Kept(name, value.__func__)
    elif isinstance(value, partial):
        yield from (Kept(name, part) for part in (value.func, value.args, value.keywords))
    elif isinstance(value, FunctionType):
        yield from _variables(value)
    elif isinstance(value, nn.Module | SimpleNamespace | InMemoryDataset) or is_users(type(value).__module__):
        own = _own_attributes(value)
        yield from (Kept(f"{name}.{key}", item, own, key) for key, item in _attributes(value).items())
    elif hasattr(type(value), "train_dataloader"):  # A DataModule of a library, which the user may add to.
        own = vars(value)
        yield from (Kept(f"{name}.{key}", item, own, key) for key, item in own.items() if not key.startswith("_"))


def _own_attributes(value: object) -> dict[str, object]:
    try:
        return object.__getattribute__(value, "__dict__")  # A `__getattr__` of the user's may do anything.
    except AttributeError:
        return {}


def _attributes(value: object) -> dict[str, object]:
    """With those of the user's own classes, and so with their methods."""
    found: dict[str, object] = {}
    for base in reversed(type(value).__mro__):
        if is_users(base.__module__):
            found.update(vars(base))
    for key, member in found.items():
        if isinstance(member, MemberDescriptorType):  # a slot
            with suppress(AttributeError, TypeError):
                found[key] = member.__get__(value)
    found.update(_own_attributes(value))
    return {key: item for key, item in found.items() if key not in ("_parameters", "_buffers", "_modules")}


def _variables(function: FunctionType) -> Iterator[Kept]:
    if "__wrapped__" in vars(function):
        yield Kept(function.__name__, vars(function)["__wrapped__"])
    if not is_users(function.__globals__.get("__name__", "")):
        return
    yield Kept(function.__name__, function.__defaults__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            yield Kept(name, cell.cell_contents, cell)
    # pytest adds globals such as `@pytest_ar` to a function that asserts, and they lead to its whole session.
    names = dict.fromkeys(filter(str.isidentifier, names_in(function.__code__)))
    for name in names:
        value = function.__globals__.get(name)
        yield Kept(name, value, function.__globals__, name)
        if type(value) in (type, ModuleType):  # as in `config.train_idx`
            yield from (Kept(f"{name}.{key}", vars(value).get(key), vars(value), key) for key in names)
