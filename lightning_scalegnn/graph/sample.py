"""The class of a batch without types. A saved batch holds this module's name, so it must stay."""

from typing import Any, Self

from torch import Tensor
from torch_geometric.data import Data


class SampleData(Data):
    def __getattr__(self, key: str) -> object:
        if key == "batch_size" and key not in vars(self)["_store"]:
            raise AttributeError(
                "This batch has no `batch_size`, as its rows are in id order. For a module written for "
                "`NeighborLoader`, pass `seeds_first=True` to ScaleGNNDataModule: it puts the split's nodes first."
            )
        return super().__getattr__(key)

    def to(self, device: Any, *args: str, non_blocking: bool = False) -> Self:
        """As `Data.to`, which a Trainer calls in each step, and which makes nine calls for each attribute."""
        if args:
            return super().to(device, *args, non_blocking=non_blocking)
        values = vars(self)["_store"]._mapping
        others = []
        for name, value in values.items():
            if isinstance(value, Tensor):
                values[name] = value.to(device=device, non_blocking=non_blocking)
            elif type(value) is not int and not (type(value) is list and {*map(type, value)} <= {int}):
                others.append(name)
        return super().to(device, *others, non_blocking=non_blocking) if others else self
