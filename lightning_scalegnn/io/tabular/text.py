"""One CSV or TSV file."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from lightning_scalegnn.io.tabular.batch import Batch, shown
from lightning_scalegnn.io.tabular.files import MAX_LINE, text_chunks
from lightning_scalegnn.io.tabular.layout import Head, Layout
from lightning_scalegnn.io.tabular.records import MAX_COLUMNS, MAX_FIELD, BadQuote, parse_regular, split_record


class TextFile:
    """A file, and what its first rows showed.

    Attributes:
        header: The columns' names, if the file gives them.
        width: The cells in each row, of which those past the header's are empty.
        start: The characters above the first row of data.
    """

    num_rows = None

    def __init__(self, head: Head, layout: Layout, encoding: str | None) -> None:
        self.path, self.encoding, self.separator = head.path, encoding, layout.separator
        header, first = layout.header, layout.first
        self.header = header.cells.copy() if header else None
        while self.header and not self.header[-1]:
            self.header.pop()
        widths = Counter(len(row.cells) for row in head.rows[self.separator] if first and row.start >= first.start)
        self.width = len(self.header) if self.header else max(widths, key=widths.__getitem__, default=0)
        if header and first and len(first.cells) > self.width and not any(first.cells[self.width :]):
            self.width = len(first.cells)
        below_header = header.end if header else len(head.text)
        self.start = first.start if first else below_header
        top = header or first
        self.top = f"{self.path}, line {head.line(top) if top else 1}"
        self.has_title = any(top and row.start < top.start for row in head.rows[self.separator])
        if self.width > MAX_COLUMNS:
            raise ValueError(f"{self.top}: a table may have {MAX_COLUMNS:,} columns.")
        self.names = self.header or [str(column + 1) for column in range(self.width)]
        self.types = [pa.string()] * self.width

    def batches(self, columns: dict[int, int]) -> Iterator[Batch]:
        """`columns` maps positions in the table to positions in this file."""
        line, skip, rest = 1, self.start, ""
        for chunk in text_chunks(self.path, self.encoding):
            line += chunk.count("\n", 0, skip)
            text, skip = rest + chunk[skip:], max(0, skip - len(chunk))
            arrays, end = parse_regular(text, self.separator, self.width), len(text)
            if arrays is None:
                rows, end = [], 0
                for _, cells, stop in self._rows(text, line, is_last=False):
                    rows.append(cells)
                    end = stop
                filled = [cells for cells in rows if any(cells)]
                arrays = [pa.array(cells, pa.string()) for cells in zip(*filled, strict=True)]
            if arrays and len(arrays[0]):
                whole = Batch(len(arrays[0]), dict(enumerate(arrays)), functools.partial(self._place, text, line))
                for extra in range(len(self.names), self.width):
                    whole.refuse_any(pc.not_equal(arrays[extra], ""), extra, "has no name in the header. Add one.")
                yield whole.select(columns)
            line, rest = line + text.count("\n", 0, end), text[end:]
        list(self._rows(rest, line, is_last=True))  # what is left has an open quote

    def _rows(self, text: str, line: int, is_last: bool) -> Iterator[tuple[int, list[str], int]]:
        """Each row's line, cells and end, up to a quote that the next chunk may close."""
        start = 0
        while start < len(text):
            try:
                cells, end = split_record(text, start, self.separator)
            except BadQuote as quote:
                may_close = len(text) - quote.offset <= MAX_FIELD and len(text) - start <= MAX_LINE
                if quote.is_open and may_close and not is_last:
                    return
                where = self._where(line + text.count("\n", start, quote.offset), quote.column)
                value = shown(text[quote.offset : text.index("\n", quote.offset)])
                raise ValueError(
                    f"{where}: the quote in {value} is not closed at the cell's end, within {MAX_FIELD:,} characters. "
                    'Close it, and write a quote inside quotes as "".'
                ) from None
            if any(cells):
                self._check(cells, line, end - start)
            yield line, cells, end
            line, start = line + text.count("\n", start, end), end

    def _check(self, cells: list[str], line: int, length: int) -> None:
        if length > MAX_FIELD and len(longest := max(cells, key=len)) > MAX_FIELD:
            where = self._where(line, cells.index(longest))
            raise ValueError(f"{where}: {shown(longest)} is too long. A cell may have {MAX_FIELD:,} characters.")
        if len(cells) != self.width:
            raise ValueError(
                f"{self._where(line, min(len(cells), self.width))}: the row {shown(self.separator.join(cells))} has "
                f"{len(cells)} cell(s) instead of {self.width}. Give each row a cell for each column, and quote a cell "
                f"that holds the separator, {self.separator!r}."
            )

    def _place(self, text: str, line: int, row: int, column: int) -> str:
        filled = ((line, cells) for line, cells, _ in self._rows(text, line, is_last=False) if any(cells))
        line, cells = next(itertools.islice(filled, row, None))
        return self._where(line + sum(cell.count("\n") for cell in cells[:column]), column)

    def _where(self, line: int, column: int) -> str:
        name = self.names[column] if column < len(self.names) else ""
        named = "" if name in ("", str(column + 1)) else f" ({shown(name)})"
        return f"{self.path}, line {line}, column {column + 1}{named}"
