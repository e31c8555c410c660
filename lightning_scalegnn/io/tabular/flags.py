"""The tables that a command line names. In a typed graph, `TYPE=` leads a file, and may lead any other value."""

import glob
import re
import typing
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from lightning_scalegnn.graph.typed import known_type
from lightning_scalegnn.io.source import Source, TypedSource
from lightning_scalegnn.io.tabular.options import TableOptions
from lightning_scalegnn.io.tabular.read import read_tables, read_typed_tables

_TYPED = re.compile(r"([^=/]+)=(.*)", re.DOTALL)
_OF_EDGES = {"source_column", "target_column", "weight_column", "edge_feature_columns", "pair_label_column"}
_OF_FILES = {"separator", "decimal", "encoding"}


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def read_flags(
    edges: list[str], nodes: list[str], pairs: Mapping[str, list[str]], values: Mapping[str, Any], scratch: Path
) -> Source | TypedSource:
    """`pairs` are by split. `values` are by field of `TableOptions`: a bool, or the text of each use of the flag."""
    if not any(map(_is_typed, [*nodes, *edges])):
        return read_tables(edges, nodes, _options(values), scratch, pairs)
    by_node = _by_type("--nodes", nodes, "user=FILE")
    by_edge = _by_type("--edges", edges, "user,buys,item=FILE")
    for kind in by_node:
        if not isinstance(kind, str):
            raise ValueError(f"`--nodes` names {','.join(kind)!r}, but a node type has no comma. Write `user=FILE`.")
    for kind in by_edge:
        if isinstance(kind, str) or len(kind) != 3 or not all(kind):
            name = kind if isinstance(kind, str) else ",".join(kind)
            raise ValueError(
                f"`--edges` names {name!r}, but an edge type has three parts. Write `user,buys,item=FILE`."
            )
        for end in kind[::2]:
            known_type("--edges", end, by_node)
    by_pair: dict[Any, dict[str, list[str]]] = {}
    for split, entries in pairs.items():
        for kind, files in _by_type(flag := f"--{split}-pairs", entries, "user,buys,item=FILE").items():
            by_pair.setdefault(known_type(flag, kind, by_edge), {}).setdefault(split, []).extend(files)
    kinds = [*by_node, *by_edge]
    options = {
        kind: _options({name: _own(name, given, kind, by_node, by_edge) for name, given in values.items()})
        for kind in kinds
    }
    return read_typed_tables(by_edge, by_node, options, scratch, by_pair)


def _is_typed(entry: str) -> bool:
    """A path such as `day=1/edges.csv` is none, if it leads somewhere."""
    return bool(_TYPED.fullmatch(entry)) and not Path(entry).exists() and not glob.glob(entry, recursive=True)


def _kind(text: str) -> Any:
    return tuple(name.strip() for name in text.split(",")) if "," in text else text.strip()


def _by_type(flag: str, entries: list[str], example: str) -> dict[Any, list[str]]:
    files: dict[Any, list[str]] = {}
    for entry in entries:
        if not (match := _TYPED.fullmatch(entry)) or not match[2]:
            raise ValueError(f"`{flag}` got {entry!r}, but a typed graph needs a type and a file. Write `{example}`.")
        files.setdefault(_kind(match[1]), []).append(match[2])
    return files


def _own(name: str, given: Any, kind: Any, nodes: Collection[Any], edges: Collection[Any]) -> Any:
    """A flag's values for one type: those that name it, or else those that name none."""
    if isinstance(given, bool):
        return given
    kinds = edges if name in _OF_EDGES else [*nodes, *edges] if name in _OF_FILES else nodes
    matches = [match for text in given if (match := _TYPED.fullmatch(text))]
    own = [match[2] for match in matches if known_type(flag_of(name), _kind(match[1]), kinds) == kind]
    return own or [text for text in given if not _TYPED.fullmatch(text)]


def _options(values: Mapping[str, Any]) -> TableOptions:
    hints, fields = typing.get_type_hints(TableOptions), dict(values)
    for name, given in values.items():
        if given == []:
            del fields[name]
        elif list[str] in typing.get_args(hints[name]):
            fields[name] = [item for text in given for item in text.split(",") if item]
        elif isinstance(given, list):
            fields[name] = given[-1]
    return TableOptions(**fields)
