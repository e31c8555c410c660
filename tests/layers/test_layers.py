"""Layers and models in the many forms in which people use them, against plain PyG."""

import copy
import gc
import pickle

import pytest
import torch
import torch_geometric.nn as gnn
import torch_geometric.transforms as T
from torch import nn
from torch.testing import assert_close
from torch_geometric.nn import models
from torch_geometric.typing import SparseTensor
from torch_geometric.utils import dropout_edge, to_torch_csr_tensor

from lightning_scalegnn import ScaleGNNDataModule
from lightning_scalegnn.batch.sharded_batch import Prepared, Shares
from lightning_scalegnn.graph.in_memory import MemoryGraph
from lightning_scalegnn.layers import catalogue
from lightning_scalegnn.layers.adapt import adapted
from lightning_scalegnn.tensor.fallback import POLICY, GatherError, GatherWarning
from lightning_scalegnn.tensor.layout import Layout
from lightning_scalegnn.tensor.redistribute import whole
from support import graphs
from support.graphs import FEATURES as F
from support.shards import Table, compare, make_grid, sharded_batch


class Doubled(gnn.GCNConv):
    def forward(self, x, edge_index, edge_weight=None):
        return 2 * super().forward(x, edge_index[:, edge_index[0] > 1], None)


class Squared(gnn.GCNConv):
    def message(self, x_j, edge_weight):
        return super().message(x_j, edge_weight).square()


class Differences(gnn.MessagePassing):
    def __init__(self):
        super().__init__(aggr=["max", "sum"])
        self.norm = nn.BatchNorm1d(F)

    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=x, gate=self.edge_updater(edge_index, x=x))

    def edge_update(self, x_i, x_j):
        return self.norm(x_i - x_j).sigmoid()

    def message(self, x_j, gate):
        return gate * x_j


def hooked(layer):
    layer.lin.register_forward_hook(lambda module, inputs, out: out.tanh())
    return layer


def with_message_hook(layer):
    layer.register_message_forward_hook(lambda module, inputs, out: out.relu())
    return layer


def sequential():
    steps = [(gnn.GCNConv(F, 8), "x, e -> a"), nn.ReLU(inplace=True), (gnn.SAGEConv(8, 8), "a, e -> b")]
    return gnn.Sequential("x, e", [*steps, (lambda a, b: [a, b], "a, b -> c"), gnn.JumpingKnowledge("max")])


def sgformer():
    return models.SGFormer(F, 8, 4, trans_num_heads=2, trans_dropout=0, gnn_dropout=0)


def global_polynormer():
    model = models.Polynormer(F, 8, 4, 2, 2, 0, 0, 0, local_attn=True)
    model._global = True
    return model


