"""Tier 1: a weighted sum or mean over neighbours, as one 3D product with nothing of size edges x features."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_scalegnn.graph.block import Block
from lightning_scalegnn.layers import rescale
from lightning_scalegnn.layers.edges import Edges
from lightning_scalegnn.layers.product import multiply
from lightning_scalegnn.tensor.layout import Layout
from lightning_scalegnn.tensor.moves import on_rows, share
from lightning_scalegnn.tensor.sharded import ShardedTensor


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

    def __call__(self, x: Tensor, node_dim: int = 0) -> ShardedTensor:
        def product(rows: Tensor) -> Tensor:
            out = multiply(self.block, rows.reshape(len(rows), math.prod(rows.shape[1:])))
            return out if rows.ndim == 2 else out.view(len(out), *rows.shape[1:])

        local = share(x, self.sources, node_dim)
        if self.dtype == torch.float64:
            local = local.double()
        out = on_rows(product, local, node_dim)
        return ShardedTensor(out.to(torch.promote_types(out.dtype, self.dtype or out.dtype)), self.targets, node_dim)


def operator(
    layer: str,
    edges: Edges,
    dtype: torch.dtype,
    *,
    mean: bool = False,
    backwards: bool = False,
    normalisation: Normalisation | None = None,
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
                rescale.whole_graph_degrees(edges, backwards) + block.loop_weights() if whole else block.degrees()
            )
        if factor is not None:
            block = block.rescaled(factor)
        return block.averaging() if mean else block

    block = edges.block((mean, backwards, normalisation, exact), finish)
    ends = (edges.targets, edges.sources) if backwards else (edges.sources, edges.targets)
    return Operator(block, *ends, edges.weight.dtype if edges.weight is not None else dtype if normalisation else None)
