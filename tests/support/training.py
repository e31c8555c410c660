"""A module as PyG users write it, and runs of it with and without the strategy."""

import math
import os

import lightning as L
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn
from torch.testing import assert_close

from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNStrategy
from support import ranks
from support.graphs import CLASSES, FEATURES

HIDDEN, NODES = 10, 67
QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "enable_checkpointing": False,
    "num_sanity_val_steps": 0,
}


class Residual(nn.Module):
    def __init__(self, conv=gnn.GCNConv, norm=nn.LayerNorm, dropout=0.0):
        super().__init__()
        self.first, self.last, self.dropout = nn.Linear(FEATURES, HIDDEN), nn.Linear(HIDDEN, CLASSES), dropout
        self.convs = nn.ModuleList(conv(HIDDEN, HIDDEN) for _ in range(2))
        self.norms = nn.ModuleList(norm(HIDDEN) for _ in range(2))

    def forward(self, x, *graph):
        x = self.first(x)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = x + F.dropout(F.relu(norm(conv(x, *graph))), self.dropout, self.training)
        return self.last(x)


class Steps:
    """A LightningModule's methods, for either Lightning package."""

    def __init__(self, net=None, inputs=("x", "edge_index")):
        super().__init__()
        self.net, self.inputs = net or Residual(), inputs
        self.losses = []

    def forward(self, batch):
        return self.net(*(batch[name] for name in self.inputs))

    def rows(self, batch, split):
        mask = batch[f"{split}_mask"]
        return self(batch)[mask], batch.y[mask]

    def training_step(self, batch, _):
        loss = F.cross_entropy(*self.rows(batch, "train"))
        self.log("train_loss", loss, on_step=False, on_epoch=True, batch_size=batch.num_nodes)
        self.losses.append(loss.item())
        return loss

    def score(self, batch, split):
        out, y = self.rows(batch, split)
        self.log(f"{split}_loss", F.cross_entropy(out, y), batch_size=len(y))
        self.log(f"{split}_acc", (out.argmax(-1) == y).float().mean(), batch_size=len(y))

    def validation_step(self, batch, _):
        self.score(batch, "val")

    def test_step(self, batch, _):
        self.score(batch, "test")

    def predict_step(self, batch, _):
        return self(batch)

    def configure_optimizers(self):
        # Not Adam, which magnifies rounding noise in gradients that are zero in theory.
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


class Classifier(Steps, L.LightningModule):
    pass


OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
    "adam": lambda parameters: torch.optim.Adam(parameters, 0.01, eps=1e-3),
    "adagrad": lambda parameters: torch.optim.Adagrad(parameters, 0.1, initial_accumulator_value=0.1),
    "sparse adam": lambda parameters: torch.optim.SparseAdam(list(parameters), 0.01, eps=1e-3),
}


class Embedded(Classifier):
    def __init__(self, read=lambda self, batch: self.table(batch.n_id), optimizer="sgd", table=nn.Embedding, **options):
        super().__init__(gnn.SAGEConv(FEATURES, CLASSES).requires_grad_(optimizer != "sparse adam"))
        self.table, self.read, self.optimizer = table(NODES, FEATURES, **options), read, optimizer

    def forward(self, batch):
        return self.net(self.read(self, batch), batch.edge_index)

    def configure_optimizers(self):
        return OPTIMIZERS[self.optimizer](p for p in self.parameters() if p.requires_grad)


def seed_each_rank_differently():
    """As in a script that sets no seed."""
    torch.manual_seed(int(os.environ.get("RANK", os.environ.get("PMI_RANK", 0))))


def outcome(build, data, loading=None, strategy=None, **options):
    """Everything that a user sees of fit, test and predict. `strategy` holds ScaleGNNStrategy's options."""
    seed_each_rank_differently()
    module, datamodule = build(), ScaleGNNDataModule(data, **loading or {})
    if strategy is not None:
        options |= {"strategy": ScaleGNNStrategy(**strategy), "devices": int(os.environ.get("WORLD_SIZE", 1))}
    trainer = L.Trainer(**QUIET | {"max_epochs": 2} | options)
    trainer.fit(module, datamodule=datamodule)
    metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
    metrics |= trainer.test(module, datamodule=datamodule, verbose=False)[0]
    predictions = trainer.predict(module, datamodule=datamodule)
    return {"losses": module.losses, "metrics": metrics, "weights": module.state_dict(), "predictions": predictions}


def on_plain_lightning(build, data, loading=None, **options):
    """One process, where the DataModule yields ordinary batches."""
    return ranks.run(1, outcome, build, data, loading, **options)[0]


def on_grid(grid, build, data, loading=None, strategy=None, replicas=1, **options):
    """Each rank's outcome. Gathering is an error unless `strategy` says otherwise."""
    strategy = {"grid": grid, "strict": True} | (strategy or {})
    return ranks.run(math.prod(grid) * replicas, outcome, build, data, loading, strategy, **options)


def assert_same(outcomes, expected, tolerance=1e-4):
    """The tolerance covers float32 sums taken in another order."""
    for got in outcomes:
        assert_close(got, expected, rtol=tolerance, atol=tolerance)
