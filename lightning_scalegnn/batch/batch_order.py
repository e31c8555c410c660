"""Follows what a step derives from a batch with renumbered rows, where a tensor's layout does not tell its order.

That is an ordinary tensor or an array in the batch's order, an index of the batch's rows, and a sharded tensor that was
put back into the graph's order. `provenance.py` shows this module the torch calls of the steps that it follows.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_scalegnn.batch import fixed_indices
from lightning_scalegnn.batch.guards import REARRANGING
from lightning_scalegnn.batch.indexing import WRITING, Lookup
from lightning_scalegnn.batch.marks import MARKS
from lightning_scalegnn.batch.nodes import NodeLayout
from lightning_scalegnn.tensor import ShardedTensor, TorchFunction
from lightning_scalegnn.tensor.rules.registry import functions
from lightning_scalegnn.tensor.sharded import RULES
from lightning_scalegnn.utils.callsite import callsite

JOINING = frozenset(functions("cat concat concatenate hstack vstack"))
_TO_ARRAY = RULES[Tensor.numpy]
_FINDING_ROWS = frozenset(functions("argwhere nonzero where"))
_REORDERING = frozenset(functions("argsort flip msort multinomial roll searchsorted sort topk unique"))
_SCRIPTS = torch.ScriptFunction, torch.ScriptMethod
_ROW_BY_ROW = frozenset(
    functions("""
        F.binary_cross_entropy F.binary_cross_entropy_with_logits F.cross_entropy F.l1_loss F.mse_loss F.nll_loss
        __add__ __eq__ __mul__ __sub__ add eq mul sub
    """)
)


class NotedCall(NamedTuple):
    func: TorchFunction
    tensors: list[Tensor]  # among its arguments
    lookups: list[Lookup]


class GatheredArray(np.ndarray):
    """An array in the order of a batch's `rows`, which refuses a kept index as the batch's tensors do."""

    rows: NodeLayout | None = None

    @classmethod
    def of(cls, array: Any, rows: NodeLayout | None) -> Any:
        if not isinstance(array, np.ndarray):
            return array
        if rows is None or array.shape[:1] != (rows.length,):
            return np.asarray(array)
        self = array.view(cls)
        self.rows = rows
        return self

    def argmax(self, *args: Any, **kwargs: Any) -> Any:
        return self.of(np.asarray(self).argmax(*args, **kwargs), self._sole_rows())

    def astype(self, *args: Any, **kwargs: Any) -> Any:
        return self.of(np.asarray(self).astype(*args, **kwargs), self.rows)

    def _sole_rows(self) -> NodeLayout | None:
        return self.rows if self.rows is not None and _has_only_rows(self.rows, self) else None

    def __array_wrap__(self, array: np.ndarray, *args: Any, **kwargs: Any) -> Any:
        return array[()] if array.ndim == 0 else self.of(array, self._sole_rows())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __getitem__(self, key: Any) -> Any:
        first = key[0] if isinstance(key, tuple) and key else key
        if isinstance(first, slice) and first == slice(None):
            return self.of(np.asarray(self)[key], self.rows)
        if self.rows is not None:
            fixed_indices.watch_kept_index(self.rows, first)
        return np.asarray(self)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.rows = None  # It may be put into another order.
        super().__setitem__(key, value)


def tensors_in(values: Sequence[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
            yield from (item for item in value if isinstance(item, Tensor))


def watch(rows: NodeLayout, call: NotedCall) -> None:
    """Before the call."""
    if _writes_by_id(rows, call) or any(tensor in MARKS.restored for tensor in call.tensors):
        MARKS.restoring_lines.add(callsite())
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
    elif isinstance(call.func, _SCRIPTS):
        _watch_script(rows, call.tensors, has_rows)


def _watch_script(rows: NodeLayout, tensors: list[Tensor], has_rows: bool) -> None:
    """What it does cannot be seen, so features and edges that arrive together are taken to belong together."""
    if any(_may_be_ids(rows, tensor) for tensor in tensors):
        return
    edge_lists = [tensor for tensor in tensors if tensor.ndim == 2 and len(tensor) == 2 and tensor.dtype == torch.long]
    for edges in edge_lists:
        if has_rows:
            fixed_indices.watch_kept_index(rows, edges)
        for tensor in tensors:
            if tensor.is_floating_point() and tensor.ndim > 1:
                fixed_indices.watch_lookup(rows, Lookup(tensor, 0, edges))


def followed(rows: NodeLayout, call: NotedCall, result: Any) -> Any:
    """After the call. Returns its result."""
    if not call.tensors:
        return result
    if call.func is Tensor.numpy and MARKS.order_of(call.tensors[0]) is rows:
        return GatheredArray.of(result, rows)
    outs = list(filter(fixed_indices.has_values, tensors_in([result])))
    if _writes_by_id(rows, call):
        for out in outs or call.tensors[:1]:
            MARKS.restored[out] = True
        return result
    for out in outs:
        if _gives_positions(rows, call):
            MARKS.positions[out] = True
        if call.func in REARRANGING and _may_be_ids(rows, call.tensors[0]):
            MARKS.ids[out] = True
        sources = _sources_of_order(call) if out.shape[:1] == (rows.length,) else []
        is_in_order = any(MARKS.order_of(source) is rows and _has_only_rows(rows, source) for source in sources)
        if any(source in MARKS.restored for source in sources):
            MARKS.restored[out] = True
        elif is_in_order and type(out) is Tensor:
            MARKS.gathered[out] = rows
    return result


def _sources_of_order(call: NotedCall) -> list[Tensor]:
    """The arguments whose order of rows the result has."""
    if call.func in _REORDERING or is_blank(call.func) or any(lookup.dim == 0 for lookup in call.lookups):
        return []
    if call.func in JOINING or call.func in _ROW_BY_ROW or isinstance(call.func, _SCRIPTS):
        return call.tensors
    return call.tensors[:1]


def _gives_positions(rows: NodeLayout, call: NotedCall) -> bool:
    first = call.tensors[0]
    if call.func in _FINDING_ROWS:
        return len(call.tensors) == 1 and first.ndim == 1 and MARKS.order_of(first) is rows
    return call.func in REARRANGING and any(map(MARKS.are_positions, call.tensors if call.func in JOINING else [first]))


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


def _has_only_rows(rows: NodeLayout, values: Tensor | np.ndarray) -> bool:
    """Whether the first dim, and no other, is as long as the batch."""
    return values.shape[:1] == (rows.length,) and rows.length not in values.shape[1:]


def is_blank(func: TorchFunction) -> bool:
    """Whether it takes only a shape or a dtype from its tensor."""
    name = getattr(func, "__name__", "")
    return name.endswith("_like") or name.startswith("new_")


def _to_array(func: TorchFunction, tensor: ShardedTensor, *args: Any, **kwargs: Any) -> Any:
    """Hooks read a whole graph's outputs after the step. An array of a sample would keep the sample's rows alive."""
    array, rows = _TO_ARRAY(func, tensor, *args, **kwargs), MARKS.order_of(tensor)
    if not (isinstance(rows, NodeLayout) and fixed_indices.is_renumbered(rows) and rows.partition.is_whole):
        return array
    return array if callsite() in MARKS.restoring_lines else GatheredArray.of(array, rows)


RULES[Tensor.numpy] = _to_array
