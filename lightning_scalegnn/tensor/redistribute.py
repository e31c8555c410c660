"""Between ordinary tensors, sharded tensors and local rows. All of these are differentiable and collective."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_scalegnn.comm import collectives
from lightning_scalegnn.comm.gradients import enter
from lightning_scalegnn.lazy import Node, can_select, first_rows, may_defer, rows_at
from lightning_scalegnn.paging import loaded
from lightning_scalegnn.tensor.cache import CacheKey
from lightning_scalegnn.tensor.layout import Layout, Selection
from lightning_scalegnn.tensor.route import Route, checked_positions
from lightning_scalegnn.tensor.sharded import NoRule, ShardedTensor
from lightning_scalegnn.utils.callsite import callsite
from lightning_scalegnn.utils.units import format_bytes

SELECTION = CacheKey[Selection]()  # of a mask, given the rows that it selects from
ROW_WATCHERS: list[Callable[[Layout, Tensor], None]] = []  # told of each tensor that is laid out as other rows
COUNTS = CacheKey[list[int]]()  # the same, if the sampler has counted them: how many it selects on each rank
BELOW = CacheKey[int]()  # of an index that the sampler made: all its values are at least 0 and below this
_ROUTE = CacheKey[Route]()
_ORDER_BYTES = 16  # a row's key, and its place


def on_rows(move: Callable[[Tensor], Tensor], local: Tensor, dim: int) -> Tensor:
    """Apply `move`, which works on dim 0, to `dim`."""
    return move(local) if dim == 0 else move(local.movedim(dim, 0)).movedim(0, dim).contiguous()


def share(tensor: Any, rows: Layout, dim: int | None) -> Any:
    """The operand of a local operation on `rows`.

    Args:
        dim: The dim of `tensor` that runs over the rows, or `None` if all of it applies to each row.
    """
    if isinstance(tensor, ShardedTensor):
        if tensor.rows.grid is not rows.grid and rows.nodes.tensor_class is None:
            tensor = tensor.operand()
        if dim is None and tensor.rows.length == 1:
            return enter(whole(tensor), rows.grid)
        if dim != tensor.row_dim or tensor.rows.length != rows.length:
            raise NoRule
        if tensor.rows is rows:
            return tensor.to_local()
        require_no_replicas_between(tensor.rows, rows)
        for watch in ROW_WATCHERS:
            watch(rows, tensor)
        route = rows.grid.memo.get(("align", tensor.rows, rows), lambda: Route(tensor.rows, rows.positions()))
        return on_rows(route.fetch, tensor.to_local(), tensor.row_dim)
    if not isinstance(tensor, Tensor):
        return tensor
    if dim is None:
        return enter(tensor, rows.grid)
    if tensor.size(dim) != rows.length or tensor.is_sparse:
        raise NoRule
    for watch in ROW_WATCHERS:
        watch(rows, tensor)
    return enter(tensor, rows.grid).index_select(dim, rows.positions().to(tensor.device))


def require_no_replicas_between(source: Layout, target: Layout) -> None:
    if source.group.size >= target.group.size:
        return
    if target.nodes.tensor_class is None:
        raise mixed_batches_error()
    raise RuntimeError(
        f"At {callsite()}, one replica's tensor is written to a table or its `.grad`, whose rows all replicas "
        "share. Compute the new values from the table's `.data`, or pass `shard_tables=False`."
    )


def mixed_batches_error() -> RuntimeError:
    return RuntimeError(
        f"At {callsite()}, a tensor of a batch for training, of which each replica has its own, meets one of a batch "
        "that all replicas evaluate together. Take both from batches of one kind: under Fabric, call `batch_to_device` "
        "for both graphs in the same mode."
    )


def shard(tensor: Tensor, rows: Layout, dim: int = 0) -> ShardedTensor:
    """`tensor` with its `dim` laid out as `rows`."""
    if isinstance(tensor, ShardedTensor) and tensor.rows is rows and tensor.row_dim == dim:
        return tensor
    return ShardedTensor(share(tensor, rows, dim), rows, dim)


def take(tensor: ShardedTensor, selection: Selection) -> ShardedTensor:
    indices, dim = selection.indices.to(tensor.device), tensor.row_dim
    # The rows that a loss leaves out need not be computed. Past a half, all of them are likely wanted.
    if (node := _selectable(tensor)) is not None:
        if tensor.rows.is_trimmed and selection.are_first:
            return ShardedTensor(first_rows(node, len(indices)).clone(), selection.layout, dim)
        if 2 * selection.layout.length <= tensor.rows.length:
            return ShardedTensor(rows_at(node, indices).clone(), selection.layout, dim)
    return ShardedTensor(tensor.to_local().index_select(dim, indices), selection.layout, dim)


def trimmed_for(tensor: ShardedTensor, index: ShardedTensor) -> tuple[Tensor, Tensor] | None:
    """The rows as far as the last that a flat index names, and its values; `None` if trimming does not apply."""
    if not tensor.rows.is_trimmed or (node := _selectable(tensor)) is None or index.rows.grid is not tensor.rows.grid:
        return None
    positions, bound = index.to_local(), index.recall(BELOW)
    if positions.is_cpu and len(positions):
        lowest, highest = map(int, positions.aminmax())
        bound = None if lowest < 0 else highest + 1
        # Other indices into the same seeds may follow, and would have to start again.
        bound = bound and max(bound, tensor.rows.least_trimmed)
    if bound is None or bound > tensor.rows.length:
        return None
    return first_rows(node, bound), positions.to(tensor.device)


def _selectable(tensor: ShardedTensor) -> Node | None:
    """The tensor's node, if some of its rows can be computed without the others."""
    node = tensor.node
    return node if node is not None and can_select(node) and may_defer() else None


