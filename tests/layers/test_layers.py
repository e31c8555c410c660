"""Layers and models in the many forms in which people use them, against plain PyG."""

import copy
import gc
import pickle

import pytest
import torch
import torch_geometric.nn as gnn
from torch import nn
from torch.testing import assert_close
from torch_geometric.utils import dropout_edge

from lightning_scalegnn import ScaleGNNDataModule
from lightning_scalegnn.batch.sharded_batch import ShardedBatch
from lightning_scalegnn.comm.context import Tier
from lightning_scalegnn.layers.adapt import adapted
from lightning_scalegnn.layers.lowering import expected_op
from lightning_scalegnn.sampling.local_batch import GridRank
from lightning_scalegnn.tensor.fallback import GatherError, GatherWarning
from lightning_scalegnn.tensor.layout import Layout
from lightning_scalegnn.tensor.redistribute import whole
from support import graphs
from support.cases.layers import CASES, GATHERING, Doubled, Squared
from support.graphs import FEATURES as F
from support.marks import long
from support.shards import make_grid, plain_batch, sharded_batch


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("axes", [(1, 1, 1), (1, 2, 2), *long((2, 2, 2))])
def test_module_equals_pyg(name, axes):
    gathered = CASES.result(name, axes)
    assert name in GATHERING or not gathered, gathered


def one_rank_batch(ids=None):
    sample = graphs.sample_of(graphs.directed(), ids)
    return sharded_batch(sample, make_grid((1, 1, 1))), plain_batch(sample)


@pytest.mark.parametrize("conv", [gnn.GCNConv, gnn.SGConv, Squared])
def test_cached_never_reuses_another_batchs_edges(conv):
    layer = conv(F, 4, cached=True)
    plain = copy.deepcopy(layer)
    plain.cached = False
    data = graphs.directed()
    layer(data.x, data.edge_index)
    for ids in (torch.arange(30), torch.arange(30, 60)):
        batch, expected = one_rank_batch(ids)
        with adapted(layer):
            assert_close(whole(layer(batch.x, batch.edge_index)), plain(expected.x, expected.edge_index))
    assert layer.cached


def test_dropout_edge_gives_the_layer_the_kept_edges():
    (batch, plain), layer = one_rank_batch(), gnn.GCNConv(F, 4)
    batch.x.rows.grid.run.strict = True
    edge_index, kept = dropout_edge(batch.edge_index, 0.5)
    with adapted(layer):
        out = layer(batch.x, edge_index, batch.edge_weight[kept])
    assert 0.4 < kept.float().mean() < 0.6
    assert_close(whole(out), layer(plain.x, plain.edge_index[:, kept], plain.edge_weight[kept]))


def test_sync_batch_norm_is_a_batch_norm_over_the_rows():
    (batch, plain), layer = one_rank_batch(), nn.SyncBatchNorm(F)
    with adapted(layer):
        assert_close(whole(layer(batch.x)), nn.BatchNorm1d(F)(plain.x))


def test_adapting_leaves_no_trace_on_classes_instances_or_pickles():
    layer = gnn.GCNConv(F, 4)
    attributes, methods = set(vars(layer)), dict(vars(gnn.GCNConv))
    with adapted(layer):
        assert dict(vars(gnn.GCNConv)) == methods
        pickled, twin = pickle.dumps(layer), copy.deepcopy(layer)
    assert set(vars(layer)) == attributes
    assert b"scalegnn" not in pickled
    data = graphs.directed()
    with torch.no_grad():
        expected = layer(data.x, data.edge_index)
        layer.lin.weight.zero_()
    for other in (pickle.loads(pickled), twin):
        assert_close(other(data.x, data.edge_index), expected)


def test_the_registry_tells_the_planner_each_layers_op():
    layers = [gnn.GCNConv(F, 4), Doubled(F, 4), Squared(F, 4), gnn.SAGEConv(F, 4, aggr="max"), gnn.GATConv(F, 4)]
    assert [expected_op(layer) for layer in layers] == ["spmm", "spmm", "edgewise", "extremes", "attend"]


def test_a_layers_tier_is_the_one_that_its_arguments_led_to():
    batch, _ = one_rank_batch()
    layers = nn.ModuleList([gnn.GCNConv(F, 4), gnn.GCNConv(F, 4), gnn.GCNConv(F, 4), gnn.GCNConv(F, 4)])
    layers[2].lin.register_forward_hook(lambda _, __, out: out.cumsum(0))
    with adapted(layers), pytest.warns(GatherWarning):
        layers[0](batch.x, batch.edge_index)
        layers[1].register_message_forward_hook(lambda *_: None)
        layers[1](batch.x, batch.edge_index)
        layers[2](batch.x, batch.edge_index)
    tiers = batch.x.rows.grid.run.layer_tiers
    assert [tiers.get(layer) for layer in layers] == [Tier.FUSED, Tier.GENERAL, Tier.GATHER, None]


