"""Reads the user's source, for the few things that no call shows."""

import ast
import linecache
from collections.abc import Iterator
from types import CodeType

from lightning_scalegnn.utils.callsite import Callsite


def function_at(site: Callsite) -> ast.FunctionDef | None:
    """The innermost one that has this line, or its decorator. `None` where there is no source, as in `exec`."""
    try:
        tree = ast.parse("".join(linecache.getlines(site.filename)))
    except SyntaxError:  # The file was edited since, or is a notebook's cell with magics.
        return None
    found = None
    for node in ast.walk(tree):  # from the outside in
        if isinstance(node, ast.FunctionDef):
            first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
            found = node if first <= site.lineno <= (node.end_lineno or first) else found
    return found


def last_name(node: ast.AST) -> str:
    """`"get_rank"` for `get_rank`, `dist.get_rank` and `dist.get_rank()`. Empty for anything else."""
    match node:
        case ast.Name(name) | ast.Attribute(_, name):
            return name
        case ast.Call(function):
            return last_name(function)
    return ""


def names_in(code: CodeType) -> Iterator[str]:
    """The attributes, globals and texts that `code` mentions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)
        elif isinstance(constant, str):
            yield constant
