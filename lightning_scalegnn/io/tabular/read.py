"""The tables as one source."""

from collections.abc import Mapping
from pathlib import Path

from lightning_scalegnn.graph import EdgeKey, NodeKey, StoreKey, ends
from lightning_scalegnn.io.matrix_market import MatrixTable, are_matrices
from lightning_scalegnn.io.source import Source, TypedSource
from lightning_scalegnn.io.tabular.edges import EdgeTable
from lightning_scalegnn.io.tabular.ids import IdIndex
from lightning_scalegnn.io.tabular.nodes import NodeTable
from lightning_scalegnn.io.tabular.options import TableOptions
from lightning_scalegnn.io.tabular.time_units import TimeUnits

Files = Mapping[str | None, list[str]]  # those of the pairs by split, and of the edges under `None`
_OCCURRING = "Nodes: they are the ids in the edges. If the ends are of two types, write `--edges user,rates,item=FILE`."


def read_tables(
    edges: Mapping[EdgeKey, Files],
    nodes: Mapping[NodeKey, list[str]],
    options: Mapping[StoreKey, TableOptions],
    scratch: Path,
) -> Source | TypedSource:
    """Index the nodes' ids in `scratch` now, and read the rest as the source's streams are consumed.

    Node i is the i-th row of its type's files, globs or folders. A type that has none gets the ids in the edges.
    """
    listed = {key: NodeTable(entries, options[key], scratch, key) for key, entries in nodes.items() if entries}
    ids = {key: listed[key].ids if key in listed else IdIndex(scratch, key) for key in nodes}
    tables: dict[tuple[EdgeKey, str | None], EdgeTable] = {}
    for key, files in edges.items():
        for split, entries in files.items():
            kind, (source, target) = MatrixTable if are_matrices(entries) else EdgeTable, ends(key)
            tables[key, split] = kind(entries, options[key], scratch, (ids[source], ids[target]), split)
            tables[key, split].collect_ids()
    timed = [key for key, own in listed.items() if own.time] + [key for (key, _), own in tables.items() if own.time]
    if lacking := {own.time_column for own in options.values()} - {None, *(options[key].time_column for key in timed)}:
        raise ValueError(f"`--time-column` is {lacking.pop()!r}, but no table has such a column. Check its name.")
    for table in tables.values():
        table.require_times()

    units = TimeUnits()
    sets = {key: Source(own.size, (), (), own.runs(), notes=[] if key else [_OCCURRING]) for key, own in ids.items()}
    sets |= {key: nodes.source(units) for key, nodes in listed.items()}
    for node_type, node_table in listed.items():
        if node_table.time:
            sets[node_type].time_unit = units.unit
    relations = {}
    for (key, split), table in tables.items():
        own = Source(ids[ends(key)[1]].size, (), (), num_sources=ids[ends(key)[0]].size)
        if split is None:
            own = relations[key] = sets[None] if key is None else own
        else:
            relations[key].pairs[f"{split}_edge_label_index"] = own
        own.edges, own.num_edges, own.holds_out = table.runs(units), table.table.num_rows, split is None
        if table.time:
            own.time_unit = units.unit
        own.names = (own.names or {}) | table.names
        relations[key].notes += table.table.notes
        table.table.notes = relations[key].notes  # Reading the rows may add more.
    if None in sets:
        return sets[None]
    return TypedSource(
        {key: own for key, own in sets.items() if key}, {key: own for key, own in relations.items() if key}
    )
