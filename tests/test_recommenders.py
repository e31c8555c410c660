"""Random walks, and the ready-made link predictors in Python and on the command line."""

import lightning as L
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import torch_geometric.nn as gnn
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from lightning_scalegnn import ScaleGNNDataModule, Walks, models
from lightning_scalegnn.cli import main
from scalegnn_kernels import Csr, walking
from support import ROOT, graphs, ranks
from support.graphs import BUYS
from support.trainers import trainer_on
from support.training import assert_same, seed_each_rank_differently

BACK = ("item", "rev_buys", "user")
WALKS = Walks([BUYS, BACK], walk_length=5, context_size=3, walks_per_node=2, num_negative_samples=2)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 30), st.integers(0, 60), st.integers(1, 6), st.integers(0, 99))
def test_walks_follow_edges_until_a_dead_end(num_nodes, num_edges, length, seed):
    ends = torch.randint(num_nodes, (2, num_edges), generator=torch.Generator().manual_seed(seed))
    matrix, numbers = Csr.from_coo(*ends, (num_nodes, num_nodes))[0], torch.arange(100)
    walks = walking.walk([matrix], numbers % num_nodes, numbers, length, seed)
    edges, leaving = set(map(tuple, ends.t().tolist())), set(ends[0].tolist())
    for here, there in walks.unfold(1, 2, 1).reshape(-1, 2).tolist():
        assert (here, there) in edges if here in leaving else there == -1
    assert torch.equal(walking.walk([matrix], numbers[70:] % num_nodes, numbers[70:], length, seed), walks[70:])


def test_a_step_is_uniform_and_independent_of_the_one_before():
    ends = torch.cartesian_prod(torch.arange(5), torch.arange(5)).t()
    numbers = torch.arange(25_000)
    for make, through in ((walking.walk, [Csr.from_coo(*ends, (5, 5))[0]]), (walking.wander, [5])):
        _, first, second = make(through, numbers * 0, numbers, 2, 0).t()
        assert (((5 * first + second).bincount() - 1000) ** 2 / 1000).sum() < 52  # chi-squared, 24 degrees


def pygs_model():
    data = graphs.shop()
    sizes = {kind: store.num_nodes for kind, store in data.node_items()}
    return gnn.MetaPath2Vec(data.edge_index_dict, 6, **vars(WALKS), num_nodes_dict=sizes, sparse=True)


def test_windows_have_the_ids_of_pygs_table():
    model, epoch = pygs_model(), list(ScaleGNNDataModule(graphs.shop(), 20, walks=WALKS).train_dataloader())
    positives, negatives = (torch.cat(parts) for parts in zip(*epoch, strict=True))
    assert positives.shape == (67 * 2 * 4, 3) and negatives.shape == (67 * 2 * 4 * 2, 3)
    users = torch.arange(model.start["user"], model.end["user"])
    assert torch.equal(positives[::4, 0].sort().values, users.repeat_interleave(2))
    bought = {
        (user + model.start["user"], item + model.start["item"])
        for user, item in graphs.shop()[BUYS].edge_index.t().tolist()
    }
    firsts = set(map(tuple, positives[::4, :2].tolist()))
    assert {item for user, item in firsts - bought} == {model.dummy_idx}
    assert set(negatives[::4, 1].tolist()) == set(range(model.start["item"], model.end["item"]))


class Walking(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = pygs_model()

    def training_step(self, batch, _):
        # Every other step leaves rows that were fetched for it unused.
        return self.model.loss(*batch) if self.global_step % 2 else self.model.loss(batch[0], batch[0][:, [0, 0]])

    def configure_optimizers(self):
        return torch.optim.SparseAdam(list(self.parameters()), 0.05, eps=1e-3)


def held_out():
    data = graphs.shop()
    pairs, data[BUYS].edge_index = (
        data[BUYS].edge_index[:, ::5],
        data[BUYS].edge_index[:, torch.arange(data[BUYS].num_edges) % 5 > 0],
    )
    data[BACK].edge_index, data[BUYS].val_edge_label_index = data[BUYS].edge_index.flip(0), pairs
    del data[BUYS].edge_weight
    return data


def bipartite():
    return held_out().edge_type_subgraph([BUYS, BACK]).node_type_subgraph(["user", "item"])


def with_slots():
    data = held_out()
    del data["user"].x
    data["user"].num_nodes = 67
    data["item"].words, data["item"].words_offsets = torch.arange(46) * 2**57, torch.arange(23) * 2
    return data


def sage():
    sizes, kinds = {"user": 67, "item": 23, "tag": 2}, with_slots().edge_types
    return models.LinkSAGE(sizes, kinds, {"item": 4, "tag": 3}, {"item": ["words"]}, 6, buckets=23, k=5)


MODELS = {
    "PyG's MetaPath2Vec": (Walking, graphs.shop, {"batch_size": 20, "walks": WALKS}),
    "MetaPath2Vec": (
        lambda: models.MetaPath2Vec({"user": 67, "item": 23}, 6, k=5),
        held_out,
        {"batch_size": 40, "walks": WALKS},
    ),
    "LightGCN": (
        lambda: models.LightGCN({"user": 67, "item": 23}, 6, k=5),
        bipartite,
        {"edge_batch_size": 70, "neg_sampling": "triplet", "neg_amount": 2},
    ),
    "LinkSAGE": (sage, with_slots, {"batch_size": 20, "edge_batch_size": 70, "neg_sampling": "binary"}),
}


def trained(name, grid, **strategy):
    build, make, loading = MODELS[name]
    seed_each_rank_differently()
    module, trainer = build(), trainer_on(grid, strategy, max_epochs=1)
    trainer.fit(module, datamodule=ScaleGNNDataModule(make(), **loading))
    return module.state_dict(), dict(trainer.callback_metrics)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("size", "grid"), [(3, (3, 1, 1)), pytest.param(8, (2, 2, 2), marks=pytest.mark.long)])
