"""Reading a store back, for comparisons."""

import torch
from torch.testing import assert_close
from torch_geometric.data import Data, HeteroData

from lightning_scalegnn.graph.attributes import Kind
from lightning_scalegnn.graph.graph import Graph
from lightning_scalegnn.graph.in_memory import MemoryGraph
from lightning_scalegnn.graph.ownership import ids_of
from lightning_scalegnn.graph.store import Store, verify
from lightning_scalegnn.graph.typed import edge_sets, node_sets
from lightning_scalegnn.io.opening import open_graph


def assert_holds(store: Store, data: Data, ordered: bool = True) -> None:
    """The store has exactly what `MemoryGraph` makes of `data`."""
    graph = MemoryGraph(data)
    verify(store)
    assert (store.num_nodes, store.num_edges, store.has_loops) == (graph.num_nodes, graph.num_edges, graph.has_loops)
    assert_close(store.indptr, graph.adjacency.indptr)
    assert_close(store.indices.long(), graph.adjacency.indices.long())
    assert_close(store.edge_ids.long(), graph.edge_ids.long())
    names = dict.fromkeys([*graph.attributes, *([] if "x" in data else ["num_nodes"])])
    assert list(store.attributes) == list(names) if ordered else set(store.attributes) == set(names)
    rows = {Kind.NODE: ids_of(torch.arange(graph.num_nodes), graph.num_nodes), Kind.EDGE: graph.edge_ids}
    for name, (kind, value, _) in graph.attributes.items():
        stored = store.attributes[name]
        assert stored.kind is kind, name
        if kind is not Kind.EDGE_INDEX and isinstance(value, torch.Tensor):
            assert_close(stored.value, value[rows[kind]] if kind in rows else value, rtol=0, atol=0, equal_nan=True)
        elif kind is Kind.OTHER:
            assert stored.value == value


def assert_opens_as(path, data: Data | HeteroData, splits=None) -> None:
    """The store at `path` opens as the same graph as `data`, with its types, pairs and lists."""
    verify(Store(path))
    got, expected = open_graph(path, splits), open_graph(data, splits)
    for sets in (node_sets, edge_sets):
        assert list(sets(got)) == list(sets(expected))
        for key, graph in sets(expected).items():
            _assert_same(sets(got)[key], graph)


def _assert_same(got: Graph, expected: Graph) -> None:
    assert (got.adjacency.shape, got.has_loops) == (expected.adjacency.shape, expected.has_loops)
    assert_close(got.adjacency.indptr, expected.adjacency.indptr)
    assert_close(got.adjacency.indices.long(), expected.adjacency.indices.long())
    assert_close(got.edge_ids.long(), expected.edge_ids.long())
    assert set(got.attributes) == set(expected.attributes)
    slots, entries = torch.arange(got.num_nodes), torch.arange(got.num_edges)
    for name, (kind, value, _) in expected.attributes.items():
        assert got.attributes[name].kind is kind, name
        if kind is Kind.PAIRS:
            _assert_same(got.attributes[name].value, value)
        elif kind is Kind.LISTS:
            assert_close(*(graph.take_lists(name, graph.node_rows(slots)) for graph in (got, expected)))
            assert got.attributes[name].value.longest == value.longest
        elif kind is Kind.NODE:
            assert_close(*(graph.take(name, graph.node_rows(slots)) for graph in (got, expected)))
        elif kind is Kind.EDGE:
            assert_close(*(graph.take(name, graph.edge_rows(entries)) for graph in (got, expected)))
        elif kind is Kind.OTHER:
            assert_close(got.attributes[name].value, value)
