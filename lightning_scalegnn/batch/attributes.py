"""The sharded tensors of a batch's nodes of one type, and of its edges or pairs of one type."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.typing import SparseTensor

from lightning_scalegnn.batch.frames import has_sharded_form, sharded_frame
from lightning_scalegnn.batch.local_attribute import Dtype, LocalAttribute, Placement
from lightning_scalegnn.batch.nodes import ENDS, NodeLayout
from lightning_scalegnn.comm.gradients import enter
from lightning_scalegnn.graph import Graph, Kind, offsets_name
from lightning_scalegnn.graph.values import AddOnLayout, Sparse, is_frame
from lightning_scalegnn.sampling import LocalNodes, LocalSubgraph
from lightning_scalegnn.sampling.ahead import FEATURES, counted_masks
from lightning_scalegnn.sampling.local_batch import NodeValues
from lightning_scalegnn.sampling.usage import usage_sizes
from lightning_scalegnn.tensor import CacheKey, Layout, Route, ShardedAdjacency, ShardedTensor
from lightning_scalegnn.tensor.redistribute import BELOW, COUNTS
from lightning_scalegnn.tensor.rules.bags import BAGS, Bags
from lightning_scalegnn.tensor.sparse_rows import ShardedSparse
from lightning_scalegnn.tensor.sparse_tensor import sorted_entries, sparse_tensor
from lightning_scalegnn.utils.brackets import no_model
from lightning_scalegnn.utils.device import upload
from scalegnn_kernels.rows import row_indices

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
    """The attributes of some rows. Each batch gets new sharded tensors of them, whose values are read when needed."""

    rows: Layout

    def __init__(self, graph: Graph, nodes: NodeLayout, dtype: Dtype) -> None:
        self._graph = graph
        self._grid = nodes.grid
        self._placement = Placement(nodes.executor, nodes.grid.device, dtype)
        self._locals: dict[str, LocalAttribute] = {}
        self._sparse_locals: dict[str, Callable[[], Tensor]] = {}

    @abstractmethod
    def own_counts(self) -> list[int]:
        """This rank's terms of the sizes that only all ranks together know."""

    @abstractmethod
    def set_counts(self, counts: Sequence[list[int]]) -> None:
        """Given, for each of the `own_counts`, its value on each rank of the replica."""

    def layouts(self) -> list[Layout]:
        return [self.rows]

    def forget_all_but(self, layouts: Sequence[Layout]) -> None:
        for local in self._locals.values():
            local.cache.keep_only_for(layouts)

    def cast(self, value: Tensor) -> Tensor:
        return self._placement.cast(value)

    def copy_of(self, value: object) -> object:
        """The batch's own copy of a value that every rank holds whole."""
        if isinstance(value, Tensor):
            return self._placement.cast(value.clone())
        if type(value) in (int, list) or not is_frame(value):
            return copy.copy(value)
        return copy.deepcopy(value)

    def ids(self, name: str, read: Callable[[], Tensor]) -> ShardedTensor:
        """An integer for each row, that the sampler adds."""
        return self._tensor(name, _NO_IDS, self.rows, 0, read)

    def _sparse(self, name: str, rows: Callable[[], Tensor]) -> ShardedSparse:
        """`rows` returns where the graph holds this rank's. Nothing can write to them, so later batches share them."""
        if name not in self._sparse_locals:
            self._sparse_locals[name] = cache(partial(_read_sparse, self._graph, name, rows, self._placement))
        return ShardedSparse(self._sparse_locals[name], self.rows, self.cast(self._graph.take(name, _NO_IDS)))

    def _frame(self, name: str, own_rows: Tensor, all_rows: Callable[[], Tensor]) -> object:
        """Given where the graph holds this rank's rows, and those of the whole batch."""

        def split(values: Tensor) -> Tensor:
            own = enter(values, self._grid).index_select(0, own_rows.to(values.device, torch.long))
            return ShardedTensor(self.cast(own), self.rows)

        def select(part: Any) -> object:
            return part[all_rows().to(part.device, torch.long)].to(self._grid.device)

        return sharded_frame(self._graph.attributes[name].value, self.rows, split, select)

    def _attribute(self, name: str, read: Callable[[str], Tensor]) -> ShardedTensor:
        dim = self._graph.attributes[name].dim
        return self._tensor(name, self._graph.example(name), self.rows, dim, partial(read, name))

    def _tensor(self, name: str, example: Tensor, rows: Layout, dim: int, read: Callable[[], Tensor]) -> ShardedTensor:
        """`read` must not refer to this object, or a tensor that a module keeps would keep all the others."""
        if name not in self._locals:
            self._locals[name] = LocalAttribute(read, self._placement)
        local = self._locals[name]
        shape = list(example.shape)
        shape[dim] = rows.length
        dtype = example.dtype
        if self._placement.dtype and dtype.is_floating_point:
            dtype = self._placement.dtype
        tensor = ShardedTensor.deferred(local, rows, dim, shape, dtype, self._grid.device)
        tensor.cache = local.cache
        return tensor


