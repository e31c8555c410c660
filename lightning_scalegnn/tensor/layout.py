"""How the rows of a tensor are spread over a replica's ranks."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_scalegnn.comm import Grid, even_counts
from lightning_scalegnn.ops.executor import executor_of
from lightning_scalegnn.tensor.copies import Copy, find_equal
from lightning_scalegnn.tensor.route import Route
from lightning_scalegnn.utils.caching import cached_method
from lightning_scalegnn.utils.device import upload
from scalegnn_kernels.rows import positions_of


class Selection(NamedTuple):
    """Some rows of a layout. They stay on their ranks."""

    layout: "Layout"
    indices: Tensor  # which local rows
    are_first: bool = False  # whether they are the first of those


class Layout:
    """Rows are ordered by their *keys*, which are distinct, below `span`, and the same on every grid.

    A row's *position* is its index in the whole tensor. Its *place* is its index once all ranks' rows are
    joined in rank order. Tensors whose rows correspond share one `Layout` object, and then combine locally.

    Args:
        keys: A key for each local row, or a function that returns them when they are first needed.
        nodes: The layout of the batch's nodes, if this is not it.
    """

    tensor_class: type | None = None  # for tensors with this layout, or one derived from it, if they need their own
    is_sample = False  # of a batch's nodes: whether the DataModule drew them
    is_of_table = False  # whether the rows are a table's, in its own order whatever the batch's is
    is_of_sampled_edges = False
    is_whole_in_other_order = False  # whether these are all of a graph's nodes, and not in the order of their ids

    def __init__(
        self, grid: Grid, length: int, span: int, keys: Tensor | Callable[[], Tensor], nodes: "Layout | None"
    ) -> None:
        self.grid, self.group, self.length, self.span = grid, grid.replica, length, span
        self._keys, self._nodes = keys, nodes
        self.executor = executor_of(grid)
        self.siblings: Sequence[Layout] = ()  # of a batch's nodes: those of all its types
        self.known_counts: list[int] | None = None
        # On one rank, in hop order: then work is deferred through all layers, and done only for the first rows.
        self.is_trimmed = False
        self.least_trimmed = 0  # the seeds, if they are known
        self.has_gathers = False  # whether these are edges, for which some gather has been deferred
        self.merged_from: tuple[Layout, int] | None = None
        self.stacked_from: tuple[Layout, int] | None = None
        self.taken_from: Selection | None = None  # another layout, and which of its local rows these are

    @property
    def nodes(self) -> "Layout":
        return self._nodes or self

    @cached_property
    def keys(self) -> Tensor:
        return self._keys() if callable(self._keys) else self._keys

    @property
    def size(self) -> int:
        """The number of local rows."""
        return len(self.keys) if self.known_counts is None else self.known_counts[self.group.rank]

    def counts(self) -> list[int]:
        """Each rank's number of rows. Collective."""
        self.known_counts = self.known_counts or self.group.all_gather_int(self.size)
        return self.known_counts

    def target_counts(self) -> np.ndarray:
        """The rows of ranks (i, *, *). Collective."""
        return np.reshape(self.counts(), self.grid.shape.axes)[self.grid.x.rank]

    def source_counts(self) -> np.ndarray:
        """The rows of ranks (*, j, *). Collective."""
        return np.reshape(self.counts(), self.grid.shape.axes)[:, self.grid.y.rank]

    @cached_method
    def positions(self) -> Tensor:
        """Each local row's position. Collective where the keys have gaps: it sorts them across the ranks."""
        if self.span == self.length:
            return self.keys
        route = Route(self.block_distributed(self.span, like_nodes=False), self.keys)
        before = sum(self.group.all_gather_int(len(route.indices))[: self.group.rank])
        ranks = torch.arange(before, before + len(route.indices), device=route.indices.device)
        return route.answer(torch.empty_like(ranks).index_copy_(0, route.indices.argsort(), ranks))

    def places(self, positions: Tensor) -> Tensor:
        """The places of the rows at these positions. Collective."""
        if self.is_trimmed:
            return positions
        return Route(self.block_distributed(self.length, like_nodes=False), positions).fetch(self._directory())

    @cached_method
    def _directory(self) -> Tensor:
        """Every row's place, block-distributed by position."""
        directory, start = self.block_distributed(self.length, like_nodes=False), sum(self.counts()[: self.group.rank])
        route = Route(directory, self.positions())
        places = route.send(torch.arange(start, start + self.size, device=self.keys.device))
        return places.new_empty(directory.size).index_copy_(0, route.indices, places)

    @cached_method
    def gather_order(self) -> Tensor:
        """The place of every row, by position. Collective, and as long as the whole tensor."""
        return self.group.all_gather(self.keys, self.counts()).argsort()

    def block_distributed(self, length: int, like_nodes: bool = True) -> "Layout":
        """A layout for an ordinary tensor of this batch that is to be sharded."""
        nodes = self.nodes
        for rows in (nodes, *nodes.siblings) if like_nodes else ():
            if rows.length == length:
                return rows
        grid = self.grid
        return grid.memo.get(("even", nodes, length), lambda: Runs(grid, even_counts(length, self.group.size), nodes))

    def known_rows(self, length: int) -> "Layout | None":
        """Those with this length: these rows, a set of the batch's nodes, or as many copies of one as these have."""
        node_sets = self.nodes, *self.nodes.siblings
        for rows in (self, *node_sets):
            if rows.length == length:
                return rows
        copies = 1 if self.stacked_from is None else self.stacked_from[1]
        return next((rows.stacked(copies) for rows in node_sets if rows.length * copies == length), None)

    def where(self, local_mask: Tensor, counts: Sequence[int] | None = None) -> Selection:
        """The rows where the mask is set. Given their number on each rank, it neither communicates nor waits."""
        indices = upload(positions_of(local_mask, counts[self.group.rank] if counts else None), self.keys.device)
        counts = counts or self.group.all_gather_int(len(indices))
        selection = self._selection(indices, sum(counts), self.span, lambda: self.keys[indices])
        selection.layout.known_counts = list(counts)
        return selection

    def first(self, length: int, counts: list[int]) -> Selection:
        """The first positions of a layout whose local rows are in order, given how many of them each rank has."""

        def build() -> Selection:
            count = counts[self.group.rank]
            keys = self.keys[:count]
            indices = keys if self.is_trimmed else torch.arange(count, device=keys.device)  # Those keys count from 0.
            layout, indices, _ = self._selection(indices, length, length, keys)
            layout.known_counts, layout.is_trimmed = counts, self.is_trimmed
            return Selection(layout, indices, are_first=True)

        return self.grid.memo.get(("first", self, length), build)

    def sliced(self, rows: range) -> Selection:
        if self.is_trimmed and rows == range(len(rows)):
            return self.first(len(rows), [len(rows)])

        def build() -> Selection:
            offsets = self.positions() - rows.start
            is_inside = (offsets >= 0) & (self.positions() < rows.stop) & (offsets % rows.step == 0)
            indices = positions_of(is_inside, len(rows) if self.group.size == 1 else None)
            return self._selection(indices, len(rows), len(rows), offsets[indices] // rows.step)

        return self.grid.memo.get(("slice", self, rows), build)

    def picked(self, index: Tensor, wrap: bool = True) -> Selection:
        """The rows that an ordinary mask or list of positions names. Equal indices give one layout.

        Args:
            wrap: Whether a negative position counts from the end.
        """
        key = "picked", self, index.dtype, len(index), index.device
        known: list[tuple[Copy, tuple[Selection, int]]] = self.grid.memo.get(key, list)
        if (found := find_equal(known, [index])) is None:
            known[:] = [*known[-3:], (Copy([index]), found := self._picked(index))]
        selection, lowest = found
        if lowest < 0 and not wrap:
            raise IndexError(f"Index {lowest} is out of bounds for a tensor with {self.length} rows.")
        return selection

    def _picked(self, index: Tensor) -> tuple[Selection, int]:
        """With the lowest position."""
        if index.dtype == torch.bool:
            mask = upload(index, self.keys.device)[self.positions()]
            indices = positions_of(mask, None)
            return self._selection(indices, int(index.sum()), self.span, self.keys[indices]), 0
        lowest, highest = torch.stack(index.aminmax()).tolist() if len(index) else (0, -1)
        if highest >= self.length or lowest < -self.length:
            outside = highest if highest >= self.length else lowest
            raise IndexError(f"Index {outside} is out of bounds for a tensor with {self.length} rows.")
        index = upload(index.long(), self.keys.device)
        return self._listed(index % self.length if lowest < 0 else index), lowest

    def _listed(self, index: Tensor) -> Selection:
        if self.group.size == 1:
            keys = torch.arange(len(index), device=index.device)
            return self._selection(self.places(index).clone(), len(index), len(index), keys)
        positions, order = self.positions().sort()
        found = torch.searchsorted(positions, index)
        keys = (torch.cat([positions, positions.new_full((1,), -1)])[found] == index).nonzero().squeeze(1)
        return self._selection(order[found[keys]], len(index), len(index), keys)

    def _selection(self, indices: Tensor, length: int, span: int, keys: Tensor | Callable[[], Tensor]) -> Selection:
        layout = Layout(self.grid, length, span, keys, self.nodes)
        layout.taken_from = Selection(self, indices)
        return Selection(layout, indices)

    def merged(self, factor: int) -> "Layout":
        """Each row as `factor` consecutive rows, as after flattening it."""

        def build() -> Layout:
            keys = (self.keys[:, None] * factor + torch.arange(factor, device=self.keys.device)).view(-1)
            layout = Layout(self.grid, self.length * factor, self.span * factor, keys, self.nodes)
            layout.merged_from = self, factor
            return layout

        if self.merged_from is not None and factor > 1:
            return self.merged_from[0].merged(self.merged_from[1] * factor)
        return self if factor == 1 else self.grid.memo.get(("merged", self, factor), build)

    def stacked(self, copies: int) -> "Layout":
        """All rows, `copies` times over, as after folding a batch dim into them."""

        def build() -> Layout:
            keys = (torch.arange(copies, device=self.keys.device)[:, None] * self.span + self.keys).view(-1)
            layout = Layout(self.grid, self.length * copies, self.span * copies, keys, self.nodes)
            layout.stacked_from = self, copies
            layout.is_of_table = self.is_of_table
            return layout

        if copies == 1:
            return self
        if self.merged_from is not None:
            return self.merged_from[0].stacked(copies).merged(self.merged_from[1])
        if self.stacked_from is not None:
            return self.stacked_from[0].stacked(self.stacked_from[1] * copies)
        return self.grid.memo.get(("stacked", self, copies), build)


class Runs(Layout):
    """Consecutive positions, with `counts` of them on each rank, so a row's place is its position."""

    def __init__(self, grid: Grid, counts: Sequence[int], nodes: Layout | None = None) -> None:
        rank, length = grid.replica.rank, sum(counts)
        start, end = sum(counts[:rank]), sum(counts[: rank + 1])
        super().__init__(grid, length, length, lambda: torch.arange(start, end, device=grid.device), nodes)
        self.known_counts = list(counts)

    def places(self, positions: Tensor) -> Tensor:
        return positions


def joined(parts: Sequence[Layout]) -> Layout:
    """The rows of `parts`, one after the other."""

    def build() -> Layout:
        *offsets, span = accumulate((part.span for part in parts), initial=0)
        keys = torch.cat([part.keys + offset for part, offset in zip(parts, offsets, strict=True)])
        layout = Layout(parts[0].grid, sum(part.length for part in parts), span, keys, parts[0].nodes)
        layout.is_of_table = all(part.is_of_table for part in parts)
        return layout

    if all(part is parts[0] for part in parts):
        return parts[0].stacked(len(parts))
    return parts[0].grid.memo.get(("joined", *parts), build)
