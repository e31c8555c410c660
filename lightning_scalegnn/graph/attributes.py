"""What a graph's attributes run over."""

from enum import Enum
from typing import Any, NamedTuple


class Kind(Enum):
    NODE = "node"  # one row a node
    EDGE = "edge"  # one row an edge
    EDGE_INDEX = "edge_index"
    ADJACENCY = "adj_t"  # a sparse `adj_t`; the attribute's value is its entries
    OTHER = "other"  # every batch gets it whole


class Attribute(NamedTuple):
    kind: Kind
    value: Any
    dim: int = 0  # the dim that runs over the nodes or edges
