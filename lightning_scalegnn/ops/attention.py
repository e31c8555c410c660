"""Sparse attention on the 3D grid. All of it is collective: every rank calls it, even with no rows, edges or heads.

- z splits the heads: an all-to-all turns a rank's whole rows into some heads of its fibre's rows, and back.
- x splits the targets: the keys and values of the block's sources are gathered.
- y splits the sources: the queries are gathered, and the ranks' partial softmaxes merged.

Backward gathers again, so between the two passes a rank keeps no more than its share.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_scalegnn.comm import Finish, collectives, even_counts
from lightning_scalegnn.ops.block import Block, Side
from scalegnn_kernels import attention as kernels
from scalegnn_kernels.attention import Attended, Grads, Operands, Settings, Upstream
from scalegnn_kernels.attention.reference import softmax_by_row


def attend(block: Block, operands: Operands, settings: Settings) -> tuple[Tensor, Tensor | None]:
    """Takes all heads of this rank's rows, and the edge features and dropout keys of the block's entries.

    Returns:
        The result for this rank's targets, `[num_targets / P, heads, channels]`; and if asked for, the scores of the
        block's entries, which are zero for the heads of other ranks.
    """
    grid, (query, key, value, att, edge, projection) = block.grid, operands
    counts = even_counts(query.size(1), grid.z.size)
    first, last = sum(counts[: grid.z.rank]), sum(counts[: grid.z.rank + 1])

    def own_heads(rows: Tensor, side: Side) -> Tensor:
        if grid.replica.size > 1 and rows.size(2) > 1:  # One number a head is a score, which bf16 would blur.
            rows = rows.to(grid.run.wire_dtype or rows.dtype)
        return rows if grid.z.size == 1 else collectives.linear_map(rows, *_across_z(block, side, counts))

    queries, keys = own_heads(query, block.targets), own_heads(key, block.sources)
    values = None if value is None else own_heads(value, block.sources)
    att, projection = (None if weights is None else weights[first:last] for weights in (att, projection))
    own = Operands(queries, keys, values, att, edge, projection)
    out, _, scores = kernels.attend_by(_OnGrid(block, settings._replace(first_head=first)), own)
    if grid.z.size > 1:
        out = collectives.linear_map(out, *reversed(_across_z(block, block.targets, counts)))
    return out, None if scores is None else F.pad(scores, (first, query.size(1) - last))


def _across_z(block: Block, side: Side, counts: list[int]) -> tuple[collectives.Map, collectives.Map]:
    """From all heads of this rank's rows to its heads of the fibre's rows; and the way back, which is the adjoint."""

    def move(start: Callable[[Tensor, list[int], list[int]], Finish], heads: int, operand: Tensor) -> Tensor:
        moved = start(operand.flatten(1), side.fibre, [count * operand.size(2) for count in counts])()
        return moved.view(len(moved), heads, operand.size(2))

    z = block.grid.z
    return (
        lambda rows: move(z.start_rows_to_columns, counts[z.rank], rows),
        lambda columns: move(z.start_columns_to_rows, sum(counts), columns),
    )


class _OnGrid(NamedTuple):
    """The operands and the result have the rows of the fibres."""

    block: Block
    settings: Settings

    def forward(self, operands: Operands) -> Attended:
        block = self.block
        operands = _moved(Side.gather, block, operands)
        with block.grid.run.phases("attention"):
            partial = kernels.attend(block.matrix, operands, self.settings)
        return partial if block.targets.axis.size == 1 else merged(block.targets, partial)

    def backward(self, operands: Operands, out: Tensor, lse: Tensor, grads: Grads) -> Operands:
        block, phases = self.block, self.block.grid.run.phases
        with phases("attention"):
            delta = kernels.row_deltas(grads.out, out)
        gather = block.targets.gather
        upstream = Upstream(gather(grads.out), gather(lse), gather(delta), grads.scores)
        operands = _moved(Side.gather, block, operands)
        with phases("attention"):
            gradients = kernels.attend_backward(block.matrix, operands, self.settings, upstream)
        del operands, upstream  # The sums below need as much room again.
        return _moved(Side.reduce, block, gradients)

    def differentiable(self, operands: Operands) -> Attended:
        return self.forward(operands)


def merged(targets: Side, partial: Attended) -> Attended:
    """A target's owner works out which share of the softmax each rank holds, and sums their results in those shares."""
    axis, size = targets.axis, sum(targets.fibre)
    if targets.served is None:
        rows, counts = torch.arange(size, device=partial.lse.device).repeat(axis.size), [size] * axis.size
    else:
        rows, counts = targets.served
    parts = collectives.all_to_all(partial.lse, axis, targets.counts, counts)
    shares, lse = softmax_by_row(parts, rows, size)
    shares = collectives.all_to_all(shares, axis, counts, targets.counts)[..., None]
    out = (partial.out * shares).to(partial.out.dtype) if partial.out.requires_grad else partial.out.mul_(shares)
    return Attended(targets.reduce(out), lse, partial.scores)


def _moved(move: Callable[[Side, Tensor], Tensor], block: Block, operands: Operands) -> Operands:
    query, key = move(block.targets, operands.query), move(block.sources, operands.key)
    value = None if operands.value is None else move(block.sources, operands.value)
    return operands._replace(query=query, key=key, value=value)
