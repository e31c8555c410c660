"""LLVM's instructions for vectors of any width, and for loops. A vector of one lane is a scalar."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

CONTRACT = ("contract",)  # A product and a sum may become one instruction.
_INT = ir.IntType(32)
# The first has so few digits that its product with an exponent is exact.
_LOG_OF_2 = (0.693359375, -2.1219444005469057e-4)


class _Format(NamedTuple):
    bits: int
    fraction_bits: int
    bias: int  # of the exponent
    degree: int  # of the polynomial that gives `exp` to the last digit, within half of log 2


_FORMATS = {"float": _Format(32, 23, 127, 7), "double": _Format(64, 52, 1023, 13)}


class CountedLoop:
    """What is written until `close` runs for each `counter` from `start` to `stop`, and carries some values along."""

    def __init__(self, build: ir.IRBuilder, start: Any, stop: Any, initial: Sequence[Any] = ()) -> None:
        self._ir = build
        before = build.block
        self._head, body, self._after = (build.append_basic_block() for _ in range(3))
        build.branch(self._head)
        build.position_at_end(self._head)
        self.counter, *self.carried = [build.phi(value.type) for value in (start, *initial)]
        for phi, value in zip([self.counter, *self.carried], [start, *initial], strict=True):
            phi.add_incoming(value, before)
        build.cbranch(build.icmp_signed("<", self.counter, stop), body, self._after)
        build.position_at_end(body)

    def close(self, step: int, updated: Sequence[Any] = ()) -> None:
        build = self._ir
        following = build.add(self.counter, self.counter.type(step))
        for phi, value in zip([self.counter, *self.carried], [following, *updated], strict=True):
            phi.add_incoming(value, build.block)
        build.branch(self._head)
        build.position_at_end(self._after)


def width_of(value: Any) -> int:
    return getattr(value.type, "count", 1)


def constant(element: Any, value: float, width: int) -> Any:
    return element(value) if width == 1 else ir.Constant(ir.VectorType(element, width), [element(value)] * width)


def spread(build: ir.IRBuilder, scalar: Any, width: int) -> Any:
    if width == 1:
        return scalar
    return shuffled(build, build.insert_element(constant(scalar.type, 0.0, width), scalar, _INT(0)), [0] * width)


def joined(build: ir.IRBuilder, scalars: Sequence[Any]) -> Any:
    if len(scalars) == 1:
        return scalars[0]
    vector = constant(scalars[0].type, 0.0, len(scalars))
    for lane, scalar in enumerate(scalars):
        vector = build.insert_element(vector, scalar, _INT(lane))
    return vector


def shuffled(build: ir.IRBuilder, vector: Any, lanes: Iterable[int], second: Any = None) -> Any:
    """The lanes of `second` are numbered after those of `vector`."""
    mask = [_INT(lane) for lane in lanes]
    other = vector if second is None else second
    return build.shuffle_vector(vector, other, ir.Constant(ir.VectorType(_INT, len(mask)), mask))


def woven(build: ir.IRBuilder, vectors: Sequence[Any]) -> Any:
    """The first lane of each, then the second, and so on."""
    count = len(vectors)
    total = count * width_of(vectors[0])
    result, *others = [shuffled(build, vector, [lane // count for lane in range(total)]) for vector in vectors]
    for number, other in enumerate(others, 1):
        result = shuffled(build, result, [lane + total * (lane % count == number) for lane in range(total)], other)
    return result


def sum_of_lanes(build: ir.IRBuilder, vector: Any) -> Any:
    """Their number is a power of two."""
    width = width_of(vector)
    if width == 1:
        return vector
    if width == 2:
        return build.fadd(*[build.extract_element(vector, _INT(lane)) for lane in range(width)])
    halves = shuffled(build, vector, range(width // 2)), shuffled(build, vector, range(width // 2, width))
    return sum_of_lanes(build, build.fadd(*halves))


def sigmoid(build: ir.IRBuilder, x: Any) -> Any:
    one = _like(x, 1.0)
    return build.fdiv(one, build.fadd(one, exp(build, build.fsub(_like(x, 0.0), x))))


def exp(build: ir.IRBuilder, x: Any) -> Any:
    """As 2ⁿ · exp(rest). LLVM's own would call the C library for each lane."""
    bits, fraction_bits, bias, degree = _FORMATS[str(getattr(x.type, "element", x.type))]
    limit = (bias + fraction_bits + 2) * math.log(2)  # Beyond it the result is zero or infinite. A NaN passes.
    for sign, bound in (("<", -limit), (">", limit)):
        x = build.select(build.fcmp_ordered(sign, x, _like(x, bound)), _like(x, bound), x)
    rounder = _like(x, 1.5 * 2**fraction_bits)  # A sum with it has an integer in its last bits.
    rounded = _multiply_add(build, x, _like(x, 1 / math.log(2)), rounder)
    n = build.fsub(rounded, rounder)
    for part in _LOG_OF_2:
        x = _multiply_add(build, n, _like(x, -part), x)
    result = _like(x, 1 / math.factorial(degree))
    for power in reversed(range(degree)):
        result = _multiply_add(build, result, x, _like(x, 1 / math.factorial(power)))
    one = constant(ir.IntType(bits), 1, width_of(x))
    n = build.sub(build.bitcast(rounded, one.type), build.bitcast(rounder, one.type))
    half = build.ashr(n, one)
    for exponent in (half, build.sub(n, half)):  # 2ⁿ itself may be out of range.
        scale = build.shl(build.add(exponent, _like(n, bias)), _like(n, fraction_bits))
        result = build.fmul(result, build.bitcast(scale, x.type))
    return result


def _like(value: Any, number: float) -> Any:
    return constant(getattr(value.type, "element", value.type), number, width_of(value))


def _multiply_add(build: ir.IRBuilder, first: Any, second: Any, addend: Any) -> Any:
    return build.fadd(build.fmul(first, second, flags=CONTRACT), addend, flags=CONTRACT)