def whole(tensor: ShardedTensor) -> Tensor:
    """The whole tensor, on every rank."""
    return gather_rows(tensor.to_local(), tensor.rows, tensor.row_dim)


def gather_rows(local: Tensor, rows: Layout, dim: int) -> Tensor:
    _require_room(local, rows, dim)
    order = rows.gather_order().to(local.device)
    gather = partial(collectives.replicated_gather, group=rows.group, counts=rows.counts())
    return on_rows(lambda own: gather(own).index_select(0, order), local, dim)


def _require_room(local: Tensor, rows: Layout, dim: int) -> None:
    """From global sizes, so that every rank refuses."""
    shape = [*local.shape[:dim], rows.length, *local.shape[dim + 1 :]]
    needed = 2 * math.prod(shape) * local.element_size() + _ORDER_BYTES * rows.length  # as it arrives, and in order
    if rows.group.size > 1 and needed > (memory := rows.grid.world.hosts.memory):
        raise MemoryError(
            f"Gathering a tensor of shape {shape} at {callsite()} needs {format_bytes(needed)} on every rank, but a "
            f"rank has {format_bytes(memory)}. Keep it sharded: to save predictions, return them from `predict_step` "
            "as they are, and give the Trainer the callback `lightning_scalegnn.ShardedPredictionWriter`."
        )


def route_to(target: Layout, index: ShardedTensor, merge: bool = True, wrap: bool = False) -> Route:
    """The plan for the rows of `target` that `index` names, cached on the index.

    `index` is one position for each of its rows, perhaps broadcast along other dims.
    """

    def plan() -> Route:
        positions, bound = vector_of(index.to_local(), index.row_dim), index.recall(BELOW)
        is_valid = bound is not None and bound <= target.length and index.rows.grid is target.grid
        return Route(target, loaded(positions) if is_valid else checked_positions(target, positions, wrap), merge)

    return index.remember(_ROUTE, plan, target, merge, wrap)


def bounded_as(source: Tensor, index: Any) -> Any:
    """`index`, whose values are among those of `source`."""
    is_index = isinstance(source, ShardedTensor) and isinstance(index, ShardedTensor) and source.dtype == torch.long
    if is_index and (bound := source.recall(BELOW)) is not None:  # type: ignore[attr-defined]
        index.current_cache().put(BELOW, bound)
    return index


def vector_of(index: Tensor, dim: int) -> Tensor:
    return index[tuple(slice(None) if d == dim else 0 for d in range(index.ndim))]


def is_vector(index: Tensor, dim: int) -> bool:
    """Whether `index` varies along `dim` alone, as PyG's broadcast indices do."""
    sizes = zip(index.shape, index.stride(), strict=True)
    return all(d == dim or size == 1 or (stride == 0 and size > 0) for d, (size, stride) in enumerate(sizes))
