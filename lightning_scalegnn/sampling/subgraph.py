"""A rank's share of a sample's edges, cut out of the graph without communication."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_scalegnn.graph import Graph, Kind
from lightning_scalegnn.paging import Offloader
from lightning_scalegnn.paging.chunks import spans
from lightning_scalegnn.sampling.partition import NodePartition
from lightning_scalegnn.sampling.subset import Subset
from lightning_scalegnn.sampling.usage import Usage, usage_of
from lightning_scalegnn.utils.caching import cached_method
from lightning_scalegnn.utils.device import upload
from scalegnn_kernels import Csr, cut_block
from scalegnn_kernels.csr import Pattern
from scalegnn_kernels.transposing import Corners, CornersAsked

_ENTRY_BYTES = 32  # what cutting holds of an edge


class Reach(NamedTuple):
    """What a matrix's first `rows` hold. With it, the host can cut them off without asking a device."""

    rows: int
    entries: int
    columns: int  # They name only so many of the first.
    loops: int


def give_corners(pattern: Pattern, reaches: Sequence[Reach], asked: CornersAsked | None = None) -> Corners:
    """Let a pattern in hop order, and its first rows, get their transposes without a sort."""
    corners = Corners(pattern, [(reach.entries, reach.columns) for reach in reaches[:-1]], asked)
    pattern.corners = corners
    if pattern.known is None:
        pattern.known = corners.transpose(pattern.shape[0], len(pattern.indices), pattern.shape[1])
    return corners


class OwnEdges(NamedTuple):
    entries: Tensor  # in the graph's adjacency
    ids: Tensor  # positions in the graph's `edge_index`, or for neighbourhoods in the batch's
    edge_index: Tensor  # in the batch's row numbers


class EdgeKeys:
    """The ids of a subgraph's own edges. Once they are cut, it holds nothing else, and so keeps no block alive."""

    def __init__(self, source: "Tensor | LocalSubgraph") -> None:
        self.source = source

    def on(self, device: torch.device) -> Tensor:
        return upload(self.source if isinstance(self.source, Tensor) else self.source.own_edges.ids, device)


