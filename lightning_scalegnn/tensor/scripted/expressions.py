"""Writes the Python expression for one node of a script's graph."""

import keyword
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import FunctionMeta

from lightning_scalegnn.tensor.scripted import operators, primitives
from lightning_scalegnn.tensor.scripted.values import NUMBERS, Untranslatable, instance_test, tuple_class

NO_GRAD = "__torch__.torch.autograd.grad_mode.no_grad"
_NO_SCHEMA = "(no schema)"
_VARIES = object()  # in place of a value that is no constant
_ARITHMETIC = ("aten::add", "aten::sub", "aten::mul", "aten::div")
_INDEXING = ("aten::index", "aten::select", "aten::slice", "aten::unsqueeze")
_UNKNOWN_TYPES = re.compile(r"\bt\w?\b|tVal|Future|Await")  # in a schema, where `t` stands for any type
_CONTAINERS = ("ListType", "DictType")


def is_constant(value: torch.Value) -> bool:
    return value.node().kind() == "prim::Constant"


def constant_of(value: torch.Value) -> Any:
    return value.toIValue() if is_constant(value) else _VARIES


def changes_container(node: torch.Node) -> bool:
    """Whether it changes the list or dict that is its first input."""
    has_container = node.inputsSize() > 0 and node.inputsAt(0).type().kind() in _CONTAINERS
    if not has_container or node.schema() == _NO_SCHEMA or node.kind().startswith("aten::_foreach"):
        return False
    alias = torch._C.parse_schema(node.schema()).arguments[0].alias_info
    return alias is not None and alias.is_write


class Expressions:
    """For the nodes of one graph.

    Attributes:
        names: The globals that the expressions use.
    """

    def __init__(self) -> None:
        self.names: dict[str, Any] = {"__name__": __name__, "torch": torch}

    def name(self, thing: object) -> str:
        """A global that holds `thing`."""
        name = f"g{len(self.names)}"
        self.names[name] = thing
        return name

    def of_value(self, value: torch.Value) -> str:
        return self._literal(value.toIValue()) if is_constant(value) else f"v{value.unique()}"

    def of_node(self, node: torch.Node) -> str:
        """It gives the node's output, or a sequence of them."""
        inputs = [self.of_value(value) for value in node.inputs()]
        match node.kind():
            case "prim::ListConstruct":
                return f"[{', '.join(inputs)}]"
            case "prim::TupleConstruct":
                named = tuple_class(node.output().type())
                return self._call(named, inputs) if named else f"({''.join(f'{item}, ' for item in inputs)})"
            case "prim::TupleSlice":
                return f"{inputs[0]}[{node.i('beg')}:{node.i('end')}]"
            case "prim::ListUnpack" | "prim::TupleUnpack" | "prim::unchecked_cast" | "prim::unchecked_unwrap_optional":
                return inputs[0]
            case "prim::GetAttr":
                return self._call(primitives.attribute, [inputs[0], repr(node.s("name"))])
            case "prim::SetAttr":
                return self._call(primitives.set_attribute, [inputs[0], repr(node.s("name")), inputs[1]])
            case "prim::isinstance":
                return self._call(instance_test(node), inputs)
            case "prim::CreateObject":
                return self._new_object(node.output().type())
            case "prim::PythonOp":
                return self._python_call(node, inputs)
            case "aten::tensor" | "aten::as_tensor" if node.inputsAt(0).type().kind() == "ListType":
                item = str(node.inputsAt(0).type()).rpartition("[")[2].rstrip("]")
                return self._call(primitives.from_list, [repr(item), *inputs])
            case "aten::slice" if _is_idle_slice(node):
                return inputs[0]
        if (primitive := _primitive_for(node)) is not None:
            return self._call(primitive, inputs)
        if node.schema() == _NO_SCHEMA:
            raise Untranslatable(f"it uses `{node.kind()}`")
        return self._operator_call(node, torch._C.parse_schema(node.schema()))

    def _literal(self, constant: object) -> str:
        if constant is None or type(constant) in (bool, int, str):
            return f"({constant!r})"
        if type(constant) is list:  # A new one each time, since it may be changed.
            return f"[{', '.join(map(self._literal, constant))}]"
        if type(constant) is dict:
            return f"{self.name(constant)}.copy()"
        return self.name(constant)

    def _call(self, function: Callable[..., Any], arguments: list[str]) -> str:
        return f"{self.name(function)}({', '.join(arguments)})"

    def _new_object(self, kind: Any) -> str:
        if kind.qualified_name() == NO_GRAD:
            return "torch.no_grad()"
        known = torch.jit._state._get_python_class(kind.qualified_name())
        if known is None:
            raise Untranslatable(f"it makes a `{kind.name()}`, a class that Python does not have")
        return f"object.__new__({self.name(known)})"

    def _python_call(self, node: Any, inputs: list[str]) -> str:
        """Of a function that the script ignores, or of an `autograd.Function` in a trace."""
        function = node.pyobj()
        sources = {"c": iter(map(self.name, node.scalar_args())), "d": iter(inputs)}
        arguments = [next(sources[source]) for source in node.cconv()]
        if isinstance(getattr(function, "__self__", None), FunctionMeta):
            return f"{self.name(function.__self__)}.apply({', '.join(arguments)})"
        return self._call(function, arguments)

    def _operator_call(self, node: torch.Node, schema: Any) -> str:
        values = list(node.inputs())
        if len(values) != len(schema.arguments):
            raise Untranslatable(f"it uses `{node.kind()}`")
        call = self._by_python_function(schema, values) or self._by_operator(node, schema, values)
        returned = [result.type.kind() for result in schema.returns]
        if returned == ["ListType"]:
            return f"list({call})"
        if schema.name in ("aten::result_type", "aten::promote_types"):
            return self._call(lambda dtype: NUMBERS.get(dtype, dtype), [call])
        return call

    def _by_python_function(self, schema: Any, values: list[torch.Value]) -> str | None:
        namespace, _, name = schema.name.partition("::")
        full_name = f"{schema.name}.{schema.overload_name}".rstrip(".")
        parameters = schema.arguments
        if namespace != "aten" or any(parameter.is_out for parameter in parameters):
            return None
        if full_name in operators.WITHOUT_FUNCTION or "out_dtype" in [parameter.name for parameter in parameters]:
            return None
        if name in operators.ADAPTERS and any("Tensor" in str(parameter.type) for parameter in parameters):
            return self._call(operators.ADAPTERS[name], list(map(self._argument, parameters, values)))
        if name == "to":
            return self._cast(parameters, values)
        if not torch._C._dispatch_has_kernel(full_name):
            return None  # TorchScript's own, which may share its name with a function that does something else.
        arguments = self._arguments(parameters, values)
        if schema.name in _ARITHMETIC and _is_saved_number(values[1]):
            arguments[1] = self._literal(constant_of(values[1]).item())
        has_self = bool(parameters) and parameters[0].name == "self" and parameters[0].type.kind() == "TensorType"
        # A trace holds a Python number as a tensor.
        if has_self and operators.is_method(name) and not isinstance(constant_of(values[0]), int | float | complex):
            return f"{arguments[0]}.{name}({', '.join(arguments[1:])})"
        path = operators.function_path(name)
        return None if path is None else f"{path}({', '.join(arguments)})"

    def _arguments(self, parameters: list[Any], values: list[torch.Value]) -> list[str]:
        """As a person would write them: an optional one goes by its name, and only if it is not the default."""
        arguments = []
        for parameter, value in zip(parameters, values, strict=True):
            if not (parameter.has_default_value() or parameter.kwarg_only):
                arguments.append(self._argument(parameter, value))
            elif not _is_default(parameter, value):
                arguments.append(_by_name(parameter.name, self._argument(parameter, value)))
        return arguments

    def _argument(self, parameter: Any, value: torch.Value) -> str:
        text = self.of_value(value)
        if parameter.name in operators.BY_NUMBER:
            table = operators.BY_NUMBER[parameter.name]
            return self._call(lambda number: None if number is None else table[number], [text])
        if parameter.name == "dim" and parameter.N == 1:
            return self._call(operators.one_or_all, [text])
        return text

    def _cast(self, parameters: list[Any], values: list[torch.Value]) -> str | None:
        """`Tensor.to`, which has many overloads."""
        arguments = []
        for parameter, value in zip(parameters[1:], values[1:], strict=True):
            if parameter.name == "other":
                arguments.append(self.of_value(value))
            elif parameter.name in ("layout", "pin_memory"):
                if constant_of(value) not in (None, 0):
                    return None
            elif not _is_default(parameter, value):
                arguments.append(_by_name(parameter.name, self._argument(parameter, value)))
        return f"{self.of_value(values[0])}.to({', '.join(arguments)})"

    def _by_operator(self, node: torch.Node, schema: Any, values: list[torch.Value]) -> str:
        """Through `torch.ops`, which copies lists and dicts, and must know their types."""
        namespace, _, name = schema.name.partition("::")
        kinds = " ".join(str(parameter.type) for parameter in schema.arguments)
        if changes_container(node) or _UNKNOWN_TYPES.search(kinds):
            raise Untranslatable(f"it uses `{node.kind()}`")
        try:
            overload = getattr(getattr(getattr(torch.ops, namespace), name), schema.overload_name or "default")
        except (AttributeError, RuntimeError):
            raise Untranslatable(f"it uses `{node.kind()}`") from None
        arguments = []
        for parameter, value in zip(schema.arguments, values, strict=True):
            text = self.of_value(value)
            arguments.append(_by_name(parameter.name, text) if parameter.kwarg_only else text)
        return self._call(overload, arguments)


