"""Batches of random walks along a metapath, as skip-gram windows. Every rank derives its share alone."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, cycle, islice, pairwise
from typing import Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from lightning_scalegnn.comm import even_bounds
from lightning_scalegnn.graph import AnyGraph, EdgeKey, Graph, NodeKey, edge_sets, ends, known_type, node_sets
from lightning_scalegnn.graph.walks import Walks
from lightning_scalegnn.sampling.local_batch import GridRank, LocalBatch, LocalWindows
from lightning_scalegnn.sampling.resident import Residence
from lightning_scalegnn.sampling.schedule import Schedule
from scalegnn_kernels import Csr, mix, permute, walking

T = TypeVar("T", bound=NodeKey)


def first_ids(counts: Mapping[T, int]) -> dict[T, int]:
    """One table holds all types, in the order of their names, and then a row for where a walk is after a dead end."""
    node_types = sorted(counts, key=str)
    return dict(zip(node_types, accumulate((counts[key] for key in node_types), initial=0), strict=False))


@dataclass(frozen=True, eq=False)
class WalkSampler:
    """A `Sampler`. An epoch starts from each node of the first type, in a new order."""

    graph: AnyGraph
    walks: Walks
    schedule: Schedule
    path: list[Csr]  # by source, and in ids
    offsets: Tensor  # of the type at each step of a walk
    node_types: list[NodeKey]
    num_ids: int

    @classmethod
    def of(cls, graph: AnyGraph, walks: Walks, batch_size: int | None, seed: int) -> Self:
        steps = _metapath(graph, walks)
        counts = {end: node_sets(graph)[end].num_nodes for step in steps for end in ends(step)}
        start = ends(steps[0])[0]
        if counts[start] == 0:
            raise ValueError(f"The walks start at the type {start!r}, which has no nodes. Start at another.")
        visited = [start, *(ends(step)[1] for step in islice(cycle(steps), walks.walk_length))]
        offsets = torch.tensor([first_ids(counts)[node_type] for node_type in visited], device="cpu")
        by_source = {step: _by_source(edge_sets(graph)[step]) for step in dict.fromkeys(steps)}
        path, schedule = [by_source[step] for step in steps], Schedule(counts[start], batch_size, seed)
        return cls(graph, walks, schedule, path, offsets, list(counts), sum(counts.values()) + 1)

    def among(self, replicas: int) -> Self:
        return replace(self, schedule=replace(self.schedule, replicas=replicas))

    def options(self) -> dict[str, object]:
        return self.schedule.options() | {"walks": self.walks}

    def local_batch(self, epoch: int, step: int, replica: int, rank: GridRank) -> LocalBatch:
        schedule, walks = self.schedule, self.walks
        index = step * schedule.replicas + replica
        # The batch's walks start at a run of the epoch's permutation, and each rank takes a run of that.
        sample = index % schedule.num_samples
        batch_start, batch_end = (schedule.num_nodes * edge // schedule.num_samples for edge in (sample, sample + 1))
        bounds = even_bounds(batch_end - batch_start, math.prod(rank.axes))
        first, end = bounds[rank.index : rank.index + 2]
        path, offsets = self._on_device(rank.residence) or (self.path, self.offsets)
        turns = torch.arange(batch_start + first, batch_start + end, device=offsets.device)
        starts, key = permute(turns, schedule.num_nodes, mix(schedule.seed, epoch)), mix(schedule.seed, epoch, index)

        def windows(walk: Callable[[Tensor, Tensor, int, int], Tensor], repeats: int, key: int) -> LocalWindows:
            numbers = torch.arange(first * repeats, end * repeats, device=offsets.device)
            nodes = walk(starts[:, None].expand(-1, repeats).reshape(-1), numbers, walks.walk_length, key)
            per_start = repeats * (walks.walk_length + 2 - walks.context_size)
            ids = walking.windows(nodes, offsets, self.num_ids - 1, walks.context_size)
            return LocalWindows(ids, (np.diff(bounds) * per_start).tolist())

        sizes, repeats = [matrix.num_cols for matrix in self.path], walks.walks_per_node
        positives = windows(partial(walking.walk, path), repeats, mix(key, 0))
        negatives = windows(partial(walking.wander, sizes), repeats * walks.num_negative_samples, mix(key, 1))
        made = [] if offsets.is_cpu else [positives.ids, negatives.ids]
        return LocalBatch(self.graph, windows=(positives, negatives), on_device=made)

    def _on_device(self, residence: Residence | None) -> tuple[list[Csr], Tensor] | None:
        """A walk may lead anywhere, so the device needs all edges of the path."""
        if residence is None:
            return None
        distinct = list(dict.fromkeys(self.path))

        def move_in() -> tuple[list[Csr], Tensor]:
            moved = {matrix: matrix.to(residence.device) for matrix in distinct}
            return [moved[matrix] for matrix in self.path], self.offsets.to(residence.device)

        nbytes = sum(matrix.indptr.nbytes + matrix.indices.nbytes for matrix in distinct)
        return residence.whole("walks", "the adjacency", nbytes, move_in, owner=self.offsets)


def _metapath(graph: AnyGraph, walks: Walks) -> list[EdgeKey]:
    if not walks.metapath:
        if not isinstance(graph, Graph):
            raise ValueError(f"Walks on a typed graph need a `metapath`, a list of some of {list(graph.relations)}.")
        return [None]
    steps = [known_type("metapath", step, edge_sets(graph)) for step in walks.metapath]
    for before, after in pairwise([*steps, steps[0]] if walks.walk_length > len(steps) else steps):
        end, start = ends(before)[1], ends(after)[0]
        if end != start:
            raise ValueError(
                f"The metapath does not join: {before} ends at {end!r}, but {after}, which follows it in a walk "
                f"of {walks.walk_length} steps, starts at {start!r}. Put an edge type between them."
            )
    return steps


def _by_source(edges: Graph) -> Csr:
    sources, targets = edges.ends_by_entry()
    return Csr.from_coo(sources, targets, (edges.num_sources, edges.num_nodes))[0]
