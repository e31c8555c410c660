"""Reading and writing by index."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_scalegnn.tensor import mirror, slices
from lightning_scalegnn.tensor.cache import CacheKey, TensorCache
from lightning_scalegnn.tensor.fallback import mirrored_whole
from lightning_scalegnn.tensor.gathering import gathered, looked_up
from lightning_scalegnn.tensor.layout import Selection
from lightning_scalegnn.tensor.mirrored import mark_views
from lightning_scalegnn.tensor.redistribute import (
    BELOW,
    COUNTS,
    SELECTION,
    bounded_as,
    shard,
    share,
    take,
)
from lightning_scalegnn.tensor.repeated import positions_along
from lightning_scalegnn.tensor.rules.pointwise import broadcast_locals
from lightning_scalegnn.tensor.rules.registry import require, rule, sharded, wrap_dim
from lightning_scalegnn.tensor.rules.scatter import assign_rows
from lightning_scalegnn.tensor.sharded import NoRule, ShardedTensor, in_order_of, is_in_place
from lightning_scalegnn.utils.memory import memory_of

_ALL: Any = slice(None)
_OF_VIEW = CacheKey[TensorCache]()


class _Index(NamedTuple):
    """torch applies integers, slices and `None` first, as a view, and then the tensors."""

    basic: list[Any]  # one item for each dim of the input, and `None`s
    tensors: dict[int, Tensor]  # by the dim of that view where each starts

    def tensor_key(self, tensors: dict[int, Tensor]) -> tuple[Any, ...]:
        key: list[Any] = []
        dim = 0
        for start, tensor in tensors.items():
            key += [*[_ALL] * (start - dim), tensor]
            dim = start + _dims_used(tensor)
        return tuple(key)


def _dims_used(item: Any) -> int:
    if isinstance(item, Tensor) and item.dtype == torch.bool:
        return item.ndim
    return 0 if item is None or item is Ellipsis else 1


def _item(item: Any) -> Any:
    if isinstance(item, list | tuple | range | np.ndarray):
        require(not isinstance(item, list) or all(isinstance(i, int | list | np.generic) for i in item))
        item = torch.as_tensor(np.array(item), dtype=None if len(item) else torch.long)
    if isinstance(item, Tensor):
        require(item.dtype in (torch.long, torch.int) or (item.dtype == torch.bool and item.ndim))
        return item if item.ndim else int(item)
    is_basic = isinstance(item, int | np.integer | slice) and not isinstance(item, bool)
    require(is_basic or item is None or item is Ellipsis)
    return int(item) if isinstance(item, np.integer) else item


def _parse(key: Any, ndim: int) -> _Index:
    items = [_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    spare = ndim - sum(map(_dims_used, items))
    require(spare >= 0 and sum(item is Ellipsis for item in items) <= 1)
    index, dim = _Index([], {}), 0
    for item in items if any(item is Ellipsis for item in items) else [*items, Ellipsis]:
        if isinstance(item, Tensor):
            index.tensors[dim] = item
        whole_dims = spare if item is Ellipsis else _dims_used(item)
        basic = [_ALL] * whole_dims if item is Ellipsis or isinstance(item, Tensor) else [item]
        index.basic.extend(basic)
        dim += 0 if isinstance(item, int) else len(basic)
    return index


def _view(input: ShardedTensor, basic: list[Any]) -> Tensor:
    if all(item == _ALL for item in basic):
        return input
    input.twin()[tuple(basic)]  # Raises torch's own errors.
    at = [position for position, item in enumerate(basic) if item is not None][input.row_dim]
    dim = sum(not isinstance(item, int) for item in basic[:at])
    rows, others = basic[at], (*basic[:at], _ALL, *basic[at + 1 :])
    length = input.rows.length
    if isinstance(rows, int):
        return _row(input, rows % length, (*basic[:at], 0, *basic[at + 1 :]))
    if (wanted := range(*rows.indices(length))) != range(length):
        input = _sliced(input, wanted)
    if all(item == _ALL for item in others):
        return input
    view = input.viewed(input.to_local()[others], dim, input.twin()[others])
    # Each `edge_index[0]` is a new tensor, but the routes planned for the last one still hold.
    view.cache = input.remember(_OF_VIEW, lambda: view.cache, input.shape, repr(others))
    return _bounded_row(input, view, others[0])


def _bounded_row(edges: ShardedTensor, view: ShardedTensor, row: object) -> ShardedTensor:
    """The two rows of an `edge_index` may have bounds of their own."""
    if isinstance(row, int) and edges.dtype == torch.long and (bound := edges.recall(BELOW, row)) is not None:
        view.current_cache().put(BELOW, bound)
        return view
    return bounded_as(edges, view)


def _row(input: ShardedTensor, position: int, key: tuple[Any, ...]) -> Tensor:
    """An ordinary tensor: `key` of the slice that has only this row."""
    copy, link = mirrored_whole(_sliced(input, range(position, position + 1)))
    view = copy[key]
    mark_views(view, memory_of(copy), input.mirrors)
    mirror.add(input.mirrors, link)
    return view


def _sliced(input: ShardedTensor, rows: range) -> ShardedTensor:
    """A copy, with the strides of the view that it stands for."""
    selection, before = input.rows.sliced(rows), [_ALL] * input.row_dim
    twin = input.twin()[(*before, slice(rows.start, rows.stop, rows.step))]
    copy, here = take(input, selection).to_local(), (*before, selection.indices.to(input.device))
    copy = in_order_of(twin, copy) if input.is_permuted else copy
    out = input.viewed(copy[...], input.row_dim, twin, selection.layout)

    def write(local: Tensor, copy: Tensor) -> None:
        local[here] = copy

    shard = input.waiting_node or input.to_local()
    link = mirror.Mirror(shard, copy, lambda local: local[here], write, input.rows.group)
    mirror.add(input.mirrors, link)
    slices.follow(link)
    return out


def selection_by(input: ShardedTensor, index: Tensor, wrap: bool = True) -> Selection:
    """The rows that a flat mask, or an ordinary list of positions, names."""
    rows = input.rows
    if index.dtype == torch.bool and len(index) != rows.length:
        raise IndexError(f"The mask has length {len(index)}, but the indexed tensor has {rows.length} rows.")
    if isinstance(index, ShardedTensor):
        return index.remember(SELECTION, lambda: rows.where(share(index, rows, 0), index.recall(COUNTS, rows)), rows)
    return rows.picked(index, wrap)


def _row_index(input: ShardedTensor, tensors: dict[int, Tensor]) -> tuple[ShardedTensor, Tensor]:
    """The same index as one tensor on the rows of `input`, flattened with the other dims that are indexed."""
    dim, first = input.row_dim, tensors.get(0)
    if first is not None and len(tensors) == 1 and 0 < dim < _dims_used(first) and len(input) == len(first) == 1:
        return _row_index(sharded(input[0]), {0: first[0]})  # a mask over a batch of one
    require(list(tensors) == list(range(dim, dim + len(tensors))))
    index, *others = tensors.values()
    if not others:
        if index.dtype != torch.bool or index.ndim == 1:
            return input, index
        require(index.shape == input.shape[dim : dim + index.ndim])
        return sharded(input.flatten(dim, dim + index.ndim - 1)), index.flatten()
    require(all(t.dtype != torch.bool or t.shape == (input.size(d),) for d, t in tensors.items()))
    index, *others = (t.nonzero()[:, 0] if t.dtype == torch.bool else t for t in tensors.values())
    for size, other in zip(input.shape[dim + 1 :], others, strict=False):
        require(((other >= -size) & (other < size)).all())
        index = index * size + other % size
    return sharded(input.flatten(dim, dim + len(others))), index


def _indexes_rows(input: ShardedTensor, tensors: dict[int, Tensor]) -> bool:
    return any(start <= input.row_dim < start + _dims_used(tensor) for start, tensor in tensors.items())


def _row_dim_after(input: ShardedTensor, tensors: dict[int, Tensor]) -> int:
    """Where the rows end up when ordinary tensors index other dims."""
    require(not any(isinstance(tensor, ShardedTensor) for tensor in tensors.values()))
    used = [dim for start, tensor in tensors.items() for dim in range(start, start + _dims_used(tensor))]
    made = max(1 if tensor.dtype == torch.bool else tensor.ndim for tensor in tensors.values())
    if used == list(range(used[0], used[-1] + 1)) and input.row_dim < used[0]:
        return input.row_dim
    return input.row_dim - sum(dim < input.row_dim for dim in used) + made


def rows_at(input: ShardedTensor, index: Tensor, wrap: bool = True) -> Tensor:
    """`input` indexed along its rows by a mask or by positions of any shape."""
    dim = input.row_dim
    if index.ndim > 1:
        if isinstance(index, ShardedTensor) and index.row_dim > 0:
            moved = bounded_as(index, index.movedim(index.row_dim, 0))
            return rows_at(input, moved, wrap).movedim(dim, dim + index.row_dim)
        if isinstance(index, ShardedTensor) or index.numel() == 0:
            return rows_at(input, bounded_as(index, index.flatten()), wrap).unflatten(dim, index.shape)
        longest = max(index.shape)
        return rows_at(input, shard(index, input.rows.block_distributed(longest), index.shape.index(longest)), wrap)
    if isinstance(index, ShardedTensor) and index.dtype != torch.bool:
        return gathered(input, index, wrap)
    return take(input, selection_by(input, index, wrap))


@rule("__getitem__")
def getitem(func: Any, input: Tensor, key: Any) -> Tensor:
    if isinstance(input, ShardedTensor) and input.row_dim == 0 and _is_flat_mask(key):
        return take(input, selection_by(input, key))
    index = _parse(key, input.ndim)
    view = _view(input, index.basic) if isinstance(input, ShardedTensor) else input[tuple(index.basic)]
    if not index.tensors:
        return view.alias() if view is input and isinstance(view, ShardedTensor) else view
    if not isinstance(view, ShardedTensor):
        return _ordinary_at(view, index)
    if _indexes_rows(view, index.tensors):
        return rows_at(*_row_index(view, index.tensors))
    dim = _row_dim_after(view, index.tensors)
    return view.like(view.to_local()[index.tensor_key(index.tensors)], dim)


def _is_flat_mask(key: object) -> bool:
    return isinstance(key, ShardedTensor) and key.ndim == 1 and key.dtype == torch.bool


def _ordinary_at(input: Tensor, index: _Index) -> Tensor:
    (start, first), tensors = next(iter(index.tensors.items())), tuple(index.tensors.values())
    if not any(isinstance(tensor, ShardedTensor) for tensor in tensors):
        return input[index.tensor_key(index.tensors)]
    if isinstance(first, ShardedTensor) and first.dtype == torch.bool:
        return shard(input, first.rows, start + first.row_dim)[index.tensor_key(index.tensors)]
    if (
        isinstance(first, ShardedTensor)
        and list(index.tensors) == [0]
        and (out := looked_up(input, first, True)) is not None
    ):
        return out
    require(list(index.tensors) == list(range(start, start + len(tensors))))
    operands = broadcast_locals(tensors, {})
    if operands is None or any(tensor.dtype == torch.bool for tensor in tensors):
        raise NoRule
    lead, dim, local_tensors, _ = operands
    return lead.like(share(input, lead.rows, None)[(*[_ALL] * start, *local_tensors)], start + dim)


@rule("__setitem__")
def setitem(func: Any, input: Tensor, key: Any, value: Any) -> None:
    index = _parse(key, input.ndim)
    view = _view(sharded(input), index.basic)
    value = value if isinstance(value, Tensor) else torch.as_tensor(value, dtype=input.dtype, device=input.device)
    if not index.tensors:
        view.copy_(_fitted(value, view.ndim))
    elif not isinstance(view, ShardedTensor):
        view[index.tensor_key(index.tensors)] = value
    elif value.ndim == 0 and not value.requires_grad and _is_full_mask(view, index.tensors):
        view.masked_fill_(index.tensors[0], value)
    elif _indexes_rows(view, index.tensors):
        require(view.is_contiguous() or [_dims_used(tensor) for tensor in index.tensors.values()] == [1])
        _assign(*_row_index(view, index.tensors), value)
    else:
        dim, local_key = _row_dim_after(view, index.tensors), index.tensor_key(index.tensors)
        value = _fitted(value, view.to_local().detach()[local_key].ndim)
        view.to_local()[local_key] = share(value, view.rows, dim if value.size(dim) == view.rows.length else None)


def _is_full_mask(input: Tensor, tensors: dict[int, Tensor]) -> bool:
    return list(tensors) == [0] and tensors[0].dtype == torch.bool and tensors[0].shape == input.shape


def _fitted(value: Tensor, ndim: int) -> Tensor:
    """`value` with leading dims of size 1 added or dropped."""
    return value if value.ndim == ndim else value.reshape(((1,) * ndim + value.shape)[value.ndim :])


def _assign(input: ShardedTensor, index: Tensor, value: Tensor) -> None:
    require(index.ndim == 1)
    dim, value = input.row_dim, _fitted(value, input.ndim).to(input.dtype)
    if isinstance(index, ShardedTensor) and index.dtype != torch.bool:
        shape = [*input.shape[:dim], len(index), *input.shape[dim + 1 :]]
        assign_rows(input, index, value.expand(shape), wrap=True)
        return
    rows, indices, _ = selection_by(input, index)
    input.to_local()[(*[_ALL] * dim, indices)] = share(value, rows, dim if value.size(dim) == rows.length else None)


@rule("index_select")
def index_select(func: Any, input: Tensor, dim: int, index: Tensor) -> Tensor:
    dim = wrap_dim(dim, input.ndim)
    require(index.ndim == 1 and index.dtype in (torch.long, torch.int) and input.layout == torch.strided)
    if not isinstance(input, ShardedTensor):
        index = sharded(index)
        if dim == 0 and (out := looked_up(input, index, wrap=False)) is not None:
            return out
        return index.like(share(input, index.rows, None).index_select(dim, index.to_local()), dim)
    if dim != input.row_dim:
        return input.like(input.to_local().index_select(dim, share(index, input.rows, None)))
    return rows_at(input, index, wrap=False)


@rule("gather")
def gather(func: Any, input: Tensor, dim: int, index: Tensor, **options: Any) -> Tensor:
    dim = wrap_dim(dim, input.ndim)
    require(index.ndim == input.ndim)
    lead = input if isinstance(input, ShardedTensor) else sharded(index)
    if dim != lead.row_dim:
        local_input, local_index = (share(tensor, lead.rows, lead.row_dim) for tensor in (input, index))
        return lead.like(func(local_input, dim, local_index, **options))
    require(all(d == dim or index.size(d) == input.size(d) for d in range(input.ndim)))
    return input.index_select(dim, positions_along(index, dim))


@rule("index_fill index_fill_")
def index_fill(func: Any, input: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    out = sharded(input if is_in_place(func) else input.clone())
    out[(*[_ALL] * wrap_dim(dim, input.ndim), index)] = value
    return out


@rule("masked_select")
def masked_select(func: Any, input: Tensor, mask: Tensor) -> Tensor:
    input, mask = torch.broadcast_tensors(input, mask)
    return input[mask]


@rule("argwhere nonzero")
def nonzero(func: Any, input: ShardedTensor, *, as_tuple: bool = False) -> Any:
    require(input.row_dim == 0)
    flat = sharded(input.flatten().bool())
    positions = take(flat.like(flat.rows.positions().to(flat.device)), selection_by(flat, flat))
    columns = [positions.like(column) for column in torch.unravel_index(positions.to_local(), input.shape)]
    return tuple(columns) if as_tuple else torch.stack(columns, 1)


@rule("F.embedding")
def embedding(func: Any, input: Tensor, weight: Tensor, **options: Any) -> Tensor:
    # These two options count or rewrite the rows that a batch names, which no single rank knows.
    require(options["max_norm"] is None and not options["scale_grad_by_freq"])
    if isinstance(weight, ShardedTensor):
        require(options["padding_idx"] is None)
        return weight[input]
    input = sharded(input)
    return input.like(func(input.to_local(), share(weight, input.rows, None), **options))
