"""A graph from a table of edges and a table of nodes, in CSV, TSV or Parquet."""

from lightning_scalegnn.graph.sources.tables.options import TableOptions
from lightning_scalegnn.graph.sources.tables.read import read_tables

__all__ = ["TableOptions", "read_tables"]
