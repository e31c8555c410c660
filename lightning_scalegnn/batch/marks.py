"""Which tensors still follow the graph's numbering of the nodes, and which a batch's."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_scalegnn.tensor import ShardedTensor
from lightning_scalegnn.tensor.redistribute import BELOW


class Mark(NamedTuple):
    """Of something that the module kept, or that a step has derived from it without the batch."""

    name: str  # of what was kept
    selects: bool  # whether it would name the graph's nodes, if it were used as an index or a mask
    has_rows: bool  # whether a dim with an entry for each node would be in the graph's order


@dataclass
class Marks:
    tensors: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    sequences: dict[int, tuple[object, Mark]] = field(default_factory=dict)  # lists and arrays of integers, by id
    positions: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)  # derived from a batch's edges or pairs

    def keep(self, kept: Iterable[tuple[str, object]]) -> None:
        self.sequences.clear()
        for name, value in kept:
            if isinstance(value, Tensor) and not isinstance(value, ShardedTensor):
                self.tensors[value] = Mark(name, not value.is_floating_point(), True)
            elif not isinstance(value, Tensor) and (not isinstance(value, np.ndarray) or value.dtype.kind in "iub"):
                self.sequences[id(value)] = value, Mark(name, True, True)

    def clear(self) -> None:
        self.tensors.clear()
        self.sequences.clear()
        self.positions.clear()

    def of(self, value: object) -> Mark | None:
        if isinstance(value, ShardedTensor):
            return Mark("a table", False, True) if value.rows.is_of_table else None
        if type(value) is Tensor and value._base is not None and value not in self.tensors:
            value = value._base
        if isinstance(value, Tensor):
            return self.tensors.get(value)
        return self.sequences.get(id(value), (None, None))[1]

    def are_positions(self, index: object) -> bool:
        """Whether its values name the batch's rows, as those of `edge_index` do."""
        return isinstance(index, ShardedTensor) and (index in self.positions or index.cache.get(BELOW) is not None)


MARKS = Marks()
