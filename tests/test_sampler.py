"""The sampler, ownership, and what a rank cuts out of the graph."""

import itertools
import math

import pytest
import torch
import torch_geometric.nn as gnn
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import graphs
from lightning_scalegnn import ScaleGNNDataModule
from lightning_scalegnn.graph.cut import Cut
from lightning_scalegnn.graph.graph import Graph
from lightning_scalegnn.graph.ownership import ids_of, slots_of
from lightning_scalegnn.graph.placement import Placement
from lightning_scalegnn.graph.sample import Sample
from lightning_scalegnn.graph.sampler import Sampler
from lightning_scalegnn.layers.adapt import adapted
from lightning_scalegnn.tensor.batch import Prepared
from lightning_scalegnn.tensor.moves import whole
from shards import make_grid, on_ranks, sharded_batch

quick = settings(derandomize=True, deadline=None, max_examples=40, database=None)


@quick
@given(st.integers(1, 400), st.integers(2, 500), st.integers(1, 5), st.integers(-(2**70), 2**70), st.integers(0, 9))
def test_an_epoch_holds_each_node_once_in_samples_of_near_equal_size(num_nodes, batch_size, replicas, seed, epoch):
    sampler = Sampler(num_nodes, batch_size, seed, replicas)
    samples = [sampler.nodes(epoch, step, replica) for step in range(sampler.steps) for replica in range(replicas)]
    samples = [list(range(num_nodes)) if ids is None else ids.tolist() for ids in samples]
    sizes = [len(ids) for ids in samples]
    assert len(samples) == math.ceil(math.ceil(num_nodes / batch_size) / replicas) * replicas
    assert sorted(itertools.chain(*samples)) == list(range(num_nodes))
    assert all(ids == sorted(ids) for ids in samples)
    assert min(sizes) + 1 >= max(sizes) == sampler.sample_size <= batch_size


def test_a_sample_depends_on_the_seed_and_the_epoch():
    samples = [Sampler(1000, 100, seed).nodes(epoch, 0).tolist() for seed in (0, 1) for epoch in (0, 1)]
    assert len(set(map(tuple, samples))) == 4
    assert samples[0] == Sampler(1000, 100, 0).nodes(0, 0).tolist()


def test_a_huge_graph_is_sampled_without_an_array_of_its_size():
    num_nodes = 2**40 + 3
    ids = Sampler(num_nodes, 1000).nodes(7, 10**8)
    assert len(ids.unique()) in (999, 1000)
    assert 2**39 < ids.max() < num_nodes
    assert torch.equal(ids_of(slots_of(ids, num_nodes), num_nodes), ids)


@quick
@given(st.integers(5, 60), st.tuples(*[st.integers(1, 3)] * 3), st.data())
def test_the_ranks_cuts_add_up_to_the_induced_subgraph(num_nodes, axes, draw):
    data = graphs.directed(num_nodes, 4 * num_nodes)
    ids = torch.tensor(draw.draw(st.lists(st.integers(0, num_nodes - 1), min_size=1, unique=True)))
    graph, expected = Graph(data), data.subgraph(ids)
    rows, edges, matrix = [], [], torch.zeros(len(ids), len(ids))
    for i, j, k in itertools.product(*map(range, axes)):
        cut = Cut(graph, nodes := Placement(num_nodes, ids, axes, (i, j, k)))
        assert torch.equal(nodes.places_of(nodes.own_positions), nodes.places(i, j, k))
        assert torch.isin(cut.own_edges.edge_index[1], nodes.own_positions).all()
        rows += nodes.own_positions.tolist()
        edges += zip(cut.own_edges.ids.tolist(), cut.own_edges.edge_index.t().tolist(), strict=True)
        targets, sources = nodes.positions(nodes.places(i)), nodes.positions(nodes.places(slice(None), j))
        entries = targets[cut.block.row_indices()], sources[cut.block.indices]
        matrix.index_put_(entries, cut.block_values("edge_weight") / axes[2], accumulate=True)
    assert sorted(rows) == list(range(len(ids)))
    assert [edge for _, edge in sorted(edges)] == expected.edge_index.t().tolist()
    assert_close(
        matrix, torch.zeros_like(matrix).index_put_(tuple(expected.edge_index.flip(0)), expected.edge_weight, True)
    )


@pytest.mark.parametrize("seeds_first", [False, True])
def test_ordinary_batches_are_pygs_subgraphs(seeds_first):
    data = graphs.directed()
    for batch in ScaleGNNDataModule(data, batch_size=30, seeds_first=seeds_first).train_dataloader():
        extra = ["n_id", "batch_size"] if seeds_first else ["n_id"]
        assert [name for name, _ in batch] == [name for name, _ in data] + extra
        assert_close({name: batch[name] for name, _ in data}, data.subgraph(batch.n_id).to_dict())
        if seeds_first:
            assert batch.train_mask.tolist() == [row < batch.batch_size for row in range(batch.num_nodes)]
        else:
            with pytest.raises(AttributeError, match="seeds_first=True"):
                _ = batch.batch_size


