"""Tier 1: a weighted sum or mean over neighbours, as one 3D product with nothing of size edges x features."""

import math
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_scalegnn.layers import rescale
from lightning_scalegnn.layers.edges import Edges
from lightning_scalegnn.ops.block import Block, Side
from lightning_scalegnn.ops.spmm import chunk_widths, local_product, multiply, multiply_overlapped, spread
from lightning_scalegnn.paging import streaming
from lightning_scalegnn.tensor.deferred import Expr, may_defer, rows_of
from lightning_scalegnn.tensor.layout import Layout
from lightning_scalegnn.tensor.redistribute import on_rows, share
from lightning_scalegnn.tensor.rules.fusion import result_of
from lightning_scalegnn.tensor.sharded import ShardedTensor
from scalegnn_kernels import Csr


class Normalisation(NamedTuple):
    """What `gcn_norm` does."""

    loop_weight: float | None  # `None` adds no loops
    keeps_loops: bool  # an existing loop keeps its weight (`edge_index`), or has `loop_weight` added (`adj_t`)


class Operator(NamedTuple):
    """A matrix from the rows of `sources` to those of `targets`.

    It stands in for `edge_index` in a layer's own `forward`: being no tensor, it is not normalised there again.
    """

    block: Block
    sources: Layout
    targets: Layout
    dtype: torch.dtype | None  # of the weights, which PyG's messages would be promoted to
    is_last: bool  # The module's last layer may be needed for a few rows only, so it defers what it can.

    def __call__(self, x: Tensor, node_dim: int = 0) -> Tensor:
        local = share(x, self.sources, node_dim)
        dtype = torch.promote_types(local.dtype, self.dtype or local.dtype)
        if dtype == torch.float64:
            local = local.double()
        if local.ndim == 2 and self._defers(local):
            expr = _LocalProduct(self.block, spread(self.block, local), dtype)
            return result_of(expr, self.targets, local.size(1), dtype, local.device)
        return ShardedTensor(on_rows(self._multiply, local, node_dim).to(dtype), self.targets, node_dim)

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        """A·X·Wᵀ for a matrix X, with the sparse product on the narrower side of the weight."""
        if len(weight) < x.size(1):
            return self(F.linear(x, weight))
        is_plain = x.dtype == weight.dtype == (self.dtype or x.dtype) and not torch.is_autocast_enabled(x.device.type)
        if is_plain and not self.is_last and len(widths := self._chunks(x)) > 1:
            local, weight = share(x, self.sources, 0), share(weight, self.sources, None)
            return ShardedTensor(multiply_overlapped(self.block, local, widths, weight), self.targets)
        return F.linear(self(x), weight)

    def _chunks(self, h: Tensor) -> list[int]:
        return chunk_widths(self.block, self.sources.length, h)

    def _defers(self, h: Tensor) -> bool:
        """Only where no transfer follows the local product, since deferred work must not communicate."""
        grid = self.block.grid  # Offloaded sources travel piece by piece, during the product.
        ends_here = (self.block.targets.axis.size * grid.z.size if grid.offloader is None else grid.replica.size) == 1
        return ends_here and not self.block.is_learnable and may_defer() and (self.is_last or len(self._chunks(h)) == 1)

    def _multiply(self, rows: Tensor) -> Tensor:
        h = rows.reshape(len(rows), math.prod(rows.shape[1:])) if rows.ndim > 2 else rows
        widths = self._chunks(h)
        out = multiply_overlapped(self.block, h, widths) if len(widths) > 1 else multiply(self.block, h)
        return out.view(len(out), *rows.shape[1:]) if rows.ndim > 2 else out


# On the whole graph every step asks for the same rows of the same matrix.
_LAST_TAKEN: "WeakKeyDictionary[Csr, tuple[Tensor, Block]]" = WeakKeyDictionary()


class _LocalProduct(Expr):
    def __init__(self, block: Block, columns: Tensor, dtype: torch.dtype) -> None:
        super().__init__(block.grid, columns)
        self.block, self.dtype = block, dtype

    def compute(self, indices: Tensor | None) -> Tensor:
        block, columns = self.block if indices is None else self._taken(indices), rows_of(self.inputs[0], None)
        out = local_product(block, columns) if block.grid.offloader is None else multiply(block, columns)
        return out.to(self.dtype)

    def _taken(self, indices: Tensor) -> Block:
        block, matrix = self.block, self.block.matrix
        if _LAST_TAKEN.get(matrix, (None,))[0] is not indices:
            with streaming(block.grid.offloader):
                taken = matrix.take_rows(indices.to(matrix.device))
            targets = Side(block.targets.axis, [len(indices)], [len(indices)])
            _LAST_TAKEN[matrix] = indices, replace(block, matrix=taken, targets=targets, tilings={})
        return _LAST_TAKEN[matrix][1]


def operator(
    layer: str,
    edges: Edges,
    dtype: torch.dtype,
    *,
    mean: bool = False,
    backwards: bool = False,
    normalisation: Normalisation | None = None,
    is_last: bool = False,
) -> Operator:
    """The matrix that a layer applies.

    Args:
        layer: The layer's name, for messages.
        dtype: Of the features.
        backwards: Whether messages flow from targets to sources.
    """
    factor = None if mean else rescale.edge_factor(edges.targets)
    if factor is not None and not edges.are_the_graphs and (edges.weight is not None or normalisation):
        raise rescale.refuse(
            layer, "its edges or their weights are computed, so their values on the whole graph are unknown"
        )
    if factor is not None and edges.sources is not edges.targets:
        raise rescale.refuse(layer, "its sources and targets are different sets of rows")
    if factor is None and not (mean or normalisation) and (edges.weight is None or edges.weight_name):
        rescale.warn_of_plain_sums(layer, edges.targets)
    exact = dtype == torch.float64

    def finish(block: Block) -> Block:
        block = block.t() if backwards else block
        if exact:
            values = block.matrix.values
            block = block.with_values(
                torch.ones(block.matrix.nnz, dtype=dtype, device=block.matrix.device)
                if values is None
                else values.double()
            )
        if normalisation is not None:
            if normalisation.loop_weight is not None:
                block = block.with_loops(normalisation.loop_weight, normalisation.keeps_loops)
            whole = factor is not None
            block = block.normalised(
                rescale.whole_graph_degrees(edges, backwards).to(block.matrix.device, non_blocking=True)
                + block.loop_weights()
                if whole
                else block.degrees()
            )
        if factor is not None:
            block = block.rescaled(factor)
        return block.averaging() if mean else block

    block = edges.block((mean, backwards, normalisation, exact), finish)
    ends = (edges.targets, edges.sources) if backwards else (edges.sources, edges.targets)
    weights = edges.weight.dtype if edges.weight is not None else dtype if normalisation else None
    return Operator(block, *ends, weights, is_last)
