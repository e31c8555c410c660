"""The cut of a block in Numba."""

import numpy as np

from scalegnn_kernels.jit import kernel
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
