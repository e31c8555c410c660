"""TorchScript's values and types, as Python has them."""

import enum
import re
from collections import namedtuple
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

ScriptType = Any  # torch's classes for these have no annotations
Test = Callable[[Any], bool]

_DTYPE_NAMES = """
    uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool qint8 quint8 qint32
    bfloat16 quint4x2 quint2x4 bits1x8 bits2x4 bits4x2 bits8 bits16 float8_e5m2 float8_e4m3fn float8_e5m2fnuz
    float8_e4m3fnuz uint16 uint32 uint64
"""
_LAYOUT_NAMES = "strided sparse_coo sparse_csr _mkldnn sparse_csc sparse_bsr sparse_bsc jagged"
_FORMAT_NAMES = "contiguous_format preserve_format channels_last channels_last_3d"

# A script holds each of these as its number.
DTYPES = dict(enumerate(getattr(torch, name) for name in _DTYPE_NAMES.split()))
LAYOUTS = dict(enumerate(getattr(torch, name) for name in _LAYOUT_NAMES.split()))
MEMORY_FORMATS = dict(enumerate(getattr(torch, name) for name in _FORMAT_NAMES.split()))
NUMBERS = {value: number for table in (DTYPES, LAYOUTS, MEMORY_FORMATS) for number, value in table.items()}

_EXACT_CLASSES = {
    "BoolType": (bool,),
    "ComplexType": (complex,),
    "DeviceObjType": (torch.device,),
    "FloatType": (float,),
    "IntType": (int,),
    "NoneType": (type(None),),
    "NumberType": (int, float, complex),
    "StringType": (str,),
}
_CLASS_PREFIX = "__torch__."


class Untranslatable(Exception):
    """Only TorchScript can make this call. The text says why, as a clause. It is raised before anything has run."""


def conforms(kind: ScriptType, value: Any) -> bool:
    """Whether a value of a running script has this type."""
    name = kind.kind()
    if name in _EXACT_CLASSES:
        return type(value) in _EXACT_CLASSES[name]
    match name:
        case "TensorType":
            return isinstance(value, Tensor)
        case "OptionalType":
            return value is None or conforms(kind.getElementType(), value)
        case "UnionType":
            return any(conforms(member, value) for member in kind.containedTypes())
        case "ListType":
            return isinstance(value, list) and all(conforms(kind.getElementType(), item) for item in value)
        case "TupleType":
            items = kind.elements()
            return isinstance(value, tuple) and len(value) == len(items) and all(map(conforms, items, value))
        case "DictType":
            return isinstance(value, dict) and all(conforms(kind.getValueType(), item) for item in value.values())
        case "ClassType":
            return _is_of_class(kind.qualified_name(), value)
        case "EnumType":
            return isinstance(value, enum.Enum)
    return name == "AnyType"


def instance_test(node: torch.Node) -> Test:
    """What a `prim::isinstance` asks. torch gives its types only as text."""
    listed = re.search(r"prim::isinstance\[types=\[(.*)\]\]\(%", str(node))
    if listed is None:
        raise Untranslatable("the types of an `isinstance` cannot be read")
    tests = [_test_for(text, node.inputsAt(0).type()) for text in _items_of(listed[1])]
    return lambda value: any(test(value) for test in tests)


def _test_for(text: str, given: ScriptType) -> Test:
    if text in ("list", "tuple"):
        return lambda value: isinstance(value, list if text == "list" else tuple)
    if text.startswith(_CLASS_PREFIX):
        return partial(_is_of_class, text)
    try:
        kind: ScriptType = torch._C.parse_schema(f"test({text} value) -> ()").arguments[0].type
    except RuntimeError:
        raise Untranslatable(f"it asks whether a value is a `{text}`") from None
    alike = [member for member in given.containedTypes() if member.kind() == kind.kind()]
    if kind.kind() in ("ListType", "DictType") and (given.kind() == "AnyType" or len(alike) > 1):
        raise Untranslatable(f"it asks whether a value is a `{text}`, which Python cannot tell of an empty one")
    return partial(conforms, kind)


def _is_of_class(qualified_name: str, value: object) -> bool:
    return type(value).__name__ == qualified_name.rpartition(".")[2]


def tuple_class(kind: ScriptType) -> Any:
    """The class of a named tuple; `None` for a plain one."""
    fields = re.fullmatch(r"NamedTuple\((.*)\)", kind.str())
    name = kind.annotation_str.rpartition(".")[2]
    if fields is None or not name.isidentifier():  # An operator's results have fields, but no class.
        return None
    names = [item.partition(":")[0].strip() for item in _items_of(fields[1])]
    return namedtuple(name, names)


def _items_of(text: str) -> list[str]:
    """The parts between the commas that no bracket encloses."""
    items = [""]
    depth = 0
    for character in text:
        depth += (character in "([") - (character in ")]")
        if character == "," and depth == 0:
            items.append("")
        else:
            items[-1] += character
    return [item.strip() for item in items if item]


def changeable_parts(kind: ScriptType) -> set[str]:
    """The types of the lists, dicts and objects that a value of this type is or holds."""
    parts = {str(kind)} if kind.kind() in ("ListType", "DictType", "ClassType", "AnyType") else set()
    if kind.kind() != "ClassType":
        parts.update(*map(changeable_parts, kind.containedTypes()))
    return parts
