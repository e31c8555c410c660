"""A sparse matrix in the Matrix Market format, as a table of edges from its rows to its columns."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from lightning_scalegnn.io import limits
from lightning_scalegnn.io.formats import is_matrix_market
from lightning_scalegnn.io.tabular.batch import Batch
from lightning_scalegnn.io.tabular.edges import EdgeTable
from lightning_scalegnn.io.tabular.files import find_files, first_bytes
from lightning_scalegnn.io.tabular.ids import RUN
from lightning_scalegnn.io.tabular.layout import Head, Row, TextLayout
from lightning_scalegnn.io.tabular.options import TableOptions
from lightning_scalegnn.io.tabular.records import BLANKS
from lightning_scalegnn.io.tabular.time_units import TimeUnits

_TOP = re.compile(
    r"\s*%+ *MatrixMarket\s+matrix\s+coordinate\s+(?:pattern|integer|real|double)\s+(general|(?:skew-)?symmetric)"
    r"(?:\s*\n[ \t]*%.*)*\s*\n[% \t]*(\d+)[ \t]+(\d+)[ \t]+(\d+)[ \t]*\n",
    re.IGNORECASE,
)


def are_matrices(entries: list[str]) -> bool:
    return any(is_matrix_market(first_bytes(path)) for path in find_files(entries))


class MatrixTable(EdgeTable):
    def __init__(self, entries: list[str], options: TableOptions, *others: Any) -> None:
        super().__init__(entries, dataclasses.replace(options, separator="space"), *others)

    def _layout(self, head: Head, names: list[str] | None) -> TextLayout:
        if names or not (top := _TOP.match(head.text)):
            raise ValueError(
                f"{head.path} must be a single Matrix Market file of the kind `matrix coordinate`, not complex, with "
                "a line of three sizes below its comments. Save it with `scipy.io.mmwrite` from a sparse matrix."
            )
        self._symmetry, self._sizes, self._entries = top[1].lower(), (int(top[2]), int(top[3])), int(top[4])
        is_square, is_of_one_type = self._sizes[0] == self._sizes[1], self._ids[0] is self._ids[1]
        if is_of_one_type and not is_square:
            raise ValueError(f"{head.path} is not square, so it joins two types. Write `--edges user,rates,item=FILE`.")
        first = next((row for row in head.rows[BLANKS] if row.start >= top.end()), None)
        header = Row(top.start(2), top.end(), ["row", "col", "value"][: len(first.cells) if first else 2])
        return TextLayout(BLANKS, header, first)

    def _value_columns(self) -> dict[str, list[int]]:
        columns = super()._value_columns()
        return columns if self._split or any(columns.values()) else {"edge_weight": self.table.find("value")}

    def collect_ids(self) -> None:
        """A node may have no entry."""
        for ids, size in zip(self._ids, self._sizes, strict=True):
            if not ids.has_table:
                limits.require_disk(f"The {size} nodes of {self.table.first.path}", 32 * size, ids.folder)
                for start in range(1, size + 1, RUN):
                    ids.add_new(pa.array(np.arange(start, min(start + RUN, size + 1))).cast(pa.string()))

    def _find(self, batch: Batch, end: int) -> np.ndarray:
        """Row i is the node with the id i, unless a table of as many nodes has other ids than 1, 2 and so on."""
        ids, size = self._ids[end], self._sizes[end]
        if ids.size != size or ids.known({"0", "1", str(size)}) == {"1", str(size)}:
            return super()._find(batch, end)
        rows = self._numbers.matrix(batch, [self._ends[end]], "export it again", np.float64)[:, 0]
        return np.where((rows <= size) & (rows % 1 == 0), rows - 1, -1).astype(np.int64)

    def runs(self, units: TimeUnits) -> Iterator[dict[str, Tensor]]:
        count, sign = 0, -1 if self._symmetry == "skew-symmetric" else 1
        for run in super().runs(units):
            ends = run.pop("edge_index")
            count += ends.size(1)
            entries = torch.arange(ends.size(1)).repeat_interleave(1 + (ends[0] != ends[1]) * self._is_mirrored())
            is_mirror = entries == entries.roll(1).index_fill(0, torch.tensor(0), -1)
            ends, run = ends[:, entries], {name: rows[entries] for name, rows in run.items()}
            for rows in run.values():
                rows[is_mirror] *= sign
            yield {"edge_index": ends.where(~is_mirror, ends.flip(0)), **run}
        if count != self._entries:
            path = self.table.first.path
            raise ValueError(f"{path} has {count:,} entries, but its sizes say {self._entries:,}. Copy it again.")

    def _is_mirrored(self) -> bool:
        if self._symmetry != "general" and self._ids[0] is not self._ids[1]:
            raise ValueError(f"{self.table.first.path} is symmetric, so give both its ends the same node type.")
        return self._symmetry != "general"
