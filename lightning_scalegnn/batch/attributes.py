"""The sharded tensors of a batch's nodes of one type, and of its edges or pairs of one type."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lightning_scalegnn.batch.nodes import ENDS, NodeLayout
from lightning_scalegnn.graph import Graph, Kind, offsets_name
from lightning_scalegnn.graph.values import Sparse, is_frame
from lightning_scalegnn.sampling import LocalNodes, LocalSubgraph
from lightning_scalegnn.sampling.usage import usage_sizes
from lightning_scalegnn.tensor import CacheKey, Layout, Route, ShardedAdjacency, ShardedTensor, TensorCache
from lightning_scalegnn.tensor.redistribute import BELOW, COUNTS
from lightning_scalegnn.tensor.rules.bags import BAGS, Bags
from lightning_scalegnn.tensor.sparse_rows import ShardedSparse
from lightning_scalegnn.utils.device import upload
from lightning_scalegnn.utils.memory import is_held_elsewhere
from scalegnn_kernels.rows import row_indices

Dtype = torch.dtype | None  # what floating-point attributes become, if the Trainer's precision asks for it
_NO_IDS = torch.empty(0, dtype=torch.long, device="cpu")
_NO_EDGES = _NO_IDS.view(2, 0)


@dataclass(frozen=True)
class Origin:
    """Says that an edge tensor is the graph's own attribute `name`, unchanged."""

    subgraph: LocalSubgraph
    name: str
    sources: NodeLayout
    targets: NodeLayout
    usage_sizes: np.ndarray | None = field(compare=False)  # each rank's, if they came with the batch's sizes


ORIGIN = CacheKey[Origin]()
NODE_IDS = CacheKey[NodeLayout]()  # says that a tensor is the `n_id` of these nodes, unchanged


class Attributes(ABC):
    """A tensor is read when it is first needed. It serves later batches while nobody writes to it, or keeps it."""

    rows: Layout

    def __init__(self, graph: Graph, nodes: NodeLayout, dtype: Dtype) -> None:
        self._graph, self._grid, self._executor, self._dtype = graph, nodes.grid, nodes.executor, dtype
        self._locals: dict[str, tuple[Tensor, int]] = {}  # each with its version when it was read
        self._caches: dict[str, TensorCache] = {}
        self._sparse_locals: dict[str, Tensor] = {}

    @abstractmethod
    def own_counts(self) -> list[int]:
        """This rank's terms of the sizes that only all ranks together know."""

    @abstractmethod
    def set_counts(self, counts: np.ndarray) -> None:
        """Given the `own_counts` of each rank of the replica."""

    def layouts(self) -> list[Layout]:
        return [self.rows]

    def forget_all_but(self, layouts: Sequence[Layout]) -> None:
        for cache in self._caches.values():
            cache.keep_only_for(layouts)

    def copy_of(self, value: object) -> object:
        """The batch's own copy of a value that every rank holds whole."""
        if isinstance(value, Tensor):
            return self.cast(value.clone())
        return copy.deepcopy(value) if is_frame(value) else copy.copy(value)

    def ids(self, name: str, read: Callable[[], Tensor]) -> ShardedTensor:
        """An integer for each row, that the sampler adds."""
        return self._tensor(name, _NO_IDS, self.rows, 0, read)

    def _sparse(self, name: str, rows: Callable[[], Tensor]) -> ShardedSparse:
        """`rows` returns where the graph holds this rank's. Nothing can write to them, so later batches share them."""

        def read() -> Tensor:
            if name not in self._sparse_locals:
                with torch.inference_mode(False):
                    self._sparse_locals[name] = self.cast(self._graph.take(name, rows()))
            return self._sparse_locals[name]

        return ShardedSparse(read, self.rows, self.cast(self._graph.take(name, _NO_IDS)))

    def _attribute(self, name: str, read: Callable[[str], Tensor]) -> ShardedTensor:
        example, dim = self._graph.example(name), self._graph.attributes[name].dim
        return self._tensor(name, example, self.rows, dim, partial(read, name))

    def _tensor(self, name: str, example: Tensor, rows: Layout, dim: int, read: Callable[[], Tensor]) -> ShardedTensor:
        shape = [*example.shape[:dim], rows.length, *example.shape[dim + 1 :]]
        dtype = self._dtype if self._dtype and example.is_floating_point() else example.dtype
        tensor = ShardedTensor.deferred(partial(self._local, name, read), rows, dim, shape, dtype, self._grid.device)
        tensor.cache = self._caches.setdefault(name, tensor.cache)
        return tensor

    def _local(self, name: str, read: Callable[[], Tensor]) -> Tensor:
        kept, version = self._locals.get(name, (None, 0))
        with torch.inference_mode(False):
            if kept is None or kept._version != version:
                kept = self.cast(self._executor.place(read()))
            elif is_held_elsewhere(self._executor.stored(kept)):
                kept = kept.clone()  # The module has kept an earlier batch's tensor, which a write must not reach.
            self._locals[name] = kept, kept._version
            return kept.detach()  # A new tensor, so that `requires_grad_` ends with the step.

    def _copied(self, kept: Tensor) -> Tensor:
        """Of a tensor that must survive a write to the batch."""
        return self._executor.place(kept).clone()

    def cast(self, value: Tensor) -> Tensor:
        value = upload(value, self._grid.device) if type(value) is Tensor else value.to(self._grid.device)
        return value.to(self._dtype) if self._dtype and value.is_floating_point() else value


