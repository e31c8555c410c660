"""Batches for evaluation that are drawn as training's were, and score each node or pair of a split once."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from lightning_scalegnn.graph import NodeKey
from lightning_scalegnn.sampling.local_batch import GridRank, LocalBatch, LocalNodes
from lightning_scalegnn.sampling.neighbours import NeighbourSampler
from lightning_scalegnn.sampling.schedule import Schedule, Split, _piece
from lightning_scalegnn.sampling.subset import Population, Subset
from scalegnn_kernels import mix


@dataclass(frozen=True, kw_only=True)
class PieceSchedule(Schedule):
    """Each node type is cut into its own number of pieces, and a sample has one piece of each.

    With a `split`, each of its nodes is in one sample, and no sample is without one.
    """

    counts: Mapping[NodeKey, int]
    pieces: Mapping[NodeKey, int]  # A type that is left out is whole.
    split: Split | None = None

    @property
    def steps(self) -> int:
        if self.split is None:
            return max(self.pieces.values(), default=1)
        return max(min(self.pieces.get(self.split.node_type, 1), self.split.inside.size), 1)

    @property
    def sample_size(self) -> int:
        return sum(-(-count // self.pieces.get(node_type, 1)) for node_type, count in self.counts.items())

    def subsets(self, epoch: int, step: int, replica: int) -> dict[NodeKey, Subset | None]:
        subsets: dict[NodeKey, Subset | None] = {}
        for number, (node_type, count) in enumerate(self.counts.items()):
            pieces = self.pieces.get(node_type, 1)
            turn, index = divmod(step, pieces)
            key = mix(self.seed, epoch, number, turn)
            if pieces == 1:
                subsets[node_type] = None
            elif self.split is None or node_type != self.split.node_type:
                subsets[node_type] = Subset(_piece(Population(count), key, index, pieces))
            else:
                inside = _piece(self.split.inside, key, step, self.steps)
                subsets[node_type] = Subset(inside, _piece(self.split.outside, key, index, pieces))
        return subsets


@dataclass(frozen=True, eq=False, kw_only=True)
class SeedNodes(LocalNodes):
    """Their attribute `mask` selects only the first `num_seeds`."""

    mask: str
    num_seeds: int

    def values(self, name: str) -> Tensor:
        values = super().values(name)
        if name != self.mask:
            return values
        return values & (self.partition.own_positions < self.num_seeds).to(values.device)


@dataclass(frozen=True)
class SeedScorer(NeighbourSampler):
    """A step that was written for the whole graph may select by the split's mask, and not by `batch_size`.

    It must not score the split's nodes that are merely neighbours here, with too few hops of their own.
    """

    node_type: NodeKey
    mask: str

    def local_batch(self, epoch: int, step: int, replica: int, rank: GridRank) -> LocalBatch:
        local = super().local_batch(epoch, step, replica, rank)
        own = local.nodes[self.node_type]
        count = local.extras[self.node_type]["batch_size"].value
        seeds = SeedNodes(own.graph, own.partition, own.offloader, own.residence, mask=self.mask, num_seeds=count)
        return replace(local, nodes={**local.nodes, self.node_type: seeds})