BACKWARDS = {"flow": "target_to_source"}
# What builds the module, and the source of its call. `fixed` is the batch's edges as an ordinary tensor.
SHARDED = {
    "gcn improved": (lambda: gnn.GCNConv(F, 4, improved=True), "m(x, e), m(x, e, w.detach()), m(x, e, edge_weight=w)"),
    "gcn without loops": (lambda: gnn.GCNConv(F, 14, add_self_loops=False), "m(x, e), m(x, e, w)"),
    "gcn unnormalised": (lambda: gnn.GCNConv(F, 4, normalize=False), "m(x, e), m(x, e, w.view(-1, 1))"),
    "gcn backwards": (lambda: gnn.GCNConv(F, 4, **BACKWARDS), "m(x, e), m(x, e, w), m(x, e.flip(0))"),
    "gcn mean": (lambda: gnn.GCNConv(F, 4, aggr="mean"), "m(x, e, w)"),
    "gcn weights from nodes": (lambda: gnn.GCNConv(F, 4), "m(x, e, (x[e[0]] * x[e[1]]).sum(1).sigmoid())"),
    "gcn ordinary weights": (lambda: gnn.GCNConv(F, 4), "m(x, e, torch.linspace(1, 2, len(w)))"),
    "gcn ordinary edges": (lambda: gnn.GCNConv(F, 4), "m(x, fixed), m(x, fixed, w), m(torch.ones(len(x), 11), e)"),
    "gcn several loops": (lambda: gnn.GCNConv(F, 4), "m(x, torch.cat([e, e], 1), torch.cat([w, 2 * w]).detach())"),
    "gcn no edges": (lambda: gnn.GCNConv(F, 4), "m(x, e[:, :0]), m(x, e[:, w < 0], w[w < 0])"),
    "gcn batched": (lambda: gnn.GCNConv(F, 4), "m(torch.stack([x, x.relu()]), e)"),
    "gcn double": (lambda: gnn.GCNConv(F, 4).double(), "m(x.double(), e), m(x.double(), e, w)"),
    "gcn hooked": (lambda: hooked(gnn.GCNConv(F, 14)), "m(x, e)"),
    "message hook": (lambda: with_message_hook(gnn.GCNConv(F, 4)), "m(x, e)"),
    "lazy": (lambda: nn.ModuleList([gnn.GCNConv(-1, 4), gnn.SAGEConv(-1, 4)]), "[[c(x, e), c(x, e)] for c in m]"),
    "sage options": (lambda: gnn.SAGEConv(F, 4, normalize=True, root_weight=False, bias=False), "m(x, e)"),
    "sage projected": (lambda: gnn.SAGEConv(F, 4, project=True, **BACKWARDS), "m(x, e)"),
    "sage bipartite": (lambda: gnn.SAGEConv(F, 4), "m((x, x[:4]), e[:, e[1] < 4]), m((x, None), e, (len(x), 99))"),
    "sage aggregations": (lambda: gnn.SAGEConv(F, 4, aggr=["min", "var", "softmax"]), "m(x, e), m(x, fixed)"),
    "weighted mean": (lambda: gnn.GraphConv(F, 14, aggr="mean"), "m(x, e, w), m(x, e, w.detach())"),
    "subclass with a forward": (lambda: Doubled(F, 4), "m(x, e)"),
    "subclass with a message": (lambda: Squared(F, 4), "m(x, e, w)"),
    "own layer": (Differences, "m(x, e)"),
    "attention weights": (lambda: gnn.GATConv(F, 4, 2), "m(x, e, return_attention_weights=True)"),
    "sequential": (sequential, "m(x, e)"),
    "GCN": (lambda: models.GCN(F, 8, 3, 4, jk="lstm", norm="graph_norm"), "m(x, e, w)"),
    "GraphSAGE": (lambda: models.GraphSAGE(F, 8, 2, 4, jk="cat", norm="batch_norm"), "m(x, e)"),
    "GIN": (lambda: models.GIN(F, 8, 2, act="gelu"), "m(x, e)"),
    "GAT": (lambda: models.GAT(F, 8, 2, 4, heads=2, v2=True), "m(x, e)"),
    "EdgeCNN": (lambda: models.EdgeCNN(F, 8, 2), "m(x, e)"),
    "PNA": (lambda: models.PNA(F, 8, 2, aggregators=["max"], scalers=["attenuation"], deg=torch.ones(5)), "m(x, e)"),
    "PMLP": (lambda: models.PMLP(F, 8, 4, 2).eval(), "m(x, e)"),
    "GAE": (lambda: models.GAE(gnn.GCNConv(F, 4)), "m.recon_loss(m.encode(x, e), e, e.flip(0))"),
    "DeepGCNLayer": (lambda: models.DeepGCNLayer(gnn.GENConv(F, F), nn.LayerNorm(F), nn.ReLU()), "m(x, e)"),
    "LightGCN": (lambda: models.LightGCN(57, 4, 2), "m(e)"),
    "NeuralFingerprint": (lambda: models.NeuralFingerprint(F, 8, 4, 2), "m(x, e)"),
    "AttentiveFP": (lambda: models.AttentiveFP(F, 8, 4, 3, 2, 1), "m(x, e, b.edge_attr, b.train_mask.long())"),
    "RECT_L": (lambda: models.RECT_L(F, 8), "m(x, e, w)"),
    "SGFormer": (sgformer, "m(x, e, b.y * 0), m(x, e, torch.zeros(len(x), dtype=torch.long))"),
    "Polynormer": (global_polynormer, "m(x, e, b.y * 0)"),
    "MaskLabel": (lambda: models.MaskLabel(5, F), "m(x, b.y, b.train_mask)"),
}
GATHERING = {
    "LabelPropagation": (lambda: models.LabelPropagation(2, 0.9), "m(b.y, e, b.train_mask)"),
    "TorchScript": (lambda: torch.jit.script(nn.Linear(F, 4)), "m(x)"),
    "a C++ operator": (nn.Identity, "torch.ops.aten.cumsum(x, 0)"),
    "sage lstm": (lambda: gnn.SAGEConv(F, 4, aggr="lstm"), "m(x, e[:, e[1].argsort(stable=True)])"),
    "own sparse matrix": (lambda: gnn.GCNConv(F, 4), "m(x, to_csr(e.flip(0), w.detach(), len(x)))"),
    "LINKX": (lambda: models.LINKX(57, F, 8, 4, 2), "m(x, e)"),
    "SGFormer on several graphs": (sgformer, "m(x, e, b.y % 2)"),
    "Set2Set": (lambda: gnn.Set2Set(F, 2), "m(x, b.y * 0)"),
    "TopKPooling": (lambda: gnn.TopKPooling(F), "m(x, e)[:2]"),
}
ADJACENCY = {
    "gcn": (lambda: gnn.GCNConv(F, 4, improved=True), "m(x, b.adj_t), m(x, b.adj_t.to(x.device)), b.num_edges"),
    "sage": (lambda: gnn.SAGEConv(F, 4), "m(x, b.adj_t)"),
    "sage max": (lambda: gnn.SAGEConv(F, 4, aggr="max"), "m(x, b.adj_t)"),
    "gin": (lambda: gnn.GINConv(nn.Linear(F, 4)), "m(x, b.adj_t)"),
    "appnp": (lambda: gnn.APPNP(2, 0.1), "m(x, b.adj_t)"),
    "transformer": (lambda: gnn.TransformerConv(F, 4), "m(x, b.adj_t)"),
    "own layer": (Differences, "m(x, b.adj_t)"),
    "products": (nn.Identity, "b.adj_t @ x, torch.sparse.mm(b.adj_t, x), torch.eye(len(x)).to_sparse() @ x"),
    "gat": (lambda: gnn.GATConv(F, 4), "m(x, b.adj_t)"),
}


