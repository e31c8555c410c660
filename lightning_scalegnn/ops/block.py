"""A rank's block of an adjacency matrix, and the normalisations that layers apply to it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_scalegnn.comm import Finish, Grid, Group, collectives, sum_dtype
from lightning_scalegnn.sampling.subgraph import Reach, give_corners
from lightning_scalegnn.sampling.usage import Usage, usage_of, usage_sizes
from lightning_scalegnn.utils.device import upload
from scalegnn_kernels import Csr, normalising
from scalegnn_kernels.buffers import per_entry
from scalegnn_kernels.csr import Pattern
from scalegnn_kernels.rows import positions_of

COMPACT_BELOW = 0.75
_ALONE = Group("alone")


@dataclass(frozen=True)
class Side:
    """The nodes along a block's rows or columns: one run for each rank of `axis`.

    The run of rank (i, j, k) is the nodes of parts (i, j, *), called its *fibre*.
    """

    axis: Group
    counts: list[int]  # nodes in each run
    fibre: list[int]  # nodes in each part of this rank's run
    # On a compacted side, another rank's run has only the nodes that the block refers to. Then these are the
    # fibre's rows that the ranks of `axis` refer to, and how many of them each does.
    served: tuple[Tensor, list[int]] | None = None

    @classmethod
    def targets(cls, grid: Grid, counts: np.ndarray) -> "Side":
        """Parts (i, *, *), given the nodes in each as a `[y, z]` array."""
        return cls(grid.y, counts.sum(1).tolist(), counts[grid.y.rank].tolist())

    @classmethod
    def sources(cls, grid: Grid, counts: np.ndarray) -> "Side":
        """Parts (*, j, *), given the nodes in each as an `[x, z]` array."""
        return cls(grid.x, counts.sum(1).tolist(), counts[grid.x.rank].tolist())

    @classmethod
    def alone(cls, count: int) -> "Side":
        """Nodes that no other rank shares."""
        return cls(_ALONE, [count], [count])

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

    def compacted(self, usage: Usage, sizes: np.ndarray, grid: Grid) -> "tuple[Side, Tensor | None]":
        """With only the nodes that are used, and which those are; if over the replica that pays for picking them.

        Args:
            sizes: This side's `usage_sizes` on each rank of the replica.
        """
        axis, own = self.axis, sizes[:, -1].sum()
        if sizes[:, :-1].sum() - own >= COMPACT_BELOW * (axis.size - 1) * own:
            return self, None
        served = sizes[[grid.replica.members.index(member) for member in axis.members], axis.rank].tolist()
        used = upload(positions_of(usage.is_used, sum(usage.counts)), grid.device)
        rows = axis.all_to_all(used, usage.counts, served)
        return Side(axis, usage.counts, self.fibre, (rows - self.start if self.start else rows, served)), used


@dataclass(frozen=True)
class Block:
    """`matrix[target, source]`. The ranks along z hold the same block; methods are collective over the replica."""

    matrix: Csr
    targets: Side
    sources: Side
    grid: Grid
    num_loops: int | None = None  # `None` if only a search could tell
    reaches: Sequence[Reach] = ()  # in hop order on a device
    is_compacted: bool = False  # whether its sides have been, where that was worth it
    tilings: dict[Pattern, list[Any]] = field(default_factory=dict)  # shared with the blocks derived from this one

    @property
    def is_learnable(self) -> bool:
        return self.matrix.values is not None and self.matrix.values.requires_grad

    def t(self) -> "Block":
        return replace(self, matrix=self.matrix.t(), targets=self.sources, sources=self.targets, reaches=())

    def first_rows(self, count: int) -> "Block":
        """On one rank: at least the first `count` rows, and the columns up to the last that they name."""
        matrix, reach = self.matrix, next((reach for reach in self.reaches if reach.rows >= count), None)
        if count == matrix.shape[0] or (reach is not None and reach.rows == matrix.shape[0] and count):
            return self
        known = None
        if reach is not None and count:
            count, nnz, columns, _ = reach
            corners = matrix.pattern.corners or give_corners(matrix.pattern, self.reaches)
            known = corners.transpose(count, nnz, columns)
        else:
            nnz = int(matrix.indptr[count]) if count else 0
            columns = int(matrix.indices[:nnz].max()) + 1 if nnz else 0
        pattern = Pattern(matrix.indptr[: count + 1], matrix.indices[:nnz], columns, known)
        return replace(self, matrix=pattern.matrix(None if matrix.values is None else matrix.values[:nnz]), reaches=())

    def compacted(self, usage: Sequence[Usage | None] = (), sizes: np.ndarray | None = None) -> "Block":
        """A block for which only the rows that it refers to travel. The entries keep their order.

        Args:
            usage: Of the targets and the sources, if the sampler has worked it out.
            sizes: With that, each rank's `usage_sizes`.
        """
        matrix, grid, sides = self.matrix, self.grid, [self.targets, self.sources]
        if self.is_compacted or self.targets.axis.size * self.sources.axis.size == 1:
            return self
        if sizes is None:
            usage = [usage_of(matrix, side.counts, side.axis.rank, side is self.sources) for side in sides]
            sizes = grid.replica.all_gather_ints(usage_sizes(usage, [side.axis.rank for side in sides]))
        kept: list[Tensor | None] = [None, None]
        for dim, used in enumerate(usage):
            if used is not None:
                own, sizes = np.split(sizes, [len(used.counts) + 1], 1)
                sides[dim], kept[dim] = sides[dim].compacted(used, own, grid)
        if any(ids is not None for ids in kept):
            matrix = matrix.pattern.compacted(*kept).matrix(matrix.values)
        return replace(self, matrix=matrix, targets=sides[0], sources=sides[1], is_compacted=True)

    def with_values(self, values: Tensor) -> "Block":
        return replace(self, matrix=self.matrix.with_values(values))

    def averaging(self) -> "Block":
        """Each row divided by its number of edges."""
        if self.matrix.values is None and self.targets.axis.size == 1 and not self.matrix.indptr.is_cpu:
            return replace(self, matrix=normalising.averaging(self.matrix.pattern))
        edges = self.targets.gather(self.targets.reduce(self.matrix.indptr.diff()))
        dtype = torch.float32 if self.matrix.values is None else self.matrix.values.dtype
        return replace(self, matrix=self.matrix.scaled(rows=edges.clamp(min=1).to(dtype).reciprocal()))

    def rescaled(self, factor: float) -> "Block":
        """Each edge that is not a loop, times `factor`."""
        values, (loops, _) = self._values(), self._loops()
        return self.with_values((values * factor).index_copy(0, loops, values[loops]))

    def with_loops(self, weight: float, keep_existing: bool) -> "Block":
        """One loop on each node. An existing loop keeps its own weight, or else has `weight` added."""
        first_row, first_col, count = self._diagonal
        matrix = self.matrix
        dtype = torch.float32 if matrix.values is None else matrix.values.dtype
        diagonal = torch.full((count,), weight, dtype=dtype, device=matrix.device)
        if keep_existing and self.num_loops != 0:
            loops, nodes = self._loops()
            # With gradients, every rank must record the same operations, whether or not it holds a loop.
            if len(loops) or self.is_learnable:
                values = self._values()
                diagonal = _assigned(diagonal, nodes, values[loops])
                copy = values.clone() if values.requires_grad else _like(values).copy_(values)
                matrix = matrix.with_values(copy.index_fill_(0, loops, 0))
        return self._with_more_loops(matrix.with_diagonal(first_row, first_col, diagonal))

    def gcn_normalised(self, loop_weight: float | None, keep_existing: bool) -> "Block":
        """`with_loops`, unless their weight is `None`, and then `normalised` by the block's own degrees."""
        matrix, count = self.matrix, 0 if loop_weight is None else self._diagonal[2]
        is_plain = matrix.values is None or (matrix.values.dtype == torch.float32 and not self.is_learnable)
        # On the host, weights that change in each step are better served by a pattern that keeps its transpose.
        if not is_plain or (matrix.indptr.is_cpu and (matrix.values is not None or loop_weight is None)):
            block = self if loop_weight is None else self.with_loops(loop_weight, keep_existing)
            return block.normalised(block.degrees())
        loops = normalising.Loops(*self._diagonal[:2], count, loop_weight or 0.0, keep_existing and self.num_loops != 0)
        if self.targets.axis.size == self.sources.axis.size == 1 and matrix.shape[0] == matrix.shape[1]:
            matrix = normalising.normalised_alone(matrix, loops)
        else:
            sums, weights = normalising.degrees(matrix, loops)
            degrees = self.targets.reduce(sums)
            matrix = normalising.normalised(
                matrix, loops, weights, self.targets.gather(degrees), self.sources.gather(degrees)
            )
        return self._with_more_loops(matrix) if count else replace(self, matrix=matrix)

    def _with_more_loops(self, matrix: Csr) -> "Block":
        """`matrix` has one more on each node."""
        reaches = [Reach(rows, nnz + rows, columns, loops + rows) for rows, nnz, columns, loops in self.reaches]
        num_loops = None if self.num_loops is None else self.num_loops + self._diagonal[2]
        return replace(self, matrix=matrix, num_loops=num_loops, reaches=reaches)

    def with_new_loops(self) -> "Block":
        """The pattern without its own loops, and with one on each node."""
        pattern = self.matrix.pattern
        pattern = pattern if self.num_loops == 0 else pattern.without_diagonal(*self._diagonal, self.num_loops)
        reaches = [Reach(rows, nnz - loops, columns, 0) for rows, nnz, columns, loops in self.reaches]
        without = replace(self, num_loops=0, reaches=reaches)
        return without._with_more_loops(pattern.with_diagonal(*self._diagonal).matrix(None))

    def order_with_new_loops(self) -> Tensor:
        """Where each entry of `with_new_loops` comes from, among this block's entries and then the fibre's nodes."""
        (first_row, first_col, count), nnz = self._diagonal, self.matrix.nnz
        numbers = torch.arange(nnz + count, out=per_entry(nnz + count, torch.float64, self.matrix.device))
        matrix = self.matrix.with_values(numbers[:nnz])
        matrix = matrix if self.num_loops == 0 else matrix.without(self._loops()[0])
        values = matrix.with_diagonal(first_row, first_col, numbers[nnz:]).values
        assert values is not None
        return per_entry(len(values), torch.long, values.device).copy_(values)

    def degrees(self) -> Tensor:
        """The weighted in-degree of each node of this rank's fibre."""
        return self.targets.reduce(self.matrix.row_sums())

    def loop_weights(self) -> Tensor:
        """The part of `degrees` that comes from loops."""
        values, (loops, nodes) = self._values(), self._loops()
        return values.new_zeros(self._diagonal[2]).index_add(0, nodes, values[loops])

    def normalised(self, degrees: Tensor) -> "Block":
        """D^-1/2 A D^-1/2, given the degrees of the fibre's nodes. A degree of 0 scales by 0."""
        scale = degrees.masked_fill(degrees == 0, 1).rsqrt().masked_fill(degrees == 0, 0)
        return replace(self, matrix=self.matrix.scaled(self.targets.gather(scale), self.sources.gather(scale)))

    @property
    def _diagonal(self) -> tuple[int, int, int]:
        """Only the fibre's nodes are both rows and columns of the block."""
        return self.targets.start, self.sources.start, sum(self.targets.fibre)

    def _loops(self) -> tuple[Tensor, Tensor]:
        """Their entries, and their nodes among the fibre's."""
        return self.matrix.diagonal_entries(*self._diagonal, self.num_loops)

    def _values(self) -> Tensor:
        values = self.matrix.values
        return per_entry(self.matrix.nnz, torch.float32, self.matrix.device).fill_(1) if values is None else values


def _assigned(diagonal: Tensor, nodes: Tensor, weights: Tensor) -> Tensor:
    """PyG's `diagonal[nodes] = weights`. Of a node's weights the last counts, and each gets the node's gradient."""
    numbers = torch.arange(len(nodes), device=nodes.device)
    last = numbers.new_zeros(len(diagonal)).scatter_reduce_(0, nodes, numbers, "amax")
    weights = weights.clone()
    weights.detach().copy_(weights.detach()[last[nodes]])  # Threads write in any order, so all write the same.
    return diagonal.index_put((nodes,), weights)


def _like(values: Tensor) -> Tensor:
    return per_entry(len(values), values.dtype, values.device)
