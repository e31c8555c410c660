"""What `scalegnn info` tells, counted once from the finished arrays."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_scalegnn.graph.statistics import statistics_of
from lightning_scalegnn.graph.store.format import spans

_MAX_CLASSES = 1 << 16
_MAX_FEATURES = 100_000  # Every rank reads the manifest.


def summarise(indptr: Tensor, nodes: Mapping[str, Tensor], num_class_names: int) -> dict[str, object]:
    masks = {split: nodes.get(f"{split}_mask") for split in ("train", "val", "test")}
    return {
        "degrees": _degrees(indptr),
        "classes": _classes(nodes["y"], num_class_names) if "y" in nodes else None,
        "splits": {split: split_sizes(mask) for split, mask in masks.items() if mask is not None},
    }


def _degrees(indptr: Tensor) -> dict[str, float]:
    num_nodes, num_edges = len(indptr) - 1, int(indptr[-1])
    lowest, highest, zero = num_edges, 0, 0
    for start, stop in spans(num_nodes):
        degrees = indptr[start : stop + 1].diff()
        lowest, highest = min(lowest, int(degrees.min())), max(highest, int(degrees.max()))
        zero += int((degrees == 0).sum())
    return {"min": lowest, "mean": num_edges / max(num_nodes, 1), "max": highest, "zero": zero}


def longest(bounds: Tensor) -> int:
    return int(_degrees(bounds)["max"])


def _classes(y: Tensor, at_least: int) -> dict[str, object] | None:
    """`None` unless a node has one label, a whole number. NaN and negative numbers mean that it has none."""
    if y.numel() != len(y) or y.is_complex():
        return None
    sizes = torch.zeros(at_least, dtype=torch.long)
    for start, stop in spans(len(y)):
        labels = y[start:stop].double().nan_to_num(-1).view(-1)
        if (labels != labels.round()).any() or labels.max() >= max(_MAX_CLASSES, at_least):
            return None
        counts = labels[labels >= 0].long().bincount(minlength=len(sizes))
        counts[: len(sizes)] += sizes
        sizes = counts
    return {"count": len(sizes), "sizes": sizes.tolist(), "unlabelled": len(y) - int(sizes.sum())}


def split_sizes(mask: Tensor) -> int | list[int]:
    """The nodes that are selected; for each split, if the mask has a column for each of several."""
    rows = mask.view(len(mask), math.prod(mask.shape[1:]))
    sizes = torch.zeros(rows.size(1), dtype=torch.long)
    for start, stop in spans(len(rows), 8 * rows.size(1)):
        sizes += rows[start:stop].bool().sum(0)
    return int(sizes) if len(sizes) == 1 else sizes.tolist()


def recorded_statistics(nodes: Mapping[str, Tensor]) -> dict[str, Any] | None:
    """Those of `x`, from the training nodes if there is one split."""
    x, mask = nodes.get("x"), nodes.get("train_mask")
    if x is None or x.ndim != 2 or x.is_complex() or x.size(1) > _MAX_FEATURES:
        return None
    return dict(statistics_of(x, mask if mask is not None and mask.ndim == 1 and mask.dtype == torch.bool else None))
