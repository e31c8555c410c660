"""Passes over the entries of a sparse matrix, row by row.

Each has a plain-torch form, for other devices and for gradients, and a kernel with no temporary per entry.
"""

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels.buffers import per_entry
from scalegnn_kernels.jit import as_array, kernel, runs_numba
from scalegnn_kernels.threads import count_parts, even_range, launch, row_range


def row_indices(indptr: Tensor, nnz: int) -> Tensor:
    """Each entry's row."""
    if not runs_numba(indptr):
        return torch.repeat_interleave(indptr.diff(), output_size=nnz)
    out = indptr.new_empty(nnz)
    launch(_row_indices, count_parts(nnz), as_array(indptr), as_array(out))
    return out


def row_sums(indptr: Tensor, values: Tensor) -> Tensor:
    """The sum of each row's values."""
    if _needs_torch(indptr, values):
        return values.new_zeros(len(indptr) - 1).scatter_add(0, row_indices(indptr, len(values)), values)
    out = values.new_empty(len(indptr) - 1)
    launch(_row_sums, count_parts(len(values)), as_array(indptr), as_array(values), as_array(out))
    return out


def take(values: Tensor, order: Tensor) -> Tensor:
    """`values[order]`."""
    if _needs_torch(order, values):
        return values.index_select(0, order)
    out = per_entry(len(order), values.dtype, values.device)
    launch(_take, count_parts(len(order)), as_array(values), as_array(order), as_array(out))
    return out


