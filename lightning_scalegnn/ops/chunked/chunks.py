"""Cuts a rank's edges into chunks, each of which has all the edges of its targets."""

import math
from enum import Enum, auto
from functools import cached_property
from itertools import pairwise
from typing import Literal, NamedTuple

import torch
from torch import Tensor

import scalegnn_kernels as kernels
from lightning_scalegnn.comm.collectives import linear_map
from lightning_scalegnn.ops import extremes
from scalegnn_kernels import Csr, rectified
from scalegnn_kernels.csr import Pattern, Transpose

Rows = slice | Tensor  # a run of rows, or a list of them
Reduction = Literal["sum", "amax", "amin"]


class Access(Enum):
    """Which rows of a tensor belong to a chunk. With `Ends` in its place, those that its edges name."""

    EDGES = auto()  # or, in work that has no edges, the chunk's rows
    TARGETS = auto()
    ALL = auto()


class Chunk(NamedTuple):
    """Some edges, or any other rows. The other members are for work that reduces edges to their targets."""

    edges: slice | Tensor
    targets: range = range(0)
    target: Tensor | None = None  # each edge's target, counted from the first
    matrix: Csr | None = None  # from the edges to their targets, if they are sorted by those
    needs_values: bool = True  # Backward computes the last step again only to differentiate it.

    def spread(self, rows: Tensor) -> Tensor:
        """From a row for each target to one for each edge."""
        assert self.target is not None
        return (
            rows.index_select(0, self.target) if self.matrix is None else linear_map(rows, self._copied, self._summed)
        )

    def reduce(self, how: Reduction, rows: Tensor) -> Tensor:
        """What `scatter_reduce` on zeros gives, with `include_self=False`."""
        assert self.target is not None
        if self.matrix is None:
            out = rows.new_zeros(len(self.targets), *rows.shape[1:])
            index = self.target.view(-1, *[1] * (rows.ndim - 1)).expand_as(rows)
            if how == "sum":
                return out.scatter_add_(0, index, rows)
            return out.scatter_reduce_(0, index, rows, how, include_self=False)
        if how == "sum":
            return linear_map(rows, self._summed, self._copied)
        return _shaped_like(extremes.of_block(self.matrix, _flat(rows), how), rows)

    def rectified_sum(self, first: Tensor, second: Tensor) -> Tensor:
        """The sum of `relu(first + second)`."""
        if self.matrix is not None and rectified.suits(first, second):
            return rectified.sums(self.matrix.indptr, first, second, self.needs_values)
        return self.reduce("sum", (first + second).relu_())

    def degrees(self) -> Tensor:
        assert self.target is not None
        if self.matrix is not None:
            return self.matrix.indptr.diff()
        return self.target.new_zeros(len(self.targets)).scatter_add_(0, self.target, torch.ones_like(self.target))

    def _copied(self, rows: Tensor) -> Tensor:
        assert self.target is not None
        return rows_at(rows, self.target)

    def _summed(self, rows: Tensor) -> Tensor:
        assert self.matrix is not None
        return _shaped_like(kernels.spmm(self.matrix, _flat(rows)), rows)


def rows_at(rows: Tensor, index: Tensor) -> Tensor:
    """With no gradient, in a recycled buffer."""
    out = kernels.empty((len(index), *rows.shape[1:]), rows.dtype, rows.device)
    return torch.index_select(rows.detach(), 0, index, out=out)


def _flat(rows: Tensor) -> Tensor:
    return rows if rows.ndim == 2 else rows.reshape(len(rows), math.prod(rows.shape[1:]))


def _shaped_like(flat: Tensor, rows: Tensor) -> Tensor:
    return flat if rows.ndim == 2 else flat.view(len(flat), *rows.shape[1:])


class Ends:
    """For each of a rank's edges, the row that it names among `count` rows on this rank."""

    def __init__(self, index: Tensor, count: int) -> None:
        self.index, self.count = index, count
        self._chunks: dict[int, list[Chunk]] = {}

    def whole(self) -> Chunk:
        return Chunk(slice(None), range(self.count), self.index)

    def chunks(self, size: int) -> list[Chunk]:
        """Of about `size` edges and targets, or all of a hub's. The host waits for a device the first time."""
        if size not in self._chunks:
            indptr, index, order = self._sorted
            work = indptr + torch.arange(len(indptr), device=index.device)
            cuts = torch.searchsorted(work, torch.arange(size, len(index) + self.count, size, device=index.device))
            cuts = torch.cat([cuts.new_zeros(1), cuts, cuts.new_full((1,), self.count)])
            bounds = list(dict.fromkeys(zip(*torch.stack([cuts, indptr[cuts]]).tolist(), strict=True)))
            longest = max(stop - start for (_, start), (_, stop) in pairwise(bounds))
            numbers = torch.arange(longest + 1, device=index.device)
            self._chunks[size] = chunks = []
            for (first, start), (last, stop) in pairwise(bounds):
                own = index[start:stop] - first
                matrix = _incidence(indptr[first : last + 1] - start, own, numbers)
                edges = slice(start, stop) if order is None else order[start:stop]
                chunks.append(Chunk(edges, range(first, last), own, matrix))
        return self._chunks[size]

    def largest_degree(self) -> int:
        return int(self._sorted[0].diff().max()) if self.count else 0

    @cached_property
    def _sorted(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Each row's first edge, the sorted index, and the order that sorts it unless it is sorted."""
        index, order = self.index, None
        if bool((index[1:] < index[:-1]).any()):
            index, order = index.sort(stable=True)
        return torch.searchsorted(index, torch.arange(self.count + 1, device=index.device)), index, order


def _incidence(indptr: Tensor, index: Tensor, numbers: Tensor) -> Csr:
    edges = numbers[: len(index)]
    transposed = Pattern(numbers[: len(index) + 1], index, len(indptr) - 1)
    return Pattern(indptr, edges, len(index), Transpose(lambda: transposed, lambda: edges)).matrix(None)
