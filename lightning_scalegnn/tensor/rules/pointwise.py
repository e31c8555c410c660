"""Operations on each element, with broadcasting."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_scalegnn.tensor.redistribute import share, whole
from lightning_scalegnn.tensor.rules.registry import require, rule, sharded, with_in_place
from lightning_scalegnn.tensor.sharded import RULES, ShardedTensor, is_in_place

ARITHMETIC = """
    abs absolute acos acosh add addcdiv addcmul angle arccos arccosh arcsin arcsinh arctan arctan2 arctanh asin asinh
    atan atan2 atanh ceil clamp clamp_max clamp_min clip conj_physical copysign cos cosh deg2rad digamma div divide
    entr erf erfc erfcx erfinv exp exp2 expit expm1 fix float_power floor floor_divide fmax fmin fmod frac frexp
    gammaln gcd heaviside hypot i0 igamma igammac lcm ldexp lerp lgamma log log10 log1p log2 log_ndtr logaddexp
    logaddexp2 logit maximum minimum mul multiply nan_to_num ndtr ndtri neg negative nextafter positive pow rad2deg
    reciprocal remainder round rsqrt rsub sgn sign sin sinc sinh sqrt square sub subtract tan true_divide trunc
    xlog1py xlogy
"""
_LOGIC = """
    bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor eq ge greater greater_equal
    gt isclose isfinite isinf isnan isneginf isposinf isreal le less less_equal logical_and logical_not logical_or
    logical_xor lt masked_fill ne not_equal signbit
"""
ACTIVATIONS = """
    celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu relu6 selu sigmoid silu
    softplus softshrink softsign tanh tanhshrink threshold
"""
_SPECIAL = """
    bessel_j0 bessel_j1 bessel_y0 bessel_y1 chebyshev_polynomial_t chebyshev_polynomial_u complex hermite_polynomial_h
    i0e i1 i1e laguerre_polynomial_l legendre_polynomial_p polar spherical_bessel_j0
"""
_BINARY = "add and div floordiv lshift mod mul or pow rshift sub truediv xor"
_OPERATORS = [f"__{form}{name}__" for name in _BINARY.split() for form in ("", "r", "i")]
_OPERATORS += [f"__{name}__" for name in ("abs", "eq", "ge", "gt", "invert", "le", "lt", "ne", "neg", "pos")]
_COPIES = "clone copy_ empty_like fill fill_ full_like ones_like zero_ zeros_like"


def broadcast_locals(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[ShardedTensor, int, list, dict] | None:
    """Local operands that broadcast like the global ones, the tensor whose rows they follow, and its dim there.

    `None` if every sharded operand is a single row that is itself broadcast.
    """
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]

    def size(tensor: Tensor, from_end: int) -> int:
        return tensor.shape[-from_end] if from_end <= tensor.ndim else 1

    for lead in (tensor for tensor in tensors if isinstance(tensor, ShardedTensor)):
        from_end, length = lead.ndim - lead.row_dim, lead.rows.length
        if all(size(tensor, from_end) in (1, length) for tensor in tensors):
            break
    else:
        torch.broadcast_shapes(*(tensor.shape for tensor in tensors))  # Raises torch's own error.
        return None

    def local(value: Any) -> Any:
        has_rows = isinstance(value, Tensor) and from_end <= value.ndim and size(value, from_end) == length
        return share(value, lead.rows, value.ndim - from_end if has_rows else None)

    dim = max(tensor.ndim for tensor in tensors) - from_end
    return lead, dim, [local(value) for value in args], {name: local(value) for name, value in kwargs.items()}


@rule(f"{with_in_place(ARITHMETIC + _LOGIC + ACTIVATIONS)} {' '.join(_OPERATORS)} {_COPIES} {_SPECIAL}")
def pointwise(func: Any, *args: Any, **kwargs: Any) -> Any:
    in_place = is_in_place(func)
    args = tuple(torch.as_tensor(value) if isinstance(value, np.ndarray) else value for value in args)
    operands = broadcast_locals(args, kwargs)
    if operands is None:
        require(not in_place)
        return func(*map(_whole_row, args), **{name: _whole_row(value) for name, value in kwargs.items()})
    lead, dim, local_args, local_kwargs = operands
    require(not in_place or lead is args[0])
    out = func(*local_args, **local_kwargs)
    if lead.is_permuted and getattr(out, "shape", None) == lead.to_local().shape and "memory_format" not in kwargs:
        return lead.like_in_order(out, dim)
    return lead.like(out, dim)


def _whole_row(value: Any) -> Any:
    return whole(value) if isinstance(value, ShardedTensor) else value


@rule("where")
def where(func: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) + len(kwargs) == 1:
        return args[0].nonzero(as_tuple=True)
    return pointwise(func, *args, **kwargs)


def _constant(func: Any, tensor: Tensor, val: float) -> Tensor:
    with torch.no_grad():
        return tensor.fill_(val)


RULES[torch.nn.init.constant_] = _constant


@rule("prelu")
def prelu(func: Any, input: Tensor, weight: Tensor) -> Tensor:
    input = sharded(input)
    require(input.row_dim != 1 or weight.numel() == 1)
    return input.like(func(input.to_local(), share(weight, input.rows, None)))


@rule("bucketize isin")
def look_up(func: Any, input: Tensor, table: Any, **options: Any) -> Tensor:
    input = sharded(input)
    return input.like(func(input.to_local(), share(table, input.rows, None), **options))


@rule("torch.searchsorted")
def searchsorted(func: Any, table: Tensor, input: Tensor, **options: Any) -> Tensor:
    input = sharded(input)
    require(table.ndim == 1 and not any(isinstance(each, ShardedTensor) for each in (table, *options.values())))
    return input.like(func(table, input.to_local(), **options))


@rule("one_hot")
def one_hot(func: Any, tensor: ShardedTensor, num_classes: int = -1) -> Tensor:
    return tensor.like(func(tensor.to_local(), int(tensor.max()) + 1 if num_classes == -1 else num_classes))


@rule("broadcast_tensors")
def broadcast_tensors(func: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
    shape = torch.broadcast_shapes(*(tensor.shape for tensor in tensors))
    return tuple(tensor.expand(shape) for tensor in tensors)
