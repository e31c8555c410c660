"""Cells as times, in int64."""

from bisect import bisect_left

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_scalegnn.io.tabular.batch import Batch, is_numeric, is_text, words_in
from lightning_scalegnn.io.tabular.cells import matches
from lightning_scalegnn.io.tabular.options import TableOptions

_DATE, _ZONED = pa.timestamp("us"), pa.timestamp("us", "UTC")
_PROBLEM = (
    "is no time like those above it: a whole number, or a date such as 2024-01-31 or 2024-01-31 12:30:00. Correct it, "
    "or pass `--time-format`, such as '%d/%m/%Y', or `seconds` for Unix times with a fraction."
)


class Times:
    """Whole numbers stay as they are, and dates become microseconds since 1970. The first cell tells which it is."""

    def __init__(self, options: TableOptions) -> None:
        self._format = options.time_format
        self._type: pa.DataType | None = None

    def read(self, batch: Batch, column: int) -> np.ndarray:
        cells = batch.columns[column]
        cells = cells if pa.types.is_temporal(cells.type) or is_numeric(cells.type) else words_in(batch, column)
        if (times := self._converted(cells)) is None:  # PyArrow does not tell the row.
            row = bisect_left(range(len(cells)), True, key=lambda row: self._converted(cells[: row + 1]) is None)
            batch.refuse(row, column, _PROBLEM)
        return times

    def _converted(self, cells: pa.Array) -> np.ndarray | None:
        try:
            if pa.types.is_temporal(cells.type):
                cells = cells.cast(_ZONED)
            elif self._format == "seconds":
                cells = pc.round(pc.multiply(cells.cast(pa.float64()), 1e6))
            elif self._format:
                cells = pc.strptime(cells.cast(pa.string()), self._format, "us")
                cells = pc.if_else(pc.less(pc.year(cells), 100), None, cells)  # `%Y` takes two digits too.
            elif is_text(cells.type):
                cells = self._parsed(cells)
            return cells.cast(pa.int64()).to_numpy().copy()
        except pa.ArrowException:
            return None

    def _parsed(self, cells: pa.Array) -> pa.Array:
        if self._type is None:
            is_number, has_zone = (matches(cells[:1], form)[0] for form in (r"[-+]?\d+(\.0*)?", r".*:.*[-+zc].*"))
            self._type = pa.int64() if is_number else _ZONED if has_zone else _DATE
        if self._type == pa.int64():
            is_plain = pc.all(pc.ascii_is_decimal(cells)).as_py()
            return cells if is_plain else pc.replace_substring_regex(cells, r"^\+|\.0$", "")
        cells = pc.replace_substring_regex(cells, r"^(\d{4})[/.](\d\d)[/.](\d\d)", r"\1-\2-\3")
        return pc.replace_substring(cells, " UTC", "Z").cast(self._type)
