"""Layers with messages of their own, and models that gather and scatter by hand."""

import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn
from torch_geometric.nn import aggr
from torch_geometric.utils import add_self_loops, scatter, softmax

from support import graphs
from support.graphs import EDGE_FEATURES, FEATURES
from support.shards import Cases, compare

WIDTH = 12
NAMES = {"torch": torch, "F": F, "scatter": scatter, "softmax": softmax, "add_self_loops": add_self_loops}


class Own(gnn.MessagePassing):
    """`message` and `update` are expressions."""

    def __init__(self, message, aggr="sum", update="out", **options):
        super().__init__(aggr, **{"node_dim": 0} | options)
        self.code, self.first, self.of_edges = (message, update), nn.Linear(FEATURES, WIDTH), mlp(EDGE_FEATURES)
        self.mlp, self.lin, self.norm = mlp(2 * WIDTH + EDGE_FEATURES), nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)
        self.p, self.kept = nn.Parameter(torch.randn(3, 4) / 2), []

    def forward(self, x, edge_index, edge_attr, targets=None):
        x = self.first(x).relu()  # Its zeros make ties.
        return self.propagate(edge_index, x=x if targets is None else (x, x[targets]), e=edge_attr)

    def message(self, x_i, x_j, e, index, size_i):
        return eval(self.code[0], NAMES | locals())

    def update(self, out):
        return eval(self.code[1], NAMES | locals())


def mlp(inputs):
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.ReLU(inplace=True), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH))


