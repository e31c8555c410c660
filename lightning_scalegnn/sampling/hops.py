"""A rank's share of a batch whose rows are in hop order. Every rank knows all of its nodes and edges."""

import copy
import math
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Self

import numpy as np
import torch
from torch import Tensor

from lightning_scalegnn.comm import even_bounds
from lightning_scalegnn.graph import Graph, ids_of, slots_of
from lightning_scalegnn.sampling.partition import NodePartition
from lightning_scalegnn.sampling.resident import Residence
from lightning_scalegnn.sampling.subgraph import LocalSubgraph, OwnEdges, Reach
from lightning_scalegnn.utils.caching import cached_method
from lightning_scalegnn.utils.device import upload
from scalegnn_kernels import Csr
from scalegnn_kernels.csr import Pattern
from scalegnn_kernels.jit import index_dtype
from scalegnn_kernels.selecting import column_positions, row_entries

Axes = tuple[int, int, int]


class HopPartition(NodePartition):
    """A node belongs to the rank that holds its attributes. A rank's rows are in the batch's order.

    Args:
        slots: By position. A node may come several times.
        hop_sizes: The nodes of each hop, the seeds first.
        positions: Of all nodes, in order, if they are at hand.
    """

    is_in_hop_order = True

    def __init__(
        self,
        graph_nodes: int,
        slots: Tensor,
        hop_sizes: Sequence[int],
        axes: Axes,
        at: Axes,
        positions: Tensor | None = None,
    ) -> None:
        super().__init__(graph_nodes, None, axes, at)
        self.slots, self.num_nodes, self.hop_bounds = slots, slots.shape[0], list(accumulate(hop_sizes))
        self.num_seeds, self.is_whole, self.is_in_id_order = hop_sizes[0], False, False
        self._on_host: HopPartition | None = None
        if self._is_alone:
            self.own_slots = self.all_slots = slots
            self.own_positions = torch.arange(self.num_nodes, device=slots.device) if positions is None else positions
            return
        self._owners = np.searchsorted(even_bounds(graph_nodes, math.prod(axes)), slots.numpy(), "right") - 1
        self._positions = torch.from_numpy(self._owners.astype(np.uint16).argsort(kind="stable"))
        self.counts, self.all_slots = self.counts_before(len(slots)), slots[self._positions]
        self.own_positions = self._positions.split(self.counts)[self.rank]
        self.own_slots = slots[self.own_positions]

    @classmethod
    def as_given(cls, num_nodes: int) -> Self:
        """All nodes of a batch from the user's loader, on one rank."""
        slots = slots_of(torch.arange(num_nodes, device="cpu"), num_nodes)
        nodes = cls(num_nodes, slots, [num_nodes], (1, 1, 1), (0, 0, 0))
        nodes.is_whole = nodes.is_in_id_order = True
        return nodes

    @property
    def on_host(self) -> "HopPartition":
        """The host waits for it, once."""
        if self.slots.is_cpu:
            return self._on_host or self
        if self._on_host is None:
            sizes = np.diff([0, *self.hop_bounds]).tolist()
            self._on_host = HopPartition(self.graph_nodes, self.slots.cpu(), sizes, self.axes, self.coordinates)
        return self._on_host

    def uploaded(self, device: torch.device) -> "HopPartition":
        """With this rank's nodes on a device."""
        nodes = copy.copy(self)
        nodes._on_host = self
        nodes.own_slots, nodes.own_positions = upload(self.own_slots, device), upload(self.own_positions, device)
        return nodes

    def own_keys(self) -> Tensor:
        return self.own_positions

    def counts_before(self, position: int) -> list[int]:
        """How many of the first rows each rank has."""
        if self._is_alone:
            return [position]
        return np.bincount(self._owners[:position], minlength=math.prod(self.axes)).tolist()

    def positions(self, places: Tensor) -> Tensor:
        return places if self._is_alone else self._positions[places]

    def places(self, positions: Tensor) -> Tensor:
        return positions if self._is_alone else upload(self._places, positions.device)[positions]

    def along(self, of_sources: bool) -> Tensor:
        """The positions of the block's sources or targets."""
        fibres = self._positions.split(np.reshape(self.counts, (-1, self.axes[2])).sum(1).tolist())
        y = self.axes[1]
        return torch.cat([fibres[fibre] for fibre in (self._fibres[y:] if of_sources else self._fibres[:y])])

    @cached_property
    def _places(self) -> Tensor:
        return column_positions(self._positions, self.num_nodes).long()

    @cached_property
    def _fibre_counts(self) -> np.ndarray:
        return np.reshape(self.counts, (-1, self.axes[2]))[self._fibres]


