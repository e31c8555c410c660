"""Defers the common row-wise calls on a matrix. They take precedence over the rules that run at once.

A call is deferred only if its arguments are known to be valid, so an error still points at the user's line.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import scalegnn_kernels as kernels
from lightning_scalegnn.comm.gradients import enter
from lightning_scalegnn.tensor import deferred
from lightning_scalegnn.tensor.cache import TensorCache
from lightning_scalegnn.tensor.deferred import Expr, Linear, RowWise, Stage
from lightning_scalegnn.tensor.layout import Layout
from lightning_scalegnn.tensor.rules.registry import functions
from lightning_scalegnn.tensor.sharded import (
    DEFERRING_RULES,
    Rule,
    ShardedTensor,
    TorchFunction,
    owning,
    writes_in_place,
)

# A weight is copied when its use is deferred, as the optimizer may change it first. This bounds the copy.
_LARGEST_WEIGHT = 1 << 24

Deferral = Callable[..., Expr | None]


def can_defer(tensor: Any) -> bool:
    if not isinstance(tensor, ShardedTensor) or tensor.is_gradient or tensor.is_permuted or tensor.row_dim:
        return False
    return len(shape := tensor.shape) == 2 and shape[1] > 0 and tensor.dtype.is_floating_point and deferred.may_defer()


def source_of(tensor: ShardedTensor) -> Expr | Tensor:
    expr = tensor.expression
    if expr is not None and expr.depth < deferred.MAX_DEPTH:
        return expr
    return deferred.Known(tensor.executor, tensor.to_local(), tensor.row_dim) if tensor.row_dim else tensor.to_local()


def result_of(expr: Expr, rows: Layout, width: int, dtype: torch.dtype, device: torch.device) -> ShardedTensor:
    return owning(ShardedTensor.deferred(expr, rows, 0, (rows.length, width), dtype, device), expr)


def snapshot(tensor: Tensor | None, input: ShardedTensor, dtype: torch.dtype) -> Any:
    """A cast, as under autocast, is a copy already."""
    if tensor is None:
        return None
    tensor = enter(tensor, input.rows.grid)
    return tensor.clone() if tensor.dtype is dtype else tensor.to(dtype)


def _fits(tensor: Any, input: ShardedTensor, *shapes: tuple[int, ...], any_float: bool = False) -> bool:
    """Whether `tensor` is an ordinary operand of one of these shapes, and otherwise like `input`."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.shape in shapes
        and (tensor.dtype == input.dtype or (any_float and tensor.dtype.is_floating_point))
        and (tensor.device, tensor.layout) == (input.device, torch.strided)
    )


def source_as(tensor: ShardedTensor, dtype: torch.dtype) -> Expr | Tensor:
    source = source_of(tensor)
    return source if tensor.dtype == dtype else RowWise(tensor.executor, source, lambda rows: rows.to(dtype))


def _autocast_would_widen(input: ShardedTensor) -> bool:
    return input.dtype.itemsize < 4 and torch.is_autocast_enabled(input.device.type)


def defer_also(names: str) -> Callable[[Rule], Rule]:
    """The decorated `rule(func, ...)` is asked for the calls that no earlier one defers."""

    def register(rule: Rule) -> Rule:
        for func in set(functions(names)):
            DEFERRING_RULES[func] = partial(_first_of, DEFERRING_RULES[func], rule) if func in DEFERRING_RULES else rule
        return rule

    return register


def _first_of(earlier: Rule, later: Rule, func: TorchFunction, /, *args: Any, **kwargs: Any) -> Any:
    out = earlier(func, *args, **kwargs)
    return later(func, *args, **kwargs) if out is None else out


def defers(names: str) -> Callable[[Deferral], Deferral]:
    """The decorated `build(name, input, ...)` returns the expression for a call, or `None` to run it at once."""

    def register(build: Deferral) -> Deferral:
        def deferring_rule(func: Any, input: Any = None, *args: Any, **kwargs: Any) -> Tensor | None:
            if not can_defer(input):
                return None
            in_place = writes_in_place(func, kwargs)
            earlier = input.expression
            # Nothing shares the memory of a tensor that has none yet, so a write to it is just a new expression.
            if in_place and not (earlier is not None and earlier.is_untouched()):
                return None
            kwargs.pop("inplace", None)
            try:
                expr = build(func.__name__.removeprefix("special_").strip("_"), input, *args, **kwargs)
            except TypeError as error:
                if error.__traceback__ and error.__traceback__.tb_next is None:
                    return None  # An overload that `build` does not cover.
                raise
            if expr is None or (in_place and expr.dtype not in (None, input.dtype)):
                return None
            if in_place and earlier is not None:
                earlier.owner = lambda: None
                input.cache = TensorCache()
                return owning(input, expr)
            width = len(expr.weight) if isinstance(expr, Linear) else input.shape[1]
            return result_of(expr, input.rows, width, expr.dtype or input.dtype, input.device)

        DEFERRING_RULES.update(dict.fromkeys(functions(names), deferring_rule))
        return build

    return register


