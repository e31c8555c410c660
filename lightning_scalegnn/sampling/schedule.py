"""How an epoch is cut into samples, and which nodes each one has. Every rank derives that alone."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from lightning_scalegnn.graph import NodeKey
from lightning_scalegnn.sampling.subset import Complement, Draw, Members, Population, Subset
from scalegnn_kernels import mix


class Split:
    """A split's nodes, given as ascending slots of their type, and all the others.

    Args:
        counts: The nodes of each type.
    """

    def __init__(self, slots: np.ndarray, node_type: NodeKey, counts: Mapping[NodeKey, int]) -> None:
        self.node_type, self.inside, self.outside = node_type, Members(slots), Complement(slots, counts[node_type])
        self.pools = {key: self.outside if key == node_type else Population(count) for key, count in counts.items()}

    def subsets(self, inside: Draw, others: Mapping[NodeKey, Draw]) -> dict[NodeKey, Subset | None]:
        return {key: Subset(inside, draw) if key == self.node_type else Subset(draw) for key, draw in others.items()}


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
        key, index = mix(self.seed, epoch), step * self.replicas + replica
        return Subset(_piece(Population(self.num_nodes), key, index, self.num_samples))

    def subsets(self, epoch: int, step: int, replica: int) -> dict[NodeKey, Subset | None]:
        """By node type."""
        return {None: self.nodes(epoch, step, replica)}

    def options(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "split"}


@dataclass(frozen=True, kw_only=True)
class FractionSchedule(Schedule):
    """Each sample has `batch_size` nodes, a `fraction` of them from the split. An epoch covers the split."""

    batch_size: int
    split: Split
    fraction: float
    sizes: Mapping[NodeKey, int] | None = None  # of each type. Without them, the other nodes are all equally likely.

    @property
    def from_split(self) -> int:
        """Where the split or the rest has too few nodes, the other makes up for it."""
        split, size = self.split, self.sample_size
        size, rest = (size, self._rest) if self.sizes is None else (self.sizes[split.node_type], split.outside.size)
        return min(max(round(self.fraction * size), 1, size - rest), split.inside.size)

    @property
    def steps(self) -> int:
        return -(-self.split.inside.size // (self.from_split * self.replicas))

    @property
    def sample_size(self) -> int:
        return min(self.batch_size, self.num_nodes)

    def subsets(self, epoch: int, step: int, replica: int) -> dict[NodeKey, Subset | None]:
        split, key, index = self.split, mix(self.seed, epoch), step * self.replicas + replica
        if self.sample_size == self.num_nodes:
            return dict.fromkeys(split.pools)

        def draw(population: Population, count: int) -> Draw:
            return Draw(population, key, index * count % max(population.size, 1), count)

        others = {node_type: draw(pool, self._from_pool(node_type)) for node_type, pool in split.pools.items()}
        return split.subsets(draw(split.inside, self.from_split), others)

    @property
    def _rest(self) -> int:
        return self.num_nodes - self.split.inside.size

    def _from_pool(self, node_type: NodeKey) -> int:
        if self.sizes is not None:
            return self.sizes[node_type] - self.from_split * (node_type == self.split.node_type)
        return round((self.sample_size - self.from_split) * self.split.pools[node_type].size / max(self._rest, 1))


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
        others = sum(-(-pool.size // self._pieces) for pool in self.split.pools.values())
        return -(-self.split.inside.size // self.steps) + others

    def subsets(self, epoch: int, step: int, replica: int) -> dict[NodeKey, Subset | None]:
        """Every epoch, and every replica, scores the same samples."""
        split, key = self.split, mix(self.seed)
        if self._pieces == 1:
            return dict.fromkeys(split.pools)
        others = {node_type: _piece(pool, key, step, self._pieces) for node_type, pool in split.pools.items()}
        return split.subsets(_piece(split.inside, key, step, self.steps), others)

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
