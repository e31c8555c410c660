"""A seeded run draws the samples, negatives, walks and dropout that release 0.1.0 drew, and so has its losses.

A comparison with plain PyG cannot see such a change, since both sides get the DataModule's batches.
`curve` of each case, run on that release, gave the stored values.
"""

import json
import math

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn

from lightning_scalegnn import ScaleGNNDataModule, Walks
from support import DATA, graphs, ranks
from support.graphs import BUYS, CLASSES, FEATURES
from support.trainers import trainer_on
from support.training import HIDDEN, Classifier, Residual

STORED = DATA / "release_0.1.0" / "curves.json"


class Recorded(L.LightningModule):
    """`loss(net, batch)` is a step. `drawn` names the batch's attributes that the seed decides, beside `n_id`."""

    def __init__(self, net, loss, drawn=()):
        super().__init__()
        self.net, self.loss, self.drawn, self.steps = net, loss, drawn, []

    def training_step(self, batch, _):
        loss = self.loss(self.net, batch)
        if isinstance(batch, tuple | list):
            ids = list(batch)
        else:
            ids = [store[name] for store in batch.stores for name in ("n_id", *self.drawn) if name in store]
        self.steps.append({"loss": loss.item(), "ids": [tensor.tolist() for tensor in ids]})
        return loss

    configure_optimizers = Classifier.configure_optimizers


def classify(net, batch):
    return F.cross_entropy(net(batch.x, batch.edge_index)[batch.train_mask], batch.y[batch.train_mask])


def classifier(conv=gnn.GCNConv, dropout=0.0):
    return lambda: Recorded(Residual(conv, dropout=dropout), classify)


def with_table():
    def loss(net, batch):
        out = net["layers"](net["table"](batch.n_id), batch.edge_index)
        return F.cross_entropy(out, batch.y)

    # On `meta`, the table draws its own first values.
    return Recorded(nn.ModuleDict({"table": nn.Embedding(67, FEATURES, device="meta"), "layers": Residual()}), loss)


def typed():
    def loss(net, batch):
        out = F.dropout(net(batch.x_dict, batch.edge_index_dict)["user"], 0.2)
        return F.cross_entropy(out, batch["user"].y)

    convs = {
        ("item", "rev_buys", "user"): gnn.SAGEConv((4, FEATURES), CLASSES),
        ("user", "follows", "user"): gnn.GCNConv(FEATURES, CLASSES),
        BUYS: gnn.SAGEConv((FEATURES, 4), CLASSES),
    }
    return Recorded(gnn.HeteroConv(convs), loss)


def binary_pairs():
    def loss(net, batch):
        ends = net(batch.x, batch.edge_index)[batch.edge_label_index]
        return F.binary_cross_entropy_with_logits((ends[0] * ends[1]).sum(-1), batch.edge_label)

    return Recorded(Residual(), loss, ["edge_label_index"])


def triplets():
    def loss(net, batch):
        h = net(batch.x, batch.edge_index)
        return F.softplus((h[batch.src_index] * (h[batch.dst_neg_index] - h[batch.dst_pos_index])).sum(-1)).mean()

    return Recorded(Residual(), loss, ["src_index", "dst_pos_index", "dst_neg_index"])


def skip_gram():
    def loss(table, batch):
        positive, negative = ((table(windows[:, :1]) * table(windows[:, 1:])).sum(-1) for windows in batch)
        return F.softplus(-positive).mean() + F.softplus(negative).mean()

    return Recorded(nn.Embedding(67 + 23 + 1, HIDDEN), loss)


def attention(channels, _):
    return gnn.GATConv(channels, channels // 2, heads=2, dropout=0.3)


SAMPLED = {"batch_size": 24, "seed": 3}
BY_EDGE = {"batch_size": 10, "edge_batch_size": 160, "neg_sampling": "binary", "neg_amount": 2}
WALKS = {"batch_size": 34, "walks": Walks(["buys", "rev_buys"], walk_length=3, context_size=3)}
# The module, the graph, the DataModule's options and the strategy's.
CASES = {
    "dropout": (classifier(dropout=0.3), graphs.directed, SAMPLED, {}),
    "attention dropout": (classifier(attention), graphs.directed, SAMPLED, {}),
    "rescale": (classifier(), graphs.directed, SAMPLED | {"rescale": True}, {}),
    "train_fraction": (classifier(), graphs.directed, SAMPLED | {"train_fraction": 0.5, "seeds_first": True}, {}),
    "table": (with_table, graphs.directed, SAMPLED, {}),
    "typed": (typed, graphs.shop, {"batch_size": 40}, {}),
    "typed, sizes": (typed, graphs.shop, {"batch_size": {"user": 25, "item": 12}}, {}),
    "pairs by edge": (binary_pairs, graphs.directed, BY_EDGE, {}),
    "triplets by node": (triplets, graphs.directed, SAMPLED | {"neg_sampling": "triplet"}, {}),
    "walks": (skip_gram, graphs.shop, WALKS, {}),
    "budget": (classifier(dropout=0.3), graphs.directed, {}, {"memory_budget": "16KiB"}),
    "budget, sampled": (classifier(attention, 0.3), graphs.directed, SAMPLED, {"memory_budget": "8KiB"}),
}
WITH_REPLICAS = ["dropout", "pairs by edge", "walks"]


def curve(name, grid):
    build, graph, loading, strategy = CASES[name]
    torch.manual_seed(0)
    module = build()
    trainer = trainer_on(grid, strategy, limit_val_batches=0)
    trainer.fit(module, datamodule=ScaleGNNDataModule(graph(), **loading))
    return module.steps


def assert_stored(steps, name):
    expected = json.loads(STORED.read_text())[name]
    assert [step["ids"] for step in steps] == [step["ids"] for step in expected]
    # Processors and grids add in different orders.
    assert [step["loss"] for step in steps] == pytest.approx([step["loss"] for step in expected], rel=1e-4)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("grid", [(1, 1, 1), (2, 1, 1), pytest.param((2, 2, 2), marks=pytest.mark.long)], ids=str)
def test_run_has_the_stored_samples_and_losses(grid, name):
    for steps in ranks.run(math.prod(grid), curve, name, grid):
        assert_stored(steps, name)


@pytest.mark.parametrize("name", WITH_REPLICAS)
def test_each_replica_has_its_stored_samples_and_losses(name):
    for replica, steps in enumerate(ranks.run(2, curve, name, (1, 1, 1))):
        assert_stored(steps, f"{name}, replica {replica}")
