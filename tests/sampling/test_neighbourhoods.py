"""Ordinary batches of neighbourhoods have the form of PyG's loaders, and bad options are refused by name."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch_geometric.data import Data

from lightning_scalegnn import ScaleGNNDataModule
from lightning_scalegnn.io.memory import source_of_data, source_of_hetero_data
from lightning_scalegnn.io.writer import write_store
from support import graphs
from support.forms import assert_form, assert_pairs
from support.graphs import BUYS
from support.neighbourhoods import HOPS, NOW, timed, timed_shop, timed_with_hubs, times

SEEDED = settings(max_examples=8, deadline=None, derandomize=True, database=None)
FAN_OUTS = st.lists(st.sampled_from([-1, 0, 1, 2, 5]), min_size=1, max_size=3)
FORMS = {
    "shared": {},
    "unshared": {"shared_neighbors": False},
    "disjoint": {"disjoint": True},
    "weighted": {"weight_attr": "edge_weight"},
    "nodes in time": {"time_attr": "born"},
    "latest nodes": {"time_attr": "born", "temporal_strategy": "last"},
    "edges in time": {"time_attr": "edge_seen"},
    "latest edges": {"time_attr": "edge_seen", "temporal_strategy": "last"},
    "both in time": {"time_attr": "time"},
}


def epoch(data, **options):
    return list(ScaleGNNDataModule(data, **HOPS | options).train_dataloader())


def of_seeds(data):
    return data if isinstance(data, Data) else data["user"]


@pytest.mark.parametrize("graph", [timed, timed_shop])
@pytest.mark.parametrize("form", FORMS)
@SEEDED
@given(FAN_OUTS, st.integers(0, 99))
def test_nodes_have_their_fan_out_and_nothing_from_the_future(graph, form, fan_outs, seed):
    data, options = graph(), FORMS[form] | {"num_neighbors": fan_outs, "seed": seed}
    if options.get("time_attr") == "edge_seen":
        options["input_train_time"] = 2 * times(int(of_seeds(data).train_mask.sum()), seed)
    batches = epoch(data, **options)
    for batch in batches:
        assert_form(data, batch, options)
    seeds = torch.cat([of_seeds(batch).n_id[: of_seeds(batch).batch_size] for batch in batches])
    assert torch.equal(seeds.sort().values, of_seeds(data).train_mask.nonzero()[:, 0])
    assert torch.equal(seeds, torch.cat([of_seeds(batch).input_id for batch in batches]))
    assert {of_seeds(batch).batch_size for batch in batches[:-1]} == {9}


@pytest.mark.parametrize("graph", [timed, timed_shop])
@pytest.mark.parametrize("form", ["shared", "disjoint", "nodes in time", "latest edges"])
@pytest.mark.parametrize("negatives", [None, "binary", "triplet"])
def test_pairs_come_once_with_their_negatives_and_attributes(graph, form, negatives):
    data, options = graph(), FORMS[form] | {"edge_batch_size": 7, "neg_sampling": negatives, "neg_amount": 2}
    batches = epoch(data, **options)
    for batch in batches:
        assert_pairs(data, batch, HOPS | options, hides_own_edges=True)
    ids = torch.cat([(batch if graph is timed else batch[BUYS]).input_id for batch in batches])
    assert sorted(ids.tolist()) == list(range(31))


def test_each_edge_type_has_its_own_fan_outs_and_a_type_may_stay_empty():
    data = graphs.shop()
    fan_outs = dict.fromkeys(data.edge_types, (0, 0)) | {("item", "rev_buys", "user"): [2, 1], BUYS: [0, -1]}
    for batch in epoch(data, num_neighbors=fan_outs):
        assert_form(data, batch, {"num_neighbors": fan_outs})
        assert batch["tag"].x.shape == (0, 3) and batch[BUYS].num_edges > 0


@pytest.mark.parametrize("shared", [True, False])
def test_each_neighbour_is_equally_likely_and_sharing_makes_batches_smaller(shared):
    """Twenty seeds have the same six sources, one of them three times."""
    sources = torch.tensor([20, 21, 22, 20, 23, 24, 20, 25])
    data = Data(edge_index=torch.stack([sources.repeat(20), torch.arange(20).repeat_interleave(8)]), num_nodes=26)
    loader = ScaleGNNDataModule(data, num_neighbors=[2], shared_neighbors=shared, input_train_nodes=range(20))
    loader, counts, sizes = loader.train_dataloader(), Counter(), []
    for number in range(800):
        loader.set_epoch(number)
        [batch] = loader
        counts.update(batch.e_id[batch.e_id < 8].tolist())
        sizes.append(batch.num_nodes - 20)
    assert all(abs(counts[edge] - 200) < 5 * (800 * 0.25 * 0.75) ** 0.5 for edge in range(8))
    assert np.mean(sizes) < 4 if shared else np.mean(sizes) > 5.5


def test_a_node_may_be_a_seed_at_several_times():
    data, nodes, when = timed(), torch.tensor([3, 3, 0, 3]), 2 * NOW + torch.tensor([-1, 30, 5, 99])
    options = {"num_neighbors": [-1], "time_attr": "edge_time", "input_train_nodes": nodes, "input_train_time": when}
    [batch] = epoch(data, **options)
    assert_form(data, batch, options)
    assert torch.equal(batch.n_id[:4], nodes[batch.input_id]) and torch.equal(batch.seed_time, when[batch.input_id])


@pytest.mark.parametrize(("count", "replicas"), [(33, 2), (19, 2), (2, 3), (36, 4)])
def test_replicas_share_an_epoch_and_none_is_empty(count, replicas):
    loader = ScaleGNNDataModule(graphs.directed(), **HOPS, input_train_nodes=range(count)).train_dataloader()
    shares = [list(loader.taken_over(loader._batcher, replica, replicas)) for replica in range(replicas)]
    seeds = [batch.input_id.tolist() for share in shares for batch in share]
    assert all(seeds) and len({len(share) for share in shares}) == 1
    assert set().union(*seeds) == set(range(count)) and sum(map(len, seeds)) < count + replicas


@pytest.mark.parametrize("form", FORMS)
def test_hubs_have_their_fan_out_and_nothing_from_the_future(form):
    data, options = timed_with_hubs(), FORMS[form] | {"num_neighbors": [3, 2]}
    if options.get("time_attr") == "edge_seen":
        options["input_train_time"] = 2 * times(int(data.train_mask.sum()))
    datamodule = ScaleGNNDataModule(data, 9, **options)
    for _ in range(2):
        assert_form(data, next(iter(datamodule.train_dataloader())), options)
        for name in ("time", "born", "edge_seen"):  # The order of a hub's times is kept, and must not go stale.
            data[name].copy_(data[name].flip(0))


@pytest.mark.parametrize("graph", [timed, timed_shop, timed_with_hubs])
@pytest.mark.parametrize(
    "options",
    [FORMS["weighted"], FORMS["nodes in time"], FORMS["latest edges"] | {"neg_sampling": "binary"}],
)
def test_a_store_gives_the_same_batches_and_its_times_are_exact(graph, options, tmp_path):
    write_store(
        (source_of_hetero_data if graph is timed_shop else source_of_data)(graph()), tmp_path / "store", progress=False
    )
    for stored, expected in zip(epoch(tmp_path / "store", **options), epoch(graph(), **options), strict=True):
        for got, wanted in zip(stored.stores, expected.stores, strict=True):
            assert_close({name: got[name] for name in wanted}, wanted.to_dict(), rtol=0, atol=0)


def test_evaluation_is_on_the_whole_graph_with_the_listed_seeds_first():
    data, listed = graphs.directed(), [40, 2, 66]
    datamodule = ScaleGNNDataModule(data, **HOPS, input_pred_nodes=listed)
    [val], [predicted] = datamodule.val_dataloader(), datamodule.predict_dataloader()
    assert torch.equal(val.n_id[: val.batch_size], data.val_mask.nonzero()[:, 0])
    assert predicted.n_id[: predicted.batch_size].tolist() == listed
    assert torch.equal(predicted.n_id[predicted.edge_index], data.edge_index)


@pytest.mark.parametrize("graph", [timed, timed_shop])
@pytest.mark.parametrize("options", [{}, {"edge_batch_size": 9}, {"disjoint": True}])
def test_evaluation_has_the_attributes_of_training(graph, options):
    datamodule = ScaleGNNDataModule(data := graph(), **HOPS, **options)
    loaders = (getattr(datamodule, f"{stage}_dataloader")() for stage in ("train", "val", "test", "predict"))
    trained, *evaluated = (next(iter(loader)) for loader in loaders)
    for batch in evaluated:
        for store, expected in zip(batch.stores, trained.stores, strict=True):
            assert set(store.keys()) >= set(expected.keys())
        for store, whole in zip(batch.edge_stores, data.edge_stores, strict=True):
            sources = batch if graph is timed else batch[store._key[0]]
            assert torch.equal(sources.n_id[store.edge_index[0]], whole.edge_index[0, store.e_id])
            assert sum(store.num_sampled_edges) == len(store.e_id)


def test_all_neighbours_include_those_of_weight_zero():
    data = graphs.directed()
    data.edge_weight[::2] = 0
    assert_form(data, epoch(data, weight_attr="edge_weight", num_neighbors=[-1])[0], {"num_neighbors": [-1]})
    assert epoch(data, weight_attr="edge_weight", num_neighbors=[2**70])[0].edge_weight.all()


def test_times_may_be_narrow_integers():
    wide, narrow = timed(), timed()
    narrow.born = (wide.born - 2 * NOW).to(torch.uint8)
    assert_close(*([batch.e_id for batch in epoch(data, time_attr="born")] for data in (wide, narrow)))


@pytest.mark.parametrize(
    "options", [{"time_attr": "time"}, {"disjoint": True}, {"eval_batch_size": 9}, {"eval_num_neighbors": [3, 2]}]
)
def test_sampled_evaluation_keeps_the_seeds_in_order(options):
    data = timed()
    batches = list(ScaleGNNDataModule(data, **HOPS, **options).test_dataloader())
    assert torch.equal(torch.cat([batch.n_id[: batch.batch_size] for batch in batches]), data.test_mask.nonzero()[:, 0])
    assert_form(data, batches[0], HOPS | options)


def changed(graph, **attributes):
    return lambda: graph().update(attributes)


@pytest.mark.parametrize(
    ("graph", "options", "message"),
    [
        (timed_shop, {"num_neighbors": {("user", "likes", "item"): [1]}}, "unknown type .*likes"),
        (timed_shop, {"num_neighbors": {"buys": [1]}}, "leaves out the edge type .*rev_buys"),
        (
            timed_shop,
            {"num_neighbors": dict.fromkeys(graphs.shop().edge_types, (1,)) | {BUYS: [1, 2]}},
            "different lengths: 2 for",
        ),
        (timed, {"num_neighbors": 10}, "`num_neighbors` is 10, but must list"),
        (timed, {"num_neighbors": [2.5]}, "must list a whole number"),
        (timed, {"eval_num_neighbors": []}, "`eval_num_neighbors` is .*at least one hop"),
        (timed, {"num_neighbors": [-2]}, "or -1 for all"),
        (timed, {"time_attr": "when"}, "'when', but the graph has no such attribute.*'time'"),
        (timed, {"time_attr": "edge_weight"}, "float32, but times must be integers"),
        (timed, {"time_attr": "x"}, "one number for each node or edge"),
        (timed, {"time_attr": "edge_seen"}, "Pass their times as `input_train_time`"),
        (timed, {"time_attr": "time", "input_train_time": [NOW, NOW]}, r"shape \[2\], but needs one time for each"),
        (timed, {"input_val_time": [1]}, "`input_val_time` needs a `time_attr`"),
        (timed, {"temporal_strategy": "last"}, "needs a `time_attr`"),
        (timed, {"temporal_strategy": "first"}, "'uniform' or 'last'"),
        (timed, {"weight_attr": "time"}, "one number for each edge"),
        (changed(timed, edge_weight=-timed().edge_weight), {"weight_attr": "edge_weight"}, "holds -0.*0 or more"),
        (changed(timed, edge_label_time=None), {"time_attr": "born", "edge_batch_size": 2}, "an `edge_label_time`"),
        (timed, {"rescale": True}, "`rescale` is for uniform samples"),
        (timed, {"train_fraction": 0.5}, "`train_fraction` is for uniform samples"),
        (timed, {"num_neighbors": None, "disjoint": True}, "`disjoint` .* needs `num_neighbors`"),
        (timed, {"input_train_nodes": [1, 1]}, "lists a node twice"),
        (timed, {"input_pred_nodes": [67]}, "`input_pred_nodes`.*67"),
        (timed, {"input_test_nodes": [1, 1]}, "`input_test_nodes` lists a node twice"),
        (timed, {"time_attr": "time", "input_val_time": [NOW]}, "`input_val_time` has shape"),
        (timed, {"time_attr": "time", "input_pred_time": [NOW]}, "`input_pred_time` has shape"),
        (timed, {"time_attr": "time", "input_train_time": np.array(["2020"], "M8[s]")}, "integers of no known unit"),
        (timed, {"time_attr": "time", "input_train_time": object()}, "must list dates, or integers"),
        (timed, {"time_attr": "time", "edge_batch_size": 2, "input_train_time": [1]}, "the seeds are pairs"),
        (timed, {"neg_sampling": "binary", "input_train_nodes": [1]}, "`neg_sampling` starts neighbourhoods at pairs"),
        (timed, {"num_neighbors": {2, 3}}, "must list a whole number"),
        (timed, {"num_neighbors": [True]}, "must list a whole number"),
        (timed_shop, {"num_neighbors": {"buys": [1], BUYS: [2]}}, "names an edge type twice"),
        (changed(timed, train_mask=timed().train_mask.float()), {}, "`train_mask` has dtype torch.float32"),
        (timed_shop, {"batch_size": {"user": 4}}, "needs a number of seeds"),
    ],
)
def test_bad_options_are_refused_by_name(graph, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ScaleGNNDataModule(graph(), **HOPS | options)
