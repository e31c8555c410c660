"""GCN's preparation of a block in two passes: its degrees, and then its loops and its scaling together.

Between the passes, ranks that share the block's rows add up their degrees. Nothing here has a gradient.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels import rows as passes
from scalegnn_kernels.buffers import per_entry
from scalegnn_kernels.csr import Csr, Pattern
from scalegnn_kernels.gpu import examples, guard
from scalegnn_kernels.jit import as_array, kernel, runs_numba
from scalegnn_kernels.threads import count_parts, launch, row_range


class Loops(NamedTuple):
    """A new entry at `(first_row + d, first_col + d)` for each `d < count`."""

    first_row: int
    first_col: int
    count: int  # type: ignore[assignment]
    weight: float
    replace: bool  # Whether it takes the value of the last entry that is there already, and leaves those as zeros.

    def t(self) -> "Loops":
        return self._replace(first_row=self.first_col, first_col=self.first_row)


def degrees(matrix: Csr, loops: Loops) -> tuple[Tensor, Tensor]:
    """For a matrix in fp32: each row's sum once it has the loops, and the value of each loop."""
    if runs_numba(matrix.indptr) and matrix.values is None:
        sums, weights = np.empty(matrix.shape[0], np.float32), np.empty(loops.count, np.float32)
        arrays = as_array(matrix.indptr), as_array(matrix.indices), sums, weights
        launch(_degrees, count_parts(matrix.nnz if loops.replace else len(sums)), *arrays, *loops)
        return torch.from_numpy(sums), torch.from_numpy(weights)
    count = _degrees_in_triton if matrix.nnz else _degrees_in_torch
    return count(matrix.indptr, matrix.indices, matrix.values, loops)


def normalised(matrix: Csr, loops: Loops, weights: Tensor, row_degrees: Tensor, col_degrees: Tensor) -> Csr:
    """With loops of these `weights`, and each entry over the root of its two degrees. A degree of 0 scales by 0."""
    if runs_numba(matrix.indptr) and matrix.values is None:
        return _normalised_in_numba(matrix, loops, weights, row_degrees, col_degrees)
    normalise = _normalise_in_triton if matrix.nnz else _normalise_in_torch
    indptr, indices, values = normalise(
        matrix.indptr, matrix.indices, matrix.values, loops, weights, row_degrees, col_degrees
    )
    out = Pattern(indptr, indices, matrix.num_cols).matrix(values)
    if matrix.values is None and matrix.pattern.is_symmetric and loops == loops.t() and row_degrees is col_degrees:
        twin = out.with_values(values)
        out.derive_transpose(lambda: twin)
    else:
        out.derive_transpose(lambda: normalised(matrix.t(), loops.t(), weights, col_degrees, row_degrees))
    return out


def _normalised_in_numba(matrix: Csr, loops: Loops, weights: Tensor, rows: Tensor, cols: Tensor) -> Csr:
    nnz, grown = matrix.nnz + loops.count, np.zeros(matrix.shape[0] + 1, np.int64)
    with torch.inference_mode(False):
        indptr = torch.from_numpy(grown)
        indices, values = per_entry(nnz, matrix.indices.dtype, "cpu"), per_entry(nnz, torch.float32, "cpu")
    arrays = map(as_array, (matrix.indptr, matrix.indices, weights, indices, values))
    scales = _inverse_roots(as_array(rows)), _inverse_roots(as_array(cols))
    launch(_normalise, count_parts(2 * nnz), *arrays, grown, *scales, *loops)
    return Pattern(indptr, indices, matrix.num_cols).matrix(values)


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


def _degrees_in_torch(indptr: Tensor, indices: Tensor, values: Tensor | None, loops: Loops) -> tuple[Tensor, Tensor]:
    values, weights = _old_values(indptr, indices, values, loops)
    sums = passes.row_sums(indptr, values)
    sums[loops.first_row : loops.first_row + loops.count] += weights
    return sums, weights


def _normalise_in_torch(
    indptr: Tensor, indices: Tensor, values: Tensor | None, loops: Loops, weights: Tensor, rows: Tensor, cols: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    values, _ = _old_values(indptr, indices, values, loops)
    grown = Pattern(indptr, indices, len(cols)).with_diagonal(loops.first_row, loops.first_col, loops.count)
    values = passes.append(grown.indptr, values, len(indices), loops.first_row, weights)
    rows, cols = (side.rsqrt().masked_fill(side == 0, 0) for side in (rows, cols))
    return grown.indptr, grown.indices, passes.scale(grown.indptr, grown.indices, values, rows, cols, torch.float32)


def _degrees_example(_: Tensor, indices: Tensor, values: Tensor | None, loops: Loops) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    indptr, indices = examples.pattern(rng, indices)
    indices[::3] = 4  # several loops in one row, and the loops' columns in others
    values = None if values is None else examples.like(rng.random(len(indices)), values)
    return indptr, indices, values, Loops(1, 2, 4, 2.0, loops.replace)


def _normalise_example(indptr: Tensor, indices: Tensor, values: Tensor | None, loops: Loops, *_: Tensor) -> Any:
    arguments = _degrees_example(indptr, indices, values, loops)
    rows, weights = _degrees_in_torch(*arguments)
    return *arguments, weights, rows, examples.like(np.arange(examples.num_columns()) % 5, rows)


_degrees_in_triton = guard.Guard("normalising.degrees", _degrees_in_torch, _degrees_example)
_normalise_in_triton = guard.Guard("normalising.normalise", _normalise_in_torch, _normalise_example)


# The kernels are for a matrix of ones.


@kernel
def _degrees(
    indptr: np.ndarray,
    indices: np.ndarray,
    sums: np.ndarray,
    weights: np.ndarray,
    first_row: int,
    first_col: int,
    count: int,
    weight: float,
    replace: bool,
    part: int,
    parts: int,
) -> None:
    start, stop = row_range(indptr, part, parts)
    for row in range(start, stop):
        d, found = row - first_row, 0
        sums[row] = indptr[row + 1] - indptr[row]
        if 0 <= d < count:
            for entry in range(indptr[row], indptr[row + replace]):
                found += indices[np.uint64(entry)] == first_col + d
            weights[d] = 1 if found else weight
            sums[row] += weights[d] - found


@kernel
def _inverse_roots(degrees: np.ndarray) -> np.ndarray:
    out = np.empty_like(degrees)
    for node in range(len(out)):
        out[node] = np.float32(1) / np.sqrt(degrees[node]) if degrees[node] else 0
    return out


@kernel
def _normalise(
    indptr: np.ndarray,
    indices: np.ndarray,
    weights: np.ndarray,
    columns: np.ndarray,
    values: np.ndarray,
    grown: np.ndarray,
    rows: np.ndarray,
    cols: np.ndarray,
    first_row: int,
    first_col: int,
    count: int,
    _: float,
    replace: bool,
    part: int,
    parts: int,
) -> None:
    start, stop = row_range(indptr, part, parts)
    for row in range(start, stop):
        d = row - first_row
        shift, has_loop, factor = min(max(d, 0), count), 0 <= d < count, rows[row]
        replaced = first_col + d if has_loop and replace else -1
        for entry in range(indptr[row], indptr[row + 1]):
            at, column = np.uint64(entry + shift), indices[np.uint64(entry)]
            columns[at], values[at] = column, np.float32(column != replaced) * factor * cols[np.uint64(column)]
        end = indptr[row + 1] + shift
        if has_loop:
            columns[end], values[end] = first_col + d, weights[d] * factor * cols[first_col + d]
        grown[row + 1] = end + has_loop
