"""Registers rules by name."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_scalegnn.tensor.sharded import RECORDERS, RULES, NoRule, Rule, ShardedTensor, TorchFunction

_NAMESPACES = {
    "torch": torch,
    "Tensor": Tensor,
    "F": F,
    "special": torch.special,
    "linalg": torch.linalg,
    "fft": torch.fft,
}
_DEFAULT = ("torch", "Tensor", "F", "special")


def functions(names: str) -> Iterator[TorchFunction]:
    """What `__torch_function__` receives for each name, in every namespace unless it has a prefix like `F.`."""
    for name in names.split():
        prefix, _, name = name.rpartition(".")
        for namespace in [prefix] if prefix else _DEFAULT:
            found = getattr(_NAMESPACES[namespace], name, None)
            if getattr(found, "__module__", "") == "torch_geometric.hash_tensor":
                found = getattr(torch._C._VariableFunctions, name)  # PyG wraps `torch.index_select` and `torch.select`.
            if inspect.isgetsetdescriptor(found):
                yield found.__get__
            elif callable(found) and not isinstance(found, type):
                yield found


def with_in_place(names: str) -> str:
    return " ".join(f"{name} {name}_" for name in names.split())


def guarded(implementation: Rule) -> Rule:
    """The rule, which passes on an overload that its signature does not cover."""

    def call(func: TorchFunction, *args: object, **kwargs: object) -> object:
        try:
            return implementation(func, *args, **kwargs)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next is None:
                raise NoRule from None
            raise

    call.__module__ = implementation.__module__  # `check` finds the random rules by it.
    return call


def rule(names: str) -> Callable[[Rule], Rule]:
    """Make the decorated `rule(func, *args, **kwargs)` the rule for these names."""

    def register(implementation: Rule) -> Rule:
        RULES.update(dict.fromkeys(functions(names), guarded(implementation)))
        return implementation

    return register


def recorder(names: str) -> Callable[[Rule], Rule]:
    """Ask the decorated `recorder(func, *args, **kwargs)` for the calls of these that no earlier one records."""

    def register(implementation: Rule) -> Rule:
        for func in set(functions(names)):
            RECORDERS.setdefault(func, []).append(implementation)
        return implementation

    return register


def require(condition: object) -> None:
    if not condition:
        raise NoRule


def sharded(tensor: object) -> ShardedTensor:
    """`tensor`, for a rule that covers only the case in which it is sharded."""
    if not isinstance(tensor, ShardedTensor):
        raise NoRule
    return tensor


def first_sharded(*values: object) -> ShardedTensor:
    return sharded(next((value for value in values if isinstance(value, ShardedTensor)), None))


def wrap_dim(dim: int, ndim: int) -> int:
    if not -ndim <= dim < ndim:
        raise IndexError(f"Dimension out of range (expected to be in range of [{-ndim}, {ndim - 1}], but got {dim})")
    return dim % ndim


def argument(args: tuple[Any, ...], kwargs: dict[str, Any], position: int, name: str, default: Any = None) -> Any:
    return args[position] if position < len(args) else kwargs.get(name, default)
