"""`torch_sparse`. A `SparseTensor` keeps its class and holds sharded tensors, so most of its own code runs as it is.

What would sort all entries on every rank, or needs a compiled operator, is replaced here.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.typing import WITH_TORCH_SPARSE, SparseStorage, SparseTensor

from lightning_scalegnn.batch.fixed_indices import watch_index
from lightning_scalegnn.layers import watch
from lightning_scalegnn.layers.addons.pointers import index_of, pointers_of
from lightning_scalegnn.layers.addons.products import in_place_of_index_sort
from lightning_scalegnn.layers.addons.reductions import Groups
from lightning_scalegnn.layers.addons.scatter import REDUCTIONS, in_place_of_pygs_softmax
from lightning_scalegnn.layers.sparse import unweighted
from lightning_scalegnn.tensor import Layout, ShardedAdjacency, ShardedTensor, TorchFunction, shard
from lightning_scalegnn.tensor.rules.registry import sharded
from lightning_scalegnn.tensor.sharded import operands
from lightning_scalegnn.tensor.sorting import is_in_order, running_count
from lightning_scalegnn.tensor.sparse_tensor import (
    derived,
    edge_index_of,
    layout_of_entries,
    rows_and_columns,
    sorted_entries,
    sparse_tensor,
)
from lightning_scalegnn.utils.patching import Decorator

Function = Callable[..., Any]


class _WithDiagonal(NamedTuple):
    edge_index: ShardedTensor
    is_kept: ShardedTensor  # of each old entry
    order: ShardedTensor  # each entry's position among the kept ones followed by the diagonal


def entries_as_edges(matrix: SparseTensor, like: Layout) -> ShardedTensor:
    """From each entry's column to its row."""
    row, col, _ = matrix.coo()
    watch_index(like, col)
    edge_index = edge_index_of(row, col, like)
    if watch.current is not None:
        watch.current.mark_edges(edge_index)
    return edge_index


def _in_place_of_storage(plain: Function) -> Function:
    def build(
        storage: SparseStorage,
        row: Tensor | None,
        rowptr: Tensor | None,
        col: Tensor | None,
        value: Tensor | None,
        sizes: Any,
        *others: Any,
    ) -> None:
        *caches, is_sorted, is_trusted = others
        lead = next((part for part in (row, rowptr, col, value) if isinstance(part, ShardedTensor)), None)
        # This checks the arguments, and finds the sizes.
        plain(storage, row, rowptr, col, value, sizes, *caches, is_sorted or lead is not None, is_trusted)
        if is_sorted or lead is None:
            return
        sizes = storage.sparse_sizes()
        edge_index, order = sorted_entries(edge_index_of(storage.row(), storage.col(), lead.rows), sizes[1])
        if is_in_order(order):
            return  # As `torch_sparse` does, the matrix then shares the tensors that it was given.
        row, col = rows_and_columns(edge_index)
        value = None if value is None else value[order]
        plain(storage, row, None, col, value, sizes, *[None] * len(caches), True, True)

    return build


def _on_sharded(replacement: Function) -> Decorator:
    """For a function of a matrix. `replacement` gets the matrix, its `edge_index` and the other arguments."""

    def decorate(plain: Function) -> Function:
        def either(matrix: SparseTensor, *others: object) -> object:
            if (rows := layout_of_entries(matrix)) is None:
                return plain(matrix, *others)
            return replacement(matrix, entries_as_edges(matrix, rows), *others)

        return either

    return decorate


def _full(edge_index: ShardedTensor, value: float, dtype: torch.dtype | None) -> Tensor:
    dtype = dtype or torch.full((), value, device="meta").dtype
    return edge_index[0].new_full((edge_index.size(1),), value, dtype=dtype)


def _fill_value(matrix: SparseTensor, edge_index: ShardedTensor, value: float, dtype: Any) -> SparseTensor:
    return matrix.set_value(_full(edge_index, value, dtype), layout="coo")


def _fill_value_in_place(matrix: SparseTensor, edge_index: ShardedTensor, value: float, dtype: Any) -> SparseTensor:
    return matrix.set_value_(_full(edge_index, value, dtype), layout="coo")


def _set_diag(matrix: SparseTensor, edge_index: ShardedTensor, values: Tensor | None, k: int) -> SparseTensor:
    sizes = matrix.sparse_sizes()
    first = max(-k, 0)
    diagonal = edge_index.rows.block_distributed(max(min(sizes[0], sizes[1] - k) - first, 0))

    def with_diagonal() -> _WithDiagonal:
        is_kept = sharded(edge_index[0] - edge_index[1] != k)
        row = ShardedTensor(diagonal.positions().to(edge_index.device), diagonal) + first
        joined = torch.cat([edge_index[:, is_kept], torch.stack([row + k, row])], 1)
        in_order, order = sorted_entries(sharded(joined), sizes[1])
        return _WithDiagonal(in_order, is_kept, order)

    pattern = derived(edge_index, "with diagonal", (sizes, k), with_diagonal)
    if (value := matrix.storage.value()) is not None:
        new = torch.as_tensor(1 if values is None else values, dtype=value.dtype, device=value.device)
        new = shard(new.expand(diagonal.length, *value.shape[1:]), diagonal)
        value = torch.cat([value[pattern.is_kept], new])[pattern.order]
    return sparse_tensor(pattern.edge_index, value, sizes)


