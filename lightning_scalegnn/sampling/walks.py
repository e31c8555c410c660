"""Batches of random walks along a metapath, as skip-gram windows. Every rank derives its share alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, cycle, islice, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_scalegnn.graph.graph import Graph
from lightning_scalegnn.graph.typed import TypedGraph, edge_sets, ends, known_type, node_sets
from lightning_scalegnn.sampling.uniform import Sampler
from scalegnn_kernels import Csr, mix, permute, walking


@dataclass(frozen=True)
class Walks:
    """What to walk. The arguments are those of PyG's `MetaPath2Vec`.

    Args:
        metapath: Edge types, each starting where the one before ends. `None` in a graph without types.
        walk_length: Steps in a walk. The metapath repeats.
        context_size: Nodes in a window.
        walks_per_node: In each epoch, from each node of the first type.
        num_negative_samples: For each walk, so many more that go from its start to uniform nodes of the right types.
    """

    metapath: Sequence[str | Sequence[str]] | None = None
    walk_length: int = 20
    context_size: int = 5
    walks_per_node: int = 1
    num_negative_samples: int = 1

    def __post_init__(self) -> None:
        for name, least in (
            ("walk_length", 1),
            ("context_size", 2),
            ("walks_per_node", 1),
            ("num_negative_samples", 1),
        ):
            if type(value := getattr(self, name)) is not int or value < least:
                raise ValueError(f"`{name}` is {value!r}, but must be a whole number of {least} or more.")
        if self.context_size > self.walk_length + 1:
            raise ValueError(
                f"`context_size` is {self.context_size}, but a walk of {self.walk_length} steps has only "
                f"{self.walk_length + 1} nodes. Make the walks longer or the windows shorter."
            )


def first_ids(counts: dict[Any, int]) -> dict[Any, int]:
    """One table holds all types, in the order of their names, and then a row for where a walk is after a dead end."""
    kinds = sorted(counts, key=str)
    return dict(zip(kinds, accumulate((counts[kind] for kind in kinds), initial=0), strict=False))


@dataclass(frozen=True, eq=False)
class Walker:
    """An epoch starts from each node of the first type, in a new order."""

    graph: Graph | TypedGraph
    walks: Walks
    epoch: Sampler
    path: list[Csr]  # by source, and in ids
    offsets: Tensor  # of the type at each place in a walk
    kinds: list[Any]
    num_ids: int

    @classmethod
    def of(cls, graph: Graph | TypedGraph, walks: Walks, batch_size: int | None, seed: int, replicas: int) -> "Walker":
        steps = _metapath(graph, walks)
        counts = {end: node_sets(graph)[end].num_nodes for step in steps for end in ends(step)}
        kinds = [ends(steps[0])[0], *(ends(step)[1] for step in islice(cycle(steps), walks.walk_length))]
        offsets = torch.tensor([first_ids(counts)[kind] for kind in kinds], device="cpu")
        by_source = {step: _by_source(edge_sets(graph)[step]) for step in dict.fromkeys(steps)}
        if counts[kinds[0]] == 0:
            raise ValueError(f"The walks start at the type {kinds[0]!r}, which has no nodes. Start at another.")
        epoch = Sampler(counts[kinds[0]], batch_size, seed, replicas)
        return cls(
            graph, walks, epoch, [by_source[step] for step in steps], offsets, list(counts), sum(counts.values()) + 1
        )

    def among(self, replicas: int) -> "Walker":
        return replace(self, epoch=replace(self.epoch, replicas=replicas))

    def sample(self, epoch: int, step: int, replica: int) -> "Starts":
        plan, index = self.epoch, step * self.epoch.replicas + replica
        first, end = (plan.num_nodes * (index % plan.num_samples + edge) // plan.num_samples for edge in (0, 1))
        return Starts(self, range(first, end), mix(plan.seed, epoch), mix(plan.seed, epoch, index))


class Starts(NamedTuple):
    """A batch's walks start at these places of the permutation that `order` names."""

    walker: Walker
    turns: range
    order: int
    key: int

    def windows(self, rank: int, ranks: int) -> tuple[Tensor, Tensor]:
        """The `rank`-th run of the positive windows and of the negative ones, `[windows, context_size]` each."""
        walker, walks = self.walker, self.walker.walks
        first, end = self.bounds(ranks)[rank : rank + 2]
        starts = permute(torch.arange(first, end, device="cpu") + self.turns.start, walker.epoch.num_nodes, self.order)

        def made(make: Any, through: Any, repeats: int, key: int) -> Tensor:
            numbers = torch.arange(first * repeats, end * repeats, device="cpu")
            nodes = make(through, starts.repeat_interleave(repeats), numbers, walks.walk_length, key)
            return walking.windows(nodes, walker.offsets, walker.num_ids - 1, walks.context_size)

        sizes, repeats = [matrix.num_cols for matrix in walker.path], walks.walks_per_node
        positives = made(walking.walk, walker.path, repeats, mix(self.key, 0))
        return positives, made(walking.wander, sizes, repeats * walks.num_negative_samples, mix(self.key, 1))

    def bounds(self, ranks: int) -> list[int]:
        """Where each rank's starts begin."""
        return [len(self.turns) * rank // ranks for rank in range(ranks + 1)]

    def windows_per_start(self) -> tuple[int, int]:
        walks = self.walker.walks
        positives = walks.walks_per_node * (walks.walk_length + 2 - walks.context_size)
        return positives, positives * walks.num_negative_samples


def _metapath(graph: Graph | TypedGraph, walks: Walks) -> list[Any]:
    if not walks.metapath:
        if isinstance(graph, TypedGraph):
            raise ValueError(f"Walks on a typed graph need a `metapath`, a list of some of {list(graph.relations)}.")
        return [None]
    steps: list[Any] = [known_type("metapath", step, edge_sets(graph)) for step in walks.metapath]
    for before, after in pairwise([*steps, steps[0]] if walks.walk_length > len(steps) else steps):
        if before[2] != after[0]:
            raise ValueError(
                f"The metapath does not join: {before} ends at {before[2]!r}, but {after}, which follows it in a walk "
                f"of {walks.walk_length} steps, starts at {after[0]!r}. Put an edge type between them."
            )
    return steps


def _by_source(edges: Graph) -> Csr:
    sources, targets = edges.ends_by_entry()
    return Csr.from_coo(sources, targets, (edges.num_sources, edges.num_nodes))[0]
