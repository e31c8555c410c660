"""Deferred row-wise work: it is fused, it skips rows, and nobody can tell."""

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import scalegnn_kernels as kernels
from lightning_scalegnn.layers.adapt import adapted
from lightning_scalegnn.tensor.redistribute import whole
from support import graphs
from support.cases.fusion import CASES
from support.shards import make_grid, on_ranks, sharded_batch
from support.training import Residual


@pytest.fixture
def calls(monkeypatch):
    """The kernels that run, with their rows and the stages that they were given."""
    seen = []

    def spy(name):
        kernel = getattr(kernels, name)

        def recorded(*args, **options):
            first = args[0] if args else options["x"]
            seen.append((name, first.shape[0], {key for key, value in options.items() if value is not None}))
            return kernel(*args, **options)

        monkeypatch.setattr(kernels, name, recorded)

    for name in ("row_pass", "linear", "spmm"):
        spy(name)
    return seen


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm, nn.BatchNorm1d])
def test_separate_calls_run_as_one_pass(calls, norm):
    batch, model = sharded_batch(graphs.directed(), make_grid((1, 1, 1))), Residual(norm=norm, dropout=0.3)
    with adapted(model):
        model(batch.x, batch.edge_index).sum()
    passes = [stages for name, _, stages in calls if name == "row_pass"]
    assert len(passes) == 2
    assert all(stages >= {"bias", "weight", "activation", "p", "residual"} for stages in passes)


def test_the_last_layer_is_computed_for_the_loss_rows_only(calls):
    data = graphs.directed()
    batch, model = sharded_batch(data, make_grid((1, 1, 1))), Residual()
    with adapted(model):
        out = model(batch.x, batch.edge_index).log_softmax(-1)
        F.nll_loss(out[batch.val_mask], batch.y[batch.val_mask])
    some, every = int(data.val_mask.sum()), data.num_nodes
    expected = [("linear", every), *((name, rows) for rows in (every, some) for name in ("spmm", "linear", "row_pass"))]
    assert [call[:2] for call in calls] == [*expected, ("linear", some)]


@pytest.mark.parametrize("conv", [gnn.GCNConv, gnn.SAGEConv, gnn.GraphConv])
@pytest.mark.parametrize(("width", "bias"), [(4, True), (16, True), (16, False)])
def test_under_autocast_dtypes_are_pygs_and_a_slice_skips_rows(calls, conv, width, bias):
    data, layer = graphs.directed(), conv(11, width, bias=bias)
    batch = sharded_batch(data, make_grid((1, 1, 1)))
    with torch.autocast("cpu"), adapted(layer):
        got, expected = whole(layer(batch.x, batch.edge_index)[:10]), layer(data.x, data.edge_index)[:10]
    assert_close(got, expected, atol=0.03 * float(expected.detach().abs().max()), rtol=0)  # a few bf16 roundings
    assert not bias or [rows for name, rows, _ in calls if name == "spmm"] == [10]


def test_sparse_product_takes_the_narrower_side(monkeypatch):

    widths, spmm = [], kernels.spmm
    monkeypatch.setattr(kernels, "spmm", lambda matrix, h: (widths.append(h.size(1)), spmm(matrix, h))[1])
    batch = sharded_batch(graphs.directed(), make_grid((1, 1, 1)))
    for conv in (gnn.GCNConv, gnn.SAGEConv, gnn.GraphConv):
        for layer in (conv(11, 3), conv(11, 30)):
            with adapted(layer):
                layer(batch.x, batch.edge_index).sum()
    assert widths == [3, 11] * 3


def test_an_error_comes_from_the_line_that_is_wrong():
    batch = sharded_batch(graphs.directed(), make_grid((1, 1, 1)))
    hidden = nn.Linear(11, 4)(batch.x)
    for wrong in (nn.Linear(5, 2), nn.LayerNorm(5), nn.Linear(4, 2).double(), lambda h: h + torch.ones(5)):
        with pytest.raises(RuntimeError):
            wrong(hidden)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("axes", [(1, 1, 1), (3, 1, 1)])
def test_deferring_changes_no_result(name, axes):
    assert CASES.result(name, axes) == {}


def test_a_hook_that_would_miss_rows_is_refused():
    batch = sharded_batch(graphs.directed(), make_grid((1, 1, 1)))
    hidden = nn.Linear(11, 4)(batch.x)
    hidden[batch.val_mask]
    with pytest.raises(RuntimeError, match="before selecting rows"):
        hidden.register_hook(print)


def random_results(grid):
    batch = sharded_batch(graphs.sample_of(graphs.directed(300, 3000), torch.arange(0, 300, 2)), grid)
    ones, edges = torch.ones_like(batch.x), torch.ones_like(batch.edge_weight)
    grid.run.random.seed = 5

    def first_draw(function):
        grid.run.random.start_batch((0, 0))
        return function()

    def through_checkpoint(use_reentrant):
        x = ones.clone().requires_grad_()
        out = checkpoint(lambda h: F.dropout(h, 0.3).square(), x, use_reentrant=use_reentrant)
        return torch.autograd.grad(out.sum(), x)[0] * 0.7 / 2

    results = {
        "dropout": first_draw(lambda: F.dropout(ones, 0.3)),
        "second dropout": F.dropout(ones, 0.3),
        "unfused dropout": first_draw(lambda: torch.dropout(ones, 0.3, True)),
        "selected rows": first_draw(lambda: F.dropout(ones, 0.3)[batch.val_mask]),
        "recomputed": first_draw(lambda: through_checkpoint(False)),
        "recomputed reentrantly": first_draw(lambda: through_checkpoint(True)),
        "edge dropout": F.dropout(edges, 0.3),
        "uniform": torch.rand_like(ones),
        "normal": torch.randn_like(ones),
        "integers": torch.randint_like(ones, 2, 6),
        "bernoulli": torch.bernoulli(ones * 0.2),
        "alpha": F.alpha_dropout(torch.randn_like(ones), 0.2, True),
        "channels": F.dropout1d(ones[:, :, None].repeat(1, 1, 2), 0.5),
        "rrelu": F.rrelu(-ones, training=True),
        "gumbel": F.gumbel_softmax(ones * torch.arange(11).clamp(max=1).log(), hard=True),
        "mask": batch.val_mask,
    }
    return {name: whole(value) for name, value in results.items()}


def test_random_operations_do_not_depend_on_the_grid_and_have_torchs_distributions():
    (one,) = on_ranks((1, 1, 1), random_results)
    for other in on_ranks((2, 2, 2), random_results):
        assert_close(other, one)
    assert not torch.equal(one["dropout"], one["second dropout"])
    for name in ("unfused dropout", "recomputed", "recomputed reentrantly"):
        assert_close(one[name], one["dropout"])
    assert_close(one["selected rows"], one["dropout"][one["mask"]])
    moments = {"dropout": (1, 0.655), "edge dropout": (1, 0.655), "uniform": (0.5, 0.289), "normal": (0, 1)}
    moments |= {"integers": (3.5, 1.118), "bernoulli": (0.2, 0.4), "alpha": (0, 1), "channels": (1, 1)}
    for name, (mean, std) in (moments | {"rrelu": (-0.229, 0.060), "gumbel": (1 / 11, 0.287)}).items():
        assert (one[name].mean(), one[name].std()) == pytest.approx((mean, std), abs=0.12 * std), name
    assert torch.equal(*one["channels"].unbind(-1))
    assert not one["gumbel"][:, 0].any()
