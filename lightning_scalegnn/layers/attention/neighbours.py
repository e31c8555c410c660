"""Attention over a layer's edges: their block, its self-loops, features and dropout keys, and the weights."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch_geometric.utils import add_self_loops, remove_self_loops, softmax
from torch_geometric.utils.loop import compute_loop_attr

import scalegnn_kernels as kernels
from lightning_scalegnn.comm import Tier, collectives
from lightning_scalegnn.layers.edges import Edges, as_sharded
from lightning_scalegnn.lazy import Node, ops
from lightning_scalegnn.lazy.kernels import Heads
from lightning_scalegnn.ops.block import Block
from lightning_scalegnn.tensor import CacheKey, ShardedTensor, share
from lightning_scalegnn.tensor.recording import can_defer, source_of
from scalegnn_kernels.attention import Operands, Settings

T = TypeVar("T")

_BLOCK = CacheKey[Block]()
_KEYS = CacheKey[Tensor]()
_ORDER = CacheKey[Tensor]()


class Neighbours(NamedTuple):
    """Edges whose `weight` is their features. With `loops`, each node has one loop, whose features come from `fill`."""

    edges: Edges
    loops: bool = False
    fill: float | Tensor | str | None = None

    def listed(self) -> "Neighbours":
        """With the loops among the edges, where PyG puts them."""
        if not self.loops:
            return self
        edges, nodes = self.edges, min(self.edges.sources.length, self.edges.targets.length)
        edge_index, features = add_self_loops(*remove_self_loops(edges.edge_index, edges.weight), self.fill, nodes)
        return Neighbours(edges._replace(edge_index=as_sharded(edge_index, edges.targets), weight=features))

    def attend(self, operands: Operands, settings: Settings, dropped: bool) -> tuple[Tensor, ShardedTensor | None]:
        """The result's local rows, for operands that are a batch's tensors; and if asked for, the edges' weights.

        Args:
            dropped: Whether those weights are the ones after dropout.
        """
        edges, (query, key, value, att, _, projection) = self.edges, operands
        executor = edges.targets.executor
        local = Operands(
            share(query, edges.targets, 0),
            share(key, edges.sources, 0),
            share(value, edges.sources, 0),
            share(att, edges.targets, None),
            self._features(),
            share(projection, edges.targets, None),
        )
        block, settings = self._start(settings)
        chunks = len(executor.chunk_widths(block, edges.sources.length, local.messages))
        out, scores = executor.attend(block, local, settings, chunks)
        if scores is None:
            return out, None
        weights = softmax(edges.on_edges(scores), edges.edge_index[1], num_nodes=edges.targets.length)
        if settings.p and dropped:
            rows = weights.to_local(), weights.rows.keys
            kept = executor.map_rows(lambda x, keys: kernels.dropout(x, settings.p, settings.seed, keys), rows, ())
            weights = weights.like(kept)
        return out, weights

    def are_trimmed(self, sources: Tensor, targets: Tensor | None) -> bool:
        """Whether `recorded` serves for these inputs of a layer."""
        ends = (sources, self.edges.sources), (targets, self.edges.targets)
        return all(rows.is_trimmed and (x is None or (can_defer(x) and x.rows is rows)) for x, rows in ends)  # type: ignore[attr-defined]

    def recorded(self, operands: Operands, heads: Heads, settings: Settings) -> Tensor:
        """A layer's rows before its bias and root, for queries, keys and values that have all heads side by side."""
        query, key, value, att, _, projection = operands
        targets = self.edges.targets
        tables = tuple(source_of(table) for table in (query, key, value) if isinstance(table, ShardedTensor))
        att = None if att is None else att.clone()
        projection = None if projection is None else projection.clone()
        features = self._features()
        block, settings = self._start(settings)
        width = operands.messages.size(1)
        row_shape = (width if heads.concat else width // heads.count,)
        node = Node(ops.ATTENTION, heads, tables, (block, att, features, projection, settings), heads.dtype, row_shape)
        node.count = targets.length
        return ShardedTensor.recorded(node, targets, operands.messages.device)

    def _start(self, settings: Settings) -> tuple[Block, Settings]:
        run = self.edges.targets.grid.run
        if settings.p:
            keys = self._remember(_KEYS, self._keys)
            settings = settings._replace(seed=run.random.next_seed(), keys=keys)
        run.tiers_taken.add(Tier.FUSED)
        return self._remember(_BLOCK, self._block), settings

    def _remember(self, key: CacheKey[T], work_out: Callable[[], T]) -> T:
        edges = self.edges

        def prepare() -> T:
            with edges.targets.executor.preparing():
                return work_out()

        return edges.edge_index.remember(key, prepare, edges.sources, edges.targets, edges.subgraph is None, self.loops)

    def _block(self) -> Block:
        block = self.edges.pattern()
        return self.edges.targets.executor.compact(block.with_new_loops() if self.loops else block)

    def _keys(self) -> Tensor:
        """Those of the general tier, which lists the loops after the edges. So both tiers drop the same weights."""
        keys = self.edges.entry_keys()
        return self._with_loops(keys, self.edges.edge_index.rows.span + self.edges.targets.keys) if self.loops else keys

    def _features(self) -> Tensor | None:
        edges = self.edges
        if edges.weight is None:
            return None
        features = edges.entry_values()
        if self.loops:
            plain = remove_self_loops(edges.edge_index, edges.weight)
            of_loops = compute_loop_attr(*plain, edges.targets.length, False, self.fill)
            features = self._with_loops(features, share(of_loops, edges.targets, 0))
        return features if features.ndim == 2 else features[:, None]

    def _with_loops(self, of_entries: Tensor, of_own_nodes: Tensor) -> Tensor:
        block = self.edges.pattern()
        of_fibre = collectives.all_gather(of_own_nodes, block.grid.z, block.targets.fibre)
        return torch.cat([of_entries, of_fibre]).index_select(0, self._remember(_ORDER, block.order_with_new_loops))
