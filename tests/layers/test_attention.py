"""Attention layers on the fused tier, against plain PyG."""

from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch_geometric.data import Data

from lightning_scalegnn.layers.adapt import adapted
from lightning_scalegnn.ops import spmm
from lightning_scalegnn.session.batches import made_whole
from support import graphs
from support.cases.attention import CASES, DOT, FUSED, LAYERS
from support.graphs import EDGE_FEATURES as D
from support.graphs import FEATURES as F
from support.shards import compare, on_ranks, sharded_batch


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("axes", "graph"),
    [
        ((1, 1, 1), "directed"),
        ((2, 1, 2), "directed"),
        ((2, 2, 1), "sparse"),  # Only the rows that a block names travel.
        pytest.param((2, 2, 2), "directed", marks=pytest.mark.long),
        pytest.param((1, 1, 3), "directed", marks=pytest.mark.long),
        pytest.param((1, 3, 1), "directed", marks=pytest.mark.long),
        pytest.param((2, 2, 2), "tiny", marks=pytest.mark.long),
    ],
)
def test_layer_equals_pyg(name, axes, graph):
    fused_calls, gathered = CASES.result(name, axes, graph)
    assert not gathered
    assert (
        fused_calls >= CASES[name][1].count("m(") + (name == "dot checkpointed") if name in FUSED else not fused_calls
    )


def with_dropout(grid, kind):
    """On the fused tier, without and with the weights, and on the general tier."""
    torch.manual_seed(0)
    layer, results = kind(F, 4, 3, dropout=0.4, edge_dim=D), []
    for tier, weights in (("fused", None), ("fused", True), ("general", True)):
        if tier == "general":
            layer.register_message_forward_hook(lambda *_: None)
        batch = sharded_batch(graphs.sample_of(graphs.directed(), torch.arange(50)), grid)
        grid.run.random.start_batch((0,))
        with adapted(layer):
            result = layer(
                batch.x.requires_grad_(), batch.edge_index, batch.edge_attr, return_attention_weights=weights
            )
        out = result[0] if weights else result
        results.append(
            made_whole([out, *torch.autograd.grad(out.square().sum(), batch.x), result[1] if weights else 0])
        )
    return results


@pytest.mark.parametrize("kind", LAYERS)
def test_dropout_is_the_same_on_every_grid_and_tier(kind):
    [(plain, with_weights, general)] = on_ranks((1, 1, 1), with_dropout, kind)
    assert_close(plain[:2], general[:2], rtol=1e-4, atol=1e-4)
    assert_close(with_weights, general, rtol=1e-4, atol=1e-4)
    assert kind is DOT or 0.3 < (general[2][1] == 0).float().mean() < 0.5
    assert_close(on_ranks((2, 2, 2), with_dropout, kind)[0], [plain, with_weights, general], rtol=1e-4, atol=1e-4)


def kept_and_sent(grid, kind, nodes=400, width=32):
    """The values that backward keeps, in units of this rank's rows; the bytes that it sends; and the result."""
    torch.manual_seed(0)
    data = Data(x=torch.randn(nodes, width), edge_index=torch.randint(nodes, (2, 50 * nodes)))
    layer, batch, kept = kind(width, width // 4, 4), sharded_batch(data, grid), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.numel()
        return tensor

    with adapted(layer), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        out = layer(batch.x, batch.edge_index)
        out.square().sum().backward()
    sent = sum(grid.world.ledger.bytes_sent[axis] for axis in "xyz")
    return sum(kept.values()) / batch.x.to_local().numel(), sent, made_whole(out.detach())


@pytest.mark.parametrize("kind", LAYERS)
def test_a_rank_keeps_only_its_share_for_backward(kind):
    assert all(kept < 10 for kept, *_ in on_ranks((2, 2, 2), kept_and_sent, kind))


def test_bf16_on_the_wire_about_halves_the_bytes():
    (_, full, exact), *_ = on_ranks((2, 2, 2), kept_and_sent, DOT)
    (_, half, rounded), *_ = on_ranks((2, 2, 2), kept_and_sent, DOT, wire_dtype=torch.bfloat16)
    assert half < 0.56 * full
    assert rounded.dtype == torch.float32
    assert_close(rounded, exact, rtol=0.02, atol=0.02)


def under_autocast(grid, kind):
    torch.manual_seed(0)
    data, layer = graphs.directed(), kind(F, 4, 2, edge_dim=D)
    with torch.autocast("cpu"):
        expected = layer(data.x, data.edge_index, data.edge_attr)
        with adapted(layer):
            batch = sharded_batch(data, grid)
            out = layer(batch.x, batch.edge_index, batch.edge_attr)
    out.float().sum().backward()
    assert_close(made_whole(out), expected, rtol=0.05, atol=0.05)


@pytest.mark.parametrize("kind", LAYERS)
def test_autocast_gives_pygs_dtype_and_values(kind):
    on_ranks((1, 2, 2), under_autocast, kind)


def in_chunks(grid, kind):
    """The collectives along x and y, after a comparison with plain PyG."""
    grid.replica.shares_memory = False
    with mock.patch.multiple(spmm, MIN_CHUNK_BYTES=1, MIN_CHUNK_WIDTH=1):
        compare(
            grid,
            graphs.sample_of(graphs.directed()),
            lambda layer, b: layer(b.x, b.edge_index, b.edge_attr, return_attention_weights=True),
            lambda: kind(F, 4, 3, edge_dim=D),
            ("x", "edge_attr"),
        )
    return grid.world.ledger.calls["x"] + grid.world.ledger.calls["y"]


@pytest.mark.parametrize("kind", LAYERS)
def test_overlap_sends_the_heads_in_chunks(kind):
    chunked, whole = (on_ranks((2, 2, 1), in_chunks, kind, overlap=overlap)[0] for overlap in (True, False))
    assert chunked > 2 * whole
