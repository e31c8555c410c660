"""From seeds to their neighbourhoods on a device. The host waits once, for the sizes of all hops.

Until then it knows only the bounds that the fan-outs give, and each vector is as long as its bound. Before a hop whose
bound is very large, the host waits once more, for the room that this hop really needs.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_scalegnn.graph import EdgeKey, NodeKey, ends
from lightning_scalegnn.sampling.expansion import Neighbourhood, SampledEdges, SampledNodes, choice_in, seed_names
from lightning_scalegnn.sampling.relations import Relation, row_lengths_of
from lightning_scalegnn.sampling.seeds import Seeds
from lightning_scalegnn.sampling.subgraph import Reach
from lightning_scalegnn.utils.device import read_together, upload
from scalegnn_kernels.csr import Pattern
from scalegnn_kernels.growing import EdgesSoFar, NodesSoFar, grow
from scalegnn_kernels.jit import index_dtype
from scalegnn_kernels.neighbours import Choice, Frontier, Room, choose_for, starts_for
from scalegnn_kernels.neighbours.barring import Barred

# The places that a hop gets on the strength of its bound. Beyond that, the unused ones could cost more than a wait.
_MOST_ROOM = 1 << 22
# The unused room that a batch keeps behind a vector: so many times that vector's size, or else so many bytes.
_SPARE_TIMES = 3
_SPARE_BYTES = 1 << 16


class _Nodes:
    """Those of one type.

    Attributes:
        start: On the device, where the frontier starts.
        most_new: A bound on the frontier's length.
        ends: Where each hop ends, as far as the host has read.
    """

    def __init__(self, span: int, seeds: NodesSoFar, zero: Tensor) -> None:
        self.span = span
        self.so_far = seeds
        self.start = zero
        self.most_new = len(seeds.names)
        self.ends = [len(seeds.names)]

    def frontier(self, is_disjoint: bool) -> Frontier:
        return Frontier(self.so_far.names, self.start, self.so_far.count, self.most_new, is_disjoint)

    def fit(self) -> None:
        """Drop the spare room, once all hops so far have been read."""
        self.so_far = self.so_far._replace(names=self.so_far.names[: self.ends[-1]])
        self.most_new = self.hop_sizes()[-1]

    def hop_sizes(self) -> list[int]:
        return _differences([0, *self.ends])


class _Edges:
    """Those of one type.

    Attributes:
        ends: After a zero, where each hop ends, as far as the host has read.
        loops: Of each of those hops.
    """

    def __init__(self, zero: Tensor) -> None:
        self.so_far = EdgesSoFar(zero.new_empty(0, dtype=torch.int32), zero[:0], zero[:0], zero)
        self.ends = [0]
        self.loops: list[int] = []

    def fit(self) -> None:
        """Drop the spare room, once all hops so far have been read."""
        sources, targets, entries = (vector[: self.ends[-1]] for vector in self.so_far[:3])
        self.so_far = EdgesSoFar(sources, targets, entries, self.so_far.count)


class _Uploaded(NamedTuple):
    """What the host has made of the seeds, on the device."""

    zero: Tensor
    seeds: dict[NodeKey, NodesSoFar]
    times: Tensor | None  # of each tree
    lists: Tensor | None  # of each tree, if some entries are barred
    barred: dict[EdgeKey, Barred]


class DeviceExpansion:
    """What `Expansion` gives, for its arguments, with `relations` on the device. The constructor does the work."""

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
        self._relations = relations
        self._shape = shape
        self._seeds = seeds
        self._key = key
        names = seed_names(sizes, seeds, shape.is_disjoint)
        num_trees = sum(map(len, names.values())) if shape.is_disjoint else 1
        lists = seeds.inputs_of(torch.arange(num_trees, device="cpu")) if barred and shape.is_disjoint else None
        self._given = given = _uploaded(names, seeds.times, lists, barred, device)
        self._nodes = {key: _Nodes(sizes[key] * num_trees, each, given.zero) for key, each in given.seeds.items()}
        self._edges = {edge_type: _Edges(given.zero) for edge_type in relations}
        self._unread: list[dict[EdgeKey, Tensor]] = []  # for each hop, the sizes after each edge type that it drew
        for hop in range(shape.num_hops):
            self._add_hop(hop)
        self._read([])

        self.nodes: dict[NodeKey, SampledNodes] = {}
        self._row_bounds: dict[NodeKey, Tensor] = {}  # from 0 to the number of nodes
        for node_type, nodes in self._nodes.items():
            self._row_bounds[node_type] = torch.arange(nodes.ends[-1] + 1, device=device)
            sampled = SampledNodes(sizes[node_type], _for_keeping(nodes.so_far.names), shape.is_disjoint)
            sampled.hop_sizes = nodes.hop_sizes()
            sampled.positions = self._row_bounds[node_type][:-1]
            self.nodes[node_type] = sampled

    def edges(self, edge_type: EdgeKey) -> SampledEdges:
        edges = self._edges[edge_type]
        sources, targets = (self._nodes[end] for end in ends(edge_type))
        columns, rows, entries, _ = edges.so_far
        num_cols = sources.ends[-1]
        if len(entries):
            indptr = torch.searchsorted(rows, self._row_bounds[ends(edge_type)[1]])
        else:
            indptr = rows.new_zeros(targets.ends[-1] + 1)
        indices = _for_keeping(columns.to(index_dtype(num_cols)))
        matrix = Pattern(indptr, indices, num_cols).matrix(None)
        # The last hop's nodes have no edges.
        nnz = [*edges.ends[1:], edges.ends[-1]]
        named = [*sources.ends[1:], num_cols]
        loops = accumulate([*edges.loops, 0])
        reaches = [Reach(*sizes) for sizes in zip(targets.ends, nnz, named, loops, strict=True)]
        return SampledEdges(matrix, _for_keeping(entries), _differences(edges.ends), reaches)

    def _add_hop(self, hop: int) -> None:
        choices = {edge_type: self._choice(edge_type, hop) for edge_type in self._relations}
        rooms = self._rooms(choices, hop)
        frontiers = {node_type: nodes.frontier(self._shape.is_disjoint) for node_type, nodes in self._nodes.items()}
        for nodes in self._nodes.values():
            nodes.start = nodes.so_far.count
            nodes.most_new = 0

        sizes = {}
        for edge_type, room in rooms.items():
            source, target = ends(edge_type)
            relation = self._relations[edge_type]
            choice = choices[edge_type]
            lengths = row_lengths_of(relation.graph)
            drawn = choose_for(relation.adjacency, lengths, frontiers[target], choice, room, self._replaces(choice))
            nodes = self._nodes[source]
            edges = self._edges[edge_type]
            grown = grow(nodes.so_far, edges.so_far, drawn, nodes.span)
            nodes.so_far = grown.nodes
            nodes.most_new = min(nodes.most_new + room.size, nodes.span)
            edges.so_far = grown.edges
            sizes[edge_type] = grown.sizes
        self._unread.append(sizes)

    def _choice(self, edge_type: EdgeKey, hop: int) -> Choice:
        relation = self._relations[edge_type]
        # A device has the repeats of all rows.
        choice = choice_in(self._shape, edge_type, relation, self._key, hop, self._given.zero)
        if relation.times is not None:
            choice = choice._replace(limits=self._given.times)
        if edge_type in self._given.barred:
            choice = choice._replace(barred=self._given.barred[edge_type], lists=self._given.lists)
        return choice

    def _replaces(self, choice: Choice) -> bool:
        return self._shape.replaces and choice.fan_out > 0

    def _rooms(self, choices: Mapping[EdgeKey, Choice], hop: int) -> dict[EdgeKey, Room]:
        """For the edge types that may get an edge in this hop."""
        bounds = {edge_type: self._bound(edge_type, choice) for edge_type, choice in choices.items()}
        sizes = {edge_type: room.size for edge_type, room in bounds.items() if room.size}
        is_loose = sum(sizes.values()) > _MOST_ROOM
        large = [edge_type for edge_type, size in sizes.items() if is_loose and size * len(sizes) > _MOST_ROOM]
        starts = {}
        for edge_type in sizes:
            choice = choices[edge_type]
            if choice.fan_out < 0 or (edge_type in large and not self._replaces(choice)):
                frontier = self._nodes[ends(edge_type)[1]].frontier(self._shape.is_disjoint)
                starts[edge_type] = starts_for(self._relations[edge_type].adjacency, frontier, choice)

        if hop == 0:
            sizes |= {edge_type: self._room_of_seeds(edge_type, choices[edge_type]) for edge_type in starts}
        elif is_loose:
            needed = self._read([each[-1:] for each in starts.values()])
            bounds = {edge_type: self._bound(edge_type, choices[edge_type]) for edge_type in sizes}
            sizes = {edge_type: room.size for edge_type, room in bounds.items()}
            sizes |= {edge_type: size for edge_type, (size,) in zip(starts, needed, strict=True)}
        return {key: Room(size, bounds[key].width, starts.get(key)) for key, size in sizes.items() if size}

    def _bound(self, edge_type: EdgeKey, choice: Choice) -> Room:
        """The room that gives each row as many places as any could fill."""
        graph = self._relations[edge_type].graph
        longest = row_lengths_of(graph).longest
        width = choice.fan_out if self._replaces(choice) and longest else min(choice.most, longest)
        size = self._nodes[ends(edge_type)[1]].most_new * width
        if choice.fan_out < 0 and not self._shape.is_disjoint:
            size = min(size, graph.num_edges)  # Such rows always get just their own places.
        return Room(size, width)

    def _room_of_seeds(self, edge_type: EdgeKey, choice: Choice) -> int:
        indptr = self._relations[edge_type].graph.adjacency.indptr
        slots = self._seeds.slots[ends(edge_type)[1]]
        return int((indptr[slots + 1] - indptr[slots]).clamp_(max=choice.most).sum())

    def _read(self, others: Sequence[Tensor]) -> list[list[int]]:
        """Wait for the sizes of the hops so far, and for these vectors, whose values it returns."""
        values = iter(read_together([*(sizes for hop in self._unread for sizes in hop.values()), *others]))
        for hop in self._unread:
            for nodes in self._nodes.values():
                nodes.ends.append(nodes.ends[-1])
            for edges in self._edges.values():
                edges.ends.append(edges.ends[-1])
                edges.loops.append(0)
            for edge_type in hop:
                source, target = ends(edge_type)
                num_nodes, num_edges, loops = next(values)
                self._nodes[source].ends[-1] = num_nodes
                self._edges[edge_type].ends[-1] = num_edges
                self._edges[edge_type].loops[-1] = loops if source == target else 0
        self._unread = []
        for nodes in self._nodes.values():
            nodes.fit()
        for edges in self._edges.values():
            edges.fit()
        return list(values)


def _uploaded(
    names: Mapping[NodeKey, Tensor],
    times: Tensor | None,
    lists: Tensor | None,
    barred: Mapping[EdgeKey, Barred],
    device: torch.device,
) -> _Uploaded:
    """In one copy."""
    counts = torch.tensor([0, *map(len, names.values())], device="cpu")
    vectors = [*names.values(), *counts.split(1)]
    vectors += [vector for vector in (times, lists) if vector is not None]
    vectors += [vector for each in barred.values() for vector in each]
    pieces = iter(upload(torch.cat(vectors), device).split([len(vector) for vector in vectors]))
    seeds = {node_type: next(pieces) for node_type in names}
    return _Uploaded(
        zero=next(pieces),
        seeds={node_type: NodesSoFar(each, next(pieces)) for node_type, each in seeds.items()},
        times=None if times is None else next(pieces),
        lists=None if lists is None else next(pieces),
        barred={edge_type: Barred(*(next(pieces) for _ in each)) for edge_type, each in barred.items()},
    )


def _for_keeping(vector: Tensor) -> Tensor:
    """A copy, if it fills little of its room. A view would hold all of that for as long as the user keeps the batch."""
    spare = vector.untyped_storage().nbytes() - vector.nbytes
    return vector.clone() if spare > max(_SPARE_BYTES, _SPARE_TIMES * vector.nbytes) else vector


def _differences(bounds: Sequence[int]) -> list[int]:
    return [end - start for start, end in pairwise(bounds)]
