"""The class of a batch without types. A saved batch holds this module's name, so it must stay."""

from torch_geometric.data import Data


class SampleData(Data):
    def __getattr__(self, key: str) -> object:
        if key == "batch_size" and key not in vars(self)["_store"]:
            raise AttributeError(
                "This batch has no `batch_size`, as its rows are in id order. For a module written for "
                "`NeighborLoader`, pass `seeds_first=True` to ScaleGNNDataModule: it puts the split's nodes first."
            )
        return super().__getattr__(key)
