"""Records the common row-wise calls on features. They take precedence over the rules that run at once.

A call is recorded only if its arguments are known to be valid, so an error still points at the user's line.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

import scalegnn_kernels as kernels
from lightning_scalegnn.lazy import Node, known, ops
from lightning_scalegnn.lazy.kernels import PassStages
from lightning_scalegnn.tensor.recording import (
    can_overwrite,
    has_features_last,
    is_plain_matrix,
    overwrite,
    snapshot,
    source_as,
    source_of,
)
from lightning_scalegnn.tensor.rules.registry import recorder
from lightning_scalegnn.tensor.sharded import ShardedTensor, TorchFunction, is_in_place

_LARGEST_WEIGHT = 1 << 24  # A weight is copied when its use is recorded. This bounds the copy.
_ORDINARY = (Tensor, torch.nn.Parameter)
_DEFAULT_SETTINGS = {"elu": [1.0], "gelu": ["none"]}

_BIAS = PassStages(("bias",), ("x",), ("bias",))
_AFFINE = PassStages(("norm",), ("x",), ("weight", "shift"))
_NORMS = {
    "layer_norm": PassStages(("norm",), ("x",), ("weight", "shift", "eps"), (("norm", "layer"),)),
    "rms_norm": PassStages(("norm",), ("x",), ("weight", "shift", "eps"), (("norm", "rms"),)),
}
_ACTIVATIONS = {
    name: PassStages(("activation",), ("x",), ("slope",) if name == "leaky_relu" else (), (("activation", name),))
    for name in kernels.ACTIVATIONS
}
_DROPOUT = PassStages(("dropout",), ("x", "keys"), ("p", "seed"))
_RESIDUAL = PassStages(("residual",), ("x", "residual"))

Build = Callable[..., Node | None]


def on_features(names: str, takes: Callable[[Any], bool] = has_features_last) -> Callable[[Build], Build]:
    """The decorated `build(name, input, ...)` returns the node for a call, or `None` to run it at once."""

    def register(build: Build) -> Build:
        def record(func: TorchFunction, input: Any = None, *args: Any, **kwargs: Any) -> Tensor | None:
            if not takes(input):
                return None
            in_place = kwargs.pop("inplace", False) or is_in_place(func)
            if in_place and not can_overwrite(input, *args, *kwargs.values()):
                return None
            try:
                node = build(_name_of(func), input, *args, **kwargs)
            except TypeError as error:
                if error.__traceback__ and error.__traceback__.tb_next is None:
                    return None  # An overload that `build` does not cover.
                raise
            if node is None:
                return None
            if not in_place:
                return ShardedTensor.recorded(node, input.rows, input.device)
            return overwrite(input, node) if node.dtype is input.dtype else None

        recorder(names)(record)
        return build

    return register


@cache
def _name_of(func: TorchFunction) -> str:
    return func.__name__.removeprefix("special_").strip("_")


def _fits(tensor: Any, input: ShardedTensor, shape: tuple[int, ...], any_float: bool = False) -> bool:
    """Whether `tensor` is an ordinary operand of this shape, and otherwise like `input`."""
    return (
        type(tensor) in _ORDINARY
        and tensor.shape == shape
        and (tensor.dtype is input.dtype or (any_float and tensor.dtype.is_floating_point))
        and tensor.device == input.device
        and tensor.layout is torch.strided
    )


def _autocast_would_widen(input: ShardedTensor) -> bool:
    return input.dtype.itemsize < 4 and torch.is_autocast_enabled(input.device.type)


@on_features("F.linear")
def linear(name: str, input: ShardedTensor, weight: Tensor, bias: Tensor | None = None) -> Node | None:
    outputs = weight.shape[:1]
    given = [weight] if bias is None else [weight, bias]
    device_type = input.device.type
    is_cast = torch.is_autocast_enabled(device_type) and all(each.dtype != torch.float64 for each in (input, *given))
    if not _fits(weight, input, (*outputs, input.shape[-1]), is_cast) or weight.numel() > _LARGEST_WEIGHT:
        return None
    if bias is not None and not _fits(bias, input, outputs, is_cast):
        return None
    dtype = torch.get_autocast_dtype(device_type) if is_cast else input.dtype
    biases = () if bias is None else (snapshot(bias, input, dtype),)
    source = source_of(input)
    operands = (snapshot(weight, input, dtype), *biases)
    return Node(ops.LINEAR, None, (source,), operands, dtype, (*source.row_shape[:-1], *outputs))


@on_features("__add__ __iadd__ __radd__ add add_")
def add(name: str, input: ShardedTensor, other: Any) -> Node | None:
    if isinstance(other, ShardedTensor):
        is_alike = other.rows is input.rows and other.shape == input.shape and other.device == input.device
        if not is_alike or other.row_dim != input.row_dim or not has_features_last(other):
            return None
        dtype = torch.promote_types(input.dtype, other.dtype)
        return Node(ops.ROW_PASS, _RESIDUAL, (source_as(input, dtype), source_as(other, dtype)))
    width = input.shape[-1]
    is_vector = _fits(other, input, (width,), any_float=True)
    if not is_vector and not _fits(other, input, (1, width), any_float=True):
        return None
    dtype = torch.promote_types(input.dtype, other.dtype)
    bias = snapshot(other, input, dtype)
    return Node(ops.ROW_PASS, _BIAS, (source_as(input, dtype),), (bias if is_vector else bias.view(-1),))


@on_features("F.layer_norm F.rms_norm")
def norm(
    name: str,
    input: ShardedTensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float | None = None,
) -> Node | None:
    shape = input.shape[-1:]
    if tuple(normalized_shape) != shape or _autocast_would_widen(input):
        return None
    for tensor in (weight, bias):
        if tensor is not None and not _fits(tensor, input, shape):
            return None
    if eps is None:
        eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps
    operands = (snapshot(weight, input, input.dtype), snapshot(bias, input, input.dtype), eps)
    return Node(ops.ROW_PASS, _NORMS[name], (source_of(input),), operands)


@on_features(" ".join(f"{name} {name}_" for name in kernels.ACTIVATIONS))
def activation(name: str, input: ShardedTensor, *args: Any, **options: Any) -> Node | None:
    settings = [*args, *options.values()]
    if name == "leaky_relu" and len(settings) <= 1:
        slope = float(settings[0]) if settings else 0.01
        return Node(ops.ROW_PASS, _ACTIVATIONS[name], (source_of(input),), (slope,))
    if settings and settings != _DEFAULT_SETTINGS.get(name):
        return None
    return Node(ops.ROW_PASS, _ACTIVATIONS[name], (source_of(input),))


@on_features("F.dropout", is_plain_matrix)
def dropout(name: str, input: ShardedTensor, p: float, training: bool) -> Node | None:
    if not (training and 0 < p <= 1):
        return None
    seed = input.rows.grid.run.random.next_seed()
    source = source_of(input)
    keys = known(source.executor, input.rows.keys.to(input.device))
    return Node(ops.ROW_PASS, _DROPOUT, (source, keys), (float(p), seed))


@on_features("log_softmax softmax", is_plain_matrix)
def softmax(name: str, input: ShardedTensor, dim: int | None, dtype: Any = None, _stacklevel: int = 0) -> Node | None:
    if dim not in (1, -1) or dtype is not None or _autocast_would_widen(input):
        return None
    if input.node is None and input.rows.taken_from is not None:
        return None  # It fuses with nothing, and its rows have been selected already.
    return Node(ops.SOFTMAX, name, (source_of(input),))


def column_affine(input: ShardedTensor, mean: Tensor, scale: Tensor, shift: Tensor | None) -> ShardedTensor:
    """`(input - mean) * scale + shift` for local vectors that nothing else holds: the second half of a batch norm."""
    centred = Node(ops.ROW_PASS, _BIAS, (source_of(input),), (-mean,))
    scaled = Node(ops.ROW_PASS, _AFFINE, (centred,), (scale, shift))
    return ShardedTensor.recorded(scaled, input.rows, input.device)
