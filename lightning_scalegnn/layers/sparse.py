"""Sparse matrices in PyG layers and in `torch.sparse.mm`."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.utils import is_torch_sparse_tensor, scatter

from lightning_scalegnn.batch.fixed_indices import watch_features, watch_rows
from lightning_scalegnn.layers import fused, watch
from lightning_scalegnn.layers.edges import Edges
from lightning_scalegnn.tensor import CacheKey, Layout, NoRule, ShardedAdjacency, ShardedTensor, TorchFunction, shard
from lightning_scalegnn.tensor.copies import once_for
from lightning_scalegnn.tensor.rules.registry import functions, require
from lightning_scalegnn.tensor.sharded import RULES, Rule
from lightning_scalegnn.tensor.sparse import SPARSE_RULES

_ARRAYS = {
    torch.sparse_coo: (Tensor._indices, Tensor._values),
    torch.sparse_csr: (Tensor.crow_indices, Tensor.col_indices, Tensor.values),
    torch.sparse_csc: (Tensor.ccol_indices, Tensor.row_indices, Tensor.values),
}
_ALL_ONES = CacheKey[bool]()


def unweighted(edge_index: ShardedTensor, dtype: torch.dtype) -> ShardedTensor:
    """Entries of 1, which a product need not read."""
    rows = edge_index.rows
    device = edge_index.device

    def fill() -> Tensor:
        return rows.executor.place(torch.ones(rows.size, dtype=dtype, device=device))

    ones = ShardedTensor.deferred(fill, rows, 0, [rows.length], dtype, device)
    ones.cache.put(_ALL_ONES, True)
    return ones


def as_sharded_adjacency(adj_t: Tensor, like: Layout) -> ShardedAdjacency:
    if isinstance(adj_t, ShardedAdjacency):
        return adj_t
    watch_rows(like, adj_t)
    if watch.current is not None:
        return watch.current.converted(adj_t, lambda: _sharded_copy(adj_t, like))
    return _sharded_copy(adj_t, like)


def _sharded_copy(adj_t: Tensor, like: Layout) -> ShardedAdjacency:
    def distribute() -> ShardedAdjacency:
        coo = (adj_t if adj_t.is_sparse else adj_t.to_sparse_coo()).coalesce()
        entries, values = coo.indices(), coo.values()
        rows = like.block_distributed(len(values), like_nodes=False)
        return ShardedAdjacency(shard(entries.flip(0), rows, 1), shard(values, rows), adj_t.shape, adj_t.layout)

    if adj_t.requires_grad or adj_t.layout not in _ARRAYS:
        return distribute()
    description = torch.tensor([*adj_t.shape, list(_ARRAYS).index(adj_t.layout)], device="cpu")
    arrays = [description, *(array(adj_t) for array in _ARRAYS[adj_t.layout])]
    return once_for(arrays, like.grid.memo, ("ordinary edges", like.nodes), distribute)


def edges_of(adj_t: ShardedAdjacency, x: Tensor, node_dim: int = 0) -> Edges:
    """The entries as edges from the rows of `x`."""
    like = adj_t.edge_index.rows
    watch_features(x, node_dim, adj_t.edge_index)
    own = x.rows if isinstance(x, ShardedTensor) and x.row_dim == node_dim else None
    sources = own or like.block_distributed(x.size(node_dim))
    is_square = adj_t.size(0) == sources.length and not like.nodes.siblings[1:]
    targets = sources if is_square else like.block_distributed(adj_t.size(0))
    return Edges(adj_t.edge_index, None if adj_t.entries.recall(_ALL_ONES) else adj_t.entries, sources, targets)


def _product(func: TorchFunction, adj_t: Any = None, x: Any = None, reduce: str = "sum", **others: object) -> Tensor:
    require(is_torch_sparse_tensor(adj_t) and isinstance(x, Tensor) and x.layout == torch.strided and not others)
    require(adj_t.ndim == x.ndim == 2 and adj_t.size(1) == len(x) and getattr(x, "row_dim", 0) == 0)
    adj_t = adj_t if isinstance(adj_t, ShardedAdjacency) else as_sharded_adjacency(adj_t, x.rows)
    if reduce in ("sum", "mean"):
        return fused.operator("a sparse product", edges_of(adj_t, x), x.dtype, mean=reduce == "mean")(x)
    sources, targets = adj_t.edge_index
    return scatter(x[sources] * adj_t.entries.view(-1, 1), targets, 0, adj_t.size(0), reduce)


def _sparse_or(dense: Rule | None) -> Rule:
    def either(func: TorchFunction, *args: Any, **kwargs: Any) -> Tensor:
        if args and is_torch_sparse_tensor(args[0]):
            return _product(func, *args, **kwargs)
        if dense is None:
            raise NoRule
        return dense(func, *args, **kwargs)

    return either


for _function in (torch.sparse.mm, *functions("__matmul__ matmul mm spmm")):
    SPARSE_RULES[_function] = _product
    RULES[_function] = _sparse_or(RULES.get(_function))
