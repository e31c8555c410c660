"""The 3D product A·H.

All of it is collective over the replica: every rank calls it, even with no rows or edges.

1. all-to-all over z: whole rows become a slice of the fibre's rows  } `spread`
2. all-gather over x: that slice of all the block's sources          }
3. the local sparse product
4. reduce-scatter over y: finished sums for the fibre                } `collect`, the adjoint of `spread`
5. all-to-all over z: whole rows again                               }

So backward is the same five steps with the block transposed, which exchanges x and y.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import scalegnn_kernels as kernels
from lightning_scalegnn.comm import even_counts
from lightning_scalegnn.comm.collectives import linear_map
from lightning_scalegnn.ops.block import Block
from lightning_scalegnn.ops.exchange import Exchange, Pipeline, finish, interleave
from scalegnn_kernels.autograd import RawFunction

# A chunk is worth its messages only above this size, and a narrower slice would slow the kernel.
MIN_CHUNK_BYTES, MIN_CHUNK_WIDTH, MAX_CHUNKS = 1 << 19, 32, 4


def spread(block: Block, h: Tensor) -> Tensor:
    """Steps 1 and 2, differentiable."""
    if block.grid.z.size * block.sources.axis.size == 1:
        return h
    exchange, dtype = Exchange.of(block.grid, block.sources, h.size(1)), h.dtype
    return linear_map(h, lambda rows: finish(exchange.spread(rows)), lambda grad: finish(exchange.collect(grad, dtype)))


def _collected(block: Block, sums: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """Steps 4 and 5, differentiable."""
    if block.grid.z.size * block.targets.axis.size == 1:
        return sums.to(dtype)
    exchange = Exchange.of(block.grid, block.targets, width)
    collect = partial(exchange.collect, dtype=dtype)
    return linear_map(sums, lambda sums: finish(collect(sums)), lambda grad: finish(exchange.spread(grad)))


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
    return _collected(block, local_product(block, spread(block, h)), h.size(1), h.dtype)


def chunk_widths(block: Block, num_sources: int, h: Tensor) -> list[int]:
    """How to cut the columns for `multiply_overlapped`. It rests on global sizes, so all ranks agree."""
    grid, width = block.grid, h.shape[1:].numel()
    # Ranks of one host exchange data by copying memory, which keeps the core busy, so overlap would gain nothing.
    if not grid.run.overlap or grid.replica.shares_memory or block.is_learnable:
        return [width]
    share = num_sources * width * h.element_size() // grid.replica.size
    chunks = min(MAX_CHUNKS, share // MIN_CHUNK_BYTES, width // (MIN_CHUNK_WIDTH * grid.z.size))
    return even_counts(width, max(1, chunks))


def multiply_overlapped(block: Block, h: Tensor, widths: list[int], weight: Tensor | None = None) -> Tensor:
    """A·H, or A·H·Wᵀ, with one chunk of columns travelling while another is computed."""
    if weight is not None:
        return _ProductThenLinear.apply(h, weight, block, widths)[0]

    def chunked(block: Block, rows: Tensor) -> Tensor:
        return _side_by_side(interleave([_product(block, chunk) for chunk in rows.split(widths, 1)]))

    return linear_map(h, lambda rows: chunked(block, rows), lambda grad: chunked(block.t(), grad))


def _product(block: Block, rows: Tensor) -> Pipeline:
    width, dtype = rows.size(1), rows.dtype
    rows = yield from Exchange.of(block.grid, block.sources, width).spread(rows)
    rows = local_product(block, rows)
    return (yield from Exchange.of(block.grid, block.targets, width).collect(rows, dtype))


def _side_by_side(chunks: list[Tensor]) -> Tensor:
    shape = len(chunks[0]), sum(chunk.size(1) for chunk in chunks)
    return torch.cat(chunks, 1, out=kernels.empty(shape, chunks[0].dtype, chunks[0].device))


class _ProductThenLinear(RawFunction):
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
        sums = interleave([there(index, *chunk) for index, chunk in enumerate(chunks)])
        ctx.block, ctx.widths = block, widths
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(weight, *sums)
        return out, *sums

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *grad_sums: Tensor | None) -> tuple[Tensor | None, ...]:
        weight, *sums = ctx.saved_tensors
        wants_h, wants_weight = ctx.needs_input_grad[:2]
        block, timed = ctx.block, ctx.block.grid.run.phases.timed
        has_extras = any(extra is not None for extra in grad_sums)
        if grad is None and not has_extras:
            return None, None, None, None
        if grad is None or has_extras or torch.is_grad_enabled():
            extras = [torch.zeros_like(s) if g is None else g for s, g in zip(sums, grad_sums, strict=True)]
            if grad is None:
                return multiply(block.t(), torch.cat(extras, 1)) if wants_h else None, None, None, None
            grad_h = multiply(block.t(), grad @ weight + torch.cat(extras, 1)) if wants_h else None
            return grad_h, grad.t() @ torch.cat(sums, 1), None, None
        grad_weight: list[Tensor] = []

        def weight_gradient() -> None:
            if wants_weight:
                grad_weight.extend(timed("dense", kernels.matmul, grad.t(), chunk) for chunk in sums)

        def back(columns: Tensor) -> Pipeline:
            return (yield from _product(block.t(), timed("dense", kernels.matmul, grad, columns)))

        if wants_h:
            grad_h = _side_by_side(interleave([back(part) for part in weight.split(ctx.widths, 1)], weight_gradient))
        else:
            grad_h = None
            weight_gradient()
        return grad_h, torch.cat(grad_weight, 1) if wants_weight else None, None, None
