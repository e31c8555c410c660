"""Cells as times, in int64."""

from bisect import bisect_left
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_scalegnn.graph.times import DATES, NUMBERS, ZONED, date_type, parsed_dates
from lightning_scalegnn.io.tabular.batch import Batch, is_numeric, is_text, words_in
from lightning_scalegnn.io.tabular.cells import matches
from lightning_scalegnn.io.tabular.options import TableOptions
from lightning_scalegnn.io.tabular.time_units import UNIX_UNITS, TimeUnits

_LAST_DATE = int(datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC).timestamp() + 1) * 10**6
_PROBLEM = (
    "is no time like those above it: a whole number, or a date such as 2024-01-31 or 2024-01-31 12:30:00. Correct it, "
    "or pass `--time-format`, such as '%d/%m/%Y', or `seconds` or `milliseconds` for Unix times."
)


class Times:
    """One table's times. Whole numbers stay as they are, and dates become microseconds since 1970.

    The first cell tells which it is.
    """

    def __init__(self, options: TableOptions, units: TimeUnits) -> None:
        self._format, self._units = options.time_format, units
        self._type: pa.DataType | None = None

    def read(self, batch: Batch, column: int) -> np.ndarray:
        cells = batch.columns[column]
        cells = cells if pa.types.is_temporal(cells.type) or is_numeric(cells.type) else words_in(batch, column)
        if (times := self._converted(cells)) is None:  # PyArrow does not tell the row.
            row = bisect_left(range(len(cells)), True, key=lambda row: self._converted(cells[: row + 1]) is None)
            batch.refuse(row, column, _PROBLEM)
        if self._format in UNIX_UNITS:
            problem = f"is after the year 9999 in {self._format}. Pass its own unit as `--time-format`."
            batch.refuse_any(times > _LAST_DATE, column, problem)
        if len(times):
            are_dates = bool(self._format) or not self._are_numbers(cells)
            self._units.check(self, batch, column, times, DATES if are_dates else NUMBERS)
        return times

    def _are_numbers(self, cells: pa.Array) -> bool:
        if not is_text(cells.type):
            return is_numeric(cells.type)
        if self._type is None:
            is_number = matches(cells[:1], r"[-+]?\d+(\.\d*)?(e[-+]?\d+)?")[0]
            self._type = pa.int64() if is_number else date_type(cells[0].as_py())
        return bool(self._type == pa.int64())

    def _converted(self, cells: pa.Array) -> np.ndarray | None:
        try:
            if pa.types.is_temporal(cells.type):
                cells = cells.cast(ZONED)
            elif self._format and self._format not in UNIX_UNITS:
                cells = pc.strptime(cells.cast(pa.string()), self._format, "us")
                cells = pc.if_else(pc.less(pc.year(cells), 100), None, cells)  # `%Y` takes two digits too.
            elif not self._are_numbers(cells):
                cells = parsed_dates(cells, self._type)
            elif self._format:
                cells = _microseconds(cells, self._format)
            elif is_text(cells.type) and not pc.all(pc.ascii_is_decimal(cells)).as_py():
                cells = pc.replace_substring_regex(cells, r"^\+|\.0$", "")
            return cells.cast(pa.int64()).to_numpy().copy()
        except pa.ArrowException:
            return None


def _microseconds(cells: pa.Array, unit: str) -> pa.Array:
    if unit == "nanoseconds":  # float64 would round them
        return pa.array(cells.cast(pa.int64()).to_numpy() // 1000)
    return pc.round(pc.multiply(cells.cast(pa.float64()), 1e6 / UNIX_UNITS[unit]))
