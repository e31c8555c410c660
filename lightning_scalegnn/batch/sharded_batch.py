"""Makes a sample's sharded tensors."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_scalegnn.batch.attributes import Part
from lightning_scalegnn.batch.nodes import NodeLayout
from lightning_scalegnn.comm.grid import Grid
from lightning_scalegnn.graph.attributes import Kind
from lightning_scalegnn.graph.typed import ends, stores
from lightning_scalegnn.sampling.links import Pairs, Place
from lightning_scalegnn.sampling.sample import AnySample, Values
from lightning_scalegnn.sampling.subgraph import LocalSubgraph
from lightning_scalegnn.tensor.sharded import ShardedTensor
from lightning_scalegnn.utils import device


class Prepared(NamedTuple):
    """The part of making a batch that needs no other rank, and so can run ahead in a thread."""

    sample: AnySample
    subgraphs: dict[Any, LocalSubgraph]  # by node type or edge type; a graph without types has one, under `None`
    features: dict[Any, dict[str, Tensor]]

    @classmethod
    def of(cls, sample: AnySample, grid: Grid) -> "Prepared":
        placed = {kind: nodes.placed(grid.shape.axes, grid.coordinates) for kind, nodes in sample.node_sets.items()}
        # The whole graph is cut once, and only as far as the module needs. A budget has no room for a second batch.
        is_eager = not sample.is_whole and grid.offloader is None
        prepared = cls(sample, {}, {})
        # A new thread starts on GPU 0, whichever its rank uses.
        with device.using(grid.device):
            for kind, graph in stores(sample.graph).items():
                source, target = (placed[end] for end in (ends(kind) if isinstance(kind, tuple) else (kind, kind)))
                adjacency = graph.adjacency_for(grid.device) if is_eager else None
                subgraph = prepared.subgraphs[kind] = LocalSubgraph(graph, target, source, adjacency, grid.offloader)
                if is_eager:
                    prepared.features[kind] = _ahead(subgraph, grid, has_edges=not isinstance(kind, str))
        return prepared


def _ahead(subgraph: LocalSubgraph, grid: Grid, has_edges: bool) -> dict[str, Tensor]:
    has_edges and subgraph.block, subgraph.nodes.own_keys  # noqa: B018
    if "x" not in subgraph.graph.attributes or subgraph.graph.attributes["x"].kind is not Kind.NODE:
        return {}
    x = subgraph.own_values("x")
    return {"x": device.pinned(x, grid.device)}


class Shares:
    """This rank's share of one sample. Building it is collective: the global sizes are settled here, once.

    Args:
        dtype: What floating-point attributes become, if the Trainer's precision asks for it.
    """

    def __init__(self, prepared: Prepared, grid: Grid, dtype: torch.dtype | None = None) -> None:
        sample, subgraphs, features = prepared
        self._sample, self._grid, self._dtype = sample, grid, dtype
        self._nodes = {kind: NodeLayout(nodes, subgraphs[kind].nodes, grid) for kind, nodes in sample.node_sets.items()}
        for nodes in self._nodes.values():
            nodes.siblings = list(self._nodes.values())
        self._parts = {kind: self._part(kind, subgraph, features.get(kind, {})) for kind, subgraph in subgraphs.items()}
        self._settle(list(self._parts.values()))
        self._pairs: dict[Any, Part] = {}  # those that every step on these nodes has

    def batch(self, pairs: Mapping[Place, Pairs] | None = None) -> Any:
        """A new batch. Whatever a step does to it, the next one starts from the graph's values.

        Args:
            pairs: In place of the sample's own. They may differ between the steps on one set of nodes.
        """
        n_ids = {kind: self._parts[kind].n_id() for kind in self._nodes}
        return self._sample.as_batch(self.values(pairs), n_ids, sum(nodes.num_seeds for nodes in self._nodes.values()))

    def values(self, pairs: Mapping[Place, Pairs] | None = None) -> Values:
        self._grid.batch_nodes = list(self._nodes.values())
        lasting = [layout for part in (*self._parts.values(), *self._pairs.values()) for layout in part.layouts]
        for part in (*self._parts.values(), *self._pairs.values()):
            part.forget_all_but(lasting)
        values = {kind: part.values() for kind, part in self._parts.items()}
        for (kind, name), chosen in (self._sample.pairs if pairs is None else pairs).items():
            part = self._pairs_part(kind, chosen)
            labels = part.value("edge_label") if chosen.has_labels else None
            negatives = chosen.mode and chosen.negatives(part.edges.keys, part.targets.length)
            negatives = ShardedTensor(negatives, part.edges) if isinstance(negatives, Tensor) else None
            values[kind] |= chosen.as_attributes(name, part.edge_index(), labels, negatives)
        return values

    def _pairs_part(self, kind: Any, pairs: Pairs) -> Part:
        if pairs.drawn is None and (kind, pairs.graph) in self._pairs:
            return self._pairs[kind, pairs.graph]
        sources, targets = (self._nodes[end].partition for end in ends(kind))
        part = self._part(
            kind, LocalSubgraph(pairs.graph, targets, sources, None, self._grid.offloader, pairs.drawn), {}, True
        )
        self._settle([part])
        if pairs.drawn is None:
            self._pairs[kind, pairs.graph] = part
        return part

    def _part(self, kind: Any, subgraph: LocalSubgraph, features: dict[str, Tensor], is_of_pairs: bool = False) -> Part:
        sources, targets = (self._nodes[end] for end in (ends(kind) if isinstance(kind, tuple) else (kind, kind)))
        return Part(subgraph, sources, targets, features, self._dtype, is_of_pairs)

    def _settle(self, parts: list[Part]) -> None:
        counts = [part.own_counts() for part in parts]
        own = [count for each in counts for count in each.values()]
        totals = iter(self._grid.replica.all_reduce_ints(own) if own else ())
        for part, names in zip(parts, counts, strict=True):
            part.settle({name: next(totals) for name in names})
