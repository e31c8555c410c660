"""Finds the Python function for an operator on tensors, since that is what the rules and recorders know."""

import inspect
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_scalegnn.tensor.scripted.values import DTYPES, LAYOUTS, MEMORY_FORMATS

ALL = slice(None)
OPEN_END = torch.iinfo(torch.int64).max  # where a traced slice without an end stops
_REDUCTIONS = ("none", "mean", "sum")
_DISTANCE_MODES = ("use_mm_for_euclid_dist_if_necessary", "use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist")
_PREFIXES = ("linalg", "special", "fft")

# For the arguments with these names, from a script's numbers to what Python takes.
BY_NUMBER: dict[str, dict[int, Any]] = {
    "dtype": DTYPES,
    "layout": LAYOUTS,
    "memory_format": MEMORY_FORMATS,
}

# Python's functions of these names lack these overloads.
_LACKING = "bernoulli.Tensor einsum.sublist norm.ScalarOpt_dtype promote_types range range.step sparse_coo_tensor.size"
WITHOUT_FUNCTION = frozenset(f"aten::{name}" for name in _LACKING.split())


def is_method(name: str) -> bool:
    """Whether `Tensor` has a method with the operator's own parameters."""
    return inspect.ismethoddescriptor(getattr(Tensor, name, None))


def function_path(name: str) -> str | None:
    """The full name of the function with the operator's own parameters, if there is one."""
    if hasattr(torch._C._VariableFunctions, name) and hasattr(torch, name) and name not in torch.functional.__all__:
        return f"torch.{name}"
    if inspect.isbuiltin(getattr(F, name, None)):
        return f"torch.nn.functional.{name}"
    prefix, _, rest = name.partition("_")
    if prefix in _PREFIXES and inspect.isbuiltin(getattr(getattr(torch, prefix), rest, None)):
        return f"torch.{prefix}.{rest}"
    return None


def one_or_all(dims: Sequence[int] | None) -> Any:
    """A script makes a list of a single dim."""
    return dims[0] if dims is not None and len(dims) == 1 else dims


def _along(tensor: Tensor, dim: int, item: object) -> tuple[object, ...]:
    tensor.size(dim)  # Raises torch's own error.
    return *[ALL] * (dim % tensor.ndim), item