def _is_first(row: Tensor, col: Tensor) -> ShardedTensor:
    """Whether each entry differs from the one before it."""
    differs = (row[1:] != row[:-1]) | (col[1:] != col[:-1])
    return shard(torch.cat([differs.new_ones(min(len(row), 1)), differs]), sharded(row).rows)


def _coalesce(matrix: SparseTensor, edge_index: ShardedTensor, reduce: str) -> SparseTensor:
    is_first = _is_first(edge_index[1], edge_index[0])
    distinct = sharded(edge_index[:, is_first])
    if distinct.size(1) == matrix.nnz():
        return matrix.copy()
    if (value := matrix.storage.value()) is not None:
        index = shard(running_count(is_first) - 1, edge_index.rows)
        groups = replace(Groups.of(value, index, 0, None, distinct.size(1)), rows=distinct.rows)
        result = REDUCTIONS["sum" if reduce == "add" else reduce](groups, None)
        value = result[0] if isinstance(result, tuple) else result
    return sparse_tensor(distinct, value, matrix.sparse_sizes())


def _to_symmetric(matrix: SparseTensor, edge_index: ShardedTensor, reduce: str) -> SparseTensor:
    col, row = torch.cat([edge_index, edge_index.flip(0)], 1)
    value = matrix.storage.value()
    value = None if value is None else torch.cat([value, value])
    size = max(matrix.sparse_sizes())
    return SparseTensor(row=row, col=col, value=value, sparse_sizes=(size, size)).coalesce(reduce)


def _product(matrix: object, x: Tensor, reduce: str) -> Any:
    """With the winning entries for an extreme. `None` for ordinary arguments, and for those that it does not cover."""
    if not isinstance(matrix, SparseTensor):
        return None
    x = operands(x)
    like = x.rows if isinstance(x, ShardedTensor) else layout_of_entries(matrix)
    if like is None or x.ndim < 2 or matrix.sizes()[1:] != [x.size(-2)] or not x.is_floating_point():
        return None
    if getattr(x, "row_dim", x.ndim - 2) != x.ndim - 2 or x.layout != torch.strided:
        return None
    edge_index = entries_as_edges(matrix, like)
    value = matrix.storage.value()
    value = None if value is None else shard(value.to(x.dtype), edge_index.rows)
    if reduce in ("min", "max"):
        messages = x.index_select(-2, edge_index[0])
        messages = messages if value is None else messages * value.unsqueeze(1)
        return getattr(torch.ops.torch_scatter, f"scatter_{reduce}")(messages, edge_index[1], -2, None, matrix.size(0))
    entries = unweighted(edge_index, x.dtype) if value is None else value
    adj_t = ShardedAdjacency(edge_index, entries, matrix.sparse_sizes(), torch.sparse_csr)
    if watch.current is not None:
        watch.current.mark_edges(adj_t)
    if x.ndim == 2:
        return torch.sparse.mm(adj_t, x, reduce)
    by_node = x.movedim(-2, 0)
    sums = torch.sparse.mm(adj_t, by_node.flatten(1), reduce)
    return sums.unflatten(1, by_node.shape[1:]).movedim(0, -2).contiguous()


def _in_place_of_product(reduce: str) -> Decorator:
    def decorate(plain: Function) -> Function:
        def product(matrix: SparseTensor, x: Tensor) -> object:
            result = _product(matrix, x, reduce)
            return plain(matrix, x) if result is None else result

        return product

    return decorate


def _in_place_of_pygs_product(plain: Function) -> Function:
    """On the CPU, PyG would first turn the matrix into one of torch's."""

    def product(matrix: object, x: Tensor, reduce: str) -> Tensor:
        name = "sum" if reduce == "add" else reduce
        result = _product(matrix, x, name) if name in REDUCTIONS else None
        if result is None:
            return plain(matrix, x, reduce)
        return result[0] if isinstance(result, tuple) else result

    return product


def _ind2ptr(func: TorchFunction, index: Tensor, count: int) -> Tensor:
    return pointers_of(sharded(index), count)


def _ptr2ind(func: TorchFunction, pointers: Tensor, length: int) -> Tensor:
    return index_of(pointers, sharded(pointers).rows, length).clone()


OPERATORS = {"torch_sparse::ind2ptr": _ind2ptr, "torch_sparse::ptr2ind": _ptr2ind}
FUNCTIONS: dict[str, Decorator] = {
    "torch_sparse.storage:SparseStorage.__init__": _in_place_of_storage,
    "torch_sparse.tensor:SparseTensor.fill_value": _on_sharded(_fill_value),
    "torch_sparse.tensor:SparseTensor.fill_value_": _on_sharded(_fill_value_in_place),
    "torch_sparse.tensor:SparseTensor.coalesce": _on_sharded(_coalesce),
    "torch_sparse.tensor:SparseTensor.to_symmetric": _on_sharded(_to_symmetric),
    "torch_sparse.diag:set_diag": _on_sharded(_set_diag),
    "torch_sparse.utils:index_sort": in_place_of_index_sort,
    **{f"torch_sparse.matmul:spmm_{reduce}": _in_place_of_product(reduce) for reduce in REDUCTIONS},
}
if WITH_TORCH_SPARSE:
    FUNCTIONS["torch_geometric.utils:spmm"] = _in_place_of_pygs_product
    FUNCTIONS["torch_geometric.utils:softmax"] = in_place_of_pygs_softmax
