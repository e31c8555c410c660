"""Integer hashes. Samples, dropout masks and stored graphs depend on their exact bits."""

import hashlib
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic
from torch import Tensor

from scalegnn_kernels.jit import helper
from scalegnn_kernels.vectors import splat

# Odd numbers near 2^n over the golden ratio, the multipliers of SplitMix64, and those of the "lowbias32" hash.
STEP_64, STEP_32 = 0x9E3779B97F4A7C15, 0x9E3779B9
FIRST_64, SECOND_64 = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
FIRST_32, SECOND_32 = 0x7FEB352D, 0x846CA68B
_MASK_32 = 2**32 - 1


def mix(*ints: int) -> int:
    """Hash a sequence of integers, of any sign and size, to an unsigned 64-bit key."""
    text = ",".join(map(hex, ints))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


@helper
def stream(seed: np.uint64, key: int) -> np.uint64:
    """The state of the stream numbered `key`. The seed must be well mixed already."""
    x = np.uint64(seed) + np.uint64(key) * np.uint64(STEP_64)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(FIRST_64)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(SECOND_64)
    return x ^ (x >> np.uint64(31))


@intrinsic
def draw(_: Any, state: Any, counter: Any) -> Any:
    """The 32 random bits at `counter` in the stream with this `state`.

    The state's high half enters midway, so that no two streams are shifted copies of one another. This is IR
    because Numba widens all integer arithmetic to 64 bits, which would halve the vector lanes.
    """
    return types.uint32(types.uint64, types.uint32), lambda _, builder, __, args: emit_draw(builder, *args)


def emit_draw(builder: Any, state: Any, counter: Any) -> Any:
    """The IR of `draw`, for one counter or a vector of them."""
    word, half = counter.type, ir.IntType(32)
    low, high = builder.trunc(state, half), builder.trunc(builder.lshr(state, state.type(32)), half)
    if isinstance(word, ir.VectorType):
        low, high = splat(builder, low, word.count), splat(builder, high, word.count)

    def fold(x: Any, bits: int) -> Any:
        return builder.xor(x, builder.lshr(x, word(bits)))

    x = builder.add(low, builder.mul(counter, word(STEP_32)))
    x = builder.add(builder.mul(fold(x, 16), word(FIRST_32)), high)
    return fold(builder.mul(fold(x, 15), word(SECOND_32)), 16)


def stream_in_torch(seed: int | Tensor, keys: Tensor) -> Tensor:
    """`stream`, with the bits in int64."""
    x = (seed if isinstance(seed, Tensor) else signed(seed)) + keys * signed(STEP_64)
    x = (x ^ _shift(x, 30)) * signed(FIRST_64)
    x = (x ^ _shift(x, 27)) * signed(SECOND_64)
    return x ^ _shift(x, 31)


def draw_in_torch(state: Tensor, counter: Tensor) -> Tensor:
    """`draw`, with the bits in the low half of int64."""
    x = (state + counter * STEP_32) & _MASK_32
    x = ((x ^ (x >> 16)) * FIRST_32 + (state >> 32)) & _MASK_32
    x = ((x ^ (x >> 15)) * SECOND_32) & _MASK_32
    return x ^ (x >> 16)


def signed(value: int) -> int:
    return value - 2**64 if value >= 2**63 else value


def _shift(x: Tensor, bits: int) -> Tensor:
    """A right shift that fills with zeros."""
    return (x >> bits) & (2 ** (64 - bits) - 1)
