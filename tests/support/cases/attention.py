"""Attention layers in the forms that the fused tier takes, and in some that it leaves to the general tier."""

from unittest import mock

import torch
import torch_geometric.nn as gnn
import torch_geometric.transforms as T
from torch.utils.checkpoint import checkpoint
from torch_geometric import EdgeIndex

from lightning_scalegnn.ops import attention
from support import graphs
from support.graphs import EDGE_FEATURES as D
from support.graphs import FEATURES as F
from support.shards import Cases, compare, plain_batch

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
    fixed = plain_batch(sample).to(grid.device).edge_index

    def apply(module, batch):
        names = {"m": module, "b": batch, "x": batch.x, "e": batch.edge_index, "a": batch.edge_attr, "fixed": fixed}
        return eval(
            call, names | {"torch": torch, "checkpoint": checkpoint, "penalised": penalised, "EdgeIndex": EdgeIndex}
        )

    with mock.patch.object(attention, "attend", wraps=attention.attend) as attend:
        gathered = compare(grid, sample, apply, build, ("x",) if "adj_t" in call else ("x", "edge_attr"))
    return attend.call_count, gathered


CASES = Cases(FUSED | GENERAL, check)
