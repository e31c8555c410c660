"""Typed graphs, pairs to predict, their negatives, slots and top-k ranking."""

import pytest
import torch
import torch_geometric.nn as gnn
import torch_geometric.transforms as T
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch_geometric import metrics
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import DataLoader

from lightning_scalegnn import ScaleGNNDataModule, rank_links, ranking, top_k
from lightning_scalegnn.batch.sharded_batch import ShardedBatch
from lightning_scalegnn.models import HashedEmbeddingBag
from lightning_scalegnn.sampling.local_batch import GridRank
from lightning_scalegnn.session.batches import made_whole
from support import graphs, ranks
from support.graphs import BUYS, CLASSES
from support.shards import make_grid, on_ranks, plain_batch, sharded_batch
from support.trainers import trainer_on
from support.training import Classifier, assert_same, on_grid, on_plain_lightning


def batches(data, epoch=0, **options):
    loader = ScaleGNNDataModule(data, **options).train_dataloader()
    loader.set_epoch(epoch)
    return list(loader)


def linked():
    data, generator = graphs.directed(), torch.Generator().manual_seed(1)
    data.edge_label_index, data.edge_label = torch.randint(67, (2, 150), generator=generator), torch.ones(150)
    lengths = torch.randint(3, (67,), generator=generator)
    data.tags, data.tags_offsets = (
        torch.randint(-(2**63), 2**63 - 1, (int(lengths.sum()),), generator=generator),
        lengths.cumsum(0) - lengths,
    )
    return data


LOADINGS = {
    "by node": (linked, {"batch_size": 30, "neg_sampling": "binary", "neg_amount": 2}),
    "seeds first": (linked, {"batch_size": 30, "seeds_first": True}),
    "by edge": (linked, {"batch_size": 5, "edge_batch_size": 40, "neg_sampling": "triplet"}),
    "by edge, whole graph": (linked, {"edge_batch_size": 100, "neg_sampling": "triplet", "neg_amount": 3}),
    "typed": (graphs.shop, {"batch_size": 25}),
    "typed, sizes": (
        graphs.shop,
        {"batch_size": {"user": 20, "tag": 1}, "neg_sampling": "binary", "edge_label_type": "buys"},
    ),
    "typed, by edge": (graphs.shop, {"batch_size": 10, "edge_batch_size": 60, "edge_label_type": BUYS}),
}


@pytest.mark.parametrize("axes", [(1, 1, 1), (2, 2, 2)])
def test_sharded_batches_equal_ordinary_ones(axes):
    def check(grid):
        for make, options in LOADINGS.values():
            sampler = ScaleGNNDataModule(make(), **options).train_dataloader().source
            for step in (0, sampler.schedule.steps - 1):
                sample = sampler.sample(1, step, 0)
                got, expected = (
                    made_whole(ShardedBatch(sample.local_batch(GridRank.of(grid)), grid).data()),
                    plain_batch(sample),
                )
                assert_close(got.to_dict(), expected.to_dict(), rtol=0, atol=0)

    on_ranks(axes, check)


def test_a_typed_batch_is_pygs_subgraph_and_an_epoch_holds_each_node_once():
    data = graphs.shop()
    epoch = batches(data, batch_size=25)
    assert any(batch["tag"].num_nodes == 0 for batch in epoch)
    for kind, store in data.node_items():
        assert sorted(torch.cat([batch[kind].n_id for batch in epoch]).tolist()) == list(range(store.num_nodes))
    for batch in epoch:
        expected = data.subgraph({kind: batch.get_node_store(kind).pop("n_id") for kind in data.node_types})
        assert_close(batch.to_dict(), expected.to_dict())


def test_each_type_gets_its_size():
    epoch = batches(graphs.shop(), batch_size={"user": 10, "item": 12})
    assert len(epoch) == 7 and sum(batch["user"].num_nodes for batch in epoch) == 67
    assert {(batch["item"].num_nodes, batch["tag"].num_nodes) for batch in epoch} == {(11, 2), (12, 2)}


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.sampled_from([None, 2, 30]), st.integers(5, 200), st.integers(0, 3))
def test_an_epoch_by_edge_holds_each_pair_once(batch_size, edge_batch_size, epoch):
    data = linked()
    pairs = [
        b.n_id[b.edge_label_index] for b in batches(data, epoch, batch_size=batch_size, edge_batch_size=edge_batch_size)
    ]
    assert max(part.size(1) for part in pairs) <= edge_batch_size
    assert sorted(torch.cat(pairs, 1).t().tolist()) == sorted(data.edge_label_index.t().tolist())


