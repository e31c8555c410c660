"""A tensor's rows at a sharded index. Each row is fetched once, and its copies for the edges are put off."""

import math

import torch
from torch import Tensor

from lightning_scalegnn.comm.gradients import enter
from lightning_scalegnn.lazy import Node, all_rows, known, may_defer, ops
from lightning_scalegnn.ops.edgewise import Ends, Reduction
from lightning_scalegnn.tensor.cache import CacheKey
from lightning_scalegnn.tensor.layout import Layout
from lightning_scalegnn.tensor.recording import source_of
from lightning_scalegnn.tensor.redistribute import on_rows, route_to, trimmed_for
from lightning_scalegnn.tensor.route import Route, checked_positions
from lightning_scalegnn.tensor.sharded import ShardedTensor

_ENDS = CacheKey[Ends]()
_DISTINCT = CacheKey[Ends]()
_DEGREE = CacheKey[list[int]]()


def ends_of(rows: Layout, index: ShardedTensor, wrap: bool = False) -> Ends | None:
    """`None` unless, on every rank, `index` names only that rank's own rows. Collective."""
    if index.rows.grid is not rows.grid or not (route := route_to(rows, index, wrap=wrap)).is_local:
        return None
    return index.remember(_ENDS, lambda: Ends(route.indices, rows.size), rows)


def has_large_hub(index: ShardedTensor, ends: Ends, widest: int) -> bool:
    """Whether, on any rank, one target's edges are too many for a chunk under `memory_budget`. Collective.

    Args:
        widest: The values of an edge, in the widest step of the work on it.
    """
    if (offloader := index.rows.grid.offloader) is None:
        return False
    [degree] = index.remember(_DEGREE, lambda: index.rows.group.all_reduce_ints([ends.largest_degree()], "max"), ends)
    return degree * 4 * widest > offloader.chunk_bytes


def gathered(input: ShardedTensor, index: ShardedTensor, wrap: bool) -> ShardedTensor:
    """The rows of `input` at a flat index."""
    dim = input.row_dim
    may_wait = _may_wait(input, index)
    # As in a softmax over each target's edges: the chunk that reduces them can spread the result again.
    if may_wait and input.node is not None and input.node.is_reduced:
        own = ends_of(input.rows, index, wrap)
        if own is not None and own is input.node.scattered_by:
            return _recorded(source_of(input), own, index)
    if (trimmed := trimmed_for(input, index)) is not None:
        source, positions = trimmed
        if not may_wait:
            return ShardedTensor(source.index_select(dim, positions), index.rows, dim)
        ends = Ends(positions.to(torch.long, copy=True), source.size(dim))
    elif not may_wait:
        route = route_to(input.rows, index, wrap=wrap)
        return ShardedTensor(on_rows(route.fetch, input.to_local(), dim), index.rows, dim)
    elif (own := ends_of(input.rows, index, wrap)) is not None:
        source = input.to_local()
        ends = own
    else:
        route = route_to(input.rows, index, wrap=wrap)
        source = on_rows(route.fetch_distinct, input.to_local(), dim)
        ends = Ends(route.among_distinct, source.size(dim))
    return _recorded(known(input.executor, source, dim), ends, index)


def add_messages(out: ShardedTensor, index: ShardedTensor, source: Tensor, route: Route) -> bool:
    """Add recorded messages to the rows of `out` that `index` names, if that needs no tensor of them all. Collective.

    Each rank first sums its own messages for each row. Returns whether it has added them.
    """
    if not isinstance(source, ShardedTensor) or source.node is None or not source.node.is_message:
        return False
    if source.rows is not index.rows or index.rows.grid is not out.rows.grid or not source.is_floating_point():
        return False
    if not (may_defer() and out.device == source.device == out.rows.grid.device and source.shape.numel()):
        return False
    ends = ends_of(out.rows, index) or index.remember(
        _DISTINCT, lambda: Ends(route.among_distinct, route.num_distinct), out.rows
    )
    if has_large_hub(index, ends, source.node.widest):
        return False
    sums = all_rows(scatter_node(source_of(source), ends, "sum"))
    if route.is_local:
        out.to_local().add_(sums)
    else:
        out.to_local().index_add_(out.row_dim, route.indices, on_rows(route.send_distinct, sums, out.row_dim))
    return True


def looked_up(table: Tensor, index: ShardedTensor, wrap: bool) -> ShardedTensor | None:
    """An ordinary tensor's rows for each edge, such as its relation's weight; `None` if that should not wait."""
    edges = index.rows
    grid = edges.grid
    is_ordinary = type(table) in (Tensor, torch.nn.Parameter) and table.layout == torch.strided
    if not (is_ordinary and table.device == grid.device and table.is_floating_point()):
        return None
    if not (edges.has_gathers and index.shape == (edges.length,) and index.dtype == torch.long):
        return None
    if len(table) >= len(index) or table.shape[1:].numel() < 2 or not may_defer():
        return None

    def checked() -> Ends:
        rows = edges.block_distributed(len(table), like_nodes=False)
        return Ends(checked_positions(rows, index.to_local(), wrap).clone(), len(table))

    source = known(index.executor, enter(table, grid).clone())
    node = _gather_node(source, index.remember(_ENDS, checked, len(table), wrap))
    return ShardedTensor.recorded(node, edges, table.device)


def _may_wait(input: ShardedTensor, index: ShardedTensor) -> bool:
    """Whether to record the gather. It follows from global sizes, so that all ranks decide alike."""
    rows = input.rows
    edges = index.rows
    grid = rows.grid
    if input.is_permuted or input.is_gradient or not input.is_floating_point():
        return False
    is_plain = edges.grid is grid and rows.nodes.tensor_class is None and input.device == index.device == grid.device
    is_reduced = input.node is not None and input.node.is_reduced
    are_nodes = edges is edges.nodes or edges in edges.nodes.siblings
    width = input.shape.numel() // max(rows.length, 1)
    saves_memory = edges.length > rows.length and not are_nodes and width > (0 if is_reduced else 1)
    return is_plain and saves_memory and may_defer()


def _recorded(source: Node, ends: Ends, index: ShardedTensor) -> ShardedTensor:
    edges = index.rows
    edges.has_gathers = True
    run = edges.grid.run
    if run.differentiated_edges is not None:
        run.differentiated_edges = max(run.differentiated_edges, edges.length // edges.group.size)
    return ShardedTensor.recorded(_gather_node(source, ends), index.rows, index.device)


def _gather_node(source: Node, ends: Ends) -> Node:
    """A row of `source` for each edge."""
    node = Node(ops.GATHER, ops.EdgeIndexing(_is_dense(ends)), (source,), (ends,))
    node.count = len(ends.index)
    node.is_message = True
    node.is_reduced = False
    node.is_chunked = True
    node.scattered_by = None
    node.widest = math.prod(node.row_shape)
    return node


def scatter_node(source: Node, ends: Ends, how: Reduction) -> Node:
    """The reduction of `source`, which has a row for each edge, to each of the `ends`."""
    node = Node(ops.SCATTER, ops.EdgeIndexing(_is_dense(ends), how), (source,), (ends,))
    node.count = ends.count
    node.is_message = False
    node.is_reduced = True
    node.is_chunked = False
    node.scattered_by = ends
    return node


def _is_dense(ends: Ends) -> bool:
    return 2 * ends.count <= len(ends.index)
