"""Reading a store back, for comparisons."""

import torch
from torch.testing import assert_close
from torch_geometric.data import Data

from lightning_scalegnn.graph.attributes import Kind
from lightning_scalegnn.graph.in_memory import MemoryGraph
from lightning_scalegnn.graph.ownership import ids_of
from lightning_scalegnn.graph.store import Store, verify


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
