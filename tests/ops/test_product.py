"""The 3D product: its values, its traffic, and each rank's share."""

import math
import os
from unittest import mock

import pytest
import torch
import torch_geometric.nn as gnn
from torch import nn
from torch.testing import assert_close
from torch_geometric.data import Data

from lightning_scalegnn.comm import averaging, collectives, mailbox
from lightning_scalegnn.comm.gradients import enter
from lightning_scalegnn.layers.adapt import adapted
from lightning_scalegnn.layers.edges import origin
from lightning_scalegnn.ops import spmm
from lightning_scalegnn.tensor.redistribute import whole
from support import graphs, ranks
from support.shards import compare, make_grid, on_ranks, sharded_batch
from support.training import Residual

GRIDS = [(3, 1, 1), (1, 3, 1), (1, 1, 3), (2, 2, 2), (4, 2, 1), (1, 2, 4)]


def random_graph(num_nodes, degree, width):
    generator = torch.Generator().manual_seed(0)
    edge_index = torch.randint(num_nodes, (2, int(num_nodes * degree)), generator=generator)
    return Data(x=torch.randn(num_nodes, width, generator=generator), edge_index=edge_index)


def traffic_of_one_product(grid, data):
    """Bytes on the three axes, forward and backward, once the block is built; and the result."""
    batch, layer = sharded_batch(data, grid), gnn.SimpleConv()
    with adapted(layer):
        layer(batch.x, batch.edge_index)
        before = grid.world.ledger.bytes_sent.copy()
        out = layer(batch.x.requires_grad_(), batch.edge_index)
        out.backward(torch.ones_like(out))
    sent = grid.world.ledger.bytes_sent - before
    return sent["x"] + sent["y"] + sent["z"], whole(out.detach())


@pytest.mark.parametrize("axes", GRIDS)
def test_bytes_sent_match_the_formula(axes):
    (x, y, z), nodes, width = axes, 240, 12
    expected = (2 * (x - 1) + 2 * (y - 1) + 4 * (z - 1) / z) * nodes * width / (x * y * z)
    results = on_ranks(axes, traffic_of_one_product, random_graph(nodes, 40, width))
    assert [sent for sent, _ in results] == pytest.approx([4 * expected] * math.prod(axes))


def test_bf16_on_the_wire_halves_the_bytes_and_sums_in_fp32():
    data = random_graph(240, 300, 12)
    data.x = 1 + data.x / 100  # A bf16 sum of 300 such terms would stall near 256.
    (full, exact), *_ = on_ranks((2, 2, 2), traffic_of_one_product, data)
    (half, rounded), *_ = on_ranks((2, 2, 2), traffic_of_one_product, data, wire_dtype=torch.bfloat16)
    assert 2 * half == full
    assert rounded.dtype == torch.float32
    assert not torch.equal(rounded, exact)
    assert_close(rounded, exact, rtol=2**-7, atol=0)  # two roundings of 2^-8


def test_only_the_rows_that_a_sparse_block_refers_to_travel():
    data = random_graph(800, 1, 8)
    results = on_ranks((4, 2, 1), traffic_of_one_product, data)
    assert max(sent for sent, _ in results) < 0.5 * 4 * (2 * 3 + 2 * 1) * 800  # half of the formula's
    assert_close(results[0][1], gnn.SimpleConv()(data.x, data.edge_index))


def share_of_rank(grid, data, ids):
    batch, layer = sharded_batch(graphs.sample_of(data, ids), grid), gnn.GCNConv(4, 4)
    with adapted(layer):
        out = layer(batch.x, batch.edge_index)
    subgraph = origin(batch.edge_index).subgraph
    never_cut_own_edges = batch.edge_index.pending is not None
    return (
        len(batch.x.to_local()),
        len(out.to_local()),
        subgraph.block().shape,
        subgraph.block().nnz,
        batch.num_edges,
        never_cut_own_edges,
    )


@pytest.mark.parametrize("ids", [None, torch.arange(0, 8000, 2)], ids=["whole graph", "sample"])
def test_each_rank_holds_its_rows_and_its_block(ids):
    nodes = 8000 if ids is None else len(ids)
    shares = on_ranks((4, 2, 1), share_of_rank, random_graph(8000, 20, 4), ids)
    assert sum(share[0] for share in shares) == nodes
    assert sum(share[3] for share in shares) == shares[0][4]
    for rows, out_rows, shape, entries, num_edges, never_cut_own_edges in shares:
        assert rows == out_rows == pytest.approx(nodes / 8, rel=0.15)
        assert shape == pytest.approx((nodes / 4, nodes / 2), rel=0.1)
        assert entries == pytest.approx(num_edges / 8, rel=0.15)
        assert never_cut_own_edges


