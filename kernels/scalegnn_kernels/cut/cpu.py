"""The cut of a block in Numba."""

import numpy as np

from scalegnn_kernels.jit import helper, kernel
from scalegnn_kernels.selecting import locate_rows
from scalegnn_kernels.threads import row_range
from scalegnn_kernels.vectors import count_bits, prefetch

_ROWS_AHEAD = 8


@kernel
def mark(cols: np.ndarray, words: np.ndarray, ranks: np.ndarray) -> None:
    for col in cols:
        words[col >> 6] |= np.uint64(1) << np.uint64(col & 63)
    total = 0
    for word in range(len(words)):
        ranks[word] = total
        total += count_bits(words[word])


@kernel
def part_rows(scanned: np.ndarray, part: int, parts: int) -> tuple[int, int]:
    return row_range(scanned, part, parts)


@kernel
def keep_chosen(
    indices: np.ndarray,
    starts: np.ndarray,
    scanned: np.ndarray,
    words: np.ndarray,
    start: int,
    stop: int,
    lengths: np.ndarray,
    kept: np.ndarray,
    entries: np.ndarray | None,
) -> int:
    count = 0
    for row in range(start, stop):
        ahead = starts[min(row + _ROWS_AHEAD, stop - 1)]
        for line in range(4):
            prefetch(indices, ahead + 16 * line)
        before = count
        for entry in range(starts[row], starts[row] + scanned[row + 1] - scanned[row]):
            # Write always and advance if chosen: a branch here could not be predicted.
            col = np.uint64(indices[np.uint64(entry)])
            kept[np.uint64(count)] = col
            if entries is not None:
                entries[np.uint64(count)] = entry
            count += 1 if (words[col >> np.uint64(6)] >> (col & np.uint64(63))) & np.uint64(1) else 0
        lengths[row + 1] = count - before
    return count


@kernel
def renumber(kept: np.ndarray, words: np.ndarray, ranks: np.ndarray, out: np.ndarray) -> None:
    for entry in range(len(out)):
        col = np.uint64(kept[entry])
        word, below = col >> np.uint64(6), (np.uint64(1) << (col & np.uint64(63))) - np.uint64(1)
        out[entry] = ranks[word] + count_bits(words[word] & below)


@kernel
def cut_serially(
    indptr: np.ndarray, indices: np.ndarray, rows: np.ndarray, cols: np.ndarray, num_cols: int, most_entries: int
) -> tuple[bool, np.ndarray, np.ndarray]:
    """The block's `indptr` and int32 `indices`, after whether it was cut: not for wrong ids, nor too many entries."""
    bounds = np.zeros(len(rows) + 1, np.int64)
    if not (_are_ascending(rows, len(indptr) - 1) and _are_ascending(cols, num_cols)):
        return False, bounds, np.empty(0, np.int32)
    starts = np.empty(len(rows), np.int64)
    scanned = np.empty(len(rows) + 1, np.int64)
    locate_rows(indptr, rows, starts, scanned)
    if scanned[-1] > most_entries:
        return False, bounds, np.empty(0, np.int32)
    words = np.zeros(num_cols // 64 + 1, np.uint64)
    ranks = np.empty(len(words), np.int64)
    mark(cols, words, ranks)
    kept = np.empty(scanned[-1], indices.dtype)
    count = keep_chosen(indices, starts, scanned, words, bounds[0], len(rows), bounds, kept, None)
    renumbered = np.empty(count, np.int32)
    renumber(kept, words, ranks, renumbered)
    for row in range(len(rows)):
        bounds[row + 1] += bounds[row]
    return True, bounds, renumbered


@helper
def _are_ascending(ids: np.ndarray, size: int) -> bool:
    """Strictly, and within `range(size)`."""
    last = -1
    for value in ids:
        if value <= last:
            return False
        last = value
    return last < size
