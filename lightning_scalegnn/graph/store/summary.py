"""What `scalegnn info` tells, counted once from the finished arrays."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_scalegnn.graph.store.format import spans

_MAX_CLASSES = 1 << 16


def summarise(indptr: Tensor, nodes: Mapping[str, Tensor], num_class_names: int) -> dict[str, object]:
    masks = {split: nodes.get(f"{split}_mask") for split in ("train", "val", "test")}
    return {
        "degrees": _degrees(indptr),
        "classes": _classes(nodes["y"], num_class_names) if "y" in nodes else None,
        "splits": {split: _count(mask) for split, mask in masks.items() if mask is not None},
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


def _count(mask: Tensor) -> int:
    """The nodes that are selected, in any column if the mask has one for each of several splits."""
    rows = mask.view(len(mask), math.prod(mask.shape[1:]))
    return sum(int(rows[start:stop].bool().any(1).sum()) for start, stop in spans(len(rows), rows[:1].nbytes))
