"""What is held out reaches neither training nor a statistic, and no score is taken where it would flatter."""

import random
from contextlib import nullcontext

import lightning as L
import numpy as np
import pytest
import torch
import torch_geometric.transforms as T
from torch.testing import assert_close
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.utils import negative_sampling, to_undirected

from lightning_scalegnn import ScaleGNNDataModule, rank_links
from lightning_scalegnn.io.memory import source_of_data
from lightning_scalegnn.io.writer import write_store
from lightning_scalegnn.models import LinkSAGE, NodeClassifier
from support import graphs, ranks
from support.graphs import BUYS, FEATURES
from support.neighbourhoods import HOPS
from support.trainers import trainer_on

ONE_RANK = (1, 1, 1)


def with_lists(data, names=("train_idx", "val_idx", "test_idx")):
    for split, name in zip(("train", "val", "test"), names, strict=True):
        data[name] = data.pop(f"{split}_mask").nonzero()[:, 0]
    return data


def stored(data, folder):
    return write_store(source_of_data(data), folder / "store", progress=False).path


@pytest.mark.parametrize("form", ["masks", "lists", "store", "options"])
def test_without_a_training_split_the_seeds_are_the_nodes_that_are_not_held_out(form, tmp_path):
    data, expected, options = graphs.directed(), graphs.directed().train_mask.nonzero()[:, 0], {}
    del data.train_mask
    if form == "lists":
        data.valid_idx, data.test_index = (data.pop(name).nonzero()[:, 0] for name in ("val_mask", "test_mask"))
    if form == "options":
        options = {"input_val_nodes": data.pop("val_mask"), "input_test_nodes": data.pop("test_mask")}
    loader = ScaleGNNDataModule(stored(data, tmp_path) if form == "store" else data, **HOPS, **options)
    seeds = torch.cat([batch.n_id[: batch.batch_size] for batch in loader.train_dataloader()])
    assert torch.equal(seeds.sort().values, expected)


def test_a_graph_of_only_held_out_nodes_is_scored_but_not_trained_on():
    data = graphs.directed()
    data.test_mask |= data.pop("train_mask")
    datamodule = ScaleGNNDataModule(data, **HOPS)
    assert next(iter(datamodule.test_dataloader())).batch_size == data.test_mask.sum()
    with pytest.raises(ValueError, match="all its nodes are for validation or test"):
        datamodule.train_dataloader()


class Column:
    """As a filtered pandas column, whose labels do not start at 0."""

    def __len__(self):
        return 2

    def __getitem__(self, label):
        return {7: 9, 8: 3}[label]

    def __array__(self, dtype=None, copy=None):
        return np.array([9, 3])


@pytest.mark.parametrize("nodes", [Column(), np.array([3, 9])[::-1]], ids=["column", "reversed"])
def test_a_split_may_be_any_array(nodes):
    [batch] = ScaleGNNDataModule(graphs.directed(), **HOPS, input_test_nodes=nodes, eval_batch_size=5).test_dataloader()
    assert batch.n_id[: batch.batch_size].tolist() == [9, 3]


def regressor():
    torch.manual_seed(0)
    return NodeClassifier(FEATURES, 1, hidden_channels=4, num_layers=1, dropout=0, regression=True, standardize=True)


def numbers():
    data = graphs.directed()
    data.y = data.x[:, 0] + 100 * data.test_mask
    return data


@pytest.mark.parametrize(
    ("options", "grid", "is_stored"),
    [({}, None, False), ({"batch_size": 30}, ONE_RANK, True), (HOPS, ONE_RANK, False)],
    ids=["whole", "uniform", "neighbourhoods"],
)
def test_lists_as_splits_give_what_masks_give(options, grid, is_stored, tmp_path):
    def scores(data):
        module, datamodule = regressor(), ScaleGNNDataModule(data, **options)
        (trainer := trainer_on(grid, max_epochs=1)).fit(module, datamodule=datamodule)
        assert_close(module._targets.centre, numbers().y[numbers().train_mask].mean(0, keepdim=True))
        assert_close(module._encoder.scaler.centre, numbers().x[numbers().train_mask].mean(0))
        return dict(trainer.callback_metrics)

    listed = with_lists(numbers(), ("train_idx", "valid_idx", "test_index"))
    got = scores(stored(listed, tmp_path) if is_stored else listed)
    assert_close(got, scores(numbers()))
    assert "val_mae" in got and "train_mask" not in listed


