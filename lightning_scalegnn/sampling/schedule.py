"""How an epoch is cut into samples, and which nodes each one has. Every rank derives that alone."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from lightning_scalegnn.graph import NodeKey
from lightning_scalegnn.sampling.subset import Draw, Members, Others, Population, Subset
from scalegnn_kernels import mix


class Split:
    """A split's nodes, given as ascending slots, and all the others."""

    def __init__(self, slots: np.ndarray, num_nodes: int) -> None:
        self.inside, self.outside = Members(slots), Others(slots, num_nodes)


@dataclass(frozen=True)
class Schedule:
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

    def nodes(self, epoch: int, step: int, replica: int = 0) -> Subset | None:
        """`None` stands for all nodes."""
        if self.sample_size == self.num_nodes:
            return None
        return Subset(*self._draws(mix(self.seed, epoch), step * self.replicas + replica))

    def subsets(self, epoch: int, step: int, replica: int) -> dict[NodeKey, Subset | None]:
        """By node type."""
        return {None: self.nodes(epoch, step, replica)}

    def options(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "split"}

    def _draws(self, key: int, index: int) -> list[Draw]:
        return [_piece(Population(self.num_nodes), key, index, self.num_samples)]


@dataclass(frozen=True, kw_only=True)
class FractionSchedule(Schedule):
    """Each sample has `batch_size` nodes, a `fraction` of them from the split. An epoch covers the split."""

    batch_size: int
    split: Split
    fraction: float

    @property
    def from_split(self) -> int:
        """Where the split or the rest has too few nodes, the other makes up for it."""
        wanted = max(round(self.fraction * self.sample_size), 1, self.sample_size - self.split.outside.size)
        return min(wanted, self.split.inside.size)

    @property
    def steps(self) -> int:
        return -(-self.split.inside.size // (self.from_split * self.replicas))

    @property
    def sample_size(self) -> int:
        return min(self.batch_size, self.num_nodes)

    def _draws(self, key: int, index: int) -> list[Draw]:
        counts = (self.split.inside, self.from_split), (self.split.outside, self.sample_size - self.from_split)
        return [Draw(population, key, index * count % population.size, count) for population, count in counts if count]


@dataclass(frozen=True, kw_only=True)
class EvaluationSchedule(Schedule):
    """Each of the split's nodes is in one sample, and each sample has as many of them as the next, give or take one.

    So no sample is without a node to score, and a plain mean over the samples is close to the mean over the nodes.
    """

    split: Split

    @property
    def steps(self) -> int:
        return max(min(self._pieces, self.split.inside.size), 1)

    @property
    def sample_size(self) -> int:
        return -(-self.split.inside.size // self.steps) + -(-self.split.outside.size // self._pieces)

    def nodes(self, epoch: int, step: int, replica: int = 0) -> Subset | None:
        """Every epoch, and every replica, scores the same samples."""
        if self._pieces == 1:
            return None
        key, (inside, outside) = mix(self.seed), (self.split.inside, self.split.outside)
        return Subset(_piece(inside, key, step, self.steps), _piece(outside, key, step, self._pieces))

    @property
    def _pieces(self) -> int:
        return -(-self.num_nodes // (self.batch_size or self.num_nodes))


@dataclass(frozen=True, kw_only=True)
class TypedSchedule(Schedule):
    """Each type is cut into samples by itself. Without `sizes`, into equally many, of `batch_size` nodes together.

    With them, an epoch covers the type that takes the most samples, and the others start again in a new order.
    """

    counts: Mapping[NodeKey, int]
    sizes: Mapping[NodeKey, int] | None = None  # A type that is left out is whole.

    @property
    def steps(self) -> int:
        return super().steps if self.sizes is None else -(-max(self._wanted.values()) // self.replicas)

    @property
    def num_samples(self) -> int:
        return super().num_samples if self.sizes is None else self.steps * self.replicas

    @property
    def sample_size(self) -> int:
        return sum(-(-self.counts[node_type] // pieces) for node_type, pieces in self._pieces.items())

    def subsets(self, epoch: int, step: int, replica: int) -> dict[NodeKey, Subset | None]:
        subsets: dict[NodeKey, Subset | None] = {}
        for number, (node_type, pieces) in enumerate(self._pieces.items()):
            turn, index = divmod(step * self.replicas + replica, pieces)
            draw = _piece(Population(self.counts[node_type]), mix(self.seed, epoch, number, turn), index, pieces)
            subsets[node_type] = Subset(draw) if pieces > 1 else None
        return subsets

    @property
    def _wanted(self) -> dict[NodeKey, int]:
        """The samples that each type would need by itself."""
        sizes = self.sizes or {}
        return {key: -(-max(count, 1) // sizes.get(key, count + 1)) for key, count in self.counts.items()}

    @property
    def _pieces(self) -> dict[NodeKey, int]:
        if self.sizes is None:
            return dict.fromkeys(self.counts, self.num_samples)
        most = max(self._wanted.values())
        return {key: self.num_samples if wanted == most > 1 else wanted for key, wanted in self._wanted.items()}


def _piece(population: Population, key: int, index: int, pieces: int) -> Draw:
    start, end = (population.size * edge // pieces for edge in (index, index + 1))
    return Draw(population, key, start, end - start)
