"""Attention layers on the fused tier, against plain PyG."""

from unittest import mock

import pytest
import torch
import torch_geometric.nn as gnn
import torch_geometric.transforms as T
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_geometric import EdgeIndex
from torch_geometric.data import Data

from lightning_scalegnn.layers.adapt import adapted
from lightning_scalegnn.ops import attention
from lightning_scalegnn.strategy.batches import made_whole
from lightning_scalegnn.utils.randomness import STREAM
from support import graphs
from support.graphs import EDGE_FEATURES as D
from support.graphs import FEATURES as F
from support.shards import Table, compare, on_ranks, sharded_batch

GAT, V2, DOT = LAYERS = gnn.GATConv, gnn.GATv2Conv, gnn.TransformerConv
WEIGHTS = "return_attention_weights=True"


class Sharper(GAT):
    def message(self, x_j, alpha):
        return super().message(x_j, alpha.square())


def hooked(layer):
    layer.register_edge_update_forward_hook(lambda module, inputs, out: out.sqrt())
    return layer


def changed(layer, **attributes):
    for name, value in attributes.items():
        setattr(layer, name, value)
    return layer


def penalised(out, x):
    """The gradient, which is then differentiated again."""
    return torch.autograd.grad(out.square().sum(), x, create_graph=True)[0]


FUSED = {
    "gat": (lambda: GAT(F, 4, 3), "m(x, e), m(x, e, a), m(x, fixed), m(x, e.flip(0)), m(x, e[:, :0])"),
    "gat options": (lambda: GAT(F, 5, 2, False, 0.05, residual=True), "m(x, e), m(torch.ones(len(x), 11), e)"),
    "gat written to": (lambda: GAT(F, 4, 2, bias=False, add_self_loops=False), "m(x, e).relu_()"),
    "gat features": (lambda: GAT(F, 4, 2, edge_dim=D), "m(x, e, a), m(x, e, b.edge_attr.tanh()), m(x, e)"),
    "gat own features": (lambda: GAT(F, 4, 2, edge_dim=1, fill_value=0.5), "m(x, e, b.edge_weight)"),
    "gat two inputs": (lambda: GAT((F, 4), 4, 2), "m((x, x[:, :4]), e), m((x, x[:4, :4]), e[:, e[1] < 4])"),
    "gat no targets": (lambda: GAT(F, 4, 2), "m((x, None), e), m((x, None), e, size=(len(x), 99))"),
    "gat lazy": (lambda: GAT(-1, 4, 2), "m(x, e), m(x, e)"),
    "gat weights": (lambda: GAT(F, 4, 3, edge_dim=D), f"m(x, e, a, {WEIGHTS}), m(x, fixed, {WEIGHTS})"),
    "gat adj_t": (lambda: GAT(F, 4, 2), "m(x, b.adj_t)"),
    "gatv2": (lambda: V2(F, 4, 3, residual=True), f"m(x, e), m(x, e, {WEIGHTS}), m((x, x[:4]), e[:, e[1] < 4])"),
    "gatv2 shared": (lambda: V2(F, 1, 3, share_weights=True, concat=False), "m(x, e), m((x, x.relu()), e)"),
    "gatv2 features": (lambda: V2(F, 20, 2, edge_dim=D, fill_value="max"), "m(x, e, a)"),
    "gatv2 double": (lambda: V2(F, 4, 2, edge_dim=D).double(), "m(x.double(), e, a.double())"),
    "dot": (lambda: DOT(F, 4, 4, beta=True), f"m(x, e), m(x, e, {WEIGHTS}), m(x, e, return_attention_weights=False)"),
    "dot one head": (lambda: DOT(F, 6, root_weight=False, bias=False), "m(x, e).mul_(2)"),
    "dot features": (lambda: DOT(F, 4, 2, False, edge_dim=D), f"m(x, e, a), m(x, fixed, a, {WEIGHTS})"),
    "dot has no loops": (lambda: changed(DOT(F, 4, 2), add_self_loops=True), "m(x, e)"),
    "dot adj_t": (lambda: DOT(F, 4, 2), "m(x, b.adj_t)"),
    "dot checkpointed": (lambda: DOT(F, 4, 2), "checkpoint(m, x, e, use_reentrant=False)"),
    "dot twice differentiated": (lambda: DOT(F, 4, 2, edge_dim=D), "penalised(m(x, e, a), x)"),
}
GENERAL = {
    "another aggregation": (lambda: GAT(F, 4, 2, aggr="mean"), "m(x, e)"),
    "another flow": (lambda: DOT(F, 4, 2, flow="target_to_source"), "m(x, e)"),
    "own message": (lambda: Sharper(F, 4, 2), "m(x, e)"),
    "hook": (lambda: hooked(V2(F, 4, 2)), "m(x, e)"),
    "sizes on the edges": (
        lambda: GAT(F, 4, 2, add_self_loops=False),
        "m((x, None), EdgeIndex(fixed, sparse_size=(len(x), 99)))",
    ),
    "projection with a bias": (lambda: changed(DOT(F, 4, 2, edge_dim=D), lin_edge=gnn.Linear(D, 8)), "m(x, e, a)"),
    "features without a projection": (lambda: DOT(F, 3), "m(x, e, a[:, None])"),
}


