"""A rank's block of an adjacency matrix, and the normalisations that layers apply to it."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_scalegnn.comm import Finish, Grid, Group, collectives, sum_dtype
from scalegnn_kernels import Csr
from scalegnn_kernels.buffers import per_entry
from scalegnn_kernels.csr import Pattern

COMPACT_BELOW = 0.75


@dataclass(frozen=True)
class Side:
    """The nodes along a block's rows or columns: one run for each rank of `axis`.

    The run of rank (i, j, k) is the nodes of parts (i, j, *), called its *fibre*.
    """

    axis: Group
    counts: list[int]  # nodes in each run
    fibre: list[int]  # nodes in each part of this rank's run
    # On a compacted side, a run has only the nodes that the block refers to. Then these are the fibre's rows that
    # the ranks of `axis` refer to, and how many of them each does.
    served: tuple[Tensor, list[int]] | None = None

    @classmethod
    def targets(cls, grid: Grid, counts: np.ndarray) -> "Side":
        """Parts (i, *, *), given the nodes in each as a `[y, z]` array."""
        return cls(grid.y, counts.sum(1).tolist(), counts[grid.y.rank].tolist())

    @classmethod
    def sources(cls, grid: Grid, counts: np.ndarray) -> "Side":
        """Parts (*, j, *), given the nodes in each as an `[x, z]` array."""
        return cls(grid.x, counts.sum(1).tolist(), counts[grid.x.rank].tolist())

    @property
    def start(self) -> int:
        return sum(self.counts[: self.axis.rank])

    def gather(self, fibre_rows: Tensor) -> Tensor:
        return fibre_rows if self.axis.size == 1 else collectives.linear_map(fibre_rows, self._gather, self._reduce)

    def reduce(self, side_rows: Tensor) -> Tensor:
        return side_rows if self.axis.size == 1 else collectives.linear_map(side_rows, self._reduce, self._gather)

    def _gather(self, fibre_rows: Tensor) -> Tensor:
        return self.start_gather(fibre_rows)()

    def _reduce(self, side_rows: Tensor) -> Tensor:
        return self.start_reduce(side_rows, side_rows.dtype)()

    def start_gather(self, fibre_rows: Tensor) -> Finish:
        if self.served is None:
            return self.axis.start_all_gather(fibre_rows, self.counts)
        rows, counts = self.served
        return self.axis.start_all_to_all(fibre_rows.index_select(0, rows), counts, self.counts)

    def start_reduce(self, side_rows: Tensor, dtype: torch.dtype) -> Finish:
        if self.served is None:
            return self.axis.start_reduce_scatter(side_rows, self.counts, dtype)
        rows, counts = self.served
        finish = self.axis.start_all_to_all(side_rows, self.counts, counts)
        sums = side_rows.new_zeros((sum(self.fibre), *side_rows.shape[1:]), dtype=sum_dtype(dtype))
        return lambda: sums.index_add_(0, rows, finish().to(sums.dtype)).to(dtype)

    def compacted(self, used: Tensor, replica: Group) -> "Side":
        """With only the nodes `used`, if over the whole replica that saves enough rows to pay for picking them."""
        counts = torch.searchsorted(used, used.new_tensor([0, *np.cumsum(self.counts)])).diff().tolist()
        kept, total = replica.all_reduce_ints([sum(runs) - runs[self.axis.rank] for runs in (counts, self.counts)])
        if kept >= COMPACT_BELOW * total:
            return self
        served = self.axis.transpose_counts(counts)
        return Side(self.axis, counts, self.fibre, (self.axis.all_to_all(used, counts, served) - self.start, served))


@dataclass(frozen=True)
class Block:
    """`matrix[target, source]`. The ranks along z hold the same block; methods are collective over the replica."""

    matrix: Csr
    targets: Side
    sources: Side
    grid: Grid
    may_have_loops: bool = True
    tilings: dict[Pattern, list[Any]] = field(default_factory=dict)  # shared with the blocks derived from this one

    @property
    def is_learnable(self) -> bool:
        return self.matrix.values is not None and self.matrix.values.requires_grad

    def t(self) -> "Block":
        return replace(self, matrix=self.matrix.t(), targets=self.sources, sources=self.targets)

    def compacted(self) -> "Block":
        """A block for the product alone, for which only the rows that it refers to travel."""
        matrix, targets, sources, replica = self.matrix, self.targets, self.sources, self.grid.replica
        if sources.axis.size > 1:
            used = matrix.used_columns()
            if (sources := sources.compacted(used, replica)).served:
                matrix = matrix.keep_columns(used)
        if targets.axis.size > 1:
            used = matrix.indptr.diff().nonzero().squeeze(1)
            if (targets := targets.compacted(used, replica)).served:
                matrix = matrix.take_rows(used)
        return replace(self, matrix=matrix, targets=targets, sources=sources)

    def with_values(self, values: Tensor) -> "Block":
        return replace(self, matrix=self.matrix.with_values(values))

    def averaging(self) -> "Block":
        """Each row divided by its number of edges."""
        edges = self.targets.axis.all_reduce(self.matrix.indptr.diff())
        dtype = torch.float32 if self.matrix.values is None else self.matrix.values.dtype
        return replace(self, matrix=self.matrix.scaled(rows=edges.clamp(min=1).to(dtype).reciprocal()))

    def rescaled(self, factor: float) -> "Block":
        """Each edge that is not a loop, times `factor`."""
        values, (loops, _) = self._values(), self.matrix.diagonal_entries(*self._diagonal)
        return self.with_values((values * factor).index_copy(0, loops, values[loops]))

    def with_loops(self, weight: float, keep_existing: bool) -> "Block":
        """One loop on each node. An existing loop keeps its own weight, or else has `weight` added."""
        first_row, first_col, count = self._diagonal
        matrix = self.matrix
        dtype = torch.float32 if matrix.values is None else matrix.values.dtype
        diagonal = torch.full((count,), weight, dtype=dtype, device=matrix.device)
        if keep_existing and self.may_have_loops:
            loops, nodes = matrix.diagonal_entries(first_row, first_col, count)
            # With gradients, every rank must record the same operations, whether or not it holds a loop.
            if len(loops) or self.is_learnable:
                values = self._values()
                last = torch.cat([nodes[1:] != nodes[:-1], torch.ones_like(nodes[:1], dtype=torch.bool)])
                diagonal = diagonal.index_copy(0, nodes[last], values[loops[last]])
                copy = values.clone() if values.requires_grad else _like(values).copy_(values)
                matrix = matrix.with_values(copy.index_fill_(0, loops, 0))
        return replace(self, matrix=matrix.with_diagonal(first_row, first_col, diagonal), may_have_loops=True)

    def with_new_loops(self) -> "Block":
        """The pattern without its own loops, and with one on each node."""
        matrix = self._without_loops(self.matrix).pattern.with_diagonal(*self._diagonal).matrix(None)
        return replace(self, matrix=matrix, may_have_loops=True)

    def order_with_new_loops(self) -> Tensor:
        """Where each entry of `with_new_loops` comes from, among this block's entries and then the fibre's nodes."""
        (first_row, first_col, count), nnz = self._diagonal, self.matrix.nnz
        numbers = torch.arange(nnz + count, out=per_entry(nnz + count, torch.float64, self.matrix.device))
        matrix = self._without_loops(self.matrix.with_values(numbers[:nnz]))
        values = matrix.with_diagonal(first_row, first_col, numbers[nnz:]).values
        assert values is not None
        return per_entry(len(values), torch.long, values.device).copy_(values)

    def degrees(self) -> Tensor:
        """The weighted in-degree of each node of this rank's fibre."""
        return self.targets.reduce(self.matrix.row_sums())

    def loop_weights(self) -> Tensor:
        """The part of `degrees` that comes from loops."""
        values, (loops, nodes) = self._values(), self.matrix.diagonal_entries(*self._diagonal)
        return values.new_zeros(self._diagonal[2]).index_add(0, nodes, values[loops])

    def normalised(self, degrees: Tensor) -> "Block":
        """D^-1/2 A D^-1/2, given the degrees of the fibre's nodes. A degree of 0 scales by 0."""
        scale = degrees.masked_fill(degrees == 0, 1).rsqrt().masked_fill(degrees == 0, 0)
        return replace(self, matrix=self.matrix.scaled(self.targets.gather(scale), self.sources.gather(scale)))

    @property
    def _diagonal(self) -> tuple[int, int, int]:
        """Only the fibre's nodes are both rows and columns of the block."""
        return self.targets.start, self.sources.start, sum(self.targets.fibre)

    def _without_loops(self, matrix: Csr) -> Csr:
        return matrix.without(matrix.diagonal_entries(*self._diagonal)[0]) if self.may_have_loops else matrix

    def _values(self) -> Tensor:
        values = self.matrix.values
        return per_entry(self.matrix.nnz, torch.float32, self.matrix.device).fill_(1) if values is None else values


def _like(values: Tensor) -> Tensor:
    return per_entry(len(values), values.dtype, values.device)
