"""A few short strings that tell whether two ranks have the same graph."""

import zlib
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lightning_scalegnn.graph.attributes import Kind
from lightning_scalegnn.graph.graph import Graph
from lightning_scalegnn.graph.store.format import manifest_checksum, spans
from lightning_scalegnn.graph.stored import StoredGraph
from lightning_scalegnn.graph.typed import AnyGraph, stores
from lightning_scalegnn.graph.values import Sparse
from lightning_scalegnn.utils.memory import as_bytes

_KNOWN: "WeakKeyDictionary[Graph, dict[str, str]]" = WeakKeyDictionary()


def fingerprint(graph: AnyGraph) -> dict[str, str]:
    return {
        f"{name} of {key}" if key else name: text
        for key, own in stores(graph).items()
        for name, text in _of(own).items()
    }


def _of(graph: Graph) -> dict[str, str]:
    if graph not in _KNOWN:
        _KNOWN[graph] = {"size": f"{graph.num_nodes:,} nodes and {graph.num_edges:,} edges"} | _contents(graph)
    return _KNOWN[graph]


def _contents(graph: Graph) -> dict[str, str]:
    """A store has its checksums already. Only the masks that replace its own are read."""
    if isinstance(graph, StoredGraph):
        own = graph.store.attributes
        masks = {
            f"`{name}`": _checksum(given.value)
            for name, given in graph.attributes.items()
            if name.endswith("_mask") and given is not own.get(name)
        }
        return {"store": f"checksum {manifest_checksum(graph.store.manifest):08x}"} | masks
    found = {"edges": _checksum(graph.adjacency.indptr, graph.adjacency.indices, graph.edge_ids)}
    for name, (kind, value, _) in graph.attributes.items():
        if kind in (Kind.PAIRS, Kind.MATRIX):
            found[f"`{name}`"] = ", ".join(_of(value).values())
        elif kind is Kind.LISTS:
            found[f"`{name}`"] = _checksum(value.values, value.bounds)
        elif isinstance(value, Sparse):
            found[f"`{name}`"] = _checksum(value.coo.values(), value.coo.indices().t())
        elif isinstance(value, Tensor):
            found[f"`{name}`"] = _checksum(value)
    return found


def _checksum(*tensors: Tensor) -> str:
    total = 0
    for tensor in map(torch.atleast_1d, filter(Tensor.numel, tensors)):
        for start, end in spans(len(tensor), tensor[:1].nbytes):
            total = zlib.crc32(as_bytes(tensor[start:end]).data, total)
    return f"{list(tensors[0].shape)} with checksum {total:08x}"
