"""The cut of a block: the checks of its arguments, and the choice of a form for their device."""

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels import threads
from scalegnn_kernels.csr import Csr, Pattern
from scalegnn_kernels.cut import cpu
from scalegnn_kernels.cut.cutter import Cutter
from scalegnn_kernels.jit import as_array, index_dtype, runs_numba
from scalegnn_kernels.selecting import locate_rows
from scalegnn_kernels.threads import count_parts, launch

# The entries that one part scans, which bounds its scratch.
_PART_ENTRIES = 2**20


def cut_block(graph: Csr, rows: Tensor, cols: Tensor, with_entries: bool = False) -> tuple[Csr, Tensor | None]:
    """The pattern of `graph[rows][:, cols]`, with each row's entries in their order.

    Args:
        graph: On any device, where the block will be too. Only the chosen rows are read.
        rows: Strictly ascending int64 ids. Like `cols`, they are checked on the CPU, and best given there.
        cols: Strictly ascending int64 ids. In the block, a column's number is its position here.
        with_entries: Whether to return the position in `graph.indices` of each of the block's entries.
    """
    if not with_entries and _is_small(graph, rows, cols) and (block := _cut_small(graph, rows, cols)) is not None:
        return block, None
    row_ids, col_ids = _checked("rows", rows, graph.shape[0]), _checked("cols", cols, graph.shape[1])
    with torch.inference_mode(False):
        if (len(rows), len(cols)) == graph.shape:
            return graph.with_values(None), torch.arange(graph.nnz, device=graph.device) if with_entries else None
        if not runs_numba(graph.indptr):
            return _cut_on_device(graph, rows, cols, with_entries)

        words, ranks = np.zeros(graph.shape[1] // 64 + 1, np.uint64), np.empty(graph.shape[1] // 64 + 1, np.int64)
        cpu.mark(col_ids, words, ranks)
        starts, scanned = np.empty(len(rows), np.int64), np.empty(len(rows) + 1, np.int64)
        locate_rows(as_array(graph.indptr), row_ids, starts, scanned)
        indices, indptr = as_array(graph.indices), np.zeros(len(rows) + 1, np.int64)
        dtype = np.int32 if index_dtype(len(cols)) == torch.int32 else np.int64

        def cut_part(part: int, parts: int) -> tuple[np.ndarray, np.ndarray | None]:
            start, stop = cpu.part_rows(scanned, part, parts)
            kept = np.empty(scanned[stop] - scanned[start], indices.dtype)
            entries = np.empty(len(kept), np.int64) if with_entries else None
            count = cpu.keep_chosen(indices, starts, scanned, words, start, stop, indptr, kept, entries)
            renumbered = np.empty(count, dtype)
            cpu.renumber(kept, words, ranks, renumbered)
            return renumbered, None if entries is None else entries[:count].copy()

        work = int(scanned[-1])
        col_parts, entry_parts = zip(*launch(cut_part, max(count_parts(work), work // _PART_ENTRIES)), strict=True)
        block = Csr(torch.from_numpy(indptr.cumsum()), torch.from_numpy(np.concatenate(col_parts)), len(cols))
        return block, torch.from_numpy(np.concatenate(entry_parts)) if with_entries else None


def _is_small(graph: Csr, rows: Tensor, cols: Tensor) -> bool:
    """Whether it is a cut on the host that one thread would do, if the rows have the graph's mean degree."""
    if not (runs_numba(graph.indptr) and rows.is_cpu and cols.is_cpu) or torch.is_inference_mode_enabled():
        return False
    if not (rows.dtype is cols.dtype is torch.int64 and rows.ndim == cols.ndim == 1):
        return False
    if index_dtype(cols.shape[0]) is not torch.int32:
        return False
    num_rows = graph.shape[0]
    chosen = rows.shape[0]
    return chosen < num_rows and chosen * graph.nnz // num_rows + cols.shape[0] < threads.MIN_PART_WORK


def _cut_small(graph: Csr, rows: Tensor, cols: Tensor) -> Csr | None:
    """In one call, since the Python around several would be most of its cost. `None` leaves it to the general cut."""
    arrays = as_array(graph.indptr), as_array(graph.indices), as_array(rows), as_array(cols)
    is_cut, indptr, indices = cpu.cut_serially(*arrays, graph.shape[1], _PART_ENTRIES)
    if not is_cut:
        return None
    return Pattern(torch.from_numpy(indptr), torch.from_numpy(indices), cols.shape[0]).matrix(None)


def _cut_on_device(graph: Csr, rows: Tensor, cols: Tensor, with_entries: bool) -> tuple[Csr, Tensor | None]:
    started = Cutter(graph).start(*(ids.to(graph.device, non_blocking=True) for ids in (rows, cols)))
    pattern, entries = started.finish(int(started.indptr[-1]))
    return pattern.matrix(None), entries if with_entries else None


def _checked(name: str, ids: Tensor, size: int) -> np.ndarray:
    array = as_array(ids)
    if ids.dtype != torch.int64 or ids.dim() != 1 or (array[1:] <= array[:-1]).any():
        raise ValueError(f"'{name}' must be a vector of strictly ascending int64 ids.")
    if len(array) and (array[0] < 0 or array[-1] >= size):
        raise IndexError(f"'{name}' runs from {array[0]} to {array[-1]}, outside the valid range [0, {size}).")
    return array
