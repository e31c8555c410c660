"""Follows what a step derives from the tensors that its module keeps, such as `self.test_idx.to(device)`.

That costs a Python call for each of the step's torch calls, so only a few steps of each kind are followed. What the
module holds itself is known in every step.
"""

import weakref
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _pop_mode_temporarily

from lightning_scalegnn.batch import arrays, batch_order, fixed_indices, scripts
from lightning_scalegnn.batch.batch_order import JOINING, NotedCall, is_blank, tensors_in
from lightning_scalegnn.batch.guards import REARRANGING
from lightning_scalegnn.batch.indexing import Lookup, lookups
from lightning_scalegnn.batch.kept import Kept, kept_by
from lightning_scalegnn.batch.marks import MARKS, Mark
from lightning_scalegnn.batch.nodes import NodeLayout
from lightning_scalegnn.tensor import ShardedTensor, TorchFunction
from lightning_scalegnn.tensor.rules.registry import functions
from lightning_scalegnn.tensor.sharded import is_in_place
from lightning_scalegnn.utils.brackets import no_model
from lightning_scalegnn.utils.callsite import callsite

FOLLOWED_STEPS = frozenset({0, *(8**power for power in range(10))})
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
_BY_FIRST_ALONE = frozenset(functions("F.linear __matmul__ cdist expand_as isin matmul mm to type_as view_as"))
_CONTRACTING = frozenset(functions("addmm baddbmm bmm einsum inner tensordot"))  # They pair only some of their dims.
_OVERWRITING = frozenset(functions("bernoulli_ exponential_ fill_ normal_ random_ uniform_ zero_"))


class Provenance:
    """Lasts for one run.

    Args:
        owners: What the steps can reach, by the name that they have for it.
        scratch: The names of what steps and their hooks make for themselves. More are added as they are found.
    """

    def __init__(self, owners: Mapping[str, object], scratch: set[str] | None = None) -> None:
        self._owners = owners
        self._steps: Counter[Hashable] = Counter()
        self._scratch = set() if scratch is None else scratch
        self._before_hooks: dict[str, object] = {}  # what was kept when the coming step's batch arrived
        self._watched_arrays = ExitStack()

    def before_hooks(self, stage: Hashable, layouts: Sequence[NodeLayout]) -> None:
        """What a hook such as `on_train_batch_start` makes for this batch was not there before it."""
        renumbered = _renumbered(layouts)
        self._before_hooks = {}
        if renumbered and self._steps[_kind(stage, renumbered)] in FOLLOWED_STEPS:
            self._before_hooks = dict(kept := self._kept(renumbered))
            MARKS.keep(kept)

    def step(self, stage: Hashable, layouts: Sequence[NodeLayout]) -> AbstractContextManager[object]:
        if not (renumbered := _renumbered(layouts)):
            return nullcontext()
        kind = _kind(stage, renumbered)
        number = self._steps[kind]
        self._steps[kind] += 1
        return self._followed(renumbered) if number in FOLLOWED_STEPS else nullcontext()

    def close(self) -> None:
        self._watched_arrays.close()
        MARKS.clear()

    @contextmanager
    def _followed(self, renumbered: Sequence[NodeLayout]) -> Iterator[None]:
        if self._before_hooks:
            MARKS.add((name, value) for name, value in self._kept(renumbered) if not self._is_drawn(name, value))
        else:
            MARKS.keep(self._kept(renumbered))
        self._before_hooks = {}
        MARKS.followed_rows = renumbered
        try:
            with scripts.shown_to_modes(), _Following(renumbered):
                yield
        finally:
            MARKS.followed_rows = ()
        self._scratch.update(kept.name for kept in kept_by(self._owners) if _is_unmarked(kept.value))

    def _kept(self, renumbered: Sequence[NodeLayout]) -> list[tuple[str, object]]:
        """Arrays with a row for each node are replaced by views that watch how they are indexed, until `close`."""
        found = [kept for kept in kept_by(self._owners) if kept.name not in self._scratch]
        shapes = {(rows.graph.num_nodes,) for rows in renumbered}
        for kept in found:
            if type(kept.value) is np.ndarray and kept.value.shape[:1] in shapes:
                self._watched_arrays.enter_context(kept.replaced(arrays.KeptArray.of(kept.value)))
        return [(kept.name, _original(kept)) for kept in found]

    def _is_drawn(self, name: str, value: object) -> bool:
        """Whether a hook has made this index or mask, rather than moved or copied it."""
        earlier = self._before_hooks.get(name)
        if value is earlier or (isinstance(value, Tensor) and value.is_floating_point()):
            return False
        if type(value) is not Tensor or type(earlier) is not Tensor or value.layout != torch.strided:
            return True
        return not torch.equal(value.cpu(), earlier.cpu())


