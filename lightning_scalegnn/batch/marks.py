"""Which tensors still follow the graph's numbering of the nodes, and which a batch's."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_scalegnn.tensor import Layout, ShardedTensor
from lightning_scalegnn.tensor.redistribute import BELOW
from lightning_scalegnn.utils.callsite import Callsite


class Mark(NamedTuple):
    """Of something that the module kept, or that a step has derived from it without the batch."""

    name: str  # of what was kept
    selects: bool  # whether it would name the graph's nodes, if it were used as an index or a mask
    has_rows: bool  # whether a dim with an entry for each node would be in the graph's order


@dataclass
class Marks:
    """Those of the current run.

    Attributes:
        tensors: Those that follow the graph.
        sequences: Lists and arrays that do, by their `id`.
        memories: The marks of those arrays by their address, since `torch.from_numpy` cannot be seen.
        positions: Tensors that name a batch's rows.
        gathered: Ordinary tensors in a batch's order, with its layout.
        ids: Parts of what may be `batch.n_id`.
        restored: Sharded tensors that were written by id, as in `out[batch.n_id] = h`, and so left the batch's order.
        restoring_lines: The user's lines that use those. A step that is not followed knows them by this.
        is_following: Whether a step is running whose torch calls are followed.
    """

    tensors: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    sequences: dict[int, tuple[object, Mark]] = field(default_factory=dict)
    memories: dict[int, Mark] = field(default_factory=dict)
    positions: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    gathered: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    ids: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    restored: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    restoring_lines: set[Callsite] = field(default_factory=set)
    is_following: bool = False

    def keep(self, kept: Iterable[tuple[str, object]]) -> None:
        self.sequences.clear()
        self.memories.clear()
        self.add(kept)

    def add(self, kept: Iterable[tuple[str, object]]) -> None:
        for name, value in kept:
            if isinstance(value, Tensor) and not isinstance(value, ShardedTensor):
                self.tensors[value] = Mark(name, not value.is_floating_point(), True)
            elif isinstance(value, np.ndarray):
                mark = Mark(name, value.dtype.kind in "iub", True)
                self.sequences[id(value)] = value, mark
                self.memories[value.ctypes.data] = mark
            elif not isinstance(value, Tensor):
                self.sequences[id(value)] = value, Mark(name, True, True)

    def clear(self) -> None:
        self.keep(())
        self.restoring_lines.clear()
        for table in (self.tensors, self.positions, self.gathered, self.ids, self.restored):
            table.clear()

    def forget(self, tensor: Tensor) -> None:
        """For one that a step has overwritten."""
        self.tensors.pop(tensor, None)
        if type(tensor._base) is Tensor:
            self.tensors.pop(tensor._base, None)

    def of(self, value: object) -> Mark | None:
        if isinstance(value, ShardedTensor):
            return Mark("a table", False, True) if value.rows.is_of_table else None
        if type(value) is Tensor and value._base is not None and value not in self.tensors:
            value = value._base
        if type(value) is Tensor and value not in self.tensors and self.memories and torch._C._has_storage(value):
            return self.memories.get(value.data_ptr())
        if isinstance(value, Tensor):
            return self.tensors.get(value)
        if isinstance(value, np.ndarray) and id(value) not in self.sequences:
            return self._of_view(value)
        return self.sequences.get(id(value), (None, None))[1]

    def _of_view(self, array: np.ndarray) -> Mark | None:
        if not isinstance(array.base, Tensor):
            return self.of(array.base)
        memory = array.base.untyped_storage()
        return next((mark for tensor, mark in self.tensors.items() if _is_in(memory, tensor)), None)

    def are_positions(self, index: object) -> bool:
        """Whether its values name the batch's rows, as those of `edge_index` do."""
        if isinstance(index, ShardedTensor) and index.cache.get(BELOW) is not None:
            return True
        return isinstance(index, Tensor) and index in self.positions

    def order_of(self, value: object) -> Layout | None:
        """The rows that its first dim follows."""
        if not isinstance(value, Tensor) or value in self.restored:
            return None
        if isinstance(value, ShardedTensor):
            return value.rows if value.row_dim == 0 else None
        return self.gathered.get(value)


def _is_in(memory: torch.UntypedStorage, tensor: Tensor) -> bool:
    return type(tensor) is Tensor and torch._C._has_storage(tensor) and tensor.untyped_storage() is memory


MARKS = Marks()
