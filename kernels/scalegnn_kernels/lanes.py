"""Arithmetic on one fp32 vector in kernels: `+`, `-`, `*` and `/` with vectors or numbers, and the functions here."""

import operator
from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, type_callable

from scalegnn_kernels.hashing import emit_draw
from scalegnn_kernels.jit import helper
from scalegnn_kernels.randomness import SPARE_BITS
from scalegnn_kernels.vectors import VECTOR_BYTES, Panel, count_lanes, load, splat, store

# What annotations call a panel of one vector.
Vector = Any

LANES = count_lanes(torch.float32)
# Before AVX-512 a mask costs more than the branch that avoids it.
_MASKS_ARE_FREE = VECTOR_BYTES == 64
_VECTOR = Panel(types.float32, 1)
_FLOATS, _WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)


@intrinsic
def full(_: Any, value: Any) -> Any:
    """A number in every lane."""
    return _VECTOR(value), _lanewise(lambda _, vector: vector)


@helper
def read(array: Any, offset: int, count: int) -> Vector:
    """Up to `count` values at a flat `offset`, and then zeros."""
    if _MASKS_ARE_FREE or count < LANES:
        return load(full(0), array, offset, count)
    return load(full(0), array, offset, LANES)


@helper
def write(vector: Vector, array: Any, offset: int, count: int) -> None:
    """Store up to `count` values at a flat `offset`."""
    if _MASKS_ARE_FREE or count < LANES:
        store(vector, array, offset, count)
    else:
        store(vector, array, offset, LANES)


@intrinsic
def if_above(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """`then if left > right else otherwise` in each lane, so `otherwise` for a NaN."""

    def choose(builder: Any, left: Any, right: Any, *choices: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", left, right), *choices)

    return _VECTOR(left, right, then, otherwise), _lanewise(choose)


@intrinsic
def if_at_most(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """`then if left <= right else otherwise` in each lane, so `otherwise` for a NaN."""

    def choose(builder: Any, left: Any, right: Any, *choices: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<=", left, right), *choices)

    return _VECTOR(left, right, then, otherwise), _lanewise(choose)


@intrinsic
def as_exponent(_: Any, vector: Any) -> Any:
    """The floats whose biased exponents are the lowest bits of each lane."""

    def move(builder: Any, floats: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(floats, _WORDS), _WORDS(23)), _FLOATS)

    return _VECTOR(vector), _lanewise(move)


@intrinsic
def keep_first(_: Any, vector: Any, count: Any) -> Any:
    """Zero all lanes but the first `count`."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        inside = builder.icmp_signed("<", _WORDS(list(range(LANES))), splat(builder, args[1], LANES))
        return _zero_unless(builder, inside, args[0])

    return _VECTOR(vector, types.int32), generate


@intrinsic
def keep_drawn(_: Any, vector: Any, state: Any, column: Any, threshold: Any) -> Any:
    """Zero the lanes that dropout drops from a row's stream, where the first lane is at `column`."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        columns = builder.add(_WORDS(list(range(LANES))), splat(builder, args[2], LANES))
        levels = builder.lshr(emit_draw(builder, args[1], columns), _WORDS(SPARE_BITS))
        return _zero_unless(builder, builder.icmp_signed(">=", levels, splat(builder, args[3], LANES)), args[0])

    return _VECTOR(vector, types.uint64, types.int32, types.int32), generate


def _zero_unless(builder: Any, mask: Any, panel: Any) -> Any:
    return cgutils.pack_array(builder, [builder.select(mask, builder.extract_value(panel, 0), _FLOATS(None))])


def _lanewise(emit: Any) -> Any:
    """A generator that calls `emit` with each argument, be it a number, as an IR vector."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vectors = [
            builder.extract_value(value, 0)
            if kind == _VECTOR
            else splat(builder, context.cast(builder, value, kind, types.float32), LANES)
            for kind, value in zip(signature.args, args, strict=True)
        ]
        return cgutils.pack_array(builder, [emit(builder, *vectors)])

    return generate


def _define(operation: Any, emit: Any) -> None:
    type_callable(operation)(lambda _: lambda left, right: _VECTOR if _VECTOR in (left, right) else None)
    for kinds in ((Panel, Panel), (Panel, types.Number), (types.Number, Panel)):
        lower_builtin(operation, *kinds)(_lanewise(emit))


_define(operator.add, ir.IRBuilder.fadd)
_define(operator.sub, ir.IRBuilder.fsub)
_define(operator.mul, ir.IRBuilder.fmul)
_define(operator.truediv, ir.IRBuilder.fdiv)
