"""The tables that a command line names. In a typed graph, `TYPE=` leads a file, and may lead any other value."""

import glob
import re
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_scalegnn.graph import StoreKey, known_type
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
    by_node: dict[Any, list[str]] = {None: nodes}
    by_edge: dict[Any, dict[Any, list[str]]] = {None: {None: edges} | dict(pairs)}
    if not any(map(_is_typed, [*nodes, *edges])):
        return read_tables(by_edge, by_node, {None: _options(values)}, scratch)
    by_node = _by_type("--nodes", nodes, "user=FILE", parts=1)
    by_edge = {key: {None: files} for key, files in _by_type("--edges", edges, "user,buys,item=FILE", parts=3).items()}
    ends = dict.fromkeys(end for key in by_edge for end in (key[0], key[2]))
    for end in ends if by_node.keys() - ends else ():  # Beside a table that no edge uses, a type without one is a slip.
        known_type("--edges", end, by_node)
    for split, entries in pairs.items():
        for name, files in _by_type(flag := f"--{split}-pairs", entries, "user,buys,item=FILE").items():
            by_edge[known_type(flag, name, by_edge)].setdefault(split, []).extend(files)
    by_node |= {end: [] for end in ends if end not in by_node}
    keys = [*by_node, *by_edge]
    options = {key: _options({name: _own(name, given, key, keys) for name, given in values.items()}) for key in keys}
    return read_tables(by_edge, by_node, options, scratch)


def _is_typed(entry: str) -> bool:
    """A path such as `day=1/edges.csv` is none, if it leads somewhere."""
    return bool(_TYPED.fullmatch(entry)) and not Path(entry).exists() and not glob.glob(entry, recursive=True)


def _type_name(text: str) -> str | tuple[str, ...]:
    return tuple(name.strip() for name in text.split(",")) if "," in text else text.strip()


def _by_type(flag: str, entries: list[str], example: str, parts: int | None = None) -> dict[Any, list[str]]:
    files: dict[Any, list[str]] = {}
    for entry in entries:
        if not (match := _TYPED.fullmatch(entry)) or not match[2]:
            raise ValueError(f"`{flag}` got {entry!r}, but a typed graph needs a type and a file. Write `{example}`.")
        if parts and [bool(part.strip()) for part in match[1].split(",")] != [True] * parts:
            kind = "an edge type has three parts" if parts == 3 else "a node type has no comma"
            raise ValueError(f"`{flag}` names {match[1]!r}, but {kind}. Write `{example}`.")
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
