"""A keyed permutation of `range(size)` that needs no table.

A Feistel network permutes the numbers of just enough bits, and is applied again until the result is below `size`
(cycle walking). Stored graphs depend on the exact outputs.
"""

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels.gpu import examples, guard
from scalegnn_kernels.hashing import draw, draw_in_torch, mix, stream, stream_in_torch
from scalegnn_kernels.jit import as_array, helper, kernel, runs_numba
from scalegnn_kernels.threads import count_parts, even_range, launch

ROUNDS = 8
OUTSIDE = 2**62
# With narrower halves, related ids would stay related after all the rounds.
_MIN_BITS = 10
_BATCH = 1024


def permute(values: Tensor, size: int, key: int, inverse: bool = False) -> Tensor:
    """Apply the pseudo-random bijection of `range(size)` that `key` names, or its inverse.

    Args:
        values: Integers in `range(size)`, of any shape and on any device. The CPU raises on any other. A device,
            which must not make the host wait, turns it into 2^62, which no lookup accepts.
        size: At most 2^62.
        key: Any unsigned 64-bit integer, such as one from `mix`.

    Returns:
        int64, with the shape and device of `values`.
    """
    if not 0 <= size <= 2**62:
        raise ValueError(f"'size' is {size}, but must be between 0 and 2^62.")
    if values.is_floating_point():
        raise TypeError(f"'values' must hold integers, but is {values.dtype}.")
    if not runs_numba(values):
        walk = _walk_in_triton if values.numel() else _walk_in_torch
        return walk(values.long().reshape(-1), int(size), mix(key, size), bool(inverse)).view(values.shape)
    source = as_array(values.long()).reshape(-1)
    out, seed = np.empty_like(source), np.uint64(mix(key, size))
    arguments = source, out, int(size), count_bits(size), seed, bool(inverse)
    if not all(launch(_walk, count_parts(2 * len(source)), *arguments)):
        extreme = source.min() if source.min() < 0 else source.max()
        raise IndexError(f"'values' holds {extreme}, outside the valid range [0, {size}).")
    return torch.from_numpy(out.reshape(values.shape))


def count_bits(size: int) -> int:
    return max(_MIN_BITS, int(size - 1).bit_length())


def _walk_in_torch(values: Tensor, size: int, seed: int, inverse: bool) -> Tensor:
    bits, states = count_bits(size), stream_in_torch(seed, torch.arange(ROUNDS, device=values.device))
    widths = bits - bits // 2, bits // 2
    out = torch.full_like(values, OUTSIDE)
    positions = ((values >= 0) & (values < size)).nonzero()[:, 0]
    walking = values[positions]
    while len(walking):
        halves = [walking >> widths[1], walking & (1 << widths[1]) - 1]
        for turn in reversed(range(ROUNDS)) if inverse else range(ROUNDS):
            halves[turn % 2] ^= draw_in_torch(states[turn], halves[1 - turn % 2]) >> 32 - widths[turn % 2]
        out[positions] = walking = halves[0] << widths[1] | halves[1]
        left = (walking >= size).nonzero()[:, 0]
        walking, positions = walking[left], positions[left]
    return out


_walk_in_triton = guard.Guard("permutation.walk", _walk_in_torch, examples.permutation)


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
def _walk(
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
