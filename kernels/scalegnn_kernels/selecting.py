"""Choosing a sparse matrix's rows, and dropping its unused columns."""

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels.jit import as_array, index_dtype, kernel, runs_numba
from scalegnn_kernels.rows import row_indices, take
from scalegnn_kernels.threads import count_parts, launch, row_range


def take_rows(
    indptr: Tensor, indices: Tensor, values: Tensor | None, rows: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The `indptr`, `indices` and `values` of these rows."""
    starts = take(indptr, rows)
    taken = indptr.new_zeros(len(rows) + 1)
    torch.cumsum(take(indptr[1:], rows) - starts, 0, out=taken[1:])
    nnz = int(taken[-1])

    def gather(data: Tensor) -> Tensor:
        out = data.new_empty(nnz)
        launch(_copy_rows, count_parts(nnz // 2 + 8 * len(rows)), *map(as_array, (starts, taken, data, out)))
        return out

    if runs_numba(indptr):
        return taken, gather(indices), None if values is None else gather(values)
    entries = (starts - taken[:-1])[row_indices(taken, nnz)] + torch.arange(nnz, device=indptr.device)
    return taken, indices[entries], None if values is None else values[entries]


def used_columns(indices: Tensor, num_cols: int) -> Tensor:
    """The columns that have an entry, ascending."""
    used = indices.new_zeros(num_cols, dtype=torch.bool)
    if runs_numba(indices):
        # On one thread, as several would pass the same cache lines back and forth.
        _mark_columns(as_array(indices), as_array(used))
    else:
        used.index_fill_(0, indices.long(), True)
    return used.nonzero().squeeze(1)


def renumber_columns(indices: Tensor, num_cols: int, ids: Tensor) -> Tensor:
    """Each entry's position in `ids`, or -1 where it has none."""
    dtype = index_dtype(len(ids))
    positions = indices.new_full((num_cols,), -1, dtype=dtype)
    positions[ids] = torch.arange(len(ids), dtype=dtype, device=indices.device)
    return take(positions, indices)


@kernel
def _copy_rows(starts: np.ndarray, taken: np.ndarray, data: np.ndarray, out: np.ndarray, part: int, parts: int) -> None:
    start, stop = row_range(taken, part, parts)
    for row in range(start, stop):
        shift = starts[row] - taken[row]
        for entry in range(taken[row], taken[row + 1]):
            out[np.uint64(entry)] = data[np.uint64(entry + shift)]


@kernel
def _mark_columns(indices: np.ndarray, used: np.ndarray) -> None:
    for col in indices:
        used[np.uint64(col)] = True
