"""Cells as lists of 64-bit ids."""

from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_scalegnn.io.tabular.batch import Batch, is_list, is_text, shown
from lightning_scalegnn.io.tabular.cells import MISSING, matches, trimmed


def id_lists(batch: Batch, column: int) -> tuple[np.ndarray, np.ndarray]:
    """The column's ids in int64, where unsigned ones keep their bits, and the row of each."""
    cells = batch.columns[column]
    if is_text(cells.type):
        ids, rows = _split(cells)
    elif is_list(cells.type):
        filled = np.flatnonzero(cells.is_valid())  # A null may cover values, which are no part of any list.
        cells = cells.take(filled)
        ids, rows = cells.flatten(), filled.repeat(pc.list_value_length(cells).to_numpy())
    else:
        ids, rows = cells.drop_null(), np.flatnonzero(cells.is_valid())

    def refuse(position: int, problem: str) -> NoReturn:
        batch.refuse(int(rows[position]), column, f"{problem}, or take the column out of `--slot-columns`.")

    if len(ids) == 0:
        return np.empty(0, np.int64), rows
    if ids.null_count:
        refuse(int(np.argmax(ids.is_null())), "has a null among its ids. Remove it")
    if pa.types.is_integer(ids.type):
        return ids.to_numpy().astype(np.int64), rows
    if not is_text(ids.type):
        refuse(0, f"is in a column of type {cells.type}. Save the ids as integers")
    if (is_bad := ~matches(ids, r"-?\d{1,20}")).any():
        position = int(is_bad.argmax())
        refuse(position, f"holds {shown(ids[position].as_py())}, but ids are 64-bit integers. Write them in digits")
    low, high = np.frombuffer(ids.cast(pa.decimal128(38)).buffers()[1], np.int64, 2 * len(ids)).reshape(-1, 2).T
    if (is_bad := (high != 0) & ((high != -1) | (low >= 0))).any():
        refuse(int(is_bad.argmax()), f"holds {ids[is_bad.argmax()]}, which does not fit in 64 bits. Hash it to fewer")
    return low.copy(), rows


def _split(cells: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Brackets may enclose a list, as Python, NumPy, JSON and PostgreSQL write them."""
    cells = trimmed(cells)
    cells = pc.if_else(matches(cells, f"{MISSING}|none"), "", cells)
    cells = pc.replace_substring_regex(cells, r"(?s)^(?:\[(.*)\]|\((.*)\)|\{(.*)\})$", r"\1\2\3")
    lists = pc.split_pattern_regex(cells, r"[\s,;|]+")
    ids, rows = lists.flatten(), np.arange(len(cells)).repeat(pc.list_value_length(lists).to_numpy())
    is_filled = pc.not_equal(ids, "")
    return ids.filter(is_filled), rows[np.asarray(is_filled)]
