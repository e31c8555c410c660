"""From an `edge_index` and its weights to this rank's adjacency block."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing

from lightning_scalegnn.batch.attributes import ORIGIN, Origin
from lightning_scalegnn.batch.fixed_indices import watch_features, watch_index
from lightning_scalegnn.comm import collectives
from lightning_scalegnn.ops.block import Block, Side
from lightning_scalegnn.sampling import LocalSubgraph
from lightning_scalegnn.sampling.subgraph import Reach
from lightning_scalegnn.tensor import CacheKey, Layout, ShardedTensor, checked_positions, shard, share
from lightning_scalegnn.tensor.copies import once_for
from lightning_scalegnn.tensor.redistribute import mixed_batches_error
from lightning_scalegnn.utils.device import upload
from scalegnn_kernels import Csr


class _Pattern(NamedTuple):
    block: Block
    arrange: Callable[[Tensor], Tensor]  # from one value for each local edge to one for each entry of the block
    restore: Callable[[Tensor], Tensor]  # its adjoint, which sums along z


Pair: TypeAlias = Sequence[Tensor | None]  # the sources' and the targets' features
Size: TypeAlias = Sequence[int | None] | None

_BLOCK = CacheKey[Block]()
_OWN_PATTERN = CacheKey[Block]()
_EXCHANGED = CacheKey[_Pattern]()


def origin(tensor: Tensor | None) -> Origin | None:
    """Which of the graph's attributes a tensor is, if it is one and needs no gradient."""
    if not isinstance(tensor, ShardedTensor) or (tensor.pending is None and tensor.to_local().requires_grad):
        return None
    return tensor.recall(ORIGIN)


def as_sharded(edge_index: Tensor, like: Layout) -> ShardedTensor:
    """Edges that are an ordinary tensor, say one kept on the module, are block-distributed once."""
    if isinstance(edge_index, ShardedTensor):
        return edge_index

    def distribute() -> ShardedTensor:
        return shard(edge_index, like.block_distributed(edge_index.size(1), like_nodes=False), 1)

    return once_for([edge_index], like.grid.memo, ("ordinary edges", like.nodes), distribute)