class NodeAttributes(Attributes):
    rows: NodeLayout

    def __init__(self, nodes: LocalNodes, rows: NodeLayout, seeds: str | None, dtype: Dtype) -> None:
        super().__init__(nodes.graph, rows, dtype)
        self.rows, self._nodes, self._seeds = rows, nodes, seeds
        self._masks = nodes.split_masks
        for name in self._masks:
            if name not in nodes.mask_counts:
                nodes.read_ahead[name] = mask = nodes.values(name)
                nodes.mask_counts[name] = int(mask.count_nonzero())
        self._lists = {name: nodes.lists(name) for name, a in nodes.graph.attributes.items() if a.kind is Kind.LISTS}
        self._items: dict[str, Layout] = {}  # of each attribute of lists

    def own_counts(self) -> list[int]:
        return [*map(self._nodes.mask_counts.__getitem__, self._masks), *(len(ids) for ids, _ in self._lists.values())]

    def set_counts(self, counts: np.ndarray) -> None:
        nodes, counts_of = self.rows, dict(zip([*self._masks, *self._lists], counts.T.tolist(), strict=True))
        for name in self._masks:
            self._caches[name] = TensorCache()
            self._caches[name].put(COUNTS, counts_of[name], nodes)
            if name == self._seeds:
                nodes.num_seeds, nodes.seed_counts = sum(counts_of[name]), counts_of[name]
        for name, (_, bounds) in self._lists.items():
            longest = self._graph.attributes[name].value.longest
            keys = partial(_keys_of_items, nodes, bounds, longest)
            self._items[name] = Layout(self._grid, sum(counts_of[name]), nodes.span * longest, keys, nodes)

    def layouts(self) -> list[Layout]:
        return [self.rows, *self._items.values()]

    def n_id(self) -> ShardedTensor:
        ids = self.ids("n_id", lambda: self._nodes.partition.own_ids.clone())
        ids.cache.put(NODE_IDS, self.rows)
        return ids

    def value(self, name: str) -> object:
        if self._graph.tensor(name) is not None:
            return self._attribute(name, self._nodes.values)
        partition, value = self._nodes.partition.on_host, self._graph.attributes[name].value
        if isinstance(value, Sparse):
            return self._sparse(name, lambda: self._graph.node_rows(partition.own_slots))
        # Lists, arrays and frames have no sharded form, and are held in id order.
        if partition.is_in_id_order:
            return self.copy_of(value)
        slots = partition.all_slots[partition.places(torch.arange(partition.num_nodes))]
        return self._graph.take(name, self._graph.node_rows(slots))

    def lists(self, name: str) -> tuple[ShardedTensor, ShardedTensor]:
        """The ids and their offsets, as `EmbeddingBag` takes them."""
        (ids, bounds), items = self._lists[name], self._items[name]
        offsets = self._tensor(offsets_name(name), _NO_IDS, self.rows, 0, partial(_global_starts, self.rows, bounds))
        offsets.cache.put(BAGS, Bags(items, upload(bounds[:-1], self._grid.device)))
        return self._tensor(name, _NO_IDS, items, 0, partial(self._copied, ids)), offsets


