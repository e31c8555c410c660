"""A rank's share of a sample's edges, cut out of the graph without communication."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_scalegnn.graph.attributes import Kind
from lightning_scalegnn.graph.graph import Graph
from lightning_scalegnn.graph.placement import Placement
from scalegnn_kernels import Csr, cut_block


class Edges(NamedTuple):
    entries: Tensor  # in the graph's adjacency
    ids: Tensor  # positions in the graph's `edge_index`
    edge_index: Tensor  # in the batch's row numbers


class Cut:
    """What one rank holds of the subgraph that a batch's nodes induce. Each part is cut when first needed."""

    def __init__(self, graph: Graph, nodes: Placement, adjacency: Csr | None = None) -> None:
        self.graph, self.nodes = graph, nodes
        self._adjacency = adjacency or graph.adjacency  # the copy, perhaps on a GPU, that the block is cut from

    def own_values(self, name: str) -> Any:
        """An attribute of this rank's nodes, or of the edges that end in them."""
        is_of_nodes = self.graph.attributes[name].kind is Kind.NODE
        return self.graph.take(name, self._own_rows if is_of_nodes else self.graph.edge_rows(self.own_edges.entries))

    @cached_property
    def block(self) -> Csr:
        """Destinations in parts (i, *, *) by sources in parts (*, j, *), without values."""
        return self._block_and_entries[0]

    def block_values(self, name: str) -> Tensor:
        """An edge attribute, in the order of the block's entries."""
        return self.graph.take(name, self.graph.edge_rows(self._block_entries()))

    def block_edge_ids(self) -> Tensor:
        """Each entry's position in the graph's `edge_index`."""
        return self.graph.edge_ids[self._block_entries()].long()

    @cached_property
    def own_edges(self) -> Edges:
        """The edges that end in this rank's nodes. Fused layers never ask for them."""
        adjacency, nodes = self.graph.adjacency, self.nodes
        if nodes.subset is None:  # The rows are consecutive, and a source's slot is its place.
            matrix = adjacency.take_rows(nodes.own_slots)
            entries: Any = torch.arange(matrix.nnz) + adjacency.indptr[nodes.own_slots[:1]].sum()
        else:
            matrix, entries = cut_block(adjacency, nodes.own_slots, nodes.all_slots, with_entries=True)
        sources, targets = nodes.positions(matrix.indices.long()), nodes.own_positions[matrix.row_indices()]
        return Edges(entries, self.graph.edge_ids[entries].long(), torch.stack([sources, targets]))

    @cached_property
    def _own_rows(self) -> Tensor:
        return self.graph.node_rows(self.nodes.own_slots)

    @cached_property
    def _block_and_entries(self) -> tuple[Csr, Tensor | None]:
        # Keep the entries only if some attribute could serve as the edges' weight.
        edge_values = [a.value for a in self.graph.attributes.values() if a.kind in (Kind.EDGE, Kind.ADJACENCY)]
        return self._cut_block(any(getattr(value, "ndim", 0) == 1 for value in edge_values))

    def _block_entries(self) -> Tensor:
        entries = self._block_and_entries[1]
        if entries is None:
            entries = self._cut_block(with_entries=True)[1]
        assert entries is not None
        return entries.cpu()

    def _cut_block(self, with_entries: bool) -> tuple[Csr, Tensor | None]:
        return cut_block(self._adjacency, self.nodes.targets, self.nodes.sources, with_entries)