class NodeAttributes(Attributes):
    """Those of one type's nodes.

    Args:
        ahead: What was read of them already.
    """

    rows: NodeLayout

    def __init__(self, nodes: LocalNodes, rows: NodeLayout, ahead: NodeValues | None, dtype: Dtype) -> None:
        super().__init__(nodes.graph, rows, dtype)
        self.rows = rows
        self._nodes = nodes
        if ahead is None:
            ahead = counted_masks(nodes, rows.seeds, rows.group.size == 1 and rows.grid.device.type == "cpu")
        for name, tensor in ahead.tensors.items():
            self._locals[name] = LocalAttribute(partial(nodes.values, name), self._placement, tensor)
        self._mask_counts = ahead.mask_counts
        self._lists = {name: nodes.lists(name) for name, a in nodes.graph.attributes.items() if a.kind is Kind.LISTS}
        self._items: dict[str, Layout] = {}  # of each attribute of lists

    def own_counts(self) -> list[int]:
        counts = list(self._mask_counts.values())
        for ids, _ in self._lists.values():
            counts.append(len(ids))
        return counts

    def set_counts(self, counts: Sequence[list[int]]) -> None:
        nodes = self.rows
        counts_of = dict(zip([*self._mask_counts, *self._lists], counts, strict=True))
        for name in self._mask_counts:
            self._locals[name].cache.put(COUNTS, counts_of[name], nodes)
            if name == nodes.seeds:
                nodes.num_seeds = sum(counts_of[name])
                nodes.seed_counts = counts_of[name]
        for name, (_, bounds) in self._lists.items():
            longest = self._graph.attributes[name].value.longest
            keys = partial(_keys_of_items, nodes, bounds, longest)
            self._items[name] = Layout(self._grid, sum(counts_of[name]), nodes.span * longest, keys, nodes)

    def layouts(self) -> list[Layout]:
        return [self.rows, *self._items.values()]

    def read_features_again(self) -> None:
        if FEATURES in self._locals:
            self._locals[FEATURES].forget_ahead()

    def n_id(self) -> ShardedTensor:
        partition = self._nodes.partition
        ids = self._tensor("n_id", _NO_IDS, self.rows, 0, lambda: partition.own_ids.clone())
        ids.cache.put(NODE_IDS, self.rows)
        return ids

    def value(self, name: str) -> object:
        graph = self._graph
        value = graph.attributes[name].value
        if isinstance(value, Tensor):
            return self._attribute(name, self._nodes.values)
        partition = self._nodes.partition.on_host
        if isinstance(value, Sparse):
            return self._sparse(name, lambda: graph.node_rows(partition.own_slots))

        def all_rows() -> Tensor:
            return graph.node_rows(partition.all_slots[partition.places(torch.arange(partition.num_nodes))])

        if has_sharded_form(value):
            return self._frame(name, graph.node_rows(partition.own_slots), all_rows)
        # Lists and arrays have no sharded form, and are held in id order.
        return self.copy_of(value) if partition.is_in_id_order else graph.take(name, all_rows())

    def lists(self, name: str) -> tuple[ShardedTensor, ShardedTensor]:
        """The ids and their offsets, as `EmbeddingBag` takes them."""
        ids, bounds = self._lists[name]
        items = self._items[name]
        offsets = self._tensor(offsets_name(name), _NO_IDS, self.rows, 0, partial(_global_starts, self.rows, bounds))
        offsets.cache.put(BAGS, Bags(items, upload(bounds[:-1], self._grid.device)))
        return self._tensor(name, _NO_IDS, items, 0, partial(self._placement.copied, ids)), offsets