def check(grid, case, graph):
    build, call = case
    data = {"directed": graphs.directed, "sparse": lambda: graphs.directed(90, 60), "tiny": graphs.tiny}[graph]()
    if "adj_t" in call:
        del data.edge_attr
        data = T.ToSparseTensor(layout=torch.sparse_csr)(T.RemoveDuplicatedEdges()(data))
    sample = (
        graphs.sample_of(data, torch.arange(10, 67) % 64, seeds="val_mask")
        if graph == "directed"
        else graphs.sample_of(data)
    )
    fixed = sample.as_ordinary_batch().edge_index

    def apply(module, batch):
        names = {"m": module, "b": batch, "x": batch.x, "e": batch.edge_index, "a": batch.edge_attr, "fixed": fixed}
        return eval(
            call, names | {"torch": torch, "checkpoint": checkpoint, "penalised": penalised, "EdgeIndex": EdgeIndex}
        )

    with mock.patch.object(attention, "attend", wraps=attention.attend) as attend:
        gathered = compare(grid, sample, apply, build, ("x",) if "adj_t" in call else ("x", "edge_attr"))
    return attend.call_count, gathered


TABLE = Table(FUSED | GENERAL, check)


@pytest.mark.parametrize("name", TABLE.cases)
@pytest.mark.parametrize(
    ("axes", "graph"),
    [
        ((1, 1, 1), "directed"),
        ((2, 2, 2), "directed"),
        ((2, 2, 1), "sparse"),  # Only the rows that a block names travel.
        pytest.param((1, 1, 3), "directed", marks=pytest.mark.long),
        pytest.param((1, 3, 1), "directed", marks=pytest.mark.long),
        pytest.param((2, 2, 2), "tiny", marks=pytest.mark.long),
    ],
)
def test_layer_equals_pyg(name, axes, graph):
    fused_calls, gathered = TABLE.result(name, axes, graph)
    assert not gathered
    assert (
        fused_calls >= TABLE.cases[name][1].count("m(") + (name == "dot checkpointed")
        if name in FUSED
        else not fused_calls
    )


def with_dropout(grid, kind):
    """On the fused tier, without and with the weights, and on the general tier."""
    torch.manual_seed(0)
    layer, results = kind(F, 4, 3, dropout=0.4, edge_dim=D), []
    for tier, weights in (("fused", None), ("fused", True), ("general", True)):
        if tier == "general":
            layer.register_message_forward_hook(lambda *_: None)
        batch = sharded_batch(graphs.sample_of(graphs.directed(), torch.arange(50)), grid)
        STREAM.start_batch((0,))
        with adapted(layer):
            result = layer(
                batch.x.requires_grad_(), batch.edge_index, batch.edge_attr, return_attention_weights=weights
            )
        out = result[0] if weights else result
        results.append(
            made_whole([out, *torch.autograd.grad(out.square().sum(), batch.x), result[1] if weights else 0])
        )
    return results


@pytest.mark.parametrize("kind", LAYERS)
def test_dropout_is_the_same_on_every_grid_and_tier(kind):
    [(plain, with_weights, general)] = on_ranks((1, 1, 1), with_dropout, kind)
    assert_close(plain[:2], general[:2], rtol=1e-4, atol=1e-4)
    assert_close(with_weights, general, rtol=1e-4, atol=1e-4)
    assert kind is DOT or 0.3 < (general[2][1] == 0).float().mean() < 0.5
    assert_close(on_ranks((2, 2, 2), with_dropout, kind)[0], [plain, with_weights, general], rtol=1e-4, atol=1e-4)


def kept_and_sent(grid, kind, nodes=400, width=32):
    """The values that backward keeps, in units of this rank's rows; the bytes that it sends; and the result."""
    torch.manual_seed(0)
    data = Data(x=torch.randn(nodes, width), edge_index=torch.randint(nodes, (2, 50 * nodes)))
    layer, batch, kept = kind(width, width // 4, 4), sharded_batch(data, grid), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.numel()
        return tensor

    with adapted(layer), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        out = layer(batch.x, batch.edge_index)
        out.square().sum().backward()
    sent = sum(grid.world.ledger.bytes_sent[axis] for axis in "xyz")
    return sum(kept.values()) / batch.x.local.numel(), sent, made_whole(out.detach())


@pytest.mark.parametrize("kind", LAYERS)
def test_a_rank_keeps_only_its_share_for_backward(kind):
    assert all(kept < 10 for kept, *_ in on_ranks((2, 2, 2), kept_and_sent, kind))


def test_bf16_on_the_wire_about_halves_the_bytes():
    (_, full, exact), *_ = on_ranks((2, 2, 2), kept_and_sent, DOT)
    (_, half, rounded), *_ = on_ranks((2, 2, 2), kept_and_sent, DOT, wire_dtype=torch.bfloat16)
    assert half < 0.56 * full
    assert rounded.dtype == torch.float32
    assert_close(rounded, exact, rtol=0.02, atol=0.02)


def under_autocast(grid, kind):
    torch.manual_seed(0)
    data, layer = graphs.directed(), kind(F, 4, 2, edge_dim=D)
    with torch.autocast("cpu"):
        expected = layer(data.x, data.edge_index, data.edge_attr)
        with adapted(layer):
            batch = sharded_batch(data, grid)
            out = layer(batch.x, batch.edge_index, batch.edge_attr)
    out.float().sum().backward()
    assert_close(made_whole(out), expected, rtol=0.05, atol=0.05)


@pytest.mark.parametrize("kind", LAYERS)
def test_autocast_gives_pygs_dtype_and_values(kind):
    on_ranks((1, 2, 2), under_autocast, kind)