def overlapped(grid):
    grid.replica.shares_memory = False  # as across hosts

    def build():
        return nn.ModuleList([gnn.GCNConv(11, 12), gnn.SAGEConv(12, 12), gnn.GCNConv(12, 9), gnn.GCNConv(9, 9)])

    def forward(layers, batch):
        h = batch.x
        for layer in layers:
            h = layer(h, batch.edge_index).tanh()
        return h[batch.val_mask], torch.autograd.grad(
            h.square().sum(), [batch.x, *layers.parameters()], create_graph=True
        )

    limits, calls = (spmm.MIN_CHUNK_BYTES, spmm.MIN_CHUNK_WIDTH), grid.world.ledger.calls
    spmm.MIN_CHUNK_BYTES = spmm.MIN_CHUNK_WIDTH = 1
    try:
        compare(grid, graphs.sample_of(graphs.directed()), lambda layers, batch: forward(layers, batch)[0], build)
        first_order = calls["x"] + calls["y"] + calls["z"]
        compare(grid, graphs.sample_of(graphs.directed()), forward, build)
    finally:
        spmm.MIN_CHUNK_BYTES, spmm.MIN_CHUNK_WIDTH = limits
    return first_order


@pytest.mark.parametrize("axes", [(3, 1, 1), (1, 1, 3), (2, 2, 2)])
def test_overlap_sends_chunks_and_changes_no_gradient_of_any_order(axes):
    assert on_ranks(axes, overlapped, overlap=True)[0] > 1.5 * on_ranks(axes, overlapped, overlap=False)[0]


def inner_products(grid):
    """For a linear map M and its adjoint, <M a, b> = <a, Mᵀ b> once summed over the ranks."""
    group, counts = grid.replica, [2, 0, 5]
    torch.manual_seed(group.rank)
    sent = [[1, 0, 1], [0, 0, 0], [3, 2, 0]]
    maps = [
        (counts[group.rank], lambda a: collectives.all_gather(a, group, counts)),
        (sum(counts), lambda a: collectives.reduce_scatter(a, group, counts)),
        (4, lambda a: collectives.all_reduce(a, group)),
        (
            counts[group.rank],
            lambda a: collectives.all_to_all(a, group, sent[group.rank], [s[group.rank] for s in sent]),
        ),
    ]
    pairs = []
    for rows, apply in maps:
        a = torch.randn(rows, 3, requires_grad=True)
        b = torch.randn_like(out := apply(a))
        pairs.append([(out * b).sum().item(), (a * torch.autograd.grad(out, a, b)[0]).sum().item()])
    return torch.tensor(pairs)


def test_each_collective_has_its_adjoint_as_backward():
    forward, backward = sum(on_ranks((3, 1, 1), inner_products)).t()
    assert forward.abs().min() > 0.01
    assert_close(forward, backward)


def bucketed(grid):
    """Three passes: one to learn which parameters are used, one as expected, and one that differs by rank."""
    limit, averaging.MIN_BUCKET = averaging.MIN_BUCKET, 1
    weights, table = [nn.Parameter(torch.ones(3)) for _ in range(5)], nn.Embedding(4, 2, sparse=True)
    rank, calls, outcomes = grid.world.rank, grid.world.ledger.calls, []
    for used in ([0, 1, 2], [0, 1, 2], [0, 3] if rank == 0 else [0, 1]):
        for parameter in (*weights, table.weight):
            parameter.grad = None
        loss = table(torch.tensor([rank])).sum() + sum(weights[index].sum() * (rank + 1) for index in used)
        loss = loss + enter(weights[0], grid).sum() * 10
        with averaging.deferred_mean([*weights, table.weight], grid.world):
            before = calls["gradients"]
            loss.backward()
            during = calls["gradients"] - before
        outcomes.append((during, [None if w.grad is None else w.grad[0].item() for w in weights], table.weight.grad))
    averaging.MIN_BUCKET = limit
    return outcomes


def test_gradients_leave_in_buckets_during_backward():
    for first, second, third in on_ranks((3, 1, 1), bucketed, overlap=True):
        assert (first[0], second[0]) == (0, 3)
        assert first[1] == second[1] == pytest.approx([32, 2, 2, None, None])
        assert third[1] == pytest.approx([32, 5 / 3, None, 1 / 3, None])
        assert third[2].is_sparse
        assert_close(third[2].to_dense()[:, 0], torch.tensor([1, 1, 1, 0]) / 3)


def through_the_mailbox(grid):
    """With every message counted as large, and growing ones, so that the files are mapped again."""
    limit, mailbox.MIN_BYTES = mailbox.MIN_BYTES, 1
    try:
        for data in (graphs.tiny(), graphs.directed(), graphs.directed(900, 2000)):
            compare(grid, graphs.sample_of(data), lambda m, b: m(b.x, b.edge_index), lambda: Residual(gnn.GATConv))
            compare(grid, graphs.sample_of(data), lambda m, b: m(b.x, b.edge_index), Residual)
        used = os.stat(grid.world.mailbox.address.path).st_size
        overlapped(grid)
    finally:
        mailbox.MIN_BYTES = limit
    grid.replica.all_reduce_ints([0])
    grid.world.mailbox.release()
    return used, os.stat(grid.world.mailbox.address.path).st_size


def test_ranks_of_one_host_exchange_through_shared_memory():
    for used, left in on_ranks((2, 2, 2), through_the_mailbox, overlap=True):
        assert used > 4000 > 100 > left


def test_shared_memory_is_off_for_all_if_one_rank_cannot_use_it():
    def connect():
        with mock.patch.dict(os.environ, {"SCALEGNN_SHARED_MEMORY": "0" if os.environ["RANK"] == "1" else "1"}):
            return make_grid((3, 1, 1)).replica.shares_memory

    assert ranks.run(3, connect) == [False] * 3
