"""A tensor's rows at a sharded index. Each row is fetched once, and its copies for the edges are put off."""

import torch
from torch import Tensor

from lightning_scalegnn.comm.gradients import enter
from lightning_scalegnn.ops.edgewise import Ends
from lightning_scalegnn.tensor import deferred
from lightning_scalegnn.tensor.cache import CacheKey
from lightning_scalegnn.tensor.deferred import Expr, Known
from lightning_scalegnn.tensor.edgewise import Gather, widest_row, with_length
from lightning_scalegnn.tensor.layout import Layout
from lightning_scalegnn.tensor.redistribute import on_rows, route_to, trimmed_for
from lightning_scalegnn.tensor.route import checked_positions
from lightning_scalegnn.tensor.sharded import ShardedTensor, owning

_ENDS, _DEGREE = CacheKey[Ends](), CacheKey[list[int]]()


def ends_of(rows: Layout, index: ShardedTensor, wrap: bool = False) -> Ends | None:
    """`None` unless, on every rank, `index` names only that rank's own rows. Collective."""
    if index.rows.grid is not rows.grid or not (route := route_to(rows, index, wrap=wrap)).is_local:
        return None
    return index.remember(_ENDS, lambda: Ends(route.indices, rows.size), rows)


def has_large_hub(index: ShardedTensor, ends: Ends, messages: Expr) -> bool:
    """Whether, on any rank, one target's edges are too many for a chunk under `memory_budget`. Collective."""
    if (offloader := index.rows.grid.offloader) is None:
        return False
    [degree] = index.remember(_DEGREE, lambda: index.rows.group.all_reduce_ints([ends.largest_degree()], "max"), ends)
    return degree * 4 * widest_row(messages) > offloader.chunk_bytes


def gathered(input: ShardedTensor, index: ShardedTensor, wrap: bool) -> ShardedTensor:
    """For a flat index."""
    dim, is_deferred = input.row_dim, _may_wait(input, index)
    expr = input.expression
    # As in a softmax over each target's edges: the chunk that reduces them can spread the result again.
    if is_deferred and expr is not None and (own := expr.scattered_by) and own is ends_of(input.rows, index, wrap):
        if expr.depth >= deferred.MAX_DEPTH:
            input.to_local()
        return _deferred(input, index, expr, own)
    if (trimmed := trimmed_for(input, index)) is not None:
        source, positions = trimmed
        if not is_deferred:
            return ShardedTensor(source.index_select(dim, positions), index.rows, dim)
        ends = Ends(positions.to(torch.long, copy=True), source.size(dim))
    elif not is_deferred:
        route = route_to(input.rows, index, wrap=wrap)
        return ShardedTensor(on_rows(route.fetch, input.to_local(), dim), index.rows, dim)
    elif (own := ends_of(input.rows, index, wrap)) is not None:
        source, ends = input.to_local(), own
    else:
        route = route_to(input.rows, index, wrap=wrap)
        source = on_rows(route.fetch_distinct, input.to_local(), dim)
        ends = Ends(route.among_distinct, source.size(dim))
    return _deferred(input, index, Known(input.executor, source, dim), ends)


def looked_up(table: Tensor, index: ShardedTensor, wrap: bool) -> ShardedTensor | None:
    """An ordinary tensor's rows for each edge, such as its relation's weight; `None` if that should not wait."""
    edges, grid = index.rows, index.rows.grid
    is_plain = (
        type(table) in (Tensor, torch.nn.Parameter) and table.layout == torch.strided and table.device == grid.device
    )
    if not (is_plain and edges.has_gathers and table.is_floating_point() and index.shape == (edges.length,)):
        return None
    if index.dtype != torch.long or len(table) >= len(index) or table.shape[1:].numel() < 2 or not deferred.may_defer():
        return None

    def checked() -> Ends:
        rows = edges.block_distributed(len(table), like_nodes=False)
        return Ends(checked_positions(rows, index.to_local(), wrap).clone(), len(table))

    expr = Gather(index.executor, enter(table, grid).clone(), index.remember(_ENDS, checked, len(table), wrap))
    return owning(
        ShardedTensor.deferred(expr, edges, 0, (len(index), *table.shape[1:]), table.dtype, table.device), expr
    )


def _may_wait(input: ShardedTensor, index: ShardedTensor) -> bool:
    """From global sizes, so that all ranks decide alike."""
    rows, edges, grid = input.rows, index.rows, input.rows.grid
    if input.is_permuted or input.is_gradient or not input.is_floating_point():
        return False
    is_plain = edges.grid is grid and rows.nodes.tensor_class is None and input.device == index.device == grid.device
    is_reduced = input.expression is not None and input.expression.scattered_by is not None
    are_nodes = edges is edges.nodes or edges in edges.nodes.siblings
    width = input.shape.numel() // max(rows.length, 1)
    saves_memory = edges.length > rows.length and not are_nodes and width > (0 if is_reduced else 1)
    return is_plain and saves_memory and deferred.may_defer()


def _deferred(input: ShardedTensor, index: ShardedTensor, source: Expr, ends: Ends) -> ShardedTensor:
    expr, rows, dim = Gather(input.executor, source, ends), index.rows, input.row_dim
    rows.has_gathers = True
    return owning(
        ShardedTensor.deferred(expr, rows, dim, with_length(input.shape, dim, rows.length), input.dtype, input.device),
        expr,
    )
