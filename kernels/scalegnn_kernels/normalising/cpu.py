"""GCN's normalisation in Numba."""

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels.buffers import per_entry
from scalegnn_kernels.csr import Csr, Pattern
from scalegnn_kernels.jit import as_array, kernel
from scalegnn_kernels.normalising.reference import Loops
from scalegnn_kernels.threads import count_parts, launch, row_range


def normalised_in_numba(matrix: Csr, loops: Loops, weights: Tensor, rows: Tensor, cols: Tensor) -> Csr:
    nnz, grown = matrix.nnz + loops.count, np.zeros(matrix.shape[0] + 1, np.int64)
    with torch.inference_mode(False):
        indptr = torch.from_numpy(grown)
        indices, values = per_entry(nnz, matrix.indices.dtype, "cpu"), per_entry(nnz, torch.float32, "cpu")
    arrays = map(as_array, (matrix.indptr, matrix.indices, weights, indices, values))
    scales = _inverse_roots(as_array(rows)), _inverse_roots(as_array(cols))
    launch(_normalise, count_parts(2 * nnz), *arrays, grown, *scales, *loops)
    return Pattern(indptr, indices, matrix.num_cols).matrix(values)


# The kernels are for a matrix of ones.


@kernel
def degrees(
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
