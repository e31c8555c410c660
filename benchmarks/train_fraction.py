"""Train fraction: samples with a set share of training nodes against uniform ones, at equal size and steps."""

import statistics

import torch
from torch_geometric.data import Data

from benchmarks import accuracy, graphs, models
from benchmarks.accuracy import Experiment
from benchmarks.harness import Options, print_table
from benchmarks.lightning_runs import trainer
from lightning_scalegnn import ScaleGNNDataModule

# Each with the fractions to try. PubMed's 60 training nodes are 0.3% of it, and all of them fill 1.2% of a quarter.
PUBMED = Experiment("PubMed", 1 / 4, width=64, lr=0.03, steps=60, dropout=0.5)
SYNTHETIC = Experiment("synthetic", 1 / 8, width=64, lr=0.02, steps=40, dropout=0.1)
EXPERIMENTS = [(PUBMED, [0.5]), (PUBMED._replace(share=1 / 20), [0.5]), (SYNTHETIC, [0.25, 0.5])]


def run(options: Options) -> None:
    print("\n## Train fraction: test accuracy in percent at the best validation score, on one rank\n", flush=True)
    paths = graphs.real(options.data, "PubMed") | {"synthetic": graphs.synthetic(options.nodes)}
    rows = [["graph, sample, steps", "train_fraction", "training nodes a sample", "each seed", "mean"]]
    for experiment, fractions in EXPERIMENTS:
        if experiment.graph not in paths:
            continue
        graph = accuracy.load(experiment.graph, paths[experiment.graph])
        size = int(experiment.share * len(graph["y"])) + 1
        for fraction in (None, *fractions):
            scores = []
            for seed in range(options.rounds):
                torch.manual_seed(seed)
                module = accuracy.Scored(experiment, *models.sizes(graph))
                datamodule = ScaleGNNDataModule(Data(**graph), size, train_fraction=fraction, seed=seed)
                trainer({}, **accuracy.schedule(experiment)).fit(module, datamodule=datamodule)
                scores.append(max(module.scores)[1])
            labelled = int(next(iter(datamodule.train_dataloader())).train_mask.sum())
            name = f"{experiment.graph}, 1/{round(1 / experiment.share)}, {experiment.steps}"
            each = ", ".join(f"{score:.1f}" for score in scores)
            rows.append([name, str(fraction), f"{labelled:,} of {size:,}", each, f"{statistics.mean(scores):.1f}"])
    print_table(rows)
