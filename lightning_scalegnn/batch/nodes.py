"""The layout of a batch's nodes."""

import numpy as np
from torch import Tensor

from lightning_scalegnn.comm.grid import Grid
from lightning_scalegnn.sampling.partition import NodePartition
from lightning_scalegnn.sampling.sample import Sample
from lightning_scalegnn.tensor.layout import Layout, Selection
from lightning_scalegnn.utils.caching import cached_method


class NodeLayout(Layout):
    """Those of one type. Every rank can work out where each of them is."""

    def __init__(self, sample: Sample, partition: NodePartition, grid: Grid) -> None:
        keys = partition.own_keys.to(grid.device, non_blocking=True)
        super().__init__(grid, sample.num_nodes, partition.span, keys, None)
        self.sample, self.partition, self.num_seeds = sample, partition, sample.num_nodes

    def counts(self) -> list[int]:
        return self.partition.counts

    def target_counts(self) -> np.ndarray:
        return self.partition.target_counts

    def source_counts(self) -> np.ndarray:
        return self.partition.source_counts

    @cached_method
    def positions(self) -> Tensor:
        return self.partition.own_positions.to(self.grid.device, non_blocking=True)

    def places(self, positions: Tensor) -> Tensor:
        return self.partition.places(positions)

    def sliced(self, rows: range) -> Selection:
        """`out[:batch.batch_size]` is the seeds, which a rank can tell without the positions."""
        if not self.sample.is_reordered or rows != range(self.num_seeds):
            return super().sliced(rows)
        are_seeds = self.partition.own_keys < self.sample.graph.num_nodes
        return self.grid.memo.get(("seeds", self), lambda: self.where(are_seeds, self.num_seeds))
