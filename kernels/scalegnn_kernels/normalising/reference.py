"""GCN's normalisation in plain torch, which the kernels must agree with."""

from typing import NamedTuple

import torch
from torch import Tensor

from scalegnn_kernels import rows as passes
from scalegnn_kernels.csr import Pattern


class Loops(NamedTuple):
    """A new entry at `(first_row + d, first_col + d)` for each `d < count`."""

    first_row: int
    first_col: int
    count: int  # type: ignore[assignment]
    weight: float
    replace: bool  # Whether it takes the value of the last entry that is there already, and leaves those as zeros.

    def t(self) -> "Loops":
        return self._replace(first_row=self.first_col, first_col=self.first_row)


def _old_values(indptr: Tensor, indices: Tensor, values: Tensor | None, loops: Loops) -> tuple[Tensor, Tensor]:
    """The values of the entries that are there already, and those of the new ones."""
    values = indptr.new_ones(len(indices), dtype=torch.float32) if values is None else values
    weights = values.new_full((loops.count,), loops.weight)
    if not (loops.replace and len(indices)):
        return values, weights
    nodes = passes.row_indices(indptr, len(indices)) - loops.first_row
    is_loop = (nodes >= 0) & (nodes < loops.count) & (indices == nodes + loops.first_col)
    entries = torch.arange(len(indices), device=indptr.device)
    last = indptr.new_full((loops.count + 1,), -1).scatter_reduce_(
        0, nodes.where(is_loop, loops.count), entries, "amax"
    )
    return values.masked_fill(is_loop, 0), values[last[:-1]].where(last[:-1] >= 0, weights)


def degrees_in_torch(indptr: Tensor, indices: Tensor, values: Tensor | None, loops: Loops) -> tuple[Tensor, Tensor]:
    values, weights = _old_values(indptr, indices, values, loops)
    sums = passes.row_sums(indptr, values)
    sums[loops.first_row : loops.first_row + loops.count] += weights
    return sums, weights


def normalise_in_torch(
    indptr: Tensor,
    indices: Tensor,
    values: Tensor | None,
    loops: Loops,
    weights: Tensor | None,
    rows: Tensor | None,
    cols: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Without the last three, the degrees are the matrix's own."""
    if weights is None or rows is None or cols is None:
        rows, weights = degrees_in_torch(indptr, indices, values, loops)
        cols = rows
    values, _ = _old_values(indptr, indices, values, loops)
    grown = Pattern(indptr, indices, len(cols)).with_diagonal(loops.first_row, loops.first_col, loops.count)
    values = passes.append(grown.indptr, values, len(indices), loops.first_row, weights)
    rows, cols = (side.rsqrt().masked_fill(side == 0, 0) for side in (rows, cols))
    return grown.indptr, grown.indices, passes.scale(grown.indptr, grown.indices, values, rows, cols, torch.float32)


def shares_in_torch(indptr: Tensor, rows: Tensor | None, nnz: int) -> Tensor:
    """One over the length of each entry's row. The entries are the matrix's own, unless their `rows` are given."""
    rows = passes.row_indices(indptr, nnz) if rows is None else rows
    return indptr.diff().float().reciprocal().index_select(0, rows)
