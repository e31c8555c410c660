"""The layout of a batch's nodes."""

import zlib
from typing import TypeAlias

import numpy as np
from torch import Tensor

from lightning_scalegnn.comm import Grid
from lightning_scalegnn.sampling import LocalNodes
from lightning_scalegnn.sampling.hops import HopPartition
from lightning_scalegnn.tensor import CacheKey, Layout, Selection
from lightning_scalegnn.utils.caching import cached_method
from lightning_scalegnn.utils.device import upload

# The nodes that an index names: those of each row for a list of edges or pairs, else one type's. Empty if unknown.
Ends: TypeAlias = tuple[Layout, ...]
ENDS = CacheKey[Ends]()


class NodeLayout(Layout):
    """Those of one type. Every rank can work out where each of them is, so nothing here communicates.

    Attributes:
        seeds: With `seeds_first`, the name of the mask whose nodes come first.
        steps: How many batches have had these rows.
    """

    def __init__(self, nodes: LocalNodes, grid: Grid, rescale: bool, seeds: str | None = None) -> None:
        self.graph, self.partition, self.rescale = nodes.graph, nodes.partition, rescale
        keys = upload(self.partition.own_keys(), grid.device)
        super().__init__(grid, self.partition.num_nodes, self.partition.hop_bounds[-1], keys, None)
        self.num_seeds = self.length if self.partition.num_seeds is None else self.partition.num_seeds
        self.seeds, self.steps = seeds, 0
        self.is_sample = not self.partition.is_whole
        self.is_whole_in_other_order = self.length == self.graph.num_nodes and not self.partition.is_in_id_order
        self.is_trimmed = self.partition.is_in_hop_order and grid.replica.size == 1 and grid.offloader is None
        self.least_trimmed = 0 if self.partition.is_whole else self.num_seeds
        self.seed_counts: list[int] | None = None  # of each rank

    @cached_method
    def checksum(self) -> int:
        """Tells samples of different nodes apart."""
        return zlib.crc32(self.partition.on_host.all_slots.contiguous().numpy().data)

    def counts(self) -> list[int]:
        return self.partition.counts

    def target_counts(self) -> np.ndarray:
        return self.partition.target_counts

    def source_counts(self) -> np.ndarray:
        return self.partition.source_counts

    @cached_method
    def positions(self) -> Tensor:
        return upload(self.partition.own_positions, self.grid.device)

    def places(self, positions: Tensor) -> Tensor:
        return self.partition.places(positions)

    def sliced(self, rows: range) -> Selection:
        """`out[:batch.batch_size]` is the first hop, which a rank can tell without the positions."""
        partition, (first_hop, *later_hops) = self.partition, self.partition.hop_bounds
        if isinstance(partition, HopPartition) and rows == range(len(rows)):
            return self.first(len(rows), partition.counts_before(len(rows)))
        if not later_hops or rows != range(self.num_seeds):
            return super().sliced(rows)
        are_seeds = self.partition.own_keys
        return self.grid.memo.get(("seeds", self), lambda: self.where(are_seeds() < first_hop, self.seed_counts))
