"""A graph of several node types and edge types."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar

from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.storage import BaseStorage

from lightning_scalegnn.graph.attributes import Kind
from lightning_scalegnn.graph.classification import count_nodes
from lightning_scalegnn.graph.graph import Graph
from lightning_scalegnn.graph.in_memory import MemoryGraph

EdgeType: TypeAlias = tuple[str, str, str]
# A graph without types is the case of one node type and one edge type, both `None`.
NodeKey: TypeAlias = str | None
EdgeKey: TypeAlias = EdgeType | None
StoreKey: TypeAlias = NodeKey | EdgeKey  # of a PyG batch's attributes
T = TypeVar("T", bound=StoreKey)
Built = TypeVar("Built")


@dataclass(eq=False)
class TypedGraph:
    """Each type has its own ids, from 0, and so its own slots.

    Attributes:
        nodes: Graphs without edges.
        relations: Graphs without node attributes, whose rows are the targets' slots and columns the sources'.
        others: Attributes of the whole graph.
    """

    nodes: dict[str, Graph]
    relations: dict[EdgeType, Graph]
    others: dict[str, object] = field(default_factory=dict)

    class_names = None  # Each node type has its own.

    @property
    def num_nodes(self) -> int:
        return sum(graph.num_nodes for graph in self.nodes.values())

    @property
    def num_edges(self) -> int:
        return sum(graph.num_edges for graph in self.relations.values())


AnyGraph: TypeAlias = Graph | TypedGraph


def node_sets(graph: AnyGraph) -> dict[NodeKey, Graph]:
    return dict(graph.nodes.items()) if isinstance(graph, TypedGraph) else {None: graph}


def edge_sets(graph: AnyGraph) -> dict[EdgeKey, Graph]:
    return dict(graph.relations.items()) if isinstance(graph, TypedGraph) else {None: graph}


def stores(graph: AnyGraph) -> dict[StoreKey, Graph]:
    """The node types and then the edge types. A graph without types holds both under `None`."""
    if not isinstance(graph, TypedGraph):
        return {None: graph}
    return dict([*graph.nodes.items(), *graph.relations.items()])


def ends(key: StoreKey) -> tuple[NodeKey, NodeKey]:
    """The types of an edge type's sources and targets. A node type is both."""
    return (key[0], key[2]) if isinstance(key, tuple) else (key, key)


def known_type(option: str, name: object, types: Collection[T]) -> T:
    """`name` as one of `types`. An edge type may also be a list, or just a middle name that no other has."""
    name = tuple(name) if isinstance(name, list) else name
    matches = [key for key in types if key == name or (isinstance(key, tuple) and key[1] == name)]
    if len(matches) != 1:
        has = "has no types" if None in types else f"has {', '.join(map(repr, types)) or 'none'}"
        fault = "ambiguous" if matches else "unknown"
        raise ValueError(f"`{option}` names the {fault} type {name!r}. The graph {has}.")
    return matches[0]


def splits_by_type(splits: Mapping[str, object] | None, types: Collection[str]) -> dict[str, dict[str, object]]:
    """From `(type, nodes)` for each split."""
    by_type: dict[str, dict[str, object]] = {node_type: {} for node_type in types}
    for split, given in (splits or {}).items():
        if given is not None and not isinstance(given, str):  # A type alone stands for all its nodes.
            if not (isinstance(given, tuple | list) and len(given) == 2 and isinstance(given[0], str)):
                raise TypeError(f"In a typed graph `input_{split}_nodes` must be a pair: the node type, and the nodes.")
            by_type[known_type(f"input_{split}_nodes", given[0], types)][split] = given[1]
    return by_type


def map_types(
    data: HeteroData, build: Callable[[BaseStorage, tuple[int, int], Kind], Built]
) -> tuple[dict[str, Built], dict[EdgeType, Built]]:
    """`build` each node type and each edge type, from its store and `MemoryGraph`'s `sizes` and `only`."""
    counts, nodes, relations = {}, {}, {}
    for node_type, store in data.node_items():
        if (count := _size_of(data, node_type)) is None:
            raise ValueError(
                f"The size of the node type {node_type!r} is unknown. Set `data[{node_type!r}].num_nodes`."
            )
        count = counts[node_type] = int(count)
        with blamed_on(node_type):
            nodes[node_type] = build(store, (count, count), Kind.NODE)
    for edge_type, store in data.edge_items():
        for end in ends(edge_type):
            if end not in counts:
                raise ValueError(f"{edge_type} joins the unknown node type {end!r}. Set `data[{end!r}].num_nodes`.")
        with blamed_on(edge_type):
            relations[edge_type] = build(store, (counts[edge_type[0]], counts[edge_type[2]]), Kind.EDGE)
    return nodes, relations


def _size_of(data: HeteroData, node_type: str) -> int | None:
    """As PyG tells it, or else from the type's other attributes and the ids in its edges."""
    store = data[node_type]
    with warnings.catch_warnings(action="ignore"):
        if store.num_nodes is not None:
            return store.num_nodes

    def least() -> int:
        lists = [(ends(key), edges.get("edge_index")) for key, edges in data.edge_items()]
        lists = [(types, index) for types, index in lists if isinstance(index, Tensor) and index.ndim == 2]
        ids = [row for types, index in lists for end, row in zip(types, index, strict=False) if end == node_type]
        return max((int(row.max()) + 1 for row in ids if len(row)), default=0)

    return count_nodes(store.to_dict(), 0, least) or None


def in_memory(
    data: Data | HeteroData,
    splits: Mapping[str, object] | None = None,
    check: bool = True,
    earlier: AnyGraph | None = None,
) -> AnyGraph:
    """`earlier` is a graph of the very same edges, which then need not be sorted again."""
    sorted_already = {} if earlier is None else stores(earlier)
    if not isinstance(data, HeteroData):
        return MemoryGraph(data, splits, check, earlier=sorted_already.get(None))
    by_type = splits_by_type(splits, data.node_types)

    def build(store: BaseStorage, sizes: tuple[int, int], only: Kind) -> Graph:
        return MemoryGraph(store, by_type.get(store._key), check, sizes, only, sorted_already.get(store._key))

    graph = TypedGraph(*map_types(data, build), data._global_store.to_dict())
    if graph.num_nodes == 0:
        raise ValueError("The graph has no nodes. Give a node type features `x`, or set its `num_nodes`.")
    return graph


@contextmanager
def blamed_on(key: StoreKey) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise type(error)(f"In the type {key!r}: {error}") from None
