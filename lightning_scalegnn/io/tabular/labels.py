"""The label columns as `y`, and the split column as masks."""

import unicodedata
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_scalegnn.io.tabular.batch import Batch, listed, words_in
from lightning_scalegnn.io.tabular.cells import MISSING, Numbers, count_numbers, matches
from lightning_scalegnn.io.tabular.options import TableOptions

MAX_CLASSES = 1_000_000
SPLITS = {"train_mask": "train|training", "val_mask": "val|valid|validation|dev", "test_mask": "test|testing"}
_NO_SPLIT = f"{MISSING}|none|unused|unlabell?ed"
_AS_TEXT = "pass `--label-type text` to make each value a class"


def split_masks(batch: Batch, column: int) -> dict[str, np.ndarray]:
    words = words_in(batch, column).dictionary_encode()
    codes = words.indices.to_numpy()
    is_valid = matches(words.dictionary, "|".join([*SPLITS.values(), _NO_SPLIT]))
    batch.refuse_any(~is_valid[codes], column, "is no split. Write train, val or test, or leave the cell empty.")
    return {mask: matches(words.dictionary, pattern)[codes] for mask, pattern in SPLITS.items()}


class Labels:
    """`survey` every batch, then `decide` whether the labels are text, classes or numbers, then `read` each batch."""

    def __init__(self, columns: list[int], options: TableOptions, numbers: Numbers) -> None:
        self.columns, self._options, self._numbers = columns, options, numbers
        self.label_type = options.label_type
        self.class_names: list[str] | None = None
        self._values: set[str] = set()
        self._counts = np.zeros(2, np.int64)

    def _cells(self, batch: Batch, column: int) -> pa.Array:
        words = words_in(batch, column)
        return pc.if_else(pc.is_in(words, pa.array(["", *(self._options.missing_labels or [])])), None, words)

    def survey(self, batch: Batch) -> None:
        for column in self.columns:
            cells = self._cells(batch, column).drop_null()
            self._counts += count_numbers(cells)
            if len(self._values) <= MAX_CLASSES:
                self._values.update(cells.unique().to_pylist())

    def decide(self, where: str) -> str:
        """Returns what the labels are, in words."""
        numbers, words = self._counts
        if self.label_type == "text" or (self.label_type is None and words > numbers):
            if len(self._values) > MAX_CLASSES:
                raise ValueError(f"{where} has more than {MAX_CLASSES:,} classes. Pass other `--label-columns`.")
            self.label_type, self.class_names = "text", sorted(self._values)
            usual: dict[str, str] = {}
            self._twins = {name: usual.setdefault(_plainly(name), name) for name in self.class_names}
            self._twins = {name: twin for name, twin in self._twins.items() if name != twin}
            self._classes = pa.array(self.class_names, pa.string())
            return f"{len(self.class_names):,} classes: {listed(self.class_names)}"
        values = {_roughly(value) for value in self._values} - {None}
        if self.label_type == "number" or any(value and value % 1 > 0 for value in values):
            self.label_type = "number"
            return "float targets, NaN where missing"
        if values == {-1, 1}:
            raise ValueError(f"{where} has only -1 and 1. Pass `--missing-labels` if -1 is no label, or {_AS_TEXT}.")
        self.label_type = "class"
        classes = [value for value in values if value is not None and 0 <= value < MAX_CLASSES]
        top = int(max(classes, default=-1))
        unused = f", of which {top + 1 - len(classes):,} have no node" if len(classes) <= top else ""
        return f"the classes 0 to {top}{unused}" if classes else "no labels"

    def read(self, batch: Batch, is_in_split: np.ndarray) -> np.ndarray:
        columns = []
        for column in self.columns:
            y = self._text(batch, column) if self.label_type == "text" else self._numeric(batch, column)
            is_missing = np.isnan(y) if self.label_type == "number" else y < 0
            problem = "is no label, but the node is in a split. Give it a label, or empty its split."
            batch.refuse_any(is_missing & is_in_split, column, problem)
            columns.append(y)
        return columns[0] if len(columns) == 1 else np.stack(columns, axis=1)

    def _text(self, batch: Batch, column: int) -> np.ndarray:
        cells = self._cells(batch, column)
        if self._options.label_type is None:
            problem = f"may be a class or no label. List it in `--missing-labels`, or {_AS_TEXT}."
            batch.refuse_any(matches(cells.fill_null("-"), MISSING), column, problem)
            if self._twins and (is_twin := np.asarray(pc.is_in(cells, pa.array(list(self._twins))))).any():
                twin = self._twins[cells[int(is_twin.argmax())].as_py()]
                batch.refuse_any(is_twin, column, f"may be the class {twin!a}. Spell them alike, or {_AS_TEXT}.")
        return pc.index_in(cells, self._classes).fill_null(-1).to_numpy().astype(np.int64)

    def _numeric(self, batch: Batch, column: int) -> np.ndarray:
        def refuse(row: int, problem: str) -> NoReturn:
            batch.refuse(row, column, f"{problem}, list it in `--missing-labels`, or {_AS_TEXT}.")

        cells = self._cells(batch, column)
        cells = pc.if_else(matches(cells.fill_null(""), f"{MISSING}|none"), None, cells)
        is_typed = batch.columns[column].type != pa.string()
        y = (Numbers(".", None) if is_typed else self._numbers).parse(cells, refuse)
        batch.refuse_any(np.abs(y) > np.finfo(np.float32).max, column, "is not a finite number in float32. Correct it.")
        if self.label_type == "number":
            self._numbers.watch(y, column)
            return y.astype(np.float32)
        y = np.nan_to_num(y, nan=-1)
        if (is_bad := (y < -1) | (y >= MAX_CLASSES) | (y % 1 != 0)).any():
            refuse(int(is_bad.argmax()), f"is no class from 0 to {MAX_CLASSES - 1:,}. Pass `--label-type number`")
        return y.astype(np.int64)


def _plainly(name: str) -> str:
    """What stays of a class's name when another person types it."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".").split())


def _roughly(cell: str) -> float | None:
    """A cell's value under either decimal mark, before the table's is known."""
    try:
        value = float({"true": "1", "false": "0"}.get(cell.lower(), cell).replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        return None
    return value if np.isfinite(value) else None
