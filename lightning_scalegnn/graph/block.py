"""A rank's block of an adjacency matrix, and the normalisations that layers apply to it."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lightning_scalegnn.comm import collectives
from lightning_scalegnn.comm.grid import Grid
from lightning_scalegnn.comm.group import Group
from scalegnn_kernels import Csr


@dataclass(frozen=True)
class Side:
    """The nodes along a block's rows or columns: one run for each rank of `axis`.

    The run of rank (i, j, k) is the nodes of parts (i, j, *), called its *fibre*.
    """

    axis: Group
    counts: list[int]  # nodes in each run
    fibre: list[int]  # nodes in each part of this rank's run

    @classmethod
    def targets(cls, grid: Grid, counts: np.ndarray) -> "Side":
        """Parts (i, *, *), given the nodes in each part as an array of the grid's shape."""
        i, j, _ = grid.coordinates
        return cls(grid.y, counts[i].sum(1).tolist(), counts[i, j].tolist())

    @classmethod
    def sources(cls, grid: Grid, counts: np.ndarray) -> "Side":
        """Parts (*, j, *)."""
        i, j, _ = grid.coordinates
        return cls(grid.x, counts[:, j].sum(1).tolist(), counts[i, j].tolist())

    @property
    def start(self) -> int:
        return sum(self.counts[: self.axis.rank])

    def gather(self, fibre_rows: Tensor) -> Tensor:
        return collectives.all_gather(fibre_rows, self.axis, self.counts)

    def reduce(self, side_rows: Tensor) -> Tensor:
        return collectives.reduce_scatter(side_rows, self.axis, self.counts)


@dataclass(frozen=True)
class Block:
    """`matrix[target, source]`. The ranks along z hold the same block; methods are collective over x and y."""

    matrix: Csr
    targets: Side
    sources: Side
    z: Group

    def t(self) -> "Block":
        return Block(self.matrix.t(), self.sources, self.targets, self.z)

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
        if keep_existing:
            loops, nodes = matrix.diagonal_entries(first_row, first_col, count)
            # With gradients, every rank must record the same operations, whether or not it holds a loop.
            if len(loops) or (matrix.values is not None and matrix.values.requires_grad):
                values = self._values()
                last = torch.cat([nodes[1:] != nodes[:-1], torch.ones_like(nodes[:1], dtype=torch.bool)])
                diagonal = diagonal.index_copy(0, nodes[last], values[loops[last]])
                matrix = matrix.with_values(values.index_fill(0, loops, 0))
        return replace(self, matrix=matrix.with_diagonal(first_row, first_col, diagonal))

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

    def _values(self) -> Tensor:
        values = self.matrix.values
        return torch.ones(self.matrix.nnz, device=self.matrix.device) if values is None else values
