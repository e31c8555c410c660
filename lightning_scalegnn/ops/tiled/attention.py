"""Sparse attention, tile by tile. All of it is collective over the replica.

A chunk's partial softmaxes are merged by their log-sum-exps. Backward computes the scores again, since keeping them
would move a number for each edge and head.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_scalegnn.comm import even_counts, sum_dtype
from lightning_scalegnn.ops import attention as in_memory
from lightning_scalegnn.ops.block import Block
from lightning_scalegnn.ops.tiled.rows import TiledRows, passing_by
from lightning_scalegnn.ops.tiled.tiling import Piece, Tile, Tiling
from lightning_scalegnn.paging import Paged, backing, loaded, paged
from scalegnn_kernels import Csr
from scalegnn_kernels import attention as kernels
from scalegnn_kernels.attention import Attended, Grads, Operands, Settings, Upstream
from scalegnn_kernels.attention.reference import LOWEST


def attend(block: Block, operands: Operands, settings: Settings) -> tuple[Tensor, Tensor | None]:
    """As in memory."""
    query, key, value, att, edge, projection = operands
    value = None if value is None else value.contiguous()
    operands = Operands(query.contiguous(), key.contiguous(), value, loaded(att), edge, loaded(projection))
    out, _, scores = kernels.attend_by(_InTiles(block, settings), operands)
    return out, scores


class _InTiles(NamedTuple):
    block: Block
    settings: Settings

    def forward(self, operands: Operands) -> Attended:
        with self._working():
            return _Pass(self.block, operands, self.settings).forward()

    def backward(self, operands: Operands, out: Tensor, lse: Tensor, grads: Grads) -> Operands:
        with self._working():
            return _Pass(self.block, operands, self.settings).backward(out, lse, grads.out, grads.scores)

    def differentiable(self, operands: Operands) -> list[Tensor | None]:
        """It runs in memory."""
        grid, settings = self.block.grid, self.settings
        block = replace(self.block, matrix=self.block.matrix.to(grid.device))
        if settings.keys is not None:
            settings = settings._replace(keys=loaded(settings.keys).to(grid.device))
        out, scores = in_memory.attend(block, Operands._make(map(loaded, operands)), settings)
        return [paged(out, grid.offloader), None, None if scores is None else paged(scores, grid.offloader)]

    @contextmanager
    def _working(self) -> Iterator[None]:
        grid = self.block.grid
        assert grid.offloader is not None
        with grid.run.phases("attention"):
            yield
        grid.offloader.make_room()


class _Pass:
    def __init__(self, block: Block, operands: Operands, settings: Settings) -> None:
        query, key, value, att, edge, projection = self.operands = Operands._make(map(backing, operands))
        self.block, self.heads, self.dtype = block, query.size(1), sum_dtype(operands.messages.dtype)
        self.counts = even_counts(self.heads, block.grid.z.size)
        self.own = slice(sum(self.counts[: block.grid.z.rank]), sum(self.counts[: block.grid.z.rank + 1]))
        self.settings = settings._replace(first_head=self.own.start)
        self.att, self.projection = (None if weights is None else weights[self.own] for weights in (att, projection))
        self.sources = [key] if value is None else [key, value]
        # Backward holds a row, its gradient, and a tile's part of that.
        widest = max(query.size(2) + operands.messages.size(2), sum(operand.size(2) for operand in self.sources))
        per_entry = 8 * (self.heads + (0 if edge is None else edge.size(1)))
        self.tiling = Tiling.of(block, 3 * self.heads * widest * self.dtype.itemsize, per_entry)
        self.offloader = self.tiling.offloader
        self.offloader.make_room()

    def forward(self) -> Attended:
        tiling, offloader, messages = self.tiling, self.offloader, self.operands.messages
        query = self._tiled(self.operands.query)
        out, lse = self._new(tiling.num_targets, messages.size(2), messages.dtype), self._new(tiling.num_targets, 1)
        scores = self._per_entry(self.own.stop - self.own.start) if self.settings.with_scores else None
        sources = passing_by(tiling, "Attention", [self._tiled(operand) for operand in self.sources])
        for chunk in tiling.chunks:
            queries = self._by_head(query.of_targets(chunk), self.operands.query)
            sums = queries.new_zeros((*queries.shape[:2], messages.size(2)), dtype=self.dtype)
            totals = sums.new_full(sums.shape[:2], LOWEST)
            for piece, columns in zip(chunk.pieces, sources, strict=False):
                for tile, rows, matrix, operands, settings in self._tiles(piece, queries, columns):
                    part, before = kernels.attend(matrix, operands, settings), totals.index_select(0, rows)
                    after = torch.logaddexp(before, part.lse)
                    share = (part.lse - after).exp_()[..., None]
                    sums.index_copy_(0, rows, sums.index_select(0, rows).lerp_(part.out.to(self.dtype), share))
                    totals.index_copy_(0, rows, after)
                    if scores is not None and part.scores is not None:
                        offloader.put(scores, tile.entries, part.scores)
            if chunk.side.axis.size > 1:
                sums, totals, _ = in_memory.merged(chunk.side, Attended(sums, totals, None))
            out.write(chunk, sums.flatten(1), is_summed=True)
            lse.write(chunk, totals, is_summed=True)
            offloader.release(query.values)
        next(sources, None)
        if scores is not None:  # They are zero for the heads of other ranks.
            others = self.own.start, self.heads - self.own.stop
            scores = paged(F.pad(loaded(Paged(scores, offloader)), others), offloader)
        return Attended(self._shaped(out, messages), lse.result(), scores)

    def backward(self, out: Tensor, lse: Tensor, grad: Tensor, grad_scores: Tensor | None) -> Operands:
        tiling, offloader, (query, _, _, att, edge, projection) = self.tiling, self.offloader, self.operands
        targets = [self._tiled(operand) for operand in (query, grad.contiguous(), out, lse[..., None])]
        grad_query = self._new(tiling.num_targets, query.size(2), query.dtype)
        grad_sources = [self._new(tiling.num_sources, rows.size(2), rows.dtype, zero=True) for rows in self.sources]
        grad_att = None if att is None else torch.zeros_like(att, dtype=self.dtype)
        grad_projection = None if projection is None else torch.zeros_like(projection, dtype=self.dtype)
        grad_edge = None if edge is None else self._per_entry(edge.size(1), edge.dtype)
        sources = passing_by(tiling, "Attention", [self._tiled(operand) for operand in self.sources])
        for chunk in tiling.chunks:
            queries, grads, outs, totals = (
                self._by_head(operand.of_targets(chunk), like)
                for operand, like in zip(targets, (query, out, out, lse[..., None]), strict=True)
            )
            of_rows = grads, totals[..., 0], kernels.row_deltas(grads, outs) if grads.numel() else totals[..., 0]
            del outs
            offloader.release(targets[2].values)
            for_queries = torch.zeros_like(queries, dtype=self.dtype)
            for piece, columns in zip(chunk.pieces, sources, strict=False):
                for_sources = [torch.zeros_like(operand, dtype=self.dtype) for operand in columns]
                for tile, rows, matrix, operands, settings in self._tiles(piece, queries, columns):
                    of_scores = self._of_entries(grad_scores, tile)
                    of_scores = None if of_scores is None else of_scores[:, self.own]
                    upstream = Upstream._make([*(operand.index_select(0, rows) for operand in of_rows), of_scores])
                    found: Any = kernels.attend_backward(matrix, operands, settings, upstream)
                    for_queries.index_add_(0, rows, found.query.to(self.dtype))
                    for total, part in zip(for_sources, (found.key, found.value), strict=False):
                        total += part.flatten(1)
                    for weights, part in ((grad_att, found.att), (grad_projection, found.projection)):
                        if weights is not None:
                            weights[self.own] += part
                    if grad_edge is not None:
                        offloader.put(grad_edge, tile.entries, found.edge)
                for operand, total in zip(grad_sources, for_sources, strict=True):
                    operand.add(piece, total)
            grad_query.write(chunk, for_queries.flatten(1))
            offloader.release(*(operand.values for operand in targets))
        next(sources, None)
        key, value = _key_and_value([*map(self._shaped, grad_sources, self.sources)])
        of_edges = None if grad_edge is None else Paged(grad_edge, offloader)
        return Operands(self._shaped(grad_query, query), key, value, grad_att, of_edges, grad_projection)

    def _tiles(
        self, piece: Piece, queries: Tensor, columns: list[Tensor]
    ) -> Iterator[tuple[Tile, Tensor, Csr, Operands, Settings]]:
        offloader, (key, value) = self.offloader, _key_and_value([*map(self._by_head, columns, self.sources)])

        def load(tile: Tile) -> tuple[Tile, Tensor, Csr, Tensor | None, Tensor | None]:
            edge, keys = self._of_entries(self.operands.edge, tile), self._of_entries(self.settings.keys, tile)
            return tile, *tile.load(), edge, keys

        for tile, rows, matrix, edge, keys in offloader.visits("Edges", piece.tiles if queries.size(1) else [], load):
            operands = Operands(queries.index_select(0, rows), key, value, self.att, edge, self.projection)
            yield tile, rows.long(), matrix, operands, self.settings._replace(keys=keys)
            offloader.release(tile.rows, tile.indptr, tile.indices, tile.entries)

    def _of_entries(self, values: Tensor | None, tile: Tile) -> Tensor | None:
        return None if values is None else self.offloader.gather(backing(values), tile.entries)

    def _tiled(self, rows: Tensor) -> TiledRows:
        wire = self.block.grid.run.wire_dtype if rows.size(2) > 1 else None  # bf16 would blur a score.
        return TiledRows(self.tiling, backing(rows).flatten(1), [count * rows.size(2) for count in self.counts], wire)

    def _new(self, count: int, channels: int, dtype: torch.dtype | None = None, zero: bool = False) -> TiledRows:
        rows = Paged(self.offloader.empty((count, self.heads, channels), dtype or self.dtype), self.offloader)
        return self._tiled(rows.zero_() if zero else rows)

    def _per_entry(self, width: int, dtype: torch.dtype | None = None) -> Tensor:
        values = self.offloader.empty((self.block.matrix.nnz, width), dtype or self.dtype)
        return backing(Paged(values, self.offloader).zero_())

    def _by_head(self, columns: Tensor, like: Tensor) -> Tensor:
        return columns.view(len(columns), self.own.stop - self.own.start, like.size(2))

    def _shaped(self, operand: TiledRows, like: Tensor) -> Tensor:
        return Paged(backing(operand.result()).view(len(operand.values), *like.shape[1:]), self.offloader)


def _key_and_value(sources: list[Tensor]) -> tuple[Tensor, Tensor | None]:
    return sources[0], sources[1] if len(sources) > 1 else None
