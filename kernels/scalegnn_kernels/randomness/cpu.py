"""Keyed random numbers in Numba."""

from typing import Any

import numpy as np

from scalegnn_kernels.hashing import draw, stream
from scalegnn_kernels.jit import kernel
from scalegnn_kernels.randomness.reference import LEVELS, SPARE_BITS
from scalegnn_kernels.threads import even_range
from scalegnn_kernels.vectors import CACHE_LINE, narrow, prefetch, widen

_PREFETCH_ELEMENTS = 1024


@kernel
def uniform(seed: np.uint64, keys: np.ndarray, out: np.ndarray, part: int, parts: int) -> None:
    start, stop = even_range(len(keys), part, parts)
    for row in range(start, stop):
        state = stream(seed, keys[row])
        for column in range(out.shape[1]):
            out[row, column] = np.float32(np.int32(draw(state, column) >> SPARE_BITS)) * np.float32(1 / LEVELS)


@kernel
def dropout(
    seed: np.uint64, keys: np.ndarray, threshold: int, scale: Any, x: np.ndarray, out: np.ndarray, part: int, parts: int
) -> None:
    start, stop = even_range(len(keys), part, parts)
    for row in range(start, stop):
        state = stream(seed, keys[row])
        # LLVM masks the loads with the hash, so the processor cannot start them early by itself.
        for column in range(0, out.shape[1], CACHE_LINE // x.itemsize):
            prefetch(x, row * out.shape[1] + column + _PREFETCH_ELEMENTS)
        for column in range(out.shape[1]):
            keep = np.int32(draw(state, column) >> SPARE_BITS) >= np.int32(threshold)
            scaled = narrow(widen(x[row, column]) * scale, out)
            out[row, column] = scaled if keep else out.dtype.type(0)
