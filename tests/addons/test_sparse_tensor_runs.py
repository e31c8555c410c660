"""Trainers on graphs with a `torch_sparse.SparseTensor`, against plain Lightning."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch.testing import assert_close
from torch_geometric.loader import DataLoader
from torch_geometric.transforms import ToSparseTensor

from lightning_scalegnn import NeighborLoader, ScaleGNNDataModule, ScaleGNNStrategy
from lightning_scalegnn.graph.in_memory import MemoryGraph
from support import graphs, ranks
from support.graphs import CLASSES, FEATURES
from support.shards import on_ranks, plain_batch, sharded_batch

torch_sparse = pytest.importorskip("torch_sparse")


def graph(seed=0, has_values=True, **options):
    data = graphs.directed(60 + seed, 400 + seed, seed)
    del data.edge_attr
    if not has_values:
        del data.edge_weight
    return ToSparseTensor(**options)(data)


class Classifier(L.LightningModule):
    def __init__(self, matrix=None):
        super().__init__()
        self.first, self.second = gnn.GCNConv(FEATURES, 8), gnn.SAGEConv(8, CLASSES)
        self.matrix, self.seen = matrix, []

    def forward(self, batch):
        adj_t = batch.adj_t if self.matrix is None else self.matrix
        return self.second(self.first(batch.x, adj_t).tanh(), adj_t)

    def training_step(self, batch):
        self.seen.append(type(batch.x).__name__)
        return F.cross_entropy(self(batch)[batch.train_mask], batch.y[batch.train_mask])

    def validation_step(self, batch):
        self.log("loss", F.cross_entropy(self(batch)[batch.val_mask], batch.y[batch.val_mask]), batch_size=1)

    def predict_step(self, batch):
        return self(batch), batch.get("adj_t")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


class Typed(Classifier):
    def __init__(self):
        super().__init__()
        self.first, self.second = (
            gnn.SAGEConv((FEATURES, 4), 8),
            gnn.GATConv((8, FEATURES), CLASSES, add_self_loops=False),
        )

    def forward(self, batch):
        users, items = batch["user"].x, batch["item"].x
        items = self.first((users, items), batch[graphs.BUYS].adj_t)
        return self.second((items, users), batch["item", "rev_buys", "user"].adj_t)

    def training_step(self, batch):
        self.seen.append(type(batch["user"].x).__name__)
        return F.cross_entropy(self(batch), batch["user"].y)

    def validation_step(self, batch):
        self.log("loss", F.cross_entropy(self(batch), batch["user"].y), batch_size=1)

    def predict_step(self, batch):
        return self(batch), batch[graphs.BUYS].adj_t


def without_edges():
    data = graph()
    return Classifier(data.pop("adj_t")), data


def kept_matrix(**options):
    module, data = without_edges()
    return module, ScaleGNNDataModule(data, **options)


class Loaders(L.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.loader = DataLoader([graph(seed) for seed in range(3)], batch_size=2)

    def train_dataloader(self):
        return self.loader

    val_dataloader = predict_dataloader = train_dataloader


SETUPS = {
    "whole graph": lambda: (Classifier(), ScaleGNNDataModule(graph())),
    "samples": lambda: (Classifier(), ScaleGNNDataModule(graph(has_values=False), batch_size=30)),
    "seeds first": lambda: (Classifier(), ScaleGNNDataModule(graph(), batch_size=30, seeds_first=True)),
    "beside edges": lambda: (Classifier(), ScaleGNNDataModule(graph(remove_edge_index=False), batch_size=30)),
    "types": lambda: (Typed(), ScaleGNNDataModule(ToSparseTensor()(graphs.shop()), batch_size=50)),
    "own loader": lambda: (Classifier(), Loaders()),
    "kept by the module": kept_matrix,
}


def run(setup, devices, **options):
    L.seed_everything(0)
    module, data = setup()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    strategy = ScaleGNNStrategy(strict=True, **options) if devices else "auto"
    trainer = L.Trainer(strategy=strategy, devices=devices or 1, max_epochs=3, accelerator="cpu", **quiet)
    trainer.fit(module, data)
    scores = trainer.validate(module, data, verbose=False)
    predictions = [(out, matrix and matrix.coo()) for out, matrix in trainer.predict(module, data)]
    assert set(module.seen) == {"ShardedTensor" if devices else "Tensor"}
    return module.state_dict(), scores, predictions


@pytest.mark.parametrize("name", SETUPS)
@pytest.mark.parametrize(("devices", "options"), [(1, {}), (3, {}), (2, {"memory_budget": "4MB"})])
def test_a_run_equals_plain_lightnings(devices, options, name):
    [expected] = ranks.run(1, run, SETUPS[name], 0)
    assert_close(ranks.run(devices, run, SETUPS[name], devices, **options)[0], expected, rtol=1e-4, atol=1e-4)


def test_replicas_train_on_the_whole_graph_as_one_device_does():
    [expected] = ranks.run(1, run, SETUPS["whole graph"], 0)
    assert_close(ranks.run(4, run, SETUPS["whole graph"], 4, data_parallel=2)[0], expected, rtol=1e-4, atol=1e-4)


def test_a_kept_matrix_is_refused_once_the_seeds_come_first():
    with pytest.raises(ranks.RankError, match=r"FixedIndexError.*self\.matrix"):
        ranks.run(1, run, lambda: kept_matrix(seeds_first=True), 1)


def test_a_sample_has_the_rows_and_columns_of_its_nodes():
    data, ids = graph(), torch.arange(10, 50)
    found = plain_batch(graphs.sample_of(data, ids)).adj_t
    assert_close(found.coalesce().coo(), data.adj_t[ids, ids].coalesce().coo())


def test_edge_attributes_follow_the_entries_or_are_refused():
    def check(grid):
        data = graph()
        data.edge_attr = data.adj_t.storage.value().clone()
        batch = sharded_batch(graphs.sample_of(data, torch.arange(10, 50)), grid)
        assert torch.equal(batch.edge_attr, batch.adj_t.storage.value())
        batch = sharded_batch(graphs.sample_of(data, seeds="train_mask"), grid)
        with pytest.raises(ValueError, match="`edge_attr` is in the order of the entries of `adj_t`"):
            batch.edge_attr + 1

    on_ranks((3, 1, 1), check)


def test_other_values_reach_the_next_loader():
    data = graph()
    datamodule = ScaleGNNDataModule(data)
    datamodule.setup("fit")
    data.adj_t.set_value_(data.adj_t.storage.value() * 2, "coo")
    assert_close(next(iter(datamodule.train_dataloader())).adj_t.coo(), data.adj_t.coo())


def test_what_cannot_be_one_is_refused_by_name():
    with pytest.raises(TypeError, match=r"`adj_t` is a `torch_sparse.SparseTensor`.*ToSparseTensor\(layout"):
        NeighborLoader(graph(), [2])
    data = graph()
    data.words = torch_sparse.SparseTensor.from_dense(data.x)
    with pytest.raises(TypeError, match=r"`words` is a `torch_sparse.SparseTensor` of shape \[60, 11\]"):
        MemoryGraph(data)
