"""Sees to it that all times of one conversion are in one unit, or later events would pass for earlier ones."""

from collections.abc import Callable
from functools import partial
from itertools import combinations

import numpy as np
import torch

from lightning_scalegnn.graph.times import DATES, NUMBERS, Span
from lightning_scalegnn.io.tabular.batch import Batch

UNIX_UNITS = {"seconds": 1, "milliseconds": 10**3, "microseconds": 10**6, "nanoseconds": 10**9}  # in a second
_RECENT = (3 * 10**8, 4 * 10**9)  # in seconds: about the years 1980 to 2100
_FIX = "`--time-format seconds`, or `milliseconds` and so on, reads Unix times as dates; after `TYPE=`, in one table."


class TimeUnits:
    """Shared by all tables."""

    def __init__(self) -> None:
        self._unit: str | None = None
        self._first: Callable[[], str] = str  # the place of the first time
        self._spans: dict[object, Span] = {}  # by table
        self._unix_unit: str | None = None
        self._may_be_unix = True

    def unit(self) -> str | None:
        """What the times that were read so far count."""
        if self._unit == NUMBERS and self._may_be_unix and self._unix_unit:
            return f"{NUMBERS} like Unix {self._unix_unit}"
        return self._unit

    def check(self, table: object, batch: Batch, column: int, times: np.ndarray, unit: str) -> None:
        if self._unit is None:
            self._unit, self._first = unit, partial(batch.place, 0, column)
        if unit != self._unit:
            own, other = ("a date", "a number") if unit == DATES else ("a number of no known unit", "a date")
            batch.refuse(0, column, f"is {own}, but {self._first()} holds {other}. {_FIX}")
        if self._may_be_unix:
            self._check_unix_unit(batch, column, times)
        if span := Span.of(torch.from_numpy(times)):
            self._spans[table] = span.joined(self._spans.get(table, span))

    def compare_tables(self) -> None:
        """Call it whenever a table has been read to its end."""
        for one, other in combinations(self._spans.values(), 2):
            if one.is_apart_from(other):
                raise ValueError(
                    f"`--time-column` holds {one} in one table and {other} in another, which cannot be in one unit. "
                    f"Give them the same. {_FIX}"
                )

    def _check_unix_unit(self, batch: Batch, column: int, times: np.ndarray) -> None:
        """Where every number is a recent Unix time, its size tells its unit."""
        fits = {
            name: (times >= _RECENT[0] * per_second) & (times <= _RECENT[1] * per_second)
            for name, per_second in UNIX_UNITS.items()
        }
        self._may_be_unix = bool((np.any(list(fits.values()), axis=0) | (times <= 0)).all())
        found = sorted((int(is_own.argmax()), name) for name, is_own in fits.items() if is_own.any())
        for row, name in found if self._may_be_unix else ():
            self._unix_unit = self._unix_unit or name
            if name != self._unix_unit:
                problem = f"looks like {name}, but the times from {self._first()} on like {self._unix_unit}."
                batch.refuse(row, column, f"{problem} Give them one unit. {_FIX}")
