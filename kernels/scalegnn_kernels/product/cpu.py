"""The sparse product in Numba."""

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels import vectors
from scalegnn_kernels.jit import helper, kernel, lean_kernel
from scalegnn_kernels.threads import row_range
from scalegnn_kernels.vectors import (
    load,
    multiply_add,
    overlapping_zeros,
    prefetch,
    prefetch_panel,
    store,
    sum_lanes,
    zeros,
)

# How far ahead of their use the rows of `dense` are requested. Cores without AVX-512 keep fewer loads in flight.
_PREFETCH_BYTES = 12_288 if vectors.VECTOR_BYTES == 64 else 3_072
# A `dense` of at most this size stays near the core, where prefetching only costs instructions.
_CACHED_BYTES = 2**21


def panels_of(dense: Tensor) -> tuple[tuple[int, ...], int, int]:
    """A panel's registers and width, and how many entries ahead its rows are requested."""
    lanes, width = vectors.count_lanes(dense.dtype), dense.shape[1]
    needed = -(-width // lanes)
    panels = -(-needed // vectors.MAX_VECTORS)
    registers = (0,) * -(-needed // panels)
    panel_width = min(width, len(registers) * lanes)
    return registers, panel_width, lookahead_for(panel_width, dense.dtype) if dense.nbytes > _CACHED_BYTES else 0


def lookahead_for(width: int, dtype: torch.dtype) -> int:
    """The prefetch distance, in entries."""
    return max(4, _PREFETCH_BYTES // max(width * dtype.itemsize, 2 * vectors.CACHE_LINE))


@helper
def _sum_row(
    first_entry: int,
    end: int,
    indices: np.ndarray,
    values: np.ndarray | None,
    dense: np.ndarray,
    out: np.ndarray,
    offset: int,
    registers: tuple[int, ...],
    panel_width: int,
    lookahead: int,
) -> None:
    width, last = dense.shape[1], len(indices) - 1
    # A narrow panel would wait for each addition to finish, so two sums take the entries in turn.
    alternate = len(registers) <= 2
    for column in range(0, width, panel_width):
        # The last panel overlaps the one before, so that all are equally wide.
        first = min(column, width - panel_width)
        total = other = overlapping_zeros(dense, registers)
        for entry in range(first_entry, end):
            if lookahead:
                ahead = indices[np.uint64(min(entry + lookahead, last))]
                prefetch_panel(total, dense, ahead * width + first, panel_width)
            source = load(total, dense, indices[np.uint64(entry)] * width + first, panel_width)
            total = multiply_add(1.0 if values is None else values[np.uint64(entry)], source, total)
            if alternate:
                total, other = other, total
        if alternate:
            total = multiply_add(1.0, other, total)
        store(total, out, offset + first, panel_width)


@lean_kernel
def multiply_rows(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray | None,
    dense: np.ndarray,
    out: np.ndarray,
    registers: tuple[int, ...],
    panel_width: int,
    lookahead: int,
    part: int,
    parts: int,
) -> None:
    start, stop = row_range(indptr, part, parts)
    for row in range(start, stop):
        at = row * dense.shape[1]
        _sum_row(indptr[row], indptr[row + 1], indices, values, dense, out, at, registers, panel_width, lookahead)


@kernel
def add_rows(
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray | None,
    dense: np.ndarray,
    out: np.ndarray,
    rows: np.ndarray,
    registers: tuple[int, ...],
    panel_width: int,
    lookahead: int,
    part: int,
    parts: int,
) -> None:
    start, stop = row_range(indptr, part, parts)
    sums = np.empty(dense.shape[1], out.dtype)
    for row in range(start, stop):
        target = np.uint64(rows[row])
        for column in range(0, len(sums), vectors.CACHE_LINE // out.itemsize):
            prefetch(out, rows[row] * len(sums) + column)
        _sum_row(indptr[row], indptr[row + 1], indices, values, dense, sums, 0, registers, panel_width, lookahead)
        for column in range(len(sums)):
            out[target, column] += sums[column]


@kernel
def dot_rows(
    indptr: np.ndarray,
    indices: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    out: np.ndarray,
    lanes: int,
    lookahead: int,
    part: int,
    parts: int,
) -> None:
    start, stop = row_range(indptr, part, parts)
    width, last = left.shape[1], len(indices) - 1
    for row in range(start, stop):
        for entry in range(indptr[row], indptr[row + 1]):
            source = indices[np.uint64(entry)] * width
            ahead = indices[np.uint64(min(entry + lookahead, last))] * width
            total = zeros(left, (0,))
            for column in range(0, width, lanes):
                prefetch(right, ahead + column)
                factor = load(total, left, row * width + column, width - column)
                total = multiply_add(factor, load(total, right, source + column, width - column), total)
            prefetch(right, ahead + width - 1)
            out[np.uint64(entry)] = sum_lanes(total)
