"""Products on edges run as generated kernels, give torch's derivatives, and store nothing of edges x features."""

from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from lightning_scalegnn.ops.chunked import passes
from lightning_scalegnn.tensor.redistribute import whole
from scalegnn_kernels.formulas import machine_code
from support import graphs, simulated_ranks
from support.cases.forces import CASES, MODELS, WIDTH, check, energy, energy_at_the_sources, forces, generating, summed
from support.marks import long, needs_triton, sweep
from support.shards import LargestTensor, make_grid, on_ranks, sharded_batch, small_chunks

ACROSS_RANKS = [name for name in CASES if name.endswith(("at the sources", "of variables"))]


@sweep(CASES, {(1, 1, 1): [name for name in CASES if "third" not in name], (2, 1, 1): ACROSS_RANKS, (1, 2, 2): []})
def test_a_model_equals_torch(grid, name):
    assert not CASES.result(name, grid)


@sweep(CASES, {(1, 1, 1): [name for name in CASES if name.endswith(("forces", "afterwards"))], (3, 1, 1): []})
def test_a_model_in_chunks_equals_torch(grid, name):
    assert not CASES.result(name, grid, False)


@pytest.mark.parametrize("use", ["forces", *long("forces at the sources", "gradients of variables")])
@pytest.mark.parametrize("model", ["Filters", *long("TensorProduct", "Joined", "Gated")])
def test_a_model_under_a_budget_equals_torch(model, use):
    assert not check(make_grid((1, 1, 1), 400_000), CASES[f"{model}, {use}"])


@pytest.mark.parametrize("model", ["Filters", "TensorProduct"])
def test_ranks_without_edges_keep_step(model):
    data = graphs.tiny()
    data.edge_index = torch.tensor([[0, 1, 2, 3, 4, 5] * 5, [2] * 30])
    data.edge_attr = torch.randn(30, 3, generator=torch.Generator().manual_seed(0))
    del data.edge_weight
    assert on_ranks((2, 2, 1), check, CASES[f"{model}, forces at the sources"], True, data) == [{}] * 4


@needs_triton
@pytest.mark.long
@pytest.mark.parametrize("model", MODELS)
def test_a_model_on_the_simulated_device_equals_torch(model):
    def run(case):
        from support.simulated_device import DEVICE

        return check(make_grid((1, 1, 1), device=DEVICE), case, True, graphs.directed(6, 14))

    assert simulated_ranks.run(1, run, CASES[f"{model}, forces"]) == [{}]


def floats_for_each_edge(grid, model, energy):
    """In the largest tensor of a step with forces."""
    data = graphs.directed(40, 3000)
    numbers = torch.arange(data.num_edges)
    data.edge_index = torch.stack([numbers // 3, numbers * 7]) % 40  # A hub's edges would be one chunk.
    batch = sharded_batch(data, grid)
    batch.x.requires_grad_()
    batch.edge_attr.requires_grad_()
    with generating(), small_chunks(1 << 15), LargestTensor() as largest:
        total, (first, _) = forces(model(), batch, energy)
        (total + first.square().sum()).backward()
    return largest.floats * grid.replica.size / data.num_edges


@pytest.mark.parametrize("model", ["Filters", "Joined", "Gated"])
def test_a_tensor_in_a_variable_is_not_stored(model):
    assert floats_for_each_edge(make_grid((1, 1, 1)), MODELS[model], energy) < WIDTH / 2


def test_messages_for_other_ranks_are_summed_before_they_are_stored():
    assert max(on_ranks((2, 1, 1), floats_for_each_edge, MODELS["Filters"], energy_at_the_sources)) < WIDTH / 2


def product_of(batch, scale=1.0):
    sources, targets = batch.edge_index
    h = batch.x.repeat(1, 2)
    messages = h[sources] * h[targets] * batch.edge_attr[:, :1] * scale
    return messages, summed(messages, targets, h)


def test_the_second_derivatives_of_all_operands_share_one_pass():
    batch = sharded_batch(graphs.directed(), make_grid((1, 1, 1)))
    inputs = [batch.x.requires_grad_(), batch.edge_attr.requires_grad_()]
    with generating():
        first = torch.autograd.grad(product_of(batch)[1].sum(), inputs, create_graph=True)
        with mock.patch.object(passes, "_run", wraps=passes._run) as run:
            sum(each.square().sum() for each in first).backward()
    assert run.call_count == 1


def test_a_number_that_changes_with_each_batch_is_not_compiled_each_time():
    batch = sharded_batch(graphs.directed(), make_grid((1, 1, 1)))
    with generating():
        expected = whole(product_of(batch)[1])
        before = machine_code.compiled.cache_info().misses
        for scale in range(2, 20):
            assert_close(whole(product_of(batch, 1 / scale)[1]), expected / scale)
    assert machine_code.compiled.cache_info().misses - before < 9


def test_a_hook_comes_before_the_use_or_is_refused():
    batch = sharded_batch(graphs.directed(), make_grid((1, 1, 1)))
    batch.x.requires_grad_()
    messages, sums = product_of(batch)
    messages.register_hook(torch.zeros_like)
    assert not torch.autograd.grad(sums.sum(), batch.x)[0].any()
    messages, sums = product_of(batch)
    sums.sum()
    with pytest.raises(RuntimeError, match=r"test_forces.py.*right after the line"):
        messages.register_hook(torch.zeros_like)
