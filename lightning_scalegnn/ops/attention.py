"""Sparse attention on the 3D grid. All of it is collective: every rank calls it, even with no rows, edges or heads.

- z splits the heads: an all-to-all turns a rank's whole rows into some heads of its fibre's rows, and back.
- x splits the targets: the keys and values of the block's sources are gathered.
- y splits the sources: the queries are gathered, and the ranks' partial softmaxes merged.

Backward gathers again, so between the two passes a rank keeps no more than its share.
"""

from collections.abc import Callable, Generator, Sequence
from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_scalegnn.comm import Finish, collectives, even_bounds, even_counts
from lightning_scalegnn.ops.block import Block, Side
from lightning_scalegnn.ops.exchange import interleave
from scalegnn_kernels import attention as kernels
from scalegnn_kernels.attention import Attended, Grads, Operands, Settings, Upstream
from scalegnn_kernels.attention.reference import softmax_by_row


def attend(block: Block, operands: Operands, settings: Settings, chunks: int = 1) -> tuple[Tensor, Tensor | None]:
    """Takes all heads of this rank's rows, and the edge features and dropout keys of the block's entries.

    Args:
        chunks: Into how many to cut this rank's heads, so that transfers can hide behind the work.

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
    out, _, scores = kernels.attend_by(_OnGrid(block, settings._replace(first_head=first), chunks), own)
    if grid.z.size > 1:
        out = collectives.linear_map(out, *reversed(_across_z(block, block.targets, counts)))
    return out, None if scores is None else F.pad(scores, (first, query.size(1) - last))


def joined_heads(concat: bool, dtype: torch.dtype, sums: Tensor) -> Tensor:
    """A layer's rows, from the sums of each head."""
    return (sums.flatten(1) if concat else sums.mean(1)).to(dtype)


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
    """The operands and the result have the rows of the fibres. One chunk of heads travels while another is computed."""

    block: Block
    settings: Settings
    chunks: int

    def forward(self, operands: Operands) -> Attended:
        parts = interleave([self._forward(operands, heads) for heads in self._heads(operands)])
        return Attended._make(_joined(pieces, 1) for pieces in zip(*parts, strict=True))

    def backward(self, operands: Operands, out: Tensor, lse: Tensor, grads: Grads) -> Operands:
        with self.block.grid.run.phases("attention"):
            upstream = Upstream(grads.out, lse, kernels.row_deltas(grads.out, out), grads.scores)
        parts = interleave([self._backward(operands, upstream, heads) for heads in self._heads(operands)])
        query, key, value, att, edges, projection = zip(*parts, strict=True)
        edge = None if edges[0] is None else reduce(torch.add, edges)
        return Operands(
            _joined(query, 1), _joined(key, 1), _joined(value, 1), _joined(att, 0), edge, _joined(projection, 0)
        )

    def differentiable(self, operands: Operands) -> Attended:
        (query, key, value, *_), targets, sources = operands, self.block.targets, self.block.sources
        value = None if value is None else sources.gather(value)
        operands = operands._replace(query=targets.gather(query), key=sources.gather(key), value=value)
        partial = kernels.attend(self.block.matrix, operands, self.settings)
        return partial if targets.axis.size == 1 else merged(targets, partial)

    def _heads(self, operands: Operands) -> list[slice]:
        heads = operands.query.size(1)
        return [slice(*ends) for ends in pairwise(even_bounds(heads, max(1, min(self.chunks, heads))))]

    def _forward(self, operands: Operands, heads: slice) -> Generator[None, None, Attended]:
        block, (own, settings) = self.block, self._of_heads(operands, heads)
        of_targets, of_sources = self._start_gather(block.targets, own[:1]), self._start_gather(block.sources, own[1:3])
        yield
        with block.grid.run.phases("attention"):
            partial = kernels.attend(block.matrix, Operands._make([*of_targets(), *of_sources(), *own[3:]]), settings)
        del of_targets, of_sources
        if block.targets.axis.size == 1:
            return partial
        out, lse, scores = _weighted(block.targets, partial)
        summed = block.targets.start_reduce(out, out.dtype)
        yield
        return Attended(summed(), lse, scores)

    def _backward(self, operands: Operands, upstream: Upstream, heads: slice) -> Generator[None, None, Operands]:
        block, (own, settings) = self.block, self._of_heads(operands, heads)
        *of_rows, of_scores = (None if tensor is None else tensor[:, heads] for tensor in upstream)
        of_targets = self._start_gather(block.targets, [own.query, *of_rows])
        of_sources = self._start_gather(block.sources, own[1:3])
        yield
        query, *of_rows = of_targets()
        gathered = Operands._make([query, *of_sources(), *own[3:]])
        with block.grid.run.phases("attention"):
            gradients = kernels.attend_backward(block.matrix, gathered, settings, Upstream._make([*of_rows, of_scores]))
        del query, of_rows, gathered, of_targets, of_sources  # The sums below need as much room again.
        of_targets = self._start_reduce(block.targets, gradients[:1])
        of_sources = self._start_reduce(block.sources, gradients[1:3])
        yield
        return Operands._make([*of_targets(), *of_sources(), *gradients[3:]])

    def _of_heads(self, operands: Operands, heads: slice) -> tuple[Operands, Settings]:
        if heads == slice(0, operands.query.size(1)):
            return operands, self.settings
        tables = (None if table is None else table[:, heads] for table in operands[:3])
        att, projection = (
            None if weights is None else weights[heads] for weights in (operands.att, operands.projection)
        )
        settings = self.settings._replace(first_head=self.settings.first_head + heads.start)
        return Operands._make([*tables, att, operands.edge, projection]), settings

    def _start_gather(self, side: Side, tensors: Sequence[Any]) -> Callable[[], list[Any]]:
        return _together(side, side.start_gather, tensors, self.block.grid.replica.shares_memory)

    def _start_reduce(self, side: Side, tensors: Sequence[Any]) -> Callable[[], list[Any]]:
        start = lambda rows: side.start_reduce(rows, rows.dtype)  # noqa: E731
        return _together(side, start, tensors, self.block.grid.replica.shares_memory)


