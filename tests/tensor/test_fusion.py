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
from lightning_scalegnn.utils.randomness import STREAM
from support import graphs
from support.shards import Table, compare, make_grid, on_ranks, sharded_batch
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


def input_written_later(layers, batch):
    x = batch.x.detach() * 1
    with torch.no_grad():
        hidden = layers[0](x).relu()
        x[:2].mul_(5)
        x.add_(1)
    return hidden


def input_written_through_an_ordinary_view(layers, batch):
    x = batch.x.detach() * 1
    row = x[1]
    with torch.no_grad():
        hidden = layers[0](x)
        row.zero_()
    return x.sum(), hidden


def weight_changed_later(layers, batch):
    hidden = layers[0](batch.x).relu()
    with torch.no_grad():
        layers[0].weight.mul_(2)
    return hidden.detach()


def written_in_place_while_pending(layers, batch):
    hidden = layers[0](batch.x)
    before = hidden.sigmoid()
    same = F.relu(hidden.add_(layers[1].bias), inplace=True)
    return before, hidden, same is hidden


def used_twice(layers, batch):
    hidden = layers[0](batch.x) + layers[1].bias
    return hidden.relu() + hidden, hidden[batch.val_mask], hidden.tanh()[batch.val_mask]


def selections_do_not_alias(layers, batch):
    hidden = layers[0](batch.x)
    first, second = hidden[batch.val_mask], hidden[batch.val_mask]
    return first.mul_(2), second, hidden


def gradient_of_a_tensor_that_was_skipped(layers, batch):
    hidden = layers[0](batch.x).relu()
    out = layers[1](hidden)
    loss = out[batch.val_mask].square().sum() + out[batch.test_mask].sum() + hidden.mean()
    hidden.retain_grad()
    loss.backward(retain_graph=True)
    return hidden.grad.clone(), torch.autograd.grad(loss, (hidden, out), retain_graph=True)


def other_modes_at_evaluation(layers, batch):
    hidden = layers[0](batch.x).relu()
    with torch.no_grad(), torch.autocast("cpu"):
        frozen = hidden + hidden
        total = hidden.sum()
    return hidden, frozen.requires_grad, frozen, total


def pending_input_of_a_checkpoint(layers, batch):
    return checkpoint(lambda h: layers[1](h).relu(), layers[0](batch.x).tanh(), use_reentrant=False)


def long_chain(layers, batch):
    hidden = layers[0](batch.x)
    for _ in range(400):
        hidden = hidden.tanh() + layers[1].bias
    return hidden


def computed_on_one_rank_only(layers, batch):
    hidden = layers[1](layers[0](batch.x).relu())
    if torch.distributed.is_initialized() and torch.distributed.get_rank() == 0:
        repr(hidden.argmax(-1))
    return hidden[batch.val_mask]


def input_written_after_a_pass_kept_it(layers, batch):
    hidden = layers[0](batch.x) * 2
    for _ in range(2):
        hidden += layers[1](hidden.relu()).clone()
    hidden += checkpoint(layers[1], hidden.tanh(), use_reentrant=False)
    return hidden


def slice_of_a_pending_tensor_is_a_view(layers, batch):
    first, second = layers[0](batch.x), layers[0](batch.x)
    head, tail = first[:5], second[-5:]
    head.mul_(2)
    second.add_(1)
    return first, head, second, tail


def gradient_after_a_write(layers, batch):
    hidden = layers[0](batch.x)
    rows = hidden[batch.val_mask]
    hidden.mul_(2)
    return torch.autograd.grad(rows.sum() + hidden.sum(), hidden, retain_graph=True), hidden


def backward_to_chosen_inputs(layers, batch):
    torch.special.log_softmax(layers[0](batch.x), 1)[:, 0].sum().backward(inputs=[batch.x])
    return batch.x.grad, layers[0].weight.grad is None


CASES = [
    input_written_after_a_pass_kept_it,
    slice_of_a_pending_tensor_is_a_view,
    gradient_after_a_write,
    backward_to_chosen_inputs,
    input_written_later,
    input_written_through_an_ordinary_view,
    weight_changed_later,
    written_in_place_while_pending,
    used_twice,
    selections_do_not_alias,
    gradient_of_a_tensor_that_was_skipped,
    other_modes_at_evaluation,
    pending_input_of_a_checkpoint,
    long_chain,
    computed_on_one_rank_only,
]
TABLE = Table(
    {case.__name__: case for case in CASES},
    lambda grid, case: compare(
        grid, graphs.sample_of(graphs.directed()), case, lambda: nn.ModuleList([nn.Linear(11, 6), nn.Linear(6, 6)])
    ),
)


@pytest.mark.parametrize("name", TABLE.cases)
@pytest.mark.parametrize("axes", [(1, 1, 1), (3, 1, 1)])
def test_deferring_changes_no_result(name, axes):
    assert TABLE.result(name, axes) == {}


def test_a_hook_that_would_miss_rows_is_refused():
    batch = sharded_batch(graphs.directed(), make_grid((1, 1, 1)))
    hidden = nn.Linear(11, 4)(batch.x)
    hidden[batch.val_mask]
    with pytest.raises(RuntimeError, match="before selecting rows"):
        hidden.register_hook(print)


def random_results(grid):
    batch = sharded_batch(graphs.sample_of(graphs.directed(300, 3000), torch.arange(0, 300, 2)), grid)
    ones, edges = torch.ones_like(batch.x), torch.ones_like(batch.edge_weight)
    STREAM.seed = 5

    def first_draw(function):
        STREAM.start_batch((0, 0))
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
