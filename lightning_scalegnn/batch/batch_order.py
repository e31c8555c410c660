"""Follows what a step derives from a batch with renumbered rows, where a tensor's layout does not tell its order.

That is an ordinary tensor in the batch's order, an index of the batch's rows, and a sharded tensor that was
put back into the graph's order. `provenance.py` shows this module the torch calls of the steps that it follows.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_scalegnn.batch import arrays, fixed_indices
from lightning_scalegnn.batch.guards import MOVING, REARRANGING
from lightning_scalegnn.batch.indexing import WRITING, Lookup
from lightning_scalegnn.batch.marks import MARKS
from lightning_scalegnn.batch.nodes import Ends, NodeLayout
from lightning_scalegnn.batch.scripts import SCRIPTS
from lightning_scalegnn.tensor import TorchFunction
from lightning_scalegnn.tensor.rules.registry import functions

JOINING = frozenset(functions("cat concat concatenate hstack vstack"))
_FINDING_ROWS = frozenset(functions("argwhere nonzero where"))
_REORDERING = frozenset(functions("argsort flip msort multinomial roll searchsorted sort topk unique"))
_PRODUCTS = frozenset({torch.sparse.mm, torch.spmm, *functions("__matmul__ matmul mm")})
_ROW_BY_ROW = frozenset(
    functions("""
        F.binary_cross_entropy F.binary_cross_entropy_with_logits F.cross_entropy F.l1_loss F.mse_loss F.nll_loss
        __add__ __eq__ __mul__ __ne__ __sub__ __truediv__ add div eq mul ne sub
    """)
)


class NotedCall(NamedTuple):
    func: TorchFunction
    args: Sequence[Any]
    tensors: list[Tensor]  # among its arguments
    lookups: list[Lookup]


def tensors_in(values: Sequence[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
            yield from (item for item in value if isinstance(item, Tensor))


def is_restoring(rows: NodeLayout, call: NotedCall) -> bool:
    """Whether it puts rows back into the graph's order, or reads such rows."""
    return _writes_by_id(rows, call) or any(tensor in MARKS.restored for tensor in call.tensors)


def watch(rows: NodeLayout, call: NotedCall) -> None:
    """Before the call."""
    has_positions = any(map(MARKS.are_positions, call.tensors)) and all(map(fixed_indices.is_renumbered, rows.siblings))
    has_rows = any(MARKS.order_of(tensor) is rows for tensor in call.tensors)
    if call.func in JOINING and has_positions:  # as in `torch.cat([batch.edge_index, self.negatives], 1)`
        for tensor in call.tensors:
            fixed_indices.watch_kept_index(rows, tensor)
    elif call.func in _ROW_BY_ROW and has_rows:
        ndim = max(tensor.ndim for tensor in call.tensors)
        is_loss = call.func in (torch.nn.functional.cross_entropy, torch.nn.functional.nll_loss)
        for tensor in call.tensors[:2]:
            if tensor.shape[:1] == (rows.length,) and (is_loss or tensor.ndim == ndim):
                fixed_indices.watch_rows(rows, tensor)
    elif _is_sparse_product(call) and MARKS.order_of(call.tensors[1]) is rows:
        fixed_indices.watch_rows(rows, call.tensors[0])


def follow(rows: NodeLayout, call: NotedCall, result: object) -> None:
    """After the call."""
    if not call.tensors:
        return
    outs = list(filter(fixed_indices.has_values, tensors_in([result])))
    if _writes_by_id(rows, call):
        for out in outs or call.tensors[:1]:
            MARKS.restored[out] = True
        return
    for number, out in enumerate(outs):
        if _finds_rows(rows, call):
            MARKS.positions[out] = (rows,)
        elif _rearranges_positions(call):
            MARKS.positions[out] = _ends_after(call, number)
        if call.func in REARRANGING and _may_be_ids(rows, call.tensors[0]):
            MARKS.ids[out] = True
        if out.shape[:1] == (rows.length,):
            _follow_order(rows, call, out)