def _slice(tensor: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Tensor:
    bounds = slice(start or None, None if end == OPEN_END else end, None if step == 1 else step)
    return tensor[_key(_along(tensor, dim, bounds))]


def _key(items: Sequence[Any]) -> Any:
    """As it would be written in Python."""
    key = tuple(ALL if item is None else item for item in items)
    return key[0] if len(key) == 1 else key


def _index(tensor: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    out = tensor[_key(indices)]
    is_view = all(index is None or index.ndim == 0 for index in indices)
    return out.clone() if is_view else out


def _put_in_place(tensor: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool, *_: object) -> Tensor:
    if not accumulate:
        tensor[_key(indices)] = values
        return tensor
    if any(index is None for index in indices):
        return torch.ops.aten.index_put_(tensor, indices, values, True)
    return tensor.index_put_(tuple(indices), values, accumulate=True)


def _put(tensor: Tensor, *args: Any) -> Tensor:
    return _put_in_place(tensor.clone(), *args)


def _norm(tensor: Tensor, p: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    options = {} if dtype is None else {"dtype": dtype}
    return torch.linalg.vector_norm(tensor, 2 if p is None else p, None if dim == [] else dim, keepdim, **options)


def _embedding(weight: Tensor, indices: Tensor, padding: int, by_frequency: bool, sparse: bool) -> Tensor:
    return F.embedding(indices, weight, None if padding < 0 else padding, None, 2.0, by_frequency, sparse)


def _with_statistics(norm: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reordered(input: Tensor, weight: Any, bias: Any, mean: Any, var: Any, *settings: Any) -> Tensor:
        return norm(input, mean, var, weight, bias, *settings[:3])

    return reordered


def _elu(input: Tensor, alpha: float, scale: float, input_scale: float, inplace: bool = False) -> Tensor:
    if scale == input_scale == 1:
        return F.elu(input, alpha, inplace)
    return (torch.ops.aten.elu_ if inplace else torch.ops.aten.elu)(input, alpha, scale, input_scale)


def _loss(name: str, *parameters: str) -> Callable[..., Tensor]:
    """`parameters` are those of the operator after the input and the target."""

    def loss(input: Tensor, target: Tensor, *settings: Any) -> Tensor:
        options = dict(zip(parameters, settings, strict=True))
        options["reduction"] = _REDUCTIONS[options["reduction"]]
        return getattr(F, name)(input, target, **options)

    return loss


def _convolution(input: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, *settings: Any) -> Tensor:
    dilation, is_transposed, output_padding, groups = settings[:4]
    if is_transposed:
        transposed = getattr(F, f"conv_transpose{len(stride)}d")
        return transposed(input, weight, bias, stride, padding, output_padding, groups, dilation)
    return getattr(F, f"conv{len(stride)}d")(input, weight, bias, stride, padding, dilation, groups)


def _sparse_coo_tensor(*args: Any) -> Tensor:
    *parts, dtype, _, device, _, is_coalesced = args
    options = {} if is_coalesced is None else {"is_coalesced": is_coalesced}
    return torch.sparse_coo_tensor(*parts, dtype=dtype, device=device, **options)


def _unique(input: Tensor, is_sorted: bool, with_inverse: bool, with_counts: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The operator always has three results."""
    found = torch.unique(input, sorted=is_sorted, return_inverse=with_inverse, return_counts=with_counts)
    if not (with_inverse or with_counts):
        found = (found,)
    empty = torch.empty(0, dtype=torch.long, device=input.device)
    return found[0], found[1] if with_inverse else empty, found[-1] if with_counts else empty


_ACTIVATIONS = ("hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "mish", "relu6", "silu")

# The operators whose Python function has another name or other parameters. Each takes all of the operator's, in order.
ADAPTERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(F, name) for name in _ACTIVATIONS},
    **{f"{name}_": partial(getattr(F, name), inplace=True) for name in _ACTIVATIONS},
    "_convolution": _convolution,
    "_sparse_mm": lambda *args: torch.sparse.mm(*args),
    "_unique2": _unique,
    "alpha_dropout": F.alpha_dropout,
    "batch_norm": _with_statistics(F.batch_norm),
    "binary_cross_entropy": _loss("binary_cross_entropy", "weight", "reduction"),
    "binary_cross_entropy_with_logits": _loss("binary_cross_entropy_with_logits", "weight", "pos_weight", "reduction"),
    "broadcast_tensors": lambda tensors: torch.broadcast_tensors(*tensors),
    "cdist": lambda left, right, p, mode: torch.cdist(left, right, p, _DISTANCE_MODES[mode or 0]),
    "constant_pad_nd": lambda input, pad, value: F.pad(input, pad, "constant", value),
    "cross_entropy_loss": _loss("cross_entropy", "weight", "reduction", "ignore_index", "label_smoothing"),
    "dropout": lambda *args: F.dropout(*args),
    "dropout_": lambda input, p, training: F.dropout(input, p, training, inplace=True),
    "einsum": lambda equation, tensors, path: torch.einsum(equation, *tensors),
    "elu": _elu,
    "elu_": partial(_elu, inplace=True),
    "embedding": _embedding,
    "frobenius_norm": lambda tensor, dim, keepdim: _norm(tensor, 2, dim, keepdim),
    "group_norm": lambda *args: F.group_norm(*args[:5]),
    "huber_loss": _loss("huber_loss", "reduction", "delta"),
    "index": _index,
    "index_put": _put,
    "index_put_": _put_in_place,
    "instance_norm": _with_statistics(F.instance_norm),
    "is_contiguous": lambda tensor, order=torch.contiguous_format: tensor.is_contiguous(memory_format=order),
    "kl_div": _loss("kl_div", "reduction", "log_target"),
    "l1_loss": _loss("l1_loss", "reduction"),
    "layer_norm": lambda *args: F.layer_norm(*args[:5]),
    "log_sigmoid": F.logsigmoid,
    "mT": operator.attrgetter("mT"),
    "mse_loss": _loss("mse_loss", "reduction"),
    "nll_loss_nd": _loss("nll_loss", "weight", "reduction", "ignore_index"),
    "norm": _norm,
    "numpy_T": operator.attrgetter("T"),
    "pad": F.pad,
    "requires_grad_": lambda tensor, mode: tensor.requires_grad_(mode),
    "rms_norm": F.rms_norm,
    "select": lambda tensor, dim, index: tensor[_key(_along(tensor, dim, index))],
    "slice": _slice,
    "smooth_l1_loss": _loss("smooth_l1_loss", "reduction", "beta"),
    "sparse_coo_tensor": _sparse_coo_tensor,
    "split": lambda tensor, sizes, dim: tensor.split(sizes, dim),
    "tensordot": lambda left, right, *dims: torch.tensordot(left, right, dims=dims),
    "uniform_": lambda tensor, low, high, generator: tensor.uniform_(low, high, generator=generator),
}
