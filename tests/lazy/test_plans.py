"""What holds for every plan: it serves any row counts, keeps nothing alive, and changes no collective."""

import gc
import weakref
from contextlib import redirect_stdout
from io import StringIO

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch_geometric.utils import scatter, softmax

from lightning_scalegnn import ScaleGNNDataModule, lazy
from lightning_scalegnn.comm.context import ShownPlans
from lightning_scalegnn.layers.adapt import adapted
from lightning_scalegnn.lazy.capture import capture
from lightning_scalegnn.lazy.graph import waiting
from lightning_scalegnn.lazy.plan import plan_for
from lightning_scalegnn.tensor.redistribute import whole
from support import graphs
from support.graphs import CLASSES, FEATURES
from support.neighbourhoods import Seeds
from support.shards import make_grid, on_ranks, sharded_batch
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
