"""Maxima over neighbours in Triton: a warp for one row or several, and a slice of the columns. Hubs are split."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from scalegnn_kernels.gpu.spans import (
    add_chunks,
    launch_by_slices,
    own_columns,
    own_slots,
    read_indices,
    read_listed,
    read_rows,
    spans_of,
    write_rows,
)
from scalegnn_kernels.gpu.tiles import TILES, WarpTile


def row_maxima(dense: Tensor, indptr: Tensor, indices: Tensor, tile: WarpTile = TILES[0]) -> Tensor:
    out = dense.new_empty(len(indptr) - 1, dense.size(1))
    launch_by_slices(_maxima, out, indptr, indices, None, (dense.contiguous(),), tile)
    return out


def matched_sums(
    of_rows: Tensor,
    of_columns: Tensor,
    values: Tensor | None,
    indptr: Tensor,
    indices: Tensor,
    tile: WarpTile = TILES[0],
) -> Tensor:
    out = of_rows.new_empty(of_rows.shape, dtype=torch.float32)
    if values is not None:
        values = values.contiguous()
    launch_by_slices(
        _matched, out, indptr, indices, None, (of_columns.contiguous(), of_rows.contiguous(), values), tile
    )
    return out


@triton.jit(do_not_specialize=["num_rows", "chunk_bits"], do_not_specialize_on_alignment=["indptr", "indices"])
def _maxima(
    out: tl.tensor,
    of_chunks: tl.tensor,
    indptr: tl.tensor,
    indices: tl.tensor,
    listed: tl.tensor,
    num_rows: tl.int64,
    dense: tl.tensor,
    chunk_bits: tl.int32,
    WIDTH: tl.constexpr,
    ENTRIES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    slots = own_slots(ROWS)
    columns = own_columns(COLUMNS)
    spans = spans_of(indptr, num_rows, slots, listed, of_chunks is None, chunk_bits)
    best = tl.full((ROWS, COLUMNS), float("-inf"), tl.float32)
    most = tl.max(spans.count)
    done = 0
    while done < most:
        sources = read_indices(indices, spans, done, ENTRIES)
        rows = read_listed(dense, sources, columns, WIDTH)
        for entry in tl.static_range(ENTRIES):
            best = _larger(best, rows[entry], sources[entry] >= 0)
        done += ENTRIES
    if of_chunks is not None:
        most = tl.max(spans.chunks)
        done = 0
        while done < most:
            for chunk in tl.static_range(ENTRIES):
                exists = done + chunk < spans.chunks
                row = read_rows(of_chunks, spans.first_chunk + done + chunk, exists, columns, WIDTH)
                best = _larger(best, row, exists)
            done += ENTRIES
    write_rows(out, slots, spans.has_result, columns, WIDTH, best)


@triton.jit
def _larger(best: tl.tensor, rows: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """A NaN wins, as in torch."""
    return tl.where(exists & ((rows > best) | (rows != rows)), rows, best)


@triton.jit(do_not_specialize=["num_rows", "chunk_bits"], do_not_specialize_on_alignment=["indptr", "indices"])
def _matched(
    out: tl.tensor,
    of_chunks: tl.tensor,
    indptr: tl.tensor,
    indices: tl.tensor,
    listed: tl.tensor,
    num_rows: tl.int64,
    of_columns: tl.tensor,
    of_rows: tl.tensor,
    values: tl.tensor,
    chunk_bits: tl.int32,
    WIDTH: tl.constexpr,
    ENTRIES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    slots = own_slots(ROWS)
    columns = own_columns(COLUMNS)
    spans = spans_of(indptr, num_rows, slots, listed, of_chunks is None, chunk_bits)
    key = read_rows(of_rows, spans.rows, spans.has_result, columns, WIDTH)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    most = tl.max(spans.count)
    done = 0
    while done < most:
        sources = read_indices(indices, spans, done, ENTRIES)
        rows = read_listed(of_columns, sources, columns, WIDTH)
        if values is not None:
            weights = read_listed(values, sources, columns, WIDTH)
        for entry in tl.static_range(ENTRIES):
            matches = tl.where((sources[entry] >= 0) & (rows[entry] == key), 1.0, 0.0)
            total += matches if values is None else matches * weights[entry]
        done += ENTRIES
    total = add_chunks(total, of_chunks, spans, columns, WIDTH, ENTRIES)
    write_rows(out, slots, spans.has_result, columns, WIDTH, total)
