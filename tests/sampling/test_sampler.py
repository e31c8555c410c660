"""The sampler, ownership, and what a rank cuts out of the graph."""

import itertools
import math
from unittest import mock

import pytest
import torch
import torch_geometric.nn as gnn
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from lightning_scalegnn import ScaleGNNDataModule
from lightning_scalegnn.graph.in_memory import MemoryGraph
from lightning_scalegnn.graph.ownership import ids_of, slots_of
from lightning_scalegnn.layers.adapt import adapted
from lightning_scalegnn.sampling.local_batch import GridRank
from lightning_scalegnn.sampling.partition import NodePartition
from lightning_scalegnn.sampling.sample import Sample
from lightning_scalegnn.sampling.schedule import EvaluationSchedule, FractionSchedule, Schedule, Split
from lightning_scalegnn.sampling.subset import Draw, Population, Subset
from lightning_scalegnn.tensor.redistribute import whole
from support import graphs
from support.shards import make_grid, on_ranks, sharded_batch

quick = settings(derandomize=True, deadline=None, max_examples=40, database=None)


def ids_in(subset, num_nodes):
    slots = torch.arange(num_nodes) if subset is None else torch.from_numpy(subset.within([(0, num_nodes)])[0])
    return ids_of(slots, num_nodes).sort().values


def epoch_of(sampler, epoch=0):
    steps = itertools.product(range(sampler.steps), range(sampler.replicas))
    return [ids_in(sampler.subsets(epoch, *step)[None], sampler.num_nodes).tolist() for step in steps]


@st.composite
def splits(draw):
    num_nodes = draw(st.integers(2, 200))
    ids = draw(st.sets(st.integers(0, num_nodes - 1), min_size=1))
    return (
        num_nodes,
        ids,
        Split(slots_of(torch.tensor(list(ids)), num_nodes).sort().values.numpy(), None, {None: num_nodes}),
    )


@quick
@given(st.integers(2, 400), st.integers(2, 500), st.integers(1, 5), st.integers(-(2**70), 2**70), st.integers(0, 9))
def test_an_epoch_holds_each_node_once_in_samples_of_near_equal_size(num_nodes, batch_size, replicas, seed, epoch):
    sampler = Schedule(num_nodes, batch_size, seed, replicas)
    samples = epoch_of(sampler, epoch)
    sizes = [len(ids) for ids in samples]
    assert len(samples) == math.ceil(math.ceil(num_nodes / batch_size) / replicas) * replicas
    assert sorted(itertools.chain(*samples)) == list(range(num_nodes))
    assert min(sizes) + 1 >= max(sizes) == sampler.sample_size <= batch_size


@quick
@given(splits(), st.integers(2, 220), st.floats(0.01, 1), st.integers(1, 3))
def test_train_fraction_fills_its_share_and_an_epoch_covers_the_split(split, batch_size, fraction, replicas):
    num_nodes, members, split = split
    samples = epoch_of(
        FractionSchedule(num_nodes, replicas=replicas, batch_size=batch_size, split=split, fraction=fraction)
    )
    size = min(batch_size, num_nodes)
    expected = min(max(round(fraction * size), 1, size - (num_nodes - len(members))), len(members))
    assert {(len(ids), len(set(ids)), len(members.intersection(ids))) for ids in samples} == {(size, size, expected)}
    assert members <= set(itertools.chain(*samples))
    assert (len(samples) - replicas) * expected < len(members)


@quick
@given(splits(), st.integers(2, 220))
def test_evaluation_samples_hold_each_node_of_the_split_once_and_none_is_without_one(split, batch_size):
    num_nodes, members, split = split
    sampler = EvaluationSchedule(num_nodes, batch_size, split=split)
    scored = [members.intersection(ids) for ids in epoch_of(sampler)]
    assert sorted(itertools.chain(*scored)) == sorted(members)
    assert 1 <= min(map(len, scored)) >= max(map(len, scored)) - 1
    assert max(map(len, epoch_of(sampler))) <= sampler.sample_size <= batch_size + 1
    assert epoch_of(sampler, 1) == epoch_of(sampler)


@quick
@given(splits(), st.data())
def test_a_few_slots_tested_one_by_one_are_those_of_the_whole_draw(split, draw):
    num_nodes, _, split = split
    for population in (Population(num_nodes), split.inside, split.outside):
        start, count = (
            draw.draw(st.integers(0, max(population.size - 1, 0))),
            draw.draw(st.integers(0, population.size)),
        )
        subset = Subset(Draw(population, 5, start, count))
        one_by_one = [slot for first in range(num_nodes) for slot in subset.within([(first, first + 1)])[0].tolist()]
        assert one_by_one == subset.within([(0, num_nodes)])[0].tolist()
        assert len(set(one_by_one)) == count


def test_a_sample_depends_on_the_seed_and_the_epoch():
    samples = [epoch_of(Schedule(1000, 100, seed), epoch)[0] for seed in (0, 1) for epoch in (0, 1)]
    assert len(set(map(tuple, samples))) == 4
    assert samples[0] == epoch_of(Schedule(1000, 100, 0))[0]


def test_a_huge_graph_is_sampled_without_an_array_of_its_size():
    num_nodes = 2**40 + 3
    ids = ids_in(Schedule(num_nodes, 1000).nodes(7, 10**8), num_nodes)
    assert len(ids.unique()) in (999, 1000)
    assert 2**39 < ids.max() < num_nodes
    assert torch.equal(ids_of(slots_of(ids, num_nodes), num_nodes), ids)


