"""A `torch_sparse.SparseTensor` of sharded rows, columns and values, and the edge list that stands behind it.

That `edge_index` holds the routes and blocks of the matrix. The user never gets it, so nothing writes to it.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch_geometric.typing import SparseTensor

from lightning_scalegnn.tensor.cache import CacheKey, TensorCache
from lightning_scalegnn.tensor.copies import once_for
from lightning_scalegnn.tensor.layout import Layout
from lightning_scalegnn.tensor.redistribute import shard, whole
from lightning_scalegnn.tensor.rules.registry import first_sharded, sharded
from lightning_scalegnn.tensor.sharded import ShardedTensor
from lightning_scalegnn.tensor.sorting import sorting_order

T = TypeVar("T", bound=tuple[ShardedTensor, ...])

_OF_END = CacheKey[TensorCache]()
_VALUES = CacheKey[object]()  # an object that stands for a tensor's present values
_DERIVED = CacheKey[tuple[Hashable, Any]]()
_OF_DERIVED = CacheKey[TensorCache]()
_SOURCE = "source_of_ends"  # an attribute of the columns. In their cache, which it holds, it would make a cycle.


class _Source(NamedTuple):
    edge_index: ShardedTensor
    of_row: TensorCache
    of_col: TensorCache


class SortedEntries(NamedTuple):
    edge_index: ShardedTensor
    order: ShardedTensor  # each entry's earlier position


def layout_of_entries(value: object) -> Layout | None:
    """`None` unless it is a `SparseTensor` with sharded parts."""
    if not isinstance(value, SparseTensor):
        return None
    storage = value.storage
    parts = storage.col(), storage.value(), storage.row() if storage.has_row() else storage.rowptr()
    return next((part.rows for part in parts if isinstance(part, ShardedTensor)), None)


def sparse_tensor(edge_index: ShardedTensor, value: Tensor | None, sizes: tuple[int, int]) -> SparseTensor:
    """With a row for each target. The edges must be in the order of the rows."""
    row, col = rows_and_columns(edge_index)
    return SparseTensor(row=row, col=col, value=value, sparse_sizes=sizes, is_sorted=True, trust_data=True)


def rows_and_columns(edge_index: ShardedTensor) -> tuple[ShardedTensor, ShardedTensor]:
    """Copies, which share their routes with all other copies until they are written to."""
    col = sharded(edge_index[0].clone())
    row = sharded(edge_index[1].clone())
    col.cache = edge_index.remember(_OF_END, TensorCache, 0)
    row.cache = edge_index.remember(_OF_END, TensorCache, 1)
    vars(col)[_SOURCE] = _Source(edge_index, row.cache, col.cache)
    return row, col


def edge_index_of(row: Tensor, col: Tensor, like: Layout) -> ShardedTensor:
    """The entries as edges from column to row. Ordinary ones are distributed once."""
    if not isinstance(row, ShardedTensor) and not isinstance(col, ShardedTensor):

        def distribute() -> ShardedTensor:
            return shard(torch.stack([col, row]), like.block_distributed(len(col), like_nodes=False), 1)

        return once_for([row, col], like.grid.memo, ("ordinary entries", like.nodes), distribute)
    rows = first_sharded(row, col).rows
    own_row = shard(row, rows)
    own_col = shard(col, rows)
    source = vars(own_col).get(_SOURCE)
    if source and source.of_row is own_row.current_cache() and source.of_col is own_col.current_cache():
        return source.edge_index

    def stack() -> tuple[ShardedTensor]:
        return (sharded(torch.stack([own_col, own_row])),)

    return derived(own_col, "edges", own_row.remember(_VALUES, object), stack)[0]


def derived(source: ShardedTensor, name: str, given: Hashable, work_out: Callable[[], T]) -> T:
    """`work_out()`, or the last result of that name if it was for the same `given`. Older ones would pile up."""
    last = source.recall(_DERIVED, name)
    if last is not None and last[0] == given:
        return last[1]
    result = work_out()
    cache = source.current_cache()
    cache.put(_DERIVED, (given, result), name)
    for number, tensor in enumerate(result):  # Their routes to a step's own layouts then go with the source's.
        cache.put(_OF_DERIVED, tensor.current_cache(), name, number)
    return result


def sorted_entries(edge_index: ShardedTensor, columns: int) -> SortedEntries:
    """By row and then by column. Repeated entries keep their order. Collective."""

    def sort() -> SortedEntries:
        order = sorting_order(sharded(edge_index[1] * columns + edge_index[0]))
        return SortedEntries(sharded(edge_index[:, order]), order)

    return derived(edge_index, "sorted", columns, sort)


def whole_sparse_tensor(matrix: SparseTensor) -> SparseTensor:
    """An ordinary one, on every rank."""
    if layout_of_entries(matrix) is None:
        return matrix
    row, col, value = (whole(part) if isinstance(part, ShardedTensor) else part for part in matrix.coo())
    sizes = matrix.sparse_sizes()
    return SparseTensor(row=row, col=col, value=value, sparse_sizes=sizes, is_sorted=True, trust_data=True)