class ByHand(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.mlp = nn.Linear(FEATURES, WIDTH), mlp(2 * WIDTH + EDGE_FEATURES)

    def forward(self, x, edge_index, edge_attr):
        (senders, receivers), h = edge_index, self.first(x)
        for _ in range(2):
            h = h + scatter(self.mlp(torch.cat([edge_attr, h[senders], h[receivers]], -1)), receivers, 0, len(h))
        return h


class Processor(ByHand):
    """Its edges have a state, which is needed whole."""

    def __init__(self):
        super().__init__()
        self.encoder, self.mlp = mlp(EDGE_FEATURES), mlp(3 * WIDTH)

    def forward(self, x, edge_index, edge_attr):
        (senders, receivers), h, e = edge_index, self.first(x), self.encoder(edge_attr)
        for _ in range(3):
            e = e + self.mlp(torch.cat([e, h[senders], h[receivers]], -1))
            h = h + torch.zeros_like(h).index_add_(0, receivers, e).tanh()
        return h, e


def own(*args, call="m(x, e, a)", **options):
    return lambda: Own(*args, **options), call


def after_linear(make, call="m[1](m[0](x), e)"):
    return lambda: nn.ModuleList([nn.Linear(FEATURES, WIDTH), make()]), call


MLP = "self.mlp(torch.cat([x_i, x_j, e], -1))"
HEADS = "(x_j.view(-1, 3, 4) * softmax((x_i * x_j).view(-1, 3, 4).sum(-1), index, None, size_i).unsqueeze(-1))"
PNA = {"aggregators": ["mean", "min", "max", "std"], "scalers": ["identity", "amplification"], "deg": torch.arange(9)}

# No tensor of edges x features is ever whole.
IN_CHUNKS = {
    **{name: own(MLP, name) for name in ("sum", "mean", "max", "min", "var")},
    "several at once": own(MLP, ["sum", "mean", "max", "min", "var"]),
    "a ReLU that ends a sum": own("(x_j + self.of_edges(e)).relu()", "mean"),
    "a ReLU of zeros": own("F.relu(x_j + -x_i, inplace=True)"),
    "a ReLU that two reductions share": own("(x_j + self.of_edges(e)).relu()", ["sum", "max"]),
    "a ReLU between linear layers": own("self.lin(self.mlp[0](torch.cat([x_i, x_j, e], -1)).relu())", "mean"),
    "a ReLU of one linear layer": own("self.lin(x_j).relu()"),
    "ties": own("x_j * (x_i > 0.1)", ["max", "min"]),
    "variance without a gradient for the squares": own(MLP, ["sum", aggr.VarAggregation(semi_grad=True)]),
    "a softmax for each feature": own(MLP, "softmax", aggr_kwargs={"learn": True}),
    "a softmax for each head": own(HEADS),
    "a power mean": own("x_j + x_i + 0.1", "powermean", aggr_kwargs={"p": 2.0}),
    "a norm in update": own(MLP, update="self.norm(out)"),
    "columns": own("torch.stack([x_j[:, :4] * x_i[..., 4:8], (x_j - x_i).chunk(3, -1)[2]], 1) * self.p[:2]"),
    "a matrix for each edge": own(
        "(x_j.view(-1, 3, 4) @ self.of_edges(e).view(-1, 4, 3)).flatten(1) @ self.lin.weight[:9]"
    ),
    "distances": own("x_j * torch.exp(-(x_i - x_j + 0.1).norm(dim=-1, keepdim=True))"),
    "a detached end": own("torch.where(x_j > 0.2, x_j.detach(), 2 * x_i.detach()) * self.of_edges(e)"),
    "to the sources": own(MLP, "max", flow="target_to_source"),
    "ordinary edges": own(MLP, "mean", call="m(x, torch.tensor(e.tolist()), a)"),
    "unsorted edges": own(MLP, "max", call="m(x, *add_self_loops(e, a, 1.0, len(x)))"),
    "two layers and a write": after_linear(
        lambda: gnn.EdgeConv(mlp(2 * WIDTH)), "m[1]((h := m[0](x)).add_(m[1](h, e)), e)"
    ),
    "GINEConv": after_linear(lambda: gnn.GINEConv(mlp(WIDTH), edge_dim=EDGE_FEATURES), "m[1](m[0](x), e, a)"),
    "PNAConv": after_linear(lambda: gnn.PNAConv(WIDTH, WIDTH, towers=2, **PNA)),
    "a weight for each relation": after_linear(lambda: gnn.FastRGCNConv(WIDTH, WIDTH, 2), "m[1](m[0](x), e, e[0] % 2)"),
    "RGATConv": after_linear(lambda: gnn.RGATConv(WIDTH, WIDTH, 2), "m[1](m[0](x), e, e[0] % 2)"),
    "a batch of states": after_linear(
        lambda: gnn.EdgeConv(mlp(2 * WIDTH), "mean"), "m[1](torch.stack([h := m[0](x), h.tanh()]), e)"
    ),
    "a batch by hand": after_linear(
        lambda: mlp(2 * WIDTH),
        "(h := m[0](torch.stack([x, x * x]))), "
        "scatter(m[1](torch.cat([h[:, e[0]], h[:, e[1]]], 2)).mul_(2)[..., :5], e[1], 1, len(x), 'max')",
    ),
    "by hand": (ByHand, "m(x, e, a)"),
    "fused max": after_linear(lambda: gnn.SAGEConv(WIDTH, 4, aggr="max"), "m[1](m[0](x).relu(), e)"),
    "fused min": after_linear(lambda: gnn.SimpleConv("min"), "m[1](m[0](x).round(), e)"),
    "fused max, backwards": after_linear(lambda: gnn.SimpleConv("max", flow="target_to_source")),
    "fused max of a batch": after_linear(lambda: gnn.SimpleConv("max"), "m[1](torch.stack([m[0](x)] * 2).relu(), e)"),
    "fused max and a write": after_linear(lambda: gnn.SimpleConv("max"), "(h := m[0](x)).add_(m[1](h, e))"),
}
WHOLE = {
    "a batch norm": own(f"self.norm({MLP} * x_j)"),
    "a softmax over all edges": own(f"{MLP}.softmax(0)"),
    "a mean over all edges": own("x_j - x_j.mean(0)"),
    "a stored tensor": own(
        f"self.kept.append({MLP}) or self.kept[-1] * x_j",
        call="(out := m(x, e, a)), torch.autograd.grad(out.square().sum(), m.kept, retain_graph=True), len(m.kept)",
    ),
    "a write through a view": own(f"[h := {MLP}, h.view(-1, 3, 4)[:, 0].mul_(2)][0]"),
    "a write to a view's base": own(f"[(h := {MLP}).view(-1, 3, 4), h.relu_()][0]"),
    "an update that returns nothing": own(MLP, update="self.kept.append(out)", call="m(x, e, a) is None, m.kept"),
    "a product": own(f"{MLP}.tanh()", "mul"),
    "few targets": own(MLP, "mean", call="m(x, e[:, (kept := e[1] < 9)], a[kept], slice(9))"),
    "second derivatives": own(
        f"{MLP}.tanh()",
        ["sum", "max"],
        call="torch.autograd.grad(m(x, e, a).square().sum(), [x, a], create_graph=True)",
    ),
    "second derivatives of a ReLU's sum": own(
        "(x_j * x_j + self.of_edges(e)).relu()",
        call="torch.autograd.grad(m(x, e, a).square().sum(), [x, a], create_graph=True)",
    ),
    "second derivatives of a fused max": after_linear(
        lambda: gnn.SimpleConv("max"),
        "torch.autograd.grad(m[1](m[0](x).relu(), e).square().sum(), x, create_graph=True)",
    ),
    "a maximum of weighted rows": after_linear(lambda: gnn.SimpleConv("max"), "m[1](x, e, b.edge_weight)"),
    "infinities": after_linear(
        lambda: gnn.SimpleConv("max"),
        "m[1](x.detach().masked_fill(x < 0, -torch.inf).masked_fill(x > 3, torch.nan), e)",
    ),
    "edges with a state": (Processor, "m(x, e, a)"),
}


def applying(call):
    return lambda m, b: eval(call, NAMES | {"m": m, "b": b, "x": b.x, "e": b.edge_index, "a": b.edge_attr})


def check(grid, case, data=None):
    build, call = case
    return compare(grid, graphs.sample_of(data or graphs.directed()), applying(call), build, ("x", "edge_attr"))


CASES = Cases(IN_CHUNKS | WHOLE, check)
