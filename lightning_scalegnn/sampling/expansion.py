"""From seeds to their neighbourhoods, hop by hop, on the host."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from lightning_scalegnn.graph import EdgeKey, Graph, NodeKey, ends
from lightning_scalegnn.sampling.relations import Relation, repeats_of
from lightning_scalegnn.sampling.seeds import Seeds
from lightning_scalegnn.sampling.subgraph import Reach
from scalegnn_kernels import Csr, mix
from scalegnn_kernels.csr import Pattern
from scalegnn_kernels.jit import index_dtype, runs_numba
from scalegnn_kernels.neighbours import Choice, Chosen, choose, choose_with_replacement, small
from scalegnn_kernels.neighbours.barring import Barred, lists_by_row
from scalegnn_kernels.numbering import number
from scalegnn_kernels.rows import row_indices

_FEW_EDGES = 8192  # in a batch
_UNTYPED = repr(None).encode()  # the name of the one type of a graph without types, in a hop's seed

SubgraphType: TypeAlias = Literal["directional", "bidirectional", "induced"]


@dataclass(frozen=True)
class Neighbourhood:
    """Its shape, as the DataModule's options of similar names give it. Every edge type has as many fan-outs."""

    fan_outs: Mapping[EdgeKey, tuple[int, ...]]
    num_hops: int
    is_shared: bool = True
    is_disjoint: bool = False
    time_attr: str | None = None
    takes_latest: bool = False
    weight_attr: str | None = None
    replaces: bool = False
    subgraph_type: SubgraphType = "directional"


class SampledNodes:
    """Those of one type. A node's *name* is its slot, plus its tree times the type's size if the batch is disjoint."""

    positions: Tensor | None = None  # 0, 1, 2 and so on for each of them, if a device has listed those already

    def __init__(self, count: int, names: Tensor, is_disjoint: bool) -> None:
        self.count, self.names, self.hop_sizes, self._is_disjoint = count, names, [len(names)], is_disjoint

    @property
    def frontier(self) -> Tensor:
        return self.names[len(self.names) - self.hop_sizes[-1] :]

    def slots(self, names: Tensor) -> Tensor:
        return names % max(self.count, 1) if self._is_disjoint else names

    def trees(self, names: Tensor) -> Tensor | None:
        return names // max(self.count, 1) if self._is_disjoint else None

    def add_hop(self, names: Tensor) -> None:
        self.names = torch.cat([self.names, names]) if len(names) else self.names
        self.hop_sizes.append(len(names))


class _HopEdges(NamedTuple):
    indptr: Tensor  # over the frontier
    sources: Tensor  # positions
    entries: Tensor


class SampledEdges(NamedTuple):
    matrix: Csr  # from position to position
    entries: Tensor
    hop_sizes: list[int]
    reaches: list[Reach]  # only on a device


def seed_names(sizes: Mapping[NodeKey, int], seeds: Seeds, is_disjoint: bool) -> dict[NodeKey, Tensor]:
    """For every type, given the nodes that the graph has of each."""
    names = {}
    num_trees = 0
    for node_type, count in (dict.fromkeys(seeds.slots, 0) | dict(sizes)).items():
        own = seeds.slots.get(node_type, torch.empty(0, dtype=torch.long, device="cpu"))
        if is_disjoint:
            own = own + count * torch.arange(num_trees, num_trees + len(own), device="cpu")
            num_trees += len(own)
        names[node_type] = own
    return names


def choice_in(shape: Neighbourhood, edge_type: EdgeKey, relation: Relation, key: int, hop: int, rows: Tensor) -> Choice:
    """How these rows choose in a hop, apart from what differs between trees."""
    fan_out = shape.fan_outs[edge_type][hop]
    is_shared = shape.is_shared and fan_out > 0
    # A shared number is a source's own, whatever the edge type. The trees of a batch do not share.
    stream = repr(ends(edge_type)[0]) if is_shared else repr(edge_type)
    return Choice(
        fan_out,
        mix(key, hop, *stream.encode()),
        by_column=is_shared,
        repeats=relation.repeats(rows) if is_shared else None,
        times=relation.times,
        times_of_columns=relation.times_of_sources,
        latest=shape.takes_latest and relation.times is not None,
        weights=relation.weights if fan_out > 0 else None,
        timeline=relation.timeline,
    )


