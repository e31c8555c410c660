"""Makes a sample's sharded tensors."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from lightning_scalegnn.comm.grid import Grid
from lightning_scalegnn.graph.attributes import Kind
from lightning_scalegnn.graph.cut import Cut
from lightning_scalegnn.graph.placement import Placement
from lightning_scalegnn.graph.sample import Sample
from lightning_scalegnn.paging import paged
from lightning_scalegnn.tensor.layout import Layout, Selection
from lightning_scalegnn.tensor.sharded import Facts, ShardedTensor
from lightning_scalegnn.tensor.sparse import ShardedAdjacency

_SPLIT_MASKS = ("train_mask", "val_mask", "test_mask")
_NO_ROWS = torch.empty(0, dtype=torch.long, device="cpu")


class NodeLayout(Layout):
    """A batch's nodes. Every rank can work out where each of them is."""

    def __init__(self, sample: Sample, placement: Placement, grid: Grid, num_seeds: int) -> None:
        keys = placement.own_keys.to(grid.device, non_blocking=True)
        super().__init__(grid, sample.num_nodes, placement.span, keys, None)
        self.sample, self.placement, self.num_seeds = sample, placement, num_seeds

    @cached_property
    def counts(self) -> list[int]:
        return self.placement.counts

    @property
    def target_counts(self) -> np.ndarray:
        return self.placement.target_counts

    @property
    def source_counts(self) -> np.ndarray:
        return self.placement.source_counts

    @cached_property
    def positions(self) -> Tensor:
        return self.placement.own_positions.to(self.grid.device, non_blocking=True)

    def places(self, positions: Tensor) -> Tensor:
        return self.placement.places(positions)

    def sliced(self, rows: range) -> Selection:
        """`out[:batch.batch_size]` is the seeds, which a rank can tell without the positions."""
        if not self.sample.is_reordered or rows != range(self.num_seeds):
            return super().sliced(rows)
        are_seeds = self.placement.own_keys < self.sample.graph.num_nodes
        return self.grid.memo.get(("seeds", self), lambda: self.where(are_seeds, self.num_seeds))


class Origin(NamedTuple):
    """A fact about an edge tensor: it is the graph's own attribute `name`, unchanged."""

    cut: Cut
    name: str


class Prepared(NamedTuple):
    """The part of making a batch that needs no other rank, and so can run ahead in a thread."""

    sample: Sample
    cut: Cut
    features: dict[str, Tensor]

    @classmethod
    def of(cls, sample: Sample, grid: Grid) -> "Prepared":
        graph = sample.graph
        features: dict[str, Tensor] = {}
        nodes = sample.placed(grid.shape.axes, grid.coordinates)
        # The whole graph is cut once, and only as far as the module needs. A budget has no room for a second batch.
        if sample.is_whole or grid.tier is not None:
            return cls(sample, Cut(graph, nodes, tier=grid.tier), features)
        # A new thread starts on GPU 0, whichever its rank uses.
        with torch.cuda.device(grid.device) if grid.device.type == "cuda" else nullcontext():
            cut = Cut(graph, nodes, graph.adjacency_for(grid.device))
            cut.block, nodes.own_keys  # noqa: B018
            if "x" in graph.attributes and graph.attributes["x"].kind is Kind.NODE:
                x = cut.own_values("x")
                features["x"] = x.pin_memory() if grid.device.type == "cuda" else x
        return cls(sample, cut, features)


