"""The maximum or minimum over each target's sources, on the product's blocks. Collective over the replica.

As in torch's `scatter_reduce` on zeros, a target without sources gets 0, and tied sources share its gradient evenly.
"""

import math
from collections.abc import Callable
from typing import Any, Literal

from torch import Tensor

from lightning_scalegnn.comm import even_counts
from lightning_scalegnn.comm.collectives import linear_map
from lightning_scalegnn.ops.block import Block, Side
from lightning_scalegnn.ops.spmm import spread
from scalegnn_kernels import Csr
from scalegnn_kernels.autograd import RawFunction
from scalegnn_kernels.maxima import matched_sums, row_maxima

Extreme = Literal["amax", "amin"]


def extremes(block: Block, h: Tensor, which: Extreme) -> Tensor:
    """From this rank's source rows to its targets'."""
    z, fibre = block.grid.z, block.targets.fibre
    columns = block.grid.run.phases.timed("product", of_block, block.matrix, spread(block, h), which, block.targets)
    if z.size == 1:
        return columns.to(h.dtype)
    widths = even_counts(h.size(1), z.size)

    def moving(start: Callable[..., Callable[[], Tensor]]) -> Callable[[Tensor], Tensor]:
        return lambda tensor: start(tensor, fibre, widths)()

    return linear_map(columns, moving(z.start_columns_to_rows), moving(z.start_rows_to_columns)).to(h.dtype)


def of_block(matrix: Csr, sources: Tensor, which: Extreme, targets: Side | None = None) -> Tensor:
    """For the nodes of this rank's fibre; or without `targets`, for the matrix's rows, with no communication."""
    targets = targets or Side.alone(matrix.shape[0])
    return _Maxima.apply(sources, matrix, targets) if which == "amax" else 0 - _Maxima.apply(-sources, matrix, targets)


class _Maxima(RawFunction):
    @staticmethod
    def forward(ctx: Any, sources: Tensor, matrix: Csr, targets: Side) -> Tensor:
        ctx.set_materialize_grads(False)
        top = _largest_along(targets, row_maxima(matrix, sources))
        top.masked_fill_((targets.reduce(matrix.indptr.diff()) == 0)[:, None], 0)
        ctx.matrix, ctx.targets = matrix, targets
        ctx.save_for_backward(sources, top)
        return top

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        if grad is None:
            return None, None, None
        matrix, targets = ctx.matrix, ctx.targets
        sources, top = (tensor.detach() for tensor in ctx.saved_tensors)
        tops = targets.gather(top)
        # torch counts the zero that the result started from among the ties.
        ties = targets.reduce(matched_sums(matrix, tops, sources, None)).add_(top == 0)

        def to_sources(grad: Tensor) -> Tensor:
            return matched_sums(matrix.t(), sources, tops, targets.gather(grad / ties)).to(grad.dtype)

        def to_targets(values: Tensor) -> Tensor:
            return (targets.reduce(matched_sums(matrix, tops, sources, values)) / ties).to(values.dtype)

        return linear_map(grad, to_sources, to_targets), None, None


def _largest_along(side: Side, rows: Tensor) -> Tensor:
    """As `Side.reduce`, but for the maximum."""
    axis, own = side.axis, sum(side.fibre)
    if axis.size == 1:
        return rows
    if side.served is None:
        return axis.all_to_all(rows, side.counts, [own] * axis.size).view(axis.size, own, rows.size(1)).amax(0)
    places, counts = side.served
    arrived = axis.all_to_all(rows, side.counts, counts)
    out = rows.new_full((own, rows.size(1)), -math.inf)
    return out.scatter_reduce_(0, places[:, None].expand_as(arrived), arrived, "amax")
