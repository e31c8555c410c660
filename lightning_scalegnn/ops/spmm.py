"""The 3D product A·H.

All of it is collective over the replica: every rank calls it, even with no rows or edges.

1. all-to-all over z: whole rows become a slice of the fibre's rows  } `_spread`
2. all-gather over x: that slice of all the block's sources          }
3. the local sparse product
4. reduce-scatter over y: finished sums for the fibre                } `_collect`, the adjoint of `_spread`
5. all-to-all over z: whole rows again                               }

So backward is the same five steps with the block transposed, which exchanges x and y.
"""

from collections.abc import Callable, Generator, Sequence
from typing import Any

import torch
from torch import Tensor

import scalegnn_kernels as kernels
from lightning_scalegnn.comm.collectives import linear_map
from lightning_scalegnn.comm.grid import Grid, even_counts
from lightning_scalegnn.ops.block import Block, Side
from lightning_scalegnn.ops.tiled import spmm as offloaded

# A chunk is worth its messages only above this size, and a narrower slice would slow the kernel.
MIN_CHUNK_BYTES, MIN_CHUNK_WIDTH, MAX_CHUNKS = 1 << 19, 32, 4

# It pauses whenever it has just started a transfer, and returns its result.
Pipeline = Generator[None, None, Tensor]


def _pause(finish: Callable[[], Tensor]) -> Pipeline:
    yield
    return finish()


def _spread(grid: Grid, side: Side, rows: Tensor) -> Pipeline:
    """From this rank's whole rows to its slice of the columns of all the nodes of `side`."""
    wire = grid.run.wire_dtype if grid.z.size * side.axis.size > 1 else None
    rows = rows.to(wire or rows.dtype)
    if grid.z.size > 1:
        rows = yield from _pause(grid.z.start_rows_to_columns(rows, side.fibre, even_counts(rows.size(1), grid.z.size)))
    if side.axis.size > 1:
        rows = yield from _pause(side.start_gather(rows))
    return rows


def _collect(grid: Grid, side: Side, columns: Tensor, width: int, dtype: torch.dtype) -> Pipeline:
    wire = grid.run.wire_dtype or dtype
    if side.axis.size > 1:
        columns = yield from _pause(side.start_reduce(columns.to(wire), wire if grid.z.size > 1 else dtype))
    if grid.z.size > 1:
        widths = even_counts(width, grid.z.size)
        columns = yield from _pause(grid.z.start_columns_to_rows(columns.to(wire), side.fibre, widths))
    return columns.to(dtype)


def _interleave(pipelines: Sequence[Pipeline], meanwhile: Callable[[], None] = lambda: None) -> list[Tensor]:
    """Advance the journeys in turn, so that one is computed while the others are on the wire."""
    arrived: dict[int, Tensor] = {}
    while len(arrived) < len(pipelines):
        for index, pipeline in enumerate(pipelines):
            if index not in arrived:
                try:
                    next(pipeline)
                except StopIteration as end:
                    arrived[index] = end.value
        meanwhile()
        meanwhile = lambda: None  # noqa: E731
    return [arrived[index] for index in range(len(pipelines))]


def spread(block: Block, h: Tensor) -> Tensor:
    """Steps 1 and 2, differentiable."""
    grid, side, width, dtype = block.grid, block.sources, h.size(1), h.dtype
    if grid.z.size * side.axis.size == 1:
        return h
    return linear_map(
        h,
        lambda rows: _interleave([_spread(grid, side, rows)])[0],
        lambda grad: _interleave([_collect(grid, side, grad, width, dtype)])[0],
    )


def _collected(block: Block, sums: Tensor, like: Tensor) -> Tensor:
    """Steps 4 and 5, differentiable."""
    grid, side, width, dtype = block.grid, block.targets, like.size(1), like.dtype
    if grid.z.size * side.axis.size == 1:
        return sums.to(dtype)
    return linear_map(
        sums,
        lambda columns: _interleave([_collect(grid, side, columns, width, dtype)])[0],
        lambda grad: _interleave([_spread(grid, side, grad)])[0],
    )


def local_product(block: Block, columns: Tensor) -> Tensor:
    return block.grid.run.phases.timed("product", kernels.spmm, block.matrix, columns)


def multiply(block: Block, h: Tensor) -> Tensor:
    """Sum each target's weighted source features. It is differentiable in the block's values too.

    Args:
        block: This rank's adjacency, `[num_targets / x, num_sources / y]`.
        h: This rank's source rows, `[num_sources / P, channels]`. Shards may be uneven.

    Returns:
        The sums for this rank's targets, `[num_targets / P, channels]`.
    """
    if block.grid.offloader is not None:
        return offloaded.multiply(block, h)
    return _collected(block, local_product(block, spread(block, h)), h)


