"""Attention over a layer's edges: their block, its self-loops, features and dropout keys, and the weights."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.utils import add_self_loops, remove_self_loops, softmax
from torch_geometric.utils.loop import compute_loop_attr

import scalegnn_kernels as kernels
from lightning_scalegnn.comm import collectives
from lightning_scalegnn.layers.edges import Edges, as_sharded
from lightning_scalegnn.ops import attention as on_grid
from lightning_scalegnn.ops.block import Block
from lightning_scalegnn.ops.tiled import attention as offloaded
from lightning_scalegnn.paging import map_rows, streaming
from lightning_scalegnn.tensor.redistribute import share
from lightning_scalegnn.tensor.sharded import ShardedTensor
from scalegnn_kernels.attention import Operands, Settings


class Neighbours(NamedTuple):
    """Edges whose `weight` is their features. With `loops`, each node has one loop, whose features come from `fill`."""

    edges: Edges
    loops: bool = False
    fill: Any = None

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
        local = Operands(
            share(query, edges.targets, 0),
            share(key, edges.sources, 0),
            share(value, edges.sources, 0),
            share(att, edges.targets, None),
            self._features(),
            share(projection, edges.targets, None),
        )
        if settings.p:
            settings = settings._replace(
                seed=edges.targets.grid.run.random.next_seed(), keys=self._remember("keys", self._keys)
            )
        offloader = edges.targets.grid.offloader
        out, scores = (on_grid if offloader is None else offloaded).attend(
            self._remember("block", self._block), local, settings
        )
        if scores is None:
            return out, None
        weights = softmax(edges.on_edges(scores), edges.edge_index[1], num_nodes=edges.targets.length)
        if settings.p and dropped:
            rows = weights.to_local(), weights.rows.keys
            weights = weights.like(
                map_rows(offloader, lambda x, keys: kernels.dropout(x, settings.p, settings.seed, keys), rows)
            )
        return out, weights

    def _remember(self, what: str, work_out: Any) -> Any:
        edges = self.edges
        key = "attention", what, edges.sources, edges.targets, edges.subgraph is None, self.loops

        def streamed() -> Any:
            with streaming(edges.targets.grid.offloader):
                return work_out()

        return edges.edge_index.remember(key, streamed)

    def _block(self) -> Block:
        block = self.edges.pattern()
        return (block.with_new_loops() if self.loops else block).compacted()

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
        return torch.cat([of_entries, of_fibre]).index_select(0, self._remember("order", block.order_with_new_loops))
