"""Training, evaluating and predicting on neighbourhoods, against plain Lightning and PyG on the same batches."""

import os
from functools import partial
from unittest import mock

import lightning as L
import pyarrow.parquet as pq
import pytest
import torch
import torch_geometric.nn as gnn
from torch import nn
from torch.testing import assert_close

from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNStrategy, ShardedPredictionWriter
from support import graphs, ranks
from support.graphs import CLASSES, EDGE_FEATURES, FEATURES
from support.marks import sweep
from support.neighbourhoods import HOPS, Linked, Seeds, TypedSeeds, timed, timed_shop
from support.training import QUIET, Embedded, Residual, assert_same, on_grid, on_plain_lightning, outcome


class WithTable(Embedded):
    rows, predict_step = Seeds.rows, Seeds.predict_step


class ReadsAll(Seeds):
    """Uses each attribute that the sampler adds."""

    def forward(self, batch):
        age = (batch.time[: batch.batch_size][batch.batch] - batch.time)[:, None] / 40
        return self.net(batch.x + age, batch.edge_index, batch.edge_weight + batch.e_id / 450)


class TrimsByHand(Seeds):
    """Its evaluation, on the whole graph, needs the hops and `e_id` too."""

    def forward(self, batch):
        hops = {f"num_sampled_{kind}_per_hop": batch[f"num_sampled_{kind}"] for kind in ("nodes", "edges")}
        return self.net(batch.x, batch.edge_index, batch.e_id / 450, **hops)


GAT = partial(gnn.GATConv, edge_dim=EDGE_FEATURES)
PAIRS = HOPS | {"edge_batch_size": 12, "neg_amount": 2}
CASES = {
    "gcn": (Seeds, graphs.directed, HOPS),
    "gat": (lambda: Seeds(Residual(GAT), ("x", "edge_index", "edge_attr")), graphs.directed, HOPS | {"disjoint": True}),
    "general": (lambda: Seeds(gnn.EdgeConv(nn.Linear(2 * FEATURES, CLASSES))), graphs.directed, HOPS),
    "in time": (ReadsAll, timed, HOPS | {"time_attr": "time", "weight_attr": "edge_weight"}),
    "by hand": (lambda: TrimsByHand(gnn.GCN(FEATURES, 8, 2, CLASSES)), graphs.directed, HOPS),
    "table": (WithTable, graphs.directed, HOPS | {"disjoint": True, "input_pred_nodes": [9, 1, 66]}),
    "no edges": (Seeds, graphs.directed, HOPS | {"input_train_nodes": [65, 66], "eval_num_neighbors": [0]}),
    "typed": (TypedSeeds, graphs.shop, HOPS | {"num_neighbors": [2]}),
    "pairs": (Linked, timed, PAIRS | {"neg_sampling": "binary"}),
    "typed triplets": (
        partial(Linked, True),
        timed_shop,
        PAIRS | {"neg_sampling": "triplet", "time_attr": "edge_time"},
    ),
    "typed, seeds first": (TypedSeeds, graphs.shop, {"batch_size": 40, "seeds_first": True, "eval_batch_size": 50}),
    "typed, a fraction": (
        TypedSeeds,
        graphs.shop,
        {"batch_size": {"user": 30}, "seeds_first": True, "train_fraction": 0.7},
    ),
}
QUICK = {
    (1, 1, 1): CASES,
    (2, 2, 1): ["in time", "table", "typed triplets"],
    (2, 1, 1): [],
    (1, 2, 2): [],
    (2, 2, 2): [],
}


@sweep(CASES, QUICK)
def test_grids_equal_plain_lightning(grid, name):
    build, graph, loading = CASES[name]
    assert_same(on_grid(grid, build, graph(), loading), on_plain_lightning(build, graph(), loading))


@pytest.mark.parametrize("name", ["gcn", "table", "typed triplets"])
def test_a_budget_changes_nothing(name):
    build, graph, loading = CASES[name]
    got = on_grid((1, 1, 1), build, graph(), loading, {"memory_budget": 9000})
    assert_same(got, on_plain_lightning(build, graph(), loading))


@pytest.mark.parametrize("name", ["gcn", "table"])
def test_replicas_of_one_rank_equal_replicas_of_two(name):
    build, graph, loading = CASES[name]
    trimmed, split = (on_grid(grid, build, graph(), loading, replicas=2) for grid in [(1, 1, 1), (2, 1, 1)])
    assert_same([trimmed[0]], split[0])
    assert trimmed[0]["losses"] != trimmed[1]["losses"]


def test_dropout_is_the_same_trimmed_or_on_a_grid():
    def build():
        return Seeds(Residual(partial(gnn.GATConv, dropout=0.3), dropout=0.3))

    assert_same(
        on_grid((2, 1, 1), build, graphs.directed(), HOPS), on_grid((1, 1, 1), build, graphs.directed(), HOPS)[0]
    )


