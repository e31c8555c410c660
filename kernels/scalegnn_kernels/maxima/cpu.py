"""The maximum over neighbours in Numba."""

import numpy as np

from scalegnn_kernels.jit import helper, lean_kernel
from scalegnn_kernels.threads import row_range
from scalegnn_kernels.vectors import CACHE_LINE, prefetch

_AHEAD = 6  # entries


@helper
def _prefetch_row(dense: np.ndarray, indices: np.ndarray, entry: int) -> None:
    start = indices[np.uint64(min(entry + _AHEAD, len(indices) - 1))] * dense.shape[1]
    for column in range(0, dense.shape[1], CACHE_LINE // dense.itemsize):
        prefetch(dense, start + column)


@lean_kernel
def maxima(indptr: np.ndarray, indices: np.ndarray, dense: np.ndarray, out: np.ndarray, part: int, parts: int) -> None:
    start, stop = row_range(indptr, part, parts)
    for row in range(start, stop):
        best = out[row]
        best[:] = -np.inf
        for entry in range(indptr[row], indptr[row + 1]):
            _prefetch_row(dense, indices, entry)
            source = dense[np.uint64(indices[np.uint64(entry)])]
            for column in range(len(best)):
                value, known = source[column], best[column]
                best[column] = value if (value > known) | (value != value) else known


@lean_kernel
def matched(
    indptr: np.ndarray,
    indices: np.ndarray,
    of_rows: np.ndarray,
    of_columns: np.ndarray,
    values: np.ndarray | None,
    out: np.ndarray,
    part: int,
    parts: int,
) -> None:
    start, stop = row_range(indptr, part, parts)
    zero, one = out.dtype.type(0), out.dtype.type(1)
    for row in range(start, stop):
        total, key = out[row], of_rows[row]
        total[:] = 0
        for entry in range(indptr[row], indptr[row + 1]):
            source = np.uint64(indices[np.uint64(entry)])
            _prefetch_row(of_columns, indices, entry)
            if values is not None:
                _prefetch_row(values, indices, entry)
            for column in range(len(total)):
                match = one if key[column] == of_columns[source, column] else zero
                total[column] += match if values is None else match * values[source, column]
