"""Activations in torch, and with their derivatives on vectors, to the accuracy of fp32."""

import math
from collections.abc import Callable

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from scalegnn_kernels.jit import helper
from scalegnn_kernels.lanes import Vector, as_exponent, full, if_above, if_at_most
from scalegnn_kernels.vectors import multiply_add

IN_TORCH: dict[str, Callable[[Tensor, float], Tensor]] = {
    "relu": lambda x, _: x.relu(),
    "leaky_relu": F.leaky_relu,
    "elu": lambda x, _: F.elu(x),
    "gelu": lambda x, _: F.gelu(x),
    "silu": lambda x, _: F.silu(x),
    "tanh": lambda x, _: x.tanh(),
    "sigmoid": lambda x, _: x.sigmoid(),
}
ACTIVATIONS = tuple(IN_TORCH)
_RELU, _LEAKY_RELU, _ELU, _GELU, _SILU, _TANH = map(
    ACTIVATIONS.index, ("relu", "leaky_relu", "elu", "gelu", "silu", "tanh")
)

# Adding this rounds a float to an integer, and leaves that plus the exponent's bias in the lowest bits.
_ROUNDER = 1.5 * 2**23 + 127
# At this argument the biased exponent of `exp` is zero, and so is the result.
_UNDERFLOW = -88.0
# The first part is short enough for its multiples to be exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# (e^r - 1) / r, highest power first.
_EXP_SERIES = tuple(1 / math.factorial(n) for n in range(7, 0, -1))


def _fit_normal_tail() -> tuple[float, ...]:
    """The polynomial with `P(Z > x) = t * p(t) * exp(-x^2 / 2)` for `t = 4 / (4 + x)`, up to where fp32 underflows."""
    t = 0.61 + 0.39 * np.cos(np.linspace(0, math.pi, 40))
    ratios = [math.erfc(x / math.sqrt(2)) / 2 * math.exp(x * x / 2) for x in 4 / t - 4] / t
    return tuple(np.polyfit(t, ratios, 9).tolist())


_NORMAL_TAIL = _fit_normal_tail()


@helper
def activate(kind: int, x: Vector, slope: float) -> Vector:
    """`ACTIVATIONS[kind]` of `x`, or `x` for a negative `kind`."""
    if kind == _RELU:
        return if_at_most(x, 0, 0, x)
    if kind < 0:
        return x
    if kind == _LEAKY_RELU:
        return if_above(x, 0, x, x * slope)
    return _smooth(kind, x)[0]


@helper
def pull_back(kind: int, x: Vector, slope: float, grad: Vector) -> Vector:
    """`grad` times the derivative of `activate` at `x`."""
    if kind == _RELU:
        return if_at_most(x, 0, 0, grad)
    if kind < 0:
        return grad
    if kind == _LEAKY_RELU:
        return if_above(x, 0, grad, grad * slope)
    return grad * _smooth(kind, x)[1]


@helper
def _smooth(kind: int, x: Vector) -> tuple[Vector, Vector]:
    """The value and the derivative of an activation that is built on one exponential, which never overflows."""
    size = if_above(x, 0, x, 0 - x)
    exp, expm1 = exp_and_expm1(x * x * -0.5 if kind == _GELU else size * (-2 if kind == _TANH else -1))
    if kind == _ELU:
        return if_above(x, 0, x, expm1), if_above(x, 0, 1, exp)
    if kind == _GELU:
        t = 4 / (4 + size)
        tail = t * _polynomial(_NORMAL_TAIL, t) * exp
        below = if_above(x, 0, 1 - tail, tail)
        return x * below, below + x * exp * (1 / math.sqrt(2 * math.pi))
    upper = 1 / (1 + exp)
    bell = exp * upper * upper
    if kind == _TANH:
        return if_above(x, 0, 0 - expm1, expm1) * upper, 4 * bell
    sigmoid = if_above(x, 0, upper, exp * upper)
    if kind == _SILU:
        return x * sigmoid, sigmoid + x * bell
    return sigmoid, bell


@helper
def exp_and_expm1(x: Vector) -> tuple[Vector, Vector]:
    """`exp(x)` and `exp(x) - 1` for `x <= 0`, from `x = n * log(2) + rest`."""
    x = if_at_most(x, _UNDERFLOW, _UNDERFLOW, x)
    rounded = x * (1 / math.log(2)) + _ROUNDER
    n, power = rounded - _ROUNDER, as_exponent(rounded)
    rest = x - n * _LN2_HIGH - n * _LN2_LOW
    growth = rest * _polynomial(_EXP_SERIES, rest)
    return multiply_add(power, growth, power), multiply_add(power, growth, power - 1)


@helper
def _polynomial(coefficients: tuple[float, ...], x: Vector) -> Vector:
    total = full(coefficients[0])
    for coefficient in coefficients[1:]:
        total = multiply_add(total, x, full(coefficient))
    return total
