"""A run of rows that knows where it came from."""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


@dataclass
class Batch:
    """Some columns of consecutive rows.

    Attributes:
        columns: By position in the table, from 0. Every column of a text file holds strings.
        place: The file, line and column of a row and a column. It may be slow.
    """

    size: int
    columns: dict[int, pa.Array]
    place: Callable[[int, int], str]

    def select(self, columns: dict[int, int]) -> "Batch":
        """Some columns under new positions, which `columns` maps to the present ones."""
        arrays = {column: self.columns[own] for column, own in columns.items()}
        return Batch(self.size, arrays, lambda row, column: self.place(row, columns[column]))

    def refuse(self, row: int, column: int, problem: str) -> NoReturn:
        """Raise an error in which `problem` follows the cell's place and value."""
        cell = self.columns[column][row]
        value = (cell.cast(pa.string()) if pa.types.is_temporal(cell.type) else cell).as_py()
        raise ValueError(f"{self.place(row, column)}: {shown(value)} {problem}")

    def refuse_any(self, is_bad: np.ndarray | pa.Array, column: int, problem: str) -> None:
        if (is_bad := np.asarray(is_bad)).any():
            self.refuse(int(is_bad.argmax()), column, problem)


def words_in(batch: Batch, column: int) -> pa.Array:
    """Any column as trimmed text in Unicode's composed form, which is empty for a null."""
    cells = batch.columns[column]
    if pa.types.is_floating(cells.type):
        cells = pc.if_else(pc.is_nan(cells), None, cells)
    try:
        words = pc.utf8_trim_whitespace(cells.cast(pa.string())).fill_null("")
    except pa.ArrowException:
        batch.refuse(0, column, f"is in a column of type {cells.type}. Save it as text or as numbers, one to a cell.")
    if pc.all(pc.string_is_ascii(words)).as_py():
        return words
    coded = words.dictionary_encode()  # PyArrow's `utf8_normalize` does not compose.
    return pa.array([unicodedata.normalize("NFC", word) for word in coded.dictionary.to_pylist()]).take(coded.indices)


def shown(value: object) -> str:
    text = "an empty cell" if value is None or value == "" else repr(value)
    return text if len(text) <= 80 else f"{text[:60]}..."


def listed(names: list[str]) -> str:
    if len(names) > 12:
        return f"{listed(names[:8])}, {len(names) - 9:,} more, {listed(names[-1:])}"
    return ", ".join(shown(name) if name else "''" for name in names)


def is_text(dtype: pa.DataType) -> bool:
    return dtype in (pa.string(), pa.large_string(), pa.string_view())


def is_list(dtype: pa.DataType) -> bool:
    return pa.types.is_list(dtype) or pa.types.is_large_list(dtype) or pa.types.is_fixed_size_list(dtype)


def is_numeric(dtype: pa.DataType) -> bool:
    """Whether it holds numbers, or lists of them."""
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal
    return any(test(dtype.value_type if is_list(dtype) else dtype) for test in tests)