class EdgeAttributes(Attributes):
    def __init__(self, edges: LocalSubgraph, sources: NodeLayout, targets: NodeLayout, dtype: Dtype) -> None:
        super().__init__(edges.graph, targets, dtype)
        self._subgraph, self._sources, self.targets = edges, sources, targets
        self._usage_sizes: np.ndarray | None = None

    def own_counts(self) -> list[int]:
        if self._subgraph.num_edges is not None:
            return []
        grid, subgraph = self._grid, self._subgraph
        nnz = subgraph.block().nnz if grid.z.rank == 0 else 0  # The ranks along z hold one block.
        return [nnz] if grid.offloader else [nnz, *usage_sizes(subgraph.usage(), [grid.y.rank, grid.x.rank])]

    def set_counts(self, counts: np.ndarray) -> None:
        subgraph, grid = self._subgraph, self._grid
        length, span = int(counts[:, 0].sum()) if counts.size else subgraph.num_edges or 0, subgraph.span
        self._usage_sizes = counts[:, 1:] if counts.shape[1] > 1 else None
        self.rows = Layout(grid, length, span, lambda: upload(subgraph.own_edges.ids, grid.device), self.targets)
        self.rows.is_of_sampled_edges = type(self) is EdgeAttributes and not self.targets.partition.is_whole

    def edge_index(self) -> ShardedTensor:
        def read() -> Tensor:
            return self._copied(self._subgraph.own_edges.edge_index)

        edges = self._tensor("edge_index", _NO_EDGES, self.rows, 1, read)
        bounds = self._sources.length, self.targets.length
        edges.cache.put(BELOW, max(bounds))
        edges.cache.put(ENDS, (self._sources, self.targets))
        for row, bound in enumerate(bounds):
            edges.cache.put(BELOW, bound, row)
        return self._with_origin("edge_index", edges)

    def tensor(self, name: str) -> ShardedTensor:
        return self._with_origin(name, self._attribute(name, self._subgraph.own_values))

    def value(self, name: str) -> object:
        kind, value, _ = self._graph.attributes[name]
        if kind is Kind.EDGE_INDEX:
            return self.edge_index()
        if kind is Kind.ADJACENCY:
            shape = self.targets.length, self._sources.length
            return ShardedAdjacency(self.edge_index(), self.tensor(name), shape, self._graph.sparse_layout)
        if isinstance(value, Tensor):
            return self.tensor(name)
        if isinstance(value, Sparse):
            return self._sparse(name, lambda: self._graph.edge_rows(self._subgraph.on_host.own_edges.entries))
        if self._subgraph.is_as_given:
            return self.copy_of(value)
        ids = self.rows.group.all_gather(self.rows.keys, self.rows.counts())
        return self._graph.take(name, self._subgraph.rows_in_order(ids))

    def _with_origin(self, name: str, tensor: ShardedTensor) -> ShardedTensor:
        tensor.cache.put(ORIGIN, Origin(self._subgraph, name, self._sources, self.targets, self._usage_sizes))
        return tensor


class PairAttributes(EdgeAttributes):
    """Pairs are to be scored and carry no messages, so their block is not cut."""

    def own_counts(self) -> list[int]:
        return [len(self._subgraph.own_edges.ids)] if self._subgraph.num_edges is None else []

    def _with_origin(self, name: str, tensor: ShardedTensor) -> ShardedTensor:
        return tensor


def _keys_of_items(nodes: Layout, bounds: Tensor, longest: int) -> Tensor:
    bounds, count = upload(bounds, nodes.grid.device), int(bounds[-1])
    return (nodes.keys * longest - bounds[:-1])[row_indices(bounds, count)] + torch.arange(count, device=bounds.device)


def _global_starts(nodes: Layout, bounds: Tensor) -> Tensor:
    """Where each of this rank's lists starts in the whole batch. Collective; pooling never asks."""
    in_order = nodes.block_distributed(nodes.length, like_nodes=False)
    route = Route(in_order, nodes.positions())
    arrived = route.send(bounds.diff().to(nodes.grid.device))
    lengths = torch.empty_like(arrived).index_copy_(0, route.indices, arrived)
    before = sum(nodes.group.all_gather_int(int(lengths.sum()))[: nodes.group.rank])
    return route.fetch(before + lengths.cumsum(0) - lengths)
