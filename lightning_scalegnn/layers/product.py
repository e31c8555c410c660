"""The 3D product A·H."""

from torch import Tensor

from lightning_scalegnn.comm import collectives
from lightning_scalegnn.comm.grid import even_counts
from lightning_scalegnn.graph.block import Block
from scalegnn_kernels import spmm


def multiply(block: Block, h: Tensor) -> Tensor:
    """Sum each target's weighted source features.

    Collective over the replica: every rank calls it, even with no rows or edges. Each step is differentiable, and
    backward runs the same five steps with the block transposed and x and y exchanged.

    Args:
        block: This rank's adjacency, `[num_targets / x, num_sources / y]`.
        h: This rank's source rows, `[num_sources / P, channels]`. Shards may be uneven.

    Returns:
        The sums for this rank's targets, `[num_targets / P, channels]`.
    """
    widths = even_counts(h.size(1), block.z.size)
    h = collectives.rows_to_columns(h, block.z, block.sources.fibre, widths)
    h = block.sources.gather(h)
    h = spmm(block.matrix, h)
    h = block.targets.reduce(h)
    return collectives.columns_to_rows(h, block.z, block.targets.fibre, widths)