class Edges(NamedTuple):
    """Weighted edges from the rows of `sources` (`edge_index[0]`) to those of `targets`."""

    edge_index: ShardedTensor
    weight: Tensor | None
    sources: Layout
    targets: Layout
    may_be_cut: bool = True  # out of the graph, which is quick, but leaves no way back from entries to edges

    @property
    def are_the_graphs(self) -> bool:
        """Whether these are the batch's own edges, with no weight or one of their own attributes."""
        own, weight = origin(self.edge_index), origin(self.weight)
        if own is None or (own.name, own.sources, own.targets) != ("edge_index", self.sources, self.targets):
            return False
        return self.weight is None or (weight is not None and weight.subgraph is own.subgraph)

    @property
    def weight_name(self) -> str | None:
        own = origin(self.weight)
        return None if own is None else own.name

    def block(self, recipe: Hashable, finish: Callable[[Block], Block]) -> Block:
        """`finish` of the block. It is cached under `recipe` unless the weights were computed."""
        executor = self.sources.executor

        def build() -> Block:
            with executor.preparing():
                return finish(self._block())

        if self.weight is not None and self.weight_name is None:
            return build()
        given = self.sources, self.targets, origin(self.weight), recipe
        return self.edge_index.remember(_BLOCK, lambda: executor.compact(build()), *given)

    @property
    def subgraph(self) -> LocalSubgraph | None:
        """The sampler's own cut of these edges, if it serves."""
        own = origin(self.edge_index)
        return own.subgraph if own is not None and self.may_be_cut and self.are_the_graphs else None

    def pattern(self) -> Block:
        """The block without values."""
        if (subgraph := self.subgraph) is None:
            return self._exchanged().block

        def with_sides() -> Block:
            block, own = (
                self._with_sides(subgraph.block(), subgraph.num_loops, subgraph.reaches),
                origin(self.edge_index),
            )
            assert own is not None
            return block if own.usage_sizes is None else block.compacted(subgraph.usage(), own.usage_sizes)

        return self.edge_index.remember(_OWN_PATTERN, with_sides)

    def entry_values(self) -> Tensor:
        """The `weight` of each of the pattern's entries."""
        assert self.weight is not None
        if (subgraph := self.subgraph) is None:
            return self._exchanged().arrange(share(self.weight, self.edge_index.rows, 0))
        values = self.sources.executor.place(subgraph.block_values(self.weight_name or ""))
        return (
            upload(values, self.sources.grid.device).to(self.weight.dtype).reshape(len(values), *self.weight.shape[1:])
        )

    def entry_keys(self) -> Tensor:
        """The order key of each entry's edge."""
        if (subgraph := self.subgraph) is None:
            return self._exchanged().arrange(self.edge_index.rows.keys)
        return upload(self.sources.executor.place(subgraph.block_edge_ids()), self.sources.grid.device)

    def on_edges(self, of_entries: Tensor) -> ShardedTensor:
        """The sum along z of a value for each entry, as one for each edge. It needs `may_be_cut=False`."""
        return ShardedTensor(self._exchanged().restore(of_entries), self.edge_index.rows)

    def _block(self) -> Block:
        block = self.pattern()
        if self.weight is None:
            return block
        flat = self if self.subgraph is not None else self._replace(weight=self.weight.reshape(-1), may_be_cut=False)
        values = flat.entry_values().view(-1)
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        executor = self.targets.executor
        values = executor.plain(values) if values.requires_grad else executor.stored(values)
        return block.with_values(values.to(block.matrix.device))

    def _exchanged(self) -> _Pattern:
        return self.edge_index.remember(_EXCHANGED, self._exchange, self.sources, self.targets)

    def _with_sides(self, matrix: Csr, num_loops: int | None = None, reaches: Sequence[Reach] = ()) -> Block:
        grid = self.sources.grid
        sides = Side.targets(grid, self.targets.target_counts()), Side.sources(grid, self.sources.source_counts())
        return Block(matrix.to(self.sources.executor.block_device), *sides, grid, num_loops, reaches)

    def _exchange(self) -> _Pattern:
        """Edges that the sampler did not cut go to a rank of their block, which shares them along z."""
        grid, (x, y, z) = self.sources.grid, self.sources.grid.shape.axes
        if self.edge_index.rows.group.size != grid.replica.size:
            raise mixed_batches_error()
        source_positions, target_positions = self.edge_index.to_local()
        source_fibre, source = _locate(self.sources, source_positions)
        target_fibre, target = _locate(self.targets, target_positions)
        sources, targets = _fibre_sizes(self.sources, grid.device), _fibre_sizes(self.targets, grid.device)
        column = source + (sources.cumsum(0) - sources).view(-1)[source_fibre]
        row = target + (targets.cumsum(1) - targets).view(-1)[target_fibre]
        holder, order = ((target_fibre // y * y + source_fibre % y) * z + grid.z.rank).sort(stable=True)
        sent = holder.bincount(minlength=x * y * z).tolist()
        received = grid.replica.transpose_counts(sent)
        along_z = grid.z.all_gather_int(sum(received))

        def deliver(values: Tensor) -> Tensor:
            values = collectives.all_to_all(values[order], grid.replica, sent, received)
            return collectives.all_gather(values, grid.z, along_z)

        row, column, key = deliver(torch.stack([row, column, self.edge_index.rows.keys], 1)).unbind(1)
        by_key = key.argsort()  # The user's order decides which of several loops on a node counts.
        shape = int(targets[grid.x.rank].sum()), int(sources[:, grid.y.rank].sum())
        matrix, entries = Csr.from_coo(row[by_key], column[by_key], shape)
        entries = by_key[entries]

        def restore(values: Tensor) -> Tensor:
            as_delivered = values.new_empty(values.shape).index_copy(0, entries, values)
            values = collectives.reduce_scatter(as_delivered, grid.z, along_z)
            values = collectives.all_to_all(values, grid.replica, received, sent)
            return values.new_empty(values.shape).index_copy(0, order, values)

        return _Pattern(self._with_sides(matrix), lambda values: deliver(values)[entries], restore)


def edges_of_call(
    layer: MessagePassing, like: Layout, edge_index: Tensor, weight: Tensor | None, pair: Pair, size: Size
) -> Edges | None:
    """`None` where the arguments are unusual or wrong, so that PyG's own code deals with them."""
    stated = layer._check_input(edge_index, size)
    if weight is not None and (weight.numel() != edge_index.size(1) or getattr(weight, "row_dim", 0) != 0):
        return None
    if getattr(edge_index, "row_dim", 1) != 1:
        return None
    ends: list[Layout | None] = []
    for end, (x, length) in enumerate(zip(pair, size or (None, None), strict=True)):
        if isinstance(x, Tensor) and length not in (None, x.size(layer.node_dim)):
            return None
        if isinstance(x, Tensor):
            watch_features(x, layer.node_dim, edge_index, end)
        if isinstance(x, ShardedTensor) and x.row_dim == layer.node_dim % x.ndim:
            ends.append(x.rows)
        else:
            length = x.size(layer.node_dim) if isinstance(x, Tensor) else length
            ends.append(None if length is None else like.block_distributed(length))
    sources, targets = ends[0] or ends[1], ends[1] or ends[0]
    assert sources and targets
    if sources.grid is not targets.grid:  # as of two graphs that a plain loop holds
        return None
    if any(length not in (None, rows.length) for length, rows in zip(stated, (sources, targets), strict=True)):
        return None  # An `EdgeIndex` carries sizes of its own.
    watch_index(sources, edge_index)
    return Edges(as_sharded(edge_index, like), weight, sources, targets)


def _fibre_sizes(rows: Layout, device: torch.device) -> Tensor:
    """As `[x, y]`."""
    return torch.tensor(rows.counts(), device="cpu").view(rows.grid.shape.axes).sum(2).to(device)


def _locate(rows: Layout, positions: Tensor) -> tuple[Tensor, Tensor]:
    """For each position, its fibre i·Y + j and its index in that fibre."""
    places = rows.places(checked_positions(rows, positions))
    sizes = _fibre_sizes(rows, places.device).view(-1)
    ends = sizes.cumsum(0)
    fibre = torch.searchsorted(ends, places, right=True)
    return fibre, places - (ends - sizes)[fibre]