def _together(
    side: Side, start: Callable[[Tensor], Finish], tensors: Sequence[Any], is_copy: bool
) -> Callable[[], list[Any]]:
    """Start one transfer for all tensors of a dtype. Where a transfer `is_copy`, packing them would cost more."""
    if side.axis.size == 1:
        return lambda: list(tensors)
    parcels: dict[object, list[int]] = {}
    for number, tensor in enumerate(tensors):
        if tensor is not None:
            parcels.setdefault(number if is_copy else tensor.dtype, []).append(number)
    shapes = [None if tensor is None else tensor.shape[1:] for tensor in tensors]
    started = [start(_joined([tensors[number].flatten(1) for number in numbers], 1)) for numbers in parcels.values()]

    def finish() -> list[Any]:
        out: list[Any] = list(shapes)
        for numbers, wait in zip(parcels.values(), started, strict=True):
            for number, columns in zip(
                numbers, wait().split([out[number].numel() for number in numbers], 1), strict=True
            ):
                out[number] = columns.view(len(columns), *out[number])
        return out

    return finish


def _joined(pieces: Sequence[Any], dim: int) -> Any:
    return pieces[0] if len(pieces) == 1 or pieces[0] is None else torch.cat(list(pieces), dim)


def merged(targets: Side, partial: Attended) -> Attended:
    """The whole softmax's results, for the fibre's rows."""
    out, lse, scores = _weighted(targets, partial)
    return Attended(targets.reduce(out), lse, scores)


def _weighted(targets: Side, partial: Attended) -> Attended:
    """A target's owner works out which share of the softmax each rank holds. The results in those shares add up."""
    axis, size = targets.axis, sum(targets.fibre)
    if targets.served is None:
        rows, counts = torch.arange(size, device=partial.lse.device).repeat(axis.size), [size] * axis.size
    else:
        rows, counts = targets.served
    parts = collectives.all_to_all(partial.lse, axis, targets.counts, counts)
    shares, lse = softmax_by_row(parts, rows, size)
    shares = collectives.all_to_all(shares, axis, counts, targets.counts)[..., None]
    out = (partial.out * shares).to(partial.out.dtype) if partial.out.requires_grad else partial.out.mul_(shares)
    return Attended(out, lse, partial.scores)
