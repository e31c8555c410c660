"""On one rank, an unchanged module that reads the seeds gets PyG's numbers from fewer rows."""

from functools import partial
from unittest import mock

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn

import scalegnn_kernels
from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNStrategy
from support import graphs, simulated_ranks
from support.graphs import CLASSES, EDGE_FEATURES, FEATURES
from support.marks import long, needs_triton
from support.neighbourhoods import Linked, Seeds, TypedSeeds, timed, timed_shop, typed_convs, typed_sage
from support.training import HIDDEN, QUIET, Residual, assert_same

LOADING = {"batch_size": 4, "num_neighbors": [3, 3]}
PAIRS = {"edge_batch_size": 2, "neg_amount": 2}
WEIGHTED, FEATURED = ("x", "edge_index", "edge_weight"), ("x", "edge_index", "edge_attr")


class Between(nn.Module):
    """Two layers with `step` between them."""

    def __init__(self, step, width=HIDDEN):
        super().__init__()
        self.first, self.second = gnn.SAGEConv(FEATURES, HIDDEN), gnn.SAGEConv(width, CLASSES)
        self.step, self.scale = step, nn.Parameter(torch.rand(HIDDEN))

    def forward(self, x, edge_index):
        return self.second(self.step(self, self.first(x, edge_index)), edge_index)


class ByHand(Seeds):
    def forward(self, batch):
        hops = {f"num_sampled_{kind}_per_hop": batch[f"num_sampled_{kind}"] for kind in ("nodes", "edges")}
        return self.net(batch.x, batch.edge_index, **hops)


class Afterwards(Seeds):
    """`later(hidden, out, loss)` looks at what was trimmed, and returns the loss."""

    def __init__(self, later):
        super().__init__(Between(lambda net, h: vars(net).setdefault("kept", h.tanh())))
        self.later = later

    def training_step(self, batch, _):
        out = self(batch)
        loss = F.cross_entropy(out[: batch.batch_size], batch.y[: batch.batch_size])
        self.losses.append((loss := self.later(vars(self.net).pop("kept"), out, loss)).item())
        return loss


def between(step, width=HIDDEN):
    return lambda: Seeds(Between(step, width))


def residual(conv, inputs=("x", "edge_index"), norm=nn.LayerNorm, **options):
    return lambda: Seeds(Residual(partial(conv, **options), norm), inputs)


def basic(model, layers=2, **options):
    return lambda: Seeds(model(FEATURES, 8, layers, CLASSES, **options))


TRIMMED = {
    "sage": basic(gnn.GraphSAGE),
    "more layers than hops": basic(gnn.GraphSAGE, 3),
    "jumping knowledge": basic(gnn.GraphSAGE, jk="cat", act="prelu"),
    "normalised sage": residual(gnn.SAGEConv, normalize=True),
    "gcn": residual(gnn.GCNConv),
    "weighted gcn": residual(gnn.GCNConv, WEIGHTED),
    "graph conv": residual(gnn.GraphConv, WEIGHTED),
    "max": basic(gnn.GraphSAGE, aggr="max"),
    "gin": basic(gnn.GIN, train_eps=True),
    "gat": basic(gnn.GAT, heads=2),
    "gat with edges": residual(gnn.GATConv, FEATURED, edge_dim=EDGE_FEATURES, residual=True),
    "gatv2": basic(gnn.GAT, heads=2, v2=True, add_self_loops=False),
    "transformer": residual(gnn.TransformerConv, FEATURED, edge_dim=EDGE_FEATURES, heads=2, concat=False, beta=True),
    "arithmetic": between(lambda net, h: (2 * h - net.scale).abs().sqrt() / (1 + h**2).sum(1, keepdim=True)),
    "joined": between(lambda _, h: torch.cat([h, torch.stack([h, -h.exp()], 2).amax(-1)], 1), 2 * HIDDEN),
    "in place": between(lambda _, h: h.relu_()),
    "by hand": lambda: ByHand(gnn.GraphSAGE(FEATURES, 8, 2, CLASSES)),
    "attention by hand": lambda: ByHand(gnn.GAT(FEATURES, 8, 2, CLASSES)),
}
TYPED = {
    "to_hetero": lambda: TypedSeeds(typed_sage()),
    "to_hetero, mean": lambda: TypedSeeds(typed_sage("mean")),
    "to_hetero, max": lambda: TypedSeeds(typed_sage("max")),
    "HeteroConv": TypedSeeds,
    "HeteroConv of attention": lambda: TypedSeeds(typed_convs(gnn.GATConv, "mean", add_self_loops=False)),
}
# These read all rows somewhere.
WHOLE = {
    "batch norm": residual(gnn.SAGEConv, norm=nn.BatchNorm1d),
    "centred": between(lambda _, h: h - h.mean(0)),
    "written rows": between(lambda _, h: h.index_fill_(0, torch.tensor([1, 7], device=h.device), 0)),
    "backwards": residual(gnn.GCNConv, flow="target_to_source"),
    "all rows afterwards": lambda: Afterwards(lambda h, out, loss: loss + out.square().mean() + h.mean()),
    "more rows afterwards": lambda: Afterwards(
        lambda h, out, loss: loss + out[:6].mean() + h[:2].mean() + out[:7].std()
    ),
    "a gradient afterwards": lambda: Afterwards(
        lambda h, _, loss: loss + torch.autograd.grad(loss, h, create_graph=True)[0].square().sum()
    ),
    "a write afterwards": lambda: Afterwards(lambda h, out, loss: loss + out.detach().mul_(2)[:2].mean()),
}
CASES = {name: (build, graphs.directed, {}) for name, build in (TRIMMED | WHOLE).items()}
CASES |= {name: (build, graphs.shop, {}) for name, build in TYPED.items()}
CASES |= {
    "pairs": (Linked, timed, PAIRS | {"neg_sampling": "binary"}),
    "typed triplets in time": (
        partial(Linked, True),
        timed_shop,
        PAIRS | {"neg_sampling": "triplet", "time_attr": "edge_time"},
    ),
}


