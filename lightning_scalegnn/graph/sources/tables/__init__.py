"""A graph from tables of edges, nodes and pairs to predict, in CSV, TSV or Parquet."""

from lightning_scalegnn.graph.sources.tables.flags import flag_of, read_flags
from lightning_scalegnn.graph.sources.tables.options import TableOptions
from lightning_scalegnn.graph.sources.tables.read import read_tables

__all__ = ["TableOptions", "flag_of", "read_flags", "read_tables"]
