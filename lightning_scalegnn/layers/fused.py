"""The fused tier's sum, mean or extreme over neighbours, as one op with nothing of size edges x features."""

import math
from collections.abc import Hashable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_scalegnn.comm import Tier
from lightning_scalegnn.layers import rescale
from lightning_scalegnn.layers.edges import Edges
from lightning_scalegnn.lazy import Node, known, may_defer, ops, saving_for_writes
from lightning_scalegnn.lazy.graph import Op
from lightning_scalegnn.ops.block import Block
from lightning_scalegnn.ops.extremes import Extreme, extremes
from lightning_scalegnn.ops.spmm import multiply_overlapped, spread
from lightning_scalegnn.tensor import Layout, ShardedTensor, on_rows, share
from lightning_scalegnn.tensor.recording import can_defer, source_as
from lightning_scalegnn.utils.device import upload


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
        if self.trims(x) and node_dim == 0:
            assert isinstance(x, ShardedTensor)
            dtype = torch.promote_types(x.dtype, self.dtype or x.dtype)
            source = source_as(x, _summed_in(x.dtype, dtype))
            return self.recorded(ops.PRODUCT, dtype, source, dtype, x.device)
        local = share(x, self.sources, node_dim)
        dtype = torch.promote_types(local.dtype, self.dtype or local.dtype)
        if (wide := _summed_in(local.dtype, dtype)) != local.dtype:
            local = local.to(wide)
        executor = self.targets.executor
        if executor.local_spmm(self.block) is not None and local.ndim == 2 and self._defers(local):
            return self.recorded(ops.PRODUCT, dtype, known(executor, spread(self.block, local)), dtype, local.device)
        return ShardedTensor(on_rows(self._multiply, local, node_dim).to(dtype), self.targets, node_dim)

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        """A·X·Wᵀ for a matrix X, with the sparse product on the narrower side of the weight."""
        is_narrower = len(weight) < x.size(1) and not self.trims(x)  # Trimmed, the targets are far fewer.
        if is_narrower or self.dtype == torch.float64 != weight.dtype:  # The sums would be too wide for it.
            return self(F.linear(x, weight))
        is_plain = x.dtype == weight.dtype == (self.dtype or x.dtype) and not torch.is_autocast_enabled(x.device.type)
        if is_plain and not self.is_last and len(widths := self._chunks(x)) > 1:
            local, weight = share(x, self.sources, 0), share(weight, self.sources, None)
            return ShardedTensor(multiply_overlapped(self.block, local, widths, weight), self.targets)
        return F.linear(self(x), weight)

    def recorded(self, op: Op, attrs: Hashable, source: Node, dtype: torch.dtype, device: torch.device) -> Tensor:
        """The result of an op on the block, which no transfer follows."""
        node = Node(op, attrs, (source,), (self.block,), dtype)
        node.count = self.block.matrix.shape[0]
        return ShardedTensor.recorded(node, self.targets, device)

    def trims(self, x: Tensor) -> bool:
        is_in_hops = self.targets.is_trimmed and self.sources.is_trimmed and not self.block.is_learnable
        return is_in_hops and can_defer(x) and getattr(x, "rows", None) is self.sources

    def _chunks(self, h: Tensor) -> list[int]:
        return self.targets.executor.chunk_widths(self.block, self.sources.length, h)

    def _defers(self, h: Tensor) -> bool:
        return not self.block.is_learnable and may_defer() and (self.is_last or len(self._chunks(h)) == 1)

    def _multiply(self, rows: Tensor) -> Tensor:
        h = rows.reshape(len(rows), math.prod(rows.shape[1:])) if rows.ndim > 2 else rows
        out = self.targets.executor.spmm(self.block, h, self._chunks(h))
        return out.view(len(out), *rows.shape[1:]) if rows.ndim > 2 else out


def _summed_in(rows: torch.dtype, result: torch.dtype) -> torch.dtype:
    """The dtype in which rows enter a product. In their own, a wider result would overflow or lose its digits."""
    return result if result == torch.float64 or rows == torch.float16 else rows


def extremes_of(x: Tensor, node_dim: int, edges: Edges, which: Extreme, backwards: bool) -> Tensor:
    """For edges without weights."""
    edges.targets.grid.run.tiers_taken.add(Tier.FUSED)
    block = edges.block((False, backwards, None, False), lambda block: block.t() if backwards else block)
    sources, targets = (edges.targets, edges.sources) if backwards else (edges.sources, edges.targets)
    matrix = Operator(block, sources, targets, None, False)
    if isinstance(x, ShardedTensor) and node_dim == 0 and matrix.trims(x):
        return matrix.recorded(ops.EXTREMES, which, source_as(x, x.dtype), x.dtype, x.device)

    def on_block(rows: Tensor) -> Tensor:
        out = extremes(block, rows.reshape(len(rows), math.prod(rows.shape[1:])), which)
        return out.view(len(out), *rows.shape[1:]) if rows.ndim > 2 else out

    local = share(x, sources, node_dim)
    with saving_for_writes():  # PyG keeps a copy of the rows for each edge, so `x` may be written to.
        return ShardedTensor(on_rows(on_block, local, node_dim), targets, node_dim)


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
    edges.targets.grid.run.tiers_taken.add(Tier.FUSED)
    is_double = dtype == torch.float64

    def finish(block: Block) -> Block:
        block = block.t() if backwards else block
        matrix = block.matrix
        if is_double and matrix.values is None:
            block = block.with_values(torch.ones(matrix.nnz, dtype=dtype, device=matrix.device))
        elif is_double and matrix.values is not None:
            block = block.with_values(matrix.values.double())
        if normalisation is not None and factor is None:
            block = block.gcn_normalised(*normalisation)
        elif normalisation is not None:
            if normalisation.loop_weight is not None:
                block = block.with_loops(normalisation.loop_weight, normalisation.keeps_loops)
            degrees = upload(rescale.whole_graph_degrees(edges, backwards), matrix.device)
            block = block.normalised(degrees + block.loop_weights())
        if factor is not None:
            block = block.rescaled(factor)
        return block.averaging() if mean else block

    block = edges.block((mean, backwards, normalisation, is_double), finish)
    ends = (edges.targets, edges.sources) if backwards else (edges.sources, edges.targets)
    if edges.weight is not None:
        return Operator(block, *ends, edges.weight.dtype, is_last)
    return Operator(block, *ends, dtype if normalisation else None, is_last)
