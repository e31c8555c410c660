"""The fused tier's sum, mean or extreme over neighbours, as one op with nothing of size edges x features."""

import math
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_scalegnn.comm import Tier
from lightning_scalegnn.layers import rescale
from lightning_scalegnn.layers.edges import Edges
from lightning_scalegnn.ops.block import Block, Side
from lightning_scalegnn.ops.executor import Executor, Product
from lightning_scalegnn.ops.extremes import Extreme, extremes, of_block
from lightning_scalegnn.ops.spmm import local_product, multiply_overlapped, spread
from lightning_scalegnn.tensor import Layout, ShardedTensor, on_rows, share
from lightning_scalegnn.tensor.calls import Call
from lightning_scalegnn.tensor.deferred import (
    Expr,
    Linear,
    linear_rows,
    may_defer,
    rows_of,
    saving_for_writes,
    select,
)
from lightning_scalegnn.tensor.rules.fusion import can_defer, result_of, source_as
from lightning_scalegnn.utils.device import upload
from scalegnn_kernels import Csr, spmm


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
            expr = _LocalProduct(self._executor, local_product, self.block, source, dtype)
            return result_of(expr, self.targets, x.size(1), dtype, x.device)
        local = share(x, self.sources, node_dim)
        dtype = torch.promote_types(local.dtype, self.dtype or local.dtype)
        if (wide := _summed_in(local.dtype, dtype)) != local.dtype:
            local = local.to(wide)
        finish = self._executor.local_spmm(self.block)
        if finish is not None and local.ndim == 2 and self._defers(local):
            expr = _LocalProduct(self._executor, finish, self.block, spread(self.block, local), dtype)
            return result_of(expr, self.targets, local.size(1), dtype, local.device)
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

    @property
    def _executor(self) -> Executor:
        return self.targets.executor

    def trims(self, x: Tensor) -> bool:
        is_in_hops = self.targets.is_trimmed and self.sources.is_trimmed and not self.block.is_learnable
        return is_in_hops and can_defer(x) and getattr(x, "rows", None) is self.sources

    def _chunks(self, h: Tensor) -> list[int]:
        return self._executor.chunk_widths(self.block, self.sources.length, h)

    def _defers(self, h: Tensor) -> bool:
        return not self.block.is_learnable and may_defer() and (self.is_last or len(self._chunks(h)) == 1)

    def _multiply(self, rows: Tensor) -> Tensor:
        h = rows.reshape(len(rows), math.prod(rows.shape[1:])) if rows.ndim > 2 else rows
        out = self._executor.spmm(self.block, h, self._chunks(h))
        return out.view(len(out), *rows.shape[1:]) if rows.ndim > 2 else out


def _summed_in(rows: torch.dtype, result: torch.dtype) -> torch.dtype:
    """The dtype in which rows enter a product. In their own, a wider result would overflow or lose its digits."""
    return result if result == torch.float64 or rows == torch.float16 else rows


# On the whole graph every step asks for the same rows of the same matrix.
_LAST_TAKEN: "WeakKeyDictionary[Csr, tuple[Tensor, Block]]" = WeakKeyDictionary()


class _LocalProduct(Expr):
    """Only for a product that no transfer follows, since deferred work must not communicate."""

    def __init__(
        self, executor: Executor, finish: Product, block: Block, columns: Expr | Tensor, dtype: torch.dtype
    ) -> None:
        super().__init__(executor, columns)
        self.finish, self.block, self.dtype, self.shape = finish, block, dtype, (block.matrix.shape[0], self.width)

    def call_for(self, count: int) -> tuple[Call, list[int]]:
        block = self.block.first_rows(count)
        return Call(lambda columns: self.finish(block, columns).to(self.dtype), self.inputs), [block.matrix.num_cols]

    def then_linear(self, count: int, weight: Tensor, bias: Tensor | None) -> tuple[Call, list[int]] | None:
        """A·(X·V + c)·W is (A·X)·(V·W) + (A·1)·(c·W), which spares the outermost hop, the largest, a linear layer."""
        first = self.inputs[0]
        if not isinstance(first, Linear) or first.owner() is not None or first.value is not None or self.selections:
            return None
        source, block = first.inputs[0], self.block.first_rows(count)
        is_exact = weight.dtype == first.weight.dtype == self.dtype and weight.itemsize >= 4
        if not is_exact or first.records_grad != self.records_grad or block.matrix.num_cols < 2 * block.matrix.shape[0]:
            return None
        finish, phases = self.finish, self.phases

        def merged(columns: Tensor, inner: Tensor, shift: Tensor | None, outer: Tensor, bias: Tensor | None) -> Tensor:
            out = linear_rows(phases, finish(block, columns.to(inner.dtype)), outer @ inner, bias)
            if shift is None:
                return out
            return out.addmm(block.matrix.row_sums().to(out.dtype)[:, None], (outer @ shift)[None])

        return Call(merged, [source], (first.weight, first.bias, weight, bias)), [block.matrix.num_cols]

    def compute(self, indices: Tensor | None) -> Tensor:
        matrix, columns = self.block.matrix, rows_of(self.inputs[0], None)
        if indices is not None and not matrix.indptr.is_cpu:  # The host would have to wait for a smaller block's size.
            return self.phases.timed("product", spmm, matrix, columns, indices).to(self.dtype)
        return self.finish(self.block if indices is None else self._taken(indices), columns).to(self.dtype)

    def _taken(self, indices: Tensor) -> Block:
        block, matrix = self.block, self.block.matrix
        if _LAST_TAKEN.get(matrix, (None,))[0] is not indices:
            with self.executor.preparing():
                taken = matrix.take_rows(indices.to(matrix.device))
            targets = Side(block.targets.axis, [len(indices)], [len(indices)])
            _LAST_TAKEN[matrix] = indices, replace(block, matrix=taken, targets=targets, reaches=(), tilings={})
        return _LAST_TAKEN[matrix][1]


class _LocalExtremes(_LocalProduct):
    def then_linear(self, count: int, weight: Tensor, bias: Tensor | None) -> None:
        return None

    def compute(self, indices: Tensor | None) -> Tensor:
        return select(self.finish(self.block, rows_of(self.inputs[0], None)), indices)


def extremes_of(x: Tensor, node_dim: int, edges: Edges, which: Extreme, backwards: bool) -> Tensor:
    """For edges without weights."""
    edges.targets.grid.run.tiers_taken.add(Tier.FUSED)
    block = edges.block((False, backwards, None, False), lambda block: block.t() if backwards else block)
    sources, targets = (edges.targets, edges.sources) if backwards else (edges.sources, edges.targets)
    if isinstance(x, ShardedTensor) and node_dim == 0 and Operator(block, sources, targets, None, False).trims(x):
        finish = lambda block, columns: of_block(block.matrix, columns, which)  # noqa: E731
        expr = _LocalExtremes(targets.executor, finish, block, source_as(x, x.dtype), x.dtype)
        return result_of(expr, targets, x.size(1), x.dtype, x.device)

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
