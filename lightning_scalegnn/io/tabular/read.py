"""The tables as one source."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from lightning_scalegnn.graph import EdgeType
from lightning_scalegnn.io.source import Source, TypedSource
from lightning_scalegnn.io.tabular.edges import EdgeTable
from lightning_scalegnn.io.tabular.nodes import NodeTable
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
        edges: Files, globs or folders of files.
        nodes: Likewise. Node i is their i-th row.
        scratch: A folder for the index. The caller removes it when the streams are done.
        pairs: For "train", "val" or "test", the table of pairs to predict.

    Raises:
        ValueError: Here or from a stream, with the file, line and column of what cannot be read for sure.
    """
    table = NodeTable(nodes, options, scratch)
    return _with_edges(_of_nodes(table), (table, table), edges, pairs or {}, options, scratch)


def read_typed_tables(
    edges: Mapping[EdgeType, list[str]],
    nodes: Mapping[str, list[str]],
    options: Mapping[str | EdgeType, TableOptions],
    scratch: Path,
    pairs: Mapping[EdgeType, Mapping[str, list[str]]],
) -> TypedSource:
    """As `read_tables`, with each argument by type."""
    tables = {name: NodeTable(entries, options[name], scratch, name) for name, entries in nodes.items()}
    source = TypedSource({name: _of_nodes(table) for name, table in tables.items()}, {})
    for edge_type, entries in edges.items():
        ends = tables[edge_type[0]], tables[edge_type[2]]
        own_pairs = pairs.get(edge_type, {})
        source.relations[edge_type] = _with_edges(_between(ends), ends, entries, own_pairs, options[edge_type], scratch)
    return source


def _of_nodes(table: NodeTable) -> Source:
    return Source(
        num_nodes=table.ids.size,
        nodes=table.runs(),
        edges=(),
        original_ids=table.ids.runs(),
        class_names=table.labels.class_names,
        notes=table.notes,
        list_names=list(table.list_columns),
        lists=table.lists(),
    )


def _between(ends: tuple[NodeTable, NodeTable]) -> Source:
    return Source(ends[1].ids.size, (), (), num_sources=ends[0].ids.size)


def _with_edges(
    source: Source,
    ends: tuple[NodeTable, NodeTable],
    edges: list[str],
    pairs: Mapping[str, list[str]],
    options: TableOptions,
    scratch: Path,
) -> Source:
    table = EdgeTable(edges, options, scratch, ends)
    source.edges, source.num_edges = table.runs(), table.size
    source.holds_out = True
    source.notes += table.notes
    for split, entries in pairs.items():
        table = EdgeTable(entries, options, scratch, ends, split)
        source.pairs[f"{split}_edge_label_index"] = dataclasses.replace(
            _between(ends), edges=table.runs(), num_edges=table.size
        )
        source.notes += table.notes
    return source
