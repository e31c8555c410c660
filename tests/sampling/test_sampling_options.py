"""Replacement, subgraph types, repeated seeds, hidden pairs and negatives, against their definitions."""

import math
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch_geometric.nn import GCN

from lightning_scalegnn import LinkNeighborLoader, NeighborLoader
from support import graphs
from support.graphs import BUYS
from support.neighbourhoods import timed

SEEDED = settings(max_examples=6, deadline=None, derandomize=True, database=None)
FAN_OUTS = st.lists(st.sampled_from([-1, 0, 1, 2, 5]), min_size=1, max_size=3)
SEEDS = st.integers(0, 99)
SOLD = ("item", "rev_buys", "user")
DRAWS = {
    "uniform": {},
    "disjoint": {"disjoint": True},
    "weighted": {"weight_attr": "edge_weight"},
    "in time": {"time_attr": "born"},
    "latest": {"time_attr": "born", "temporal_strategy": "last"},
}


def first(loader):
    return next(iter(loader))


def pairs_in(index):
    return [*map(tuple, index.t().tolist())]


def edges_of(batch, edge_type=None):
    """In the graph's ids."""
    if edge_type is None:
        return pairs_in(batch.n_id[batch.edge_index])
    sources, targets = batch[edge_type].edge_index
    return pairs_in(torch.stack([batch[edge_type[0]].n_id[sources], batch[edge_type[2]].n_id[targets]]))


@pytest.mark.parametrize("draws", DRAWS)
@SEEDED
@given(FAN_OUTS, SEEDS)
def test_with_replacement_a_node_has_its_whole_fan_out_or_no_edge(draws, fan_outs, seed):
    data, options = timed(), DRAWS[draws]
    batch = first(NeighborLoader(data, fan_outs, replace=True, batch_size=4, shuffle=True, seed=seed, **options))
    assert torch.equal(batch.n_id[batch.edge_index], data.edge_index[:, batch.e_id])
    fan_out_of = torch.tensor([*fan_outs, 0]).repeat_interleave(torch.tensor(batch.num_sampled_nodes))
    for row, fan_out in enumerate(fan_out_of.tolist()):
        allowed = data.edge_index[1] == batch.n_id[row]
        if "time_attr" in options:
            allowed &= data.born[data.edge_index[0]] <= batch.born[batch.batch[row]]
        drawn = batch.e_id[batch.edge_index[1] == row]
        assert allowed[drawn].all()
        assert len(drawn) == (allowed.sum() if fan_out < 0 else fan_out * allowed.any())
        if draws == "latest" and fan_out > 0 and len(drawn):
            born = data.born[data.edge_index[0]]
            assert born[drawn].min() >= born[allowed].sort(descending=True).values[:fan_out].min()


@pytest.mark.parametrize("weight_attr", [None, "edge_weight"])
def test_draws_with_replacement_are_in_proportion(weight_attr):
    data, draws = graphs.directed(), 20_000
    batch = first(NeighborLoader(data, [draws], [5], replace=True, weight_attr=weight_attr, seed=0))
    weights = (data.edge_index[1] == 5) * (data.edge_weight if weight_attr else 1.0)
    # A share of 0.1 has a standard deviation of 0.002.
    assert_close(batch.e_id.bincount(minlength=data.num_edges) / draws, weights / weights.sum(), rtol=0, atol=0.01)


@SEEDED
@given(FAN_OUTS, SEEDS)
def test_subgraph_types_keep_the_nodes_and_change_the_edges(fan_outs, seed):
    data = graphs.directed()
    drawn, both, induced = (
        first(NeighborLoader(data, fan_outs, subgraph_type=kind, batch_size=5, shuffle=True, seed=seed))
        for kind in ("directional", "bidirectional", "induced")
    )
    assert torch.equal(both.n_id, drawn.n_id) and torch.equal(induced.n_id, drawn.n_id)
    assert sorted(edges_of(both)) == sorted({*edges_of(drawn), *((b, a) for a, b in edges_of(drawn))})
    assert [*map(set, edges_of(both))] == [*map(set, pairs_in(data.edge_index[:, both.e_id]))]
    assert sorted(induced.e_id.tolist()) == torch.isin(data.edge_index, drawn.n_id).all(0).nonzero()[:, 0].tolist()
    assert edges_of(induced) == pairs_in(data.edge_index[:, induced.e_id])
    for batch in (both, induced):
        assert torch.equal(batch.edge_attr, data.edge_attr[batch.e_id]) and "num_sampled_nodes" not in batch


@SEEDED
@given(FAN_OUTS, SEEDS)
def test_a_bidirectional_edge_type_takes_in_the_type_that_leads_back(fan_outs, seed):
    drawn, both = (
        first(NeighborLoader(graphs.shop(), fan_outs, "user", subgraph_type=kind, batch_size=5, seed=seed))
        for kind in ("directional", "bidirectional")
    )
    follows, marks, has = graphs.shop().edge_types[2:]
    for own, back in {BUYS: SOLD, SOLD: BUYS, follows: follows, marks: has, has: marks}.items():
        expected = {*edges_of(drawn, own), *((b, a) for a, b in edges_of(drawn, back))}
        assert sorted(edges_of(both, own)) == sorted(expected) and list(both[own].keys()) == ["edge_index"]


