"""A graph as streams, so that nobody has to hold it whole."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import pyarrow as pa
from torch import Tensor

from lightning_scalegnn.graph import EdgeType
from lightning_scalegnn.graph.columns import Columns


@dataclass
class Source:
    """Each stream is read once: the nodes first, the edges last. A run has a few tens of megabytes.

    Attributes:
        nodes: Consecutive runs of nodes in id order, each with a row for each node under every attribute's name.
        edges: Consecutive runs of edges: `edge_index`, `[2, edges]` of node ids, and a row for each edge under any
            other name. A graph without edges may yield no run.
        original_ids: Runs of the nodes' ids in the user's files, in id order: all strings, all int64 or all uint64.
        class_names: What the values of `y` stand for, if the labels were text. A missing class is -1.
        columns: What those of `x` and `categories` stand for, if they come from a table. `x` may then have NaN.
        names: In a source from tables, the columns that make up `y`, `edge_attr`, `edge_weight` and the edges' `ends`.
        time_unit: In a source from tables that has times, what those count, once the streams have been read.
        num_edges: If it is known ahead, for the progress bar.
        notes: Sentences that tell the user how the files were read.
        num_sources: If there are only edges, which lead from so many nodes to `num_nodes` others.
        list_names: The attributes that give each node a list of ids.
        lists: Runs of such a name, some of its int64 ids, and the node of each. A list's ids come in their order.
        pairs: By name, pairs to predict as sources that have only edges.
        holds_out: Whether to leave out the edges that are validation or test pairs.
        constants: Attributes of the whole graph: small tensors, or values that JSON holds.
        order: The attributes' order in a batch, if it is known.
        added_edges: How many of the edges are reverses that the files did not list.
    """

    num_nodes: int
    nodes: Iterable[dict[str, Tensor]]
    edges: Iterable[dict[str, Tensor]]
    original_ids: Iterable[pa.Array] | None = None
    class_names: list[str] | None = None
    num_edges: int | None = None
    notes: list[str] = field(default_factory=list)
    num_sources: int | None = None
    list_names: list[str] = field(default_factory=list)
    lists: Iterable[tuple[str, Tensor, Tensor]] = ()
    pairs: dict[str, "Source"] = field(default_factory=dict)
    holds_out: bool = False
    constants: dict[str, object] = field(default_factory=dict)
    order: list[str] = field(default_factory=list)
    added_edges: int = 0
    columns: Columns | None = None
    names: dict[str, list[str]] | None = None
    time_unit: Callable[[], str | None] = lambda: None


@dataclass
class TypedSource:
    """`nodes` have no edges, and `relations` only edges. `constants` are attributes of the whole graph."""

    nodes: dict[str, Source]
    relations: dict[EdgeType, Source]
    constants: dict[str, object] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
