"""Expressions for single elements, and their packing into vectors whose lanes read evenly spaced columns."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from scalegnn_kernels.formulas.formula import Addend, Builder, Formula, Lanes, Operator

# A larger formula would take long to trace and to compile.
_MOST_SCALARS = 1 << 20
_MOST_LOADS = 1 << 12  # in one element's expression
_MOST_VALUES = 1 << 13
_LEAST_LANES = 4
_MOST_LANES = 256
_LONGEST_PERIOD = 15  # Components, such as the 2l + 1 of an irrep, may lie between the channels.


class Untraceable(Exception):
    """The function is more than a formula can say, or too large for one."""


class _Scalar(NamedTuple):
    operator: Operator
    inputs: tuple[int, ...]
    form: int  # shared by the expressions that differ only in their columns
    columns: tuple[int, ...] = ()  # of its loads, from left to right
    operand: int = 0
    constant: float = 0.0


class Scalars:
    """The expressions of one trace, by number."""

    def __init__(self) -> None:
        self._all: list[_Scalar] = []
        self._forms: dict[Hashable, int] = {}
        self._builder = Builder()
        self._vectors: dict[tuple[int, int, int], int] = {}

    def require_room(self, count: int) -> None:
        if count == 0 or len(self._all) + count > _MOST_SCALARS:
            raise Untraceable

    def operand(self, operand: int, width: int, is_zero: bool) -> list[int]:
        self.require_room(width)
        operator: Operator = "zero" if is_zero else "load"
        form = self._form(operator, operand)
        return [self._number(_Scalar(operator, (), form, (column,), operand)) for column in range(width)]

    def constant(self, value: float) -> int:
        if isinstance(value, complex) or not math.isfinite(value):
            raise Untraceable
        return self._number(_Scalar("constant", (), self._form("constant", value), constant=value))

    def combine(self, operator: Operator, *inputs: int) -> int:
        scalars = [self._all[number] for number in inputs]
        columns = tuple(column for scalar in scalars for column in scalar.columns)
        if len(columns) > _MOST_LOADS:
            raise Untraceable
        return self._number(_Scalar(operator, inputs, self._form(operator, *[each.form for each in scalars]), columns))

    def sums(self, terms: list[list[int]]) -> list[int]:
        """One for each list. The lanes will lie along the sums, unless those are few and long."""
        if len(terms[0]) <= max(len(terms), _LONGEST_PERIOD):
            return [reduce(partial(self.combine, "add"), each) for each in terms]
        return [self._number(_Scalar("sum", tuple(each), self._form("sum", *each))) for each in terms]

    def packed(self, result: Sequence[int]) -> Formula:
        """The formula whose one result has these expressions in its columns."""
        stores = []
        for run in self._runs(result):
            stride = run[1] - run[0] if len(run) > 1 else 1
            stores.append(Addend(Lanes(0, run[0], stride, len(run)), self._vector_of(result, run)))
        return self._builder.formula(stores)

    def _number(self, scalar: _Scalar) -> int:
        self._all.append(scalar)
        return len(self._all) - 1

    def _form(self, *parts: Hashable) -> int:
        return self._forms.setdefault(parts, len(self._forms))

    def _runs(self, numbers: Sequence[int]) -> Iterator[list[int]]:
        """Parts the positions in `numbers` into lists that one vector each can compute."""
        alike = defaultdict(list)
        for position, number in enumerate(numbers):
            alike[self._all[number].form].append((position, *self._all[number].columns))
        for rows in alike.values():
            table = np.array(rows)
            is_free = np.ones(len(table), dtype=bool)
            for first in range(len(table)):
                if is_free[first]:
                    run = _longest_run(table, is_free, first)
                    is_free[run] = False
                    yield table[run, 0].tolist()

    def _vector_of(self, numbers: Sequence[int], run: list[int]) -> int:
        first, *others = run[:2]
        return self._vector(numbers[first], numbers[others[0] if others else first], len(run))

    def _vector(self, first: int, second: int, lanes: int) -> int:
        """The value whose first two lanes have these expressions. The others go on in the same steps."""
        key = (first, second, lanes)
        if key not in self._vectors:
            self._vectors[key] = self._new_vector(self._all[first], self._all[second], lanes)
            if len(self._builder.values) > _MOST_VALUES:
                raise Untraceable
        return self._vectors[key]

    def _new_vector(self, first: _Scalar, second: _Scalar, lanes: int) -> int:
        builder = self._builder
        if first.operator == "constant":
            return builder.constant(first.constant)
        if first.operator == "sum":
            runs = self._runs(first.inputs)
            return builder.total([builder.sum_of_lanes(self._vector_of(first.inputs, run), len(run)) for run in runs])
        if first.inputs:
            pairs = zip(first.inputs, second.inputs, strict=True)
            return builder.combine(first.operator, *[self._vector(*pair, lanes) for pair in pairs])
        stride = second.columns[0] - first.columns[0]
        columns = Lanes(first.operand, first.columns[0], stride or 1, lanes if stride else 1)
        return builder.load(columns, is_zero=first.operator == "zero")


def _longest_run(table: np.ndarray, is_free: np.ndarray, first: int) -> np.ndarray:
    """Of free rows from `first` on, at even distances, along which each column grows in even steps or stays."""
    best = np.array([first])
    for period in range(1, _LONGEST_PERIOD + 1):
        rows = np.arange(first, min(len(table), first + period * _MOST_LANES), period)
        if len(rows) < max(_LEAST_LANES, len(best) + 1):
            break
        steps = np.diff(table[rows], axis=0)
        goes_on = (steps == steps[0]).all(1) & (steps[0] >= 0).all() & is_free[rows[1:]]
        length = 1 + int(np.append(goes_on, False).argmin())
        if length >= max(_LEAST_LANES, len(best) + 1):
            best = rows[:length]
    return best