@SEEDED
@given(st.lists(st.integers(0, 5), min_size=7, max_size=12), st.sampled_from(["directional", "induced"]))
def test_a_seed_that_comes_twice_gets_the_whole_graphs_score_twice(seeds, kind):
    data = graphs.directed()
    torch.manual_seed(0)
    model = GCN(graphs.FEATURES, 6, 2)
    batch = first(NeighborLoader(data, [-1] * 3, seeds, subgraph_type=kind, batch_size=len(seeds)))
    assert batch.n_id[: batch.batch_size].tolist() == seeds
    assert edges_of(batch) == pairs_in(data.edge_index[:, batch.e_id])
    assert kind == "induced" or sum(batch.num_sampled_edges) == batch.num_edges
    assert_close(model(batch.x, batch.edge_index)[: len(seeds)], model(data.x, data.edge_index)[seeds])


@pytest.mark.parametrize("num_edges", [450, 12_000], ids=["short rows", "hubs"])
@pytest.mark.parametrize("options", [{}, {"shared_neighbors": True}, {"disjoint": True}, {"replace": True}], ids=str)
@SEEDED
@given(st.sampled_from([-1, 1, 3, 400]), SEEDS)
def test_a_pair_does_not_see_its_own_edge_and_keeps_its_fan_out(num_edges, options, fan_out, seed):
    data = graphs.directed(num_edges=num_edges)
    loader = LinkNeighborLoader(
        data, [fan_out], exclude_seed_edges=True, batch_size=9, shuffle=True, seed=seed, **options
    )
    batch = first(loader)
    keys = data.edge_index[0] * 100 + data.edge_index[1]
    pairs = data.edge_index[:, batch.input_id]
    for row in range(batch.num_sampled_nodes[0]):
        sources, targets = pairs[:, batch.batch[row], None] if "disjoint" in options else pairs
        is_own = torch.isin(keys, torch.cat([sources * 100 + targets, targets * 100 + sources]))
        allowed = (data.edge_index[1] == batch.n_id[row]) & ~is_own
        drawn = batch.e_id[batch.edge_index[1] == row]
        assert allowed[drawn].all()
        if "replace" in options and fan_out > 0:
            assert len(drawn) == fan_out * allowed.any()
        else:
            assert len(drawn.unique()) == len(drawn) == min(allowed.sum(), fan_out if fan_out > 0 else math.inf)


@pytest.mark.parametrize("kind", ["directional", "bidirectional", "induced"])
def test_a_typed_pair_is_hidden_in_its_reverse_type_too(kind):
    data = graphs.shop()
    for excludes in (False, True):
        batch = first(
            LinkNeighborLoader(data, [-1, -1], BUYS, subgraph_type=kind, exclude_seed_edges=excludes, batch_size=20)
        )
        pairs = set(pairs_in(data[BUYS].edge_index[:, :20]))
        for seen in (set(edges_of(batch, BUYS)), {(b, a) for a, b in edges_of(batch, SOLD)}):
            assert seen - pairs and seen & pairs == (set() if excludes else pairs)


@SEEDED
@given(st.sampled_from([0.1, 0.5, 1, 1.5, 2.25]), st.integers(1, 9), SEEDS)
def test_any_ratio_of_negatives_shares_the_time_of_its_pair(ratio, size, seed):
    data = timed()
    given = data.edge_label_index, None, data.edge_label_time
    batch = first(
        LinkNeighborLoader(data, [2], *given, time_attr="born", neg_sampling_ratio=ratio, batch_size=size, seed=seed)
    )
    assert batch.edge_label.tolist() == [1] * size + [0] * math.ceil(size * ratio)
    owners = torch.arange(len(batch.edge_label)) % size
    assert torch.equal(batch.batch[batch.edge_label_index], owners.expand(2, -1))
    assert torch.equal(batch.edge_label_time, data.edge_label_time[owners])
    neighbours = batch.edge_index[0]
    assert (batch.born[neighbours] <= data.edge_label_time[batch.batch[neighbours]]).all()


@pytest.mark.parametrize("time_attr", [None, "born"])
def test_negatives_follow_their_weights_among_the_nodes_that_exist(time_attr):
    data, amount = timed(), 3000
    oldest, second, *_, newest = data.born.argsort().tolist()
    weights = torch.zeros(data.num_nodes)
    weights[[oldest, second, newest]] = torch.tensor([1.0, 3.0, 4.0])
    times = data.born[[newest]] - 1 if time_attr else None
    sampling = {"mode": "triplet", "amount": amount, "dst_weight": weights}
    pair = data.edge_index[:, :1]
    batch = first(LinkNeighborLoader(data, [], pair, None, times, neg_sampling=sampling, time_attr=time_attr, seed=0))
    shares = {node: count / amount for node, count in Counter(batch.n_id[batch.dst_neg_index][0].tolist()).items()}
    expected = {oldest: 1 / 4, second: 3 / 4} if time_attr else {oldest: 1 / 8, second: 3 / 8, newest: 1 / 2}
    assert shares == pytest.approx(expected, abs=0.04)  # four standard deviations
