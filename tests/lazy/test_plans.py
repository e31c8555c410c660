"""What holds for every plan: it serves any row counts, keeps nothing alive, and changes no collective."""

import copy
import gc
import pickle
import weakref
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from unittest import mock

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from lightning.pytorch.profilers.pytorch import RegisterRecordFunction
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch_geometric.utils import scatter, softmax

from lightning_scalegnn import ScaleGNNDataModule, lazy
from lightning_scalegnn.comm import Tier
from lightning_scalegnn.comm.context import ShownPlans
from lightning_scalegnn.layers.adapt import adapted
from lightning_scalegnn.lazy.capture import capture
from lightning_scalegnn.lazy.chunked import Chain
from lightning_scalegnn.lazy.graph import waiting
from lightning_scalegnn.lazy.plan import plan_for
from lightning_scalegnn.tensor import slices
from lightning_scalegnn.tensor.redistribute import whole
from support import graphs
from support.graphs import CLASSES, FEATURES
from support.neighbourhoods import Seeds
from support.shards import compare, make_grid, on_ranks, sharded_batch
from support.training import QUIET, Residual


def alone(data=None):
    grid = make_grid((1, 1, 1))
    return grid, sharded_batch(graphs.directed() if data is None else data, grid)


def masked(model, batch):
    return model(batch.x, batch.edge_index)[batch.val_mask]


MODELS = {
    "gcn": lambda: Residual(),
    "messages": lambda: gnn.EdgeConv(gnn.MLP([2 * FEATURES, 8, 4], norm=None), aggr=["sum", "max"]),
}


@pytest.mark.parametrize("name", MODELS)
def test_batches_of_other_sizes_share_a_plan_which_gives_what_a_fresh_one_gives(name):
    torch.manual_seed(0)
    model, other = MODELS[name](), graphs.directed(90, 700, seed=1)
    with adapted(model):
        masked(model, alone()[1])
        planned = plan_for.cache_info().misses
        cached = whole(masked(model, alone(other)[1]))
        assert plan_for.cache_info().misses == planned
        plan_for.cache_clear()
        assert torch.equal(whole(masked(model, alone(other)[1])), cached)
        assert plan_for.cache_info().misses > 0
    assert_close(cached, masked(model, other), atol=1e-5, rtol=1e-4)


def test_numbers_are_inputs_and_no_part_of_a_plan():
    data = graphs.directed()
    _, batch = alone(data)

    def messages(batch, factor, slope):
        sources, targets = batch.edge_index
        return scatter(F.leaky_relu(batch.x[sources] * factor, slope), targets, 0, data.num_nodes)

    whole(messages(batch, 2, 0.1))
    planned = plan_for.cache_info().misses
    for factor, slope in [(3, 0.2), (-0.5, 0.0), (True, 1)]:
        out = messages(batch, factor, slope)
        assert not any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(capture(out.node).structure))
        assert_close(whole(out), messages(data, factor, slope))
    assert plan_for.cache_info().misses == planned


def recorded_on_a_copy(batch):
    """Two layers on a copy of the features, and what tells whether that copy is alive."""
    features = batch.x * 1
    with torch.no_grad():
        hidden = nn.Linear(4, 3)(nn.Linear(FEATURES, 4)(features).relu())
    return hidden, weakref.ref(features.to_local())


def test_a_computed_tensor_keeps_nothing_of_its_graph_alive():
    hidden, features = recorded_on_a_copy(alone()[1])
    assert features() is not None
    hidden.to_local()
    assert features() is None


def test_a_kept_slice_lets_go_of_its_input_when_the_step_ends():
    grid, batch = alone()
    hidden, features = recorded_on_a_copy(batch)
    kept = hidden[:5].detach()
    del hidden
    assert features() is not None
    lazy.finish_step(grid.world)
    assert features() is None
    assert kept.shape == (5, 3)


def overlapping_slices(grid):
    data = graphs.directed()
    torch.manual_seed(0)
    layer, results = nn.Linear(FEATURES, 3), []
    for x in (data.x, sharded_batch(data, grid).x):
        hidden = layer(x).relu() + layer.bias
        first, second = hidden[:6], hidden[4:12:2]
        del hidden
        lazy.finish_step(grid.world)
        first.mul_(3)
        second.add_(1)
        gradients = torch.autograd.grad(first.square().sum() + second.sum(), layer.weight)
        results.append([torch.tensor(first.tolist()), torch.tensor(second.tolist()), *gradients])
    assert_close(*results)


