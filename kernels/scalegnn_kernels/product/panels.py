"""The sparse product on the CPU, for matrices with few columns, in panels of the dense operand that stay in the cache.

A product reads a whole dense row for each entry, and so waits for memory. Here one narrow panel of all those rows is
copied to a buffer first, and the entries are passed once for each panel. A thread takes whole panels, so the result
does not depend on the number of threads.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels.buffers import empty
from scalegnn_kernels.csr import Csr
from scalegnn_kernels.jit import NUMBA_DEVICES, as_array, lean_kernel
from scalegnn_kernels.threads import count_parts, launch
from scalegnn_kernels.vectors import count_lanes, load, multiply_add, overlapping_zeros, prefetch_panel, store

WIDTH = 32  # two cache lines of fp32
_CACHE_BYTES = 4 << 20  # the part of the last cache that a thread can count on
_LEAST_REUSE = 4  # entries for each column, below which the copy costs more than it saves
_ROWS_AHEAD, _ENTRIES_AHEAD = 16, 24
_REGISTERS = (0,) * (WIDTH // count_lanes(torch.float32))

# A matrix of those rows that have entries, and their numbers.
Band = tuple[Tensor, Csr]


def pays(num_cols: int, entries: int, width: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether panels beat whole rows, for a matrix with so many columns and entries and dense rows of this width."""
    if dtype != torch.float32 or device.type not in NUMBA_DEVICES:
        return False
    has_panel_for_each_thread = width % WIDTH == 0 and width // WIDTH >= torch.get_num_threads()
    column_bytes = num_cols * dtype.itemsize
    only_a_panel_fits = column_bytes * WIDTH <= _CACHE_BYTES < column_bytes * width
    return has_panel_for_each_thread and only_a_panel_fits and entries >= _LEAST_REUSE * num_cols


def add_product(out: Tensor, bands: Sequence[Band], dense: Tensor) -> None:
    """`out[rows] += matrix @ dense` for each band, with no gradient. `out` is contiguous."""
    _by_panel(_gather, bands, out, dense.contiguous(), writes_back=False)


def add_transposed_product(out: Tensor, bands: Sequence[Band], dense: Tensor) -> None:
    """`out += matrix.t() @ dense[rows]` for each band, with no gradient. `out` is contiguous."""
    _by_panel(_scatter, bands, dense.contiguous(), out, writes_back=True)


def _by_panel(
    visit: Callable[..., None], bands: Sequence[Band], by_row: Tensor, by_column: Tensor, writes_back: bool
) -> None:
    count, width = by_column.shape
    for tensor in (by_row, by_column):
        if tensor.dtype != torch.float32 or not tensor.is_contiguous() or tensor.shape[1] != width or width % WIDTH:
            raise ValueError(f"Expected contiguous fp32 rows of one width, a multiple of {WIDTH}: {tensor.shape}.")
    arrays = [_arrays_of(rows, matrix, count) for rows, matrix in bands]
    panels, entries = width // WIDTH, sum(matrix.nnz for _, matrix in bands)
    parts = max(1, min(panels, torch.get_num_threads(), count_parts(entries * panels)))
    buffers = as_array(empty((parts, count, WIDTH), torch.float32, "cpu"))
    of_rows, of_columns = as_array(by_row), as_array(by_column)

    def visit_panels(part: int, parts: int) -> None:
        for panel in range(panels * part // parts, panels * (part + 1) // parts):
            if writes_back:
                buffers[part].fill(0)
            else:
                _copy_panel(of_columns, panel * WIDTH, buffers[part], _REGISTERS)
            for band in arrays:
                visit(*band, of_rows, panel * WIDTH, buffers[part], _REGISTERS)
            if writes_back:
                _add_panel(buffers[part], of_columns, panel * WIDTH, _REGISTERS)

    launch(visit_panels, parts)


def _arrays_of(rows: Tensor, matrix: Csr, num_cols: int) -> tuple[Any, ...]:
    if matrix.shape != (len(rows), num_cols):
        raise ValueError(f"{matrix} does not fit {len(rows)} rows and {num_cols} columns.")
    values = None if matrix.values is None else matrix.values.float()
    return as_array(rows), as_array(matrix.indptr), as_array(matrix.indices), as_array(values)


@lean_kernel
def _copy_panel(dense: np.ndarray, first: int, panel: np.ndarray, registers: tuple[int, ...]) -> None:
    like, width = overlapping_zeros(dense, registers), dense.shape[1]
    for row in range(len(dense)):
        prefetch_panel(like, dense, min(row + _ROWS_AHEAD, len(dense) - 1) * width + first, WIDTH)
        store(load(like, dense, row * width + first, WIDTH), panel, row * WIDTH, WIDTH)


@lean_kernel
def _add_panel(panel: np.ndarray, out: np.ndarray, first: int, registers: tuple[int, ...]) -> None:
    like, width = overlapping_zeros(out, registers), out.shape[1]
    for row in range(len(out)):
        prefetch_panel(like, out, min(row + _ROWS_AHEAD, len(out) - 1) * width + first, WIDTH)
        at = row * width + first
        store(multiply_add(1.0, load(like, panel, row * WIDTH, WIDTH), load(like, out, at, WIDTH)), out, at, WIDTH)


@lean_kernel
def _gather(
    rows: np.ndarray,
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray | None,
    out: np.ndarray,
    first: int,
    panel: np.ndarray,
    registers: tuple[int, ...],
) -> None:
    like, width = overlapping_zeros(out, registers), out.shape[1]
    for row in range(len(rows)):
        prefetch_panel(like, out, rows[min(row + _ROWS_AHEAD, len(rows) - 1)] * width + first, WIDTH)
        at = rows[row] * width + first
        total = load(like, out, at, WIDTH)
        for entry in range(indptr[row], indptr[row + 1]):
            ahead = indices[np.uint64(min(entry + _ENTRIES_AHEAD, len(indices) - 1))]
            prefetch_panel(like, panel, ahead * WIDTH, WIDTH)
            source = load(like, panel, indices[np.uint64(entry)] * WIDTH, WIDTH)
            total = multiply_add(1.0 if values is None else values[np.uint64(entry)], source, total)
        store(total, out, at, WIDTH)


@lean_kernel
def _scatter(
    rows: np.ndarray,
    indptr: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray | None,
    dense: np.ndarray,
    first: int,
    panel: np.ndarray,
    registers: tuple[int, ...],
) -> None:
    like, width = overlapping_zeros(dense, registers), dense.shape[1]
    for row in range(len(rows)):
        prefetch_panel(like, dense, rows[min(row + _ROWS_AHEAD, len(rows) - 1)] * width + first, WIDTH)
        source = load(like, dense, rows[row] * width + first, WIDTH)
        for entry in range(indptr[row], indptr[row + 1]):
            ahead = indices[np.uint64(min(entry + _ENTRIES_AHEAD, len(indices) - 1))]
            prefetch_panel(like, panel, ahead * WIDTH, WIDTH)
            at = indices[np.uint64(entry)] * WIDTH
            factor = 1.0 if values is None else values[np.uint64(entry)]
            store(multiply_add(factor, source, load(like, panel, at, WIDTH)), panel, at, WIDTH)
