"""Samples that are drawn and cut on a device equal the host's, on every rank of any grid."""

import gc
import itertools
import math
import os
import weakref
from dataclasses import replace
from unittest import mock

import lightning as L
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from lightning_scalegnn import ScaleGNNDataModule
from lightning_scalegnn.sampling import GridRank, Residence, device_expansion
from lightning_scalegnn.sampling.local_batch import NodeValues
from support import graphs, simulated_ranks
from support.marks import needs_triton
from support.neighbourhoods import events_at_hubs, timed, timed_shop, timed_with_hubs
from support.training import QUIET, Classifier

pytestmark = needs_triton


def undirected():
    data = graphs.directed()
    data.edge_index = torch.cat([data.edge_index, data.edge_index.flip(0)], 1)
    data.edge_weight, data.edge_attr = torch.rand(data.edge_index.size(1)), None
    return data


SOURCES = {
    "directed": (graphs.directed, {"batch_size": 25}),
    "undirected": (undirected, {"batch_size": 25}),
    "a few nodes": (graphs.directed, {"batch_size": 3}),
    "seeds": (graphs.directed, {"batch_size": 30, "train_fraction": 0.6, "seeds_first": True}),
    "pairs": (graphs.directed, {"batch_size": 9, "edge_batch_size": 10}),
    "typed": (graphs.shop, {"batch_size": {"user": 20}}),
}


def dense(pattern, values):
    rows = torch.repeat_interleave(pattern.indptr.cpu().diff())
    return torch.zeros(pattern.shape).index_put_((rows, pattern.indices.cpu().long()), values.cpu(), accumulate=True)


def described(local):
    out = {}
    for key, nodes in local.nodes.items():
        own = nodes.partition
        names = [name for name in nodes.graph.attributes if name in ("x", "y", "train_mask")]
        tensors = [own.own_ids, own.own_keys(), own.own_positions, own.fibre, *map(nodes.values, names)]
        ahead = local.ahead.get(key, NodeValues({}, {}))
        for name, tensor in ahead.tensors.items():
            assert torch.equal(tensor.cpu(), nodes.values(name).cpu())
        mask_counts = {name: int(nodes.values(name).sum()) for name in nodes.split_masks}
        if nodes.residence is not None:
            assert ahead.mask_counts == mask_counts and ahead.tensors.keys() >= mask_counts.keys()
        numbers = own.counts, own.source_counts.tolist(), own.own_counts_among(6), mask_counts
        out[str(key), "nodes"] = [tensor.cpu() for tensor in tensors], numbers
    for key, edges in local.edges.items():
        block, ids = edges.block(), edges.block_edge_ids()
        usage = [side and (side.is_used.cpu(), side.counts) for side in edges.usage()]
        own = [tensor.cpu() for tensor in edges.own_edges[1:]]
        out[str(key), "edges"] = block.indptr.cpu(), block.indices.cpu(), ids.cpu(), [side or 0 for side in usage], own
        derived = [block.pattern]
        if edges.targets is edges.sources:
            i, j, _ = edges.targets.coordinates
            starts = edges.targets.target_counts[:j].sum(), edges.sources.source_counts[:i].sum()
            window = *map(int, starts), len(edges.targets.fibre)
            assert edges.num_loops in (None, len(block.diagonal_entries(*window)[0]))
            derived += [
                block.pattern.with_diagonal(*window),
                block.pattern.without_diagonal(*window).with_diagonal(*window),
            ]
        for pattern in derived:
            values = torch.arange(1.0, len(pattern.indices) + 1)
            assert_close(dense(pattern.t(), values[pattern.order().cpu()]), dense(pattern, values).t())
    return out


