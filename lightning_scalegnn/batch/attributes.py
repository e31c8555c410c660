"""The sharded tensors of one cut: a graph's, a node type's, an edge type's, or a set of pairs'."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_scalegnn.batch.nodes import NodeLayout
from lightning_scalegnn.graph.attributes import Kind, offsets_name
from lightning_scalegnn.paging import paged
from lightning_scalegnn.sampling.subgraph import LocalSubgraph
from lightning_scalegnn.tensor.layout import Layout
from lightning_scalegnn.tensor.route import Route
from lightning_scalegnn.tensor.rules.bags import Bags
from lightning_scalegnn.tensor.sharded import ShardedTensor, TensorCache
from lightning_scalegnn.tensor.sparse import ShardedAdjacency
from scalegnn_kernels.rows import row_indices

_SPLIT_MASKS = ("train_mask", "val_mask", "test_mask")
_NO_ROWS = torch.empty(0, dtype=torch.long, device="cpu")
_EDGES = "edge_index"  # among the names of the counts


class Origin(NamedTuple):
    """A fact about an edge tensor: it is the graph's own attribute `name`, unchanged."""

    subgraph: LocalSubgraph
    name: str
    sources: NodeLayout
    targets: NodeLayout


class Part:
    """Its tensors are read when they are first needed, and kept for later batches while nobody writes to them.

    Args:
        features: Attributes that were read ahead.
        is_of_pairs: Its edges are to be scored, so their block is not cut.
    """

    edges: Layout

    def __init__(
        self,
        subgraph: LocalSubgraph,
        sources: NodeLayout,
        targets: NodeLayout,
        features: dict[str, Tensor],
        dtype: torch.dtype | None,
        is_of_pairs: bool,
    ) -> None:
        self.subgraph, self.sources, self.targets, self._grid = subgraph, sources, targets, targets.grid
        self._features, self._dtype, self._is_of_pairs = features, dtype, is_of_pairs
        self._locals: dict[str, tuple[Tensor, int]] = {}  # each with its version when it was read
        self._caches: dict[str, TensorCache] = {}
        self._masks: dict[str, Tensor] = {}
        self._lists: dict[str, tuple[Tensor, Tensor]] = {}
        self._items: dict[str, Layout] = {}
        for name, (kind, value, _) in () if is_of_pairs else subgraph.graph.attributes.items():
            if name in _SPLIT_MASKS and kind is Kind.NODE and value.dtype == torch.bool and value.ndim == 1:
                self._masks[name] = subgraph.own_values(name)
            elif kind is Kind.LISTS:
                self._lists[name] = subgraph.own_lists(name)

    @property
    def layouts(self) -> list[Layout]:
        return [self.targets, self.edges, *self._items.values()]

    def own_counts(self) -> dict[str, int]:
        """This rank's terms of the sizes that `settle` needs."""
        subgraph, counts = self.subgraph, {name: int(mask.sum()) for name, mask in self._masks.items()}
        if subgraph.num_edges is None:
            counts[_EDGES] = (
                len(subgraph.own_edges.ids) if self._is_of_pairs else subgraph.block.nnz * (self._grid.z.rank == 0)
            )
        return counts | {name: len(values) for name, (values, _) in self._lists.items()}

    def settle(self, totals: dict[str, int]) -> None:
        subgraph, grid, nodes = self.subgraph, self._grid, self.targets
        count = totals.get(_EDGES, subgraph.num_edges or 0)
        self.edges = Layout(
            grid, count, subgraph.graph.num_edges, lambda: subgraph.own_edges.ids.to(grid.device), nodes
        )
        for name, mask in self._masks.items():
            self._caches[name] = TensorCache()
            self._caches[name].known["selection", nodes] = nodes.where(mask, totals[name])
            nodes.num_seeds = totals[name] if name == nodes.sample.seeds else nodes.num_seeds
        for name, (_, bounds) in self._lists.items():
            longest = subgraph.graph.attributes[name].value.longest
            self._items[name] = Layout(
                grid, totals[name], nodes.span * longest, partial(_keys, nodes, bounds, longest), nodes
            )

    def forget_all_but(self, layouts: Sequence[Layout]) -> None:
        for cache in self._caches.values():
            cache.keep_only_for(layouts)

    def n_id(self) -> ShardedTensor:
        own_ids = self.subgraph.nodes.own_ids
        return self._tensor("n_id", own_ids, self.targets, 0, own_ids.clone)

    def edge_index(self) -> ShardedTensor:
        example = torch.empty(2, 0, dtype=torch.long)
        return self._tensor(
            "edge_index", example, self.edges, 1, lambda: self._paged(self.subgraph.own_edges.edge_index).clone()
        )

    def values(self) -> dict[str, Any]:
        values = {}
        for name, (kind, *_) in self.subgraph.graph.attributes.items():
            if kind is Kind.LISTS:
                values[name], values[offsets_name(name)] = self._bags(name)
            elif kind is not Kind.PAIRS:
                values[name] = self.value(name)
        return values

    def value(self, name: str) -> Any:
        subgraph, graph = self.subgraph, self.subgraph.graph
        kind, value, dim = graph.attributes[name]
        if kind is Kind.EDGE_INDEX:
            return self.edge_index()
        is_as_given = subgraph.drawn is None and subgraph.nodes.is_in_id_order and subgraph.sources.is_in_id_order
        if kind is Kind.OTHER or (is_as_given and not isinstance(value, Tensor)):
            return self._cast(value.clone()) if isinstance(value, Tensor) else copy.copy(value)
        if not isinstance(value, Tensor):  # Lists and arrays have no sharded form, and are held in id order.
            return graph.take(name, self._all_node_ids() if kind is Kind.NODE else self._all_edge_ids())
        rows, example = self.targets if kind is Kind.NODE else self.edges, graph.take(name, _NO_ROWS)
        tensor = self._tensor(name, example, rows, dim, partial(subgraph.own_values, name))
        if kind is not Kind.ADJACENCY:
            return tensor
        shape = self.targets.length, self.sources.length
        return ShardedAdjacency(self.edge_index(), tensor, shape, graph.sparse_layout)

    def _bags(self, name: str) -> tuple[ShardedTensor, ShardedTensor]:
        (values, bounds), items, nodes = self._lists[name], self._items[name], self.targets
        offsets = self._tensor(offsets_name(name), _NO_ROWS, nodes, 0, partial(_global_starts, nodes, bounds))
        offsets.cache.known["bags"] = Bags(items, bounds[:-1].to(self._grid.device))
        return self._tensor(name, _NO_ROWS, items, 0, lambda: self._paged(values).clone()), offsets

    def _all_node_ids(self) -> Tensor:
        nodes = self.subgraph.nodes
        return self.subgraph.graph.node_rows(nodes.all_slots[nodes.places(torch.arange(nodes.num_nodes))])

    def _all_edge_ids(self) -> Tensor:
        return self.edges.group.all_gather(self.edges.keys, self.edges.counts()).sort().values.cpu()

    def _tensor(self, name: str, example: Tensor, rows: Layout, dim: int, read: Callable[[], Tensor]) -> ShardedTensor:
        if name in self._locals and self._locals[name][0]._version != self._locals[name][1]:
            del self._locals[name], self._caches[name]
        shape = [*example.shape[:dim], rows.length, *example.shape[dim + 1 :]]
        dtype = self._dtype if self._dtype and example.is_floating_point() else example.dtype
        tensor = ShardedTensor.deferred(partial(self._local, name, read), rows, dim, shape, dtype, self._grid.device)
        tensor.cache = self._caches.setdefault(name, tensor.cache)
        if rows is self.edges and not self._is_of_pairs:
            tensor.cache.known["origin"] = Origin(self.subgraph, name, self.sources, self.targets)
        return tensor

    def _local(self, name: str, read: Callable[[], Tensor]) -> Tensor:
        if name not in self._locals:
            with torch.inference_mode(False):
                local = self._cast(self._paged(self._features.pop(name) if name in self._features else read()))
            self._locals[name] = local, local._version
        return self._locals[name][0].detach()  # A new tensor, so that `requires_grad_` ends with the step.

    def _paged(self, value: Tensor) -> Tensor:
        return paged(value, self._grid.offloader)

    def _cast(self, value: Tensor) -> Tensor:
        return value.to(self._grid.device, self._dtype if value.is_floating_point() else None, non_blocking=True)


def _keys(nodes: Layout, bounds: Tensor, longest: int) -> Tensor:
    bounds, count = bounds.to(nodes.grid.device), int(bounds[-1])
    return (nodes.keys * longest - bounds[:-1])[row_indices(bounds, count)] + torch.arange(count, device=bounds.device)


def _global_starts(nodes: Layout, bounds: Tensor) -> Tensor:
    """Where each of this rank's lists starts in the whole batch. Collective; pooling never asks."""
    in_order = nodes.block_distributed(nodes.length, like_nodes=False)
    route = Route(in_order, nodes.positions())
    arrived = route.send(bounds.diff().to(nodes.grid.device))
    lengths = torch.empty_like(arrived).index_copy_(0, route.indices, arrived)
    before = sum(nodes.group.all_gather_int(int(lengths.sum()))[: nodes.group.rank])
    return route.fetch(before + lengths.cumsum(0) - lengths)