def test_a_list_keeps_its_order_beside_its_mask():
    data = with_lists(numbers())
    data.test_idx = data.test_idx.flip(0)
    trainer_on(None).test(regressor(), datamodule=(datamodule := ScaleGNNDataModule(data, **HOPS)), verbose=False)
    [batch] = datamodule.test_dataloader()
    assert torch.equal(batch.n_id[: batch.batch_size], data.test_idx)


def test_a_stores_statistics_follow_the_users_training_nodes(tmp_path):
    datamodule = ScaleGNNDataModule(stored(numbers(), tmp_path), input_train_nodes=range(9))
    trainer_on(None, max_epochs=1).fit(module := regressor(), datamodule=datamodule)
    assert_close(module._encoder.scaler.centre, numbers().x[:9].mean(0))


def test_the_classifier_refuses_splits_that_it_cannot_use():
    module, data = NodeClassifier(FEATURES, graphs.CLASSES, hidden_channels=4), graphs.directed()
    with pytest.raises(ValueError, match="has `val_idx`, but the model needs a `val_mask`"):
        trainer_on(None).validate(module, DataLoader([with_lists(graphs.directed())]))
    data.train_mask[:] = False
    with pytest.warns(UserWarning, match="no training nodes"), pytest.raises(ValueError, match="no training nodes"):
        trainer_on(None).fit(module, datamodule=ScaleGNNDataModule(data))


def sparse():
    torch.manual_seed(0)
    random.seed(0)  # for `negative_sampling`
    return Data(edge_index=torch.randint(400, (2, 1500)).unique(dim=1), num_nodes=400)


def undirected():
    return sparse().update({"edge_index": to_undirected(sparse().edge_index)})


def repeated():
    return sparse().update({"edge_index": torch.cat([sparse().edge_index, sparse().edge_index[:, :400]], 1)})


@pytest.mark.parametrize(
    ("graph", "options", "message"),
    [
        (sparse, {}, None),
        (undirected, {"is_undirected": True}, None),
        (undirected, {"is_undirected": True, "split_labels": True, "disjoint_train_ratio": 0.3}, None),
        (undirected, {"num_test": 0.47}, r"4\d% of the val pairs .* reversed, among the training graph's edges"),
        (undirected, {"num_val": 0, "split_labels": True}, "test pairs in `pos_edge_label_index` are, reversed"),
        (repeated, {}, "merge repeated edges"),
    ],
)
def test_a_link_split_that_leaks_is_refused(graph, options, message):
    split = T.RandomLinkSplit(**options)(graph())
    if message:
        with pytest.raises(ValueError, match=message):
            ScaleGNNDataModule(split)
    [batch] = ScaleGNNDataModule(split, allow_known_pairs=bool(message)).test_dataloader()
    assert_close(batch.edge_index, split[2].edge_index)


@pytest.mark.parametrize("known", ["edge_index", "train_edge_label_index"])
def test_a_tenth_of_leaked_pairs_is_found_among_many_negatives(known):
    data = sparse()
    new = negative_sampling(data.edge_index, 400, 6000)
    data.train_edge_label_index = new[:, :500]
    data.test_edge_label_index = torch.cat([new[:, 500:], data[known][:, :30]], 1)
    data.test_edge_label = (torch.arange(5530) >= 5230).float()
    with pytest.raises(ValueError, match="10% of the test pairs"):
        ScaleGNNDataModule(data)