def compare(source, axes, room, seed):
    from support.simulated_device import DEVICE

    graph, loading = SOURCES[source]
    sampler = ScaleGNNDataModule(graph(), seed=seed, **loading).train_dataloader().source
    ranks = list(itertools.product(*map(range, axes)))
    for coordinates in {ranks[0], ranks[seed % len(ranks)], ranks[-1]}:
        on_host, residence = GridRank(axes, coordinates, reads_ahead=True), Residence(DEVICE, room)
        on_device = replace(on_host, device=DEVICE, residence=residence, table_owners=6)
        for step in (0, sampler.schedule.steps - 1):
            expected = sampler.local_batch(1, step, 0, on_host)
            assert_close(described(sampler.local_batch(1, step, 0, on_device)), described(expected), rtol=0, atol=0)
        assert residence.used <= room + 2 * 4 * 600  # Beside its room, it keeps the order of the transpose's entries.
    return residence.streamed


@pytest.mark.parametrize("source", SOURCES)
@settings(max_examples=5, deadline=None, derandomize=True, database=None)
@given(st.tuples(*[st.integers(1, 3)] * 2, st.integers(1, 2)), st.sampled_from([math.inf, 0, 2500]), st.integers(0, 99))
def test_a_devices_share_is_the_hosts(source, axes, room, seed):
    simulated_ranks.run(1, compare, source, axes, room, seed, triton=False)


def test_what_does_not_fit_is_streamed_and_named():
    [streamed] = simulated_ranks.run(1, compare, "directed", (1, 1, 1), math.inf, 0, triton=False)
    assert not streamed
    data = graphs.directed()
    room = 8 * data.num_edges + 24 * data.num_nodes + data.x.nbytes // 2
    [streamed] = simulated_ranks.run(1, compare, "directed", (1, 1, 1), room, 0, triton=False)
    assert 0 < streamed["`x`"] < 1 and "the adjacency" not in streamed


@pytest.mark.parametrize("through", [lambda tensor: tensor, lambda tensor: tensor.data])
def test_a_write_to_the_users_attributes_reaches_the_device_and_leaves_no_copy(through):
    def run():
        from support.simulated_device import DEVICE

        data, rank = graphs.directed(), GridRank(device=DEVICE, reads_ahead=True, residence=Residence(DEVICE, math.inf))
        sampler = ScaleGNNDataModule(data, batch_size=20).train_dataloader().source

        def read():
            local = sampler.local_batch(0, 0, 0, rank)
            return local.nodes[None].values("x"), local.edges[None].block_values("edge_weight"), rank.residence.used

        x, weights, used = read()
        through(data.x).mul_(2), through(data.edge_weight).mul_(2)
        assert_close(read(), (2 * x, 2 * weights, used))

    simulated_ranks.run(1, run, triton=False)


def fit_on_new_graphs(room):
    """The losses, and how many of the graphs are still alive at the end."""
    from support.simulated_device import SimulatedAccelerator

    made, alive = [], []

    class Module(Classifier):
        def train_dataloader(self):
            loader = ScaleGNNDataModule(graphs.directed(seed=len(made)), batch_size=40).train_dataloader()
            made.append(weakref.ref(loader.source.graph))
            return loader

        def on_train_end(self):
            gc.collect()
            alive.extend(graph for graph in made if graph() is not None)

    torch.manual_seed(0)
    options = QUIET | {"accelerator": SimulatedAccelerator(), "reload_dataloaders_every_n_epochs": 1, "max_epochs": 7}
    with mock.patch.dict(os.environ, SCALEGNN_RESIDENT=room):
        L.Trainer(**options, strategy="scalegnn", devices=1, limit_val_batches=0).fit(module := Module())
    return module.losses, len(alive)


def test_old_graphs_leave_the_device_and_no_room_gives_the_same_losses():
    [(losses, alive)] = simulated_ranks.run(1, fit_on_new_graphs, "1GB", triton=False)
    assert alive <= 4
    assert_close(simulated_ranks.run(1, fit_on_new_graphs, "0", triton=False)[0][0], losses, rtol=1e-5, atol=1e-6)


