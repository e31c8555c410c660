"""`scalegnn demo`: a short run on local ranks that shows what each of them holds."""

import argparse
import math
import warnings
from functools import partial
from typing import Any, NamedTuple

import lightning.pytorch as pl
from torch_geometric.data import Data
from tqdm import tqdm

from lightning_scalegnn.checking.forks import RankError, on_ranks
from lightning_scalegnn.cli import task
from lightning_scalegnn.cli.mistakes import Mistake
from lightning_scalegnn.datasets import read_npz, synthetic
from lightning_scalegnn.graph import Graph
from lightning_scalegnn.layers.edges import origin
from lightning_scalegnn.loaders.datamodule import ScaleGNNDataModule
from lightning_scalegnn.models.classifiers import Architecture, NodeClassifier

_STEPS = 120
_NEIGHBOURS = 8  # that a node should keep in a sample, where the graph is dense enough


class _Share(NamedTuple):
    coordinates: tuple[int, int, int]
    rows: int
    edges: int
    batch_rows: int
    batch_edges: int


class _Outcome(NamedTuple):
    grid: tuple[int, int, int]
    share: _Share
    scores: dict[str, float]


def main(args: list[str]) -> None:
    parser = argparse.ArgumentParser("scalegnn demo", description="Train a GCN on local CPU ranks.")
    parser.add_argument("--data", metavar="PATH", help="a .npz graph (default: a synthetic one)")
    parser.add_argument("--devices", metavar="N", type=int, default=4, help="the number of ranks (default: 4)")
    options = parser.parse_args(args)
    if options.devices < 1:
        raise Mistake(f"`--devices` is {options.devices}, but must be 1 or more.")

    data = synthetic() if options.data is None else read_npz(options.data)
    if data.x is None:
        raise Mistake("The graph has no `x`, but the demo compares with a model that sees only those features.")
    datamodule = ScaleGNNDataModule(data)
    if not isinstance(datamodule._graph, Graph):
        raise Mistake("The demo classifies the nodes of a graph of one type, but this one is typed.")
    sizes = task.sizes(datamodule._graph)
    task.check_classes(datamodule._graph, sizes.get("out_channels", 0))
    task.require(datamodule._graph, ["train", "test"], sizes)
    if (samples := min(data.num_edges // (_NEIGHBOURS * data.num_nodes), 4)) > 1:
        datamodule = ScaleGNNDataModule(data, max(math.ceil(data.num_nodes / samples), 2))
    plural = "s" if options.devices > 1 else ""
    outputs = "labels" if sizes["multilabel"] else "classes"
    print(
        f"Graph: {options.data or 'synthetic'}, with {data.num_nodes:,} nodes, {data.num_edges:,} edges, "
        f"{sizes['in_channels']:,} features and {sizes['out_channels']} {outputs}.\n"
        f"Training on {options.devices} CPU rank{plural}. The first run also compiles kernels.",
        flush=True,
    )
    try:
        ranks = on_ranks(options.devices, partial(_with_and_without_graph, datamodule, sizes, options.devices))
    except RankError as error:
        raise SystemExit(f"{error.details}scalegnn: error: {error}") from None
    _print_shares([with_graph for with_graph, _ in ranks])
    with_graph, without = (outcome.scores for outcome in ranks[0])
    for key, name in (("test_acc", "accuracy"), ("test_auroc", "ROC AUC")):
        if key in with_graph:
            print(f"Test {name}: {with_graph[key]:.1%} with the graph (GCN), {without[key]:.1%} without it (MLP).")


def _with_and_without_graph(datamodule: ScaleGNNDataModule, sizes: dict[str, Any], devices: int) -> list[_Outcome]:
    warnings.simplefilter("ignore")  # Lightning's advice is for those who wrote the Trainer's options.
    models: dict[str, Architecture] = {"GCN": "residual_gcn", "MLP": "mlp"}
    outcomes = []
    for name, architecture in models.items():
        pl.seed_everything(0, verbose=False)
        module = NodeClassifier(**sizes, architecture=architecture, hidden_channels=64, num_layers=2)
        watcher = _Watcher(name)
        trainer: Any = pl.Trainer(
            strategy="scalegnn",
            accelerator="cpu",
            devices=devices,
            max_steps=_STEPS,
            callbacks=[watcher],
            limit_val_batches=0,
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        trainer.fit(module, datamodule=datamodule)
        grid = trainer.strategy.grid
        outcomes.append(_Outcome(grid, watcher.share, trainer.test(module, datamodule=datamodule, verbose=False)[0]))
    return outcomes


class _Watcher(pl.Callback):
    """Measures this rank's share of the first batch, and shows one bar for all the short epochs."""

    def __init__(self, name: str) -> None:
        self._name = name

    def on_train_start(self, trainer: pl.Trainer, pl_module: object) -> None:
        self._bar = tqdm(total=_STEPS, desc=self._name, unit="step", disable=not trainer.is_global_zero)

    def on_train_batch_start(self, trainer: pl.Trainer, pl_module: object, batch: Data, batch_idx: int) -> None:
        if trainer.global_step == 0:
            own = origin(batch.edge_index)
            assert own is not None
            held = len(batch.x.to_local()), own.subgraph.block().nnz
            self.share = _Share(own.subgraph.targets.coordinates, *held, batch.num_nodes, batch.edge_index.size(1))

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: object, outputs: Any, *_: object) -> None:
        self._bar.set_postfix(loss=f"{float(outputs['loss']):.3f}", refresh=False)
        self._bar.update()

    def on_train_end(self, trainer: pl.Trainer, pl_module: object) -> None:
        self._bar.close()


def _print_shares(ranks: list[_Outcome]) -> None:
    grid, (*_, rows, edges), _ = ranks[0]
    print(f"\nGrid (x, y, z) = {grid}. Each rank's share of the first batch, of {rows:,} nodes and {edges:,} edges:")
    print(f"  {'rank':>4}  {'position':<12}{'rows':>16}{'block edges':>20}")
    for rank, (_, share, _) in enumerate(ranks):
        held = f"{share.rows:,} ({share.rows / rows:.0%})", f"{share.edges:,} ({share.edges / max(edges, 1):.0%})"
        print(f"  {rank:>4}  {share.coordinates!s:<12}{held[0]:>16}{held[1]:>20}")
    if grid[2] > 1:
        print(f"The {grid[2]} ranks along z hold the same block, and each applies it to its own slice of the features.")
    print()
