"""Samples of one graph for training, and the whole graph for everything else."""

import operator
from pathlib import Path
from typing import Any

import lightning.pytorch
import pytorch_lightning
import torch
from torch import Tensor
from torch_geometric.data import Data, Dataset

from lightning_scalegnn.graph.graph import Graph, Kind
from lightning_scalegnn.graph.readers import read
from lightning_scalegnn.graph.sampler import Sampler
from lightning_scalegnn.loader import SampleLoader


class ScaleGNNDataModule(lightning.pytorch.LightningDataModule, pytorch_lightning.LightningDataModule):  # type: ignore[misc]
    """Serves a graph to any strategy: as sharded batches to `"scalegnn"`, and as ordinary ones to the others.

    A batch is a PyG `Data` with the graph's attributes and `n_id`. Validation, test and prediction get the whole
    graph in one batch.

    Args:
        data: A `Data`, a dataset of one graph, or the path of a `.npz` file. It is never changed.
        batch_size: Nodes in a sample. `None` trains on the whole graph, one step an epoch.
        rescale: Make each sum over a sample's neighbours an unbiased estimate of the whole graph's.
        seeds_first: Put the split's nodes first and set `batch.batch_size`, as `NeighborLoader` does.
        seed: Fixes the samples.
        input_train_nodes: A mask or list of node ids that becomes `train_mask`. By default the graph's own.
        input_val_nodes: The same for `val_mask`.
        input_test_nodes: The same for `test_mask`.
    """

    def __init__(
        self,
        data: str | Path | Data | Dataset,
        batch_size: int | None = None,
        *,
        rescale: bool = False,
        seeds_first: bool = False,
        seed: int = 0,
        input_train_nodes: Any = None,
        input_val_nodes: Any = None,
        input_test_nodes: Any = None,
    ) -> None:
        super().__init__()
        self.batch_size = None if batch_size is None else _whole_number("batch_size", batch_size)
        if self.batch_size is not None and self.batch_size < 2:
            raise ValueError(
                f"`batch_size` is {batch_size}, but a sample needs at least 2 nodes to hold an edge. Pass the number "
                "of nodes in a sample, or `None` for the whole graph."
            )
        self.rescale, self.seeds_first, self.seed = rescale, seeds_first, _whole_number("seed", seed)
        self._graph = Graph(read(data), {"train": input_train_nodes, "val": input_val_nodes, "test": input_test_nodes})
        self._check_graph()

    def train_dataloader(self) -> SampleLoader:
        rank, world_size = (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)
        plan = Sampler(self._graph.num_nodes, self.batch_size, self.seed, world_size)
        repeats = bool(getattr(self.trainer, "overfit_batches", 0))
        return SampleLoader(self._graph, plan, rank, self._seeds("train"), self.rescale, repeats)

    def val_dataloader(self) -> SampleLoader:
        return self._whole_graph("val")

    def test_dataloader(self) -> SampleLoader:
        return self._whole_graph("test")

    def predict_dataloader(self) -> SampleLoader:
        return self._whole_graph(None)

    def _whole_graph(self, split: str | None) -> SampleLoader:
        return SampleLoader(self._graph, Sampler(self._graph.num_nodes), seeds=self._seeds(split))

    def _seeds(self, split: str | None) -> Tensor | None:
        if not self.seeds_first:
            return None
        mask = self._graph.mask(split) if split else torch.ones((), dtype=torch.bool).expand(self._graph.num_nodes)
        if mask is None or mask.dtype != torch.bool or mask.ndim != 1:
            found = "no such mask" if mask is None else f"one of dtype {mask.dtype} and shape {list(mask.shape)}"
            raise ValueError(
                f"`seeds_first=True` needs a flat boolean `{split}_mask`, but the graph has {found}. "
                f"Pass `input_{split}_nodes`."
            )
        return mask

    def _check_graph(self) -> None:
        train_mask = self._graph.mask("train")
        if train_mask is not None and not train_mask.any():
            raise ValueError(
                "The graph has no training nodes: `train_mask` selects none. Pass `input_train_nodes`, or delete "
                "the mask if you only evaluate."
            )
        if not self.seeds_first and (self.batch_size or self._graph.num_nodes) >= self._graph.num_nodes:
            return
        for name, (kind, value, _) in self._graph.attributes.items():
            if kind is not Kind.EDGE_INDEX and "index" in name and getattr(value, "ndim", 0) == 2:
                raise ValueError(
                    f"`{name}` holds node ids, which a sample or `seeds_first` would renumber, and only `edge_index` "
                    "is renumbered with them. Delete it, or train on the whole graph with `batch_size=None`."
                )


def _whole_number(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"`{name}` is {value!r}, but must be a whole number.") from None