@pytest.mark.parametrize("axes", [(1, 1, 1), (3, 1, 1)])
def test_kept_slices_still_share_their_rows(axes):
    on_ranks(axes, overlapping_slices)


def test_kept_tensors_do_not_pile_up_and_replaced_ones_are_never_computed():
    grid, batch = alone()
    gc.collect()
    kept, inputs, counts = [], [], []
    for _ in range(6):
        hidden, features = recorded_on_a_copy(batch)
        kept.append(hidden)
        inputs.append(features)
        latest = nn.Linear(FEATURES, 2)(batch.x)
        node = latest.node
        lazy.finish_step(grid.world)
        assert node.value is None
        counts.append(len(waiting()))
    assert len(set(counts)) == 1
    assert [features() is None for features in inputs] == [True] * 5 + [False]


def test_a_running_sum_does_not_hold_the_inputs_of_earlier_steps():
    grid, batch = alone()
    total, expected, inputs = None, 0, []
    for step in range(6):
        torch.manual_seed(step)
        expected += whole(recorded_on_a_copy(batch)[0])
        torch.manual_seed(step)
        hidden, features = recorded_on_a_copy(batch)
        total = hidden if total is None else total + hidden
        inputs.append(features)
        del hidden
        lazy.finish_step(grid.world)
    assert [features() is None for features in inputs] == [True] * 5 + [False]
    assert_close(whole(total), expected)


def end_steps(grid, count=2):
    for _ in range(count):
        lazy.finish_step(grid.world)
        slices.finish_step()


@pytest.mark.parametrize("rows", [slice(5), slice(2, None)], ids=["selected", "of all rows"])
def test_a_detached_slice_lets_go_of_its_history(rows):
    data = graphs.directed()
    grid, batch = alone(data)
    layer, features = nn.Linear(FEATURES, 3), batch.x * 1
    memory = StorageWeakRef(features.to_local().untyped_storage())
    witness = torch.ones(3, requires_grad=True)  # The history holds it.
    kept = (layer(features) + witness)[rows].detach()
    witness = weakref.ref(witness)
    del features
    end_steps(grid)
    assert memory.expired() and witness() is None
    assert_close(whole(kept), layer(data.x)[rows] + 1)


BESIDE_A_DETACHED_SLICE = [
    lambda hidden: hidden,
    lambda hidden: hidden[1:4],
    lambda hidden: hidden[:4][2:],
    lambda hidden: hidden[1:],
    lambda hidden: hidden[:, 1:],
    lambda hidden: hidden[2],
    lambda hidden: hidden[2:5].detach(),
]


