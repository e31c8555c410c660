"""A keyed permutation of `range(size)` that needs no table.

A Feistel network permutes the numbers of just enough bits, and is applied again until the result is below `size`
(cycle walking). Stored graphs depend on the exact outputs.
"""

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels.hashing import draw, mix, stream
from scalegnn_kernels.jit import as_array, helper, kernel
from scalegnn_kernels.threads import count_parts, even_range, launch

_ROUNDS = 8
# With narrower halves, related ids would stay related after all the rounds.
_MIN_BITS = 10
_BATCH = 1024


def permute(values: Tensor, size: int, key: int, inverse: bool = False) -> Tensor:
    """Apply the pseudo-random bijection of `range(size)` that `key` names, or its inverse.

    Args:
        values: Integers in `range(size)`, of any shape and on any device.
        size: At most 2^62.
        key: Any unsigned 64-bit integer, such as one from `mix`.

    Returns:
        int64, with the shape and device of `values`.
    """
    if not 0 <= size <= 2**62:
        raise ValueError(f"'size' is {size}, but must be between 0 and 2^62.")
    if values.is_floating_point():
        raise TypeError(f"'values' must hold integers, but is {values.dtype}.")
    source = as_array(values.long()).reshape(-1)
    for extreme in (source.min(), source.max()) if len(source) else ():
        if not 0 <= extreme < size:
            raise IndexError(f"'values' holds {extreme}, outside the valid range [0, {size}).")
    out = torch.empty(values.shape, dtype=torch.int64, device="cpu")
    bits = max(_MIN_BITS, int(size - 1).bit_length())
    arguments = (source, as_array(out).reshape(-1), int(size), bits, np.uint64(mix(key, size)), bool(inverse))
    launch(_walk, count_parts(2 * len(source)), *arguments)
    return out.to(values.device)


@helper
def _feistel(value: int, seed: np.uint64, bits: int, inverse: bool) -> np.int64:
    low_bits = bits // 2
    high, low = np.uint32(value >> low_bits), np.uint32(value & ((1 << low_bits) - 1))
    high_shift, low_shift = np.uint32((32 - bits + low_bits) & 31), np.uint32((32 - low_bits) & 31)
    # Each round undoes itself, so the inverse is the same rounds backwards.
    if inverse:
        for pair in range(_ROUNDS // 2):
            low = np.uint32(low ^ (draw(stream(seed, _ROUNDS - 1 - 2 * pair), high) >> low_shift))
            high = np.uint32(high ^ (draw(stream(seed, _ROUNDS - 2 - 2 * pair), low) >> high_shift))
    else:
        for pair in range(_ROUNDS // 2):
            high = np.uint32(high ^ (draw(stream(seed, 2 * pair), low) >> high_shift))
            low = np.uint32(low ^ (draw(stream(seed, 2 * pair + 1), high) >> low_shift))
    return (np.int64(high) << low_bits) | np.int64(low)


@kernel
def _walk(
    values: np.ndarray, out: np.ndarray, size: int, bits: int, seed: np.uint64, inverse: bool, part: int, parts: int
) -> None:
    start, stop = even_range(len(values), part, parts)
    walking, positions = np.empty(_BATCH, np.int64), np.empty(_BATCH, np.int64)
    # A batch walks in step, and drops its finished values, so that the network is a vector loop.
    for first in range(start, stop, _BATCH):
        count = min(_BATCH, stop - first)
        for i in range(count):
            walking[i], positions[i] = values[np.uint64(first + i)], first + i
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