def test_a_run_resumes_in_mid_epoch(tmp_path):
    def fit(steps, path=None):
        torch.manual_seed(0)
        trainer = L.Trainer(**QUIET, strategy="scalegnn", devices=1, max_steps=steps, limit_val_batches=0)
        save = L.pytorch.callbacks.LambdaCallback(
            on_train_batch_end=lambda *_: trainer.global_step == 2 and trainer.save_checkpoint(tmp_path / "2")
        )
        trainer.callbacks.append(save)
        trainer.fit(
            module := Seeds(Residual(dropout=0.3)), ScaleGNNDataModule(graphs.directed(), **HOPS), ckpt_path=path
        )
        return module.losses

    assert_close(fit(7)[2:], fit(7, tmp_path / "2"))


def predictions(net, hops, **options):
    datamodule = ScaleGNNDataModule(graphs.directed(), 2, input_pred_nodes=[9, 1, 66], eval_num_neighbors=[-1] * hops)
    return L.Trainer(**QUIET | {"strategy": "scalegnn", "devices": 1} | options).predict(Seeds(net), datamodule)


@pytest.mark.filterwarnings("error:.*one more hop")
@pytest.mark.parametrize(("conv", "hops"), [(gnn.SAGEConv, 2), (gnn.GCNConv, 3)])
def test_all_neighbours_score_a_few_nodes_exactly(conv, hops):
    net, data = Residual(conv), graphs.directed()
    assert_close(torch.cat(predictions(net, hops)), net(data.x, data.edge_index)[[9, 1, 66]])


def one_layer_twice():
    conv = gnn.GCNConv(FEATURES, FEATURES)
    return gnn.Sequential("x, edge_index", [(conv, "x, edge_index -> x")] * 2)


@pytest.mark.parametrize("net", [Residual, one_layer_twice])
def test_a_layer_that_divides_by_degrees_asks_for_another_hop(net):
    with pytest.warns(UserWarning, match=r"GCNConv .* `eval_num_neighbors=\[-1, -1, -1\]`"):
        predictions(net(), 2)


def test_written_predictions_name_their_seeds(tmp_path):
    predictions(Residual(gnn.SAGEConv), 2, callbacks=ShardedPredictionWriter(tmp_path / "out"))
    assert pq.read_table(tmp_path / "out")["id"].to_pylist() == [9, 1, 66]


def test_forked_ranks_return_their_predictions():
    def run():
        net = Residual(gnn.SAGEConv)
        with mock.patch.dict(os.environ, clear=True):
            return predictions(net, 2, strategy=ScaleGNNStrategy(start_method="fork"), devices=2), predictions(net, 2)

    assert_close(*run())


def test_evaluation_tiles_itself_where_the_whole_graph_does_not_fit():
    def run(memory):
        offloaded = []

        class Module(Seeds):
            def rows(self, batch, split):
                offloaded.append((self.training, batch.x.rows.grid.offloader is not None))
                return super().rows(batch, split)

        with mock.patch.dict(os.environ, SCALEGNN_MEMORY=memory):
            loading = {"batch_size": 2, "num_neighbors": [1, 1]}
            return outcome(
                Module, graphs.directed(2000, 30_000), loading, {}, max_steps=2, max_epochs=1, limit_train_batches=2
            ), set(offloaded)

    (tiled, offloaded), (expected, never) = run("400KB"), run("inf")
    assert (offloaded, never) == ({(True, False), (False, True)}, {(True, False), (False, False)})
    assert_same([tiled], expected)


def test_a_split_neighbourhood_names_the_replicas_to_use():
    def run():
        trainer = L.Trainer(**QUIET, strategy="scalegnn", devices=2, max_steps=1, limit_val_batches=0)
        with mock.patch("warnings.warn") as warn:
            trainer.fit(Seeds(), ScaleGNNDataModule(graphs.directed(), **HOPS))
        return any("`ScaleGNNStrategy(data_parallel=2)`" in str(call) for call in warn.call_args_list)

    assert ranks.run(2, run) == [True, False]


def test_the_log_has_a_typed_batchs_true_size():
    datamodule = ScaleGNNDataModule(graphs.shop(), **HOPS)
    with mock.patch("lightning.pytorch.utilities.rank_zero_info") as say:
        L.Trainer(**QUIET, strategy="scalegnn", devices=1, max_epochs=1).fit(TypedSeeds(), datamodule)
    said = " ".join(call.args[0] for call in say.call_args_list)
    for batch in (next(iter(datamodule.train_dataloader())), graphs.shop()):
        assert f"a batch's {batch.num_nodes} nodes and a block of about {batch.num_edges} edges" in said
