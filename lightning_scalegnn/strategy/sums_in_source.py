"""Reads from a function's source whether its `all_reduce` gives the same result however often a value is counted."""

import ast
from collections.abc import Iterator
from functools import cache

from lightning_scalegnn.utils.callsite import Callsite
from lightning_scalegnn.utils.source import function_at, last_name

_PROCESS_COUNTS = ("get_world_size()", "dist.get_world_size()", "torch.distributed.get_world_size()")
_KEEPING_METHODS = ("clone", "cpu", "detach", "double", "float", "item", "sum", "to")  # Their result scales alike.


@cache
def is_a_mean(site: Callsite) -> bool:
    """Whether the function divides the sum at `site` by `dist.get_world_size()`, or uses it only in ratios of sums."""
    if (function := function_at(site)) is None:
        return False
    calls = [call for call in _all_reduces(function) if call.lineno == site.lineno]
    if len(calls) != 1:
        return False
    return _is_divided_by_processes(function, calls[0].args[0]) or _Ratios(function).use_all_of(calls[0])


def _all_reduces(function: ast.AST) -> Iterator[ast.Call]:
    for node in ast.walk(function):
        if isinstance(node, ast.Call) and last_name(node.func) == "all_reduce" and node.args:
            yield node


def _is_plain_sum(call: ast.Call) -> bool:
    options = [*call.args[1:], *(keyword.value for keyword in call.keywords)]
    return all(last_name(option) in ("SUM", "WORLD") for option in options)


def _is_divided_by_processes(function: ast.AST, total: ast.AST) -> bool:
    nodes = list(ast.walk(function))
    assignments = [(ast.unparse(node.targets[0]), node.value) for node in nodes if isinstance(node, ast.Assign)]
    sizes = {name for name, value in assignments if _counts_processes(value)}
    sizes -= {name for name, value in assignments if not _counts_processes(value)}
    for node in nodes:
        if (division := _division(node)) is None:
            continue
        dividend, divisor = division
        is_of_sum = node is total or ast.unparse(dividend) == ast.unparse(total)
        if is_of_sum and (_counts_processes(divisor) or ast.unparse(divisor) in sizes):
            return True
    return False


def _counts_processes(node: ast.AST) -> bool:
    return ast.unparse(node) in _PROCESS_COUNTS


def _division(node: ast.AST) -> tuple[ast.AST, ast.AST] | None:
    match node:
        case ast.BinOp(dividend, ast.Div(), divisor) | ast.AugAssign(dividend, ast.Div(), divisor):
            return dividend, divisor
        case ast.Call(ast.Attribute(tensor, "div" | "div_"), [divisor]):
            return tensor, divisor
    return None


class _Ratios:
    """As in `correct / total`, where both were summed, so that the number of copies cancels."""

    def __init__(self, function: ast.FunctionDef) -> None:
        self._function = function
        self._parents = {child: node for node in ast.walk(function) for child in ast.iter_child_nodes(node)}
        sums = filter(_is_plain_sum, _all_reduces(function))
        self._summed_at = {name: call.lineno for call in sums for name in self._names(call)}

    def use_all_of(self, call: ast.Call) -> bool:
        return all(self._is_only_in_ratios(name, call.end_lineno or call.lineno) for name in self._names(call))

    def _names(self, call: ast.Call) -> list[str]:
        """Of what it sums, which is several things in `for value in (correct, total): all_reduce(value)`."""
        name = ast.unparse(call.args[0])
        match self._parents.get(self._parents[call]):
            case ast.For(ast.Name(variable), ast.Tuple(items) | ast.List(items), [_]) if variable == name:
                return [ast.unparse(item) for item in items]
        return [name]

    def _is_only_in_ratios(self, name: str, line: int) -> bool:
        """From that line until it is reset. Without a reset, other code must be unable to read it."""
        nodes = [node for node in ast.walk(self._function) if isinstance(node, ast.Name | ast.Attribute)]
        uses = [node for node in nodes if ast.unparse(node) == name]
        later = [node for node in uses if node.lineno > line]
        resets = [node.lineno for node in later if self._is_reset(node)]
        is_local = any(isinstance(node, ast.Name) and self._is_reset(node) for node in uses)
        reads = [node for node in later if not self._is_reset(node) and node.lineno <= min(resets, default=node.lineno)]
        return bool(reads) and (is_local or bool(resets)) and all(map(self._cancels, reads))

    def _is_reset(self, use: ast.Name | ast.Attribute) -> bool:
        parent = self._parents[use]
        if isinstance(use.ctx, ast.Store):
            return not isinstance(parent, ast.AugAssign)
        return isinstance(parent, ast.Attribute) and parent.attr == "zero_"

    def _cancels(self, use: ast.AST) -> bool:
        """Whether a read is one side of a ratio of sums, or is compared with 0."""
        node = use
        while not isinstance(node, ast.stmt):
            parent = self._parents[node]
            if self._sum_in(node) is use:
                match parent:
                    case ast.BinOp(left, ast.Div(), right) if self._sum_in(left) and self._sum_in(right):
                        return True
                    case ast.Compare(_, _, [ast.Constant(0)]):
                        return True
            node = parent
        return False

    def _sum_in(self, node: ast.AST) -> ast.AST | None:
        """The summed variable that this expression is proportional to."""
        match node:
            case ast.Name() | ast.Attribute() if node.lineno > self._summed_at.get(ast.unparse(node), node.lineno):
                return node
            case ast.Call(ast.Attribute(inner, method)) if method in _KEEPING_METHODS:
                return self._sum_in(inner)
            case ast.Call(ast.Name("float"), [inner]) | ast.Subscript(inner):
                return self._sum_in(inner)
            case ast.BinOp(ast.Constant(), ast.Mult(), inner) | ast.BinOp(inner, ast.Mult(), ast.Constant()):
                return self._sum_in(inner)
        return None
