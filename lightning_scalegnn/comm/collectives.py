"""Differentiable collectives, each beside its adjoint.

A *shard* differs between ranks. An *ordinary* tensor is equal on all ranks of a group, and so is its gradient,
which is the true one. `replicated_sum` leads from shards to an ordinary tensor, and `gradients.enter` back.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_scalegnn.comm.group import Group

Map = Callable[[Tensor], Tensor]


class _LinearMap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, apply: Map, adjoint: Map) -> Tensor:
        ctx.maps = adjoint, apply
        return apply(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return linear_map(grad, *ctx.maps), None, None


def linear_map(tensor: Tensor, apply: Map, adjoint: Map) -> Tensor:
    """`apply(tensor)`, differentiable any number of times, as the adjoint's adjoint is `apply`."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return _LinearMap.apply(tensor, apply, adjoint)
    return apply(tensor.detach())


def all_to_all(rows: Tensor, group: Group, send_counts: Sequence[int], receive_counts: Sequence[int]) -> Tensor:
    if group.size == 1:
        return rows
    return linear_map(
        rows,
        lambda rows: group.all_to_all(rows, send_counts, receive_counts),
        lambda grad: group.all_to_all(grad, receive_counts, send_counts),
    )


def all_gather(rows: Tensor, group: Group, counts: Sequence[int]) -> Tensor:
    """All ranks' rows, as a shard: each rank uses them in its own way, so the gradients add up."""
    if group.size == 1:
        return rows
    return linear_map(rows, lambda r: group.all_gather(r, counts), lambda grad: group.reduce_scatter(grad, counts))


def reduce_scatter(rows: Tensor, group: Group, counts: Sequence[int]) -> Tensor:
    if group.size == 1:
        return rows
    return linear_map(rows, lambda r: group.reduce_scatter(r, counts), lambda grad: group.all_gather(grad, counts))


def all_reduce(shard: Tensor, group: Group) -> Tensor:
    """The sum over ranks, as a shard: the gradients add up."""
    return shard if group.size == 1 else linear_map(shard, group.all_reduce, group.all_reduce)


def replicated_sum(shard: Tensor, group: Group) -> Tensor:
    """The sum over ranks, as an ordinary tensor: its gradient is already whole on every rank."""
    return shard if group.size == 1 else linear_map(shard, group.all_reduce, torch.clone)


def replicated_gather(rows: Tensor, group: Group, counts: Sequence[int]) -> Tensor:
    """All ranks' rows, as an ordinary tensor: backward keeps this rank's run of the gradient."""
    if group.size == 1:
        return rows
    start = sum(counts[: group.rank])
    return linear_map(
        rows,
        lambda rows: group.all_gather(rows, counts),
        lambda grad: grad.narrow(0, start, counts[group.rank]).clone(),
    )