class LocalSubgraph:
    """What one rank holds of the edges of one type that a batch's nodes induce. Each piece is cut when first needed.

    Args:
        offloader: If given, everything is cut in runs, and joined where the offloader has room.
        drawn: If given, `own_edges` has only these entries, whose ends must be in the batch.

    Attributes:
        num_loops: In the block, if that is known without a search.
        span: What the edges' ids are below.
        reaches: For a block in hop order on a device, what each hop and those before it hold.
    """

    reaches: Sequence[Reach] = ()
    is_on_device = False  # whether the block was cut there

    def __init__(
        self,
        graph: Graph,
        targets: NodePartition,
        sources: NodePartition,
        offloader: Offloader | None = None,
        drawn: Subset | None = None,
    ) -> None:
        self.graph, self.targets, self.sources, self.drawn = graph, targets, sources, drawn
        self._offloader, self.num_loops = offloader, None if graph.has_loops else 0
        self._uploaded: Csr | None = None
        self._waiting_keys: list[weakref.ref[EdgeKeys]] = []
        self._has_all_nodes, self.span = targets.is_whole and sources.is_whole, graph.num_edges

    @property
    def on_host(self) -> "LocalSubgraph":
        return self

    @property
    def num_edges(self) -> int | None:
        """Of the whole batch, if this rank can tell alone."""
        if self.drawn is not None:
            return self.drawn.size
        return self.graph.num_edges if self._has_all_nodes or self.graph.num_edges == 0 else None

    @property
    def is_as_given(self) -> bool:
        """Whether the batch's `edge_index` is the graph's own."""
        return self.drawn is None and self.targets.is_in_id_order and self.sources.is_in_id_order

    @property
    def keeps_order(self) -> bool:
        """Whether edges that are sorted by their ends in the graph are so in the batch, as no seeds come first."""
        return all(nodes.is_in_id_order or len(nodes.hop_bounds) == 1 for nodes in (self.sources, self.targets))

    def block(self) -> Csr:
        """Targets in parts (i, *, *) by sources in parts (*, j, *), without values."""
        return self._uploaded or self._block_and_entries()[0]

    @cached_method
    def usage(self) -> list[Usage | None]:
        """Of the block's targets, and of its sources."""
        block, (i, j, _) = self._block_and_entries()[0], self.targets.coordinates
        targets, sources = self.targets.target_counts.sum(1).tolist(), self.sources.source_counts.sum(1).tolist()
        return [usage_of(block, targets, j, of_columns=False), usage_of(block, sources, i, of_columns=True)]

    def cut_ahead(self) -> None:
        """Cut the block now, rather than when a layer needs it."""
        self.block()
        if self.targets.axes != (1, 1, 1):
            self.usage()

    def upload_block(self, device: torch.device) -> list[Tensor]:
        """Cut the block and start its way to a device. Returns its tensors there."""
        block = self.block()
        self.usage()
        if self.num_loops is None and self.targets is self.sources:
            self.num_loops = self._count_loops()
        self._uploaded = Csr(upload(block.indptr, device), upload(block.indices, device), block.num_cols)
        return [self._uploaded.indptr, self._uploaded.indices]

    def _count_loops(self) -> int:
        return int(self.graph.loop_counts(self.targets.fibre).sum())

    def whole_degrees(self, weight: str | None, outgoing: bool) -> Tensor:
        """For the nodes of this rank's fibre, the weight of their edges in the whole graph, loops aside."""
        return self.graph.degrees(self.targets.fibre, weight, outgoing)

    def block_values(self, name: str) -> Tensor:
        """An edge attribute, in the order of the block's entries."""
        return take_in_runs(self.graph, name, self._block_entries(), self.graph.edge_rows, self._offloader)

    def block_edge_ids(self) -> Tensor:
        """Each entry's position in the graph's `edge_index`."""
        return _in_runs(lambda entries: self.graph.edge_ids[entries].long(), self._block_entries(), self._offloader)

    @cached_property
    def own_edges(self) -> OwnEdges:
        """The edges that end in this rank's nodes. Fused layers never ask for them."""
        edges = self._cut_own_edges()
        for waiting in self._waiting_keys:
            if (keys := waiting()) is not None:
                keys.source = edges.ids
        return edges

    def keys(self) -> EdgeKeys:
        """What a layout of `own_edges` orders its rows by."""
        if "own_edges" in vars(self):
            return EdgeKeys(self.own_edges.ids)
        keys = EdgeKeys(self)
        self._waiting_keys.append(weakref.ref(keys))
        return keys

    def _cut_own_edges(self) -> OwnEdges:
        slots, positions = self.targets.own_slots, self.targets.own_positions
        if self.drawn is not None:
            return self._drawn_edges(self.drawn, slots, positions)
        runs = (self._edges_into(slots[run], positions[run]) for run in self._runs_of_rows(slots))
        return OwnEdges(*_joined(runs, (0, 0, 1), self._offloader))

    def own_edge_ids(self) -> Tensor:
        """The positions of `own_edges` in the graph's `edge_index`."""
        return self.own_edges.ids.clone()

    def edge_ids_in_order(self) -> Tensor:
        """The same for a rank that has all edges, in the batch's order."""
        return self.in_order()[1]

    def own_values(self, name: str) -> Tensor:
        """An attribute of `own_edges`."""
        return take_in_runs(self.graph, name, self.own_edges.entries, self.graph.edge_rows, self._offloader)

    def in_order(self) -> tuple[Tensor, Tensor, Tensor]:
        """For a rank that has all edges, in the batch's order: their `edge_rows`, their ids, and the `edge_index`."""
        if self.is_as_given:
            rows, edge_index = self.graph.listed_edges
            return rows, torch.arange(len(rows)), edge_index.to(torch.long, copy=True)
        edges = self.own_edges
        ids, order = edges.ids.sort()
        return self.graph.edge_rows(edges.entries[order]), ids, edges.edge_index[:, order]

    def rows_in_order(self, ids: Tensor) -> Tensor:
        """Where a graph in memory holds the batch's edges, given the ids of all ranks' `own_edges`."""
        return ids.sort().values.cpu()

    def _edges_into(self, slots: Tensor, positions: Tensor) -> OwnEdges:
        adjacency = self.graph.adjacency
        if self._has_all_nodes:  # The rows are consecutive, and a source's slot is its place.
            matrix = adjacency.take_rows(slots)
            entries: Tensor | None = torch.arange(matrix.nnz) + adjacency.indptr[slots[:1]].sum()
        else:
            matrix, entries = cut_block(adjacency, slots, self.sources.all_slots, with_entries=True)
        assert entries is not None
        return self._listed(entries, matrix.indices.long(), positions[matrix.row_indices()])

    def _drawn_edges(self, drawn: Subset, slots: Tensor, positions: Tensor) -> OwnEdges:
        adjacency = self.graph.adjacency
        span = adjacency.indptr[[int(slots[0]), int(slots[-1]) + 1]].tolist() if len(slots) else [0, 0]
        entries = torch.from_numpy(drawn.within([span])[0])
        sources = adjacency.indices[entries].long()
        places = sources if self.sources.subset is None else torch.searchsorted(self.sources.all_slots, sources)
        targets = positions[torch.searchsorted(adjacency.indptr[slots], entries, right=True) - 1]
        return self._listed(entries, places, targets)

    def _listed(self, entries: Tensor, source_places: Tensor, target_positions: Tensor) -> OwnEdges:
        edge_index = torch.stack([self.sources.positions(source_places), target_positions])
        return OwnEdges(entries, self.graph.edge_ids[entries].long(), edge_index)

    def _runs_of_rows(self, slots: Tensor) -> list[slice]:
        if self._offloader is None:
            return [slice(None)]
        indptr, entries_in_run = self.graph.adjacency.indptr, max(1, self._offloader.chunk_bytes // _ENTRY_BYTES)
        run_of = (indptr[slots + 1] - indptr[slots]).cumsum(0) // entries_in_run
        lengths = run_of.unique_consecutive(return_counts=True)[1].tolist() or [0]
        return [slice(*ends) for ends in pairwise(accumulate(lengths, initial=0))]

    @cached_method
    def _block_and_entries(self) -> tuple[Csr, Tensor | None]:
        # Keep the entries only if some attribute could serve as the edges' weight.
        edge_values = [a.value for a in self.graph.attributes.values() if a.kind in (Kind.EDGE, Kind.ADJACENCY)]
        return self._cut_block(any(getattr(value, "ndim", 0) == 1 for value in edge_values))

    def _block_entries(self) -> Tensor:
        entries = self._block_and_entries()[1]
        if entries is None:
            entries = self._cut_block(with_entries=True)[1]
        assert entries is not None
        return entries

    def _cut_block(self, with_entries: bool) -> tuple[Csr, Tensor | None]:
        adjacency, targets, sources = self.graph.adjacency, self.targets.targets, self.sources.sources
        if self._offloader is None:
            return cut_block(adjacency, targets, sources, with_entries)
        if (len(targets), len(sources)) == adjacency.shape and not with_entries:
            return Csr(adjacency.indptr, adjacency.indices, adjacency.num_cols), None  # without the graph's caches

        def cut(run: slice) -> list[Tensor]:
            matrix, entries = cut_block(adjacency, targets[run], sources, with_entries)
            arrays = [matrix.indptr.diff(), matrix.indices]
            return arrays if entries is None else [*arrays, entries]

        dims = [0, 0, 0] if with_entries else [0, 0]
        lengths, indices, *entries = self._offloader.joined(map(cut, self._runs_of_rows(targets)), dims)
        indptr = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        return Csr(indptr, indices, len(sources)), entries[0] if with_entries else None


def take_in_runs(
    graph: Graph, name: str, items: Tensor, rows_of: Callable[[Tensor], Tensor], offloader: Offloader | None
) -> Tensor:
    """An attribute's values at `rows_of(items)`."""
    _, value, dim = graph.attributes[name]
    row_bytes = 2 * value.nbytes // max(1, value.size(dim))  # 16 bits become 32.
    return _in_runs(lambda run: graph.take(name, rows_of(run)), items, offloader, dim, row_bytes)


def _in_runs(
    make: Callable[[Tensor], Tensor], items: Tensor, offloader: Offloader | None, dim: int = 0, item_bytes: int = 0
) -> Tensor:
    if offloader is None:
        return make(items)
    runs = spans(offloader, len(items), item_bytes + _ENTRY_BYTES)
    return offloader.joined(([make(items[run])] for run in runs), [dim])[0]


def _joined(runs: Iterator[Sequence[Tensor]], dims: Sequence[int], offloader: Offloader | None) -> Sequence[Tensor]:
    return next(runs) if offloader is None else offloader.joined(runs, dims)
