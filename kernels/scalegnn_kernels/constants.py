"""Sizes that are compiled into a kernel, so that the same source gives a general kernel or an unrolled one."""

from typing import Any

from numba.core import cgutils, types
from numba.extending import NativeValue, intrinsic, models, register_model, typeof_impl, unbox


class Constant(int):
    """A field of a named tuple whose value is part of the kernel's signature."""


class _ConstantType(types.Dummy):
    def __init__(self, value: int) -> None:
        self.value = value
        super().__init__(f"Constant({value})")


register_model(_ConstantType)(models.OpaqueModel)
typeof_impl.register(Constant)(lambda value, _: _ConstantType(int(value)))
unbox(_ConstantType)(lambda _, __, unboxer: NativeValue(unboxer.context.get_dummy_value()))


@intrinsic
def with_constants(_: Any, fields: Any) -> Any:
    """The named tuple with each `Constant` as a plain integer, whose value LLVM knows."""
    kinds = [types.int64 if isinstance(kind, _ConstantType) else kind for kind in fields]
    result = type(fields)(kinds, fields.instance_class)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        values = [
            context.get_constant(types.int64, kind.value) if isinstance(kind, _ConstantType) else value
            for kind, value in zip(fields, cgutils.unpack_tuple(builder, args[0]), strict=True)
        ]
        made = context.make_tuple(builder, result, values)
        if context.enable_nrt:
            context.nrt.incref(builder, result, made)
        return made

    return result(fields), generate