def sample_and_cut(grid):
    """Only some ranks sample at all, so a collective would hang even if the ledger missed it."""
    graph, state, before = Graph(graphs.directed()), torch.get_rng_state(), grid.world.ledger.calls.copy()
    if grid.replica.rank % 2:
        return None
    ids = Sampler(graph.num_nodes, 30, seed=3).nodes(1, 2)
    entries = Prepared.of(Sample(graph, ids), grid).cut.block.nnz
    assert grid.world.ledger.calls == before
    assert torch.equal(torch.get_rng_state(), state)
    return ids, entries


def test_the_sampler_sends_nothing_and_leaves_the_global_generator_alone():
    results = on_ranks((2, 2, 2), sample_and_cut)[::2]
    assert all(torch.equal(ids, results[0][0]) for ids, _ in results)
    assert sum(entries for _, entries in results) == graphs.directed().subgraph(results[0][0]).num_edges


SUMMING_LAYERS = {
    "gcn": lambda: gnn.GCNConv(11, 4),
    "gcn backwards": lambda: gnn.GCNConv(11, 4, improved=True, flow="target_to_source"),
    "plain sum": lambda: gnn.GraphConv(11, 4),
}


@torch.no_grad()
def mean_over_samples(grid, build, epochs, rescale=True):
    torch.manual_seed(0)
    data, layer = graphs.directed(24, 200), build()
    graph, sampler, total = Graph(data), Sampler(24, 12), torch.zeros(24, 4)
    with adapted(layer):
        for epoch, step in itertools.product(range(epochs), range(sampler.steps)):
            ids = sampler.nodes(epoch, step)
            batch = sharded_batch(Sample(graph, ids, rescale=rescale), grid)
            total[ids] += whole(layer(batch.x, batch.edge_index, batch.edge_weight)) / epochs
    return total, layer(data.x, data.edge_index, data.edge_weight)


@pytest.mark.filterwarnings("ignore:GraphConv sums")
@pytest.mark.parametrize("name", SUMMING_LAYERS)
def test_the_mean_of_rescaled_sums_approaches_the_whole_graphs(name):
    def error(epochs, rescale=True):
        mean, expected = mean_over_samples(make_grid((1, 1, 1)), SUMMING_LAYERS[name], epochs, rescale)
        return (mean - expected).norm() / expected.norm()

    # The error of an unbiased mean falls as one over the root of the count: 8 times, here.
    assert error(320) < min(0.04, error(5) / 4)
    assert error(80, rescale=False) > 0.12
    assert_close(
        on_ranks((2, 2, 2), mean_over_samples, SUMMING_LAYERS[name], 1)[0],
        mean_over_samples(make_grid((1, 1, 1)), SUMMING_LAYERS[name], 1),
    )


def rescaled_batch(rescale=True):
    return sharded_batch(Sample(Graph(graphs.directed()), torch.arange(30), rescale=rescale), make_grid((1, 1, 1)))


@pytest.mark.parametrize(
    ("layer", "weight", "reason"),
    [
        (gnn.SGConv(11, 4, K=2), None, "SGConv: it makes 2 hops"),
        (gnn.TAGConv(11, 4), None, "TAGConv: it makes 3 hops"),
        (gnn.APPNP(10, 0.1), None, "APPNP: it makes 10 hops"),
        (gnn.ResGatedGraphConv(11, 4), None, "ResGatedGraphConv: it sums messages"),
        (gnn.GCNConv(11, 4), torch.sigmoid, "GCNConv: its edges or their weights are computed"),
    ],
)
def test_rescale_is_refused_by_name_where_it_would_be_biased(layer, weight, reason):
    batch = rescaled_batch()
    with adapted(layer), pytest.raises(ValueError, match=reason):
        layer(batch.x, batch.edge_index, *([weight(batch.edge_weight)] if weight else []))


@pytest.mark.parametrize("layer", [gnn.SAGEConv(11, 4), gnn.SAGEConv(11, 4, aggr="max"), gnn.GATConv(11, 4)])
def test_rescale_leaves_mean_max_and_softmax_alone(layer):
    with adapted(layer):
        assert_close(*(whole(layer(batch.x, batch.edge_index)) for batch in map(rescaled_batch, (True, False))))


def test_a_plain_sum_on_samples_warns_once_and_names_rescale():
    batch, layer = rescaled_batch(False), gnn.GINConv(torch.nn.Identity())
    with adapted(layer), pytest.warns(UserWarning, match=r"GINConv sums.*2\.2 times.*rescale=True") as caught:
        layer(layer(batch.x, batch.edge_index), batch.edge_index)
    assert len(caught) == 1