def scale(
    indptr: Tensor, indices: Tensor, values: Tensor | None, rows: Tensor | None, cols: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """`values * rows[row] * cols[col]` for each entry, where a missing factor is one."""
    values, rows, cols = (None if factor is None else factor.to(dtype) for factor in (values, rows, cols))
    if _needs_torch(indptr, values, rows, cols):
        out = indptr.new_ones(len(indices), dtype=dtype) if values is None else values
        if rows is not None:
            out = out * rows.index_select(0, row_indices(indptr, len(indices)))
        return out if cols is None else out * cols.index_select(0, indices)
    out = per_entry(len(indices), dtype, indptr.device)
    launch(_scale, count_parts(len(out)), *map(as_array, (indptr, indices, values, rows, cols, out)))
    return out


def without(values: Tensor, entries: Tensor) -> Tensor:
    """`values` less those at these ascending positions."""
    count = len(values) - len(entries)
    if not runs_numba(values):
        kept = torch.arange(count, device=values.device)
        gaps = entries - torch.arange(len(entries), device=values.device)
        return values.index_select(0, kept + torch.searchsorted(gaps, kept, right=True))
    out = per_entry(count, values.dtype, values.device)
    _without(as_array(values), as_array(entries), as_array(out))
    return out


def positions_of(mask: Tensor, count: int | None) -> Tensor:
    """Where a flat mask is set. With their `count`, the host need not wait for a device."""
    return (mask.nonzero() if count is None or mask.is_cpu else mask.nonzero_static(size=count)).squeeze(1)


def find_diagonal(
    indptr: Tensor, indices: Tensor, first_row: int, first_col: int, count: int, found: int | None = None
) -> tuple[Tensor, Tensor]:
    """The entries at `(first_row + d, first_col + d)` for `d < count`, and their `d`."""
    if not runs_numba(indptr):
        d = row_indices(indptr, len(indices)) - first_row
        entries = positions_of((d >= 0) & (d < count) & (indices == d + first_col), found)
        return entries, d[entries]
    window = as_array(indptr)[first_row : first_row + count + 1]
    arguments = (window, as_array(indices), first_col)
    hits = np.empty(count, np.int64)
    launch(_count_diagonal, count_parts(len(indices)), *arguments, hits)
    entries, d = (indptr.new_empty(int(hits.sum())) for _ in range(2))
    _list_diagonal(*arguments, hits, as_array(entries), as_array(d))
    return entries, d


def grow_rows(indptr: Tensor, first_row: int, count: int) -> Tensor:
    """The `indptr` after each of `count` rows has gained an entry."""
    return indptr + torch.arange(-first_row, len(indptr) - first_row, device=indptr.device).clamp_(0, count)


def append(grown: Tensor, old: Tensor | None, nnz: int, first_row: int, new: Tensor) -> Tensor:
    """Per-entry data for the rows of `grow_rows`: `old` (ones if missing), with `new[d]` ending row `first_row + d`."""
    if _needs_torch(grown, old, new):
        ends = grown[first_row + 1 : first_row + 1 + len(new)] - 1
        out = new.new_ones(nnz + len(new))
        if old is not None:
            out = out.masked_scatter(torch.ones_like(out, dtype=torch.bool).index_fill_(0, ends, False), old)
        return out.scatter(0, ends, new)
    out = per_entry(nnz + len(new), new.dtype, new.device)
    launch(_append, count_parts(len(out)), as_array(grown), as_array(old), first_row, as_array(new), as_array(out))
    return out


def _needs_torch(index: Tensor, *operands: Tensor | None) -> bool:
    needs_grad = torch.is_grad_enabled() and any(operand is not None and operand.requires_grad for operand in operands)
    return needs_grad or not runs_numba(index)


# Kernels index with unsigned integers, which spares Numba's check for negative ones.


@kernel
def _row_indices(indptr: np.ndarray, out: np.ndarray, part: int, parts: int) -> None:
    start, stop = row_range(indptr, part, parts)
    for row in range(start, stop):
        for entry in range(indptr[row], indptr[row + 1]):
            out[np.uint64(entry)] = row


@kernel
def _row_sums(indptr: np.ndarray, values: np.ndarray, out: np.ndarray, part: int, parts: int) -> None:
    start, stop = row_range(indptr, part, parts)
    for row in range(start, stop):
        total = 0.0
        for entry in range(indptr[row], indptr[row + 1]):
            total += values[np.uint64(entry)]
        out[row] = total


@kernel
def _take(values: np.ndarray, order: np.ndarray, out: np.ndarray, part: int, parts: int) -> None:
    start, stop = even_range(len(order), part, parts)
    for entry in range(start, stop):
        out[np.uint64(entry)] = values[np.uint64(order[np.uint64(entry)])]


@kernel
def _without(values: np.ndarray, entries: np.ndarray, out: np.ndarray) -> None:
    start = 0
    for dropped in range(len(entries) + 1):
        stop = entries[dropped] if dropped < len(entries) else len(values)
        for entry in range(start, stop):
            out[np.uint64(entry - dropped)] = values[np.uint64(entry)]
        start = stop + 1


@kernel
def _scale(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray | None,
    rows: np.ndarray | None,
    cols: np.ndarray | None,
    out: np.ndarray,
    part: int,
    parts: int,
) -> None:
    start, stop = row_range(indptr, part, parts)
    one = out.dtype.type(1)
    for row in range(start, stop):
        factor = one if rows is None else rows[row]
        for entry in range(indptr[row], indptr[row + 1]):
            at = np.uint64(entry)
            value = factor if values is None else values[at] * factor
            out[at] = value if cols is None else value * cols[np.uint64(indices[at])]


@kernel
def _count_diagonal(
    window: np.ndarray, indices: np.ndarray, first_col: int, hits: np.ndarray, part: int, parts: int
) -> None:
    start, stop = even_range(len(hits), part, parts)
    for d in range(start, stop):
        found = 0
        for entry in range(window[d], window[d + 1]):
            found += indices[np.uint64(entry)] == first_col + d
        hits[d] = found


@kernel
def _list_diagonal(
    window: np.ndarray, indices: np.ndarray, first_col: int, hits: np.ndarray, entries: np.ndarray, ds: np.ndarray
) -> None:
    found = 0
    for d in range(len(hits)):
        if hits[d]:
            for entry in range(window[d], window[d + 1]):
                if indices[entry] == first_col + d:
                    entries[found], ds[found] = entry, d
                    found += 1


@kernel
def _append(
    grown: np.ndarray, old: np.ndarray | None, first_row: int, new: np.ndarray, out: np.ndarray, part: int, parts: int
) -> None:
    start, stop = row_range(grown, part, parts)
    for row in range(start, stop):
        d = row - first_row
        shift, end = min(max(d, 0), len(new)), grown[row + 1]
        if 0 <= d < len(new):
            end -= 1
            out[end] = new[d]
        for entry in range(grown[row], end):
            out[np.uint64(entry)] = 1 if old is None else old[np.uint64(entry - shift)]
