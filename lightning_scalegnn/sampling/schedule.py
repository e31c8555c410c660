"""Which sample each step gets: its nodes of each type, and its pairs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lightning_scalegnn.graph.graph import Graph
from lightning_scalegnn.graph.typed import TypedGraph, ends, node_sets
from lightning_scalegnn.sampling.links import Pairs, Place
from lightning_scalegnn.sampling.sample import Sample, TypedSample
from lightning_scalegnn.sampling.subset import Listed, Population, Subset
from lightning_scalegnn.sampling.uniform import Sampler, piece
from scalegnn_kernels import mix


@dataclass(frozen=True, kw_only=True)
class TypedSampler(Sampler):
    """Each type is cut into samples by itself. Without `sizes`, into equally many, of `batch_size` nodes together.

    With them, an epoch covers the type that takes the most samples, and the others start again in a new order.
    """

    counts: Mapping[str, int]
    sizes: Mapping[str, int] | None = None  # A type that is left out is whole.

    @property
    def steps(self) -> int:
        return super().steps if self.sizes is None else -(-max(self._wanted.values()) // self.replicas)

    @property
    def num_samples(self) -> int:
        return super().num_samples if self.sizes is None else self.steps * self.replicas

    @property
    def sample_size(self) -> int:
        return sum(-(-self.counts[kind] // pieces) for kind, pieces in self._pieces.items())

    def subsets(self, epoch: int, step: int, replica: int) -> dict[Any, Subset | None]:
        subsets: dict[Any, Subset | None] = {}
        for number, (kind, pieces) in enumerate(self._pieces.items()):
            turn, index = divmod(step * self.replicas + replica, pieces)
            draw = piece(Population(self.counts[kind]), mix(self.seed, epoch, number, turn), index, pieces)
            subsets[kind] = Subset(draw) if pieces > 1 else None
        return subsets

    @property
    def _wanted(self) -> dict[str, int]:
        return {
            kind: -(-max(count, 1) // (self.sizes or {}).get(kind, count + 1)) for kind, count in self.counts.items()
        }

    @property
    def _pieces(self) -> dict[str, int]:
        if self.sizes is None:
            return dict.fromkeys(self.counts, self.num_samples)
        most = max(self._wanted.values())
        return {kind: self.num_samples if wanted == most > 1 else wanted for kind, wanted in self._wanted.items()}


@dataclass(frozen=True, eq=False)
class Schedule:
    """A stage's samples.

    Attributes:
        seeds: With `seeds_first`, the name of the mask whose nodes come first.
        target: The pairs that get negatives, and that `by_pair` draws.
        by_pair: If given, an epoch covers those pairs instead of the nodes, and a sample also holds their ends.
    """

    graph: Graph | TypedGraph
    nodes: Sampler
    seeds: str | None = None
    rescale: bool = False
    pairs: Mapping[Place, Pairs] = field(default_factory=dict)
    target: Place | None = None
    by_pair: Sampler | None = None

    @property
    def epoch(self) -> Sampler:
        """The sampler that sets an epoch's length."""
        return self.by_pair or self.nodes

    def among(self, replicas: int) -> "Schedule":
        by_pair = self.by_pair and replace(self.by_pair, replicas=replicas)
        return replace(self, nodes=replace(self.nodes, replicas=replicas), by_pair=by_pair)

    def sample(self, epoch: int, step: int, replica: int) -> Sample | TypedSample:
        turns = -(-self.epoch.steps // self.nodes.steps)
        subsets = self.nodes.subsets(epoch * turns + step // self.nodes.steps, step % self.nodes.steps, replica)
        pairs = dict(self.pairs)
        if self.target is not None:
            drawn = None
            if self.by_pair is not None:
                drawn = self.by_pair.nodes(epoch, step, replica) or Listed.everything(self.by_pair.num_nodes)
            key = mix(self.nodes.seed, epoch, step * self.nodes.replicas + replica)
            pairs[self.target] = target = pairs[self.target].drawing(drawn, key)
            if drawn is not None and any(subsets[end] is not None for end in ends(self.target[0])):
                for end, slots in zip(ends(self.target[0]), target.end_slots(), strict=True):
                    subsets[end] = self._with(subsets[end], end, slots)
        if isinstance(self.graph, TypedGraph):
            return TypedSample(self.graph, subsets, pairs)
        return Sample(self.graph, subsets[None], self.seeds, self.rescale, pairs)

    def _with(self, subset: Subset | None, kind: Any, slots: np.ndarray) -> Subset | None:
        if subset is None:
            return None
        return Listed(np.union1d(subset.within([(0, node_sets(self.graph)[kind].num_nodes)])[0], slots))
