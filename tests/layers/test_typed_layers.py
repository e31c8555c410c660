"""Layers for types, relations and batches of many graphs, and reversible ones, gather nothing."""

import gc
import weakref
from unittest import mock

import pytest
import torch
import torch_geometric
import torch_geometric.nn as gnn
from torch import nn

from lightning_scalegnn.graph.typed import in_memory
from lightning_scalegnn.layers.adapt import adapted
from lightning_scalegnn.sampling import Sample
from support import graphs
from support.graphs import EDGE_FEATURES as D
from support.graphs import FEATURES as F
from support.marks import long
from support.shards import Cases, compare, make_grid, on_ranks, sharded_batch

RELATIONAL = "m(x, e, e[0] % 3)"


def reversible(conv, **options):
    return lambda: nn.ModuleList([nn.Linear(F, 8), *(gnn.GroupAddRev(conv(), num_groups=2, **options) for _ in "ab")])


def gps(**options):
    return lambda: nn.ModuleList(
        [nn.Linear(F, 8), gnn.GPSConv(8, gnn.SAGEConv(8, 8), heads=2, norm="layer_norm", **options)]
    )


LAYERS = {
    "HeteroLinear": (lambda: gnn.HeteroLinear(F, 4, 7), "m(x, b.y), m(x, torch.arange(len(x)) % 2)"),
    "HEATConv": (
        lambda: gnn.HEATConv(F, 4, 5, 3, 4, D, 4, heads=2, concat=False),
        "m(x, e, b.y, e[0] % 3, b.edge_attr)",
    ),
    "RGCNConv with blocks": (lambda: gnn.RGCNConv(F, F, 4, num_blocks=F), RELATIONAL),
    "FastRGCNConv with bases": (lambda: gnn.FastRGCNConv(F, 4, 4, num_bases=2), RELATIONAL),
    "FastRGCNConv with blocks": (lambda: gnn.FastRGCNConv(F, F, 3, num_blocks=F, aggr="sum"), RELATIONAL),
    "FastRGCNConv with int32 types": (lambda: gnn.FastRGCNConv(F, 4, 3), "m(x, e, (e[0] % 3).int())"),
    "FastRGCNConv without features": (lambda: gnn.FastRGCNConv(67, 4, 3), "m(None, e, e[0] % 3)"),
    "RGATConv within relations": (lambda: gnn.RGATConv(F, 4, 3, attention_mechanism="within-relation"), RELATIONAL),
    "RGATConv, scaled": (lambda: gnn.RGATConv(F, 4, 3, 2, mod="f-scaled", heads=2), RELATIONAL),
    "RGATConv with blocks": (lambda: gnn.RGATConv(F, F, 3, num_blocks=F, mod="additive"), RELATIONAL),
    "GroupAddRev": (reversible(lambda: gnn.SAGEConv(4, 4)), "m[2](m[1](m[0](x), e), e) * 1"),
    "GroupAddRev's inverse": (reversible(lambda: gnn.GATConv(4, 4)), "m[1].inverse(m[0](x), e) * 1"),
    "GPSConv": (gps(), "m[1](m[0](x), e, torch.arange(len(x)) ** 2 // 500)"),
    "GPSConv on two graphs": (gps(), "m[1](m[0](x), e, torch.arange(len(x)) // 50)"),
    "GPSConv with Performer": (gps(attn_type="performer"), "m[1](m[0](x), e, torch.arange(len(x)) // 10)"),
}


def check(grid, case):
    build, call = case

    def apply(module, batch):
        return eval(call, {"m": module, "b": batch, "x": batch.x, "e": batch.edge_index, "torch": torch})

    return compare(grid, graphs.sample_of(graphs.directed()), apply, build)


CASES = Cases(LAYERS, check)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("axes", [(1, 2, 2), *long((1, 1, 1), (3, 1, 1))])
def test_layer_equals_pyg_without_gathering(name, axes):
    assert not CASES.result(name, axes)


def check_hgt(grid):
    data = graphs.shop()

    def apply(layers, batch):
        hidden = layers[0](batch.x_dict, batch.edge_index_dict)
        edges = {edge_type: index for edge_type, index in batch.edge_index_dict.items() if edge_type[2] != "tag"}
        return hidden, layers[1](hidden, edges)["user"]

    sizes = {node_type: x.size(1) for node_type, x in data.x_dict.items()}
    build = lambda: nn.ModuleList(gnn.HGTConv(inputs, 6, data.metadata(), heads=2) for inputs in (sizes, 6))  # noqa: E731
    return compare(grid, Sample(in_memory(data)), apply, build, ())