def _renumbered(layouts: Sequence[NodeLayout]) -> list[NodeLayout]:
    return [rows for rows in layouts if not rows.partition.is_in_id_order]


def _kind(stage: Hashable, renumbered: Sequence[NodeLayout]) -> Hashable:
    return stage, weakref.ref(renumbered[0].graph), renumbered[0].seeds


def _original(kept: Kept) -> object:
    is_view = isinstance(kept.value, arrays.KeptArray) and kept.value.original is not None
    return kept.value.original if is_view else kept.value


@no_model
def _is_unmarked(value: object) -> bool:
    return not isinstance(value, ShardedTensor | torch.nn.Parameter) and MARKS.of(value) is None


class _Following(TorchFunctionMode):
    def __init__(self, renumbered: Sequence[NodeLayout]) -> None:
        super().__init__()
        self._renumbered = renumbered
        self._node_counts = {rows.graph.num_nodes for rows in renumbered}

    def __torch_function__(self, func: TorchFunction, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not all(map(fixed_indices.has_values, tensors_in([*args, *kwargs.values()]))):
            return func(*args, **kwargs)
        with _unseen():
            call = self._before(func, args, kwargs)
        if isinstance(func, scripts.SCRIPTS):
            with scripts.ScriptRecorder() as recorder:
                result = func(*args, **kwargs)
            with _unseen():
                self._replay(recorder, call.tensors)
        else:
            result = func(*args, **kwargs)
        with _unseen():
            self._after(call, kwargs, result)
        if func is Tensor.numpy:
            for rows in self._renumbered:
                result = arrays.watched(rows, args[0], result)
        return result

    def _before(self, func: TorchFunction, args: Sequence[Any], kwargs: Mapping[str, Any]) -> NotedCall:
        call = NotedCall(func, args, list(tensors_in([*args, *kwargs.values()])), list(lookups(func, args, kwargs)))
        MARKS.is_call_restoring = any(batch_order.is_restoring(rows, call) for rows in self._renumbered)
        if MARKS.is_call_restoring:
            MARKS.restoring_lines.add(callsite())
        for rows in self._renumbered:
            batch_order.watch(rows, call)
            for lookup in call.lookups:
                fixed_indices.watch_lookup(rows, lookup)
            if func is Tensor.__getitem__:
                fixed_indices.watch_slice(rows, *args)
        return call

    def _after(self, call: NotedCall, kwargs: Mapping[str, Any], result: object) -> None:
        func, args, _, found = call
        operands = [*args, *kwargs.values()]
        if type(kwargs.get("out")) is Tensor and not any(map(MARKS.of, tensors_in(args))):
            MARKS.forget(kwargs["out"])
        elif is_in_place(func) and args and type(args[0]) is Tensor:
            self._note_write(func, args[0], operands[1:], found)
        elif operands:
            for out in filter(fixed_indices.has_values, tensors_in([result])):
                self._note_result(func, out, operands, found)
        for rows in self._renumbered:
            batch_order.follow(rows, call, result)
        MARKS.is_call_restoring = False

    def _replay(self, recorder: scripts.ScriptRecorder, given: Sequence[Tensor]) -> None:
        """Follow the calls inside a script. It ran on gathered copies of `given`, which are known by their shapes."""
        sharded = {(tensor.shape, tensor.dtype): tensor for tensor in given if isinstance(tensor, ShardedTensor)}
        known = {id(tensor) for tensor in given}
        for func, args, result in recorder.calls():
            for tensor in tensors_in([*args, *(lookup.at for lookup in lookups(func, args, {}))]):
                if id(tensor) not in known and (source := sharded.get((tensor.shape, tensor.dtype))) is not None:
                    MARKS.pass_on(source, tensor)
            self._after(self._before(func, args, {}), {}, result)
            known.update(map(id, tensors_in([result])))

    def _note_result(self, func: TorchFunction, out: Tensor, operands: list[Any], found: list[Lookup]) -> None:
        if isinstance(out, ShardedTensor):
            if not found and func not in _BY_FIRST_ALONE and func not in _CONTRACTING:
                _watch_operands(out, operands)
        elif out.ndim > 0 and not any(out is operand for operand in operands):
            with_rows = self._source_of_rows(func, out, operands, found)
            selecting = None if out.is_floating_point() else self._source_of_selection(func, operands, found)
            if source := selecting or with_rows:
                MARKS.tensors[out] = Mark(source.name, selecting is not None, with_rows is not None)

    def _source_of_rows(
        self, func: TorchFunction, out: Tensor, operands: list[Any], found: list[Lookup]
    ) -> Mark | None:
        if self._node_counts.isdisjoint(out.shape) or is_blank(func):
            return None
        if any(self._is_by_node(lookup) and not _is_identity(lookup.at) for lookup in found):
            return None  # as with `batch.n_id`
        if func in JOINING or func in (torch.tensor, torch.as_tensor):
            candidates = [operands[0], *tensors_in(operands[:1])]
        else:
            others = [] if func in _BY_FIRST_ALONE else [t for t in tensors_in(operands[1:]) if t.ndim == out.ndim]
            tensors = [*tensors_in(operands[:1]), *others, *tensors_in([part for lookup in found for part in lookup])]
            candidates = [tensor for tensor in tensors if not self._node_counts.isdisjoint(tensor.shape)]
        return next((mark for mark in map(MARKS.of, candidates) if mark and mark.has_rows), None)

    def _source_of_selection(self, func: TorchFunction, operands: list[Any], found: list[Lookup]) -> Mark | None:
        for lookup in found:
            if getattr(lookup.at, "dtype", None) == torch.bool and (mark := MARKS.of(lookup.at)):
                return mark  # as in `torch.arange(num_nodes)[mask]`
            if self._is_by_node(lookup) or lookup.target.dtype == torch.bool:
                return None  # what is known of some nodes, rather than their ids
            if isinstance(lookup.at, Tensor) and MARKS.of(lookup.target) and self._counts_rows(lookup.target):
                return MARKS.of(lookup.at)  # `self.arange[index]` is `index`.
        is_shifted = func in _SHIFTING and not any(tensor.ndim for tensor in tensors_in(operands[1:]))
        for first in (operands[0], *tensors_in(operands[:1])):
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
        elif func in _OVERWRITING or (func is Tensor.copy_ and MARKS.of(operands[0]) is None):
            MARKS.forget(target)
        elif found and (mark := MARKS.of(target)) and target.dtype != torch.bool:
            MARKS.tensors[target] = mark._replace(selects=False)  # `positions[batch.n_id] = torch.arange(...)`

    def _lengths(self) -> set[int]:
        return self._node_counts | {rows.length for rows in self._renumbered}

    def _counts_rows(self, tensor: Tensor) -> bool:
        """Whether it is an `arange` that covers the batch. A shorter one may be a split of the graph's first nodes."""
        return _is_identity(tensor) and any(len(tensor) >= rows.length for rows in self._renumbered)

    def _is_by_node(self, lookup: Lookup) -> bool:
        return lookup.target.size(lookup.dim) in self._node_counts


@contextmanager
def _unseen() -> Iterator[None]:
    """Other modes that watch the step must not take these checks for its own reads."""
    with ExitStack() as undo:
        for _ in range(torch._C._len_torch_function_stack()):
            undo.enter_context(_pop_mode_temporarily())
        yield


def _watch_operands(out: ShardedTensor, operands: list[Any]) -> None:
    """A rule may copy or cast an operand, which loses its mark, before it lays the rows out."""
    for operand in tensors_in(operands):
        is_alike = operand.ndim == out.ndim and operand.size(out.row_dim) == out.rows.length
        if is_alike and not isinstance(operand, ShardedTensor):
            fixed_indices.watch_rows(out.rows, operand)


def _is_identity(index: object) -> bool:
    return type(index) is Tensor and fixed_indices.is_identity(index)
