"""The categorical columns as `categories`."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_scalegnn.io.tabular.batch import Batch, words_in

MAX_CATEGORIES = 1_000_000


class Categories:
    """`survey` every batch, and then `read` each. A value's code is its place in order, from 1. An empty cell has 0."""

    def __init__(self, columns: list[int]) -> None:
        self.values = {column: pa.array([], pa.string()) for column in columns}

    def survey(self, batch: Batch) -> None:
        for column, known in self.values.items():
            values = pa.concat_arrays([known, _plain(batch, column).dictionary]).unique()
            self.values[column] = values = values.filter(pc.not_equal(values, "")).sort()
            if len(values) > MAX_CATEGORIES:
                batch.refuse(0, column, f"is among over {MAX_CATEGORIES:,} categories. See `--slot-columns` for ids.")

    def read(self, batch: Batch) -> np.ndarray:
        codes = []
        for column, values in self.values.items():
            cells = _plain(batch, column)
            codes.append(pc.index_in(cells.dictionary, values).fill_null(-1).take(cells.indices).to_numpy())
        return np.stack(codes, 1).astype(np.int64) + 1


def _plain(batch: Batch, column: int) -> pa.DictionaryArray:
    """As the next export would spell it too. pandas writes `3.0` for 3 as soon as one cell is empty."""
    cells = words_in(batch, column).dictionary_encode()
    values = pc.replace_substring_regex(pc.utf8_lower(cells.dictionary), r"^(-?\d+)[.,]0$", r"\1")
    return pa.DictionaryArray.from_arrays(cells.indices, values)