def test_a_sample_keeps_the_pairs_and_lists_that_it_holds():
    data = linked()
    for batch in batches(data, batch_size=30):
        kept = torch.isin(data.edge_label_index, batch.n_id).all(0)
        assert torch.equal(batch.n_id[batch.edge_label_index], data.edge_label_index[:, kept])
        lists = data.tags.tensor_split(data.tags_offsets[1:])
        assert_close(batch.tags.tensor_split(batch.tags_offsets[1:]), [lists[node] for node in batch.n_id])


def test_negatives_are_uniform_and_new_in_each_epoch():
    first, second = (batches(linked(), epoch, neg_sampling="binary", neg_amount=200)[0] for epoch in (0, 1))
    assert first.edge_label.tolist() == [1] * 150 + [0] * 30_000
    assert torch.equal(first.edge_label_index[0], linked().edge_label_index[0].repeat(201))
    counts = first.edge_label_index[1, 150:].bincount()
    assert len(counts) == 67 and ((counts - 30_000 / 67) ** 2 / (30_000 / 67)).sum() < 110  # chi-squared, 66 degrees
    assert (first.edge_label_index[1] == second.edge_label_index[1]).float().mean() < 0.05


def test_each_stage_gets_its_own_graph_of_a_link_split():
    torch.manual_seed(0)
    split = T.RandomLinkSplit(0.2, 0.2, edge_types=BUYS, rev_edge_types=("item", "rev_buys", "user"))(graphs.shop())
    datamodule = ScaleGNNDataModule(split)
    for stage, expected in zip(("train", "val", "test"), split, strict=True):
        [batch] = getattr(datamodule, f"{stage}_dataloader")()
        assert_close(batch[BUYS].to_dict(), expected[BUYS].to_dict())
    with pytest.raises(ValueError, match=r"100% of the val pairs .* the training graph's edges of type .*rev_buys"):
        ScaleGNNDataModule(T.RandomLinkSplit(0.2, 0.2, edge_types=BUYS)(graphs.shop()))


def test_a_training_batch_has_no_pairs_of_other_splits():
    data = Data(num_nodes=4, edge_index=torch.tensor([[0], [1]]), val_edge_label_index=torch.tensor([[2], [3]]))
    datamodule = ScaleGNNDataModule(data, neg_sampling="triplet")
    [train], [val] = datamodule.train_dataloader(), datamodule.val_dataloader()
    assert "val_edge_label_index" not in train and train.edge_label_index.tolist() == [[0], [1]]
    assert val.edge_label_index.tolist() == [[2], [3]]


class Typed(Classifier):
    def forward(self, batch):
        return self.net(batch.x_dict, batch.edge_index_dict)["user"]

    def rows(self, batch, split):
        mask = batch["user"][f"{split}_mask"]
        return self(batch)[mask], batch["user"].y[mask]