def detached_and_other_views(grid):
    data = graphs.directed()
    for view_of in BESIDE_A_DETACHED_SLICE:
        results = []
        for x in (data.x, sharded_batch(data, grid).x):
            shift = torch.ones(FEATURES, requires_grad=True)
            hidden = x + shift
            detached, other = hidden[:3].detach(), view_of(hidden)
            del hidden
            end_steps(grid)
            detached.mul_(2)
            other.mul_(3)
            results.append([torch.tensor(detached.tolist()), torch.tensor(other.tolist())])
            if other.requires_grad:
                results[-1] += torch.autograd.grad(other.square().sum(), shift)
        assert_close(*results, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(("axes", "budget"), [((1, 1, 1), None), ((2, 1, 1), None), ((1, 1, 1), 12_000)])
def test_views_beside_a_detached_slice_keep_their_gradients_and_share_its_rows(axes, budget):
    on_ranks(axes, detached_and_other_views, budget=budget)


WRITES = [
    lambda hidden: hidden.mul_(2),
    lambda hidden: hidden[:, :2].mul_(2),
    lambda hidden: hidden[1:3].mul_(2),
    lambda hidden: hidden.detach().mul_(2),
    torch.no_grad()(lambda hidden: hidden.mul_(2)),
    torch.no_grad()(lambda hidden: hidden[1:3].mul_(2)),
    lambda hidden: hidden.requires_grad_(),
]


def gradients_after_writes(grid):
    data = graphs.directed()
    cases = [(write, True) for write in WRITES] + [(WRITES[-1], False)]
    for number, (write, is_trained) in enumerate(cases):
        torch.manual_seed(0)
        layer, results = nn.Linear(FEATURES, 3).requires_grad_(is_trained), []
        for batch in (data, sharded_batch(data, grid)):
            hidden = layer(batch.x)
            selected = hidden[batch.val_mask].sum()
            write(hidden)
            (gradient,) = torch.autograd.grad(selected + hidden.sum(), hidden)
            results.append(gradient.tolist())
        assert results[0] == results[1], number


@pytest.mark.parametrize("axes", [(1, 1, 1), (2, 1, 1)])
def test_a_gradient_includes_selected_rows_until_a_write_gives_the_tensor_another_history(axes):
    on_ranks(axes, gradients_after_writes)


def attention_by_hand(grid, looked_at):
    """The collectives and the results, if rank 0 alone looks at the tensor with this number."""
    data = graphs.directed()
    grid.memo.clear()
    batch = sharded_batch(data, grid)
    torch.manual_seed(0)
    layer, scale = nn.Linear(FEATURES, 4), torch.rand(4, requires_grad=True)
    seen = []

    def look(tensor):
        if len(seen) == looked_at and grid.world.rank == 0:
            tensor.detach().isfinite().to_local()
        seen.append(None)
        return tensor

    before = grid.world.ledger.calls.copy()
    sources, targets = batch.edge_index
    hidden = look(layer(batch.x))
    score = look((look(hidden[targets]) * look(hidden[sources])).sum(-1, keepdim=True))
    weights = look(softmax(score.mul_(0.5), targets, num_nodes=data.num_nodes))
    messages = look(weights * hidden[sources]).add_(scale)
    sums = look(messages.new_zeros(data.num_nodes, 4))
    look(sums.index_add_(0, targets, look(messages.view(-1, 4))))
    hidden += sums
    out = look(look(hidden).mean(1, keepdim=True))[targets]
    results = [whole(out), *torch.autograd.grad(out.square().sum(), [layer.weight, scale])]
    return grid.world.ledger.calls - before, results, len(seen)


def with_each_look(grid):
    calls, results, count = attention_by_hand(grid, None)
    for number in range(count):
        own_calls, own_results, _ = attention_by_hand(grid, number)
        assert own_calls == calls, number
        assert_close(own_results, results, atol=1e-4, rtol=1e-4)
    return calls.total()


@pytest.mark.parametrize("budget", [None, 12_000])
def test_what_one_rank_has_computed_changes_no_collective(budget):
    assert min(on_ranks((2, 1, 1), with_each_look, budget=budget)) > 0


def spread_to_two_programs(layer, batch):
    sources, targets = batch.edge_index
    count = batch.num_nodes
    messages = scatter(batch.x[sources].tanh(), targets, 0, count).relu()[targets]
    return scatter(messages.sigmoid(), sources, 0, count) + scatter(layer(messages).tanh(), sources, 0, count)


def test_rows_that_two_programs_read_are_stored_under_a_budget():
    grid, sample = make_grid((1, 1, 1), budget=50_000), graphs.sample_of(graphs.directed(190, 1300))
    with mock.patch.object(Chain, "is_worth_keeping", return_value=False):  # as when memory is short
        compare(grid, sample, spread_to_two_programs, partial(nn.Linear, FEATURES, FEATURES))


def test_where_deferring_gains_nothing_an_op_runs_at_once():
    _, batch = alone()
    hidden = nn.Linear(FEATURES, 4)(batch.x)
    assert hidden.log_softmax(1).waiting_node is not None
    assert hidden[batch.val_mask].log_softmax(1).node is None
    assert hidden.exp().node is None


def test_a_layer_that_changes_during_a_run_is_lowered_anew():
    data = graphs.directed()
    layer, messages = gnn.GCNConv(FEATURES, 4), []
    _, batch = alone(data)
    with adapted(layer):
        layer(batch.x, batch.edge_index)
        handle = layer.register_message_forward_hook(lambda _, __, out: messages.append(out.shape) or 2 * out)
        assert_close(whole(layer(batch.x, batch.edge_index)), layer(data.x, data.edge_index))
        handle.remove()
        layer.normalize = False
        assert_close(whole(layer(batch.x, batch.edge_index)), layer(data.x, data.edge_index))
    assert len(messages) == 2


def doubled(module, _, out):
    return 2 * out if isinstance(module, gnn.Linear | gnn.aggr.Aggregation) else None


@pytest.mark.parametrize("conv", [gnn.GCNConv, gnn.SAGEConv, gnn.GATConv, partial(gnn.SAGEConv, aggr="max")])
def test_hooks_on_the_aggregation_and_on_all_modules_run(conv):
    data, layer = graphs.directed(), conv(FEATURES, 4)
    _, batch = alone(data)
    with adapted(layer):
        unhooked = whole(layer(batch.x, batch.edge_index))
        for register in (layer.aggr_module.register_forward_hook, nn.modules.module.register_module_forward_hook):
            with register(doubled):
                hooked = whole(layer(batch.x, batch.edge_index))
                assert_close(hooked, layer(data.x, data.edge_index))
            assert not torch.allclose(hooked, unhooked)


def test_a_profilers_hooks_leave_a_layer_fused():
    layer = gnn.SAGEConv(FEATURES, 4)
    grid, batch = alone()
    with adapted(layer), RegisterRecordFunction(layer):
        layer(batch.x, batch.edge_index)
    assert grid.run.layer_tiers[layer] is Tier.FUSED


@pytest.mark.parametrize(("name", "on", "off"), [("explain", True, False), ("decomposed_layers", 2, 1)])
def test_a_layer_stays_adapted_when_pyg_replaces_its_propagate(name, on, off):
    data, layer = graphs.directed(), gnn.SGConv(FEATURES, 4, K=2)
    grid, batch = alone(data)
    with adapted(layer):
        setattr(layer, name, on)
        setattr(layer, name, off)
        propagate = layer.propagate
        assert_close(whole(layer(batch.x, batch.edge_index)), layer(data.x, data.edge_index))
    assert grid.run.layer_tiers[layer] is Tier.FUSED
    assert layer.propagate is propagate


def perturbed_by_a_fused_optimizer(grid):
    data, results = graphs.directed(), []
    for optimizer_class in (torch.optim.SGD, torch.optim.Adam):
        for x in (data.x, sharded_batch(data, grid).x):
            change = torch.zeros_like(x).requires_grad_()
            optimizer = optimizer_class([change], lr=0.1, fused=True)
            for _ in range(2):
                optimizer.zero_grad()
                (x + change).square().sum().backward()
                optimizer.step()
            results.append(torch.tensor(change.tolist()))
        assert_close(results.pop(), results.pop())


@pytest.mark.parametrize("axes", [(1, 1, 1), (2, 1, 1)])
def test_a_fused_optimizers_write_reaches_a_sharded_tensor(axes):
    on_ranks(axes, perturbed_by_a_fused_optimizer)


def test_an_offloaded_tensor_can_be_copied_and_pickled():
    data = graphs.directed()
    x = sharded_batch(data, make_grid((1, 1, 1), budget=12_000)).x
    for twin in (copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
        twin.mul_(2)
        assert_close(torch.tensor(twin.tolist()), 2 * data.x)
    assert_close(torch.tensor(x.tolist()), data.x)


def test_each_new_plan_is_printed_once_if_asked_for(monkeypatch, capsys):
    def printed():
        module = Seeds(gnn.GraphSAGE(FEATURES, 8, 2, CLASSES))
        datamodule = ScaleGNNDataModule(graphs.directed(), 4, num_neighbors=[3, 3])
        L.Trainer(strategy="scalegnn", devices=1, max_steps=3, limit_val_batches=0, **QUIET).fit(module, datamodule)
        return capsys.readouterr().out

    assert "Plan" not in printed()
    monkeypatch.setenv("SCALEGNN_PLAN", "1")
    text = printed()
    assert text.count("Plan ") == 1
    assert "for the first rows, at " in text and "neighbourhoods.py:" in text
    assert "t1 = product (a1), only the first rows" in text
    assert "row pass [activation relu]" in text


def plans_of_messages(grid):
    grid.run.shown_plans = ShownPlans()
    layer, batch = gnn.GINEConv(nn.Identity()), sharded_batch(graphs.directed(), grid)
    layer.lin = nn.Linear(graphs.EDGE_FEATURES, FEATURES)
    with adapted(layer), redirect_stdout(StringIO()) as text:
        layer(batch.x, batch.edge_index, batch.edge_attr).sum()
    return text.getvalue()


def test_a_plan_shows_its_program_on_edges_and_what_was_sent():
    first, second = on_ranks((2, 1, 1), plans_of_messages)
    assert second == ""
    assert "sent before it: " in first
    assert "in chunks of edges:" in first and "sum of relu of sum" in first
