"""The keyed permutation in plain torch, which the kernels must agree with."""

import torch
from torch import Tensor

from scalegnn_kernels.hashing import draw_in_torch, stream_in_torch

ROUNDS = 8
OUTSIDE = 2**62
# With narrower halves, related ids would stay related after all the rounds.
_MIN_BITS = 10


def count_bits(size: int) -> int:
    return max(_MIN_BITS, int(size - 1).bit_length())


def walk_in_torch(values: Tensor, size: int, seed: int, inverse: bool, start: int | None = None) -> Tensor:
    """With `start`, as many numbers from there on take the place of `values`."""
    if start is not None:
        values = torch.arange(start, start + len(values), device=values.device) % size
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
