"""True gradients for ordinary tensors that meet shards."""

from typing import Any

import torch
from torch import Tensor

from lightning_scalegnn.comm.collectives import replicated_sum
from lightning_scalegnn.comm.grid import Grid
from lightning_scalegnn.paging import loaded
from scalegnn_kernels.autograd import RawFunction


class _Enter(RawFunction):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, grid: Grid) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.grid, ctx.leaf = grid, tensor if tensor.is_leaf else None
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        if grad is None:
            return None, None
        replica, grad = ctx.grid.replica, loaded(grad)
        # A graph of this backward must have the finished sum.
        if id(ctx.leaf) in ctx.grid.run.deferred_parameters and not torch.is_grad_enabled():
            return grad * replica.size, None  # The mean in `averaging.py` will turn this into the sum.
        if grad.is_sparse:
            return replicated_sum(grad.to_dense(), replica).to_sparse(grad.sparse_dim()), None
        return replicated_sum(grad, replica), None


def enter(tensor: Tensor, grid: Grid) -> Tensor:
    """An ordinary tensor about to meet this rank's rows. Backward sums its gradient over the replica."""
    if (grid.replica.size > 1 or grid.offloader is not None) and tensor.requires_grad and torch.is_grad_enabled():
        return _Enter.apply(tensor, grid)
    return tensor
