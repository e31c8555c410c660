"""One rank's share of one batch, as a value, and what makes it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from lightning_scalegnn.comm import Grid
from lightning_scalegnn.graph import AnyGraph, Graph, NodeKey, StoreKey, ends
from lightning_scalegnn.graph.attributes import SPLIT_MASKS
from lightning_scalegnn.paging import Offloader
from lightning_scalegnn.sampling.hops import HopPartition, HopSubgraph
from lightning_scalegnn.sampling.links import Pairs, PairsKey
from lightning_scalegnn.sampling.partition import NodePartition
from lightning_scalegnn.sampling.resident import Residence
from lightning_scalegnn.sampling.schedule import Schedule
from lightning_scalegnn.sampling.subgraph import LocalSubgraph, take_in_runs

_HOST = torch.device("cpu")
EVERY_NODE = "*"  # as `LocalBatch.seeds`


def applies_to(seeds: str | None, nodes: Graph) -> bool:
    return seeds is not None and (seeds == EVERY_NODE or nodes.node_mask(seeds) is not None)


@dataclass(frozen=True)
class GridRank:
    """The rank that a `LocalBatch` is for. By default it holds the whole batch, on the host."""

    axes: tuple[int, int, int] = (1, 1, 1)
    coordinates: tuple[int, int, int] = (0, 0, 0)
    device: torch.device = _HOST
    offloader: Offloader | None = None
    reads_ahead: bool = False  # whether a sample's block and features are made at once, rather than when needed
    residence: Residence | None = None  # With one, samples are drawn and cut on the device.
    trains: bool = True  # whether a block's transpose will be needed
    table_owners: int = 0  # among how many ranks the rows of a table are split, if not as the batch's nodes are

    @classmethod
    def of(cls, grid: Grid, residence: Residence | None = None) -> Self:
        """A budget has no room for a second batch, nor for the graph."""
        has_room = grid.offloader is None
        return cls(
            grid.shape.axes, grid.coordinates, grid.device, grid.offloader, has_room, residence if has_room else None
        )

    @property
    def index(self) -> int:
        return int(np.ravel_multi_index(self.coordinates, self.axes))


@dataclass(frozen=True, eq=False)
class LocalNodes:
    """This rank's nodes of one type. `partition` has their ids, keys and counts, and the bounds of the hops."""

    graph: Graph
    partition: NodePartition
    offloader: Offloader | None = None
    residence: Residence | None = None

    @property
    def split_masks(self) -> list[str]:
        """Of `train_mask` and its kin, those that are plain masks of these nodes. Neighbourhoods seldom need them."""
        if self.partition.is_in_hop_order and not self.partition.is_whole:
            return []
        masks = (name for name in self.graph.attributes if name in SPLIT_MASKS)
        return [name for name in masks if self.graph.node_mask(name) is not None]

    def values(self, name: str) -> Tensor:
        """A new copy of an attribute's rows."""
        partition = self.partition
        if self.residence is not None:
            rows = self.residence.rows(self.graph, name, partition.own_range)
            return rows.take(partition.own_slots, lambda: partition.on_host.own_slots)
        if self.offloader is None:
            return self.graph.take(name, partition.own_ids if self.graph.has_rows_by_id else partition.own_slots)
        return take_in_runs(self.graph, name, partition.own_slots, self.graph.node_rows, self.offloader)

    def lists(self, name: str) -> tuple[Tensor, Tensor]:
        """The nodes' lists of ids, joined, and their bounds."""
        return self.graph.take_lists(name, self.graph.node_rows(self.partition.on_host.own_slots))


class NodeValues(NamedTuple):
    """What was read ahead of a rank's nodes of one type. Nothing writes to these tensors while a batch has them."""

    tensors: Mapping[str, Tensor]  # by attribute
    mask_counts: Mapping[str, int]  # how many nodes each of the masks among them selects


class LocalWindows(NamedTuple):
    """This rank's run of a batch's skip-gram windows."""

    ids: Tensor  # `[windows, context_size]`
    counts: list[int]  # the windows of each rank