class Expansion:
    """One batch's. The constructor does the work.

    Args:
        sizes: The nodes that the graph has of each type.
        barred: For some edge types, a list for each input of the entries that its trees may not choose. If the batch
            is not disjoint, a list for each row that has some, ascending.
        key: Fixes the choices.
    """

    def __init__(
        self,
        sizes: Mapping[NodeKey, int],
        relations: Mapping[EdgeKey, Relation],
        shape: Neighbourhood,
        seeds: Seeds,
        barred: Mapping[EdgeKey, Barred],
        key: int,
    ) -> None:
        self._relations = relations
        self._shape = shape
        self._seeds = seeds
        self._barred = barred
        self._key = key
        names = seed_names(sizes, seeds, shape.is_disjoint)
        self._num_trees = sum(map(len, names.values())) if shape.is_disjoint else 1
        self.nodes = {key: SampledNodes(sizes[key], own, shape.is_disjoint) for key, own in names.items()}
        self._edges: dict[EdgeKey, list[_HopEdges]] = {edge_type: [] for edge_type in relations}
        for hop in range(shape.num_hops):
            self._add_hop(hop)

    def edges(self, edge_type: EdgeKey) -> SampledEdges:
        hops, (sources, targets) = self._edges[edge_type], (self.nodes[end] for end in ends(edge_type))
        if not hops:
            indptr = targets.names.new_zeros(len(targets.names) + 1)
            matrix = Pattern(indptr, indptr[:0].to(index_dtype(len(sources.names))), len(sources.names)).matrix(None)
            return SampledEdges(matrix, indptr[:0], [], [])
        sizes = [len(hop.entries) for hop in hops]
        starts = list(accumulate(sizes, initial=0))
        rows = [hop.indptr[:-1] + start for hop, start in zip(hops, starts, strict=False)]
        indptr = torch.cat([*rows, rows[0].new_full((targets.hop_sizes[-1] + 1,), starts[-1])])
        indices = torch.cat([hop.sources for hop in hops]).to(index_dtype(len(sources.names)))
        matrix = Pattern(indptr, indices, len(sources.names)).matrix(None)
        return SampledEdges(matrix, torch.cat([hop.entries for hop in hops]), sizes, [])

    def _add_hop(self, hop: int) -> None:
        chosen = {edge_type: self._choose(edge_type, hop) for edge_type in self._relations}
        names = {edge_type: self._names(edge_type, each) for edge_type, each in chosen.items()}
        positions = dict(names)  # Those without an edge stay empty.
        for node_type, nodes in self.nodes.items():
            inbound = {edge_type: each for edge_type, each in names.items() if ends(edge_type)[0] == node_type}
            if not any(map(len, inbound.values())):
                nodes.add_hop(nodes.names[:0])
                continue
            joined = torch.cat(list(inbound.values())) if len(inbound) > 1 else next(iter(inbound.values()))
            found = number(nodes.names, joined, nodes.count * self._num_trees)
            positions |= zip(inbound, found.numbers.split([len(each) for each in inbound.values()]), strict=True)
            nodes.add_hop(found.new[: int(found.num_new)])
        for edge_type, each in chosen.items():
            self._edges[edge_type].append(_HopEdges(each.indptr, positions[edge_type], each.entries))

    def _choose(self, edge_type: EdgeKey, hop: int) -> Chosen:
        shape = self._shape
        relation = self._relations[edge_type]
        targets = self.nodes[ends(edge_type)[1]]
        frontier = targets.frontier
        rows = targets.slots(frontier)
        trees = targets.trees(frontier)
        if shape.fan_outs[edge_type][hop] == 0 or len(rows) == 0:
            return Chosen(rows.new_zeros(len(rows) + 1), rows[:0], rows[:0])
        choice = choice_in(shape, edge_type, relation, self._key, hop, rows)
        choice = choice._replace(streams=trees if choice.by_column else frontier)
        if relation.times is not None and self._seeds.times is not None:
            choice = choice._replace(limits=self._seeds.times[trees])
        if (barred := self._barred.get(edge_type)) is not None:
            lists = lists_by_row(barred, relation.adjacency, rows) if trees is None else self._seeds.inputs_of(trees)
            choice = choice._replace(barred=barred, lists=lists)
        if shape.replaces and choice.fan_out > 0:
            return choose_with_replacement(relation.adjacency, rows, choice)
        return choose(relation.adjacency, rows, choice)

    def _names(self, edge_type: EdgeKey, chosen: Chosen) -> Tensor:
        sources, targets = (self.nodes[node_type] for node_type in ends(edge_type))
        if len(chosen.columns) == 0 or (trees := targets.trees(targets.frontier)) is None:
            return chosen.columns
        return chosen.columns + (trees * sources.count)[row_indices(chosen.indptr, len(chosen.columns))]


class SmallExpansion:
    """What `Expansion` gives, in one call of a kernel, for the batches that it `suits`."""

    def __init__(self, graph: Graph, shape: Neighbourhood, seeds: Seeds, key: int) -> None:
        hop_seeds = [mix(key, hop, *_UNTYPED) for hop in range(shape.num_hops)]
        hops = _hops(shape.fan_outs[None], shape.is_shared)
        self._expanded = small.expand(graph.adjacency, repeats_of(graph), seeds.slots[None], hops, hop_seeds)
        nodes = SampledNodes(graph.num_nodes, self._expanded.nodes, is_disjoint=False)
        nodes.hop_sizes = self._expanded.nodes_by_hop
        self.nodes: dict[NodeKey, SampledNodes] = {None: nodes}

    @staticmethod
    def suits(graph: Graph, shape: Neighbourhood, seeds: Seeds) -> bool:
        """Whether the choices are uniform, and too few to be worth several threads."""
        if shape.is_disjoint or shape.replaces or shape.time_attr is not None or shape.weight_attr is not None:
            return False
        if not runs_numba(graph.adjacency.indptr):
            return False
        in_hop = seeds.slots[None].shape[0]
        most = in_hop
        for fan_out in shape.fan_outs[None]:
            in_hop = graph.num_edges if fan_out < 0 else min(in_hop * fan_out, graph.num_edges)
            most += in_hop
        return most <= _FEW_EDGES

    def edges(self, edge_type: EdgeKey) -> SampledEdges:
        return SampledEdges(self._expanded.matrix, self._expanded.entries, self._expanded.entries_by_hop, [])


_hops = cache(small.Hops.of)
