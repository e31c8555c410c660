"""How a chunk's rows are read and written: in memory, or under `memory_budget`."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

import scalegnn_kernels as kernels
from lightning_scalegnn import paging
from lightning_scalegnn.ops.chunked.chunks import Chunk, Rows, rows_at

T = TypeVar("T")

# The size of a chunk's widest tensor. On the CPU a few of them stay in the last-level cache, and smaller ones would
# be mostly Python. A GPU wants few, long launches.
CHUNK_BYTES = {"cpu": 8 << 20, "device": 256 << 20}


class Memory:
    """Operands and results are plain tensors on the device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def chunk_size(self, operands: Sequence[Tensor], row_bytes: int, tensors: int) -> int:
        """For work that makes so many `tensors` of each edge, the widest of `row_bytes`."""
        return CHUNK_BYTES["cpu" if self.device.type == "cpu" else "device"] // row_bytes

    def operand(self, tensor: Tensor, is_cut: bool) -> Tensor:
        """The same values, held where `read` expects them. Differentiable."""
        return tensor

    def visits(self, chunks: Sequence[Chunk], load: Callable[[Chunk], T], operands: Sequence[Tensor]) -> Iterator[T]:
        """`load` of each chunk, which reads the `operands`."""
        return map(load, chunks)

    def read(self, tensor: Tensor, rows: Rows) -> Tensor:
        return rows_at(tensor, rows) if isinstance(rows, Tensor) else tensor.detach()[rows]

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return kernels.empty(shape, dtype, self.device)

    def write(self, tensor: Tensor, rows: Rows, values: Tensor, add: bool) -> None:
        if add:
            assert isinstance(rows, Tensor)
            tensor.index_add_(0, rows, values.to(tensor.dtype))
        else:
            tensor[rows] = values

    def release(self, tensors: Sequence[Tensor | None]) -> None:
        """After each chunk."""

    def flush(self, tensors: Sequence[Tensor | None]) -> None:
        """After all chunks."""


class OffloadedMemory(Memory):
    """Operands and results that are cut are paged. `what` names the work in a progress bar."""

    def __init__(self, offloader: paging.Offloader, what: str) -> None:
        super().__init__(offloader.device)
        self._offloader = offloader
        self._what = what

    def chunk_size(self, operands: Sequence[Tensor], row_bytes: int, tensors: int) -> int:
        """Each chunk passes over all of a slow operand for its sources, so there they are as large as they can be."""
        most = 2 * self._offloader.chunk_bytes // (row_bytes * tensors)
        if self._is_any_slow(operands):
            return most
        return min(most, super().chunk_size(operands, row_bytes, tensors))

    def operand(self, tensor: Tensor, is_cut: bool) -> Tensor:
        return paging.paged(tensor, self._offloader) if is_cut else paging.loaded(tensor)

    def visits(self, chunks: Sequence[Chunk], load: Callable[[Chunk], T], operands: Sequence[Tensor]) -> Iterator[T]:
        return self._offloader.visits(self._what, chunks, load, ahead=self._is_any_slow(operands))

    def read(self, tensor: Tensor, rows: Rows) -> Tensor:
        values = paging.backing(tensor)
        return self._offloader.gather(values, rows.to(values.device) if isinstance(rows, Tensor) else rows).detach()

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return paging.Paged(self._offloader.empty(shape, dtype), self._offloader)

    def write(self, tensor: Tensor, rows: Rows, values: Tensor, add: bool) -> None:
        self._offloader.put(paging.backing(tensor), rows, values, add)

    def release(self, tensors: Sequence[Tensor | None]) -> None:
        self._offloader.release(*map(paging.backing, tensors))

    def flush(self, tensors: Sequence[Tensor | None]) -> None:
        self._offloader.flush(*map(paging.backing, tensors))

    def _is_any_slow(self, operands: Sequence[Tensor]) -> bool:
        return any(self._offloader.is_slow(paging.backing(operand)) for operand in operands)
