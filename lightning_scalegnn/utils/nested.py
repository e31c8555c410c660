"""Looks into a batch of any class: containers, dataclasses, and objects with attributes or slots."""

import copy
import enum
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from types import FunctionType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torch_geometric.data.data import BaseData
from torch_geometric.typing import SparseTensor

_SHARDED_AS_ONE = (Tensor, BaseData, SparseTensor)
# A batch may refer to these, but they are not part of it.
_NO_PARTS = (nn.Module, Dataset, DataLoader, type, enum.Enum, ModuleType, FunctionType, MethodType)
_CONTAINERS = (dict, list, tuple, deque, MappingProxyType)
_SCALARS = frozenset({bool, int, float, str, bytes, type(None)})
_LIBRARIES = frozenset({"lightning", "lightning_scalegnn", "logging", "networkx", "pandas", "pytorch_lightning"})

IsLeaf = Callable[[object], bool]


def parts_of(value: Any) -> dict[Any, Any] | None:
    """A container's items, or an object's attributes by their names or slots. `None` for what is not looked into."""
    if isinstance(value, _CONTAINERS):
        return dict(value.items() if isinstance(value, Mapping) else enumerate(value))
    kind: Any = type(value)
    if not _is_open(kind):
        return None
    parts = dict(vars(value)) if kind.__dictoffset__ else {}
    for slot in _slots(kind):
        try:
            parts[slot] = slot.__get__(value)
        except AttributeError:
            continue  # It was never set.
    return parts


def leaves(value: object, is_leaf: IsLeaf) -> Iterator[tuple[str, Any]]:
    """Each with the key or attribute that holds it, if that is a name."""
    seen: set[int] = set()
    unvisited: list[tuple[object, object]] = [("", value)]
    while unvisited:
        key, item = unvisited.pop()
        if type(item) in _SCALARS:
            continue
        if is_leaf(item):
            yield key if isinstance(key, str) else getattr(key, "__name__", ""), item
        elif id(item) not in seen and (parts := parts_of(item)):
            seen.add(id(item))
            unvisited += reversed(list(zip(getattr(type(item), "_fields", parts), parts.values(), strict=False)))


def mapped(value: Any, is_leaf: IsLeaf, change: Callable[[Any], Any], by_name: bool = False) -> Any:
    """`value` with `change` of each leaf in its place. Whatever holds a changed leaf is copied, and none is written to.

    An object that is reached twice is copied once. A reference back to an object around it stays with the original.

    Args:
        by_name: Whether to visit named parts in sorted order. Their own may come from a set, and differ between ranks.
    """
    results: dict[int, object] = {}

    def visit(item: Any) -> Any:
        if type(item) in _SCALARS:
            return item
        if is_leaf(item):
            return change(item)
        if id(item) not in results:
            results[id(item)] = item
            old = parts_of(item) or {}
            new = dict(old)
            for key in sorted(old) if by_name and all(isinstance(key, str) for key in old) else old:
                new[key] = visit(old[key])
            if any(new[key] is not part for key, part in old.items()):
                results[id(item)] = _rebuilt(item, new)
        return results[id(item)]

    return visit(value)


def _rebuilt(value: Any, parts: dict[Any, Any]) -> Any:
    kind = type(value)
    if isinstance(value, tuple):
        return kind._make(parts.values()) if hasattr(kind, "_make") else kind(list(parts.values()))
    if isinstance(value, MappingProxyType):
        return MappingProxyType(parts)
    if isinstance(value, _CONTAINERS):
        try:
            return _copied_with(value, parts)
        except TypeError:  # It is read-only.
            return kind(parts if isinstance(value, dict) else list(parts.values()))
    # Past the class's own constructor and `__setattr__`, which may want other arguments, or refuse.
    out = SimpleNamespace.__new__(kind) if isinstance(value, SimpleNamespace) else object.__new__(kind)
    for key, part in parts.items():
        if isinstance(key, MemberDescriptorType):
            key.__set__(out, part)
        else:
            vars(out)[key] = part
    return out


def _copied_with(container: Any, items: dict[Any, Any]) -> Any:
    out = copy.copy(container)
    if getattr(container, "__dict__", None) is container:  # a dict whose items are its attributes
        out.__dict__ = out
    for key, item in items.items():
        out[key] = item
    return out


@cache
def _is_open(kind: Any) -> bool:
    """Whether its attributes are all of an object's state, so that a copy of them is a copy of it."""
    if issubclass(kind, _SHARDED_AS_ONE + _NO_PARTS) or hasattr(kind, "__del__"):
        return False
    if kind.__module__.partition(".")[0] in _LIBRARIES:
        return False
    if issubclass(kind, SimpleNamespace):
        return True
    return kind.__new__ is object.__new__ and bool(kind.__dictoffset__ or _slots(kind))


@cache
def _slots(kind: type) -> list[MemberDescriptorType]:
    owners = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return [member for base in owners for member in vars(base).values() if isinstance(member, MemberDescriptorType)]