class Shares:
    """This rank's share of one sample. Building it is collective: the global sizes are settled here, once.

    Args:
        dtype: What floating-point attributes become, if the Trainer's precision asks for it.
    """

    def __init__(self, prepared: Prepared, grid: Grid, dtype: torch.dtype | None = None) -> None:
        sample, cut, features = prepared
        self._sample, self._cut, self._device, self._dtype = sample, cut, grid.device, dtype
        self._features, self._tier = features, grid.tier
        self._locals: dict[str, tuple[Tensor, int]] = {}  # each with its version when it was read
        self._facts: dict[str, Facts] = {}
        graph = sample.graph
        masks = {
            name: cut.own_values(name)
            for name, (kind, value, _) in graph.attributes.items()
            if name in _SPLIT_MASKS and kind is Kind.NODE and value.dtype == torch.bool and value.ndim == 1
        }
        own_edges = 0 if sample.is_whole or grid.z.rank > 0 else cut.block.nnz
        num_edges, *sizes = grid.replica.all_reduce_ints([own_edges, *(int(mask.sum()) for mask in masks.values())])
        num_seeds = dict(zip(masks, sizes, strict=True)).get(sample.seeds or "", sample.num_nodes)
        self._nodes = nodes = NodeLayout(sample, cut.nodes, grid, num_seeds)
        num_edges = graph.num_edges if sample.is_whole else num_edges
        self._edges = Layout(grid, num_edges, graph.num_edges, lambda: cut.own_edges.ids.to(grid.device), nodes)
        for (name, mask), size in zip(masks.items(), sizes, strict=True):
            self._facts[name] = Facts()
            self._facts[name].known["selection", nodes] = nodes.where(mask, size)

    def batch(self) -> Data:
        """A new batch. Whatever a step does to it, the next one starts from the graph's values."""
        for facts in self._facts.values():
            facts.keep_only_for((self._nodes, self._edges))
        own_ids = self._cut.nodes.own_ids
        n_id = self._tensor("n_id", own_ids, self._nodes, 0, own_ids.clone)
        return self._sample.as_batch(self.values(), n_id, self._nodes.num_seeds)

    def values(self) -> dict[str, Any]:
        return {name: self._value(name) for name in self._sample.graph.attributes}

    def _value(self, name: str) -> Any:
        cut, graph = self._cut, self._cut.graph
        kind, value, dim = graph.attributes[name]
        if kind is Kind.EDGE_INDEX:
            return self._edge_index()
        is_as_given = self._sample.is_whole and not self._sample.is_reordered
        if kind is Kind.OTHER or (is_as_given and not isinstance(value, Tensor)):
            return self._cast(value.clone()) if isinstance(value, Tensor) else copy.copy(value)
        if not isinstance(value, Tensor):  # Lists and arrays have no sharded form, and are held in id order.
            return graph.take(name, self._all_node_ids() if kind is Kind.NODE else self._all_edge_ids())
        rows, example = self._nodes if kind is Kind.NODE else self._edges, graph.take(name, _NO_ROWS)
        tensor = self._tensor(name, example, rows, dim, partial(cut.own_values, name))
        if kind is not Kind.ADJACENCY:
            return tensor
        return ShardedAdjacency(self._edge_index(), tensor, (self._nodes.length,) * 2, graph.sparse_layout)

    def _edge_index(self) -> ShardedTensor:
        example = torch.empty(2, 0, dtype=torch.long)
        return self._tensor(
            "edge_index", example, self._edges, 1, lambda: self._paged(self._cut.own_edges.edge_index).clone()
        )

    def _all_node_ids(self) -> Tensor:
        nodes = self._cut.nodes
        return self._cut.graph.node_rows(nodes.all_slots[nodes.places(torch.arange(nodes.num_nodes))])

    def _all_edge_ids(self) -> Tensor:
        edges = self._edges
        return edges.group.all_gather(edges.keys, edges.counts).sort().values.cpu()

    def _tensor(self, name: str, example: Tensor, rows: Layout, dim: int, read: Callable[[], Tensor]) -> ShardedTensor:
        if name in self._locals and self._locals[name][0]._version != self._locals[name][1]:
            del self._locals[name], self._facts[name]
        shape = [*example.shape[:dim], rows.length, *example.shape[dim + 1 :]]
        dtype = self._dtype if self._dtype and example.is_floating_point() else example.dtype
        tensor = ShardedTensor.deferred(partial(self._local, name, read), rows, dim, shape, dtype, self._device)
        tensor.facts = self._facts.setdefault(name, tensor.facts)
        if rows is self._edges:
            tensor.facts.known["origin"] = Origin(self._cut, name)
        return tensor

    def _local(self, name: str, read: Callable[[], Tensor]) -> Tensor:
        if name not in self._locals:
            with torch.inference_mode(False):
                local = self._cast(self._paged(self._features.pop(name) if name in self._features else read()))
            self._locals[name] = local, local._version
        return self._locals[name][0].detach()  # A new tensor, so that `requires_grad_` ends with the step.

    def _paged(self, value: Tensor) -> Tensor:
        return paged(value, self._tier)

    def _cast(self, value: Tensor) -> Tensor:
        return value.to(self._device, self._dtype if value.is_floating_point() else None, non_blocking=True)
