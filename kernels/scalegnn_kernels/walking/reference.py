"""Random walks in plain torch, which the kernels must agree with."""

import torch
from torch import Tensor

from scalegnn_kernels.hashing import stream_in_torch


def _below_in_torch(count: Tensor, seed: int, numbers: Tensor, turn: Tensor) -> Tensor:
    bits = stream_in_torch(stream_in_torch(seed, numbers), turn) >> 11 & 2**53 - 1
    return (bits.double() * 2.0**-53 * count).long()


def step_in_torch(nodes: Tensor, numbers: Tensor, indptr: Tensor, indices: Tensor, seed: int, turn: int) -> Tensor:
    if len(indices) == 0:
        return torch.full_like(nodes, -1)
    starts = indptr[nodes.clamp(min=0)]
    degrees = indptr[nodes + 1] - starts
    entries = starts + _below_in_torch(degrees, seed, numbers, torch.full_like(numbers, turn))
    return indices[entries.clamp(max=len(indices) - 1)].long().masked_fill(degrees == 0, -1)


def wander_in_torch(numbers: Tensor, sizes: Tensor, seed: int) -> Tensor:
    turns = torch.arange(len(sizes), device=sizes.device)
    return _below_in_torch(sizes, seed, numbers[:, None], turns).masked_fill(sizes == 0, -1)