@pytest.mark.parametrize("axes", [(1, 1, 1), (2, 2, 1), *long((1, 1, 3))])
def test_hgt_equals_pyg_without_gathering(axes):
    assert not any(on_ranks(axes, check_hgt))


@pytest.mark.parametrize("change", ["aggregation", "bias"])
def test_a_changed_hgt_equals_pyg(change):
    data = graphs.shop()

    def build():
        layer = gnn.HGTConv({node_type: x.size(1) for node_type, x in data.x_dict.items()}, 6, data.metadata())
        if change == "aggregation":
            layer.aggr_module = gnn.MaxAggregation()
        else:
            layer.v_rel.bias = nn.Parameter(torch.randn(len(data.edge_types), 6))
        return layer

    apply = lambda layer, batch: layer(batch.x_dict, batch.edge_index_dict)  # noqa: E731
    compare(make_grid((1, 1, 1)), Sample(in_memory(data)), apply, build, ())


def test_hgt_refuses_edge_types_in_another_order():
    data = graphs.shop()
    batch, sizes = sharded_batch(Sample(in_memory(data)), make_grid((1, 1, 1))), -1
    layer = gnn.HGTConv(sizes, 6, (data.node_types, data.edge_types[::-1]))
    with adapted(layer), pytest.raises(ValueError, match=r"test_typed_layers.py:\d+.*Pass them in that order"):
        layer(batch.x_dict, batch.edge_index_dict)
    with adapted(layer):
        assert layer(batch.x_dict, {key: batch.edge_index_dict[key] for key in layer.edge_types})


def test_types_that_are_said_to_be_sorted_must_be():
    def message(grid):
        sample, build = graphs.sample_of(graphs.directed()), lambda: gnn.HeteroLinear(F, 4, 5, is_sorted=True)
        compare(grid, sample, lambda m, b: m(b.x, b.n_id // 30 * 2), build)
        batch, layer = sharded_batch(sample, grid), build()
        with adapted(layer), pytest.raises(ValueError, match=r"At \S+:\d+, .*`is_sorted=False`"):
            layer(batch.x, batch.n_id // 30 * 2 + (batch.n_id == 28))

    on_ranks((2, 1, 1), message)


def test_pyg_libs_products_are_not_used_on_shards():
    batch = sharded_batch(graphs.directed(), make_grid((1, 1, 1), strict=True))
    layers = nn.ModuleList([gnn.RGCNConv(F, 4, 3), gnn.HeteroDictLinear({"v": F}, 4)])
    installed = mock.patch.multiple(torch_geometric.typing, WITH_SEGMM=True, WITH_GMM=True)
    with adapted(layers), installed, mock.patch.object(torch_geometric.backend, "use_segment_matmul", True):
        assert layers[0](batch.x, batch.edge_index, batch.edge_index[0] % 3).shape == (67, 4)
        assert layers[1]({"v": batch.x})["v"].shape == (67, 4)
        assert torch_geometric.backend.use_segment_matmul is True


def test_a_type_without_a_weight_is_refused_on_every_rank():
    def message(grid):
        batch, layer = sharded_batch(graphs.directed(), grid), gnn.HeteroLinear(F, 4, 2)
        with adapted(layer), pytest.raises(IndexError) as caught:
            layer(batch.x, (batch.n_id == 5) * 2)
        return str(caught.value)

    assert all("Index 2 is out of bounds" in text for text in on_ranks((2, 1, 1), message))


def test_reversible_blocks_keep_only_the_last_output():
    batch, layers = sharded_batch(graphs.directed(), make_grid((1, 1, 1))), reversible(lambda: gnn.SAGEConv(4, 4))()
    with adapted(layers):
        hidden = layers[1](layers[0](batch.x), batch.edge_index)
        memory = weakref.ref(hidden.to_local().untyped_storage())
        out = layers[2](hidden, batch.edge_index)
        del hidden
        gc.collect()
        assert memory() is None
        out.sum().backward(retain_graph=True)
        with pytest.raises(RuntimeError, match="num_bwd_passes"):
            out.sum().backward()
