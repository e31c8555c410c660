"""A·H, tile by tile. All of it is collective over the replica.

`sum(G * (A @ H))` is linear in each of G, A's values and H. The product is its derivative by G, and the gradients of
any of the three derivatives are the other two.
"""

from typing import Any

import torch
from torch import Tensor

import scalegnn_kernels as kernels
from lightning_scalegnn.comm import even_counts, sum_dtype
from lightning_scalegnn.ops.block import Block
from lightning_scalegnn.ops.tiled.rows import TiledRows, passing_by
from lightning_scalegnn.ops.tiled.stacks import PieceProducts, loaded_tiles
from lightning_scalegnn.ops.tiled.tiling import Tiling
from lightning_scalegnn.paging import Paged
from scalegnn_kernels import Csr
from scalegnn_kernels.autograd import RawFunction


def multiply(block: Block, h: Tensor) -> Tensor:
    """As the product in memory, for this rank's source rows `h`."""
    tiling = Tiling.of(block, max(1, h.size(1)) * sum_dtype(h.dtype).itemsize)
    return _Derivative.apply(tiling, block.matrix, 0, None, block.matrix.values, h)


class _Derivative(RawFunction):
    @staticmethod
    def forward(ctx: Any, tiling: Tiling, matrix: Csr, by: int, *operands: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.tiling, ctx.matrix, ctx.by = tiling, matrix, by
        needed = ctx.needs_input_grad[3:]  # An operand is kept if another one needs a gradient.
        ctx.save_for_backward(*(o if any(needed[:i] + needed[i + 1 :]) else None for i, o in enumerate(operands)))
        g, values, h = operands
        matrix = matrix if values is matrix.values or by == 1 else matrix.with_values(values)
        with tiling.grid.run.phases("product"):
            if by == 1:
                return _entry_dots(tiling, matrix, g, h)
            return _product(tiling, matrix, h) if by == 0 else _transposed_product(tiling, matrix, g)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        operands = [grad if index == ctx.by else tensor for index, tensor in enumerate(ctx.saved_tensors)]
        if ctx.by != 1 and operands[1] is not None and not operands[1].requires_grad:
            operands[1] = ctx.matrix.values if ctx.matrix.values.data_ptr() == operands[1].data_ptr() else operands[1]
        grads = [
            _Derivative.apply(ctx.tiling, ctx.matrix, by, *operands[:by], None, *operands[by + 1 :]) if need else None
            for by, need in enumerate(ctx.needs_input_grad[3:])
        ]
        return None, None, None, *grads


def _tiled(tiling: Tiling, rows: Tensor) -> TiledRows:
    return TiledRows(tiling, rows, even_counts(rows.size(1), tiling.grid.z.size), tiling.grid.run.wire_dtype)


def _piece_products(tiling: Tiling, matrix: Csr, dense: Tensor, transposed: bool) -> PieceProducts:
    z = tiling.grid.z
    width = even_counts(dense.size(1), z.size)[z.rank]
    return PieceProducts(tiling, matrix, width, sum_dtype(dense.dtype), transposed)


def _product(tiling: Tiling, matrix: Csr, h: Tensor) -> Tensor:
    out = _tiled(tiling, tiling.offloader.empty((tiling.num_targets, h.size(1)), h.dtype))
    products = _piece_products(tiling, matrix, h, transposed=False)
    sources = passing_by(tiling, "Product", [_tiled(tiling, h)])
    for chunk in tiling.chunks:
        sums = out.sums_for(chunk)
        for piece, (columns,) in zip(chunk.pieces, sources, strict=False):
            products.add(sums, piece, columns.to(sums.dtype))
        out.write(chunk, sums)
        del sums
    next(sources, None)
    return out.result()


def _transposed_product(tiling: Tiling, matrix: Csr, g: Tensor) -> Tensor:
    """On the same tiles, so that the edges are never sorted by source as a whole."""
    offloader, grads = tiling.offloader, _tiled(tiling, g)
    products = _piece_products(tiling, matrix, g, transposed=True)
    out = _tiled(tiling, Paged(offloader.empty((tiling.num_sources, g.size(1)), g.dtype), offloader).zero_())
    for chunk in offloader.visits("Product", tiling.chunks, lambda chunk: chunk, ahead=False):
        columns = grads.of_targets(chunk).to(sum_dtype(g.dtype))
        for piece in chunk.pieces:
            sums = out.sums_for(piece)
            products.add(sums, piece, columns)
            out.add(piece, sums)
            del sums
        del columns
        offloader.release(grads.values)
    return out.result()


def _entry_dots(tiling: Tiling, matrix: Csr, g: Tensor, h: Tensor) -> Tensor:
    assert matrix.values is not None
    out, grads = torch.empty_like(matrix.values), _tiled(tiling, g)
    sources = passing_by(tiling, "Product", [_tiled(tiling, h)])
    for chunk in tiling.chunks:
        targets = grads.of_targets(chunk)
        for piece, (columns,) in zip(chunk.pieces, sources, strict=False):
            for tile, rows, part in loaded_tiles(tiling, piece.tiles, {}):
                out[tile.entries] = kernels.entry_dots(part.pattern, targets[rows], columns).to(out)
        tiling.offloader.release(grads.values)
    next(sources, None)
    return out
