"""The tables as one source."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_scalegnn.graph.typed import EdgeType
from lightning_scalegnn.io.source import Source, TypedSource
from lightning_scalegnn.io.tabular.edges import Edges
from lightning_scalegnn.io.tabular.nodes import Nodes
from lightning_scalegnn.io.tabular.options import TableOptions


def read_tables(
    edges: list[str],
    nodes: list[str],
    options: TableOptions,
    scratch: Path,
    pairs: Mapping[str, list[str]] | None = None,
) -> Source:
    """Index the nodes' ids now, and read the rest as the source's streams are consumed.

    Args:
        edges: Files, globs or folders of parts.
        nodes: Likewise. Node i is their i-th row.
        scratch: A folder for the index. The caller removes it when the streams are done.
        pairs: For "train", "val" or "test", the table of pairs to predict.

    Raises:
        ValueError: Here or from a stream, with the file, line and column of what cannot be read for sure.
    """
    table = Nodes(nodes, options, scratch)
    return _with_edges(_of_nodes(table), (table, table), edges, pairs or {}, options, scratch)


def read_typed_tables(
    edges: Mapping[EdgeType, list[str]],
    nodes: Mapping[str, list[str]],
    options: Mapping[Any, TableOptions],
    scratch: Path,
    pairs: Mapping[EdgeType, Mapping[str, list[str]]],
) -> TypedSource:
    """As `read_tables`, with each argument by type."""
    tables = {kind: Nodes(entries, options[kind], scratch, kind) for kind, entries in nodes.items()}
    source = TypedSource({kind: _of_nodes(table) for kind, table in tables.items()}, {})
    for kind, entries in edges.items():
        ends = tables[kind[0]], tables[kind[2]]
        source.relations[kind] = _with_edges(_between(ends), ends, entries, pairs.get(kind, {}), options[kind], scratch)
    return source


def _of_nodes(table: Nodes) -> Source:
    return Source(
        num_nodes=table.ids.size,
        nodes=table.runs(),
        edges=(),
        original_ids=table.ids.runs(),
        class_names=table.labels.class_names,
        notes=table.notes,
        list_names=list(table.slots),
        lists=table.lists(),
    )


def _between(ends: tuple[Nodes, Nodes]) -> Source:
    return Source(ends[1].ids.size, (), (), num_sources=ends[0].ids.size)


def _with_edges(
    source: Source,
    ends: tuple[Nodes, Nodes],
    edges: list[str],
    pairs: Mapping[str, list[str]],
    options: TableOptions,
    scratch: Path,
) -> Source:
    table = Edges(edges, options, scratch, ends)
    source.edges, source.num_edges, source.holds_out = table.runs(), table.size, True
    source.notes += table.notes
    for split, entries in pairs.items():
        table = Edges(entries, options, scratch, ends, split)
        source.pairs[f"{split}_edge_label_index"] = dataclasses.replace(
            _between(ends), edges=table.runs(), num_edges=table.size
        )
        source.notes += table.notes
    return source
