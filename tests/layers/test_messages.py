"""Messages of a layer's own give PyG's numbers, and need nothing of size edges x features."""

from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from lightning_scalegnn.layers.adapt import adapted
from lightning_scalegnn.ops.edgewise import Chunk
from lightning_scalegnn.tensor.redistribute import whole
from support import graphs
from support.cases.messages import CASES, IN_CHUNKS, MLP, WHOLE, WIDTH, Own, applying, check
from support.marks import long
from support.shards import LargestTensor, make_grid, on_ranks, plain_batch, sharded_batch, small_chunks


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("axes", [(1, 1, 1), (1, 2, 2), *long((3, 1, 1), (2, 2, 2))])
def test_messages_equal_pyg(name, axes):
    assert not CASES.result(name, axes)


@pytest.mark.parametrize("name", ["several at once", "a softmax for each head", "a detached end", "fused max"])
@pytest.mark.parametrize("edges", [graphs.tiny().edge_index, torch.tensor([[0, 1, 2, 3, 4, 5] * 40, [2] * 240])])
def test_ranks_without_edges_keep_step_with_one_that_has_many(name, edges):
    data = graphs.tiny()
    data.edge_index, data.edge_attr = edges, torch.randn(edges.size(1), 3, generator=torch.Generator().manual_seed(0))
    del data.edge_weight
    assert on_ranks((2, 2, 1), check, CASES[name], data) == [{}] * 4


def floats_for_each_edge(grid, case):
    """In the largest tensor of a step."""
    data, module = graphs.directed(40, 3000), case[0]()
    numbers = torch.arange(data.num_edges)
    data.edge_index = torch.stack([numbers // 3, numbers * 7]) % 40  # A hub's edges would be one chunk.
    batch = sharded_batch(data, grid)
    with adapted(module), small_chunks(1 << 14), LargestTensor() as largest:
        sum(out.square().sum() for out in tree_leaves(applying(case[1])(module, batch))).backward()
    return largest.floats * grid.replica.size / data.num_edges


@pytest.mark.parametrize("name", IN_CHUNKS)
def test_no_tensor_has_all_messages(name):
    assert floats_for_each_edge(make_grid((1, 1, 1)), IN_CHUNKS[name]) < WIDTH / 2


@pytest.mark.parametrize("name", ["sum", "to the sources", "ordinary edges"])
def test_no_message_travels(name):
    assert max(on_ranks((2, 1, 1), floats_for_each_edge, IN_CHUNKS[name])) < WIDTH / 2


def test_a_message_that_looks_across_edges_is_computed_whole():
    assert floats_for_each_edge(make_grid((1, 1, 1)), WHOLE["a batch norm"]) >= WIDTH


def test_a_budget_keeps_no_messages_in_slow_memory_either():
    grid = make_grid((1, 1, 1), 80_000)
    assert floats_for_each_edge(grid, IN_CHUNKS["sum"]) < WIDTH / 2
    assert grid.offloader.moved["bytes"] > 0


@pytest.mark.parametrize("name", ["sum", "a softmax for each head"])
def test_a_hub_that_exceeds_the_budget_is_no_chunk(name):
    def largest_chunk(grid, case):
        data, sizes, reduce = graphs.directed(40, 600), [0], Chunk.reduce
        data.edge_index[1, :500] = 7
        with mock.patch.object(Chunk, "reduce", lambda *args: sizes.append(args[2].numel()) or reduce(*args)):
            check(grid, case, data)
        return max(sizes)

    assert largest_chunk(make_grid((1, 1, 1)), CASES[name]) >= 500 * WIDTH
    assert max(on_ranks((2, 1, 1), largest_chunk, CASES[name], budget=80_000)) < 500 * WIDTH / 2


WRITES_TO_ZEROS = [
    "[o := scatter((h := m(x))[e[0]], e[0], 0, len(h)), o[:, 0].zero_()][0]",
    "[z := (v := m(x)[e[0]]).new_zeros(len(x), 12), z[:, :4].copy_(scatter(v[:, :4], e[1], 0, len(x)))][0]",
    "[z := (h := m(x))[e[0]].new_zeros(len(x), 12).add_(h), z[:, 0].mul_(2)][0]",
]


@pytest.mark.parametrize("budget", [12_000, 400_000])
@pytest.mark.parametrize("call", WRITES_TO_ZEROS)
def test_a_write_through_a_view_reaches_a_scatters_zeros_under_a_budget(call, budget):
    assert not check(make_grid((1, 1, 1), budget), (lambda: torch.nn.Linear(graphs.FEATURES, WIDTH), call))


def test_second_derivatives_need_no_tensor_of_all_messages():
    build, call = IN_CHUNKS["sum"]
    twice = f"torch.autograd.grad({call}.square().sum(), x.requires_grad_(), create_graph=True)"
    assert floats_for_each_edge(make_grid((1, 1, 1)), (build, f"x.requires_grad_() * {twice}[0]")) < WIDTH / 2


def with_dropout(grid, chunk_bytes):
    torch.manual_seed(0)
    layer = Own(f"F.dropout(F.dropout({MLP}, 0.3).view(-1, 3, 4), 0.5)")
    batch = sharded_batch(graphs.directed(), grid)
    grid.run.random.start_batch((0, 0))
    with adapted(layer), small_chunks(chunk_bytes):
        out = layer(batch.x.requires_grad_(), batch.edge_index, batch.edge_attr)
        return whole(out).detach(), whole(torch.autograd.grad(out.square().sum(), batch.x)[0])


def test_dropout_depends_on_neither_the_chunks_nor_the_grid():
    expected = with_dropout(make_grid((1, 1, 1)), 1 << 30)
    assert 0.02 < (expected[0][:-2] == 0).float().mean() < 0.5
    assert_close(with_dropout(make_grid((1, 1, 1)), 2048), expected, rtol=1e-4, atol=1e-3)
    assert_close(on_ranks((2, 1, 1), with_dropout, 2048)[0], expected, rtol=1e-4, atol=1e-3)
    assert_close(with_dropout(make_grid((1, 1, 1), 30_000), 2048), expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("aggregation", ["mean", "max"])
def test_autocast_gives_pygs_dtype_and_nearly_its_numbers(aggregation):
    torch.manual_seed(0)
    layer, sample, results = Own(MLP, aggregation), graphs.sample_of(graphs.directed()), []
    for batch in (plain_batch(sample), sharded_batch(sample, make_grid((1, 1, 1)))):
        with adapted(layer), small_chunks(), torch.autocast("cpu"):
            out = layer(batch.x, batch.edge_index, batch.edge_attr)
            loss = out.float().square().sum()
        results.append((out.dtype, loss.detach(), torch.autograd.grad(loss, layer.first.weight)[0]))
    (dtype, loss, grad), (own_dtype, own_loss, own_grad) = results
    assert own_dtype == dtype == torch.bfloat16
    assert_close(own_loss, loss, rtol=0.02, atol=0)
    assert (own_grad - grad).norm() < 0.15 * grad.norm()
