"""Uniform numbers, as negatives need them, in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from scalegnn_kernels.gpu.elements import levels
from scalegnn_kernels.hashing import signed

_TILE = 256


def uniform(keys: Tensor, seed: int, width: int) -> Tensor:
    out = keys.new_empty((len(keys), width), dtype=torch.float32)
    _uniform[(triton.cdiv(out.numel(), _TILE),)](keys.contiguous(), out, out.numel(), width, signed(seed), TILE=_TILE)
    return out


@triton.jit(do_not_specialize=["count", "width", "seed"])
def _uniform(
    keys: tl.tensor, out: tl.tensor, count: tl.int64, width: tl.int64, seed: tl.int64, TILE: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    level = levels(seed, tl.load(keys + at // width, at < count, 0), at % width)
    tl.store(out + at, level.to(tl.float32) * 2.0**-24, at < count)
