"""A graph from tables of edges, nodes and pairs to predict, in CSV, TSV or Parquet."""

from lightning_scalegnn.io.tabular.flags import flag_of, read_flags
from lightning_scalegnn.io.tabular.options import TableOptions
from lightning_scalegnn.io.tabular.read import read_tables
