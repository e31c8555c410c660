"""Explicit vector code for kernels, in portable LLVM IR.

A *panel* is a run of neighbouring columns of one row, held in vector registers. Only its last vector may be
partly filled. Arrays hold fp32, fp64 or bf16 (as int16); in registers bf16 is widened to fp32.
"""

from typing import Any

import numba
import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, register_model

FEATURES = (get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES).split(",")
VECTOR_BYTES = 64 if "+avx512f" in FEATURES else 32 if "+avx" in FEATURES else 16
# Half of the processor's vector registers.
MAX_VECTORS = 16 if "+avx512f" in FEATURES or "+neon" in FEATURES else 8
CACHE_LINE = 64

_I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of `dtype` are computed."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def count_lanes(dtype: torch.dtype) -> int:
    """How many values of `dtype` one vector holds."""
    return VECTOR_BYTES // sum_dtype(dtype).itemsize


class Panel(types.Type):
    def __init__(self, dtype: Any, vectors: int, overlaps: bool = False) -> None:
        self.dtype, self.vectors, self.overlaps = dtype, vectors, overlaps
        self.lanes = VECTOR_BYTES * 8 // dtype.bitwidth
        super().__init__(f"Panel({dtype}, {vectors}, {overlaps})")


@register_model(Panel)
class _PanelModel(models.PrimitiveModel):
    def __init__(self, manager: Any, panel: Panel) -> None:
        vector = ir.VectorType(manager.lookup(panel.dtype).get_value_type(), panel.lanes)
        super().__init__(manager, panel, ir.ArrayType(vector, panel.vectors))


@intrinsic
def zeros(_: Any, array: Any, registers: Any) -> Any:
    """A panel for `array`, with a vector for each item of the tuple `registers`, whose length is part of its type."""
    panel = Panel(_widened(array.dtype), len(registers))
    return panel(array, registers), lambda context, *_: ir.Constant(context.get_value_type(panel), None)


@intrinsic
def overlapping_zeros(_: Any, array: Any, registers: Any) -> Any:
    """The same, for one width only. Its last vector overlaps the one before, as masks are slow before AVX-512."""
    panel = Panel(_widened(array.dtype), len(registers), overlaps=len(registers) > 1 and VECTOR_BYTES < 64)
    return panel(array, registers), lambda context, *_: ir.Constant(context.get_value_type(panel), None)


@intrinsic
def load(_: Any, like: Any, array: Any, offset: Any, width: Any) -> Any:
    """A panel of the type of `like`: the `width` values at a flat `offset`, and then zeros."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        vectors = []
        for pointer, mask, stored in _slots(context, builder, like, array, *args[1:]):
            if mask is None:
                vector = builder.load(pointer, typ=stored, align=1)
            else:
                name = f"llvm.masked.load.{_suffix(stored)}.p0"
                vector = _call(builder, name, stored, pointer, _I32(1), mask, ir.Constant(stored, None))
            vectors.append(_widen(builder, vector))
        return cgutils.pack_array(builder, vectors)

    return like(like, array, types.int64, types.int64), generate


@intrinsic
def store(_: Any, panel: Any, array: Any, offset: Any, width: Any) -> Any:
    """Write the panel's first `width` values at a flat `offset`."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> None:
        slots = _slots(context, builder, panel, array, *args[1:])
        for vector, (pointer, mask, stored) in zip(cgutils.unpack_tuple(builder, args[0]), slots, strict=True):
            vector = _narrow(builder, vector, stored)
            if mask is None:
                builder.store(vector, pointer, align=1)
            else:
                _call(builder, f"llvm.masked.store.{_suffix(stored)}.p0", ir.VoidType(), vector, pointer, _I32(1), mask)

    return types.void(panel, array, types.int64, types.int64), generate


@intrinsic
def multiply_add(_: Any, factor: Any, panel: Any, total: Any) -> Any:
    """`factor * panel + total`, where `factor` is a scalar or a panel."""
    scalar = not isinstance(factor, Panel)

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        vectors, totals = (cgutils.unpack_tuple(builder, value) for value in args[1:])
        if scalar:
            factors = [splat(builder, args[0], panel.lanes)] * panel.vectors
        else:
            factors = cgutils.unpack_tuple(builder, args[0])
        kind = vectors[0].type
        operands = zip(factors, vectors, totals, strict=True)
        sums = [_call(builder, f"llvm.fmuladd.{_suffix(kind)}", kind, *three) for three in operands]
        return cgutils.pack_array(builder, sums)

    return panel(panel.dtype if scalar else panel, panel, panel), generate


