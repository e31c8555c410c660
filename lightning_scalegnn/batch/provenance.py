"""Follows what a step derives from the tensors that its module keeps, such as `self.test_idx.to(device)`.

That costs a Python call for each of the step's torch calls, so only a few steps of each kind are followed. What the
module holds itself is known in every step.
"""

import weakref
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_scalegnn.batch import fixed_indices
from lightning_scalegnn.batch.guards import REARRANGING
from lightning_scalegnn.batch.indexing import Lookup, lookups
from lightning_scalegnn.batch.kept import kept_by
from lightning_scalegnn.batch.marks import MARKS, Mark
from lightning_scalegnn.batch.nodes import NodeLayout
from lightning_scalegnn.tensor import ShardedTensor, TorchFunction
from lightning_scalegnn.tensor.rules.registry import functions
from lightning_scalegnn.tensor.sharded import is_in_place

_FOLLOWED_STEPS = frozenset({0, *(8**power for power in range(10))})
# Their result holds ids, or is a mask, if their first argument does or is.
_KEEPING = REARRANGING | {
    torch.as_tensor,
    torch.tensor,
    *functions("""
        __and__ __invert__ __or__ argwhere bool logical_and logical_not logical_or masked_select nonzero sort type
        type_as unique where
    """),
}
_SHIFTING = frozenset(functions("__add__ __sub__ add sub"))
_FINDING = frozenset(functions("argsort argwhere multinomial nonzero topk where"))  # from a value for each node to ids
_JOINING = frozenset(functions("cat concat concatenate vstack"))
_BY_FIRST_ALONE = frozenset(functions("F.linear __matmul__ expand_as isin matmul mm to type_as view_as"))


class Provenance:
    """Lasts for one run.

    Args:
        owners: What the steps can reach, by the name that they have for it.
    """

    def __init__(self, owners: Mapping[str, object]) -> None:
        self._owners = owners
        self._steps: Counter[Hashable] = Counter()

    def step(self, stage: Hashable, layouts: Sequence[NodeLayout]) -> AbstractContextManager[object]:
        renumbered = [rows for rows in layouts if not rows.partition.is_in_id_order]
        if not renumbered:
            return nullcontext()
        kind = stage, weakref.ref(renumbered[0].graph), renumbered[0].seeds
        number = self._steps[kind]
        self._steps[kind] += 1
        if number not in _FOLLOWED_STEPS:
            return nullcontext()
        MARKS.keep(kept_by(self._owners))
        return _Following(renumbered)

    def close(self) -> None:
        MARKS.clear()


class _Following(TorchFunctionMode):
    def __init__(self, renumbered: Sequence[NodeLayout]) -> None:
        super().__init__()
        self._renumbered = renumbered
        self._node_counts = {rows.graph.num_nodes for rows in renumbered}

    def __torch_function__(self, func: TorchFunction, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        found = list(lookups(func, args, kwargs))
        for rows in self._renumbered:
            for lookup in found:
                fixed_indices.watch_lookup(rows, lookup)
            if func is Tensor.__getitem__:
                fixed_indices.watch_slice(rows, *args)
        result = func(*args, **kwargs)
        operands = [*args, *kwargs.values()]
        if is_in_place(func) and args and type(args[0]) is Tensor:
            self._note_write(func, args[0], operands[1:], found)
        elif operands:
            for out in _tensors([result]):
                self._note_result(func, out, operands, found)
        return result

    def _note_result(self, func: TorchFunction, out: Tensor, operands: list[Any], found: list[Lookup]) -> None:
        if isinstance(out, ShardedTensor):
            if func in REARRANGING and any(map(MARKS.are_positions, _tensors(operands[:1]))):
                MARKS.positions[out] = True
            if not found and func not in _BY_FIRST_ALONE:
                _watch_operands(out, operands)
        elif out.ndim > 0 and not any(out is operand for operand in operands):
            with_rows = self._source_of_rows(func, out, operands, found)
            selecting = None if out.is_floating_point() else self._source_of_selection(func, operands, found)
            if source := selecting or with_rows:
                MARKS.tensors[out] = Mark(source.name, selecting is not None, with_rows is not None)

    def _source_of_rows(
        self, func: TorchFunction, out: Tensor, operands: list[Any], found: list[Lookup]
    ) -> Mark | None:
        name = getattr(func, "__name__", "")
        if self._node_counts.isdisjoint(out.shape) or name.endswith("_like") or name.startswith("new_"):
            return None
        if any(self._is_by_node(lookup) and not _is_identity(lookup.at) for lookup in found):
            return None  # as with `batch.n_id`
        if func in _JOINING or func in (torch.tensor, torch.as_tensor):
            candidates = [operands[0], *_tensors(operands[:1])]
        else:
            others = [] if func in _BY_FIRST_ALONE else [t for t in _tensors(operands[1:]) if t.ndim == out.ndim]
            tensors = [*_tensors(operands[:1]), *others, *_tensors([part for lookup in found for part in lookup])]
            candidates = [tensor for tensor in tensors if not self._node_counts.isdisjoint(tensor.shape)]
        return next((mark for mark in map(MARKS.of, candidates) if mark and mark.has_rows), None)

    def _source_of_selection(self, func: TorchFunction, operands: list[Any], found: list[Lookup]) -> Mark | None:
        for lookup in found:
            if getattr(lookup.at, "dtype", None) == torch.bool and (mark := MARKS.of(lookup.at)):
                return mark  # as in `torch.arange(num_nodes)[mask]`
            if self._is_by_node(lookup) or lookup.target.dtype == torch.bool:
                return None  # what is known of some nodes, rather than their ids
        is_shifted = func in _SHIFTING and not any(tensor.ndim for tensor in _tensors(operands[1:]))
        for first in (operands[0], *_tensors(operands[:1])):
            if (mark := MARKS.of(first)) is None:
                continue
            if mark.selects and (func in _KEEPING or is_shifted):
                return mark
            if mark.has_rows and func in _FINDING and not self._node_counts.isdisjoint(first.shape):
                return mark
        return None

    def _note_write(self, func: TorchFunction, target: Tensor, operands: list[Any], found: list[Lookup]) -> None:
        marks = [mark for lookup in found if (mark := MARKS.of(lookup.at)) and mark.selects]
        if marks and MARKS.of(target) is None and len(target) in self._lengths():
            MARKS.tensors[target] = Mark(marks[0].name, target.dtype == torch.bool, True)  # `mask[ids] = True`
        elif func is Tensor.copy_ and MARKS.of(operands[0]) is None:
            MARKS.tensors.pop(target, None)
        elif found and (mark := MARKS.of(target)) and target.dtype != torch.bool:
            MARKS.tensors[target] = mark._replace(selects=False)  # `positions[batch.n_id] = torch.arange(...)`

    def _lengths(self) -> set[int]:
        return self._node_counts | {rows.length for rows in self._renumbered}

    def _is_by_node(self, lookup: Lookup) -> bool:
        return lookup.target.size(lookup.dim) in self._node_counts


def _watch_operands(out: ShardedTensor, operands: list[Any]) -> None:
    """A rule may copy or cast an operand, which loses its mark, before it lays the rows out."""
    for operand in _tensors(operands):
        is_alike = operand.ndim == out.ndim and operand.size(out.row_dim) == out.rows.length
        if is_alike and not isinstance(operand, ShardedTensor):
            fixed_indices.watch_rows(out.rows, operand)


def _tensors(values: Sequence[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
            yield from (item for item in value if isinstance(item, Tensor))


def _is_identity(index: object) -> bool:
    return type(index) is Tensor and fixed_indices.is_identity(index)
