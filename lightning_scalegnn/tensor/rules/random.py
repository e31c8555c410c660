"""Random operations, drawn from a counter-based generator keyed on each row, so that any grid agrees."""

import math
from typing import Any

import torch
from torch import Tensor

import scalegnn_kernels as kernels
from lightning_scalegnn.comm.collectives import linear_map
from lightning_scalegnn.tensor.redistribute import on_rows
from lightning_scalegnn.tensor.rules.registry import first_sharded, require, rule, sharded
from lightning_scalegnn.tensor.sharded import ShardedTensor, is_in_place

_SELU_LIMIT = -1.7580993408473766  # what SELU tends to, and so what a dropped unit becomes


def _uniform(like: ShardedTensor, generator: torch.Generator | None = None) -> Tensor:
    """float32 values in [0, 1), sharded as `like` is."""
    if generator is None:
        seed = like.rows.grid.run.random.next_seed()
    else:
        seed = int(torch.randint(1 << 62, (), generator=generator, device=generator.device))
    dim, keys = like.row_dim, like.rows.keys.to(like.device)
    others = (*like.shape[:dim], *like.shape[dim + 1 :])
    width = math.prod(others)
    local = like.executor.map_rows(lambda keys: kernels.uniform(seed, keys, width), [keys], (), 4 * width)
    local = local.view(len(keys), *others)
    return like.like(local.movedim(0, dim).contiguous())


def _open_uniform(like: ShardedTensor, generator: torch.Generator | None = None) -> Tensor:
    """float64 values in (0, 1) with 48 random bits, for inverse distribution functions."""
    return _uniform(like, generator).double() + (_uniform(like, generator).double() + 2.0**-25) * 2.0**-24


def _check_probability(p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")


@rule("dropout dropout_")
def dropout(
    func: Any, input: ShardedTensor, p: float = 0.5, training: bool = True, inplace: bool = False, train: bool = True
) -> Tensor:
    _check_probability(p)
    if p == 0 or not (training and train):
        return input
    seed, keys = input.rows.grid.run.random.next_seed(), input.rows.keys.to(input.device)

    executor = input.executor

    def masked(flat: Tensor) -> Tensor:
        return executor.map_rows(lambda x, keys: kernels.dropout(x, p, seed, keys), [flat.detach(), keys], ())

    def drop(rows: Tensor) -> Tensor:
        flat = rows.reshape(len(rows), math.prod(rows.shape[1:]))
        return linear_map(flat, masked, masked).view(rows.shape)  # It is its own adjoint, and keeps no rows.

    out = input.like(on_rows(drop, input.to_local(), input.row_dim))
    return input.copy_(out) if inplace or is_in_place(func) else out


def _kept(input: ShardedTensor, p: float, channel_dims: int) -> Tensor:
    """One draw for each index of the first `channel_dims` dims."""
    require(input.row_dim < channel_dims)
    corner = input[(*[slice(None)] * channel_dims, *[slice(1)] * (input.ndim - channel_dims))]
    return _uniform(sharded(corner)) >= p


@rule("F.dropout1d F.dropout2d F.dropout3d")
def channel_dropout(func: Any, input: ShardedTensor, p: float, training: bool, inplace: bool) -> Tensor:
    _check_probability(p)
    if p == 0 or not training:
        return input
    unbatched = {"dropout1d": input.ndim != 3, "dropout2d": False, "dropout3d": input.ndim != 5}[func.__name__]
    scale = (_kept(input, p, 1 if unbatched else 2) / (1 - p if p < 1 else 1)).to(input.dtype)
    return input.mul_(scale) if inplace else input * scale


@rule("F.alpha_dropout F.feature_alpha_dropout")
def alpha_dropout(func: Any, input: ShardedTensor, p: float, training: bool, inplace: bool) -> Tensor:
    _check_probability(p)
    if p == 0 or not training:
        return input
    kept = _kept(input, p, 2 if "feature" in func.__name__ else input.ndim)
    # The affine map restores the mean and variance of a standardised input.
    scale = ((1 - p) * (1 + p * _SELU_LIMIT**2)) ** -0.5 if p < 1 else 0.0
    out = (input.masked_fill(~kept, _SELU_LIMIT) - p * _SELU_LIMIT) * scale
    return input.copy_(out) if inplace else out


@rule("rrelu rrelu_")
def rrelu(
    func: Any,
    input: ShardedTensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
) -> Tensor:
    slope = (lower + (upper - lower) * _uniform(input)).to(input.dtype) if training else (lower + upper) / 2
    out = torch.where(input > 0, input, input * slope)
    return input.copy_(out) if inplace or is_in_place(func) else out


def _below_one(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.to(dtype).clamp(max=1 - torch.finfo(dtype).eps / 2)


@rule("rand_like randn_like")
def drawn_like(func: Any, input: ShardedTensor, *, generator: Any = None, **options: Any) -> Tensor:
    requires_grad, out = options.pop("requires_grad", False), torch.empty_like(input, **options)
    return (out.uniform_ if func is torch.rand_like else out.normal_)(generator=generator).requires_grad_(requires_grad)


@rule("randint_like")
def integers_like(func: Any, input: ShardedTensor, *bounds: int, generator: Any = None, **options: Any) -> Tensor:
    bounds = (*bounds, *(options.pop(name) for name in ("low", "high") if name in options))
    return torch.empty_like(input, **options).random_(*bounds, generator=generator)


@rule("random_")
def integers(func: Any, input: ShardedTensor, low: int, to: int | None = None, *, generator: Any = None) -> Tensor:
    low, high = (0, low) if to is None else (low, to)
    require(0 < high - low <= 1 << 40)
    return input.copy_((_open_uniform(input, generator) * (high - low)).long() + low)


@rule("uniform_")
def uniform(func: Any, input: ShardedTensor, low: float = 0, to: float = 1, *, generator: Any = None) -> Tensor:
    return input.copy_(low + (to - low) * _below_one(_uniform(input, generator), input.dtype))


@rule("normal_")
def normal_in_place(
    func: Any, input: ShardedTensor, mean: float = 0, std: float = 1, *, generator: Any = None
) -> Tensor:
    return input.copy_(mean + std * torch.special.ndtri(_open_uniform(input, generator)))


@rule("torch.normal")
def normal(func: Any, mean: Any, std: Any = 1.0, *, generator: Any = None) -> Tensor:
    zeros = torch.zeros_like(first_sharded((mean * std).detach()))
    return (mean + std * zeros.normal_(generator=generator)).detach()


@rule("exponential_")
def exponential(func: Any, input: ShardedTensor, lambd: float = 1, *, generator: Any = None) -> Tensor:
    return input.copy_(-_open_uniform(input, generator).log() / lambd)


@rule("bernoulli bernoulli_")
def bernoulli(func: Any, input: Tensor, p: Any = None, *, generator: Any = None) -> Tensor:
    p = p if p is not None else 0.5 if is_in_place(func) else input
    out = _uniform(sharded(input), generator) < p
    return input.copy_(out) if is_in_place(func) else out.to(input.dtype)


@rule("F.gumbel_softmax")
def gumbel_softmax(func: Any, logits: ShardedTensor, tau: float, hard: bool, eps: float, dim: int) -> Tensor:
    soft = ((logits - torch.empty_like(logits).exponential_().log()) / tau).softmax(dim)
    if not hard:
        return soft
    return torch.zeros_like(soft).scatter_(dim, soft.argmax(dim, keepdim=True), 1.0) + (soft - soft.detach())