def chunk_widths(block: Block, num_sources: int, h: Tensor) -> list[int]:
    """How to cut the columns for `multiply_overlapped`. It rests on global sizes, so all ranks agree."""
    grid, width = block.grid, h.size(1)
    # Through shared memory a transfer is a copy by this very core, so there is nothing to hide.
    if not grid.run.overlap or grid.replica.shares_memory or block.is_learnable or grid.offloader:
        return [width]
    share = num_sources * width * h.element_size() // grid.replica.size
    return even_counts(
        width, max(1, min(MAX_CHUNKS, share // MIN_CHUNK_BYTES, width // (MIN_CHUNK_WIDTH * grid.z.size)))
    )


def multiply_overlapped(block: Block, h: Tensor, widths: list[int], weight: Tensor | None = None) -> Tensor:
    """A·H, or A·H·Wᵀ, with one chunk of columns travelling while another is computed."""
    if weight is not None:
        return _ProductThenLinear.apply(h, weight, block, widths)[0]

    def chunked(block: Block, rows: Tensor) -> Tensor:
        return _side_by_side(_interleave([_product(block, chunk) for chunk in rows.split(widths, 1)]))

    return linear_map(h, lambda rows: chunked(block, rows), lambda grad: chunked(block.t(), grad))


def _product(block: Block, rows: Tensor) -> Pipeline:
    width, dtype = rows.size(1), rows.dtype
    rows = yield from _spread(block.grid, block.sources, rows)
    rows = local_product(block, rows)
    return (yield from _collect(block.grid, block.targets, rows, width, dtype))


def _side_by_side(chunks: list[Tensor]) -> Tensor:
    shape = len(chunks[0]), sum(chunk.size(1) for chunk in chunks)
    return torch.cat(chunks, 1, out=kernels.empty(shape, chunks[0].dtype, chunks[0].device))


class _ProductThenLinear(torch.autograd.Function):
    """The dense products are most of a layer's work, so they too must run while the chunks travel.

    The chunks of A·H are outputs as well: that is how the weight's gradient can be differentiated again.
    """

    @staticmethod
    def forward(ctx: Any, h: Tensor, weight: Tensor, block: Block, widths: list[int]) -> tuple[Tensor, ...]:
        out = kernels.empty((block.targets.fibre[block.grid.z.rank], len(weight)), h.dtype, h.device)

        def there(index: int, rows: Tensor, columns: Tensor) -> Pipeline:
            sums = yield from _product(block, rows)
            block.grid.run.phases.timed("dense", kernels.matmul, sums, columns.t(), out, accumulate=index > 0)
            return sums

        chunks = zip(h.detach().split(widths, 1), weight.detach().split(widths, 1), strict=True)
        sums = _interleave([there(index, *chunk) for index, chunk in enumerate(chunks)])
        ctx.block, ctx.widths = block, widths
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(weight, *sums)
        return out, *sums

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *grad_sums: Tensor | None) -> tuple[Any, ...]:
        (weight, *sums), block, (wants_h, wants_weight) = ctx.saved_tensors, ctx.block, ctx.needs_input_grad[:2]
        grad = weight.new_zeros(len(sums[0]), len(weight)) if grad is None else grad
        if torch.is_grad_enabled() or any(extra is not None for extra in grad_sums):
            extras = [torch.zeros_like(s) if g is None else g for s, g in zip(sums, grad_sums, strict=True)]
            grad_h = multiply(block.t(), grad @ weight + torch.cat(extras, 1)) if wants_h else None
            return grad_h, grad.t() @ torch.cat(sums, 1), None, None
        grad_weight: list[Tensor] = []

        def weight_gradient() -> None:
            grad_weight.extend(
                block.grid.run.phases.timed("dense", kernels.matmul, grad.t(), chunk) for chunk in sums if wants_weight
            )

        def back(columns: Tensor) -> Pipeline:
            return (yield from _product(block.t(), block.grid.run.phases.timed("dense", kernels.matmul, grad, columns)))

        if wants_h:
            grad_h = _side_by_side(_interleave([back(part) for part in weight.split(ctx.widths, 1)], weight_gradient))
        else:
            grad_h = None
            weight_gradient()
        return grad_h, torch.cat(grad_weight, 1) if wants_weight else None, None, None