class Extra(NamedTuple):
    """An attribute that the sampler adds, such as `batch_size`.

    Attributes:
        value: Over nodes, this rank's rows; over edges, nothing, as that is `EDGE_IDS`; otherwise all of it.
        dim: The one that runs over the pairs.
        below: For positions of nodes, what they are below. A tensor of two rows has a bound for each.
    """

    value: Any
    over: Literal["nodes", "edges", "pairs"] | None = None
    dim: int = 0
    below: tuple[int, ...] = ()


EDGE_IDS = Extra(None, "edges")  # `e_id`, which is read only if a step asks for it
Extras: TypeAlias = dict[StoreKey, dict[str, Extra]]


@dataclass(frozen=True, eq=False)
class LocalBatch:
    """One rank's share of one batch. It never changes, and reading it twice gives the same.

    Making it needs no other rank, so a thread can make the next one while a step runs.

    A graph without types has one node type and one edge type, both `None`.

    Attributes:
        pairs: The pairs of nodes to score. They may differ between steps that have the same nodes.
        windows: In place of nodes and edges, the positive and the negative windows of random walks.
        seeds: With `seeds_first`, the name of the mask whose nodes come first.
        rescale: Whether sums over neighbours are to estimate those of the whole graph.
        on_device: Its tensors that were made on a device, perhaps on another stream than the step's.
        ahead: By node type, the values that were read ahead.
        cut_pairs: The pairs that were cut out ahead.
    """

    graph: AnyGraph
    nodes: Mapping[NodeKey, LocalNodes] = field(default_factory=dict)
    edges: Mapping[StoreKey, LocalSubgraph] = field(default_factory=dict)
    pairs: Mapping[PairsKey, Pairs] = field(default_factory=dict)
    windows: Sequence[LocalWindows] = ()
    seeds: str | None = None
    rescale: bool = False
    extras: Mapping[StoreKey, Mapping[str, Extra]] = field(default_factory=dict)
    on_device: Sequence[Tensor] = ()
    ahead: Mapping[NodeKey, NodeValues] = field(default_factory=dict)
    cut_pairs: Mapping[tuple[StoreKey, Pairs], LocalSubgraph] = field(default_factory=dict)

    @property
    def is_whole(self) -> bool:
        for nodes in self.nodes.values():  # noqa: SIM110  Each step asks several times, and a loop makes no calls.
            if not nodes.partition.is_whole:
                return False
        return True

    def without_values(self) -> Self:
        """The same nodes and edges, for a holder that must not keep alive what was read ahead."""
        return replace(self, ahead={}, on_device=()) if self.ahead else self

    def has_seeds(self, node_type: NodeKey) -> bool:
        """Whether `seeds` applies to this type."""
        return applies_to(self.seeds, self.nodes[node_type].graph)

    def subgraph_of(self, edge_type: StoreKey, pairs: Pairs) -> LocalSubgraph:
        """Pairs, and a second adjacency's entries, are cut out as edges are."""
        if (subgraph := self.cut_pairs.get((edge_type, pairs))) is not None:
            return subgraph
        sources, targets = (self.nodes[node_type] for node_type in ends(edge_type))
        on_host = targets.partition.on_host, sources.partition.on_host
        if isinstance(on_host[0], HopPartition) and isinstance(on_host[1], HopPartition):
            return HopSubgraph.as_given(pairs.graph, on_host[0], on_host[1])
        return LocalSubgraph(pairs.graph, *on_host, targets.offloader, pairs.drawn)


class Sampler(Protocol):
    """Makes a stage's batches. A batch depends on `(epoch, step, replica)` and the options, and on nothing else."""

    @property
    def graph(self) -> AnyGraph: ...

    @property
    def schedule(self) -> Schedule:
        """It sets an epoch's length."""

    def among(self, replicas: int) -> Self:
        """The same, with each epoch shared among so many replicas."""

    def options(self) -> dict[str, object]:
        """What all ranks must have been given alike, under the DataModule's names."""

    def local_batch(self, epoch: int, step: int, replica: int, rank: GridRank) -> LocalBatch:
        """It may run in a thread, so it must not communicate or draw from a global generator."""
