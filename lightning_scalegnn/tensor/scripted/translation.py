"""Writes a script's graph as a Python function.

Each variable is deleted after its last use, as TorchScript drops it: a plan never fuses a tensor that is still held.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from lightning_scalegnn.tensor.scripted.expressions import NO_GRAD, Expressions, changes_container, is_constant
from lightning_scalegnn.tensor.scripted.values import Untranslatable, changeable_parts

Block = Any  # a graph, or a block of one of its nodes

_UNPACKING = ("prim::ListUnpack", "prim::TupleUnpack")
_MAKING = ("prim::ListConstruct", "prim::DictConstruct", "prim::CreateObject", "aten::size", "aten::list", "aten::copy")


def translate(graph: torch.Graph) -> Callable[..., Any]:
    """The function takes the inputs of `graph`, whose calls must be inlined."""
    _require_unshared_changes(graph)
    writer = _Writer()
    try:
        code = compile(writer.source_of(graph), "<TorchScript>", "exec")
    except (SyntaxError, RecursionError, MemoryError):
        raise Untranslatable("its blocks are nested more deeply than Python allows") from None
    exec(code, writer.expressions.names)
    return writer.expressions.names.pop("script")


class _Writer:
    def __init__(self) -> None:
        self.expressions = Expressions()
        self._lines: list[str] = []
        self._depth = 0

    def source_of(self, graph: Block) -> str:
        inputs = _variables(graph.inputs())
        (result,) = graph.outputs()
        with self._indented(f"def script({', '.join(inputs)}):"), ExitStack() as blocks:
            if graph.findNode("prim::Enter") is not None:
                blocks.enter_context(self._indented(f"with {self.expressions.name(ExitStack)}() as contexts:"))
            self._block(graph, set(inputs))
            self._write(f"return {self.expressions.of_value(result)}")
        return "\n".join(self._lines)

    def _block(self, block: Block, owned: set[str]) -> set[str]:
        """Write its nodes. It deletes the variables in `owned` and its own, apart from the outputs that it returns."""
        nodes = [node for node in block.nodes() if node.kind() != "prim::Constant"]
        last_reads = {variable: place for place, node in enumerate(nodes) for variable in _read_by(node)}
        last_reads.update(dict.fromkeys(_variables(block.outputs()), len(nodes)))
        self._delete(owned - last_reads.keys())
        alive = owned & last_reads.keys()
        for place, node in enumerate(nodes):
            dying = {variable for variable in alive if last_reads[variable] == place}
            self._node(node, dying)
            made = set(_variables(node.outputs()))
            self._delete(made - last_reads.keys())
            alive = (alive - dying) | (made & last_reads.keys())
        return alive

    def _node(self, node: torch.Node, dying: set[str]) -> None:
        """Write it, and delete the variables that it is the last to read."""
        outputs = _variables(node.outputs())
        match node.kind():
            case "prim::If":
                return self._branches(node, dying)
            case "prim::Loop":
                return self._loop(node, dying)
            case "prim::Enter":
                kind: Any = node.inputsAt(0).type()
                if kind.qualified_name() != NO_GRAD:
                    raise Untranslatable(f"it has a `with` statement for a `{kind.name()}`")
                self._write(f"{outputs[0]} = contexts.enter_context({self._inputs(node)[0]})")
            case "prim::Exit":
                self._write(f"{outputs[0]} = {self._inputs(node)[0]}.__exit__(None, None, None)")
            case kind if kind in _UNPACKING or len(outputs) > 1:
                self._write(f"[{', '.join(outputs)}] = {self.expressions.of_node(node)}")
            case _:
                self._write(" = ".join([*outputs, self.expressions.of_node(node)]))
        return self._delete(dying)

    def _branches(self, node: torch.Node, dying: set[str]) -> None:
        for head, block in zip((f"if {self._inputs(node)[0]}:", "else:"), node.blocks(), strict=True):
            with self._indented(head):
                alive = self._block(block, dying)
                self._assign(_variables(node.outputs()), block.outputs())
                self._delete(alive)

    def _loop(self, node: torch.Node, dying: set[str]) -> None:
        """The node's outputs carry the values from one pass to the next."""
        (body,) = node.blocks()
        limit, *starts = node.inputs()
        counter, *parameters = _variables(body.inputs())
        outputs = _variables(node.outputs())
        goes_on = f"{counter}_goes_on"
        self._assign([f"{counter}_limit", goes_on, *outputs], [limit, *starts])
        self._delete(dying - _read_in(body))
        with self._indented(f"for {counter} in range({counter}_limit):"):
            self._write(f"if not {goes_on}: break")
            self._write(f"[{', '.join(parameters)}] = [{', '.join(outputs)}]")
            self._delete(outputs)
            alive = self._block(body, {counter, *parameters})
            self._assign([goes_on, *outputs], body.outputs())
            self._delete(alive)
        self._delete(dying & _read_in(body))

    def _inputs(self, node: torch.Node) -> list[str]:
        return [self.expressions.of_value(value) for value in node.inputs()]

    def _assign(self, variables: Iterable[str], values: Iterable[torch.Value]) -> None:
        for variable, value in zip(variables, values, strict=True):
            self._write(f"{variable} = {self.expressions.of_value(value)}")

    def _delete(self, variables: Iterable[str]) -> None:
        if names := sorted(variables):
            self._write(f"del {', '.join(names)}")

    def _write(self, line: str) -> None:
        self._lines.append(" " * self._depth + line)

    @contextmanager
    def _indented(self, head: str) -> Iterator[None]:
        self._write(head)
        self._depth += 1
        self._write("pass")
        yield
        self._depth -= 1


def _variables(values: Iterable[torch.Value]) -> list[str]:
    return [f"v{value.unique()}" for value in values if not is_constant(value)]


def _read_by(node: torch.Node) -> set[str]:
    return set(_variables(node.inputs())).union(*map(_read_in, node.blocks()))


def _read_in(block: Block) -> set[str]:
    return set(_variables(block.outputs())).union(*map(_read_by, block.nodes()))


def _all_nodes(block: Block) -> Iterator[torch.Node]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _all_nodes(inner)


def _require_unshared_changes(graph: Block) -> None:
    """Python gets copies of a module's lists, dicts and objects, so a change to one of them would be lost."""
    nodes = list(_all_nodes(graph))
    read = [node.output() for node in nodes if node.kind() == "prim::GetAttr" and not _is_module(node.output())]
    stored = [node.inputsAt(1) for node in nodes if node.kind() == "prim::SetAttr" and _is_module(node.inputsAt(0))]
    read_types = set().union(*(changeable_parts(value.type()) for value in read))
    stored_types = set().union(*(changeable_parts(value.type()) for value in stored))
    for node in nodes:
        if not (changes_container(node) or (node.kind() == "prim::SetAttr" and not _is_module(node.inputsAt(0)))):
            continue
        target = node.inputsAt(0)
        shared = stored_types if target.node().kind() in _MAKING else stored_types | read_types
        if str(target.type()) in shared:
            raise Untranslatable(f"it changes a `{target.type()}` that may be an attribute of its module")


def _is_module(value: torch.Value) -> bool:
    """Whether it is a module, rather than an object of a scripted class."""
    kind: Any = value.type()
    return kind.kind() == "ClassType" and torch.jit._state._get_python_class(kind.qualified_name()) is None