def test_a_gather_warns_once_with_the_users_line_and_strict_refuses_it():
    batch, _ = one_rank_batch()
    with pytest.warns(GatherWarning, match=r"`cumsum` at .*test_layers\.py:\d+ .*\[67, 11\]") as caught:
        results = [batch.x.cumsum(0) for _ in range(3)]
    assert [warning.filename for warning in caught] == [__file__]
    assert type(results[0]) is torch.Tensor
    batch.x.rows.grid.run.strict = True
    with pytest.raises(GatherError, match="strict=False"):
        batch.x.cumsum(0)
    assert batch.x.numpy().shape == (67, 11)


@pytest.mark.parametrize("loss", [nn.functional.cross_entropy, lambda x, y: nn.functional.mse_loss(x[:, 0], y.float())])
@torch.no_grad()
def test_in_evaluation_a_loss_over_no_rows_is_zero_only_for_a_sample(loss):
    (sample, _), (graph, _) = one_rank_batch(torch.arange(30)), one_rank_batch()
    assert loss(sample.x[sample.y < 0], sample.y[sample.y < 0]) == 0
    assert loss(graph.x[graph.y < 0], graph.y[graph.y < 0]).isnan()


def test_a_loss_over_no_rows_is_zero():
    batch, _ = one_rank_batch()
    x, nobody = batch.x.requires_grad_(), batch.y < 0
    loss = nn.CrossEntropyLoss()(x[nobody], batch.y[nobody]) + nn.MSELoss()(x[nobody], x[nobody].detach() + 1)
    loss.backward()
    assert loss == 0
    assert not whole(x.grad).any()


def test_function_transforms_are_refused_by_name():
    batch, _ = one_rank_batch()
    with pytest.raises(RuntimeError, match=r"torch\.func"):
        torch.func.vmap(torch.dot)(batch.x, batch.x)
    with pytest.raises(RuntimeError, match=r"torch\.func"):
        torch.func.grad(lambda scale: (batch.x * scale).relu().sum())(torch.ones(()))
    for transform in (torch.func.grad, torch.func.jacrev, torch.func.jacfwd, torch.func.functionalize):
        with pytest.raises(RuntimeError, match=r"torch\.func"):
            transform(torch.sum)(batch.x)
    assert torch.func.vmap(torch.func.grad(torch.sum))(torch.zeros(2, 3)).eq(1).all()


@pytest.mark.parametrize("index", [67, -68])
def test_an_index_out_of_range_is_named(index):
    batch, _ = one_rank_batch()
    for wrong in (torch.tensor([index]), batch.y * 0 + index):
        with pytest.raises(IndexError, match=f"Index {index} is out of bounds .* 67 rows"):
            batch.x[wrong]


def test_writes_to_a_batch_reach_neither_the_graph_nor_the_next_batch():

    data, grid, layer = graphs.directed(), make_grid((1, 1, 1)), gnn.GCNConv(F, 4)
    sharded, expected = (
        ShardedBatch(graphs.sample_of(data).local_batch(GridRank.of(grid)), grid),
        layer(data.x, data.edge_index, data.edge_weight),
    )
    with adapted(layer):
        for _ in range(2):
            batch = sharded.data()
            assert_close(whole(layer(batch.x, batch.edge_index, batch.edge_weight)), expected)
            batch.x.zero_(), batch.edge_weight.add_(1), batch.edge_index[0].zero_()
            assert_close(
                whole(layer(batch.x + 1, batch.edge_index, batch.edge_weight)),
                layer(*map(whole, (batch.x + 1, batch.edge_index, batch.edge_weight))),
            )
    assert_close(data.to_dict(), graphs.directed().to_dict())


def test_a_second_edge_index_is_not_taken_for_the_first():
    data, layer = graphs.directed(), gnn.SAGEConv(F, 4)
    data.edge_index_back = data.edge_index.flip(0)
    batch = sharded_batch(data, make_grid((1, 1, 1)))
    with adapted(layer):
        assert_close(whole(layer(batch.x, batch.edge_index_back)), layer(data.x, data.edge_index_back))
    batch = next(iter(ScaleGNNDataModule(data, batch_size=30).train_dataloader()))
    with pytest.raises(ValueError, match="`edge_index_back` holds node ids"):
        layer(batch.x, batch.edge_index_back)


@pytest.mark.parametrize("conv", [gnn.GCNConv, gnn.GATConv])
def test_steps_on_the_whole_graph_leave_nothing_behind(conv):
    grid, layer, counts = make_grid((1, 1, 1)), conv(F, 4), []
    sharded = ShardedBatch(graphs.sample_of(graphs.directed()).local_batch(GridRank.of(grid)), grid)
    with adapted(layer):
        for step in range(12):
            grid.memo.next_batch()
            batch = sharded.data()
            layer(batch.x[torch.randperm(67)], batch.edge_index)[:5].sum().backward()
            if step in (7, 11):
                counts.append(sum(type(item) is Layout for item in gc.get_objects()))
    assert counts[1] <= counts[0]
