"""Graphs to try things on."""

import torch
from torch_geometric.data import Data

from lightning_scalegnn.io.npz import read_npz

__all__ = ["read_npz", "synthetic"]


def synthetic(
    num_nodes: int = 8000, num_classes: int = 8, num_features: int = 32, degree: int = 40, seed: int = 0
) -> Data:
    """An undirected graph whose noisy features say little of a node's class, and whose neighbourhoods say more.

    The nodes are split 60/20/20 by `train_mask`, `val_mask` and `test_mask`.
    """
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(num_classes, (num_nodes,), generator=generator)
    centres = torch.randn(num_classes, num_features, generator=generator) * 1.3 / num_features**0.5
    x = centres[y] + torch.randn(num_nodes, num_features, generator=generator)

    sources, anywhere = torch.randint(num_nodes, (2, num_nodes * degree // 2), generator=generator)
    by_class, sizes = y.argsort(stable=True), y.bincount(minlength=num_classes)
    classmates = by_class[(sizes.cumsum(0) - sizes)[y[sources]] + anywhere % sizes[y[sources]]]
    targets = torch.where(torch.rand(len(sources), generator=generator) < 0.3, classmates, anywhere)
    pairs = torch.cat([sources * num_nodes + targets, targets * num_nodes + sources]).unique()
    edge_index = torch.stack([pairs // num_nodes, pairs % num_nodes])

    fifth = torch.randperm(num_nodes, generator=generator) % 5
    edge_index = edge_index[:, edge_index[0] != edge_index[1]]
    return Data(x=x, edge_index=edge_index, y=y, train_mask=fifth < 3, val_mask=fifth == 3, test_mask=fifth == 4)
