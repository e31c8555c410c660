"""TorchScript's operators on numbers, containers and objects, and on what a tensor is rather than on its values."""

import operator
import warnings
from collections.abc import Callable
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from lightning_scalegnn.tensor.scripted.values import DTYPES, NUMBERS
from lightning_scalegnn.tensor.sharded import ShardedTensor

# The sharded tensors that scripts have stored in their modules, by id.
STORED: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


def attribute(owner: Any, name: str) -> Any:
    if isinstance(owner, torch._C.ScriptObject):
        return owner.getattr(name)  # type: ignore[attr-defined]
    return getattr(owner, name)


def set_attribute(owner: Any, name: str, value: object) -> None:
    if isinstance(owner, torch._C.ScriptObject):
        owner.setattr(name, value)
        STORED.update({id(leaf): leaf for leaf in tree_leaves(value) if isinstance(leaf, ShardedTensor)})
    else:
        setattr(owner, name, value)


def _raise(message: str, class_name: str | None = None) -> NoReturn:
    raise torch.jit.Error(f"{class_name or 'RuntimeError'}: {message}")


def _warn(message: str, stacklevel: int = 2) -> None:
    warnings.warn(message, stacklevel=2)


def _format(template: str, *values: object) -> str:
    first, *pieces = template.split("{}")
    return first + "".join(f"{value}{piece}" for value, piece in zip(values, pieces, strict=False))


def _append(items: list[Any], item: object) -> list[Any]:
    items.append(item)
    return items


def _set_item(container: Any, key: object, value: object) -> Any:
    container[key] = value
    return container


def _size(tensor: Tensor, dim: int | None = None) -> int | list[int]:
    return list(tensor.shape) if dim is None else tensor.size(dim)


def _unwrap(value: object) -> object:
    if value is None:
        raise RuntimeError("A script has unwrapped an optional value that is None.")
    return value


def _as_tensor(data: Tensor, dtype: int | None, device: torch.device | None) -> Tensor:
    return data.to(device or data.device, data.dtype if dtype is None else DTYPES[dtype])


def from_list(item: str, data: list[Any], dtype: int | None, device: Any, requires_grad: bool = False) -> Tensor:
    """`item` is the type of the numbers, which an empty list does not show."""
    kind = {"int": torch.long, "bool": torch.bool}.get(item) if dtype is None else DTYPES[dtype]
    return torch.tensor(data, dtype=kind, device=device, requires_grad=requires_grad)


def _grad(outputs: list[Tensor], inputs: list[Tensor], seeds: Any, retain: Any, create: bool, unused: bool) -> Any:
    return list(torch.autograd.grad(outputs, inputs, seeds, retain, create, allow_unused=unused))


_PROPERTIES = "data device grad is_cpu is_cuda is_meta is_mkldnn is_nested is_quantized is_sparse is_sparse_csr"

# By the node's kind, whatever its inputs are.
BY_KIND: dict[str, Callable[..., Any]] = {
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::__not__": operator.not_,
    "aten::_unwrap_optional": _unwrap,
    "aten::dict": dict,
    "aten::format": _format,
    "aten::grad": _grad,
    "aten::is_grad_enabled": torch.is_grad_enabled,
    "aten::str": str,
    "aten::warn": _warn,
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "prim::EnumName": operator.attrgetter("name"),
    "prim::EnumValue": operator.attrgetter("value"),
    "prim::Print": print,
    "prim::RaiseException": _raise,
    "prim::TupleIndex": operator.getitem,
    "prim::Uninitialized": lambda: None,
    "prim::tolist": lambda tensor, *_: tensor.tolist(),
}

_COMPARISONS = {f"aten::{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_OF_NUMBERS = {
    **_COMPARISONS,
    **{f"aten::{name}": getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    "aten::Float": float,
}
_OF_CONTAINERS = {
    "aten::Delete": operator.delitem,
    "aten::__contains__": operator.contains,
    "aten::__getitem__": operator.getitem,
    "aten::_set_item": _set_item,
    "aten::clear": lambda container: container.clear(),
    "aten::copy": lambda container: container.copy(),
    "aten::len": len,
    "aten::pop": lambda container, *args: container.pop(*args),
}

# By the type of the node's first input, and then by its kind.
BY_FIRST_INPUT: dict[str, dict[str, Callable[..., Any]]] = {
    "IntType": _OF_NUMBERS,
    "FloatType": _OF_NUMBERS,
    "StringType": _COMPARISONS,
    "EnumType": _COMPARISONS,
    "ListType": {
        **_OF_CONTAINERS,
        "aten::add": operator.add,
        "aten::add_": operator.iadd,
        "aten::append": _append,
        "aten::extend": list.extend,
        "aten::insert": list.insert,
        "aten::list": list,
        "aten::mul": operator.mul,
        "aten::remove": list.remove,
        "aten::reverse": list.reverse,
        "aten::slice": lambda items, start, end, step: items[start:end:step],
        "aten::sort": lambda items, reverse: items.sort(reverse=reverse),
    },
    "DictType": {
        **_OF_CONTAINERS,
        "aten::get": dict.get,
        "aten::items": lambda entries: list(entries.items()),
        "aten::keys": list,
        "aten::setdefault": dict.setdefault,
        "aten::update": dict.update,
        "aten::values": lambda entries: list(entries.values()),
    },
    "TensorType": {
        **{f"prim::{name}": operator.attrgetter(name) for name in _PROPERTIES.split()},
        "aten::Bool": bool,
        "aten::Float": float,
        "aten::FloatImplicit": float,
        "aten::Int": int,
        "aten::IntImplicit": operator.index,
        "aten::ScalarImplicit": lambda tensor: tensor.item(),
        "aten::as_tensor": _as_tensor,
        "aten::cpu": lambda tensor: tensor.cpu(),
        "aten::cuda": lambda tensor: tensor.cuda(),
        "aten::dim": lambda tensor: tensor.dim(),
        "aten::element_size": lambda tensor: tensor.element_size(),
        "aten::len": len,
        "aten::numel": lambda tensor: tensor.numel(),
        "aten::size": _size,
        "aten::stride": lambda tensor, *dim: tensor.stride(*dim) if dim else list(tensor.stride()),
        "prim::abs": abs,
        "prim::dtype": lambda tensor: NUMBERS[tensor.dtype],
        "prim::layout": lambda tensor: NUMBERS[tensor.layout],
        "prim::requires_grad": operator.attrgetter("requires_grad"),
        "prim::shape": _size,
    },
}