def check(grid, case):
    build, call = case
    data = graphs.directed()
    if "adj_t" in call:
        del data.edge_attr
        data = T.ToSparseTensor(layout=torch.sparse_csr)(T.RemoveDuplicatedEdges()(data))
    sample = graphs.sample_of(data, torch.arange(10, 67) % 64, seeds="val_mask")
    fixed = sample.as_ordinary_batch().edge_index

    def apply(module, batch):
        names = {"m": module, "b": batch, "x": batch.x, "e": batch.edge_index, "w": batch.edge_weight, "fixed": fixed}
        return eval(call, names | {"torch": torch, "to_csr": to_torch_csr_tensor})

    return compare(grid, sample, apply, build, ("x",) if "adj_t" in call else ("x", "edge_weight"))


TABLE = Table(SHARDED | GATHERING | {f"adj_t {name}": case for name, case in ADJACENCY.items()}, check)


@pytest.mark.parametrize("name", TABLE.cases)
@pytest.mark.parametrize("axes", [(1, 1, 1), (2, 2, 2)])
def test_module_equals_pyg(name, axes):
    gathered = TABLE.result(name, axes)
    assert name in GATHERING or not gathered, gathered


def one_rank_batch(ids=None):
    sample = graphs.sample_of(graphs.directed(), ids)
    return sharded_batch(sample, make_grid((1, 1, 1))), sample.as_ordinary_batch()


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
    POLICY.strict = True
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