class HopSubgraph(LocalSubgraph):
    """The edges of one type that were sampled.

    Args:
        matrix: All of them, from position to position.
        entries: Where each is in the graph's adjacency.
        keys: Each one's position in the batch's `edge_index`, if they are not in that order.
        residence: For edges on a device, what it keeps of the graph.
    """

    targets: HopPartition
    sources: HopPartition
    follows_hops = True  # whether no source is more than one hop beyond its target

    def __init__(
        self,
        graph: Graph,
        targets: HopPartition,
        sources: HopPartition,
        matrix: Csr,
        entries: Tensor,
        keys: Tensor | None = None,
        residence: Residence | None = None,
    ) -> None:
        super().__init__(graph, targets, sources)
        self._matrix, self._entries, self._keys, self._residence = matrix, entries, keys, residence
        self.span = matrix.nnz
        self.is_on_device = residence is not None
        self._is_alone = targets.axes == (1, 1, 1)

    @classmethod
    def as_given(cls, graph: Graph, targets: HopPartition, sources: HopPartition) -> Self:
        """All edges of a batch from the user's loader."""
        indptr, entries = row_entries(graph.adjacency.indptr, targets.slots)
        columns = ids_of(torch.arange(sources.num_nodes, device="cpu"), sources.num_nodes)
        indices = columns.to(index_dtype(sources.num_nodes))[graph.adjacency.indices[entries]]
        matrix = Csr(indptr, indices, sources.num_nodes)
        return cls(graph, targets, sources, matrix, entries, graph.edge_ids[entries].long())

    @cached_property
    def on_host(self) -> "HopSubgraph":
        if self._residence is None:
            return self
        ends = self.targets.on_host, self.sources.on_host
        return HopSubgraph(self.graph, *ends, self._matrix.to("cpu"), self._entries.cpu())

    @property
    def num_edges(self) -> int | None:
        """On a grid it travels all the same, with the sizes of the block's sides."""
        return self.span if self._is_alone else None

    def _cut_own_edges(self) -> OwnEdges:
        matrix, targets = self._matrix, self.targets
        if self._is_alone:
            ends = matrix.indptr.new_empty((2, matrix.nnz))
            ends[0], ends[1] = matrix.indices, matrix.row_indices()
            return OwnEdges(self._entries, self.block_edge_ids(), ends)
        indptr, numbers = row_entries(matrix.indptr, targets.own_positions)
        rows = targets.own_positions.repeat_interleave(indptr.diff())
        return OwnEdges(self._entries[numbers], numbers, torch.stack([matrix.indices[numbers].long(), rows]))

    def own_edge_ids(self) -> Tensor:
        ids = self.graph.edge_ids if self._residence is None else self._residence.edge_ids(self.graph)
        if ids is None:
            return self.on_host.own_edge_ids()
        return ids.index_select(0, self._entries if self._is_alone else self.own_edges.entries).long()

    def edge_ids_in_order(self) -> Tensor:
        return self.own_edge_ids()

    def own_values(self, name: str) -> Tensor:
        return self.block_values(name) if self._is_alone else super().own_values(name)

    def block_values(self, name: str) -> Tensor:
        if self._residence is None:
            return super().block_values(name)
        if (values := self._residence.edge_values(self.graph, name)) is None:
            return self.on_host.block_values(name)
        return values.take(self._entries)

    def block_edge_ids(self) -> Tensor:
        if not self._is_alone:
            return self._cut()[1]
        return torch.arange(self.span, device=self._entries.device) if self._keys is None else self._keys

    def in_order(self) -> tuple[Tensor, Tensor, Tensor]:
        edges = self.own_edges
        return self.graph.edge_rows(edges.entries), edges.ids, edges.edge_index

    def rows_in_order(self, ids: Tensor) -> Tensor:
        return self.graph.edge_rows(self.on_host._entries) if self._keys is None else super().rows_in_order(ids)

    def upload_block(self, device: torch.device) -> list[Tensor]:
        if self._is_alone:
            self.reaches = self._reaches()
        return super().upload_block(device)

    def _reaches(self) -> list[Reach]:
        matrix, rows = self._matrix, self.targets.hop_bounds
        loops = matrix.diagonal_entries(0, 0, min(matrix.shape))[1] if self._may_loop else matrix.indptr[:0]
        columns = [*self.sources.hop_bounds[1:], self.sources.num_nodes]
        if not self.follows_hops:
            named = (matrix.indices[:count] for count in matrix.indptr[rows].tolist())
            columns = [
                max(bound, int(own.max()) + 1 if len(own) else 0) for bound, own in zip(columns, named, strict=True)
            ]
        counts = matrix.indptr[rows].tolist(), columns, np.searchsorted(loops.numpy(), rows).tolist()
        return [Reach(*sizes) for sizes in zip(rows, *counts, strict=True)]

    @property
    def _may_loop(self) -> bool:
        return self.graph.has_loops and self.targets is self.sources

    def _count_loops(self) -> int:
        (i, j, _), nodes = self.targets.coordinates, self.targets
        first_row, first_column = int(nodes.target_counts[:j].sum()), int(nodes.source_counts[:i].sum())
        return len(self.block().diagonal_entries(first_row, first_column, int(nodes.target_counts[j].sum()))[0])

    @cached_method
    def _block_and_entries(self) -> tuple[Csr, Tensor | None]:
        if self._is_alone:
            return self._matrix, self._entries
        block, numbers = self._cut()
        return block, self._entries[numbers]

    @cached_method
    def _cut(self) -> tuple[Csr, Tensor]:
        """The block of a rank on a grid, and the number of each of its entries among the batch's edges."""
        sources = self.sources.along(of_sources=True)
        indptr, numbers = row_entries(self._matrix.indptr, self.targets.along(of_sources=False))
        columns = column_positions(sources, self.sources.num_nodes)[self._matrix.indices[numbers]]
        kept = (columns >= 0).nonzero()[:, 0]
        return Pattern(torch.searchsorted(kept, indptr), columns[kept], len(sources)).matrix(None), numbers[kept]
