"""From seeds to their neighbourhoods, hop by hop, on the host or on a device. The host waits once for each hop."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from lightning_scalegnn.graph import EdgeKey, Graph, NodeKey, ends
from lightning_scalegnn.sampling.relations import Relation, repeats_of
from lightning_scalegnn.sampling.replacement import choose_with_replacement
from lightning_scalegnn.sampling.seeds import Seeds
from lightning_scalegnn.sampling.subgraph import Reach
from lightning_scalegnn.utils.device import read_together, upload
from scalegnn_kernels import Csr, mix
from scalegnn_kernels.csr import Pattern
from scalegnn_kernels.jit import index_dtype, runs_numba
from scalegnn_kernels.neighbours import Choice, Chosen, choose, room_for, small
from scalegnn_kernels.neighbours.barring import Barred
from scalegnn_kernels.numbering import Numbered, number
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
    loops: int


class SampledEdges(NamedTuple):
    matrix: Csr  # from position to position
    entries: Tensor
    hop_sizes: list[int]
    reaches: list[Reach]  # Their loops are counted only on a device.


class Expansion:
    """One batch's. The constructor does the work.

    Args:
        sizes: The nodes that the graph has of each type.
        relations: On the device that is to do the work.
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
        device: torch.device,
    ) -> None:
        self._relations, self._shape, self._key, self._is_on_device = relations, shape, key, device.type != "cpu"
        self._num_trees, self.nodes = 0, {}
        for node_type, count in (dict.fromkeys(seeds.slots, 0) | dict(sizes)).items():
            names = seeds.slots.get(node_type, torch.empty(0, dtype=torch.long, device="cpu"))
            if shape.is_disjoint:
                names = names + count * torch.arange(self._num_trees, self._num_trees + len(names), device="cpu")
                self._num_trees += len(names)
            self.nodes[node_type] = SampledNodes(count, upload(names, device), shape.is_disjoint)
        self._times = None if seeds.times is None else upload(seeds.times, device)
        self._seeds = seeds
        self._barred = {key: Barred(*(upload(tensor, device) for tensor in own)) for key, own in barred.items()}
        self._edges: dict[EdgeKey, list[_HopEdges]] = {edge_type: [] for edge_type in relations}
        self._rooms: dict[EdgeKey, int] = {}  # on a device, the most edges that the next hop can have
        for edge_type, relation in relations.items() if self._is_on_device else ():
            if (slots := seeds.slots.get(ends(edge_type)[1])) is not None:
                room = self._room_for(relation.graph.adjacency.indptr, slots, shape.fan_outs[edge_type][0])
                self._rooms[edge_type] = int(room.sum())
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
        ends_of_hops = accumulate(targets.hop_sizes), [*starts[1:], starts[-1]]
        columns = [*accumulate(sources.hop_sizes), len(sources.names)][1:]
        loops = accumulate([*(hop.loops for hop in hops), 0])
        reaches = [Reach(*each) for each in zip(*ends_of_hops, columns, loops, strict=True)]
        matrix = Pattern(indptr, indices, len(sources.names)).matrix(None)
        return SampledEdges(matrix, torch.cat([hop.entries for hop in hops]), sizes, reaches)

    def _add_hop(self, hop: int) -> None:
        """On a device, the vectors have room to spare until their sizes are read."""
        chosen = {edge_type: self._choose(edge_type, hop) for edge_type in self._relations}
        names = {edge_type: self._names(edge_type, each) for edge_type, each in chosen.items()}
        numbered: dict[NodeKey, Numbered] = {}
        positions: dict[EdgeKey, Tensor] = {}
        for node_type, nodes in self.nodes.items():
            inbound = {edge_type: each for edge_type, each in names.items() if ends(edge_type)[0] == node_type}
            if any(map(len, inbound.values())):
                joined = torch.cat(list(inbound.values())) if len(inbound) > 1 else next(iter(inbound.values()))
                numbered[node_type] = found = number(nodes.names, joined, nodes.count * max(self._num_trees, 1))
                positions |= zip(inbound, found.numbers.split([len(each) for each in inbound.values()]), strict=True)
        asked: dict[tuple[str, object], Tensor] = {("nodes", key): each.num_new for key, each in numbered.items()}
        for edge_type, each in chosen.items():
            target = ends(edge_type)[1]
            if len(each.entries):
                asked["edges", edge_type] = each.indptr[-1:]
                if self._is_on_device and ends(edge_type)[0] == target and self._relations[edge_type].graph.has_loops:
                    asked["loops", edge_type] = (names[edge_type] == self.nodes[target].frontier[_rows(each)]).sum()[
                        None
                    ]
            if self._is_on_device and target in numbered and hop + 1 < self._shape.num_hops:
                asked["room", edge_type] = self._room(edge_type, numbered[target].new, hop + 1)

        sizes = {name: size for name, (size,) in zip(asked, read_together(list(asked.values())), strict=True)}

        for edge_type, (indptr, entries, _) in chosen.items():
            count, loops = sizes.get(("edges", edge_type), 0), sizes.get(("loops", edge_type), 0)
            sources = positions.get(edge_type, entries)
            self._edges[edge_type].append(_HopEdges(indptr, sources[:count], entries[:count], loops))
            self._rooms[edge_type] = sizes.get(("room", edge_type), 0)
        for node_type, nodes in self.nodes.items():
            new = numbered[node_type].new if node_type in numbered else nodes.names
            nodes.add_hop(new[: sizes.get(("nodes", node_type), 0)])

    def _choose(self, edge_type: EdgeKey, hop: int) -> Chosen:
        shape, relation, (source, target) = self._shape, self._relations[edge_type], ends(edge_type)
        targets, fan_out = self.nodes[target], shape.fan_outs[edge_type][hop]
        rows, trees = targets.slots(frontier := targets.frontier), targets.trees(frontier)
        if fan_out == 0 or len(rows) == 0:
            return Chosen(rows.new_zeros(len(rows) + 1), rows[:0], rows[:0])
        is_shared, is_timed = shape.is_shared and fan_out > 0, relation.times is not None
        # A shared number is a source's own, whatever the edge type. The trees of a batch do not share.
        seed = mix(self._key, hop, *(repr(source) if is_shared else repr(edge_type)).encode())
        choice = Choice(
            fan_out,
            seed,
            streams=trees if is_shared else frontier,
            by_column=is_shared,
            repeats=relation.repeats(rows) if is_shared else None,
            times=relation.times,
            times_of_columns=relation.times_of_sources,
            limits=self._times[trees] if is_timed and self._times is not None else None,
            latest=shape.takes_latest and is_timed,
            weights=relation.weights if fan_out > 0 else None,
            timeline=relation.timeline,
        )
        if (barred := self._barred.get(edge_type)) is not None:
            lists = _lists_by_row(barred, relation.adjacency, rows) if trees is None else self._seeds.inputs_of(trees)
            choice = choice._replace(barred=barred, lists=lists)
        if shape.replaces and fan_out > 0:
            return choose_with_replacement(relation.adjacency, rows, choice, self._rooms.get(edge_type, 0))
        return choose(relation.adjacency, rows, choice, self._rooms.get(edge_type, 0))

    def _names(self, edge_type: EdgeKey, chosen: Chosen) -> Tensor:
        sources, targets = (self.nodes[node_type] for node_type in ends(edge_type))
        if len(chosen.columns) == 0 or (trees := targets.trees(targets.frontier)) is None:
            return chosen.columns
        return (chosen.columns + (trees * sources.count)[_rows(chosen)]).where(chosen.columns >= 0, -1)

    def _room(self, edge_type: EdgeKey, new: Tensor, hop: int) -> Tensor:
        slots = self.nodes[ends(edge_type)[1]].slots(new.clamp(min=0))
        room = self._room_for(self._relations[edge_type].adjacency.indptr, slots, self._shape.fan_outs[edge_type][hop])
        return (room * (new >= 0)).sum()[None]

    def _room_for(self, indptr: Tensor, rows: Tensor, fan_out: int) -> Tensor:
        if self._shape.replaces and fan_out > 0:
            return room_for(indptr, rows, 1) * fan_out
        return room_for(indptr, rows, fan_out)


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


def _lists_by_row(barred: Barred, adjacency: Csr, rows: Tensor) -> Tensor:
    """Each row's own list. A row that has none gets another's, which bars nothing of it."""
    firsts = barred.entries[barred.indptr[:-1]]
    return torch.searchsorted(firsts, adjacency.indptr[rows]).clamp_(max=len(firsts) - 1)


def _rows(chosen: Chosen) -> Tensor:
    """Of each entry. The spare room counts as the last row's."""
    if chosen.indptr.is_cpu:
        return row_indices(chosen.indptr, len(chosen.entries))
    places = torch.arange(len(chosen.entries), device=chosen.indptr.device)
    return torch.searchsorted(chosen.indptr[1:-1], places, right=True)
