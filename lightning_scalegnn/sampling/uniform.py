"""The paper's sampler: a batch is the subgraph that a uniform sample of the nodes induces."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from lightning_scalegnn.graph import AnyGraph, NodeKey, ends, node_sets
from lightning_scalegnn.sampling.links import Pairs, PairsKey
from lightning_scalegnn.sampling.local_batch import GridRank, LocalBatch
from lightning_scalegnn.sampling.sample import Listing, Sample
from lightning_scalegnn.sampling.schedule import Schedule
from lightning_scalegnn.sampling.subset import Listed, Subset
from scalegnn_kernels import mix


@dataclass(frozen=True, eq=False)
class UniformSampler:
    """A `Sampler`.

    Attributes:
        seeds: With `seeds_first`, the name of the mask whose nodes come first.
        target: The pairs that get negatives, and that `by_pair` draws.
        by_pair: If given, an epoch covers those pairs instead of the nodes, and a sample also holds their ends.
    """

    graph: AnyGraph
    by_node: Schedule
    seeds: str | None = None
    rescale: bool = False
    pairs: Mapping[PairsKey, Pairs] = field(default_factory=dict)
    target: PairsKey | None = None
    by_pair: Schedule | None = None
    listing: Listing | None = None

    @property
    def schedule(self) -> Schedule:
        return self.by_pair or self.by_node

    def among(self, replicas: int) -> Self:
        by_pair = None if self.by_pair is None else replace(self.by_pair, replicas=replicas)
        return replace(self, by_node=replace(self.by_node, replicas=replicas), by_pair=by_pair)

    def options(self) -> dict[str, object]:
        options = self.by_node.options()
        if self.by_pair is not None:
            options |= {f"edge_{name}": value for name, value in self.by_pair.options().items()}
        negatives = [(pairs.mode, pairs.amount) for pairs in self.pairs.values()]
        if self.listing is not None and self.listing.slots is not None:
            options["seeds"] = zlib.crc32(self.listing.slots.numpy().data)
        return options | {"seeds_first": self.seeds, "rescale": self.rescale, "neg_sampling": negatives}

    def local_batch(self, epoch: int, step: int, replica: int, rank: GridRank) -> LocalBatch:
        sample = self.sample(epoch, step, replica)
        if rank.residence is not None and rank.axes != (1, 1, 1) and self.by_pair is None:
            epochs, following = divmod(step + 1, self.schedule.steps)
            sample = replace(sample, following=self.by_node.subsets(epoch + epochs, following, replica))
        return sample.local_batch(rank)

    def sample(self, epoch: int, step: int, replica: int) -> Sample:
        # An epoch over the pairs may outlast several over the nodes.
        turns = -(-self.schedule.steps // self.by_node.steps)
        turn, node_step = divmod(step, self.by_node.steps)
        subsets = self.by_node.subsets(epoch * turns + turn, node_step, replica)
        pairs = dict(self.pairs)
        if self.target is not None:
            drawn = None
            if self.by_pair is not None:
                drawn = self.by_pair.nodes(epoch, step, replica) or Listed.everything(self.by_pair.num_nodes)
            key = mix(self.by_node.seed, epoch, step * self.by_node.replicas + replica)
            pairs[self.target] = target = replace(pairs[self.target], drawn=drawn, key=key)
            node_types = ends(self.target[0])
            if drawn is not None and any(subsets[node_type] is not None for node_type in node_types):
                for node_type, slots in zip(node_types, target.end_slots(), strict=True):
                    subsets[node_type] = self._union(node_type, subsets[node_type], slots)
        return Sample(self.graph, subsets, self.seeds, self.rescale, pairs, listing=self.listing)

    def _union(self, node_type: NodeKey, subset: Subset | None, slots: np.ndarray) -> Subset | None:
        if subset is None:
            return None
        (drawn,) = subset.within([(0, node_sets(self.graph)[node_type].num_nodes)])
        return Listed(np.union1d(drawn, slots))