NEIGHBOURHOODS = {
    "shared": (timed, {}),
    "weighted": (timed, {"weight_attr": "edge_weight", "shared_neighbors": False}),
    "typed": (timed_shop, {}),
    "replaced": (timed_shop, {"replace": True}),
    "replaced by weight": (timed, {"replace": True, "weight_attr": "edge_weight"}),
    "replaced latest": (timed, {"replace": True, "time_attr": "born", "temporal_strategy": "last"}),
    "bidirectional": (timed, {"subgraph_type": "bidirectional"}),
    "latest": (timed, {"time_attr": "born", "temporal_strategy": "last"}),
    "hubs": (timed_with_hubs, {}),
    "hubs in time": (timed_with_hubs, {"time_attr": "born", "num_neighbors": [3, 2]}),
    "own edges of hubs": (events_at_hubs, {"time_attr": "time", "neg_sampling": "binary", "temporal_strategy": "last"}),
    "typed pairs in time": (timed_shop, {"time_attr": "edge_time", "neg_sampling": "triplet"}),
}


NEIGHBOURHOODS |= {
    "all of the seeds' neighbours": (timed_shop, {"num_neighbors": [-1, 2, 0]}),
    "own edges of pairs": (events_at_hubs, {"neg_sampling": "binary", "num_neighbors": [3, 2]}),
}


def described_hops(local):
    out = [nodes.values("x") for nodes in local.nodes.values()]
    out += [nodes.partition.own_ids for nodes in local.nodes.values()]
    sizes = [nodes.partition.hop_bounds for nodes in local.nodes.values()]
    for key, edges in local.edges.items():
        out += [edges.own_edges.edge_index, edges.own_edge_ids()]
        out += [edges.own_values(name) for name in edges.graph.attributes if name == "edge_weight"]
        pattern = edges.block().pattern
        out += [pattern.t().indptr, pattern.t().indices.long(), pattern.order().long()]
        sizes += [edges.reaches or edges._reaches(), local.extras[key].get("num_sampled_edges", [0])[0]]
    return [tensor.cpu() for tensor in out], sizes


def compare_hops(name, room, most_room=None, fan_outs=(3, -1, 1), steps=(2, 1)):
    """Returns how often the host has waited for the device's batch."""
    from support.simulated_device import COUNTS, DEVICE

    graph, options = NEIGHBOURHOODS[name]
    sampler = ScaleGNNDataModule(graph(), 5, **{"num_neighbors": list(fan_outs)} | options).train_dataloader().source
    rank = GridRank(device=DEVICE, reads_ahead=True, residence=Residence(DEVICE, room))
    with mock.patch.object(device_expansion, "_MOST_ROOM", most_room or device_expansion._MOST_ROOM):
        for step in steps:  # The first moves the graph in.
            COUNTS.clear()
            local = sampler.local_batch(1, step, 0, rank)
            waits = COUNTS["waits"]
            expected = sampler.local_batch(1, step, 0, GridRank())
            assert_close(described_hops(local), described_hops(expected), rtol=0, atol=0)
    return waits


@pytest.mark.parametrize("room", [math.inf, 3500, 0])
@pytest.mark.parametrize("name", NEIGHBOURHOODS)
def test_a_devices_neighbourhood_is_the_hosts(name, room):
    simulated_ranks.run(1, compare_hops, name, room, triton=False)


LOOSE = "shared", "typed", "replaced", "latest", "all of the seeds' neighbours"


@pytest.mark.parametrize("name", LOOSE)
def test_a_hop_with_a_loose_bound_waits_for_its_room_unless_it_is_the_first(name):
    [waits] = simulated_ranks.run(1, compare_hops, name, math.inf, 1, triton=False)
    assert 1 < waits <= 3


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "most_room"), [*itertools.product(NEIGHBOURHOODS, [None]), *itertools.product(LOOSE, [40])]
)
def test_the_kernels_draw_the_hosts_neighbourhood(name, most_room):
    def run():
        fan_outs = (2, 1) if "hubs" in name else (2, -1, 1)  # The interpreter is slow on all of a hub's neighbours.
        with simulated_ranks.quick_permutations():
            compare_hops(name, math.inf, most_room, fan_outs, steps=[2])

    simulated_ranks.run(1, run)
