"""Where a text file's table starts, what separates its cells, and whether it has a header."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lightning_scalegnn.io.tabular.files import text_chunks
from lightning_scalegnn.io.tabular.options import TableOptions
from lightning_scalegnn.io.tabular.records import BLANKS, COLONS, cells_of, marked, row_end

SEPARATORS = ["\t", ",", ";", "|", BLANKS]
SAMPLE_ROWS, HEAD_SIZE = 100, 2**22

SPREADSHEET_ERROR = r"#n/a|#(ref|value|div/0|num|null|spill)!|#name\?"
_NUMBER = re.compile(r"[-+]?[\d.,]*\d[\d.,]*(e[-+]?\d+)?", re.IGNORECASE)


class Row(NamedTuple):
    start: int
    end: int
    cells: list[str]

    @property
    def is_comment(self) -> bool:
        return self.cells[0].startswith(("#", "%")) and not re.fullmatch(SPREADSHEET_ERROR, self.cells[0].lower())

    def uncommented(self) -> "Row":
        """NumPy and SNAP write the header as a comment."""
        first = self.cells[0].lstrip("#% \t")
        return self._replace(cells=[first, *self.cells[1:]] if first else self.cells[1:])


@dataclass
class TextLayout:
    """The header, if there is one, and the first row of data, if there is one."""

    separator: str
    header: Row | None
    first: Row | None


@dataclass
class Head:
    """The start of a text file, split in each way that its separator may be."""

    path: Path
    text: str
    rows: dict[str, list[Row]]

    @classmethod
    def of(cls, path: Path, options: TableOptions) -> "Head":
        text, chunks = "", text_chunks(path, options.encoding)
        while len(text) < HEAD_SIZE and (chunk := next(chunks, None)):
            text += chunk
        hint = re.match(r'"?sep=(.)"?[,;\t ]*\n', text, re.IGNORECASE)  # Excel's
        known = options.delimiter or (hint and hint[1].isascii() and hint[1])
        known = known or (COLONS if re.match(r"\d+::\w+::[^\s,;]+\n", text) else None)  # MovieLens'
        text, start = marked(text, known or None), hint.end() if hint else 0
        return cls(path, text, {mark: _sample(text, start, mark) for mark in ([known] if known else SEPARATORS)})

    def line(self, row: Row) -> int:
        return 1 + self.text.count("\n", 0, row.start)

    def below(self, separator: str, header: Row) -> TextLayout:
        return TextLayout(
            separator, header, next((row for row in self.rows[separator] if row.start > header.start), None)
        )


def _sample(text: str, start: int, separator: str) -> list[Row]:
    rows: list[Row] = []
    plain = cells_seen = 0
    while start < len(text) and plain < SAMPLE_ROWS and (plain < 3 or cells_seen < 100_000):
        end, open_quote = row_end(text, start, separator)
        end = end if open_quote is None else text.index("\n", start) + 1  # harmless in a title, and refused in a row
        cells = cells_of(text[start:end] if open_quote is None else text[start:end].replace('"', "'"), separator)
        if any(cells):
            rows.append(Row(start, end, cells))
            plain += not rows[-1].is_comment or len(rows) > 10 * SAMPLE_ROWS
            cells_seen += len(cells)
        start = end
    return rows


def folded(names: list[str]) -> list[str]:
    return [name.strip().casefold() for name in names]


def is_position(name: str) -> bool:
    return name.removeprefix("-").isdecimal()


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def find_header(head: Head, names: set[str]) -> TextLayout | None:
    """The layout under a row that has most of these names. It prefers a row that is as wide as the next."""
    ranked, known = [], set(folded(list(names))) - {""}

    def is_header(cells: list[str]) -> bool:
        return 2 * len(known.intersection(folded(cells))) > len(known)

    for separator, rows in head.rows.items():
        for row in rows:
            header = row.uncommented() if row.is_comment and not is_header(row.cells) else row
            if is_header(header.cells) and not _is_inside_table(row, rows, separator):
                layout = head.below(separator, header)
                fits = layout.first is None or len(layout.first.cells) == len(header.cells)
                if fits or not row.is_comment:
                    ranked.append(((not row.is_comment, fits and len(header.cells) > 1), layout))
    return max(ranked, key=lambda pair: pair[0])[1] if ranked else None


def _is_inside_table(row: Row, rows: list[Row], separator: str) -> bool:
    """Whether full rows lie above it. A title may fill two cells by chance, or any number if blanks separate."""
    width = len(row.cells)
    above = [other.cells for other in rows if other.start < row.start and not other.is_comment]
    full = sum(len(cells) == width and sum(map(bool, cells)) > max(1, width // 2) for cells in above)
    return full > (width == 2 or separator == BLANKS)


def plain_layout(head: Head, has_header: bool, width: int | None = None) -> TextLayout:
    """The layout of a file of which no name is known, and so in which no title can be told from a row."""

    def fit(separator: str) -> tuple[bool, bool]:
        widths = Counter(len(row.cells) for row in head.rows[separator]).most_common(1)
        return any(size == width for size, _ in widths), any(size > 1 for size, _ in widths)

    # Beside a semicolon, commas are decimal marks. Blanks may be padding.
    separator = max(sorted(head.rows, key=lambda mark: (mark == BLANKS, mark == ",")), key=fit)
    rows = head.rows[separator]
    usual = width or usual_width(rows)
    first = next((row for row in rows if not row.is_comment or len(row.cells) == usual), None)
    return head.below(separator, first) if has_header and first else TextLayout(separator, None, first)


def usual_width(rows: list[Row]) -> int:
    widths = Counter(len(row.cells) for row in reversed([row for row in rows if not row.is_comment] or rows))
    return max(widths, key=widths.__getitem__, default=0)
