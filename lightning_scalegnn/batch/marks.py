"""Which tensors still follow the graph's numbering of the nodes, and which a batch's."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_scalegnn.batch.nodes import ENDS, Ends, NodeLayout
from lightning_scalegnn.tensor import Layout, ShardedTensor
from lightning_scalegnn.tensor.redistribute import BELOW
from lightning_scalegnn.utils.callsite import Callsite, callsite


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
        positions: Tensors that name a batch's rows, with their `Ends`.
        gathered: Ordinary tensors in a batch's order, with its layout.
        sampled_edges: Ordinary tensors with an entry for each of a sample's edges, with the dim that runs over those.
        ids: Parts of what may be `batch.n_id`.
        restored: Sharded tensors that were written by id, as in `out[batch.n_id] = h`, and so left the batch's order.
        restoring_lines: The user's lines that use those. A step that is not followed knows them by this.
        followed_rows: The renumbered rows of the running step, if its torch calls are followed.
        is_call_restoring: In such a step, whether the latest call used those tensors.
    """

    tensors: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    sequences: dict[int, tuple[object, Mark]] = field(default_factory=dict)
    memories: dict[int, Mark] = field(default_factory=dict)
    positions: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    gathered: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    sampled_edges: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    ids: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    restored: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    restoring_lines: set[Callsite] = field(default_factory=set)
    followed_rows: Sequence[NodeLayout] = ()
    is_call_restoring: bool = False

    def is_restoring(self) -> bool:
        """Whether the running call may be on rows that are back in the graph's order."""
        return self.is_call_restoring if self.followed_rows else callsite() in self.restoring_lines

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
                self.sequences.setdefault(id(value), (value, mark))
                self.memories[value.ctypes.data] = mark
            elif not isinstance(value, Tensor):
                self.sequences[id(value)] = value, Mark(name, True, True)

    def clear(self) -> None:
        self.keep(())
        self.restoring_lines.clear()
        for table in (self.tensors, self.positions, self.gathered, self.sampled_edges, self.ids, self.restored):
            table.clear()

    def pass_on(self, source: ShardedTensor, copy: Tensor) -> None:
        """To a gathered copy."""
        if self.of(copy) is not None:
            return  # It only has the same shape.
        if (mark := self.of(source)) is not None:
            self.tensors[copy] = mark
        elif self.are_positions(source):
            self.positions[copy] = self.ends_of(source)
        elif (rows := self.order_of(source)) is not None:
            self.gathered[copy] = rows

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

    def ends_of(self, index: Tensor) -> Ends:
        if isinstance(index, ShardedTensor) and (ends := index.cache.get(ENDS)):
            return ends
        return self.positions.get(index, ())

    def names_rows(self, index: object, rows: Layout) -> bool:
        """Whether its values name the batch's nodes, and are not known to be of another type than `rows`."""
        return isinstance(index, Tensor) and self.are_positions(index) and rows in (self.ends_of(index) or (rows,))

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
