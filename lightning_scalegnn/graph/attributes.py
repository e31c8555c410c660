"""What a graph's attributes run over."""

from enum import Enum
from typing import Any, NamedTuple

from torch import Tensor

FEATURES = frozenset({"x", "pos", "edge_weight", "edge_attr"})  # a value that is not finite is warned of
SPLIT_MASKS = ("train_mask", "val_mask", "test_mask")


class Kind(Enum):
    NODE = "node"  # one row a node
    EDGE = "edge"  # one row an edge
    EDGE_INDEX = "edge_index"
    ADJACENCY = "adj_t"  # a sparse `adj_t`; the attribute's value is its entries
    MATRIX = "matrix"  # a sparse adjacency beside the graph's edges; the value is a graph with it as `adj_t`
    PAIRS = "pairs"  # an `edge_label_index`; the value is a graph of those pairs, with their attributes
    LISTS = "lists"  # ids, any number for each node; the value is a `Lists`
    OTHER = "other"  # a batch gets it whole, as far as that is right; see `batch/others.py`


class Lists(NamedTuple):
    """A batch holds them as `EmbeddingBag` takes them: flat under their name, and starts under `<name>_offsets`."""

    values: Tensor  # int64
    bounds: Tensor  # int64 `[nodes + 1]`, in the order of the other node attributes' rows
    longest: int


def offsets_name(name: str) -> str:
    return f"{name}_offsets"


def is_pairs_name(name: str) -> bool:
    """`edge_label_index`, or the same after a prefix such as `pos_` or `val_`."""
    return name == "edge_label_index" or name.endswith("_edge_label_index")


def labels_name(pairs: str) -> str:
    return pairs.removesuffix("_index")


def pair_suffix(name: str) -> str:
    """`time` for `edge_label_time` or `val_edge_label_time`. Empty for other names, and for those of node ids."""
    suffix = name.partition("edge_label_")[2]
    return "" if "index" in suffix else suffix


class Attribute(NamedTuple):
    kind: Kind
    value: Any
    dim: int = 0  # the dim that runs over the nodes or edges
