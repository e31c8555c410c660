"""Uniform node samples that every rank derives alone."""

from dataclasses import dataclass

import torch
from torch import Tensor

from scalegnn_kernels import mix, permute


@dataclass(frozen=True)
class Sampler:
    """An epoch is one pseudo-random permutation of the nodes, cut into samples of near-equal size."""

    num_nodes: int
    batch_size: int | None = None  # `None`: each replica takes the whole graph
    seed: int = 0
    replicas: int = 1

    @property
    def steps(self) -> int:
        return 1 if self.batch_size is None else -(-self.num_nodes // (self.batch_size * self.replicas))

    @property
    def num_samples(self) -> int:
        """How many samples an epoch is cut into."""
        return 1 if self.batch_size is None else self.steps * self.replicas

    @property
    def sample_size(self) -> int:
        """The nodes in the largest sample."""
        return -(-self.num_nodes // self.num_samples)

    def nodes(self, epoch: int, step: int, replica: int = 0) -> Tensor | None:
        """A sample's node ids in ascending order, or `None` for all nodes."""
        if self.num_samples == 1:
            return None
        index = step * self.replicas + replica
        start, end = (self.num_nodes * edge // self.num_samples for edge in (index, index + 1))
        ids = permute(torch.arange(start, end, device="cpu"), self.num_nodes, mix(self.seed, epoch))
        ids.numpy().sort()  # NumPy's vectorised sort is several times faster than torch's.
        return ids