def test_a_leak_that_is_little_above_chance_is_found_among_enough_pairs():
    """2% of all pairs are edges."""
    codes = torch.randperm(1000**2, generator=torch.Generator().manual_seed(0))
    pairs = torch.stack([codes // 1000, codes % 1000])
    data = Data(edge_index=pairs[:, :20_000], num_nodes=1000)
    data.test_edge_label_index = pairs[:, 19_800:29_800]
    ScaleGNNDataModule(data)
    data.test_edge_label_index = pairs[:, 19_700:29_700]
    with pytest.raises(ValueError, match=r"[34]% of the test pairs"):
        ScaleGNNDataModule(data)


@pytest.mark.parametrize("known", [6, 15, 16])
def test_among_a_few_hundred_pairs_a_leak_is_found_where_chance_ends(known):
    """Of 300 random pairs 6 would be edges, and 16 or more in under one of 1,000 graphs."""
    codes = torch.randperm(200**2, generator=torch.Generator().manual_seed(0))
    pairs = torch.stack([codes // 200, codes % 200])
    data = Data(edge_index=pairs[:, :800], test_edge_label_index=pairs[:, 800 - known :][:, :300], num_nodes=200)
    with pytest.raises(ValueError, match="5% of the test pairs") if known > 15 else nullcontext():
        ScaleGNNDataModule(data)


def test_an_earlier_event_between_a_pairs_ends_is_no_leak():
    data = sparse()
    data.edge_time = torch.arange(data.num_edges)
    data.test_edge_label_index, data.test_edge_label_time = data.edge_index[:, :99], data.edge_time[:99] + 5000
    ScaleGNNDataModule(data)
    data.test_edge_label_time = data.edge_time[:99]
    with pytest.raises(ValueError, match=r"100% of the test pairs.*pass `time_attr`"):
        ScaleGNNDataModule(data)


def test_pairs_without_times_may_repeat_edges_as_often_as_the_edges_do():
    """As in ogbl-collab."""
    data = repeated()
    data.edge_year, data.train_edge_label_index = torch.arange(data.num_edges), data.edge_index
    new = negative_sampling(data.edge_index, 400, 200)
    data.test_edge_label_index = torch.cat([new, data.edge_index[:, :100]], 1)
    ScaleGNNDataModule(data)
    del data.edge_year
    with pytest.raises(ValueError, match="33% of the test pairs"):
        ScaleGNNDataModule(data)


class Ranks(L.LightningModule):
    def __init__(self, items):
        super().__init__()
        self.items = items

    def validation_step(self, batch, _):
        items, positives = self.items(batch)
        self.log_dict(rank_links(batch.x, items, positives, k=5), batch_size=1)


def linked():
    data = sparse()
    data.x, data.val_edge_label_index = torch.randn(400, 3), negative_sampling(data.edge_index, 400, 40)
    return data


PAIRS = {"num_neighbors": [2], "edge_batch_size": 8}


@pytest.mark.parametrize("grid", [None, ONE_RANK])
@pytest.mark.parametrize("options", [{"eval_batch_size": 100}, PAIRS | {"eval_batch_size": 8}])
def test_ranking_the_items_of_a_sample_is_refused(grid, options):
    module = Ranks(lambda batch: (batch.x * 2, batch.edge_label_index))
    with pytest.raises(ValueError, match=r"items from a sample, which has \d+ of the graph's 400"):
        trainer_on(grid).validate(module, datamodule=ScaleGNNDataModule(linked(), **options))


def test_ranking_some_rows_of_a_sample_is_refused():
    module = Ranks(lambda batch: (batch.x[batch.n_id > 9], batch.edge_label_index))
    with pytest.raises(ValueError, match="items from a sample"):
        trainer_on(ONE_RANK).validate(module, datamodule=ScaleGNNDataModule(linked(), eval_batch_size=100))


def test_every_rank_refuses_to_rank_a_sample():
    def refusal():
        module = Ranks(lambda batch: (batch.x * 2, batch.edge_label_index))
        with pytest.raises(ValueError, match="items from a sample") as error:
            trainer_on((2, 1, 1)).validate(module, datamodule=ScaleGNNDataModule(linked(), eval_batch_size=100))
        return str(error.value)

    first, second = ranks.run(2, refusal)
    assert first == second


def test_a_samples_queries_may_rank_all_items():
    data = linked()
    module = Ranks(lambda batch: (data.x, torch.stack([(ends := batch.edge_label_index)[0], batch.n_id[ends[1]]])))
    datamodule = ScaleGNNDataModule(data, **PAIRS, eval_batch_size=40)
    [scores] = trainer_on(None).validate(module, datamodule=datamodule, verbose=False)
    expected = rank_links(data.x, data.x, data.val_edge_label_index, k=5)
    assert scores == pytest.approx({name: float(score) for name, score in expected.items()})


def test_a_ready_made_link_model_ranks_the_whole_graph_after_neighbourhoods_and_no_sample():
    data = graphs.shop()
    data[BUYS].val_edge_label_index = torch.stack([torch.arange(60, 67), torch.arange(7)])
    counts = {name: store.num_nodes for name, store in data.node_items()}
    module = LinkSAGE(counts, [list(edge_type) for edge_type in data.edge_types], channels=4, num_layers=1, k=5)

    def scores(**options):
        return trainer_on(None).validate(module, datamodule=ScaleGNNDataModule(data, **options), verbose=False)

    assert scores(**PAIRS) == scores()
    with pytest.raises(ValueError, match="needs the whole graph"):
        scores(eval_batch_size=40)
