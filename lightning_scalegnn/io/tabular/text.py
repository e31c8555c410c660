"""One CSV or TSV file."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NoReturn

import pyarrow as pa
import pyarrow.compute as pc

from lightning_scalegnn.io.tabular.batch import Batch, shown
from lightning_scalegnn.io.tabular.files import MAX_LINE, text_chunks
from lightning_scalegnn.io.tabular.layout import HEAD_SIZE, Head, TextLayout
from lightning_scalegnn.io.tabular.records import COLONS, cells_of, marked, parse, row_end, whole_rows

MAX_FIELD = 2**20
MAX_COLUMNS = 100_000


class TextFile:
    """A file, and what its first rows showed.

    Attributes:
        width: The cells in each row, of which those past the `header`'s are empty.
        start: The characters above the first row of data, of which `skipped` has the titles and comments.
    """

    num_rows = None

    def __init__(self, head: Head, layout: TextLayout, encoding: str | None) -> None:
        self.path, self.encoding, self.separator = head.path, encoding, layout.separator
        header, first = layout.header, layout.first
        self.header = header.cells.copy() if header else None
        while self.header and not self.header[-1]:
            self.header.pop()
        widths = Counter(len(row.cells) for row in head.rows[self.separator] if first and row.start >= first.start)
        self.width = len(self.header) if self.header else max(widths, key=widths.__getitem__, default=0)
        if header and first and len(first.cells) > self.width and not any(first.cells[self.width :]):
            self.width = len(first.cells)
        self.start, top = first.start if first else header.end if header else len(head.text), header or first
        self.top = f"{self.path}, line {head.line(top) if top else 1}"
        above = head.text[: head.text.rfind("\n", 0, top.start) + 1] if top else ""
        self.skipped = [line for line in above.split("\n") if line.strip(f' \t"{self.separator}')]
        if not self.width and len(head.text) >= HEAD_SIZE:
            raise ValueError(f"{self.path} has no row in its first {HEAD_SIZE:,} characters. Remove what is above it.")
        if self.width > MAX_COLUMNS:
            raise ValueError(f"{self.top}: a table may have {MAX_COLUMNS:,} columns.")
        self.names = self.header or [str(column + 1) for column in range(self.width)]
        self.types = [pa.string()] * self.width

    def batches(self, columns: dict[int, int]) -> Iterator[Batch]:
        """`columns` maps positions in the table to positions in this file."""
        line, skip, rest = 1, self.start, ""
        for chunk in text_chunks(self.path, self.encoding):
            line += chunk.count("\n", 0, skip)
            text, skip = rest + marked(chunk[skip:], self.separator), max(0, skip - len(chunk))
            rows, end, is_padded = whole_rows(text, self.separator)
            try:
                arrays = parse(rows, self.separator, self.width, is_padded)
            except pa.ArrowInvalid:
                self._refuse_width(text, line)
            if len(arrays[0]):
                whole = Batch(len(arrays[0]), dict(enumerate(arrays)), functools.partial(self._place, text, line))
                self._check(whole)
                yield whole.select(columns)
            line, rest = line + text.count("\n", 0, end), text[end:]
            if len(rest) > MAX_LINE:
                break
        if rest:
            start, column = row_end(rest, 0, self.separator)
            where, cell = self._where(line + rest.count("\n", 0, start), column or 0), rest[start:].partition("\n")[0]
            raise ValueError(
                f"{where}: the quote in {shown(cell)} is not closed at the cell's end. Close it, and write a quote "
                'inside quotes as "".'
            )

    def _check(self, batch: Batch) -> None:
        for column, cells in batch.columns.items():
            if column >= len(self.names):
                batch.refuse_any(pc.not_equal(cells, ""), column, "has no name in the header. Add one.")
            if cells.nbytes > MAX_FIELD and pc.max(pc.binary_length(cells)).as_py() > MAX_FIELD:
                is_long = pc.greater(pc.utf8_length(cells), MAX_FIELD)
                batch.refuse_any(is_long, column, f"is too long. A cell may have {MAX_FIELD:,} characters.")

    def _rows(self, text: str, line: int) -> Iterator[tuple[int, list[str]]]:
        """The line and the cells of each row that is not blank. Only an error needs them."""
        start = 0
        while start < len(text):
            end, _ = row_end(text, start, self.separator)
            if any(cells := cells_of(text[start:end], self.separator)):
                yield line, cells
            line, start = line + text.count("\n", start, end), end

    def _refuse_width(self, text: str, line: int) -> NoReturn:
        line, cells = next(row for row in self._rows(text, line) if len(row[1]) != self.width)
        mark = self.separator.replace(COLONS, "::")
        raise ValueError(
            f"{self._where(line, min(len(cells), self.width))}: the row {shown(mark.join(cells))} has {len(cells)} "
            f"cell(s) instead of {self.width}. Give each row a cell for each column, and quote a cell that holds the "
            f"separator, {mark!r}, or pass another `--separator`."
        ) from None

    def _place(self, text: str, line: int, row: int, column: int) -> str:
        line, cells = next(itertools.islice(self._rows(text, line), row, None))
        return self._where(line + sum(cell.count("\n") for cell in cells[:column]), column)

    def _where(self, line: int, column: int) -> str:
        name = self.names[column] if column < len(self.names) else ""
        named = "" if name in ("", str(column + 1)) else f" ({shown(name)})"
        return f"{self.path}, line {line}, column {column + 1}{named}"
