"""Choosing a sparse matrix's rows, and dropping its unused columns."""

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels.buffers import per_entry
from scalegnn_kernels.jit import as_array, index_dtype, kernel, runs_numba
from scalegnn_kernels.rows import row_indices, take
from scalegnn_kernels.threads import count_parts, launch, row_range


def take_rows(
    indptr: Tensor, indices: Tensor, values: Tensor | None, rows: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The `indptr`, `indices` and `values` of these rows."""
    if not runs_numba(indptr):
        taken, entries = row_entries(indptr, rows)
        return taken, indices[entries], None if values is None else values[entries]
    starts, taken = _locate_rows(indptr, rows)
    bounds = as_array(starts), as_array(taken)
    nnz = int(bounds[1][-1])

    def gather(data: Tensor) -> Tensor:
        out = per_entry(nnz, data.dtype, data.device)
        launch(_copy_rows, count_parts(nnz // 2 + 8 * len(bounds[0])), *bounds, as_array(data), as_array(out))
        return out

    return taken, gather(indices), None if values is None else gather(values)


def row_entries(indptr: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The `indptr` of these rows, and the positions of their entries."""
    starts, taken = _locate_rows(indptr, rows)
    nnz = int(taken[-1])
    return taken, (starts - taken[:-1])[row_indices(taken, nnz)] + torch.arange(nnz, device=indptr.device)


def used_columns(indices: Tensor, num_cols: int) -> Tensor:
    """The columns that have an entry, ascending."""
    return column_marks(indices, num_cols).nonzero().squeeze(1)


def column_marks(indices: Tensor, num_cols: int) -> Tensor:
    """Whether each column has an entry."""
    used = indices.new_zeros(num_cols, dtype=torch.bool)
    if runs_numba(indices):
        # On one thread, as several would pass the same cache lines back and forth.
        _mark_columns(as_array(indices), as_array(used))
    else:
        used.index_fill_(0, indices.long(), True)
    return used


def column_positions(ids: Tensor, num_cols: int) -> Tensor:
    """Each column's position in `ids`, or -1 where it has none."""
    dtype = index_dtype(len(ids))
    positions = ids.new_full((num_cols,), -1, dtype=dtype)
    positions[ids] = torch.arange(len(ids), dtype=dtype, device=ids.device)
    return positions


def _locate_rows(indptr: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Where these rows start, and their own `indptr`."""
    if runs_numba(indptr):
        firsts, scanned = np.empty(len(rows), np.int64), np.empty(len(rows) + 1, np.int64)
        locate_rows(as_array(indptr), as_array(rows), firsts, scanned)
        return torch.from_numpy(firsts), torch.from_numpy(scanned)
    starts, taken = take(indptr, rows), indptr.new_zeros(len(rows) + 1)
    torch.cumsum(take(indptr[1:], rows) - starts, 0, out=taken[1:])
    return starts, taken


@kernel
def locate_rows(indptr: np.ndarray, rows: np.ndarray, starts: np.ndarray, scanned: np.ndarray) -> None:
    """Where each chosen row starts in the graph, and the number of entries in the chosen rows before it."""
    total = scanned[0] = 0
    for row in range(len(rows)):
        starts[row] = indptr[rows[row]]
        total += indptr[rows[row] + 1] - starts[row]
        scanned[row + 1] = total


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
