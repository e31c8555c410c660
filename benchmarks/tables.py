"""Tables: what `scalegnn fit` scores on tolokers with its defaults, from the clean graph and from untidy CSV files."""

import contextlib
import csv
import io
import statistics
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks import graphs
from benchmarks.harness import Options, Side, print_table, run_side
from benchmarks.measure import Measurement

EMPTY_SHARE = 0.05
CASES = {
    "the clean graph": ("", ""),
    "the same, standardised": ("", "--model.standardize true"),
    "tables with incomes and empty cells": ("store", ""),
    "the same, not standardised": ("store", "--model.standardize false"),
}


def run(options: Options) -> None:
    print("\n## Tables: test ROC AUC in percent on tolokers\n", flush=True)
    if not (paths := graphs.real(options.data, "tolokers")):
        return
    rows = [["", "each seed", "mean"]]
    with tempfile.TemporaryDirectory() as folder:
        run_side(Side("convert", convert), options, path=paths["tolokers"], folder=folder)
        for name, (store, flags) in CASES.items():
            line = f"--data.data {Path(folder, store) if store else Path(paths['tolokers']).resolve()}"
            runs = [
                run_side(Side(name, score), options, data=line, flags=flags, seed=seed)
                for seed in range(options.rounds)
            ]
            scores = [cases["ROC AUC"].value for cases, _ in runs]
            rows.append([name, ", ".join(f"{own:.2f}" for own in scores), f"{statistics.mean(scores):.2f}"])
    print_table(rows)


def convert(path: str, folder: str) -> dict[str, Measurement]:
    """The incomes are noise."""
    graph, rng = np.load(path), np.random.default_rng(0)
    count = len(graph["y"])
    features = {f"f{index}": column for index, column in enumerate(graph["x"].T)}
    features["income"] = rng.lognormal(10.5, 1, count).round(2)
    columns = {name: pa.array(values, mask=rng.random(count) < EMPTY_SHARE) for name, values in features.items()}
    split = np.select([graph["train_mask"], graph["val_mask"]], ["train", "val"], "test")
    nodes = {"id": np.arange(count), "label": graph["y"], "split": split} | columns
    for name, table in {
        "nodes": nodes,
        "edges": dict(zip(("source", "target"), graph["edge_index"], strict=True)),
    }.items():
        pyarrow.csv.write_csv(pa.table(table), f"{folder}/{name}.csv")
    _command(f"convert --nodes {folder}/nodes.csv --edges {folder}/edges.csv {folder}/store --quiet")
    return {}


def score(data: str, flags: str, seed: int) -> dict[str, Measurement]:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        _command(f"fit {data} {flags} --seed_everything {seed} --trainer.limit_val_batches 0")
        logger = "--trainer.logger CSVLogger --trainer.logger.save_dir test"
        _command(f"test {data} --ckpt_path {next(Path().rglob('*.ckpt'))} {logger}")
        with next(Path("test").rglob("metrics.csv")).open() as file:
            return {"ROC AUC": Measurement(100 * float(next(csv.DictReader(file))["test_auroc"]))}


def _command(line: str) -> None:
    from lightning_scalegnn.cli import main

    with contextlib.redirect_stdout(io.StringIO()):
        main(line.split())
