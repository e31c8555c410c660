"""A graph, indexed so that any rank can cut its share out of it."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from lightning_scalegnn.graph.attributes import Attribute, Kind
from lightning_scalegnn.graph.columns import Columns
from lightning_scalegnn.graph.conversion import Conversion
from lightning_scalegnn.graph.ownership import ids_of
from lightning_scalegnn.graph.statistics import Statistics, statistics_of
from lightning_scalegnn.graph.values import AddOnLayout, rows_of
from scalegnn_kernels import Csr, empty
from scalegnn_kernels.selecting import row_entries

_SCANNED_ENTRIES = 1 << 22


class Graph(ABC):
    """Nodes are named by their slots, and edges by their entries in `adjacency`.

    It may also be one type of a typed graph: a node type, without edges; or a *relation*, which has only edges, from
    `num_sources` nodes to `num_nodes` others.

    Attributes:
        adjacency: Row r lists the sources of the edges that end in slot r, as slots.
        edge_ids: For each entry of `adjacency`, the edge's position in the user's `edge_index`.
        class_names: What the values of `y` stand for, if the labels were text.
        columns: What those of `x` and `categories` stand for, if they come from a table.
        has_gaps: Whether `x` is known to have missing values.
        added_masks: The names of the masks that only mirror a split's list of ids.
    """

    attributes: dict[str, Attribute]
    has_loops: bool
    has_rows_by_id = False  # in its node attributes, or else by slot
    sparse_layout: torch.layout | AddOnLayout = torch.strided
    class_names: list[str] | None = None
    columns: Columns | None = None
    has_gaps = False
    conversion = Conversion()
    added_masks: frozenset[str] = frozenset()

    def __init__(self, adjacency: Csr, edge_ids: Tensor) -> None:
        self.adjacency, self.edge_ids = adjacency, edge_ids
        self.num_nodes, self.num_sources = adjacency.shape
        self.num_edges = adjacency.nnz
        self.warned_of: set[str] = set()  # so that advice on this graph is given once
        self._examples: dict[str, Tensor] = {}
        self._loops: Tensor | None = None  # the slot of each
        self._degrees: dict[tuple[str | None, bool], tuple[int, Tensor]] = {}  # with the weights' version

    def node_rows(self, slots: Tensor) -> Tensor:
        """Where the attributes hold these nodes."""
        return ids_of(slots, self.num_nodes) if self.has_rows_by_id else slots

    @abstractmethod
    def edge_rows(self, entries: Tensor) -> Tensor:
        """Where the attributes hold these edges."""

    @abstractmethod
    def slots_where(self, mask: Tensor) -> Tensor:
        """The nodes that one of the graph's masks selects, ascending."""

    def original_ids(self, slots: Tensor) -> np.ndarray | pa.Array:
        """What the user's files call these nodes."""
        return ids_of(slots, self.num_nodes).numpy()

    def take(self, name: str, rows: Tensor) -> Any:
        """A copy of an attribute's values at `node_rows` or `edge_rows`."""
        _, value, dim = self.attributes[name]
        return self.widened(self.take_as_held(name, rows)) if isinstance(value, Tensor) else rows_of(value, rows, dim)

    def example(self, name: str) -> Tensor:
        """No rows of an attribute that is a tensor."""
        if name not in self._examples:
            self._examples[name] = self.take(name, torch.empty(0, dtype=torch.long, device="cpu"))
        return self._examples[name]

    def take_as_held(self, name: str, rows: Tensor, is_pinned: bool = False) -> Tensor:
        _, value, dim = self.attributes[name]
        shape, dtype = (*value.shape[:dim], len(rows), *value.shape[dim + 1 :]), value.dtype
        out = (
            torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True) if is_pinned else empty(shape, dtype, "cpu")
        )
        return torch.index_select(value, dim, rows, out=out)

    def widened(self, values: Tensor) -> Tensor:
        """From the dtype that the graph holds to the one that the module gets."""
        return values

    def version_of(self, name: str) -> int:
        """It changes when the user writes to a tensor that the graph shares."""
        return 0

    def take_lists(self, name: str, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The lists at these `node_rows`, joined, and their bounds."""
        values, bounds, _ = self.attributes[name].value
        taken, entries = row_entries(bounds, rows)
        return values[entries], taken

    def tensor(self, name: str) -> Tensor | None:
        """An attribute as it is held. All node attributes have their rows in one order, but not the ids'."""
        attribute = self.attributes.get(name)
        return attribute.value if attribute is not None and isinstance(attribute.value, Tensor) else None

    def node_mask(self, name: str) -> Tensor | None:
        """An attribute, if it is a flat boolean tensor with an entry for each node."""
        mask = self.tensor(name)
        if mask is None or self.attributes[name].kind is not Kind.NODE:
            return None
        return mask if mask.dtype == torch.bool and mask.ndim == 1 else None

    def statistics(self, name: str, mask: Tensor | None) -> Statistics:
        """Of a node attribute's columns, among the nodes of `mask`."""
        return statistics_of(self.attributes[name].value.reshape(self.num_nodes, -1), mask)

    @cached_property
    def listed_edges(self) -> tuple[Tensor, Tensor]:
        """All edges in the user's order: their `edge_rows`, and the `edge_index`. Only other strategies ask."""
        entries = torch.empty(self.num_edges, dtype=torch.long)
        entries[self.edge_ids] = torch.arange(self.num_edges)
        return self.edge_rows(entries), self.ends_by_entry()[:, entries]

    def ends_by_entry(self) -> Tensor:
        """The ids of all edges' sources and targets."""
        ends = (self.adjacency.indices, self.num_sources), (self.adjacency.row_indices(), self.num_nodes)
        return torch.stack([ids_of(torch.arange(count), count)[slots] for slots, count in ends])

    def loop_counts(self, slots: Tensor) -> Tensor:
        """How many loops each of these nodes has."""
        if self._loops is None:
            self._loops = self.adjacency.diagonal_entries(0, 0, min(self.adjacency.shape))[1]
        return torch.searchsorted(self._loops, slots, right=True) - torch.searchsorted(self._loops, slots)

    def degrees(self, slots: Tensor, weight: str | None, outgoing: bool) -> Tensor:
        """Each node's sum of the edge attribute `weight` (or of ones), over its edges that are not loops."""
        if weight is None and not outgoing and not self.has_loops:
            return (self.adjacency.indptr[slots + 1] - self.adjacency.indptr[slots]).float()
        version = 0 if weight is None else self.version_of(weight)
        if (kept := self._degrees.get((weight, outgoing))) is None or kept[0] != version:
            kept = self._degrees[weight, outgoing] = version, self._scan_degrees(weight, outgoing)
        return kept[1][slots]

    def _scan_degrees(self, weight: str | None, outgoing: bool) -> Tensor:
        dtype = torch.promote_types(self.attributes[weight].value.dtype if weight else torch.float, torch.float)
        sums = torch.zeros(self.num_nodes, dtype=torch.float64)
        for start in range(0, self.num_edges, _SCANNED_ENTRIES):
            entries = torch.arange(start, min(start + _SCANNED_ENTRIES, self.num_edges))
            targets = torch.searchsorted(self.adjacency.indptr, entries, right=True) - 1
            sources = self.adjacency.indices[entries]
            weights = self.take(weight, self.edge_rows(entries)).reshape(-1) if weight else 1
            sums.index_add_(0, sources if outgoing else targets, (sources != targets).double() * weights)
        return sums.to(dtype)
