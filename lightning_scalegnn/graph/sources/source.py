"""A graph as two streams, so that nobody has to hold it whole."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from torch import Tensor


@dataclass
class Source:
    """Each stream is read once: the nodes first, then the edges. A run has a few tens of megabytes.

    Attributes:
        nodes: Consecutive runs of nodes in id order, each with a row for each node under every attribute's name.
        edges: Consecutive runs of edges: `edge_index`, `[2, edges]` of node ids, and a row for each edge under any
            other name. A graph without edges may yield no run.
        original_ids: Runs of the nodes' ids in the user's files, in id order: all strings, all int64 or all uint64.
        class_names: What the values of `y` stand for, if the labels were text. A missing class is -1.
        num_edges: If it is known ahead, for the progress bar.
        notes: Sentences that tell the user how the files were read.
    """

    num_nodes: int
    nodes: Iterable[dict[str, Tensor]]
    edges: Iterable[dict[str, Tensor]]
    original_ids: Iterable[pa.Array] | None = None
    class_names: list[Any] | None = None
    num_edges: int | None = None
    notes: list[str] = field(default_factory=list)
