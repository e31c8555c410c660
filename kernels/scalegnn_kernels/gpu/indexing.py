"""What the Triton kernels on ids share. Their arguments are sizes and slices, which change with every batch."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from scalegnn_kernels.gpu.tiles import count_blocks


def for_any_sizes(kernel: Callable[..., None]) -> Any:
    """`triton.jit`, without compiling again for a pointer's alignment, or for an integer of 1 or a multiple of 16."""
    parameters = inspect.signature(kernel).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.annotation is not tl.constexpr]
    return triton.jit(kernel, do_not_specialize=names, do_not_specialize_on_alignment=names)


def programs_for(count: int, tile: int) -> tuple[int]:
    """The grid in which each program has a tile of so many values."""
    return (count_blocks(count, tile),)


@triton.jit
def count_below(ascending: tl.tensor, length: tl.tensor, values: tl.tensor) -> tl.tensor:
    """For each of the int64 `values`, how many numbers are below it. All lanes take the same number of turns."""
    found = values * 0
    left = length.to(tl.int64)
    while left > 0:
        half = (left + 1) >> 1
        found += tl.where(tl.load(ascending + found + half - 1) < values, half, 0)
        left -= half
    return found
