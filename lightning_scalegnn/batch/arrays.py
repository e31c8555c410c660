"""NumPy arrays that tell when a batch's order meets the graph's. NumPy shows such a call only to a subclass."""

from typing import Any

import numpy as np
from torch import Tensor

from lightning_scalegnn.batch import fixed_indices
from lightning_scalegnn.batch.indexing import Lookup
from lightning_scalegnn.batch.marks import MARKS
from lightning_scalegnn.batch.nodes import NodeLayout
from lightning_scalegnn.tensor import ShardedTensor, TorchFunction
from lightning_scalegnn.tensor.sharded import RULES

_TO_ARRAY = RULES[Tensor.numpy]
_FINDING = np.argwhere, np.flatnonzero, np.nonzero, np.where
_COMPARING = np.allclose, np.array_equal, np.isclose, np.where


class _Watching(np.ndarray):
    """It is printed and saved as a plain array."""

    def __array_wrap__(self, array: np.ndarray, *args: Any, **kwargs: Any) -> Any:
        return array[()] if array.ndim == 0 else np.asarray(array)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if func in _COMPARING:
            for array in args:
                if isinstance(array, GatheredArray):
                    array._meet(args)
        return super().__array_function__(func, types, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


class GatheredArray(_Watching):
    """An array in the order of a batch's `rows`, which refuses what is kept as the batch's tensors do."""

    __array_priority__ = 1.0  # above that of a `KeptArray`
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

    def nonzero(self) -> Any:
        return self._as_positions(np.asarray(self).nonzero())

    def _as_positions(self, found: Any) -> Any:
        if self.rows is None or self.ndim != 1:
            return found
        if isinstance(found, tuple):
            return (PositionArray.of(found[0], self.rows),)
        return PositionArray.of(found, self.rows)

    def _sole_rows(self) -> NodeLayout | None:
        return self.rows if self.rows is not None and has_only_rows(self.rows, self) else None

    def _meet(self, operands: tuple[object, ...]) -> None:
        """Note an operation that pairs its rows with those of `operands`."""
        if self.rows is None:
            return
        for operand in operands:
            if isinstance(operand, np.ndarray) and operand.ndim == self.ndim and len(operand) == len(self):
                fixed_indices.watch_rows(self.rows, operand)

    def __array_wrap__(self, array: np.ndarray, context: Any = None, *args: Any, **kwargs: Any) -> Any:
        if context is not None and context[0].signature is None:  # an elementwise function, with its operands
            self._meet(context[1])
        return array[()] if array.ndim == 0 else self.of(array, self._sole_rows())

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        result = super().__array_function__(func, types, args, kwargs)
        return self._as_positions(result) if func in _FINDING and len(args) == 1 else result

    def __getitem__(self, key: Any) -> Any:
        first = _first(key)
        if isinstance(first, slice) and first == slice(None):
            return self.of(np.asarray(self)[key], self.rows)
        if self.rows is not None:
            fixed_indices.watch_kept_index(self.rows, first)
        return np.asarray(self)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.rows = None  # It may be put into another order.
        super().__setitem__(key, value)


class PositionArray(_Watching):
    """An array whose values name some of a batch's `rows`."""

    rows: NodeLayout | None = None

    @classmethod
    def of(cls, array: Any, rows: NodeLayout | None) -> Any:
        if not isinstance(array, np.ndarray):
            return array
        self = array.view(cls)
        self.rows = rows
        return self

    def __getitem__(self, key: Any) -> Any:
        return self.of(np.asarray(self)[key], self.rows)


class KeptArray(_Watching):
    """A view of an array with a row for each of the graph's nodes, which refuses to be indexed by a batch's rows."""

    original: np.ndarray | None = None  # `None` in a copy

    @classmethod
    def of(cls, array: np.ndarray) -> "KeptArray":
        self = array.view(cls)
        self.original = array
        return self

    def __getitem__(self, key: Any) -> Any:
        first = _first(key)
        is_mask = isinstance(first, GatheredArray) and first.dtype == bool
        if (is_mask or isinstance(first, PositionArray)) and first.rows is not None:
            fixed_indices.watch_selection(first.rows, self, 0)
        for rows in MARKS.followed_rows:
            fixed_indices.watch_slice(rows, self, key)
            if isinstance(first, Tensor):
                fixed_indices.watch_lookup(rows, Lookup(self, 0, first))  # type: ignore[arg-type]
        return np.asarray(self)[key]


def has_only_rows(rows: NodeLayout, values: Tensor | np.ndarray) -> bool:
    """Whether the first dim, and no other, is as long as the batch."""
    return values.shape[:1] == (rows.length,) and rows.length not in values.shape[1:]


def watched(rows: NodeLayout, tensor: Tensor, array: np.ndarray) -> np.ndarray:
    """`array`, which is `tensor.numpy()`, in a step that is followed."""
    if MARKS.order_of(tensor) is rows:
        return GatheredArray.of(array, rows)
    if type(array) is not np.ndarray:
        return array
    if MARKS.names_rows(tensor, rows) and set(MARKS.ends_of(tensor) or rows.siblings) == {rows}:
        return PositionArray.of(array, rows)
    if array.shape[:1] == (rows.graph.num_nodes,) and MARKS.of(tensor) is not None:
        return KeptArray.of(array)
    return array


def _first(key: Any) -> Any:
    return key[0] if isinstance(key, tuple) and key else key


def _to_array(func: TorchFunction, tensor: ShardedTensor, *args: Any, **kwargs: Any) -> Any:
    """Hooks read a whole graph's outputs after the step. An array of a sample would keep the sample's rows alive."""
    array, rows = _TO_ARRAY(func, tensor, *args, **kwargs), MARKS.order_of(tensor)
    if not (isinstance(rows, NodeLayout) and fixed_indices.is_renumbered(rows) and rows.partition.is_whole):
        return array
    return array if MARKS.is_restoring() else GatheredArray.of(array, rows)


RULES[Tensor.numpy] = _to_array
