"""Samples of one graph for training, and the whole graph for everything else."""

import numbers
import operator
from pathlib import Path
from typing import Any

import lightning.pytorch
import pytorch_lightning
import torch
from lightning.pytorch.utilities import rank_zero_info
from torch_geometric.data import Data, Dataset

from lightning_scalegnn.graph.attributes import Kind
from lightning_scalegnn.graph.opening import open_graph
from lightning_scalegnn.graph.sample import EVERY_NODE
from lightning_scalegnn.graph.sampler import EvaluationSampler, FractionSampler, Sampler, Split
from lightning_scalegnn.loader import SampleLoader


class ScaleGNNDataModule(lightning.pytorch.LightningDataModule, pytorch_lightning.LightningDataModule):  # type: ignore[misc]
    """Serves a graph to any strategy: as sharded batches to `"scalegnn"`, and as ordinary ones to the others.

    A batch is a PyG `Data` with the graph's attributes and `n_id`. Prediction gets the whole graph in one batch,
    and so do validation and test unless `eval_batch_size` is given.

    Args:
        data: A `Data`, a PyG or OGB dataset of one graph, or the path of a store, an OGB folder or a `.npz` file.
            It is never changed.
        batch_size: Nodes in a sample. `None` trains on the whole graph, one step an epoch.
        train_fraction: The share of each sample that is drawn from the training nodes. By default all nodes are alike.
        eval_batch_size: Validate and test on samples of about this many nodes, which is approximate.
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
        train_fraction: float | None = None,
        eval_batch_size: int | None = None,
        rescale: bool = False,
        seeds_first: bool = False,
        seed: int = 0,
        input_train_nodes: Any = None,
        input_val_nodes: Any = None,
        input_test_nodes: Any = None,
    ) -> None:
        super().__init__()
        self.batch_size = _sample_size("batch_size", batch_size)
        self.eval_batch_size = _sample_size("eval_batch_size", eval_batch_size)
        self.rescale, self.seeds_first, self.seed = rescale, seeds_first, _whole_number("seed", seed)
        self.train_fraction = train_fraction
        if train_fraction is not None:
            self._check_fraction()
        self._graph = open_graph(data, {"train": input_train_nodes, "val": input_val_nodes, "test": input_test_nodes})
        self._check_graph()
        self._trained_classes: list[Any] | None = None  # what a checkpoint's outputs stand for

    def train_dataloader(self) -> SampleLoader:
        rank, world_size = (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)
        plan = Sampler(self._graph.num_nodes, self.batch_size, self.seed, world_size)
        if self.train_fraction is not None:
            plan = FractionSampler(
                **vars(plan), split=self._split("train", "train_fraction"), fraction=self.train_fraction
            )
        repeats = bool(getattr(self.trainer, "overfit_batches", 0))
        return SampleLoader(self._graph, plan, rank, self._seeds("train"), self.rescale, repeats)

    def val_dataloader(self) -> SampleLoader:
        return self._evaluation("val")

    def test_dataloader(self) -> SampleLoader:
        return self._evaluation("test")

    def predict_dataloader(self) -> SampleLoader:
        return SampleLoader(self._graph, Sampler(self._graph.num_nodes), seeds=EVERY_NODE if self.seeds_first else None)

    def setup(self, stage: str) -> None:
        if stage == "fit":  # A checkpoint, if there is one, is loaded after this.
            self._trained_classes = None

    def state_dict(self) -> dict[str, Any]:
        names = self._trained_classes or self._graph.class_names
        return {"class_names": names} if names else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Each store numbers its own text labels, so a number may stand for another class in the checkpoint."""
        trained, own = state_dict.get("class_names") or [], self._graph.class_names or []
        is_predicting = self.trainer is not None and self.trainer.predicting
        for number, (theirs, ours) in enumerate(zip(trained, own, strict=False)):
            if theirs != ours and not is_predicting:
                raise ValueError(
                    f"Class {number} is {theirs!r} in the checkpoint, but {ours!r} in this graph. Convert tables with "
                    "the same set of labels, or load just the weights with `load_from_checkpoint`."
                )
        self._trained_classes = trained if is_predicting or len(trained) > len(own) else None

    def _evaluation(self, split: str) -> SampleLoader:
        graph, size = self._graph, self.eval_batch_size
        if size is None or size >= graph.num_nodes:
            return SampleLoader(graph, Sampler(graph.num_nodes), seeds=self._seeds(split))
        plan = Sampler(graph.num_nodes, size, self.seed)
        if f"{split}_mask" in graph.attributes:
            plan = EvaluationSampler(**vars(plan), split=self._split(split, "eval_batch_size"))
        rank_zero_info(
            f"The {split} metrics are approximate: they are taken on {plan.steps:,} samples of about "
            f"{plan.sample_size:,} nodes, where a node keeps about {plan.sample_size / graph.num_nodes:.1%} of its "
            "neighbours. `eval_batch_size=None` is exact."
        )
        return SampleLoader(graph, plan, 0, self._seeds(split), self.rescale, repeats=True)

    def _seeds(self, split: str) -> str | None:
        if not self.seeds_first:
            return None
        self._mask(split, "seeds_first=True")
        return f"{split}_mask"

    def _split(self, split: str, option: str) -> Split:
        return Split(self._graph.slots_where(self._mask(split, option)).numpy(), self._graph.num_nodes)

    def _mask(self, split: str, option: str) -> torch.Tensor:
        mask = self._graph.tensor(f"{split}_mask")
        if mask is None or mask.dtype != torch.bool or mask.ndim != 1:
            found = "no such mask" if mask is None else f"one of dtype {mask.dtype} and shape {list(mask.shape)}"
            raise ValueError(
                f"`{option}` needs a flat boolean `{split}_mask`, but the graph has {found}. "
                f"Pass `input_{split}_nodes`."
            )
        return mask

    def _check_fraction(self) -> None:
        fraction = self.train_fraction
        if isinstance(fraction, bool) or not isinstance(fraction, numbers.Real) or not 0 < float(fraction) <= 1:
            raise ValueError(
                f"`train_fraction` is {fraction!r}, but must be a share above 0 and at most 1, or `None` for uniform "
                "samples."
            )
        if self.batch_size is None:
            raise ValueError("`train_fraction` is a share of each sample, so it needs a `batch_size`. Pass one.")
        if self.rescale:
            raise ValueError(
                "`rescale=True` assumes that all nodes are equally likely to be sampled, and with `train_fraction` "
                "they are not. Drop one of the two."
            )

    def _check_graph(self) -> None:
        train_mask = (
            self._graph.tensor("train_mask") if self.train_fraction is None else self._mask("train", "train_fraction")
        )
        if train_mask is not None and not train_mask.any():
            raise ValueError(
                "The graph has no training nodes: `train_mask` selects none. Pass `input_train_nodes`, or delete "
                "the mask if you only evaluate."
            )
        sizes = (self.batch_size, self.eval_batch_size)
        if not self.seeds_first and all(size is None or size >= self._graph.num_nodes for size in sizes):
            return
        for name, (kind, value, _) in self._graph.attributes.items():
            if kind is not Kind.EDGE_INDEX and "index" in name and getattr(value, "ndim", 0) == 2:
                raise ValueError(
                    f"`{name}` holds node ids, which a sample or `seeds_first` would renumber, and only `edge_index` "
                    "is renumbered with them. Delete it, or train on the whole graph with `batch_size=None`."
                )


def _sample_size(name: str, value: Any) -> int | None:
    size = None if value is None else _whole_number(name, value)
    if size is not None and size < 2:
        raise ValueError(
            f"`{name}` is {size}, but a sample needs at least 2 nodes to hold an edge. Pass the number of nodes in a "
            "sample, or `None` for the whole graph."
        )
    return size


def _whole_number(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"`{name}` is {value!r}, but must be a whole number.") from None
