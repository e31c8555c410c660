"""Finds writes to the user's tensors by their values, since torch counts none that goes through `.data` or NumPy."""

import weakref

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.typing import SparseTensor

from lightning_scalegnn.graph.graph import Graph
from lightning_scalegnn.graph.in_memory import plain_on_host
from lightning_scalegnn.graph.typed import AnyGraph, StoreKey, stores
from lightning_scalegnn.utils.memory import checksum

PIECE_BYTES = 256 << 10
_INDEXED: "weakref.WeakKeyDictionary[Graph, list[Indexed]]" = weakref.WeakKeyDictionary()


class Pieces:
    """The checksums of runs of a tensor's rows. Comparing all would cost more than a step, so they take turns."""

    def __init__(self, rows: Tensor) -> None:
        self._length = max(1, PIECE_BYTES * len(rows) // rows.nbytes)
        self.count = -(-len(rows) // self._length)
        self._next = 0
        self.checksums = [self._checksum(rows, piece) for piece in range(self.count)]

    def differ_from(self, rows: Tensor, pieces: int) -> bool:
        """Compare the next so many."""
        numbers = [(self._next + turn) % self.count for turn in range(min(pieces, self.count))]
        self._next = (self._next + len(numbers)) % self.count
        return any(self._checksum(rows, piece) != self.checksums[piece] for piece in numbers)

    def _checksum(self, rows: Tensor, piece: int) -> int:
        values = rows[piece * self._length : (piece + 1) * self._length]
        # Each run reads all of `edge_index`. In the order of its memory, that takes no transposing copy.
        return checksum(values.t() if values.ndim == 2 and values.stride(0) == 1 else values)


class Indexed:
    """The user's edges, pairs or sparse matrix. A graph has sorted them into a copy, which no write can reach.

    Attributes:
        is_written: Whether a look has found a write.
    """

    def __init__(self, owner: StoreKey, name: str, tensor: Tensor) -> None:
        self.owner, self.name = owner, name
        self.is_written = False
        self._tensor = weakref.ref(tensor)
        self._version = _version(tensor)
        self._pieces = Pieces(_rows(tensor))
        self._was_complete = True

    def look(self, pieces: int) -> bool:
        """Whether it has been written to, by torch's count or by so many pieces."""
        tensor = self._tensor()
        if tensor is None or self.is_written:
            return self.is_written
        if _version(tensor) != self._version:  # The write may have been to another view of its memory.
            self._version = _version(tensor)
            is_dense = tensor.layout == torch.strided
            self.is_written = not is_dense or self._pieces.differ_from(_rows(tensor), self._pieces.count)
        elif pieces and tensor.is_cpu:
            self._was_complete = pieces >= self._pieces.count
            self.is_written = self._pieces.differ_from(_rows(tensor), pieces)
        return self.is_written

    def read(self) -> None:
        self.look(self._pieces.count)

    def was_missed(self) -> bool:
        """Whether it has a write that the last look may have passed over."""
        return not self._was_complete and not self.look(0) and self.look(self._pieces.count)


def watch_indexed(data: Data | HeteroData, graph: AnyGraph) -> None:
    """Call it once `graph` has been made of `data`."""
    for key, own in stores(graph).items():
        store = data if key is None else data[key]
        _INDEXED[own] = [Indexed(key, name, value) for name, value in store.items() if _is_indexed(name, value)]
        for name, value in store.items():
            if isinstance(value, SparseTensor) and value.nnz():
                parts = [part for part in value.coo() if part is not None and part.ndim <= 2]
                _INDEXED[own] += [Indexed(key, name, part) for part in parts]


def indexed(graph: AnyGraph) -> list[Indexed]:
    return [each for own in stores(graph).values() for each in _INDEXED.get(own, ())]


def _is_indexed(name: str, value: object) -> bool:
    if not isinstance(value, Tensor):
        return False
    is_sorted = value.layout != torch.strided or (name.endswith("index") and value.ndim == 2)
    return is_sorted and _rows(value).nbytes > 0


def _rows(tensor: Tensor) -> Tensor:
    if tensor.layout == torch.strided:
        return plain_on_host(tensor).t()
    return plain_on_host(tensor._values() if tensor.is_sparse else tensor.values())


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
