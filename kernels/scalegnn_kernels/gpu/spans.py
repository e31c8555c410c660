"""How the sparse kernels walk their rows, in Triton. A tensor's dims are `[rows, columns]`.

A long row is cut into chunks of equal size, and a rest. A first launch serves the chunks, and the second adds their
results to that of the rest. So a hub is shared among many programs, with no atomics, a fixed order of addition, and
nothing for the host to read. A chunk's number is that of the one multiple of the size that lies in it.

A turn of a loop takes a few entries of each row, one by one. If they were a third dim, Triton would give their indices
to other lanes than those that need them, and pass them on through shared memory and a barrier.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from scalegnn_kernels.gpu import tiles
from scalegnn_kernels.gpu.tiles import WarpTile, count_blocks


class Spans(NamedTuple):
    """The work of each of a program's rows, or in the first launch of each of its chunks. All are `[rows, 1]`."""

    rows: tl.tensor  # of the matrix
    has_result: tl.tensor
    start: tl.tensor  # of the entries that the program reads itself
    count: tl.tensor
    first_chunk: tl.tensor
    chunks: tl.tensor


def launch_by_slices(
    kernel: Any,
    out: Tensor,
    indptr: Tensor,
    indices: Tensor,
    listed: Tensor | None,
    operands: tuple[Any, ...],
    tile: WarpTile,
) -> None:
    """Both launches of a kernel that treats each column by itself. The first operand is the one that it gathers."""
    width = out.shape[1]
    chunk = tiles.chunk_for(tile, width, len(indices))
    of_chunks = out.new_empty((count_blocks(len(indices), chunk), width), dtype=torch.float32)

    def launch(tile: WarpTile, results: Tensor, *arguments: Any) -> None:
        extent = tiles.of_slices(tile, width, operands[0].itemsize)
        grid = count_blocks(len(results), extent.rows), count_blocks(width, extent.columns)
        sizes = {"WIDTH": width, "ENTRIES": extent.entries, "ROWS": extent.rows, "COLUMNS": extent.columns}
        kernel[grid](results, *arguments, *operands, chunk.bit_length() - 1, **sizes, num_warps=extent.warps)

    if len(indices) >= chunk:
        launch(tiles.for_chunks(tile), of_chunks, None, indptr, indices, None, len(indptr) - 1)
    launch(tile, out, of_chunks, indptr, indices, listed, len(out))


@triton.jit
def own_slots(ROWS: tl.constexpr) -> tl.tensor:
    """The rows of the result that this program writes."""
    return tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def own_columns(COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def spans_of(
    indptr: tl.tensor,
    num_rows: tl.tensor,
    slots: tl.tensor,
    listed: tl.tensor,
    ARE_CHUNKS: tl.constexpr,
    chunk_bits: tl.tensor,
) -> Spans:
    """Of these chunks or rows. With `listed`, the slots are places in that list of `num_rows` rows."""
    if ARE_CHUNKS:
        rows = row_of(indptr, num_rows, slots << chunk_bits)
        exists = rows < num_rows
    else:
        exists = slots < num_rows
        rows = slots if listed is None else tl.load(listed + slots, exists, 0)
    start = tl.load(indptr + rows, exists, 0)
    length = tl.load(indptr + rows + 1, exists, 0) - start
    chunk = 1 << chunk_bits
    first_chunk = (start + chunk - 1) >> chunk_bits
    chunks = length >> chunk_bits
    if ARE_CHUNKS:
        exists = slots < first_chunk + chunks
        start += (slots - first_chunk) << chunk_bits
        count = tl.where(exists, chunk, 0)
    else:
        start += chunks << chunk_bits
        count = length.to(tl.int32) & (chunk - 1)
    return Spans(rows, exists, start, count, first_chunk, chunks.to(tl.int32))


@triton.jit
def row_of(indptr: tl.tensor, num_rows: tl.tensor, entries: tl.tensor) -> tl.tensor:
    """The row of each entry, by bisection. Past the last entry it is the last row."""
    rows = tl.zeros_like(entries)
    left = num_rows.to(tl.int64)
    while left > 1:
        half = left // 2
        rows = tl.where(tl.load(indptr + rows + half) <= entries, rows + half, rows)
        left -= half
    return rows


@triton.jit
def read_indices(indices: tl.tensor, spans: Spans, done: tl.tensor, ENTRIES: tl.constexpr) -> tl.tuple:
    """Those of each row's next entries, and -1 past its last."""
    pointers = indices + spans.start + done
    left = spans.count - done
    found = ()  # type: tuple[tl.tensor, ...]
    for entry in tl.static_range(ENTRIES):
        found += (tl.load(pointers + entry, left > entry, -1),)
    return found


@triton.jit
def read_rows(
    table: tl.tensor, rows: tl.tensor, exists: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """In fp32, with zeros for what does not exist. The constant width tells the compiler how wide a load may be."""
    return tl.load(table + rows.to(tl.int64) * WIDTH + columns, exists & (columns < WIDTH), 0.0).to(tl.float32)


@triton.jit
def read_listed(table: tl.tensor, listed: tl.tuple, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """`read_rows` for each of what `read_indices` gave. All loads start before the first is needed."""
    return [read_rows(table, rows, rows >= 0, columns, WIDTH) for rows in listed]


@triton.jit
def write_rows(
    table: tl.tensor, rows: tl.tensor, exists: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, values: tl.tensor
) -> None:
    tl.store(table + rows.to(tl.int64) * WIDTH + columns, values, exists & (columns < WIDTH))


@triton.jit
def add_chunks(
    total: tl.tensor, of_chunks: tl.tensor, spans: Spans, columns: tl.tensor, WIDTH: tl.constexpr, ENTRIES: tl.constexpr
) -> tl.tensor:
    """`total` with the sums of each row's chunks added."""
    if of_chunks is not None:
        most = tl.max(spans.chunks)
        done = 0
        while done < most:
            for chunk in tl.static_range(ENTRIES):
                exists = done + chunk < spans.chunks
                total += read_rows(of_chunks, spans.first_chunk + done + chunk, exists, columns, WIDTH)
            done += ENTRIES
    return total
