"""The keyed permutation in Triton. A program's values walk in step until the last of them is in range."""

import triton
import triton.language as tl
from torch import Tensor

from scalegnn_kernels import hashing
from scalegnn_kernels.gpu.elements import stream
from scalegnn_kernels.gpu.indexing import for_any_sizes
from scalegnn_kernels.hashing import signed
from scalegnn_kernels.permutation import reference

_TILE = 256
_ROUNDS, _OUTSIDE = tl.constexpr(reference.ROUNDS), tl.constexpr(reference.OUTSIDE)
_STEP, _FIRST, _SECOND = map(tl.constexpr, (hashing.STEP_32, hashing.FIRST_32, hashing.SECOND_32))


def walk(values: Tensor, size: int, seed: int, inverse: bool, start: int | None = None) -> Tensor:
    out, bits = values.new_empty(values.shape), reference.count_bits(size)
    given = values.contiguous() if start is None else None
    arguments = given, out, start or 0, len(values), size, signed(seed), bits - bits // 2, bits // 2
    _walk[(triton.cdiv(len(values), _TILE),)](*arguments, INVERSE=inverse, TILE=_TILE)
    return out


@for_any_sizes
def _walk(
    values: tl.tensor,
    out: tl.tensor,
    start: tl.int64,
    count: tl.int64,
    size: tl.int64,
    seed: tl.int64,
    high_bits: tl.int32,
    low_bits: tl.int32,
    INVERSE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    value = tl.where(at < count, (start + at) % size, -1) if values is None else tl.load(values + at, at < count, -1)
    is_valid = (value >= 0) & (value < size)  # Any other value might walk for ever.
    states = ()  # type: tuple
    for turn in tl.static_range(_ROUNDS):
        state = stream(seed, tl.full((), _ROUNDS - 1 - turn if INVERSE else turn, tl.int64))
        states += ((state.to(tl.uint32), (state >> 32).to(tl.uint32)),)
    high_shift, low_shift = (32 - high_bits).to(tl.uint32), (32 - low_bits).to(tl.uint32)
    shift = low_bits.to(tl.int64)
    walking = is_valid
    while tl.max(walking.to(tl.int32)) > 0:
        high, low = (value >> shift).to(tl.uint32), (value - (value >> shift << shift)).to(tl.uint32)
        for turn in tl.static_range(_ROUNDS):
            x = states[turn][0] + (low if (turn + INVERSE) % 2 == 0 else high) * _STEP
            x = (x ^ (x >> 16)) * _FIRST + states[turn][1]
            x = (x ^ (x >> 15)) * _SECOND
            if (turn + INVERSE) % 2 == 0:
                high ^= (x ^ (x >> 16)) >> high_shift
            else:
                low ^= (x ^ (x >> 16)) >> low_shift
        value = tl.where(walking, high.to(tl.int64) << shift | low.to(tl.int64), value)
        walking &= value >= size
    tl.store(out + at, tl.where(is_valid, value, _OUTSIDE), at < count)
