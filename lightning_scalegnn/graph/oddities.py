"""Warns of what PyG accepts in a graph, but is more often a mistake than meant."""

from collections.abc import Iterable, Iterator

from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lightning_scalegnn.graph import validation
from lightning_scalegnn.graph.attributes import FEATURES, Kind
from lightning_scalegnn.graph.classification import misfit
from lightning_scalegnn.graph.graph import Graph
from lightning_scalegnn.graph.in_memory import MemoryGraph
from lightning_scalegnn.graph.typed import AnyGraph, StoreKey, stores
from lightning_scalegnn.graph.values import Sparse


def warn_of_oddities(graphs: Iterable[AnyGraph]) -> None:
    """Once for each attribute, however many of the graphs share it. A store was looked at when it was written."""
    found: dict[tuple[StoreKey, str], str] = {}
    for graph in dict.fromkeys(graphs):
        for key, own in stores(graph).items():
            if isinstance(own, MemoryGraph):
                found = {(key, name): message for name, message in _oddities(own, key)} | found
    for (key, _), message in found.items():
        rank_zero_warn(message if key is None else f"In the type {key!r}: {message}", stacklevel=6)


def _oddities(graph: Graph, key: StoreKey) -> Iterator[tuple[str, str]]:
    for name, (kind, value, _) in graph.attributes.items():
        unit = "node" if kind is Kind.NODE else "edge"
        if kind is Kind.MATRIX:
            value = value.attributes["adj_t"].value
        elif isinstance(value, Sparse) and name in FEATURES:
            value, unit = value.coo.values(), "entry"
        are_features = name in FEATURES or kind in (Kind.ADJACENCY, Kind.MATRIX)
        message = wrong_length(graph, key, name)
        if message is None and are_features and isinstance(value, Tensor):
            message = validation.not_finite(name, value, unit)
        if message is not None:
            yield name, message


def wrong_length(graph: Graph, key: StoreKey, name: str) -> str | None:
    """What is wrong with an attribute of `graph`, the type `key`, whose name promises a row for each node or edge."""
    only = None if key is None else Kind.NODE if isinstance(key, str) else Kind.EDGE
    attribute, pointers = graph.attributes[name], graph.tensor("ptr")
    num_graphs = 1 if pointers is None else pointers.numel() - 1  # A PyG `Batch` joins several.
    return misfit(name, attribute, graph.num_nodes, graph.num_edges, only, num_graphs)
