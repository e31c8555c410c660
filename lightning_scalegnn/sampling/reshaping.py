"""What becomes of a neighbourhood once its nodes are drawn: other edges among them, and rows for repeated seeds.

The host does all of it.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_scalegnn.graph import AnyGraph, EdgeKey, Graph, Kind, NodeKey, TypedGraph, ends
from lightning_scalegnn.graph.edgeless import Edgeless
from lightning_scalegnn.sampling.expansion import SampledEdges, SampledNodes
from scalegnn_kernels import Csr
from scalegnn_kernels.csr import Pattern
from scalegnn_kernels.jit import index_dtype
from scalegnn_kernels.neighbours.barring import Barred
from scalegnn_kernels.numbering import number
from scalegnn_kernels.rows import row_indices
from scalegnn_kernels.selecting import row_entries


class Repeated(NamedTuple):
    """Seeds of one type, of which some come several times."""

    node_type: NodeKey
    distinct: Tensor  # slots, in the order in which they first come
    numbers: Tensor  # of each seed among those

    @classmethod
    def among(cls, node_type: NodeKey, slots: Tensor, num_nodes: int) -> "Repeated | None":
        numbered = number(slots[:0], slots, num_nodes)
        return None if len(numbered.new) == len(slots) else cls(node_type, numbered.new, numbered.numbers)


@dataclass
class Reshaping:
    """One batch's nodes and edges, as an `Expansion` gives them. Its methods change them."""

    nodes: dict[NodeKey, SampledNodes]
    sampled: dict[EdgeKey, SampledEdges]

    def edges(self, edge_type: EdgeKey) -> SampledEdges:
        return self.sampled[edge_type]

    def induce(self, graphs: Mapping[EdgeKey, Graph], barred: Mapping[EdgeKey, Barred]) -> None:
        """Take every edge between the nodes, unless it is barred. The batch must not be disjoint."""
        for edge_type, graph in graphs.items():
            sources, targets = (self.nodes[end] for end in ends(edge_type))
            indptr, entries = row_entries(graph.adjacency.indptr, targets.names)
            columns = number(sources.names, graph.adjacency.indices[entries].long(), sources.count).numbers
            is_kept = columns < len(sources.names)
            if edge_type in barred:
                is_kept &= ~torch.isin(entries, barred[edge_type].entries)
            kept = is_kept.nonzero()[:, 0]
            matrix = _matrix(torch.searchsorted(kept, indptr), columns[kept], len(sources.names))
            self.sampled[edge_type] = SampledEdges(matrix, entries[kept], [], [])

    def add_reverses(self) -> None:
        """Give each edge type the edges of its `partners`, turned round. Two nodes are then joined once at most."""
        self.sampled |= {
            edge_type: _with_reverses(self.sampled[edge_type], self.sampled[partner])
            for edge_type, partner in partners(self.sampled).items()
        }

    def repeat_seeds(self, repeated: Repeated) -> None:
        """Give each occurrence of a seed a row, and the same neighbours. As a neighbour, the first stands for all."""
        nodes = self.nodes[repeated.node_type]
        num_distinct = len(repeated.distinct)
        num_seeds = len(repeated.numbers)
        others = torch.arange(num_distinct, len(nodes.names), device="cpu")
        old_of_new = torch.cat([repeated.numbers, others])
        new_of_old = torch.empty_like(nodes.names)
        new_of_old.scatter_reduce_(
            0, old_of_new, torch.arange(len(old_of_new), device="cpu"), "amin", include_self=False
        )
        nodes.names = nodes.names[old_of_new]
        nodes.hop_sizes = [num_seeds, *nodes.hop_sizes[1:]]

        for edge_type, (matrix, entries, hop_sizes, _) in self.sampled.items():
            source, target = ends(edge_type)
            indptr = matrix.indptr
            columns = matrix.indices.long()
            if target == repeated.node_type:
                indptr, taken = row_entries(indptr, old_of_new)
                columns = columns[taken]
                entries = entries[taken]
                hop_sizes = hop_sizes and [int(indptr[num_seeds]), *hop_sizes[1:]]
            if source == target == repeated.node_type:
                rows = row_indices(indptr, len(columns)).long()
                columns = rows.where(columns == old_of_new[rows], new_of_old[columns])  # A loop stays one.
            elif source == repeated.node_type:
                columns = new_of_old[columns]
            matrix = _matrix(indptr, columns, len(self.nodes[source].names))
            self.sampled[edge_type] = SampledEdges(matrix, entries, hop_sizes, [])


def partners(edge_types: Collection[EdgeKey]) -> dict[EdgeKey, EdgeKey]:
    """For each edge type that can be made bidirectional, the type whose edges it takes in, as PyG pairs them."""
    found: dict[EdgeKey, EdgeKey] = {}
    for edge_type in edge_types:
        if edge_type is None:
            return {None: None}
        source, name, target = edge_type
        if name.startswith("rev_"):
            continue
        named = (target, f"rev_{name}", source)
        back = [other for other in edge_types if ends(other) == (target, source)]
        if named in edge_types:
            found[edge_type] = named
            found[named] = edge_type
        elif source == target:
            found[edge_type] = edge_type
        elif len(back) == 1:
            found[edge_type] = back[0]
    return found


class MixedEdges(Edgeless):
    """An edge type whose batches also hold the edges of its partner. Those have none of its values, so none has any."""

    def __init__(self, whole: Graph, partner: Graph) -> None:
        super().__init__(whole)
        self.has_loops = whole.has_loops or partner.has_loops
        self.attributes = {name: each for name, each in whole.attributes.items() if each.kind is not Kind.EDGE}


def with_mixed_edges(graph: AnyGraph) -> AnyGraph:
    """The graph whose attributes a bidirectional batch has. Without types, a reverse has the values of its edge."""
    if not isinstance(graph, TypedGraph):
        return graph
    relations = dict(graph.relations)
    for edge_type, partner in partners(graph.relations).items():
        assert edge_type is not None and partner is not None
        relations[edge_type] = MixedEdges(graph.relations[edge_type], graph.relations[partner])
    return TypedGraph(graph.nodes, relations, graph.others)


def _with_reverses(own: SampledEdges, back: SampledEdges) -> SampledEdges:
    """Sorted by target and then by source. Where an edge and a reverse coincide, the edge stays."""
    num_rows, num_columns = own.matrix.shape
    rows = torch.cat([own.matrix.row_indices().long(), back.matrix.indices.long()])
    columns = torch.cat([own.matrix.indices.long(), back.matrix.row_indices().long()])
    keys, order = (rows * num_columns + columns).sort(stable=True)
    kept = order[keys.diff(prepend=keys.new_full((1,), -1)) > 0]
    indptr = torch.searchsorted(rows[kept], torch.arange(num_rows + 1, device="cpu"))
    entries = torch.cat([own.entries, back.entries])[kept]
    return SampledEdges(_matrix(indptr, columns[kept], num_columns), entries, [], [])


def _matrix(indptr: Tensor, columns: Tensor, num_columns: int) -> Csr:
    return Pattern(indptr, columns.to(index_dtype(num_columns)), num_columns).matrix(None)
