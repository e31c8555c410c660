"""Reads tables that a test writes out in its own text."""

import csv
import io
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from lightning_scalegnn.cli import convert
from lightning_scalegnn.io.tabular.options import TableOptions
from lightning_scalegnn.io.tabular.read import read_tables

NO_EDGES = "source,target\n"


def as_bytes(table):
    if isinstance(table, dict):
        pq.write_table(pa.table(table), sink := io.BytesIO(), row_group_size=2)
        return sink.getvalue()
    return table.encode() if isinstance(table, str) else table


def read(nodes, edges=NO_EDGES, notes=None, **options):
    """A table is text, bytes, Parquet's columns, or a list of such parts."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for role, table in ("nodes", nodes), ("edges", edges):
            if isinstance(table, list):
                (folder / role).mkdir()
                for litter in "_SUCCESS", ".part-9.crc":
                    (folder / role / litter).write_bytes(b"\0")
                for number, part in enumerate(table, 9):
                    (folder / role / f"part-{number}").write_bytes(as_bytes(part))
            elif table is not None:
                (folder / role).write_bytes(as_bytes(table))
        listed = [] if nodes is None else [f"{name}/nodes"]
        source = read_tables({None: {None: [f"{name}/edges"]}}, {None: listed}, {None: TableOptions(**options)}, folder)
        runs = [*source.nodes, *source.edges]
        keys = {key for run in runs for key in run}
        graph = {key: torch.cat([run[key] for run in runs if key in run], int(key == "edge_index")) for key in keys}
        ids = pa.chunked_array(source.original_ids).to_pylist()
        assert source.num_nodes == len(ids)
        if notes is not None:
            notes += source.notes
        return {key: rows.tolist() for key, rows in graph.items()} | {"ids": ids, "classes": source.class_names}


def people(count=60):
    """Columns with gaps, a heavy tail, and text that YAML or a spreadsheet would take for something else."""
    rng = np.random.default_rng(0)
    wealth, plans = rng.normal(size=count), rng.choice(["007", "no", "=1+1", ""], count)
    return {
        "id": [f"{number:03}" for number in range(count)],
        "null": [f"{age:.0f}" if number % 7 else "" for number, age in enumerate(rng.uniform(20, 70, count))],
        "1e3": np.exp(10 + 2 * wealth).round(2).tolist(),
        "plan": plans.tolist(),
        "town": rng.choice(["Bern", "Oslo"], count).tolist(),
        "label": np.where(wealth + (plans == "no") > 0.3, "yes", "1e3").tolist(),
        "spend": (500 + 100 * wealth).round(2).tolist(),
    }


def store_of(path, nodes, flags="", is_typed=False):
    """A ring. In a typed graph, each `user` also has a `shop`, of which there is no table."""
    path.mkdir()
    ids = sorted(next(iter(column for name, column in nodes.items() if name.lower() == "id")))
    with (path / "nodes.csv").open("w", newline="") as file:
        csv.writer(file).writerows([nodes, *zip(*nodes.values(), strict=True)])
    ring = "".join(f"{id},{ids[place - 1]}\n" for place, id in enumerate(ids))
    (path / "ring.csv").write_text(f"source,target\n{ring}")
    (path / "shops.csv").write_text("user,shop\n" + "".join(f"{id},{int(id) % 5}\n" for id in ids))
    tables = f"--nodes {path}/nodes.csv --edges {path}/ring.csv"
    if is_typed:
        tables = f"--nodes user={path}/nodes.csv --edges user,knows,user={path}/ring.csv user,at,shop={path}/shops.csv"
    convert.main(f"{path}/store {tables} --undirected --quiet {flags}".split())
    return path / "store"