def test_tiers():
    layers = [gnn.GCNConv(F, 4), Doubled(F, 4), Squared(F, 4), gnn.SAGEConv(F, 4, aggr="max"), gnn.GATConv(F, 4)]
    assert [catalogue.tier(layer) for layer in layers] == ["fused", "fused", "general", "general", "fused"]


def test_a_gather_warns_once_with_the_users_line_and_strict_refuses_it():
    batch, _ = one_rank_batch()
    POLICY.warns = True
    with pytest.warns(GatherWarning, match=r"`cumsum` at .*test_layers\.py:\d+ .*\[67, 11\]") as caught:
        results = [batch.x.cumsum(0) for _ in range(3)]
    assert [warning.filename for warning in caught] == [__file__]
    assert type(results[0]) is torch.Tensor
    POLICY.strict = True
    with pytest.raises(GatherError, match="strict=False"):
        batch.x.cumsum(0)
    assert batch.x.numpy().shape == (67, 11)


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


@pytest.mark.parametrize("index", [67, -68])
def test_an_index_out_of_range_is_named(index):
    batch, _ = one_rank_batch()
    for wrong in (torch.tensor([index]), batch.y * 0 + index):
        with pytest.raises(IndexError, match=f"Index {index} is out of bounds .* 67 rows"):
            batch.x[wrong]


def test_writes_to_a_batch_reach_neither_the_graph_nor_the_next_batch():

    data, grid, layer = graphs.directed(), make_grid((1, 1, 1)), gnn.GCNConv(F, 4)
    shares, expected = (
        Shares(Prepared.of(graphs.sample_of(data), grid), grid),
        layer(data.x, data.edge_index, data.edge_weight),
    )
    with adapted(layer):
        for _ in range(2):
            batch = shares.batch()
            assert_close(whole(layer(batch.x, batch.edge_index, batch.edge_weight)), expected)
            batch.x.zero_(), batch.edge_weight.add_(1), batch.edge_index[0].zero_()
            assert_close(
                whole(layer(batch.x + 1, batch.edge_index, batch.edge_weight)),
                layer(*map(whole, (batch.x + 1, batch.edge_index, batch.edge_weight))),
            )
    assert_close(data.to_dict(), graphs.directed().to_dict())


def test_torch_sparse_is_refused_by_name():
    data = graphs.directed()
    data.adj_t = object.__new__(SparseTensor)
    with pytest.raises(TypeError, match=r"torch_sparse.SparseTensor.*ToSparseTensor\(layout"):
        MemoryGraph(data)


def test_a_second_edge_index_is_not_taken_for_the_first():
    data, layer = graphs.directed(), gnn.SAGEConv(F, 4)
    data.edge_index_back = data.edge_index.flip(0)
    batch = sharded_batch(data, make_grid((1, 1, 1)))
    with adapted(layer):
        assert_close(whole(layer(batch.x, batch.edge_index_back)), layer(data.x, data.edge_index_back))
    with pytest.raises(ValueError, match="`edge_index_back` holds node ids"):
        ScaleGNNDataModule(data, batch_size=30)


@pytest.mark.parametrize("conv", [gnn.GCNConv, gnn.GATConv])
def test_steps_on_the_whole_graph_leave_nothing_behind(conv):
    grid, layer, counts = make_grid((1, 1, 1)), conv(F, 4), []
    shares = Shares(Prepared.of(graphs.sample_of(graphs.directed()), grid), grid)
    with adapted(layer):
        for step in range(12):
            grid.memo.next_batch()
            batch = shares.batch()
            layer(batch.x[torch.randperm(67)], batch.edge_index)[:5].sum().backward()
            if step in (7, 11):
                counts.append(sum(type(item) is Layout for item in gc.get_objects()))
    assert counts[1] <= counts[0]
