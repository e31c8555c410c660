"""Runs a grid's ops in memory, or tile by tile under `memory_budget`. The code above it need not know which."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import torch
from torch import Tensor

import scalegnn_kernels as kernels
from lightning_scalegnn import paging
from lightning_scalegnn.comm import Grid, sum_dtype
from lightning_scalegnn.ops import attention, spmm
from lightning_scalegnn.ops.block import Block
from lightning_scalegnn.ops.chunked.memory import Memory, OffloadedMemory
from lightning_scalegnn.ops.chunked.rows import map_rows
from lightning_scalegnn.ops.tiled import attention as tiled_attention
from lightning_scalegnn.ops.tiled import spmm as tiled_spmm
from scalegnn_kernels.attention import Operands, Settings

T = TypeVar("T")
RowFunction = Callable[..., Tensor]
Product = Callable[[Block, Tensor], Tensor]
Weights = Sequence[Tensor | None]


class Executor:
    """In memory. It may still meet offloaded tensors, such as a table's rows, so its static methods serve both."""

    recomputes = False  # whether `map_rows` may keep only its inputs for backward, so that calls are best joined
    saves_launches = False  # whether a step's cost lies in its number of launches, as on a device

    def __init__(self, grid: Grid) -> None:
        self.grid, self.block_device = grid, grid.device
        self.saves_launches = grid.device.type != "cpu"

    def spmm(self, block: Block, h: Tensor, widths: list[int]) -> Tensor:
        """A·H for this rank's rows, in the chunks of columns that `chunk_widths` gave. Collective."""
        return spmm.multiply_overlapped(block, h, widths) if len(widths) > 1 else spmm.multiply(block, h)

    def attend(self, block: Block, operands: Operands, settings: Settings, chunks: int) -> tuple[Tensor, Tensor | None]:
        """The result for this rank's targets, and if asked for, the entries' scores. Collective."""
        return attention.attend(block, operands, settings, chunks)

    def map_rows(self, function: RowFunction, rows: Sequence[Tensor], weights: Weights, row_bytes: int = 0) -> Tensor:
        """`function` treats each row by itself, and makes `row_bytes` of each."""
        return function(*rows, *weights)

    def column_moments(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Each column's mean over this rank's rows, and its sum of squared deviations, as plain tensors."""
        return kernels.column_moments(rows)

    def memory(self, device: torch.device) -> Memory:
        """How a pass over chunks of edges reads and writes tensors that claim to be on `device`."""
        return Memory(device)

    def chunk_widths(self, block: Block, num_sources: int, h: Tensor) -> list[int]:
        """Several, where a product's transfers can hide behind its work."""
        return spmm.chunk_widths(block, num_sources, h)

    def local_spmm(self, block: Block) -> Product | None:
        """What finishes a product on `spmm.spread`'s columns without communication, if anything can."""
        return spmm.local_product if block.targets.axis.size * self.grid.z.size == 1 else None

    def compact(self, block: Block) -> Block:
        """The block as products want it. Collective."""
        return block.compacted()

    def preparing(self) -> AbstractContextManager[None]:
        """Around passes over a whole block's arrays."""
        return nullcontext()

    def place(self, tensor: Tensor) -> Tensor:
        """The same values, held as this grid holds a batch's data. Differentiable."""
        return paging.loaded(tensor)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A new tensor, held as `place` holds it."""
        return torch.empty(shape, dtype=dtype, device=self.grid.device)

    def scratch(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """`empty`, for a tensor that lives for one step. Its memory may be recycled, and cannot grow."""
        return kernels.empty(shape, dtype, self.grid.device)

    @staticmethod
    def plain(tensor: T) -> T:
        """All values in fast memory, for a kernel or an operator that cannot run in chunks. Differentiable."""
        return paging.loaded(tensor)

    @staticmethod
    def stored(tensor: Tensor) -> Tensor:
        """The memory that holds the values, wherever it is, with no gradient. After writing to it, `flush` it."""
        return paging.backing(tensor)

    def flush(self, stored: Tensor) -> None:
        """What was written to this memory may leave fast memory."""

    @staticmethod
    def squared_norm(tensor: Tensor) -> Tensor:
        """The sum of all squares, as a plain tensor of at least fp32."""
        if isinstance(tensor, paging.Paged):  # A norm over all dims has no chunked form.
            return paging.loaded(tensor.square().sum(dtype=sum_dtype(tensor.dtype)))
        return torch.linalg.vector_norm(tensor, dtype=sum_dtype(tensor.dtype)).square()

    def has_room(self, nbytes: int) -> bool:
        return True


class TiledExecutor(Executor):
    """A block stays on the host, and only its tiles visit the device."""

    recomputes = True

    def __init__(self, grid: Grid, offloader: paging.Offloader) -> None:
        self.grid, self.block_device, self._offloader = grid, torch.device("cpu"), offloader

    def spmm(self, block: Block, h: Tensor, widths: list[int]) -> Tensor:
        return tiled_spmm.multiply(block, h)

    def attend(self, block: Block, operands: Operands, settings: Settings, chunks: int) -> tuple[Tensor, Tensor | None]:
        return tiled_attention.attend(block, operands, settings)

    def map_rows(self, function: RowFunction, rows: Sequence[Tensor], weights: Weights, row_bytes: int = 0) -> Tensor:
        is_cached = self._offloader.is_cached_in(self.grid.world.hosts.memory)
        return map_rows(self._offloader, function, rows, weights, row_bytes, may_keep_products=is_cached)

    def column_moments(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        mean = paging.loaded(rows.sum(0, dtype=sum_dtype(rows.dtype))) / max(len(rows), 1)
        squares = map_rows(self._offloader, _squares_about, [rows], [mean], summed=True)
        return mean, paging.loaded(squares)

    def memory(self, device: torch.device) -> Memory:
        return OffloadedMemory(self._offloader, "Messages")

    def chunk_widths(self, block: Block, num_sources: int, h: Tensor) -> list[int]:
        return [h.size(1)]

    def local_spmm(self, block: Block) -> Product | None:
        return tiled_spmm.multiply if self.grid.replica.size == 1 else None  # Sources travel during the product.

    def compact(self, block: Block) -> Block:
        return block  # Each chunk of targets names its own sources.

    def preparing(self) -> AbstractContextManager[None]:
        return self._offloader.streaming()

    def place(self, tensor: Tensor) -> Tensor:
        return paging.paged(tensor, self._offloader)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return paging.Paged(self._offloader.empty(shape, dtype), self._offloader)

    def scratch(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self.empty(shape, dtype)

    def flush(self, stored: Tensor) -> None:
        self._offloader.flush(stored)

    def has_room(self, nbytes: int) -> bool:
        return self._offloader.has_room(nbytes)


def _squares_about(rows: Tensor, mean: Tensor) -> Tensor:
    own_mean, squares = kernels.column_moments(rows)
    return squares + len(rows) * (own_mean - mean).square()


def executor_of(grid: Grid) -> Executor:
    return Executor(grid) if grid.offloader is None else TiledExecutor(grid, grid.offloader)
