"""Maxima over neighbours in Triton: a program for each row and slice of the columns, so a hub is not shared."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_MAX_COLUMNS = 128
_TILE = 1024


def row_maxima(dense: Tensor, indptr: Tensor, indices: Tensor) -> Tensor:
    out = dense.new_empty(len(indptr) - 1, dense.size(1))
    grid, options = _tiling(out)
    _maxima[grid](indptr, indices, dense.contiguous(), out, out.size(1), **options)
    return out


def matched_sums(of_rows: Tensor, of_columns: Tensor, values: Tensor | None, indptr: Tensor, indices: Tensor) -> Tensor:
    out = of_rows.new_empty(of_rows.shape, dtype=torch.float32)
    grid, options = _tiling(out)
    operands = (None if dense is None else dense.contiguous() for dense in (of_rows, of_columns, values))
    _matched[grid](indptr, indices, *operands, out, out.size(1), **options)
    return out


def _tiling(out: Tensor) -> tuple[tuple[int, int], dict[str, Any]]:
    columns = min(_MAX_COLUMNS, triton.next_power_of_2(out.size(1)))
    options = {"ENTRIES": min(64, _TILE // columns), "COLUMNS": columns, "num_warps": 2}
    return (len(out), triton.cdiv(out.size(1), columns)), options


@triton.jit
def _tile(
    indices: tl.tensor, start: tl.tensor, stop: tl.tensor, columns: tl.tensor, width: tl.tensor, ENTRIES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets of the next entries' rows, and which of those exist."""
    entries = start + tl.arange(0, ENTRIES)
    sources = tl.load(indices + entries, entries < stop, 0).to(tl.int64)
    return sources[:, None] * width + columns[None, :], (entries < stop)[:, None] & (columns < width)[None, :]


@triton.jit
def _maxima(
    indptr: tl.tensor,
    indices: tl.tensor,
    dense: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    start, stop = tl.load(indptr + row), tl.load(indptr + row + 1)
    best = tl.full((ENTRIES, COLUMNS), float("-inf"), tl.float32)
    while start < stop:
        offsets, mask = _tile(indices, start, stop, columns, width, ENTRIES)
        rows = tl.load(dense + offsets, mask, 0.0).to(tl.float32)
        best = tl.where(mask & ((rows > best) | (rows != rows)), rows, best)
        start += ENTRIES
    nans = tl.sum(tl.where(best != best, best, 0.0), 0)  # `tl.max` skips them.
    tl.store(out + row * width + columns, tl.max(best, 0) + nans, columns < width)


@triton.jit
def _matched(
    indptr: tl.tensor,
    indices: tl.tensor,
    of_rows: tl.tensor,
    of_columns: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    start, stop = tl.load(indptr + row), tl.load(indptr + row + 1)
    key = tl.load(of_rows + row * width + columns, columns < width, 0.0).to(tl.float32)
    total = tl.zeros((ENTRIES, COLUMNS), tl.float32)
    while start < stop:
        offsets, mask = _tile(indices, start, stop, columns, width, ENTRIES)
        matches = tl.where(mask & (tl.load(of_columns + offsets, mask, 0.0).to(tl.float32) == key[None, :]), 1.0, 0.0)
        if values is not None:
            matches *= tl.load(values + offsets, mask, 0.0)
        total += matches
        start += ENTRIES
    tl.store(out + row * width + columns, tl.sum(total, 0), columns < width)
