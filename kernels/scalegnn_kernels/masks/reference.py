"""The reading of masks in plain torch, which the kernel must agree with."""

import torch
from torch import Tensor


def take_in_torch(bits: Tensor, ids: Tensor, first: int, count: int, run: int) -> tuple[list[Tensor], Tensor]:
    """Each mask at these ids, and how many of each run of the ids they select, as `[runs, count]`."""
    own = bits.index_select(0, ids - first)
    masks = [(own >> bit & 1).bool() for bit in range(count)]
    padding = own.new_zeros((-len(ids) % run, count), dtype=torch.bool)
    runs = -(-len(ids) // run)
    return masks, torch.cat([torch.stack(masks, 1), padding]).view(runs, run, count).sum(1)