class EdgeAttributes(Attributes):
    """Those of one type's edges. Their layout exists once `set_counts` has told their number."""

    def __init__(self, edges: LocalSubgraph, sources: NodeLayout, targets: NodeLayout, dtype: Dtype) -> None:
        super().__init__(edges.graph, targets, dtype)
        self._subgraph = edges
        self._sources = sources
        self.targets = targets
        self._usage_sizes: np.ndarray | None = None

    def own_counts(self) -> list[int]:
        grid = self._grid
        subgraph = self._subgraph
        if subgraph.num_edges is not None:
            return []
        nnz = subgraph.block().nnz if grid.z.rank == 0 else 0  # The ranks along z hold one block.
        if grid.offloader is not None or grid.replica.size == 1:
            return [nnz]
        return [nnz, *usage_sizes(subgraph.usage(), [grid.y.rank, grid.x.rank])]

    def set_counts(self, counts: Sequence[list[int]]) -> None:
        subgraph = self._subgraph
        length = sum(counts[0]) if counts else subgraph.num_edges or 0
        self._usage_sizes = np.transpose(counts[1:]) if len(counts) > 1 else None
        keys = partial(subgraph.keys().on, self._grid.device)
        self.rows = Layout(self._grid, length, subgraph.span, keys, self.targets)
        self.rows.is_of_sampled_edges = type(self) is EdgeAttributes and not self.targets.partition.is_whole

    def edge_index(self) -> ShardedTensor:
        read = partial(_read_edge_index, self._subgraph, self._placement)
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
        graph = self._graph
        subgraph = self._subgraph
        kind, value, _ = graph.attributes[name]
        if kind is Kind.EDGE_INDEX:
            return self.edge_index()
        if kind is Kind.ADJACENCY:
            shape = self.targets.length, self._sources.length
            if isinstance(graph.sparse_layout, AddOnLayout):
                return self._sparse_tensor(name, shape)
            return ShardedAdjacency(self.edge_index(), self.tensor(name), shape, graph.sparse_layout)
        if isinstance(value, Tensor):
            return self.tensor(name)
        if isinstance(value, Sparse):
            return self._sparse(name, lambda: graph.edge_rows(subgraph.on_host.own_edges.entries))

        def all_rows() -> Tensor:
            if subgraph.is_as_given:
                return torch.arange(self.rows.length, device="cpu")
            return subgraph.rows_in_order(self.rows.group.all_gather(self.rows.keys, self.rows.counts()))

        if has_sharded_form(value):
            return self._frame(name, graph.edge_rows(subgraph.on_host.own_edges.entries), all_rows)
        return self.copy_of(value) if subgraph.is_as_given else graph.take(name, all_rows())

    @no_model
    def _sparse_tensor(self, name: str, shape: tuple[int, int]) -> SparseTensor:
        value = self.tensor(name) if self._graph.sparse_layout is AddOnLayout.WITH_VALUES else None
        if self._subgraph.keeps_order:
            return sparse_tensor(self.edge_index(), value, shape)
        edge_index, order = sorted_entries(self.edge_index(), shape[1])
        return sparse_tensor(edge_index, None if value is None else value[order], shape)

    def _with_origin(self, name: str, tensor: ShardedTensor) -> ShardedTensor:
        tensor.cache.put(ORIGIN, Origin(self._subgraph, name, self._sources, self.targets, self._usage_sizes))
        return tensor


class PairAttributes(EdgeAttributes):
    """Pairs are to be scored and carry no messages, so their block is not cut."""

    def own_counts(self) -> list[int]:
        return [len(self._subgraph.own_edges.ids)] if self._subgraph.num_edges is None else []

    def _with_origin(self, name: str, tensor: ShardedTensor) -> ShardedTensor:
        return tensor


def _read_edge_index(subgraph: LocalSubgraph, placement: Placement) -> Tensor:
    return placement.copied(subgraph.own_edges.edge_index)


@torch.inference_mode(False)
def _read_sparse(graph: Graph, name: str, rows: Callable[[], Tensor], placement: Placement) -> Tensor:
    return placement.cast(graph.take(name, rows()))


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
