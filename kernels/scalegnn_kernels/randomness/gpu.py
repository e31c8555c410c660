"""Uniform numbers and dropout in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from scalegnn_kernels.gpu.elements import dropped, levels
from scalegnn_kernels.gpu.spans import own_columns, own_slots, read_rows, write_rows
from scalegnn_kernels.gpu.tiles import TILES, WarpTile, count_blocks, of_slices, stacked
from scalegnn_kernels.hashing import signed
from scalegnn_kernels.randomness.reference import keep_rule

_TILE = 256


def uniform(keys: Tensor, seed: int, width: int) -> Tensor:
    out = keys.new_empty((len(keys), width), dtype=torch.float32)
    _uniform[(triton.cdiv(out.numel(), _TILE),)](keys.contiguous(), out, out.numel(), width, signed(seed), TILE=_TILE)
    return out


def drop(x: Tensor, p: float, seed: int, keys: Tensor, tile: WarpTile = TILES[0]) -> Tensor:
    out = x.new_empty(x.shape)
    num_rows, width = x.shape
    extent = stacked(of_slices(tile, width, x.itemsize), tile.entries)
    launch = _drop[count_blocks(num_rows, extent.rows), count_blocks(width, extent.columns)]
    sizes = {"WIDTH": width, "ROWS": extent.rows, "COLUMNS": extent.columns, "num_warps": extent.warps}
    launch(x.contiguous(), keys.contiguous(), out, num_rows, signed(seed), *keep_rule(p), **sizes)
    return out


@triton.jit(do_not_specialize=["num_rows", "seed", "threshold"], do_not_specialize_on_alignment=["keys"])
def _drop(
    x: tl.tensor,
    keys: tl.tensor,
    out: tl.tensor,
    num_rows: tl.int64,
    seed: tl.int64,
    threshold: tl.int32,
    scale: tl.float32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = own_slots(ROWS)
    columns = own_columns(COLUMNS)
    exists = rows < num_rows
    values = read_rows(x, rows, exists, columns, WIDTH)
    write_rows(out, rows, exists, columns, WIDTH, dropped(values, keys, rows, exists, columns, seed, threshold, scale))


@triton.jit(do_not_specialize=["count", "width", "seed"], do_not_specialize_on_alignment=["keys"])
def _uniform(
    keys: tl.tensor, out: tl.tensor, count: tl.int64, width: tl.int64, seed: tl.int64, TILE: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    level = levels(seed, tl.load(keys + at // width, at < count, 0), at % width)
    tl.store(out + at, level.to(tl.float32) * 2.0**-24, at < count)
