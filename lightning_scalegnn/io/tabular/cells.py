"""Cells as numbers."""

from collections.abc import Callable
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_scalegnn.io.rounding import rounding_notice
from lightning_scalegnn.io.tabular.batch import Batch, is_list, is_numeric, is_text

MISSING = r"|na|n/a|#n/a|<na>|nan|null|\\n"
_NO_NUMBER = rf"{MISSING}|none|[-?.]"

_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?"
_GROUP = r"[ '\x{a0}\x{202f}\x{2019}]"
# Also what a person would call a number, so that such a column is refused rather than left out as text.
_LIKE_NUMBER = (
    rf"[('=]?[-+\x{{2212}}]?[$€£¥]? ?-?(\d+(([.,_]|{_GROUP})\d\d\d)*([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?"
    rf"{_GROUP}?[-%$€£)]?|[-+]?inf(inity)?|true|false"
)

Refuse = Callable[[int, str], NoReturn]


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(cells, f"^({pattern})$", ignore_case=True))


def trimmed(cells: pa.Array) -> pa.Array:
    return pc.utf8_trim_whitespace(cells).fill_null("")


def count_numbers(cells: pa.Array) -> tuple[int, int]:
    """How many of some strings look like numbers, and how many like words. Missing ones are neither."""
    cells = _filled(cells).drop_null()
    if _cast(cells.slice(0, 16)) is not None and (values := _cast(cells)) is not None:
        return int((~np.isnan(values)).sum()), 0
    cells = trimmed(cells)
    is_number = matches(cells, _LIKE_NUMBER)
    return int(is_number.sum()), int((~is_number & ~matches(cells, _NO_NUMBER)).sum())


def _filled(cells: pa.Array) -> pa.Array:
    """With nulls for empty cells."""
    lengths = pc.binary_length(cells)
    return cells if pc.min(lengths).as_py() else pc.if_else(pc.equal(lengths, 0), None, cells)


def _cast(cells: pa.Array) -> np.ndarray | None:
    try:
        return cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None