def fit(name, strategy, accelerator="cpu", is_users_loader=False, **options):
    """What a user sees; and for each step, the batch's nodes and the fewest rows that a linear layer got."""
    (build, graph, loading), rows = CASES[name], []
    torch.manual_seed(0)
    module, data, plain = build(), graph(), scalegnn_kernels.linear
    if options.get("precision") == "64-true":
        data = data.apply(lambda value: value.double() if value.is_floating_point() else value)
    if name.startswith("to_hetero"):
        module(data)
    loader = ScaleGNNDataModule(data, **LOADING | loading).train_dataloader()
    options = QUIET | options | {"accelerator": accelerator, "max_steps": 3, "limit_val_batches": 0, "devices": 1}
    note = L.pytorch.callbacks.LambdaCallback(on_train_batch_start=lambda *_: rows.append([]))
    with mock.patch.object(scalegnn_kernels, "linear", lambda x, *rest: rows[-1].append(len(x)) or plain(x, *rest)):
        L.Trainer(**options, strategy=strategy, callbacks=note).fit(
            module, iter(list(loader)) if is_users_loader else loader
        )
    return {"losses": module.losses, "weights": module.state_dict()}, rows


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_users_loader", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_results_are_pygs_and_no_layer_computes_more_rows_than_it_must(name, is_users_loader):
    got, rows = fit(name, ScaleGNNStrategy(strict=True), is_users_loader=is_users_loader)
    assert_same([got], fit(name, "auto")[0])
    _, graph, loading = CASES[name]
    for batch, seen in zip(ScaleGNNDataModule(graph(), **LOADING | loading).train_dataloader(), rows, strict=False):
        inner = max(sum(store.num_sampled_nodes[:2]) for store in batch.node_stores)
        # Only a layer in front of the first product, or a surplus one, reads the last hop's rows.
        if name in ("sage", "jumping knowledge", "gin", "arithmetic", "joined", "in place", "pairs") or "to_" in name:
            assert seen and max(seen) <= inner
        elif name not in WHOLE:
            assert seen[-1] <= inner and sum(count > inner for count in seen) <= len(seen) / 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("precision", ["64-true", "bf16-mixed"])
@pytest.mark.parametrize("name", ["sage", "gcn", "gat", "arithmetic", "HeteroConv"])
def test_other_precisions_equal_pygs(name, precision):
    got, expected = (fit(name, strategy, precision=precision)[0] for strategy in ("scalegnn", "auto"))
    assert_same([got], expected, 1e-9 if precision == "64-true" else 0.05)  # bf16 has eight bits.


class Encoded(nn.Module):
    def __init__(self, conv, keeps):
        super().__init__()
        self.encoder, self.conv, self.keeps = nn.Linear(FEATURES, HIDDEN), conv(HIDDEN, CLASSES), keeps

    def forward(self, x, edge_index):
        hidden = self.encoder(x)
        self.kept = hidden if self.keeps else None
        return self.conv(hidden, edge_index)


@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize("conv", [gnn.SAGEConv, gnn.GCNConv, gnn.GraphConv])
def test_an_encoder_that_nobody_holds_is_applied_after_the_first_product(conv, keeps):
    with mock.patch.dict(CASES, encoded=(lambda: Seeds(Encoded(conv, keeps)), graphs.directed, {})):
        got, rows = fit("encoded", "scalegnn")
        assert_same([got], fit("encoded", "auto")[0])
    assert (max(rows[0]) > LOADING["batch_size"]) == keeps


def test_edges_that_the_module_drops_are_trimmed_too():
    class Dropping(Seeds):
        def forward(self, batch):
            return self.net(batch.x, batch.edge_index[:, batch.edge_weight > 0.4])

    with mock.patch.dict(
        CASES, dropped=(lambda: Dropping(gnn.GraphSAGE(FEATURES, 8, 2, CLASSES)), graphs.directed, {})
    ):
        got, rows = fit("dropped", "scalegnn")
        assert_same([got], fit("dropped", "auto")[0])
    assert max(rows[0]) <= 4 * (1 + 3)


@needs_triton
@pytest.mark.parametrize(
    "name", ["sage", "weighted gcn", "gat with edges", "by hand", "HeteroConv", "pairs", "typed triplets in time"]
)
@pytest.mark.parametrize("is_users_loader", [False, *long(True)])
def test_the_simulated_device_trims_alike(name, is_users_loader):
    def run(is_simulated):
        from support.simulated_device import SimulatedAccelerator

        return fit(name, "scalegnn", SimulatedAccelerator() if is_simulated else "cpu", is_users_loader)[0]

    assert_same(simulated_ranks.run(1, run, True, triton=False), simulated_ranks.run(1, run, False)[0])
