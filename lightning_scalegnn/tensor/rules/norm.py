"""Normalisation layers. Those with statistics over the rows take them from all ranks."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_scalegnn.comm import Group
from lightning_scalegnn.comm.collectives import all_reduce
from lightning_scalegnn.ops.executor import Executor
from lightning_scalegnn.tensor.recording import can_defer
from lightning_scalegnn.tensor.redistribute import share
from lightning_scalegnn.tensor.rules.fusion import column_affine
from lightning_scalegnn.tensor.rules.registry import require, rule, sharded
from lightning_scalegnn.tensor.sharded import ShardedTensor


@rule("F.layer_norm F.rms_norm torch.layer_norm torch.rms_norm")
def row_norm(func: Any, input: Tensor, normalized_shape: Sequence[int], *args: Any, **kwargs: Any) -> Tensor:
    input = sharded(input)
    require(input.row_dim < input.ndim - len(normalized_shape))
    args = tuple(share(value, input.rows, None) for value in args)
    kwargs = {name: share(value, input.rows, None) for name, value in kwargs.items()}
    return input.like(func(input.to_local(), normalized_shape, *args, **kwargs))


@rule("F.batch_norm")
def batch_norm(
    func: Any,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    input = sharded(input)
    require(input.row_dim != 1 and input.ndim > 1)
    rows, grid = input.rows, input.rows.grid
    weight, bias = share(weight, rows, None), share(bias, rows, None)
    group = grid.world.everyone if grid.run.sync_batchnorm and grid.data.size > 1 else rows.group
    is_matrix = can_defer(input) and input.dtype.itemsize >= 4
    vectors = [vector for vector in (running_mean, running_var, weight, bias) if vector is not None]
    if any(vector.shape != input.shape[1:2] for vector in vectors):
        raise RuntimeError(f"The batch norm has {len(vectors[0])} features, but its input has shape {input.shape}.")
    if not training:
        if not (is_matrix and running_mean is not None and running_var is not None):
            return input.like(func(input.to_local(), running_mean, running_var, weight, bias, training, momentum, eps))
        mean, var = running_mean, running_var
    else:
        count = input.numel() // input.size(1)
        if group is not rows.group:
            (count,) = grid.data.all_reduce_ints([count])
        if count == 1:
            raise ValueError(f"Expected more than 1 value per channel when training, got input size {input.shape}")
        mean, var = _channel_statistics(input.to_local(), input.executor, group, count)
        if count:
            _track(running_mean, running_var, mean, var * count / (count - 1), momentum)
    scale = (var + eps).rsqrt() if weight is None else (var + eps).rsqrt() * weight
    if is_matrix:
        shift = None if bias is None else bias.to(input.dtype, copy=True)
        return column_affine(input, mean.to(input.dtype), scale.to(input.dtype), shift)
    return input.like(_affine(_affine(input.to_local(), None, -mean), scale, bias).to(input.dtype))


def _channel_statistics(local: Tensor, executor: Executor, group: Group, count: int) -> tuple[Tensor, Tensor]:
    """The mean and variance over all ranks, from each rank's own, so that a large mean costs no accuracy."""
    values = local if local.ndim == 2 else local.movedim(1, -1).reshape(-1, local.size(1))
    own_mean, squares = executor.column_moments(values)
    mean = all_reduce(own_mean * len(values), group) / max(count, 1)
    return mean, all_reduce(squares + len(values) * (own_mean - mean).square(), group) / max(count, 1)


@rule("F.instance_norm")
def instance_norm(
    func: Any,
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    input = sharded(input)
    if not use_input_stats:
        return batch_norm(torch.nn.functional.batch_norm, input, running_mean, running_var, weight, bias, eps=eps)
    count = math.prod(input.shape[2:])
    require(input.row_dim != 1 and input.ndim > 2 and count > 1)
    rows, dims = input.rows, list(range(2, input.ndim))
    out, mean, var = _standardised(input, rows.group if input.row_dim else None, dims, count, eps)
    if running_mean is not None or running_var is not None:
        mean, var = (input.like(s.detach()).mean(0) if input.row_dim == 0 else s.mean(0) for s in (mean, var))
        _track(running_mean, running_var, mean, var * count / (count - 1), momentum)
    return input.like(_affine(out, share(weight, rows, None), share(bias, rows, None)).to(input.dtype))


def _standardised(input: ShardedTensor, group: Any, dims: list[int], count: int, eps: float) -> tuple[Tensor, ...]:
    """The local rows with mean 0 and variance 1 along `dims`, and those statistics. Two passes keep it stable."""

    def mean_of(values: Tensor) -> Tensor:
        sums = values.sum(dims, keepdim=True)
        return (all_reduce(sums, group) if group else sums) / max(count, 1)

    local = input.to_local().to(torch.promote_types(input.dtype, torch.float32))
    mean = mean_of(local)
    centred = local - mean
    var = mean_of(centred.square())
    return centred * (var + eps).rsqrt(), mean, var


def _affine(local: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    shape = (-1, *[1] * (local.ndim - 2))
    local = local if weight is None else local * weight.view(shape)
    return local if bias is None else local + bias.view(shape)


@torch.no_grad()
def _track(running_mean: Tensor | None, running_var: Tensor | None, mean: Tensor, var: Tensor, momentum: float) -> None:
    for running, current in ((running_mean, mean), (running_var, var)):
        if running is not None:
            running.data.lerp_(Executor.plain(current).flatten().to(running.dtype), momentum)
