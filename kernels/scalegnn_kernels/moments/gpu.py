"""The columns' moments in Triton. A first launch finds those of each block of rows, and a second merges them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_MAX_BLOCKS, _MIN_ROWS = 1024, 256
_OPTIONS = {"ROWS": 32, "COLUMNS": 64}


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    num_rows, width = x.shape
    rows = max(_MIN_ROWS, triton.cdiv(num_rows, _MAX_BLOCKS))
    blocks, slices = triton.cdiv(num_rows, rows), triton.cdiv(width, _OPTIONS["COLUMNS"])
    x = x.contiguous()
    means, squares = x.new_empty((2, blocks, width), dtype=torch.float32)
    _merge[blocks, slices](x, None, x, means, squares, num_rows, rows, 1, width, **_OPTIONS)
    mean, total = (means.new_empty(width) for _ in range(2))
    _merge[1, slices](means, squares, x, mean, total, num_rows, blocks, rows, width, **_OPTIONS)
    return mean, total


@triton.jit(do_not_specialize=["num_rows", "items", "rows_in_item"])
def _merge(
    means: tl.tensor,
    squares: tl.tensor,
    x: tl.tensor,
    out_means: tl.tensor,
    out_squares: tl.tensor,
    num_rows: tl.int64,
    items: tl.int64,
    rows_in_item: tl.int64,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program merges so many `items`: single rows, or with `squares`, blocks of rows.

    The blocks' means are held as distances from the first row of `x`, so that a large mean costs no accuracy.
    """
    program, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    first = program * items
    rows = tl.minimum(items * rows_in_item, num_rows - first * rows_in_item)
    pivot = tl.load(x + columns, columns < width, 0.0).to(tl.float32)
    mean = tl.zeros((COLUMNS,), tl.float32)
    for moment in tl.static_range(2):
        terms, done = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((), tl.int64)
        while done * rows_in_item < rows:
            item = done + tl.arange(0, ROWS)
            weight = tl.minimum(rows - item * rows_in_item, rows_in_item).to(tl.float32)[:, None]
            at, inside = (first + item)[:, None] * width + columns[None, :], (weight > 0) & (columns < width)[None, :]
            value = tl.load(means + at, inside, 0.0).to(tl.float32)
            value = (value - pivot[None, :] if squares is None else value) - mean[None, :]
            terms += tl.where(inside, weight * (value * value if moment else value), 0.0)
            if moment and squares is not None:
                terms += tl.load(squares + at, inside, 0.0)
            done += ROWS
        if moment:
            tl.store(out_squares + program * width + columns, tl.sum(terms, 0), columns < width)
        else:
            mean = tl.sum(terms, 0) / rows.to(tl.float32)
    tl.store(out_means + program * width + columns, mean if squares is None else mean + pivot, columns < width)
