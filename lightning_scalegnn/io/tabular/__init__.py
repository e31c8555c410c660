"""A graph from tables of edges, nodes and pairs to predict, in CSV, TSV or Parquet."""
