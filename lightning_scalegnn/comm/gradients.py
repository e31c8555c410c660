"""True gradients for ordinary tensors that meet shards, and their mean over the replicas."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lightning_scalegnn.comm.collectives import replicated_sum
from lightning_scalegnn.comm.grid import Grid, World
from lightning_scalegnn.comm.group import Group

_BUCKET_BYTES = 25 << 20


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, grid: Grid) -> Tensor:
        ctx.grid, ctx.leaf = grid, tensor if tensor.is_leaf else None
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        replica = ctx.grid.replica
        # A hook on the parameter, or a graph of this backward, must see the finished sum.
        if id(ctx.leaf) in ctx.grid.world.deferred_parameters and not (
            ctx.leaf._backward_hooks or torch.is_grad_enabled()
        ):
            return grad * replica.size, None  # The mean over all ranks will turn this into the sum.
        if grad.is_sparse:
            return replicated_sum(grad.to_dense(), replica).to_sparse(grad.sparse_dim()), None
        return replicated_sum(grad, replica), None


def enter(tensor: Tensor, grid: Grid) -> Tensor:
    """An ordinary tensor about to meet this rank's rows. Backward sums its gradient over the replica."""
    if grid.replica.size > 1 and tensor.requires_grad and torch.is_grad_enabled():
        return _Enter.apply(tensor, grid)
    return tensor


@contextmanager
def deferred_mean(parameters: Sequence[Tensor], world: World) -> Iterator[None]:
    """Around a backward pass: one mean at its end covers the grid, the replicas and terms on the weights alone."""
    world.deferred_parameters = frozenset(map(id, parameters))
    try:
        yield
    finally:
        world.deferred_parameters = frozenset()
    average_gradients(parameters, world.everyone)


@torch.no_grad()
def average_gradients(parameters: Sequence[Tensor], group: Group) -> None:
    """Replace each gradient with its mean over `group`. A parameter that no rank used keeps `grad=None`."""
    if group.size == 1:
        return
    unused, dense, sparse = range(3)
    kinds = [unused if p.grad is None else sparse if p.grad.is_sparse else dense for p in parameters]
    kinds = group.all_reduce_ints(kinds, "max")
    for parameter in (p for p, kind in zip(parameters, kinds, strict=True) if kind == sparse):
        parameter.grad = _sparse_mean(parameter, group)
    for bucket in _buckets([p for p, kind in zip(parameters, kinds, strict=True) if kind == dense]):
        flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).reshape(-1) for p in bucket])
        means = group.all_reduce(flat.div_(group.size)).split([p.numel() for p in bucket])
        for parameter, mean in zip(bucket, means, strict=True):
            if parameter.grad is None:
                parameter.grad = torch.empty_like(parameter)
            parameter.grad.copy_(mean.view_as(parameter))


def _buckets(parameters: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for parameter in parameters:
        if bucket and (
            size >= _BUCKET_BYTES or (parameter.dtype, parameter.device) != (bucket[0].dtype, bucket[0].device)
        ):
            yield bucket
            bucket, size = [], 0
        bucket.append(parameter)
        size += parameter.nbytes
    if bucket:
        yield bucket


def _sparse_mean(parameter: Tensor, group: Group) -> Tensor:
    if parameter.grad is None:
        rows, values = parameter.new_empty(0, dtype=torch.long), parameter[:0]
    else:
        grad = parameter.grad.coalesce()
        rows, values = grad.indices()[0], grad.values()
    counts = group.all_gather_int(len(rows))
    rows, values = group.all_gather(rows, counts), group.all_gather(values, counts)
    return torch.sparse_coo_tensor(rows[None], values / group.size, parameter.shape, check_invariants=False).coalesce()
