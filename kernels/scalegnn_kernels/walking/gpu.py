"""Random walks in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from scalegnn_kernels.gpu.elements import stream
from scalegnn_kernels.gpu.indexing import for_any_sizes
from scalegnn_kernels.hashing import signed

_TILE = 256


def step(nodes: Tensor, numbers: Tensor, indptr: Tensor, indices: Tensor, seed: int, turn: int) -> Tensor:
    out = nodes.new_empty(len(nodes))
    arguments = nodes.contiguous(), numbers.contiguous(), indptr, indices, out, len(out), signed(seed), turn
    _step[(triton.cdiv(len(out), _TILE),)](*arguments, TILE=_TILE)
    return out


def wander(numbers: Tensor, sizes: Tensor, seed: int) -> Tensor:
    out = numbers.new_empty((len(numbers), len(sizes)))
    arguments = numbers.contiguous(), sizes.contiguous(), out, out.numel(), len(sizes), signed(seed)
    _wander[(triton.cdiv(out.numel(), _TILE),)](*arguments, TILE=_TILE)
    return out


@for_any_sizes
def _step(
    nodes: tl.tensor,
    numbers: tl.tensor,
    indptr: tl.tensor,
    indices: tl.tensor,
    out: tl.tensor,
    count: tl.int64,
    seed: tl.int64,
    turn: tl.int64,
    TILE: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    node = tl.load(nodes + at, at < count, -1)
    start = tl.load(indptr + node, node >= 0, 0)
    degree = tl.load(indptr + node + 1, node >= 0, 0) - start
    entry = start + _below(degree, seed, tl.load(numbers + at, at < count, 0), turn)
    tl.store(out + at, tl.load(indices + entry, degree > 0, -1), at < count)


@for_any_sizes
def _wander(
    numbers: tl.tensor,
    sizes: tl.tensor,
    out: tl.tensor,
    count: tl.int64,
    length: tl.int64,
    seed: tl.int64,
    TILE: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    size = tl.load(sizes + at % length)
    node = _below(size, seed, tl.load(numbers + at // length, at < count, 0), at % length)
    tl.store(out + at, tl.where(size > 0, node, -1), at < count)


@triton.jit
def _below(count: tl.tensor, seed: tl.tensor, number: tl.tensor, turn: tl.tensor) -> tl.tensor:
    fraction = (stream(stream(seed, number), turn) >> 11).to(tl.float64) * 2.0**-53
    return (fraction * count.to(tl.float64)).to(tl.int64)