def _primitive_for(node: torch.Node) -> Callable[..., Any] | None:
    if node.kind() in primitives.BY_KIND:
        return primitives.BY_KIND[node.kind()]
    kinds = [value.type().kind() for value in node.inputs()]
    if not kinds or (kinds[0] in ("IntType", "FloatType") and not set(kinds) <= {"IntType", "FloatType"}):
        return None
    return primitives.BY_FIRST_INPUT.get(kinds[0], {}).get(node.kind())


def _by_name(name: str, text: str) -> str:
    return f"**{{{name!r}: {text}}}" if keyword.iskeyword(name) else f"{name}={text}"


def _is_default(parameter: Any, value: torch.Value) -> bool:
    constant = constant_of(value)
    if parameter.name == "pin_memory" and constant is False:
        return True
    if not parameter.has_default_value() or isinstance(constant, torch.Tensor):
        return False
    return type(constant) is type(parameter.default_value) and constant == parameter.default_value


def _is_saved_number(value: torch.Value) -> bool:
    """A saved trace holds a Python number as a tensor, which TorchScript's arithmetic takes as a number again."""
    constant = constant_of(value)
    return isinstance(constant, torch.Tensor) and constant.ndim == 0


def _is_idle_slice(node: torch.Node) -> bool:
    """Whether it is a `:` on the way to another index, as in `x[:, 2]`."""
    if node.inputsAt(0).type().kind() != "TensorType":
        return False
    start, end, step = (constant_of(value) for value in list(node.inputs())[2:])
    takes_all = start in (None, 0) and end in (None, operators.OPEN_END) and step == 1
    return takes_all and all(use.user.kind() in _INDEXING for use in node.output().uses())
