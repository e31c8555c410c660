"""The keyed permutation: the checks of its arguments, and the choice of a form for their device."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels.gpu import examples, guard
from scalegnn_kernels.hashing import mix
from scalegnn_kernels.jit import as_array, runs_numba
from scalegnn_kernels.permutation import cpu
from scalegnn_kernels.permutation.reference import count_bits, walk_in_torch
from scalegnn_kernels.threads import count_parts, launch


def permute(values: Tensor, size: int, key: int, inverse: bool = False) -> Tensor:
    """Apply the pseudo-random bijection of `range(size)` that `key` names, or its inverse.

    Args:
        values: Integers in `range(size)`, of any shape and on any device. The CPU raises on any other. A device,
            which must not make the host wait, turns it into 2^62, which no lookup accepts.
        size: At most 2^62.
        key: Any unsigned 64-bit integer, such as one from `mix`.

    Returns:
        int64, with the shape and device of `values`.
    """
    if not 0 <= size <= 2**62:
        raise ValueError(f"'size' is {size}, but must be between 0 and 2^62.")
    if values.is_floating_point():
        raise TypeError(f"'values' must hold integers, but is {values.dtype}.")
    if not runs_numba(values):
        walk = _walk_in_triton if values.numel() else walk_in_torch
        return walk(values.long().reshape(-1), int(size), mix(key, size), bool(inverse)).view(values.shape)
    source = as_array(values if values.dtype is torch.int64 else values.long())
    if source.ndim == 1:
        return torch.from_numpy(permute_array(source, size, key, inverse))
    return torch.from_numpy(permute_array(source.reshape(-1), size, key, inverse).reshape(source.shape))


def permute_run(start: int, count: int, size: int, key: int, device: torch.device) -> Tensor:
    """`permute` for `count` numbers from `start`, which wrap around at `size`. A device needs no list of them."""
    unset = torch.empty(count, dtype=torch.long, device=device)
    if count == 0:
        return unset
    if runs_numba(unset):
        return permute(torch.arange(start, start + count, device=device) % size, size, key)
    return _walk_in_triton(unset, int(size), mix(key, size), False, int(start))


def permute_array(values: np.ndarray, size: int, key: int, inverse: bool = False) -> np.ndarray:
    """`permute` for a contiguous int64 vector of NumPy's, and a `size` that is known to be valid."""
    out = np.empty(len(values), np.int64)
    arguments = values, out, int(size), *_network(key, size), bool(inverse)
    if not all(launch(cpu.walk, count_parts(2 * len(values)), *arguments)):
        extreme = values.min() if values.min() < 0 else values.max()
        raise IndexError(f"'values' holds {extreme}, outside the valid range [0, {size}).")
    return out


@lru_cache(maxsize=64)
def _network(key: int, size: int) -> tuple[int, np.uint64]:
    """Its width in bits, and its seed. An epoch's steps ask for the same few."""
    return count_bits(size), np.uint64(mix(key, size))


def _example(values: Tensor, size: int, seed: int, inverse: bool, start: int | None = None) -> tuple[Any, ...]:
    size = 3 << 41
    values = examples.like([-1, size, *np.random.default_rng(0).integers(0, size, 9)], values)
    return (values, size, seed, inverse) if start is None else (values, size, seed, inverse, size - 4)


_walk_in_triton = guard.Guard("permutation.walk", walk_in_torch, _example)
