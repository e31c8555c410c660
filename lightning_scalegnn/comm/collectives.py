"""Differentiable collectives, each beside its adjoint.

A *shard* differs between ranks. An *ordinary* tensor is equal on all ranks of a group, and so is its gradient,
which is the true one. `replicated_sum` leads from shards to an ordinary tensor, and `gradients.enter` back.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_scalegnn.comm.group import Group
from lightning_scalegnn.paging import Paged, backing, loaded
from scalegnn_kernels.autograd import RawFunction

Map = Callable[[Tensor], Tensor]


class _LinearMap(RawFunction):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, apply: Map, adjoint: Map) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.maps = adjoint, apply
        return apply(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        if grad is None:
            return None, None, None
        return linear_map(grad, *ctx.maps), None, None


def linear_map(tensor: Tensor, apply: Map, adjoint: Map) -> Tensor:
    """`apply(tensor)`, differentiable any number of times, as the adjoint's adjoint is `apply`."""
    if tensor.requires_grad and torch.is_grad_enabled():
        return _LinearMap.apply(tensor, apply, adjoint)
    return apply(tensor.detach())


def all_to_all(rows: Tensor, group: Group, send_counts: Sequence[int], receive_counts: Sequence[int]) -> Tensor:
    if group.size == 1:
        return rows
    exchange = Group.all_to_all if group.offloader is None else _all_to_all_in_rounds
    there, back = (send_counts, receive_counts), (receive_counts, send_counts)
    return linear_map(rows, lambda rows: exchange(group, rows, *there), lambda grad: exchange(group, grad, *back))


def _all_to_all_in_rounds(
    group: Group, rows: Tensor, send_counts: Sequence[int], receive_counts: Sequence[int]
) -> Tensor:
    """Each round carries the same fraction of every rank's run."""
    offloader, shape, is_paged = group.offloader, (sum(receive_counts), *rows.shape[1:]), isinstance(rows, Paged)
    assert offloader is not None
    nbytes = (len(rows) + shape[0]) * rows.shape[1:].numel() * rows.itemsize
    (rounds,) = group.all_reduce_ints([max(1, -(-nbytes // offloader.chunk_bytes))], "max")
    out, rows = offloader.empty(shape, rows.dtype) if is_paged else rows.new_empty(shape), backing(rows)
    sends, receives = (
        list(zip(*(run.tensor_split(rounds) for run in whole.split(list(counts))), strict=True))
        for whole, counts in ((rows, send_counts), (out, receive_counts))
    )
    for outgoing, places in zip(sends, receives, strict=True):
        sent, counts = [offloader.load(run) if is_paged else run for run in outgoing], list(map(len, places))
        arrived = group.all_to_all(torch.cat(sent), list(map(len, sent)), counts)
        for place, run in zip(places, arrived.split(counts), strict=True):
            offloader.store(place, run)
        offloader.release(rows, out)
    offloader.flush()
    return Paged(out, offloader) if is_paged else out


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
    shard = loaded(shard)
    return shard if group.size == 1 else linear_map(shard, group.all_reduce, group.all_reduce)


def replicated_sum(shard: Tensor, group: Group) -> Tensor:
    """The sum over ranks, as an ordinary tensor: its gradient is already whole on every rank."""
    shard = loaded(shard)
    return shard if group.size == 1 else linear_map(shard, group.all_reduce, torch.clone)


def replicated_gather(rows: Tensor, group: Group, counts: Sequence[int]) -> Tensor:
    """All ranks' rows, as an ordinary tensor: backward keeps this rank's run of the gradient."""
    rows = loaded(rows)
    if group.size == 1:
        return rows
    own = slice(sum(counts[: group.rank]), sum(counts[: group.rank + 1]))
    return linear_map(rows, lambda rows: group.all_gather(rows, counts), lambda grad: grad[own].clone())
