"""Keyed random numbers in plain torch, which the kernels must agree with."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels.hashing import draw_in_torch, stream_in_torch
from scalegnn_kernels.vectors import sum_dtype

# A uniform number is the top 24 of 32 random bits, as fp32 holds those exactly.
SPARE_BITS = 8
LEVELS = 2**24


def uniform_in_torch(keys: Tensor, seed: int, width: int) -> Tensor:
    return levels_in_torch(seed, keys, width).float() / LEVELS


def drop_in_torch(x: Tensor, p: float, seed: int, keys: Tensor) -> Tensor:
    threshold, scale = keep_rule(p)
    keep = levels_in_torch(seed, keys, x.shape[1]) >= threshold
    return torch.where(keep, x.to(sum_dtype(x.dtype)) * scale, 0).to(x.dtype)


@functools.lru_cache(maxsize=32)
def keep_rule(p: float) -> tuple[int, float]:
    """The lowest level that is kept, where a level is a draw without its spare bits, and the factor for those kept."""
    # Torch rounds `p` to fp32 when it compares `uniform >= p`.
    return math.ceil(float(np.float32(p)) * LEVELS), 1 / (1 - p) if p < 1 else 0.0


def levels_in_torch(seed: int, keys: Tensor, width: int) -> Tensor:
    return draw_in_torch(stream_in_torch(seed, keys)[:, None], torch.arange(width, device=keys.device)) >> SPARE_BITS
