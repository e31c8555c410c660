"""The tables that a command line names. In a typed graph, `TYPE=` leads a file, and may lead any other value."""

import glob
import re
import typing
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from lightning_scalegnn.graph import EdgeType, known_type
from lightning_scalegnn.io.source import Source, TypedSource
from lightning_scalegnn.io.tabular.options import TableOptions
from lightning_scalegnn.io.tabular.read import read_tables, read_typed_tables

_TYPED = re.compile(r"([^=/]+)=(.*)", re.DOTALL)
_OF_EDGES = {"source_column", "target_column", "weight_column", "edge_feature_columns", "pair_label_column"}
_OF_FILES = {"separator", "decimal", "encoding"}
FlagValue = bool | list[str]  # the text of each use of the flag, unless it is a switch


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def read_flags(
    edges: list[str], nodes: list[str], pairs: Mapping[str, list[str]], values: Mapping[str, FlagValue], scratch: Path
) -> Source | TypedSource:
    """`pairs` are by split. `values` are by field of `TableOptions`."""
    if not any(map(_is_typed, [*nodes, *edges])):
        return read_tables(edges, nodes, _options(values), scratch, pairs)
    given_nodes = _by_type("--nodes", nodes, "user=FILE")
    given_edges = _by_type("--edges", edges, "user,buys,item=FILE")
    by_node = {_node_type(name): files for name, files in given_nodes.items()}
    by_edge = {_edge_type(name, by_node): files for name, files in given_edges.items()}
    by_pair: dict[EdgeType, dict[str, list[str]]] = {}
    for split, entries in pairs.items():
        for name, files in _by_type(flag := f"--{split}-pairs", entries, "user,buys,item=FILE").items():
            by_pair.setdefault(known_type(flag, name, by_edge), {}).setdefault(split, []).extend(files)
    keys: list[str | EdgeType] = [*by_node, *by_edge]
    options = {key: _options({name: _own(name, given, key, keys) for name, given in values.items()}) for key in keys}
    return read_typed_tables(by_edge, by_node, options, scratch, by_pair)


def _is_typed(entry: str) -> bool:
    """A path such as `day=1/edges.csv` is none, if it leads somewhere."""
    return bool(_TYPED.fullmatch(entry)) and not Path(entry).exists() and not glob.glob(entry, recursive=True)


def _type_name(text: str) -> str | tuple[str, ...]:
    return tuple(name.strip() for name in text.split(",")) if "," in text else text.strip()


def _node_type(name: str | tuple[str, ...]) -> str:
    if not isinstance(name, str):
        raise ValueError(f"`--nodes` names {','.join(name)!r}, but a node type has no comma. Write `user=FILE`.")
    return name


def _edge_type(name: str | tuple[str, ...], node_types: Collection[str]) -> EdgeType:
    if isinstance(name, str) or len(name) != 3 or not all(name):
        text = name if isinstance(name, str) else ",".join(name)
        raise ValueError(f"`--edges` names {text!r}, but an edge type has three parts. Write `user,buys,item=FILE`.")
    return known_type("--edges", name[0], node_types), name[1], known_type("--edges", name[2], node_types)


def _by_type(flag: str, entries: list[str], example: str) -> dict[str | tuple[str, ...], list[str]]:
    files: dict[str | tuple[str, ...], list[str]] = {}
    for entry in entries:
        if not (match := _TYPED.fullmatch(entry)) or not match[2]:
            raise ValueError(f"`{flag}` got {entry!r}, but a typed graph needs a type and a file. Write `{example}`.")
        files.setdefault(_type_name(match[1]), []).append(match[2])
    return files


def _own(name: str, given: FlagValue, key: str | EdgeType, keys: list[str | EdgeType]) -> FlagValue:
    """A flag's values for one type: those that name it, or else those that name none."""
    if isinstance(given, bool):
        return given
    if name not in _OF_FILES:
        keys = [other for other in keys if isinstance(other, tuple if name in _OF_EDGES else str)]
    matches = [match for text in given if (match := _TYPED.fullmatch(text))]
    own = [match[2] for match in matches if known_type(flag_of(name), _type_name(match[1]), keys) == key]
    return own or [text for text in given if not _TYPED.fullmatch(text)]


def _options(values: Mapping[str, FlagValue]) -> TableOptions:
    hints = typing.get_type_hints(TableOptions)
    fields: dict[str, Any] = {}
    for name, given in values.items():
        if isinstance(given, bool):
            fields[name] = given
        elif given and list[str] in typing.get_args(hints[name]):
            fields[name] = [item for text in given for item in text.split(",") if item]
        elif given:
            fields[name] = given[-1]
    return TableOptions(**fields)
