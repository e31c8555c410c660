"""Reductions by an index, with the results and gradients that `torch_scatter` defines."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_scalegnn.tensor import Layout, ShardedTensor, shard
from lightning_scalegnn.tensor.redistribute import is_vector, vector_of
from lightning_scalegnn.tensor.rules.registry import wrap_dim
from lightning_scalegnn.tensor.sharded import operands


@dataclass(frozen=True)
class Groups:
    """The values `src`, each of which `index` puts into one of `count` groups along `dim`. Both have one shape."""

    src: Tensor
    index: Tensor
    dim: int
    count: int
    rows: Layout | None = None  # of the groups, if not as for `new_zeros`

    @classmethod
    def of(cls, src: Tensor, index: Tensor, dim: int, out: Tensor | None, count: int | None) -> "Groups":
        """From the arguments of a scatter, whose index may be flat or lack the last dims."""
        src, index = operands((src, index))
        dim = wrap_dim(dim, src.ndim)
        if out is not None:
            count = out.size(dim)
        elif count is None:
            count = int(index.max()) + 1 if index.numel() else 0
        index = _spread(index, src, dim)
        if isinstance(index, ShardedTensor) and not isinstance(src, ShardedTensor):
            src = shard(src, index.rows, index.row_dim)
        is_over_rows = isinstance(src, ShardedTensor) and src.row_dim == dim
        if is_over_rows and not isinstance(index, ShardedTensor) and src.numel() and is_vector(index, dim):
            index = _spread(shard(vector_of(index, dim), src.rows), src, dim)
        return cls(src, index, dim, int(count))

    def filled(self, value: float, like: Tensor | None = None) -> Tensor:
        """A new tensor with an item for each group, and the dtype of `like` or of the values."""
        like = self.src if like is None else like
        shape = [*like.shape[: self.dim], self.count, *like.shape[self.dim + 1 :]]
        if self.rows is not None:
            shape[self.dim] = self.rows.size
            return ShardedTensor(torch.full(shape, value, dtype=like.dtype, device=like.device), self.rows, self.dim)
        return like.new_zeros(shape) if value == 0 else like.new_full(shape, value)  # A sum into zeros is recorded.

    def summed(self, values: Tensor) -> Tensor:
        return self.filled(0, values).scatter_add_(self.dim, self.index, values)

    def spread(self, of_groups: Tensor) -> Tensor:
        """For each value, its group's item."""
        return of_groups.gather(self.dim, self.index)


def _spread(index: Tensor, src: Tensor, dim: int) -> Tensor:
    for _ in range(dim if index.ndim == 1 else 0):
        index = index.unsqueeze(0)
    while index.ndim < src.ndim:
        index = index.unsqueeze(-1)
    return index.expand(src.shape)


def total(groups: Groups, out: Tensor | None = None) -> Tensor:
    if out is None:
        return groups.summed(groups.src)
    return out.scatter_add_(groups.dim, groups.index, groups.src)


def mean(groups: Groups, out: Tensor | None = None, rounding: str = "trunc") -> Tensor:
    """`rounding` is for integers."""
    sums = total(groups, out)
    index = groups.index
    for dim in range(index.ndim):
        if dim != groups.dim and index.stride(dim) == 0 and index.size(dim) > 1:
            index = index.narrow(dim, 0, 1)
    sizes = replace(groups, index=index).summed(torch.ones_like(index, memory_format=torch.contiguous_format))
    divide = Tensor.div if out is None else Tensor.div_
    return divide(sums, sizes.clamp(min=1), rounding_mode=None if sums.is_floating_point() else rounding)


def product(groups: Groups, out: Tensor | None = None) -> Tensor:
    """A factor of zero gets no gradient."""
    factors = groups.src.where(groups.src != 0, 0)
    result = groups.filled(1).scatter_reduce(groups.dim, groups.index, factors, "prod")
    return result if out is None else out.mul_(result)


def extreme(groups: Groups, out: Tensor | None, is_max: bool) -> tuple[Tensor, Tensor]:
    """Each group's extreme, and where along `dim` it first occurs. Only that value gets the gradient.

    A NaN never wins, and nor does a value that fails to beat `out`. A group without a winner has 0, or keeps its item
    of `out`, and its position is the length of `dim`.
    """
    src, index, dim = groups.src, groups.index, groups.dim
    length = src.size(dim)
    # They are compared with their own extremes, so they must be computed only once.
    values = src.like(src.to_local().detach()) if isinstance(src, ShardedTensor) else src.detach()
    limits = torch.finfo(src.dtype) if src.is_floating_point() else torch.iinfo(src.dtype)
    worst = limits.min if is_max else limits.max
    bar = worst if out is None else groups.spread(out.detach())
    may_win = values > bar if is_max else values < bar
    if src.is_floating_point():
        worst = -math.inf if is_max else math.inf
    rivals = values.masked_fill(~may_win, worst)
    best = groups.filled(worst, values).scatter_reduce_(dim, index, rivals, "amax" if is_max else "amin")
    positions = _positions(values, dim)
    ties = torch.where(may_win & (values == groups.spread(best)), positions, length)
    first = groups.filled(length, ties).scatter_reduce_(dim, index, ties, "amin")
    result = groups.summed(src.masked_fill(groups.spread(first) != positions, 0))
    return (result if out is None else out.copy_(torch.where(first < length, result, out))), first


def _positions(values: Tensor, dim: int) -> Tensor:
    """Each value's position along `dim`, in a shape that broadcasts."""
    if isinstance(values, ShardedTensor) and values.row_dim == dim:
        flat: Tensor = ShardedTensor(values.rows.positions().to(values.device), values.rows)
    else:
        flat = torch.arange(values.size(dim), device=values.device)
    return flat.view([len(flat) if each == dim else 1 for each in range(values.ndim)])


def peaks(groups: Groups) -> Tensor:
    """Each group's maximum, with no gradient, or 0 if it is empty."""
    values = groups.src.detach()
    return groups.filled(0).scatter_reduce_(groups.dim, groups.index, values, "amax", include_self=False)


def softmax(groups: Groups) -> Tensor:
    weights = (groups.src - groups.spread(peaks(groups))).exp()
    return weights / groups.spread(groups.summed(weights))


def logsumexp(groups: Groups, eps: float) -> Tensor:
    """0 for a group that is empty, or holds only -inf. A NaN counts as -inf."""
    groups = replace(groups, src=groups.src.masked_fill(groups.src.isnan(), -math.inf))
    highest = peaks(groups)
    gaps = (groups.src - groups.spread(highest)).nan_to_num(-math.inf, math.inf, -math.inf)
    sums = groups.summed(gaps.exp())
    result = (sums + eps).log() + highest
    return result.masked_fill((sums == 0) & (highest < math.inf), 0).nan_to_num()
