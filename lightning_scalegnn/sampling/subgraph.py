"""A rank's share of a sample's edges, cut out of the graph without communication."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_scalegnn.graph.attributes import Kind
from lightning_scalegnn.graph.graph import Graph
from lightning_scalegnn.paging import Offloader
from lightning_scalegnn.paging.chunks import spans
from lightning_scalegnn.sampling.partition import NodePartition
from lightning_scalegnn.sampling.subset import Subset
from scalegnn_kernels import Csr, cut_block

_ENTRY_BYTES = 32  # what cutting holds of an edge


class OwnEdges(NamedTuple):
    entries: Tensor  # in the graph's adjacency
    ids: Tensor  # positions in the graph's `edge_index`
    edge_index: Tensor  # in the batch's row numbers


class LocalSubgraph:
    """What one rank holds of the subgraph that a batch's nodes induce. Each part is cut when first needed.

    Args:
        nodes: The edges' targets.
        sources: Their sources, if those are other nodes.
        adjacency: The copy, perhaps on a GPU, that the block is cut from.
        offloader: If given, everything is cut in runs, and joined where the offloader has room.
        drawn: If given, `own_edges` has only these entries, whose ends must be in the batch.
    """

    def __init__(
        self,
        graph: Graph,
        nodes: NodePartition,
        sources: NodePartition | None = None,
        adjacency: Csr | None = None,
        offloader: Offloader | None = None,
        drawn: Subset | None = None,
    ) -> None:
        self.graph, self.nodes, self.sources, self.drawn = graph, nodes, sources or nodes, drawn
        self._adjacency, self._offloader = adjacency or graph.adjacency, offloader

    @property
    def num_edges(self) -> int | None:
        """Of the whole batch, if this rank can tell alone."""
        if self.drawn is not None:
            return self.drawn.size
        is_whole = self.nodes.subset is None and self.sources.subset is None
        return self.graph.num_edges if is_whole or self.graph.num_edges == 0 else None

    def own_lists(self, name: str) -> tuple[Tensor, Tensor]:
        return self.graph.take_lists(name, self.graph.node_rows(self.nodes.own_slots))

    def own_values(self, name: str) -> Any:
        """An attribute of this rank's nodes, or of the edges that end in them."""
        if self.graph.attributes[name].kind is Kind.NODE:
            return self._take(name, self.nodes.own_slots, self.graph.node_rows)
        return self._take(name, self.own_edges.entries, self.graph.edge_rows)

    @cached_property
    def block(self) -> Csr:
        """Destinations in parts (i, *, *) by sources in parts (*, j, *), without values."""
        return self._block_and_entries[0]

    def block_values(self, name: str) -> Tensor:
        """An edge attribute, in the order of the block's entries."""
        return self._take(name, self._block_entries(), self.graph.edge_rows)

    def block_edge_ids(self) -> Tensor:
        """Each entry's position in the graph's `edge_index`."""
        return self._in_runs(lambda entries: self.graph.edge_ids[entries].long(), self._block_entries())

    @cached_property
    def own_edges(self) -> OwnEdges:
        """The edges that end in this rank's nodes. Fused layers never ask for them."""
        slots, positions = self.nodes.own_slots, self.nodes.own_positions
        if self.drawn is not None:
            return self._drawn_edges(self.drawn, slots, positions)
        runs = (self._edges_into(slots[run], positions[run]) for run in self._runs_of_rows(slots))
        return OwnEdges(*self._joined(runs, (0, 0, 1)))

    def _edges_into(self, slots: Tensor, positions: Tensor) -> OwnEdges:
        adjacency, nodes = self.graph.adjacency, self.sources
        if (
            nodes.subset is None and self.nodes.subset is None
        ):  # The rows are consecutive, and a source's slot is its place.
            matrix = adjacency.take_rows(slots)
            entries: Any = torch.arange(matrix.nnz) + adjacency.indptr[slots[:1]].sum()
        else:
            matrix, entries = cut_block(adjacency, slots, nodes.all_slots, with_entries=True)
        sources, targets = nodes.positions(matrix.indices.long()), positions[matrix.row_indices()]
        return OwnEdges(entries, self.graph.edge_ids[entries].long(), torch.stack([sources, targets]))

    def _drawn_edges(self, drawn: Subset, slots: Tensor, positions: Tensor) -> OwnEdges:
        adjacency, nodes = self.graph.adjacency, self.sources
        span = adjacency.indptr[[int(slots[0]), int(slots[-1]) + 1]].tolist() if len(slots) else [0, 0]
        entries = torch.from_numpy(drawn.within([span])[0])
        sources = adjacency.indices[entries].long()
        sources = nodes.positions(sources if nodes.subset is None else torch.searchsorted(nodes.all_slots, sources))
        targets = positions[torch.searchsorted(adjacency.indptr[slots], entries, right=True) - 1]
        return OwnEdges(entries, self.graph.edge_ids[entries].long(), torch.stack([sources, targets]))

    def _take(self, name: str, items: Tensor, rows_of: Callable[[Tensor], Tensor]) -> Any:
        _, value, dim = self.graph.attributes[name]
        row_bytes = 2 * value.nbytes // max(1, value.size(dim))  # 16 bits become 32.
        return self._in_runs(lambda run: self.graph.take(name, rows_of(run)), items, dim, row_bytes)

    def _in_runs(self, make: Callable[[Tensor], Tensor], items: Tensor, dim: int = 0, item_bytes: int = 0) -> Tensor:
        runs = (
            [slice(None)] if self._offloader is None else spans(self._offloader, len(items), item_bytes + _ENTRY_BYTES)
        )
        return self._joined(([make(items[run])] for run in runs), [dim])[0]

    def _runs_of_rows(self, slots: Tensor) -> list[slice]:
        if self._offloader is None:
            return [slice(None)]
        indptr = self.graph.adjacency.indptr
        run_of = (indptr[slots + 1] - indptr[slots]).cumsum(0) // max(1, self._offloader.chunk_bytes // _ENTRY_BYTES)
        lengths = run_of.unique_consecutive(return_counts=True)[1].tolist() or [0]
        return [slice(*ends) for ends in pairwise(accumulate(lengths, initial=0))]

    def _joined(self, runs: Iterator[Sequence[Tensor]], dims: Sequence[int]) -> Sequence[Tensor]:
        return next(runs) if self._offloader is None else self._offloader.joined(runs, dims)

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
        targets, sources = self.nodes.targets, self.sources.sources
        if self._offloader is None:
            return cut_block(self._adjacency, targets, sources, with_entries)
        adjacency = self._adjacency
        if (len(targets), len(sources)) == adjacency.shape and not with_entries:
            return Csr(adjacency.indptr, adjacency.indices, adjacency.num_cols), None  # without the graph's caches

        def cut(run: slice) -> list[Any]:
            matrix, entries = cut_block(adjacency, targets[run], sources, with_entries)
            return [matrix.indptr.diff(), matrix.indices, entries][: 2 + with_entries]

        lengths, indices, *entries = self._joined(map(cut, self._runs_of_rows(targets)), [0] * (2 + with_entries))
        return Csr(torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]), indices, len(sources)), next(
            iter(entries), None
        )
