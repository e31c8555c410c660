"""The keyed permutation in Numba."""

import numpy as np

from scalegnn_kernels.hashing import draw, stream
from scalegnn_kernels.jit import helper, kernel
from scalegnn_kernels.permutation.reference import ROUNDS
from scalegnn_kernels.threads import even_range

_BATCH = 1024


@helper
def _feistel(value: int, seed: np.uint64, bits: int, inverse: bool) -> np.int64:
    low_bits = bits // 2
    high, low = np.uint32(value >> low_bits), np.uint32(value & ((1 << low_bits) - 1))
    high_shift, low_shift = np.uint32((32 - bits + low_bits) & 31), np.uint32((32 - low_bits) & 31)
    # Each round undoes itself, so the inverse is the same rounds backwards.
    if inverse:
        for pair in range(ROUNDS // 2):
            low = np.uint32(low ^ (draw(stream(seed, ROUNDS - 1 - 2 * pair), high) >> low_shift))
            high = np.uint32(high ^ (draw(stream(seed, ROUNDS - 2 - 2 * pair), low) >> high_shift))
    else:
        for pair in range(ROUNDS // 2):
            high = np.uint32(high ^ (draw(stream(seed, 2 * pair), low) >> high_shift))
            low = np.uint32(low ^ (draw(stream(seed, 2 * pair + 1), high) >> low_shift))
    return (np.int64(high) << low_bits) | np.int64(low)


@kernel
def walk(
    values: np.ndarray, out: np.ndarray, size: int, bits: int, seed: np.uint64, inverse: bool, part: int, parts: int
) -> bool:
    """Whether all values were in range. Any other might walk for ever."""
    start, stop = even_range(len(values), part, parts)
    walking, positions = np.empty(_BATCH, np.int64), np.empty(_BATCH, np.int64)
    # A batch walks in step, and drops its finished values, so that the network is a vector loop.
    for first in range(start, stop, _BATCH):
        count = min(_BATCH, stop - first)
        for i in range(count):
            walking[i], positions[i] = values[np.uint64(first + i)], first + i
        if walking[:count].min() < 0 or walking[:count].max() >= size:
            return False
        while count:
            for i in range(count):
                walking[i] = _feistel(walking[i], seed, bits, inverse)
            left = 0
            for i in range(count):
                value, position = walking[i], positions[i]
                out[np.uint64(position)] = value
                walking[np.uint64(left)], positions[np.uint64(left)] = value, position
                left += value >= size
            count = left
    return True
