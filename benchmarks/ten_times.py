"""Ten times: the synthetic graph and one of ten times its size, from Parquet with text ids to a step on four ranks."""

import statistics
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import step
from benchmarks.graphs import stored, tiny
from benchmarks.harness import Options, Side, print_table, run_side
from benchmarks.measure import Measurement, now, watched_memory
from benchmarks.products_like import products_like

_ROW_GROUP = 1 << 20


def run(options: Options) -> None:
    print("\n## Ten times: synthetic graphs", flush=True)
    sizes = options.nodes, 10 * options.nodes
    figures: list[dict[str, list[float]]] = [{}, {}]
    with tempfile.TemporaryDirectory() as root:
        for nodes in sizes:
            run_side(Side("tables", write_tables), options, folder=f"{root}/{nodes}", nodes=nodes)
        for _ in range(options.rounds):
            for nodes, found in zip(sizes, figures, strict=True):
                cases, _ = run_side(Side("convert", convert), options, folder=f"{root}/{nodes}")
                paths = {"path": f"{root}/{nodes}/store", "tiny": stored(tiny())}
                cases |= run_side(Side("train", step.measure, ranks=4), options, **paths, steps=2, device="cpu")[0]
                for case, measurement in cases.items():
                    found.setdefault(case, []).append(measurement.value)
    rows = [["", *(f"{nodes:,} nodes" for nodes in sizes), "ratio"]]
    for case in figures[0]:
        small, large = (statistics.median(found[case]) for found in figures)
        rows.append([case, f"{small:,.1f}", f"{large:,.1f}", f"{large / small:.1f}"])
    print_table(rows)


def write_tables(folder: str, nodes: int) -> dict[str, Measurement]:
    Path(folder).mkdir()
    graph = products_like(nodes)
    ids = pa.array([f"item-{number:x}" for number in np.random.default_rng(0).permutation(nodes) * 2_654_435_761])
    split = np.select([graph["train_mask"], graph["val_mask"]], ["train", "val"], "test")
    features = {f"f{index}": column for index, column in enumerate(graph["x"].T)}
    pq.write_table(pa.table({"id": ids, "label": graph["y"], "split": split} | features), f"{folder}/nodes.parquet")
    order = np.random.default_rng(0).permutation(graph["edge_index"].shape[1])  # Sorted edges would be kind to caches.
    with pq.ParquetWriter(f"{folder}/edges.parquet", pa.schema({"source": ids.type, "target": ids.type})) as file:
        for start in range(0, len(order), _ROW_GROUP):
            source, target = graph["edge_index"][:, order[start : start + _ROW_GROUP]]
            file.write_table(pa.table({"source": ids.take(source), "target": ids.take(target)}))
    return {}


def convert(folder: str) -> dict[str, Measurement]:
    """The memory is the whole process's, imports included; the time leaves those out."""
    from lightning_scalegnn.cli import main

    tables = "--edges", f"{folder}/edges.parquet", "--nodes", f"{folder}/nodes.parquet"
    start = now()
    with watched_memory() as peak:
        main(["convert", *tables, f"{folder}/store", "--force"])
    return {"s to convert": Measurement(now() - start), "MB to convert": Measurement(peak())}
