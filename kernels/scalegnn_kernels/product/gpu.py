"""The sparse product in Triton: a warp for one row or several, and a slice of the columns. Hubs are split."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from scalegnn_kernels.gpu import tiles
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
from scalegnn_kernels.gpu.tiles import WarpTile, count_blocks


def multiply(
    dense: Tensor,
    indptr: Tensor,
    indices: Tensor,
    values: Tensor | None,
    rows: Tensor | None,
    live: Tensor | None,
    tile: WarpTile = tiles.TILES[0],
) -> Tensor:
    if values is not None:
        values = values.contiguous()
    if rows is not None:
        rows = rows.contiguous()
    out = dense.new_empty(len(indptr) - 1 if rows is None else len(rows), dense.shape[1])
    launch_by_slices(_sum_rows, out, indptr, indices, rows, (dense.contiguous(), values, live), tile)
    return out


def entry_dots(left: Tensor, right: Tensor, rows: Tensor, columns: Tensor, tile: WarpTile = tiles.TILES[0]) -> Tensor:
    out = left.new_empty(len(rows), dtype=torch.float32)
    width = left.shape[1]
    extent = tiles.stacked(tiles.of_slices(tile, width, left.itemsize), tile.entries // 2)
    operands = left.contiguous(), right.contiguous(), rows, columns, out, len(out)
    sizes = {"WIDTH": width, "ENTRIES": extent.rows, "COLUMNS": extent.columns}
    _entry_dots[(count_blocks(len(out), extent.rows),)](*operands, **sizes, num_warps=extent.warps)
    return out


@triton.jit(
    do_not_specialize=["num_rows", "chunk_bits"],
    do_not_specialize_on_alignment=["indptr", "indices", "listed", "values", "live"],
)
def _sum_rows(
    out: tl.tensor,
    of_chunks: tl.tensor,
    indptr: tl.tensor,
    indices: tl.tensor,
    listed: tl.tensor,
    num_rows: tl.int64,
    dense: tl.tensor,
    values: tl.tensor,
    live: tl.tensor,
    chunk_bits: tl.int32,
    WIDTH: tl.constexpr,
    ENTRIES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    slots = own_slots(ROWS)
    columns = own_columns(COLUMNS)
    spans = spans_of(indptr, num_rows, slots, listed, of_chunks is None, chunk_bits)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    most = tl.max(spans.count)
    done = 0
    while done < most:
        sources = read_indices(indices, spans, done, ENTRIES)
        if live is not None:
            sources = [tl.where(tl.load(live + source, source >= 0, 0) != 0, source, -1) for source in sources]
        rows = read_listed(dense, sources, columns, WIDTH)
        for entry in tl.static_range(ENTRIES):
            if values is None:
                total += rows[entry]
            else:
                total += rows[entry] * tl.load(values + spans.start + done + entry, done + entry < spans.count, 0.0)
        done += ENTRIES
    total = add_chunks(total, of_chunks, spans, columns, WIDTH, ENTRIES)
    write_rows(out, slots, spans.has_result, columns, WIDTH, total)


@triton.jit(do_not_specialize=["nnz"], do_not_specialize_on_alignment=["rows", "indices"])
def _entry_dots(
    left: tl.tensor,
    right: tl.tensor,
    rows: tl.tensor,
    indices: tl.tensor,
    out: tl.tensor,
    nnz: tl.int64,
    WIDTH: tl.constexpr,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    entries = own_slots(ENTRIES)
    exists = entries < nnz
    targets = tl.load(rows + entries, exists, 0)
    sources = tl.load(indices + entries, exists, 0)
    total = tl.zeros((ENTRIES, COLUMNS), tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        total += read_rows(left, targets, exists, columns, WIDTH) * read_rows(right, sources, exists, columns, WIDTH)
    tl.store(out + entries, tl.sum(total, 1, keep_dims=True), exists)