class Twice(nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.first, self.norm, self.second = conv((-1, -1), 6), nn.LayerNorm(6), conv((-1, -1), CLASSES)

    def forward(self, x, edge_index):
        return self.second(self.norm(self.first(x, edge_index)).relu(), edge_index)


class Relational(Classifier):
    def forward(self, batch):
        return self.net(batch.x, batch.edge_index, (batch.edge_weight * 2.7).long())


def attention(sizes, width):
    return gnn.GATConv(sizes, width, add_self_loops=False)


TYPED = {
    "to_hetero": lambda: Typed(gnn.to_hetero(Twice(gnn.SAGEConv), graphs.shop().metadata())),
    "attention": lambda: Typed(gnn.to_hetero(Twice(attention), graphs.shop().metadata(), aggr="mean")),
    "HeteroConv": lambda: Typed(
        gnn.HeteroConv(
            {
                ("user", "follows", "user"): gnn.GCNConv(-1, CLASSES),
                ("item", "rev_buys", "user"): gnn.GraphConv((-1, -1), CLASSES, aggr="max"),
            }
        )
    ),
    "RGCNConv": lambda: Relational(gnn.RGCNConv(graphs.FEATURES, CLASSES, 3)),
}


@pytest.mark.parametrize("name", TYPED)
@pytest.mark.parametrize("grid", [(1, 3, 1), pytest.param((2, 2, 2), marks=pytest.mark.long)])
def test_typed_modules_equal_plain_pyg(name, grid):
    """Some samples have no node of the type `tag`."""
    data, loading = graphs.directed() if name == "RGCNConv" else graphs.shop(), {"batch_size": 32}
    expected = on_plain_lightning(TYPED[name], data, loading, max_epochs=1)
    assert_same(on_grid(grid, TYPED[name], data, loading, max_epochs=1), expected)


def test_typed_batches_of_the_users_loader_are_sharded():
    def losses(grid):
        torch.manual_seed(0)
        module, loader = TYPED["to_hetero"](), DataLoader([graphs.shop()] * 2, batch_size=2)
        module.on_train_batch_start = lambda batch, _: module.losses.append(
            float(hasattr(batch["item"].x, "rows") == bool(grid))
        )
        trainer_on(grid, limit_val_batches=0).fit(module, loader)
        return module.losses

    assert_same(ranks.run(3, losses, (3, 1, 1)), ranks.run(1, losses, None)[0])


def test_slots_are_hashed_evenly():
    bag, ids = HashedEmbeddingBag(64, 1, mode="sum"), torch.arange(6400) << 40
    bag(ids, torch.tensor([0])).sum().backward()
    assert ((bag.weight.grad - 100) ** 2 / 100).sum() < 110


def with_changes(data, **values):
    for name, value in values.items():
        data[name] = value
    return data


def unjoined():
    data = HeteroData()
    data["user"].num_nodes, data[BUYS].edge_index = 2, torch.tensor([[0], [5]])
    return data


def beyond():
    data = unjoined()
    data["item"].num_nodes = 3
    return data


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (graphs.shop, {"batch_size": {"users": 5}}, "unknown type 'users'. The graph has 'user', 'item'"),
        (graphs.shop, {"neg_sampling": "binary"}, "Set `edge_label_type`"),
        (graphs.shop, {"neg_sampling": "binary", "edge_label_type": "sells"}, "unknown type 'sells'"),
        (graphs.shop, {"rescale": True}, "`rescale` works on a graph of one node type"),
        (unjoined, {}, "unknown node type 'item'"),
        (beyond, {}, r"In the type \('user', 'buys', 'item'\): `edge_index\[1\]` holds the node id 5"),
        (linked, {"neg_sampling": "hard"}, "`neg_sampling` is 'hard'"),
        (linked, {"edge_batch_size": 0}, "`edge_batch_size` is 0"),
        (
            lambda: with_changes(linked(), edge_label=torch.zeros(150)),
            {"neg_sampling": "binary"},
            "some of `edge_label` is 0",
        ),
        (lambda: with_changes(linked(), edge_label=torch.ones(3)), {}, "`edge_label` has length 3"),
        (lambda: with_changes(linked(), tags_offsets=torch.arange(67).flip(0)), {}, "where each node's list starts"),
    ],
)
def test_bad_input_is_named(make, options, message):
    with pytest.raises(ValueError, match=message):
        ScaleGNNDataModule(make(), **options)


def ranked(grid, k):
    """Checks both functions against the whole matrix of scores and PyG's metrics."""
    data = linked()
    data.edge_label_index = data.edge_label_index.unique(dim=1)
    del data.edge_label
    batch = data if grid is None else sharded_batch(data, grid)
    scores = data.x @ data.x.sin().t()
    scores[*data.edge_index] = -torch.inf
    values, expected = scores.topk(k)
    expected[values == -torch.inf] = -1
    assert torch.equal(made_whole(top_k(batch.x, batch.x.sin(), k, batch.edge_index)), expected)
    got = rank_links(batch.x, batch.x.sin(), batch.edge_label_index, k, batch.edge_index)
    kinds = {
        "recall": metrics.LinkPredRecall,
        "ndcg": metrics.LinkPredNDCG,
        "mrr": metrics.LinkPredMRR,
        "hits": metrics.LinkPredHitRatio,
    }
    for name, kind in kinds.items():
        (metric := kind(k)).update(expected.where(expected >= 0, 67), data.edge_label_index)
        assert_close(got[name], metric.compute())


@pytest.mark.parametrize("k", [1, 5, 60])
def test_ranking_equals_that_of_the_whole_matrix(k, monkeypatch):
    on_ranks((3, 1, 1), ranked, k)
    (
        monkeypatch.setattr(ranking, "_GROUP", 4),
        monkeypatch.setattr(ranking, "_ITEMS", 50),
        monkeypatch.setattr(ranking, "_SCORES", 300),
    )
    ranked(None, k)
    ranked(make_grid((1, 1, 1), 4000), k)