class Numbers:
    """Reads one table's numbers. Unless the decimal mark is given, the first cells that have one decide it.

    Attributes:
        widths: For each column that has been read, the numbers in a cell.
        rounded: For each column with integers that float32 cannot hold, a notice.
    """

    def __init__(self, decimal: str | None, separator: str | None, may_be_missing: bool = False) -> None:
        self.decimal, self._is_given, self._may_be_missing = decimal, decimal is not None, may_be_missing
        self._doubts_points = separator == ";"  # where spreadsheets write semicolons, 1.234 is a whole number
        self.widths: dict[int, int] = {}
        self.rounded: dict[int, str] = {}

    def watch(self, values: np.ndarray, column: int) -> None:
        if column not in self.rounded and (notice := rounding_notice(values)):
            self.rounded[column] = notice

    def matrix(self, batch: Batch, columns: list[int], fix: str, dtype: type = np.float32) -> np.ndarray:
        """The columns side by side, with NaN where cells may be missing. `fix` is a way out beside mending a cell."""
        texts = [column for column in columns if is_text(batch.columns[column].type)]
        blocks = {column: self._typed(batch, column, fix) for column in sorted(set(columns) - set(texts))}
        if texts:

            def refuse(cell: int, problem: str) -> NoReturn:
                batch.refuse(cell % batch.size, texts[cell // batch.size], f"{problem}, or {fix}.")

            if any(self.widths.setdefault(column, 1) != 1 for column in texts):
                refuse(0, "is text, but an earlier part has lists here. Save all parts alike")
            values = self.parse(pa.concat_arrays([batch.columns[column] for column in texts]), refuse)
            blocks.update(zip(texts, values.reshape(len(texts), batch.size, 1), strict=True))
        with np.errstate(over="ignore"):
            # Whole rows of the transpose are copied much faster than single columns.
            matrix: np.ndarray = np.concatenate([blocks[column].T for column in columns], dtype=dtype).T
        if not (is_small := np.abs(matrix) < 2**24).all():
            owners = np.repeat(columns, [blocks[column].shape[1] for column in columns])
            if (is_bad := np.isinf(matrix) if self._may_be_missing else ~np.isfinite(matrix)).any():
                row, position = np.unravel_index(is_bad.argmax(), matrix.shape)
                batch.refuse(int(row), owners[position], f"is not a finite number in float32. Fill one in, or {fix}.")
            for column in set(owners[~is_small.all(0)].tolist()) if dtype is np.float32 else ():
                self.watch(blocks[column], column)
        return np.ascontiguousarray(matrix)

    def _typed(self, batch: Batch, column: int, fix: str) -> np.ndarray:
        cells, lengths = batch.columns[column], np.ones(1, np.int64)
        if not is_numeric(cells.type) and cells.type != pa.null():
            batch.refuse(0, column, f"is in a column of type {cells.type}. Save it as numbers, or {fix}.")
        if is_list(cells.type):
            batch.refuse_any(cells.is_null(), column, f"is no list of numbers. Fill one in, or {fix}.")
            cells, lengths = cells.flatten(), pc.list_value_length(cells).to_numpy()
        width = self.widths.setdefault(column, int(lengths[0]))
        problem = f"does not have the first row's {width} numbers. Pad the lists, or pass ids in `--slot-columns`."
        batch.refuse_any(lengths != width, column, problem)
        if not pa.types.is_floating(cells.type):
            cells = cells.cast(pa.float64(), safe=False)
        return cells.to_numpy(zero_copy_only=False).reshape(batch.size, width)

    def parse(self, cells: pa.Array, refuse: Refuse) -> np.ndarray:
        """Strings in float64, with NaN for nulls."""
        if self.decimal is None:
            self._decide(cells, refuse)
        if self.decimal != "," and (values := _cast(_filled(cells) if self._may_be_missing else cells)) is not None:
            return values
        is_null = matches(trimmed(cells), _NO_NUMBER) if self._may_be_missing else np.asarray(cells.is_null())
        cells = pc.if_else(is_null, "0", pc.replace_substring(trimmed(cells), "\u2212", "-"))
        mark, other = (",", ".") if self.decimal == "," else (".", ",")
        # A point or a comma groups digits only on the user's word, or before the other mark.
        fraction, optional = rf"([{mark}]\d*)", "?" if self._is_given else ""
        grouped = rf"[-+]?[1-9]\d?\d?(({_GROUP}\d\d\d)+{fraction}?|([{other}]\d\d\d)+{fraction}{optional})"
        if (is_grouped := matches(cells, grouped)).any():
            cells = pc.if_else(is_grouped, pc.replace_substring_regex(cells, f"{_GROUP}|[{other}]", ""), cells)
        is_mixed = np.asarray(pc.match_substring(cells, other))
        cells = pc.replace_substring(cells, mark, ".")
        for word, digit in ("true", "1"), ("false", "0"):
            cells = pc.if_else(matches(cells, word), digit, cells)
        if (is_bad := is_mixed | ~matches(cells, _NUMBER)).any():
            cell = int(is_bad.argmax())
            if is_mixed[cell] and matches(cells.slice(cell, 1), r"[-+\d.,e]+")[0]:
                refuse(cell, f"is no number with the decimal mark {mark!r}. Correct it, pass `--decimal`")
            refuse(cell, "is not a number. Correct it")
        return pc.if_else(is_null, "nan", cells).cast(pa.float64()).to_numpy()

    def _decide(self, cells: pa.Array, refuse: Refuse) -> None:
        marks = [mark for mark in ".," if pc.any(pc.match_substring(cells, mark)).as_py()]
        if marks == ["."] and not self._doubts_points:
            self.decimal = "."
        elif marks:
            cells = trimmed(cells)
            is_unclear = matches(cells, r"[-+]?[1-9]\d?\d?[.,]\d\d\d")
            fractions = {mark: matches(cells, rf"[^{mark}]*[{mark}]\d+(e[-+]?\d+)?") for mark in marks}
            votes = {mark: int((is_fraction & ~is_unclear).sum()) for mark, is_fraction in fractions.items()}
            if any(votes.values()):
                self.decimal = max(votes, key=votes.__getitem__)
            elif is_unclear.any():
                refuse(int(is_unclear.argmax()), "may have a decimal mark or a thousands separator. Pass `--decimal`")
