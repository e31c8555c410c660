"""Which recorded calls a generated kernel can compute. The others run in torch, between such kernels."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lightning_scalegnn.lazy.kernels import Arithmetic
from lightning_scalegnn.tensor.rules.linear import Labelled
from lightning_scalegnn.tensor.rules.registry import functions, with_in_place
from lightning_scalegnn.tensor.sharded import ShardedTensor, TorchFunction
from scalegnn_kernels.formulas import POWERS

# Beyond these, a product is dense work, for which a library's blocked code is faster.
_LARGEST_WEIGHT = 512
_MOST_REUSE = 8  # multiplications for each value that is read or written


def _named(names: str, operators: str = "") -> set[TorchFunction]:
    special = [f"__{form}{name}__" for name in operators.split() for form in ("", "r", "i")]
    return set(functions(" ".join([with_in_place(names), *special])))


_PRODUCTS = _named("div divide mul multiply true_divide", "mul truediv")
_SUMS = _named("add rsub sub subtract", "add sub")
_POWERS = set(functions("pow pow_ __pow__ __ipow__"))
_OTHERS = _named("cat clone concat concatenate exp mean neg negative reciprocal sigmoid silu square stack sum", "neg")


def of_call(func: TorchFunction, args: Sequence[Any], kwargs: dict[str, Any]) -> Arithmetic | None:
    if func in _PRODUCTS | _SUMS:
        if kwargs:
            return None
        has_two = all(isinstance(value, ShardedTensor) for value in args)
        return Arithmetic.PRODUCT if has_two and func in _PRODUCTS else Arithmetic.BINARY
    is_power = func in _POWERS and len(args) == 2 and not isinstance(args[1], Tensor) and args[1] in POWERS
    return Arithmetic.SIMPLE if (is_power or func in _OTHERS) and "dtype" not in kwargs else None


def of_contraction(product: Labelled) -> Arithmetic | None:
    """For one whose first label is that of the rows."""
    sizes: dict[object, int] = {}
    for operand, labels in zip(product.operands, product.labels, strict=True):
        sizes.update({label: max(size, sizes.get(label, 0)) for label, size in zip(labels, operand.shape, strict=True)})
    sizes[product.output[0]] = 1
    values = math.prod(sizes[label] for label in product.output)
    for operand in product.operands:
        if isinstance(operand, ShardedTensor):
            values += operand.shape[1:].numel()
        elif operand.numel() > _LARGEST_WEIGHT:
            return None
    return Arithmetic.PRODUCT if math.prod(sizes.values()) <= _MOST_REUSE * values else None