@defers("F.linear")
def linear(name: str, input: ShardedTensor, weight: Tensor, bias: Tensor | None = None) -> Expr | None:
    outputs, device_type = weight.shape[:1], input.device.type
    operands = (tensor for tensor in (input, weight, bias) if tensor is not None)
    is_cast = torch.is_autocast_enabled(device_type) and all(tensor.dtype != torch.float64 for tensor in operands)
    if not _fits(weight, input, (*outputs, input.shape[-1]), any_float=is_cast) or weight.numel() > _LARGEST_WEIGHT:
        return None
    if bias is not None and not _fits(bias, input, outputs, any_float=is_cast):
        return None
    dtype = torch.get_autocast_dtype(device_type) if is_cast else input.dtype
    bias = snapshot(bias, input, dtype)
    return Linear(input.executor, source_of(input), snapshot(weight, input, dtype), bias)


@defers("__add__ __iadd__ __radd__ add add_")
def add(name: str, input: ShardedTensor, other: Any) -> Expr | None:
    is_bias = _fits(other, input, input.shape[1:], (1, input.shape[1]), any_float=True)
    is_residual = can_defer(other) and other.rows is input.rows
    is_residual = is_residual and (other.shape, other.device) == (input.shape, input.device)
    if not (is_bias or is_residual):
        return None
    dtype = torch.promote_types(input.dtype, other.dtype)
    if is_bias:
        bias = snapshot(other, input, dtype)
        bias = bias if bias.ndim == 1 else bias.view(-1)
        expr = Stage(input.executor, deferred.BIAS, source_as(input, dtype), bias=bias)
    else:
        expr = Stage(input.executor, deferred.RESIDUAL, source_as(input, dtype), source_as(other, dtype))
    expr.dtype = dtype
    return expr


@defers("F.layer_norm F.rms_norm")
def norm(
    name: str,
    input: ShardedTensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float | None = None,
) -> Expr | None:
    shape = input.shape[1:]
    if tuple(normalized_shape) != shape or _autocast_would_widen(input):
        return None
    if not all(tensor is None or _fits(tensor, input, shape) for tensor in (weight, bias)):
        return None
    eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps if eps is None else eps
    options = {"weight": snapshot(weight, input, input.dtype), "shift": snapshot(bias, input, input.dtype), "eps": eps}
    return Stage(input.executor, deferred.NORM, source_of(input), norm=name.removesuffix("_norm"), **options)


@defers(" ".join(f"{name} {name}_" for name in kernels.ACTIVATIONS))
def activation(name: str, input: ShardedTensor, *args: Any, **options: Any) -> Expr | None:
    settings = [*args, *options.values()]
    if name == "leaky_relu" and len(settings) <= 1:
        slope = float(settings[0]) if settings else 0.01
        return Stage(input.executor, deferred.ACTIVATION, source_of(input), activation=name, slope=slope)
    if settings not in ([], {"elu": [1.0], "gelu": ["none"]}.get(name)):
        return None
    return Stage(input.executor, deferred.ACTIVATION, source_of(input), activation=name)


@defers("F.dropout")
def dropout(name: str, input: ShardedTensor, p: float, training: bool) -> Expr | None:
    if not (training and 0 < p <= 1):
        return None
    seed, keys = input.rows.grid.run.random.next_seed(), input.rows.keys.to(input.device)
    return Stage(input.executor, deferred.DROPOUT, source_of(input), p=p, seed=seed, keys=keys)


@defers("log_softmax softmax")
def softmax(name: str, input: ShardedTensor, dim: int | None, dtype: Any = None, _stacklevel: int = 0) -> Expr | None:
    if dim not in (1, -1) or dtype is not None or _autocast_would_widen(input):
        return None
    return RowWise(input.executor, source_of(input), lambda rows: getattr(rows, name)(1))


def column_affine(input: ShardedTensor, mean: Tensor, scale: Tensor, shift: Tensor | None) -> ShardedTensor:
    """`(input - mean) * scale + shift` for local vectors that nothing else holds: the second half of a batch norm."""
    centred = Stage(input.executor, deferred.BIAS, source_of(input), bias=-mean)
    expr = Stage(input.executor, deferred.NORM, centred, weight=scale, shift=shift)
    return result_of(expr, input.rows, input.shape[1], input.dtype, input.device)