def test_a_rank_of_a_huge_grid_never_lists_the_whole_sample():
    num_nodes = 2**38  # A list of a quarter of them would take half a terabyte. The parts are cut short.
    with mock.patch.object(NodePartition, "_bounds", lambda _, parts: [part * 1000 for part in parts]):
        nodes = NodePartition(num_nodes, Schedule(num_nodes, num_nodes // 4).nodes(0, 1), (8, 8, 2), (3, 5, 1))
        assert len(nodes.own_keys()) == pytest.approx(250, rel=0.2)
        assert len(nodes.sources) == pytest.approx(4000, rel=0.05)


@quick
@given(st.integers(5, 60), st.tuples(*[st.integers(1, 3)] * 3), st.sampled_from([None, "val_mask"]), st.data())
def test_the_ranks_cuts_add_up_to_the_induced_subgraph(num_nodes, axes, seeds, draw):
    data = graphs.directed(num_nodes, 4 * num_nodes)
    chosen = draw.draw(st.none() | st.sets(st.integers(0, num_nodes - 1), min_size=1).map(sorted).map(torch.tensor))
    ids = torch.arange(num_nodes) if chosen is None else chosen
    ids = ids if seeds is None else torch.cat([ids[data.val_mask[ids]], ids[~data.val_mask[ids]]])
    sample, expected = graphs.sample_of(data, chosen, seeds=seeds), data.subgraph(ids)
    position = torch.zeros(num_nodes, dtype=torch.long).index_copy(0, slots_of(ids, num_nodes), torch.arange(len(ids)))
    rows, edges, matrix = [], [], torch.zeros(len(ids), len(ids))
    for i, j, k in itertools.product(*map(range, axes)):
        local = sample.local_batch(GridRank(axes, (i, j, k)))
        nodes, subgraph = local.nodes[None].partition, local.edges[None]
        assert nodes.places(nodes.own_positions).tolist() == list(range(len(rows), len(rows) + len(nodes.own_ids)))
        assert torch.equal(ids[nodes.own_positions], nodes.own_ids)
        assert torch.equal(nodes.own_keys().argsort(), nodes.own_positions.argsort())
        assert torch.isin(subgraph.own_edges.edge_index[1], nodes.own_positions).all()
        rows += nodes.own_positions.tolist()
        edges += zip(subgraph.own_edges.ids.tolist(), subgraph.own_edges.edge_index.t().tolist(), strict=True)
        entries = (
            position[nodes.targets][subgraph.block().row_indices()],
            position[nodes.sources][subgraph.block().indices],
        )
        matrix.index_put_(entries, subgraph.block_values("edge_weight") / axes[2], accumulate=True)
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


def sample_and_cut(grid, plan):
    """Only some ranks sample at all, so a collective would hang even if the ledger missed it."""
    graph, state, before = MemoryGraph(graphs.directed()), torch.get_rng_state(), grid.world.ledger.calls.copy()
    if grid.replica.rank % 2:
        return None
    subset = plan(graph).subsets(1, 2, 0)[None]
    entries = Sample(graph, {None: subset}).local_batch(GridRank.of(grid)).edges[None].block().nnz
    assert grid.world.ledger.calls == before
    assert torch.equal(torch.get_rng_state(), state)
    return ids_in(subset, graph.num_nodes), entries


def with_fraction(graph):
    split = Split(graph.slots_where(graph.tensor("train_mask")).numpy(), None, {None: graph.num_nodes})
    return FractionSchedule(graph.num_nodes, batch_size=30, split=split, fraction=0.2)


@pytest.mark.parametrize("plan", [lambda graph: Schedule(graph.num_nodes, 30, seed=3), with_fraction])
def test_the_sampler_sends_nothing_and_leaves_the_global_generator_alone(plan):
    results = on_ranks((2, 2, 2), sample_and_cut, plan)[::2]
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
    graph, sampler, total = MemoryGraph(data), Schedule(24, 12), torch.zeros(24, 4)
    with adapted(layer):
        for epoch, step in itertools.product(range(epochs), range(sampler.steps)):
            batch = sharded_batch(Sample(graph, sampler.subsets(epoch, step, 0), rescale=rescale), grid)
            total[whole(batch.n_id)] += whole(layer(batch.x, batch.edge_index, batch.edge_weight)) / epochs
    return total, layer(data.x, data.edge_index, data.edge_weight)


@pytest.mark.filterwarnings("ignore:GraphConv sums")
@pytest.mark.parametrize("name", SUMMING_LAYERS)
def test_the_mean_of_rescaled_sums_approaches_the_whole_graphs(name):
    def error(epochs, rescale=True):
        mean, expected = mean_over_samples(make_grid((1, 1, 1)), SUMMING_LAYERS[name], epochs, rescale)
        return (mean - expected).norm() / expected.norm()

    # The error of an unbiased mean falls as one over the root of the count: 8 times, here.
    assert error(320) < min(0.07, error(5) / 4)
    assert error(80, rescale=False) > 0.12
    assert_close(
        on_ranks((2, 2, 2), mean_over_samples, SUMMING_LAYERS[name], 1)[0],
        mean_over_samples(make_grid((1, 1, 1)), SUMMING_LAYERS[name], 1),
    )


def rescaled_batch(rescale=True):
    return sharded_batch(graphs.sample_of(graphs.directed(), torch.arange(30), rescale=rescale), make_grid((1, 1, 1)))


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
