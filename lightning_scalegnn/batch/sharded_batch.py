"""From a `LocalBatch` to the batch that the module sees, whose tensors are sharded."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from lightning_scalegnn.batch import fixed_indices  # noqa: F401  The import adds its watch to the rules.
from lightning_scalegnn.batch.attributes import Attributes, EdgeAttributes, NodeAttributes, PairAttributes
from lightning_scalegnn.batch.local_attribute import Dtype
from lightning_scalegnn.batch.nodes import ENDS, NodeLayout
from lightning_scalegnn.batch.ordinary import Values, as_data
from lightning_scalegnn.batch.others import Others
from lightning_scalegnn.comm import Grid, even_counts
from lightning_scalegnn.graph import EdgeKey, Graph, Kind, NodeKey, StoreKey, ends, offsets_name, stores
from lightning_scalegnn.sampling import LocalBatch, Pairs, PairsKey
from lightning_scalegnn.sampling.local_batch import Extra
from lightning_scalegnn.tensor import Runs, ShardedTensor
from lightning_scalegnn.tensor.redistribute import BELOW
from lightning_scalegnn.utils.device import upload


class ShardedBatch:
    """Its global sizes take one small collective. That is part of `data`, unless `set_counts` has come first."""

    def __init__(self, local: LocalBatch, grid: Grid, dtype: Dtype = None) -> None:
        self.grid = grid
        self._local = local.without_values()  # The attributes take them over.
        self._dtype = dtype
        self._nodes: dict[NodeKey, NodeAttributes] = {}
        self.node_layouts: list[NodeLayout] = []
        for node_type, nodes in local.nodes.items():
            rows = NodeLayout(nodes, grid, local.rescale, local.seeds)
            rows.siblings = self.node_layouts
            self.node_layouts.append(rows)
            self._nodes[node_type] = NodeAttributes(nodes, rows, local.ahead.get(node_type), dtype)
        self._edges = {key: EdgeAttributes(edges, *self._ends(key), dtype) for key, edges in local.edges.items()}
        self._pairs: dict[tuple[EdgeKey, Graph], EdgeAttributes] = {}  # those that every step on these nodes has
        for (edge_type, _), pairs in local.pairs.items():
            if pairs.drawn is None:
                subgraph = local.subgraph_of(edge_type, pairs)
                self._pairs[edge_type, pairs.graph] = PairAttributes(subgraph, *self._ends(edge_type), dtype)
        self._graphs = stores(local.graph)
        self._matrices = self._matrices_of(local)
        self._uncounted = {attributes: attributes.own_counts() for attributes in self._lasting()}
        self._was_served = False

    def own_counts(self) -> list[int]:
        return list(chain.from_iterable(self._uncounted.values()))

    def set_counts(self, counts: Sequence[list[int]]) -> None:
        """Given, for each of the `own_counts`, its value on each rank of the replica."""
        start = 0
        for attributes, own in self._uncounted.items():
            attributes.set_counts(counts[start : start + len(own)])
            start += len(own)
        self._uncounted = {}

    def read_features_again(self) -> None:
        """Forget those that were read ahead, since the graph's have been written to."""
        for nodes in self._nodes.values():
            nodes.read_features_again()

    def data(self, pairs: Mapping[PairsKey, Pairs] | None = None) -> Data | HeteroData:
        """A new batch. Whatever a step does to it, the next one starts from the graph's values.

        Args:
            pairs: In place of the `LocalBatch`'s own, for a later step on the same nodes.
        """
        values = self.values(pairs)
        n_ids = {}
        num_seeds = {}
        for node_type, nodes in self._nodes.items():
            n_ids[node_type] = nodes.n_id()
            num_seeds[node_type] = nodes.rows.num_seeds
        return as_data(self._local, values, n_ids, num_seeds)

    def values(self, pairs: Mapping[PairsKey, Pairs] | None = None) -> Values:
        """The attributes of `data`, by store."""
        if self._uncounted:
            self.set_counts(self._gathered(self.own_counts()))
        if self._was_served:
            self._forget_last_step()
        self._was_served = True
        for nodes in self.node_layouts:
            nodes.steps += 1
        local = self._local
        if pairs is not None and pairs is not local.pairs:
            local = replace(local, pairs=pairs)
        values = {key: self._values_of(local, key, graph) for key, graph in self._graphs.items()}
        for (edge_type, name), chosen in local.pairs.items():
            edges = self._pair_attributes(edge_type, chosen)
            negatives = None if chosen.mode is None else chosen.negatives(edges.rows.keys, edges.targets.length)
            negatives = None if negatives is None else ShardedTensor(negatives, edges.rows)
            values[edge_type] |= (given := chosen.as_attributes(name, edges.edge_index(), edges.value, negatives))
            _note_bounds(given, name, *self._ends(edge_type))
        for key, extras in local.extras.items():
            own = values.setdefault(key, {})  # Pairs may be of a type that the graph lacks.
            own |= {name: self._extra(local, key, name, extra) for name, extra in extras.items()}
        return values

    def _forget_last_step(self) -> None:
        lasting = self._lasting()
        layouts = [layout for attributes in lasting for layout in attributes.layouts()]
        for attributes in lasting:
            attributes.forget_all_but(layouts)

    def _matrices_of(self, local: LocalBatch) -> dict[tuple[StoreKey, str], EdgeAttributes]:
        """Of each second adjacency. Neighbourhoods have none."""
        matrices: dict[tuple[StoreKey, str], EdgeAttributes] = {}
        for key, graph in self._graphs.items():
            for name, (kind, value, _) in graph.attributes.items():
                if kind is Kind.MATRIX and (local.is_whole or not self.node_layouts[0].partition.is_in_hop_order):
                    subgraph = local.subgraph_of(key, Pairs(value))
                    matrices[key, name] = EdgeAttributes(subgraph, *self._ends(key), self._dtype)
        return matrices

    def _extra(self, local: LocalBatch, key: StoreKey, name: str, extra: Extra) -> object:
        (value, over, dim, below), nodes = extra, self._nodes[ends(key)[1]]
        if over == "nodes":
            return nodes.ids(name, value.clone)
        if over == "edges":
            return self._edges[key].ids(name, local.edges[key].own_edge_ids)
        if over is None or not isinstance(value, Tensor) or value.layout != torch.strided:
            return nodes.copy_of(value)
        counts = even_counts(value.size(dim), self.grid.replica.size)
        rows = self.node_layouts[0].block_distributed(value.size(dim), like_nodes=False)
        out = ShardedTensor(nodes.cast(value.split(counts, dim)[self.grid.replica.rank].clone()), rows, dim)
        for row, bound in enumerate(below if len(below) > 1 else ()):
            out.current_cache().put(BELOW, bound, row)
        if below:
            out.current_cache().put(BELOW, max(below))
        return out

    def _values_of(self, local: LocalBatch, key: StoreKey, graph: Graph) -> dict[str, object]:
        nodes, edges = self._nodes[ends(key)[1]], self._edges.get(key)
        others = Others(local, key, graph, nodes.copy_of, None if edges is None else edges.rows.length)
        values: dict[str, object] = {}
        for name, (kind, *_) in graph.attributes.items():
            if (refused := others.refused(name)) is not None:
                values[name] = refused
            elif kind is Kind.MATRIX:
                values[name] = self._matrices[key, name].value("adj_t")
            elif kind is Kind.LISTS:
                values[name], values[offsets_name(name)] = nodes.lists(name)
            elif kind is Kind.NODE:
                values[name] = nodes.value(name)
            elif kind is Kind.OTHER:
                values[name] = others.value(name, is_sharded=True)
            elif kind is not Kind.PAIRS:
                values[name] = self._edges[key].value(name)
        return values

    def _pair_attributes(self, edge_type: EdgeKey, pairs: Pairs) -> EdgeAttributes:
        if pairs.drawn is None and (edge_type, pairs.graph) in self._pairs:
            return self._pairs[edge_type, pairs.graph]
        edges = PairAttributes(self._local.subgraph_of(edge_type, pairs), *self._ends(edge_type), self._dtype)
        edges.set_counts(self._gathered(edges.own_counts()))
        if pairs.drawn is None:
            self._pairs[edge_type, pairs.graph] = edges
        return edges

    def _ends(self, key: StoreKey) -> tuple[NodeLayout, NodeLayout]:
        source, target = ends(key)
        return self._nodes[source].rows, self._nodes[target].rows

    def _lasting(self) -> list[Attributes]:
        return [*self._nodes.values(), *self._edges.values(), *self._matrices.values(), *self._pairs.values()]

    def _gathered(self, counts: Sequence[int]) -> list[list[int]]:
        """For each of this rank's counts, every rank's. Collective."""
        if self.grid.replica.size == 1 or not counts:
            return [[count] for count in counts]
        return self.grid.replica.all_gather_ints(counts).T.tolist()


def _note_bounds(pairs: Mapping[str, object], name: str, sources: NodeLayout, targets: NodeLayout) -> None:
    """So that indexing by the pairs' ends needs no check, for which the host would wait."""
    named = {
        name: (sources, targets),
        "src_index": (sources,),
        "dst_pos_index": (targets,),
        "dst_neg_index": (targets,),
    }
    for key, types in named.items():
        if isinstance(index := pairs.get(key), ShardedTensor):
            index.current_cache().put(BELOW, max(types[0].length, types[-1].length))
            index.cache.put(ENDS, types)
            if key == name:
                index.cache.put(BELOW, sources.length, 0)
                index.cache.put(BELOW, targets.length, 1)


def sharded_windows(local: LocalBatch, grid: Grid) -> tuple[ShardedTensor, ...]:
    no_nodes = Runs(grid, [0] * grid.replica.size)
    return tuple(ShardedTensor(upload(ids, grid.device), Runs(grid, counts, no_nodes)) for ids, counts in local.windows)
