"""The tables that a command line names. In a typed graph, `TYPE=` leads a file, and may lead any other value."""

import glob
import re
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_scalegnn.graph import EdgeType, NodeKey, StoreKey, known_type
from lightning_scalegnn.io.source import Source, TypedSource
from lightning_scalegnn.io.tabular.options import TableOptions, flag_of
from lightning_scalegnn.io.tabular.read import read_tables

_TYPED = re.compile(r"([^=/]+)=(.*)", re.DOTALL)
_OF_EDGES = {"source_column", "target_column", "weight_column", "edge_feature_columns", "pair_label_column"}
_OF_BOTH = {"separator", "decimal", "encoding", "time_column", "time_format"}
FlagValue = bool | list[str]  # the text of each use of the flag, unless it is a switch
_OF_NODES = {"id_column", "label_columns", "split_column", "feature_columns", "categorical_columns", "slot_columns"}


def read_flags(
    edges: list[str], nodes: list[str], pairs: Mapping[str, list[str]], values: Mapping[str, FlagValue], scratch: Path
) -> Source | TypedSource:
    """`pairs` are by split. `values` are by field of `TableOptions`."""
    if not nodes and (stray := _OF_NODES.intersection(values)):
        raise ValueError(f"`{flag_of(min(stray))}` names a column of the nodes. Pass their table as `--nodes`.")
    if not any(map(_is_typed, [*nodes, *edges])):
        return read_tables(
            {None: dict([(None, edges), *pairs.items()])}, {None: nodes}, {None: _options(values)}, scratch
        )
    by_node = {_node_type(name): files for name, files in _by_type("--nodes", nodes, "user=FILE").items()}
    by_edge: dict[Any, dict[str | None, list[str]]] = {
        _edge_type(name): {None: files} for name, files in _by_type("--edges", edges, "user,buys,item=FILE").items()
    }
    ends = dict.fromkeys(end for key in by_edge for end in (key[0], key[2]))
    if by_node.keys() - ends:  # Beside a table that no edge uses, a type without one is a slip.
        for end in ends:
            known_type("--edges", end, by_node)
    for split, entries in pairs.items():
        for name, files in _by_type(flag := f"--{split}-pairs", entries, "user,buys,item=FILE").items():
            by_edge[known_type(flag, name, by_edge)].setdefault(split, []).extend(files)
    tables: dict[NodeKey, list[str]] = {end: by_node.get(end, []) for end in [*by_node, *ends]}
    keys: list[StoreKey] = [*tables, *by_edge]
    options = {key: _options({name: _own(name, given, key, keys) for name, given in values.items()}) for key in keys}
    return read_tables(by_edge, tables, options, scratch)


def _is_typed(entry: str) -> bool:
    """A path such as `day=1/edges.csv` is none, if it leads somewhere."""
    return bool(_TYPED.fullmatch(entry)) and not Path(entry).exists() and not glob.glob(entry, recursive=True)


def _type_name(text: str) -> str | tuple[str, ...]:
    return tuple(name.strip() for name in text.split(",")) if "," in text else text.strip()


def _node_type(name: str | tuple[str, ...]) -> str:
    if not isinstance(name, str):
        raise ValueError(f"`--nodes` names {','.join(name)!r}, but a node type has no comma. Write `user=FILE`.")
    return name


def _edge_type(name: str | tuple[str, ...]) -> EdgeType:
    if isinstance(name, str) or len(name) != 3 or not all(name):
        text = name if isinstance(name, str) else ",".join(name)
        raise ValueError(f"`--edges` names {text!r}, but an edge type has three parts. Write `user,buys,item=FILE`.")
    return name[0], name[1], name[2]


def _by_type(flag: str, entries: list[str], example: str) -> dict[str | tuple[str, ...], list[str]]:
    files: dict[str | tuple[str, ...], list[str]] = {}
    for entry in entries:
        if not (match := _TYPED.fullmatch(entry)) or not match[2]:
            raise ValueError(f"`{flag}` got {entry!r}, but a typed graph needs a type and a file. Write `{example}`.")
        files.setdefault(_type_name(match[1]), []).append(match[2])
    return files


def _own(name: str, given: FlagValue, key: StoreKey, keys: list[StoreKey]) -> FlagValue:
    """A flag's values for one type: those that name it, or else those that name none."""
    if isinstance(given, bool):
        return given
    if name not in _OF_BOTH:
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
            fields[name] = [item for text in given for item in text.split(",") if item.strip()]
        elif given:
            fields[name] = given[-1]
    return TableOptions(**fields)
