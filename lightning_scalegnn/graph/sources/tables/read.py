"""The two tables as one source."""

from pathlib import Path

from lightning_scalegnn.graph.sources.source import Source
from lightning_scalegnn.graph.sources.tables.options import TableOptions


def read_tables(edges: list[str], nodes: list[str], options: TableOptions, scratch: Path) -> Source:
    raise NotImplementedError