def test_models_train_as_on_plain_lightning(name, size, grid):
    [expected] = ranks.run(1, trained, name, None)
    assert name.startswith("PyG") or 0 < expected[1]["val_recall"] < 1
    assert_same(ranks.run(size, trained, name, grid), expected, 2e-3)  # Adam magnifies rounding.


def test_replicas_walk_with_one_table():
    name = "PyG's MetaPath2Vec"
    assert_same(ranks.run(3, trained, name, (1, 1, 1)), ranks.run(3, trained, name, (1, 1, 1), shard_tables=False)[0])


def test_lightgcn_equals_pygs():
    data, ours, theirs = bipartite(), MODELS["LightGCN"][0](), gnn.LightGCN(90, 6, 3)
    theirs.embedding.weight.data = torch.cat([table.weight.data for table in ours.tables])
    edges = data[BUYS].edge_index + torch.tensor([[0], [67]])
    [batch] = ScaleGNNDataModule(data).predict_dataloader()
    assert_close(torch.cat([*ours(batch).values()]), theirs.get_embedding(torch.cat([edges, edges.flip(0)], 1)))


@pytest.mark.parametrize(
    ("walks", "message"),
    [
        ({"metapath": [BUYS, BUYS]}, "ends at 'item', but .* starts at 'user'"),
        ({"metapath": [BUYS], "walk_length": 2, "context_size": 2}, "does not join"),
        ({"metapath": ["sells"]}, "unknown type 'sells'"),
        ({}, "need a `metapath`"),
        ({"walk_length": 2, "context_size": 4}, "only 3 nodes"),
    ],
)
def test_bad_walks_are_named(walks, message):
    with pytest.raises(ValueError, match=message):
        ScaleGNNDataModule(graphs.shop(), walks=Walks(**walks))


@pytest.mark.parametrize("name", ["lightgcn", "link_sage", "metapath2vec"])
def test_example_configs_train_and_export_embeddings(name, tmp_path):
    data = bipartite()
    pairs = {"edge_index": data[BUYS].edge_index, "val_edge_index": data[BUYS].val_edge_label_index}
    np.savez(path := tmp_path / "pairs.npz", num_users=67, num_items=23, **pairs)
    common = ["--config", str(ROOT / "examples" / f"{name}.yaml"), "--data.data", str(path)]
    common += ["--trainer.default_root_dir", str(tmp_path), "--trainer.devices", "1", "--trainer.accelerator", "cpu"]
    sharded = ["--trainer.strategy.sharded_checkpoints", str(name == "lightgcn")]

    def run():
        main(["fit", *common, *sharded, "--trainer.max_epochs", "1", "--trainer.check_val_every_n_epoch", "1"])
        [checkpoint] = tmp_path.rglob("*.ckpt")
        assert name != "metapath2vec" or torch.load(checkpoint)["hyper_parameters"]["lr"] == 0.02  # its own default
        for _ in range(2):
            main(["predict", *common, "--ckpt_path", str(checkpoint), "--output", str(tmp_path / "out")])

    ranks.run(1, run)
    for kind, count in (("user", 67), ("item", 23)):
        table = pq.read_table(tmp_path / "out" / kind)
        assert sorted(table["id"].to_pylist()) == list(range(count)) and len(table["prediction"][0]) == 64


def test_weights_load_into_meta_tables():
    trained, blank = (models.LightGCN({"user": 67, "item": 23}, 6, meta_tables=is_meta) for is_meta in (False, True))
    blank.load_state_dict(trained.state_dict())
    assert_close(blank.state_dict(), trained.state_dict())
