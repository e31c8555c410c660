"""A graph at rest: in memory or in a store, with or without types, and who owns which node."""

from lightning_scalegnn.graph.attributes import Attribute, Kind, is_pairs_name, labels_name, offsets_name
from lightning_scalegnn.graph.graph import Graph
from lightning_scalegnn.graph.ownership import ids_of, slots_of
from lightning_scalegnn.graph.typed import (
    AnyGraph,
    EdgeKey,
    EdgeType,
    NodeKey,
    StoreKey,
    TypedGraph,
    edge_sets,
    ends,
    known_type,
    node_sets,
    stores,
)
