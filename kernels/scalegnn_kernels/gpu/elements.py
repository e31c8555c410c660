"""Dropout's hash and the activations in Triton, from operations that every back end and the interpreter have."""

import math

import triton
import triton.language as tl

from scalegnn_kernels import hashing, randomness

_STEP_64, _FIRST_64, _SECOND_64 = map(tl.constexpr, (hashing.STEP_64, hashing.FIRST_64, hashing.SECOND_64))
_STEP_32, _FIRST_32, _SECOND_32 = map(tl.constexpr, (hashing.STEP_32, hashing.FIRST_32, hashing.SECOND_32))
_SPARE_BITS = tl.constexpr(randomness.SPARE_BITS)
_ROOT_HALF, _NORMAL_PEAK = tl.constexpr(math.sqrt(0.5)), tl.constexpr(1 / math.sqrt(2 * math.pi))


@triton.jit
def stream(seed: tl.tensor, keys: tl.tensor) -> tl.tensor:
    state = seed.to(tl.int64).to(tl.uint64) + keys.to(tl.uint64) * _STEP_64
    state = (state ^ (state >> 30)) * _FIRST_64
    state = (state ^ (state >> 27)) * _SECOND_64
    return state ^ (state >> 31)


@triton.jit
def levels(seed: tl.tensor, keys: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """`draw(stream(seed, key), column)` without its spare bits, for keys and columns that broadcast."""
    return (draw(stream(seed, keys), columns) >> _SPARE_BITS).to(tl.int32)


@triton.jit
def dropped(
    values: tl.tensor,
    keys: tl.tensor,
    rows: tl.tensor,
    exists: tl.tensor,
    columns: tl.tensor,
    seed: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
) -> tl.tensor:
    """`values`, `[rows, columns]`, after dropout."""
    return tl.where(levels(seed, tl.load(keys + rows, exists, 0), columns) >= threshold, values * scale, 0.0)


@triton.jit
def draw(state: tl.tensor, counters: tl.tensor) -> tl.tensor:
    x = state.to(tl.uint32) + counters.to(tl.uint32) * _STEP_32
    x = (x ^ (x >> 16)) * _FIRST_32 + (state >> 32).to(tl.uint32)
    x = (x ^ (x >> 15)) * _SECOND_32
    return x ^ (x >> 16)


@triton.jit
def activate(x: tl.tensor, slope: tl.tensor, KIND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """An activation's value and derivative. The compiler drops whichever is not used."""
    if KIND == "relu":
        value, derivative = tl.where(x <= 0, 0.0, x), tl.where(x <= 0, 0.0, 1.0)
    elif KIND == "leaky_relu":
        derivative = tl.where(x > 0, 1.0, slope)
        value = x * derivative
    elif KIND == "elu":
        value, derivative = tl.where(x > 0, x, _expm1(-tl.abs(x))), tl.where(x > 0, 1.0, tl.exp(-tl.abs(x)))
    elif KIND == "gelu":
        below = 0.5 + 0.5 * tl.erf(x * _ROOT_HALF)
        value, derivative = x * below, below + x * tl.exp(-0.5 * x * x) * _NORMAL_PEAK
    elif KIND == "tanh":
        expm1 = _expm1(-2 * tl.abs(x))
        value = tl.where(x > 0, -expm1, expm1) / (2 + expm1)
        derivative = 1 - value * value
    else:
        exp = tl.exp(-tl.abs(x))
        value, derivative = tl.where(x > 0, 1.0, exp) / (1 + exp), exp / ((1 + exp) * (1 + exp))
        if KIND == "silu":
            value, derivative = x * value, value + x * derivative
    return value, derivative


@triton.jit
def _expm1(x: tl.tensor) -> tl.tensor:
    """For `x <= 0`. Near zero, where the subtraction would cancel, it is a series."""
    series = 1 + x * (1 / 7)
    for n in tl.static_range(6, 1, -1):
        series = 1 + x * (1 / n) * series
    return tl.where(x > -0.35, x * series, tl.exp(x) - 1)