def _follow_order(rows: NodeLayout, call: NotedCall, out: Tensor) -> None:
    sources = _sources_of_order(call)
    is_in_order = any(MARKS.order_of(source) is rows and arrays.has_only_rows(rows, source) for source in sources)
    if any(source in MARKS.restored for source in sources):
        MARKS.restored[out] = True
    elif type(out) is Tensor and (is_in_order or _writes_by_position(rows, call)):
        MARKS.gathered[out] = rows
        if call.func in JOINING:  # side by side
            for tensor in call.tensors:
                fixed_indices.watch_rows(rows, tensor)


def _sources_of_order(call: NotedCall) -> list[Tensor]:
    """The arguments whose order of rows the result has."""
    if call.func in _REORDERING or is_blank(call.func):
        return []
    if indices := [lookup.at for lookup in call.lookups if lookup.dim == 0]:
        is_by_ids = isinstance(indices[0], Tensor) and indices[0].dtype != torch.bool and call.func not in WRITING
        return indices if is_by_ids else []  # as in `table[batch.n_id]`
    if call.func in JOINING or call.func in _ROW_BY_ROW or isinstance(call.func, SCRIPTS) or _is_sparse_product(call):
        return call.tensors
    return call.tensors[:1]


def _is_sparse_product(call: NotedCall) -> bool:
    return call.func in _PRODUCTS and len(call.tensors) == 2 and call.tensors[0].layout != torch.strided


def _finds_rows(rows: NodeLayout, call: NotedCall) -> bool:
    first = call.tensors[0]
    return call.func in _FINDING_ROWS and len(call.tensors) == 1 and first.ndim == 1 and MARKS.order_of(first) is rows


def _rearranges_positions(call: NotedCall) -> bool:
    sources = call.tensors if call.func in JOINING else call.tensors[:1]
    return call.func in REARRANGING and any(map(MARKS.are_positions, sources))


def _ends_after(call: NotedCall, number: int) -> Ends:
    """Of the call's result with this number."""
    ends = MARKS.ends_of(call.tensors[0])
    if call.func in JOINING:
        return ends if len(ends) == 1 and all(MARKS.ends_of(part) == ends for part in call.tensors) else ()
    if len(ends) < 2 or call.func in MOVING:
        return ends
    if call.func is Tensor.unbind and call.args[1:] in ((), (0,)):
        return (ends[number],)
    if call.func is Tensor.select and call.args[1:2] == (0,) and len(call.args) == 3:
        return (ends[call.args[2]],)
    if call.func is not Tensor.__getitem__:
        return ()
    key = call.args[1]
    row = key[0] if isinstance(key, tuple) and key else key
    if type(row) is int:
        return (ends[row],)
    return ends if isinstance(row, slice) and row == slice(None) else ()


def _writes_by_position(rows: NodeLayout, call: NotedCall) -> bool:
    """As a layer does when it sums its messages."""
    return call.func in WRITING and any(dim == 0 and MARKS.names_rows(index, rows) for _, dim, index in call.lookups)


def _writes_by_id(rows: NodeLayout, call: NotedCall) -> bool:
    """As in `out[batch.n_id] = h`, into a tensor with a row for each of the graph's nodes."""
    return call.func in WRITING and any(
        dim == 0 and len(target) == rows.graph.num_nodes and _may_be_ids(rows, index)
        for target, dim, index in call.lookups
    )


def _may_be_ids(rows: NodeLayout, index: Any) -> bool:
    if isinstance(index, Tensor) and index in MARKS.ids:
        return True
    return MARKS.order_of(index) is rows and index.dtype == torch.long and not MARKS.are_positions(index)


def is_blank(func: TorchFunction) -> bool:
    """Whether it takes only a shape or a dtype from its tensor."""
    name = getattr(func, "__name__", "")
    return name.endswith("_like") or name.startswith("new_")
