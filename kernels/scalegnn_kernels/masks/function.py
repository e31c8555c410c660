"""The reading of masks: the choice of a form for their device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels.gpu import examples, guard
from scalegnn_kernels.masks.reference import take_in_torch

_LEAST_RUN = 1024
_MOST_RUNS = 256  # The host adds up their counts, which spares the device another launch.


class TakenMasks(NamedTuple):
    """Some masks at some nodes."""

    masks: list[Tensor]
    counts: Tensor  # `[runs, masks]`. A column's sum is how many nodes that mask selects.


def packed(masks: Sequence[Tensor]) -> Tensor:
    """The bytes for one to eight masks."""
    bits = torch.zeros_like(masks[0], dtype=torch.uint8)
    for bit, mask in enumerate(masks):
        bits |= mask.to(torch.uint8) << bit
    return bits


def take_masks(bits: Tensor, ids: Tensor, first: int, count: int) -> TakenMasks:
    """The first `count` masks at int64 `ids`, which are trusted. The first byte is that of the id `first`."""
    take = _take_in_triton if len(ids) else take_in_torch
    return TakenMasks(*take(bits, ids.contiguous(), first, count, max(_LEAST_RUN, -(-len(ids) // _MOST_RUNS))))


def _example(bits: Tensor, ids: Tensor, first: int, count: int, run: int) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    bits = examples.like(rng.integers(2**count, size=examples.COLUMNS), bits)
    ids = examples.like(7 + rng.integers(examples.COLUMNS, size=sum(examples.ROW_LENGTHS)), ids)
    return bits, ids, 7, count, 2 * len(ids) // 3


_take_in_triton = guard.Guard("masks.take", take_in_torch, _example)
