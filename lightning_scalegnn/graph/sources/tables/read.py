"""The two tables as one source."""

from pathlib import Path

from lightning_scalegnn.graph.sources.source import Source
from lightning_scalegnn.graph.sources.tables.edges import Edges
from lightning_scalegnn.graph.sources.tables.nodes import Nodes
from lightning_scalegnn.graph.sources.tables.options import TableOptions


def read_tables(edges: list[str], nodes: list[str], options: TableOptions, scratch: Path) -> Source:
    """Index the nodes' ids now, and read the rest as the source's streams are consumed.

    Args:
        edges: Files, globs or folders of parts.
        nodes: Likewise. Node i is their i-th row.
        scratch: A folder for the index. The caller removes it when the streams are done.

    Raises:
        ValueError: Here or from a stream, with the file, line and column of what cannot be read for sure.
    """
    node_table = Nodes(nodes, options, scratch)
    edge_table = Edges(edges, options, scratch, node_table.ids)
    return Source(
        num_nodes=node_table.ids.size,
        nodes=node_table.runs(),
        edges=edge_table.runs(),
        original_ids=node_table.ids.runs(),
        class_names=node_table.labels.class_names,
        num_edges=edge_table.size,
        notes=[*node_table.notes, *edge_table.notes],
    )
