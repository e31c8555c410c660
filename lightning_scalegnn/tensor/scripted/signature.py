"""Turns the arguments of a call into a script's inputs, as TorchScript does when Python calls it."""

import copy
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_scalegnn.tensor.scripted.values import NUMBERS, ScriptType, Untranslatable, conforms, tuple_class


class _Parameter(NamedTuple):
    name: str
    kind: ScriptType
    is_tensor: bool
    has_default: bool
    default: object


class Signature:
    def __init__(self, script: Any) -> None:
        self._is_method = hasattr(script, "owner")
        self._parameters = [_parameter(argument) for argument in script.schema.arguments[self._is_method :]]

    def bind(self, script: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
        """The inputs of the script's graph."""
        by_name = self._parameters[len(args) :]
        if len(args) > len(self._parameters) or not kwargs.keys() <= {parameter.name for parameter in by_name}:
            raise Untranslatable("it is given an argument that it does not take")
        given = list(args)
        for parameter in by_name:
            if parameter.name not in kwargs and not parameter.has_default:
                raise Untranslatable(f"its argument `{parameter.name}` is missing")
            given.append(kwargs.get(parameter.name, parameter.default))
        inputs = [script.owner] if self._is_method else []
        for parameter, value in zip(self._parameters, given, strict=True):
            inputs.append(_input(parameter, value))
        return inputs


def _parameter(argument: Any) -> _Parameter:
    is_tensor = argument.type.kind() == "TensorType"
    return _Parameter(argument.name, argument.type, is_tensor, argument.has_default_value(), argument.default_value)


def _input(parameter: _Parameter, value: object) -> object:
    if parameter.is_tensor and isinstance(value, Tensor):
        return value
    try:
        return _converted(parameter.kind, value)
    except (TypeError, ValueError):
        cause = f"its argument `{parameter.name}` is a {type(value).__name__}, and should be `{parameter.kind}`"
        raise Untranslatable(cause) from None


def _converted(kind: ScriptType, value: Any) -> Any:
    """Containers are copied, so the caller does not see what the script does to them."""
    match kind.kind():
        case "IntType":
            return NUMBERS[value] if isinstance(value, torch.dtype | torch.layout) else operator.index(value)
        case "FloatType" if not isinstance(value, str):
            return float(value)
        case "BoolType" if isinstance(value, int | Tensor):
            return bool(value)
        case "DeviceObjType":
            return torch.device(value)
        case "OptionalType":
            return None if value is None else _converted(kind.getElementType(), value)
        case "ListType" if isinstance(value, list | tuple):
            return [_converted(kind.getElementType(), item) for item in value]
        case "TupleType" if isinstance(value, list | tuple):
            items = [_converted(*pair) for pair in zip(kind.elements(), value, strict=True)]
            named = tuple_class(kind)
            return tuple(items) if named is None else named(*items)
        case "DictType" if isinstance(value, dict):
            return {key: _converted(kind.getValueType(), item) for key, item in value.items()}
        case "UnionType":
            for member in kind.containedTypes():
                if conforms(member, value):
                    return _converted(member, value)
        case "ClassType" if conforms(kind, value):
            return copy.copy(value)
        case _ if conforms(kind, value):
            return value
    raise TypeError
