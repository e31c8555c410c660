"""A second derivative leaves the same weights without a gradient as in PyG. Adam tells `None` from zeros."""

import pytest
import torch
import torch_geometric.nn as gnn
from torch import nn

from support import graphs
from support.cases.messages import HEADS, IN_CHUNKS, MLP, WIDTH, Own, after_linear, check, mlp, own
from support.graphs import FEATURES
from support.marks import long
from support.shards import Cases, on_ranks


class Halve(torch.autograd.Function):
    """If backward comes here without a gradient, torch makes one of zeros."""

    @staticmethod
    def forward(ctx, rows):
        return rows / 2

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


class Halved(nn.Linear):
    def forward(self, rows):
        return Halve.apply(super().forward(rows))


class Stop(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows):
        return rows.clone()

    @staticmethod
    def backward(ctx, grad):
        return None


class Stopped(nn.Module):
    """Backward reaches the layer, but with no gradient."""

    def __init__(self, layer):
        super().__init__()
        self.first, self.layer = nn.Linear(FEATURES, WIDTH), layer

    def forward(self, x, *graph):
        return Stop.apply(self.layer(self.first(x).relu(), *graph)) * x[:, :1]


def stopped(make, call="m(x, e)"):
    return lambda: Stopped(make()), call


def forces(case, of="x"):
    """The energy is linear in the result, so the last bias does not enter its gradient."""
    build, call = case
    return build, f"torch.autograd.grad(({call}).sum(), {of}, create_graph=True)"


def dense(*layers):
    return forces((lambda: nn.Sequential(nn.Linear(FEATURES, WIDTH), *(make() for make in layers)), "m(x)"))


def square():
    return nn.Linear(WIDTH, WIDTH)


FEW = {
    "an MLP": forces(own(MLP)),
    "a term that the gradient does not depend on": forces(own("x_j + self.of_edges(e).tanh()"), "a"),
    "a filter": forces(own("self.lin(x_j * self.of_edges(e).sin())", "mean"), "a"),
    "one of two gradients": (
        lambda: Own("self.lin(x_j).tanh() + self.of_edges(e).tanh()"),
        "torch.autograd.grad(m(x, e, a).sum(), [x, a], create_graph=True)[1]",
    ),
    "a ReLU, whose second derivative is zeros": forces(own("self.lin((x_j + self.of_edges(e)).relu())")),
    "after a function of the user's": forces(
        (
            lambda: nn.ModuleList([Halved(FEATURES, WIDTH), mlp(3)]),
            "scatter(m[0](x)[e[0]] + m[1](a).tanh(), e[1], 0, len(x))",
        ),
        "a",
    ),
    "a third derivative": forces((own("self.lin(x_j.sin())")[0], forces(own(""))[1] + "[0]")),
    "linear layers": dense(square),
    "an activation": dense(nn.SiLU, square),
    "a ReLU": dense(nn.ReLU, square),
    "a norm at the end": dense(nn.Tanh, square, lambda: nn.LayerNorm(WIDTH)),
    "GCNConv": forces(after_linear(lambda: gnn.GCNConv(WIDTH, 20))),
    "GATConv": forces(after_linear(lambda: gnn.GATConv(WIDTH, 4, 2))),
    "a norm over two dims": dense(lambda: nn.Unflatten(1, (3, 4)), lambda: nn.LayerNorm((3, 4))),
    "a gradient that is stopped": stopped(lambda: gnn.GCNConv(WIDTH, 20)),
    "stopped messages": stopped(lambda: gnn.EdgeConv(mlp(2 * WIDTH))),
}
MORE = {
    "stopped attention": stopped(lambda: gnn.GATConv(WIDTH, 4, 2)),
    "a stopped maximum": stopped(lambda: gnn.SAGEConv(WIDTH, 4, aggr="max")),
    "a stopped batch norm": stopped(lambda: nn.BatchNorm1d(WIDTH), "m(x)"),
    "stopped edge weights": stopped(lambda: gnn.GCNConv(WIDTH, 4), "m(x, e, a[:, 0].exp())"),
    "a weight's gradient": forces(after_linear(lambda: gnn.GCNConv(WIDTH, 20)), "m[1].lin.weight"),
    "only the weights of attention": after_linear(
        lambda: gnn.TransformerConv(WIDTH, 4, 2), "m[1](m[0](x), e, return_attention_weights=True)[1][1]"
    ),
    "a softmax": forces(own(HEADS)),
    "a leaky ReLU": dense(nn.LeakyReLU, square),
    "a norm and a ReLU": dense(lambda: nn.LayerNorm(WIDTH), nn.ReLU, square),
    "a batch norm": dense(lambda: nn.BatchNorm1d(WIDTH), square),
    "SAGEConv": forces(after_linear(lambda: gnn.SAGEConv(WIDTH, 4))),
    "GATv2Conv": forces(after_linear(lambda: gnn.GATv2Conv(WIDTH, 4, 2))),
    "TransformerConv": forces(after_linear(lambda: gnn.TransformerConv(WIDTH, 4, 2))),
    "edge weights": forces(after_linear(lambda: gnn.GraphConv(WIDTH, 4), "m[1](m[0](x), e, a[:, 0].tanh())"), "a"),
    "weighted rows": forces(after_linear(lambda: gnn.GCNConv(WIDTH, 20), "m[1](m[0](x), e, a[:, 0].exp())")),
    **{
        f"messages: {name}": forces(case)
        for name, case in IN_CHUNKS.items()
        if name not in ("a batch by hand", "a detached end")
    },
}
CASES = Cases(FEW | MORE, check)


@pytest.mark.parametrize("name", [*FEW, *long(*MORE)])
@pytest.mark.parametrize(
    "setting", [((1, 1, 1), None), ((2, 1, 1), None), ((1, 1, 1), 40_000), *long(((2, 1, 1), 40_000))], ids=str
)
def test_the_same_weights_get_no_gradient(name, setting):
    axes, budget = setting
    assert not CASES.result(name, axes, budget=budget)


@pytest.mark.parametrize("name", ["an MLP", "a filter", "a ReLU, whose second derivative is zeros"])
def test_ranks_without_edges_agree_on_which_weights_those_are(name):
    data = graphs.tiny()
    data.edge_index = torch.tensor([[0, 1, 2, 3, 4, 5] * 40, [2] * 240])
    data.edge_attr = torch.randn(240, 3, generator=torch.Generator().manual_seed(0))
    del data.edge_weight
    assert not any(on_ranks((2, 1, 1), check, CASES[name], data))
