"""Random walks in Numba."""

import numpy as np

from scalegnn_kernels.hashing import stream
from scalegnn_kernels.jit import helper, kernel
from scalegnn_kernels.threads import even_range
from scalegnn_kernels.vectors import prefetch

_IN_FLIGHT = 64  # So many walks take each step together, which hides the wait for memory.


@helper
def _below(count: int, state: np.uint64, step: int) -> np.int64:
    return np.int64(np.int64(stream(state, step) >> np.uint64(11)) * 2.0**-53 * count)


@kernel
def walk(
    indptrs: tuple[np.ndarray, ...],
    columns: tuple[np.ndarray, ...],
    numbers: np.ndarray,
    seed: np.uint64,
    out: np.ndarray,
    part: int,
    parts: int,
) -> None:
    start, stop = even_range(len(out), part, parts)
    states, entries = np.empty(_IN_FLIGHT, np.uint64), np.empty(_IN_FLIGHT, np.int64)
    for first in range(start, stop, _IN_FLIGHT):
        count = min(_IN_FLIGHT, stop - first)
        for i in range(count):
            states[i] = stream(seed, numbers[first + i])
        for step in range(out.shape[1] - 1):
            indptr, indices = indptrs[step % len(indptrs)], columns[step % len(columns)]
            following = indptrs[(step + 1) % len(indptrs)]
            for i in range(count):
                node = out[first + i, step]
                degree = indptr[node + 1] - indptr[node] if node >= 0 else 0
                entries[i] = indptr[node] + _below(degree, states[i], step) if degree else -1
                prefetch(indices, entries[i])
            for i in range(count):
                node = indices[entries[i]] if entries[i] >= 0 else -1
                out[first + i, step + 1] = node
                prefetch(following, node)


@kernel
def wander(sizes: np.ndarray, numbers: np.ndarray, seed: np.uint64, out: np.ndarray, part: int, parts: int) -> None:
    start, stop = even_range(len(out), part, parts)
    for row in range(start, stop):
        state, turn = stream(seed, numbers[row]), 0
        for step in range(out.shape[1] - 1):
            out[row, step + 1] = _below(sizes[turn], state, step) if sizes[turn] else -1
            turn = 0 if turn + 1 == len(sizes) else turn + 1


@kernel
def windows(walks: np.ndarray, offsets: np.ndarray, missing: int, out: np.ndarray, part: int, parts: int) -> None:
    start, stop = even_range(len(walks), part, parts)
    size, ids = out.shape[1], np.empty(walks.shape[1], np.int64)
    count = len(ids) - size + 1
    for row in range(start, stop):
        for column in range(len(ids)):
            ids[column] = missing if walks[row, column] < 0 else walks[row, column] + offsets[column]
        for window in range(count):
            for column in range(size):
                out[row * count + window, column] = ids[window + column]