@intrinsic
def sum_lanes(_: Any, panel: Any) -> Any:
    """The sum of a panel's values."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        total, *others = cgutils.unpack_tuple(builder, args[0])
        for vector in others:
            total = builder.fadd(total, vector)
        scalar = total.type.element
        name = f"llvm.vector.reduce.fadd.{_suffix(total.type)}"
        return _call(builder, name, scalar, scalar(0), total, fastmath=("reassoc",))

    return panel.dtype(panel), generate


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start loading the cache line at a flat `offset`, which may lie outside the array."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> None:
        _prefetch(builder, _address(context, builder, array, *args))

    return types.void(array, types.int64), generate


@intrinsic
def prefetch_panel(_: Any, like: Any, array: Any, offset: Any, width: Any) -> Any:
    """Start loading every cache line that `load` reads with the same arguments."""
    per_line = CACHE_LINE * 8 // array.dtype.bitwidth

    def generate(context: Any, builder: Any, _: Any, args: Any) -> None:
        # A row that starts inside a line can reach into one line more.
        steps = [*map(_I64, range(0, like.vectors * like.lanes, per_line)), builder.sub(args[3], _I64(1))]
        for step in steps:
            _prefetch(builder, _address(context, builder, array, args[1], builder.add(args[2], step)))

    return types.void(like, array, types.int64, types.int64), generate


@intrinsic
def widen(_: Any, value: Any) -> Any:
    """An array's element, as the float to compute with."""
    return _widened(value)(value), lambda _, builder, __, args: _widen(builder, args[0])


@intrinsic
def narrow(_: Any, value: Any, array: Any) -> Any:
    """A float, rounded to an element of `array`."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return _narrow(builder, args[0], context.get_value_type(array.dtype))

    return array.dtype(_widened(array.dtype), array), generate


@intrinsic
def count_bits(_: Any, word: Any) -> Any:
    """The number of ones in a 64-bit word."""
    return types.int64(types.uint64), lambda _, builder, __, args: builder.ctpop(args[0])


def _widened(dtype: Any) -> Any:
    return types.float32 if dtype == types.int16 else dtype


def _shaped(element: Any, like: Any) -> Any:
    return ir.VectorType(element, like.count) if isinstance(like, ir.VectorType) else element


def _widen(builder: Any, value: Any) -> Any:
    if value.type != _shaped(_I16, value.type):
        return value
    words = _shaped(_I32, value.type)
    return builder.bitcast(builder.shl(builder.zext(value, words), words(16)), _shaped(ir.FloatType(), words))


def _narrow(builder: Any, value: Any, stored: Any) -> Any:
    if value.type == stored:
        return value
    # Round to nearest, ties to even. The carry could turn a NaN into a number.
    words = _shaped(_I32, stored)
    bits = builder.bitcast(value, words)
    odd = builder.and_(builder.lshr(bits, words(16)), words(1))
    rounded = builder.lshr(builder.add(builder.add(bits, words(0x7FFF)), odd), words(16))
    return builder.trunc(builder.select(builder.fcmp_unordered("uno", value, value), words(0x7FC0), rounded), stored)


def _slots(context: Any, builder: Any, panel: Panel, array_type: Any, array: Any, offset: Any, width: Any) -> Any:
    """Each vector's address, its mask if it needs one, and its type in memory."""
    stored = ir.VectorType(context.get_data_type(array_type.dtype), panel.lanes)
    *full, last = range(0, panel.vectors * panel.lanes, panel.lanes)
    columns = ir.Constant(ir.VectorType(_I32, panel.lanes), list(range(last, last + panel.lanes)))
    mask = builder.icmp_signed("<", columns, splat(builder, builder.trunc(width, _I32), panel.lanes))
    for start in (*full, last):
        step = builder.sub(width, _I64(panel.lanes)) if panel.overlaps and start == last else _I64(start)
        address = _address(context, builder, array_type, array, builder.add(offset, step))
        yield builder.bitcast(address, stored.as_pointer()), None if panel.overlaps or start < last else mask, stored


def _address(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [offset])


def _prefetch(builder: Any, address: Any) -> None:
    read, every_level, data = _I32(0), _I32(3), _I32(1)
    address = builder.bitcast(address, _I8.as_pointer())
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, read, every_level, data)


def splat(builder: Any, scalar: Any, lanes: int) -> Any:
    vector = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, lanes), None), scalar, _I32(0))
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_I32, lanes), None))


def _suffix(vector: Any) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def _call(builder: Any, name: str, result: Any, *args: Any, **options: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args, **options)
