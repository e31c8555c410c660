"""Accuracy: test scores on real graphs on grid (2, 2, 2), at the step with the best validation score."""

import statistics
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn import GCNConv

from benchmarks import graphs, models, ranks
from benchmarks.harness import Options, print_table
from benchmarks.lightning_runs import Classifier, datamodule, trainer, without_edges
from benchmarks.measure import now
from lightning_scalegnn.models import NodeClassifier

GRID = (2, 2, 2)
CITATIONS = ("Cora", "PubMed")  # These get the two-layer GCN.
EVALUATIONS = 4  # in a run, evenly spaced


class Experiment(NamedTuple):
    """The settings were chosen by validation score on one rank, among those that need few steps."""

    graph: str
    share: float  # of the nodes in a sample
    width: int
    lr: float
    steps: int
    dropout: float
    comm_dtype: str = "fp32"
    edges: bool = True
    heads: int = 0  # of the graph transformer; none for a GCN


AMAZON = Experiment("amazon_computers", 1 / 4, width=64, lr=0.005, steps=64, dropout=0.1)
EXPERIMENTS = {
    "Cora, two-layer GCN, whole graph": Experiment("Cora", 1, width=64, lr=0.03, steps=40, dropout=0.5),
    "amazon_computers, quarter samples": AMAZON,
    "amazon_computers, whole graph": AMAZON._replace(share=1),
    "amazon_computers, quarter samples, bf16 traffic": AMAZON._replace(comm_dtype="bf16"),
    "amazon_computers, quarter samples, no edges": AMAZON._replace(edges=False),
    "tolokers, quarter samples (ROC AUC)": Experiment("tolokers", 1 / 4, width=64, lr=0.03, steps=64, dropout=0.0),
    "tolokers, graph transformer, half samples (ROC AUC)": Experiment("tolokers", 1 / 2, 32, 0.02, 96, 0.0, heads=4),
}


class Scored(Classifier):
    """Records the validation and test scores of each evaluation. Its learning rate rises and then falls."""

    def __init__(self, experiment: Experiment, features: int, classes: int) -> None:
        if experiment.graph in CITATIONS:
            net = models.TwoLayerGCN(features, classes, GCNConv, experiment.width, (experiment.dropout,) * 2)
            super().__init__(net, experiment.lr, weight_decay=5e-4)
        elif experiment.heads:
            options = {"hidden_channels": experiment.width, "heads": experiment.heads, "dropout": experiment.dropout}
            net = NodeClassifier(features, classes, architecture="transformer", **options).net
            super().__init__(net, experiment.lr)
        else:
            net = models.ResidualGCN(features, classes, GCNConv, experiment.width, experiment.dropout)
            super().__init__(net, experiment.lr)
        self.scores: list[list[float]] = []

    def validation_step(self, batch: Any, _: int) -> None:
        tensors = self.net(batch.x, batch.edge_index), batch.y, batch.val_mask, batch.test_mask
        out, y, *masks = (torch.from_numpy(tensor.numpy()) for tensor in tensors)
        self.scores.append([models.score(out[mask], y[mask]) for mask in masks])

    def configure_optimizers(self) -> Any:
        optimizer, steps = super().configure_optimizers(), self.trainer.max_steps
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.lr, steps, pct_start=0.2, cycle_momentum=False)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def run(options: Options) -> None:
    print(f"\n## Accuracy: test scores in percent, on grid {GRID}\n", flush=True)
    paths = graphs.real(options.data, "Cora", "amazon_computers", "tolokers")
    if not paths:
        return
    results, versions = ranks.run(8, measure, {"paths": paths, "seeds": options.rounds}, (), "cpu")[0]
    print(f"- {versions}")
    rows = [["", "width", "peak lr", "dropout", "steps", "each seed", "mean"]]
    for name, scores in results.items():
        experiment = EXPERIMENTS[name]
        settings = map(str, (experiment.width, experiment.lr, experiment.dropout, experiment.steps))
        rows.append([name, *settings, ", ".join(f"{score:.2f}" for score in scores), f"{statistics.mean(scores):.2f}"])
    print_table(rows)


def measure(paths: dict[str, str], seeds: int) -> dict[str, list[float]]:
    results = {}
    for name, experiment in EXPERIMENTS.items():
        if experiment.graph in paths:
            start, graph = now(), load(experiment.graph, paths[experiment.graph])
            results[name] = [train(experiment, graph, seed, GRID)[1] for seed in range(seeds)]
            if torch.distributed.get_rank() == 0:
                print(f"- {name}: {statistics.mean(results[name]):.2f}, in {now() - start:.0f} s", flush=True)
    return results


def load(name: str, path: str) -> dict[str, Tensor]:
    """The citation graphs' rows sum to one, as is usual; the other graphs' columns are standardised."""
    graph = graphs.load(path)
    if name in CITATIONS:
        graph["x"] = F.normalize(graph["x"], p=1)
    else:
        graph["x"] = (graph["x"] - graph["x"].mean(0)) / graph["x"].std(0)
    return graph


def schedule(experiment: Experiment) -> dict[str, Any]:
    steps = experiment.steps
    return {"max_steps": steps, "val_check_interval": steps // EVALUATIONS, "check_val_every_n_epoch": None}


def train(experiment: Experiment, graph: dict[str, Tensor], seed: int, grid: tuple[int, int, int]) -> list[float]:
    """The best validation score, and the test score of that step. Evaluation always has the edges."""
    torch.manual_seed(seed)
    module = Scored(experiment, *models.sizes(graph))
    whole = datamodule(graph, experiment.share, seed)
    samples = whole if experiment.edges else datamodule(without_edges(graph), experiment.share, seed)
    run = trainer({"grid": grid, "comm_dtype": experiment.comm_dtype}, **schedule(experiment))
    run.fit(module, samples.train_dataloader(), whole.val_dataloader())
    return max(module.scores, key=lambda scores: scores[0])
