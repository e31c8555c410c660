"""Where a text file's table starts, what separates its cells, and whether it has a header."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lightning_scalegnn.io.tabular.batch import listed
from lightning_scalegnn.io.tabular.records import BLANKS, BadQuote, split_line, split_record

SEPARATORS = ["\t", ",", ";", "|", BLANKS]
SAMPLE_ROWS = 100

_SUFFIX = r"([ _.-]?(node|vertex))?([ _.-]?(id|idx|index|name))?"
SOURCE = re.compile(rf"(source|src|from|start|origin|sender|citing){_SUFFIX}", re.IGNORECASE)
TARGET = re.compile(rf"(target|tgt|dst|dest|destination|to|end|receiver|cited){_SUFFIX}", re.IGNORECASE)
_END = re.compile(r"[uvij]|head|tail|row|col|(node|vertex|id)[ _.-]?(id)?[ _.-]?[012ab]", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?[\d.,]*\d[\d.,]*(e[-+]?\d+)?", re.IGNORECASE)


class Row(NamedTuple):
    start: int
    end: int
    cells: list[str]

    @property
    def is_comment(self) -> bool:
        return self.cells[0].startswith(("#", "%"))

    def uncommented(self) -> "Row":
        """NumPy and SNAP write the header as a comment."""
        first = self.cells[0].lstrip("#% \t")
        return self._replace(cells=[first, *self.cells[1:]] if first else self.cells[1:])


@dataclass
class Layout:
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
    def of(cls, path: Path, text: str, separator: str | None) -> "Head":
        hint = re.match(r'"?sep=(.)"?[,;\t ]*\n', text, re.IGNORECASE)  # Excel's
        known = separator or (hint and hint[1].isascii() and hint[1])
        start = hint.end() if hint else 0
        return cls(path, text, {mark: _sample(text, start, mark) for mark in ([known] if known else SEPARATORS)})

    def line(self, row: Row) -> int:
        return 1 + self.text.count("\n", 0, row.start)

    def below(self, separator: str, header: Row) -> Layout:
        return Layout(separator, header, next((row for row in self.rows[separator] if row.start > header.start), None))


def _sample(text: str, start: int, separator: str) -> list[Row]:
    rows: list[Row] = []
    plain = cells_seen = 0
    while start < len(text) and plain < SAMPLE_ROWS and (plain < 3 or cells_seen < 100_000):
        try:
            cells, end = split_record(text, start, separator)
        except BadQuote:  # harmless in a title, and reported later in a row
            end = text.index("\n", start) + 1
            cells = split_line(text[start : end - 1], separator)
        if any(cells):
            rows.append(Row(start, end, cells))
            plain += not rows[-1].is_comment or len(rows) > 10 * SAMPLE_ROWS
            cells_seen += len(cells)
        start = end
    return rows


def folded(names: list[str]) -> list[str]:
    return [name.strip().casefold() for name in names]


def find_header(head: Head, is_header: Callable[[list[str]], bool]) -> Layout | None:
    """The layout under a row that `is_header` accepts. It prefers a row that is as wide as the next."""
    ranked = []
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


def repeated_header(head: Head, names: list[str]) -> Layout | None:
    """A later file's layout, if it has a header with most of the first file's names."""
    known = set(folded(names)) - {""}
    return find_header(head, lambda cells: 2 * len(known.intersection(folded(cells))) > len(known))


def plain_layout(head: Head, has_header: bool, width: int | None = None) -> Layout:
    """The layout of a file of which no name is known, and so in which no title can be told from a row."""

    def fit(separator: str) -> tuple[bool, bool]:
        widths = Counter(len(row.cells) for row in head.rows[separator]).most_common(1)
        return any(size == width for size, _ in widths), any(size > 1 for size, _ in widths)

    # Beside a semicolon, commas are decimal marks. Blanks may be padding.
    separator = max(sorted(head.rows, key=lambda mark: (mark == BLANKS, mark == ",")), key=fit)
    rows = head.rows[separator]
    usual = width or _usual_width(rows)
    first = next((row for row in rows if not row.is_comment or len(row.cells) == usual), None)
    return head.below(separator, first) if has_header and first else Layout(separator, None, first)


def _usual_width(rows: list[Row]) -> int:
    widths = Counter(len(row.cells) for row in reversed([row for row in rows if not row.is_comment] or rows))
    return max(widths, key=widths.__getitem__, default=0)


def edges_layout(
    head: Head, has_header: bool | None, names: list[str], known: Callable[[set[str]], set[str]]
) -> Layout:
    """The nodes' ids tell an edge from a header or a title.

    Args:
        names: Names that the header may have, beside the usual ones.
        known: Those of some cells that are ids of nodes.
    """
    ids = known({cell for rows in head.rows.values() for row in rows for cell in row.cells})

    def fit(separator: str) -> tuple[int, bool]:
        rows = head.rows[separator]
        return sum(min(2, sum(cell in ids for cell in row.cells)) for row in rows), _usual_width(rows) > 1

    def is_named(row: Row) -> bool:
        ends = [cell for cell in row.cells if any(name.fullmatch(cell) for name in (SOURCE, TARGET, _END))]
        return len(ends) > 1 or any(cell in folded(names) for cell in folded(row.cells) if not cell.isdigit())

    separator = max(head.rows, key=fit)
    rows = head.rows[separator]
    width = _usual_width(rows)

    def is_edge(row: Row) -> bool:
        if row.is_comment:  # hashtags make good ids
            return row.cells[0] in ids or (len(row.cells) == width and _is_hashtag(row.cells[0], ids))
        return row.cells[0] in ids or (len(row.cells) == width and not ids.isdisjoint(row.cells))

    def is_row(row: Row) -> bool:
        filled = [cell for cell in row.cells if cell]
        is_full = len(row.cells) == width and len(filled) > 1
        return is_edge(row) or (not row.is_comment and (is_full or all(map(_NUMBER.fullmatch, filled))))

    first = next((row for row in rows if is_row(row)), None)
    if has_header is False:
        return Layout(separator, None, first)
    edge = next((row for row in rows if is_edge(row)), None)
    above = [row for row in rows if edge is None or row.start < edge.start]
    for row in above:
        if not row.is_comment and is_named(row) and (len(row.cells) == width or separator != BLANKS):
            return head.below(separator, row)
    if first is edge:
        for row in reversed(above):
            if row.is_comment and len(row.uncommented().cells) == width and is_named(row.uncommented()):
                return Layout(separator, row.uncommented(), first)
    if first is None:
        prose = next((row for row in rows if not row.is_comment), None)
        return Layout(separator, None, prose)  # to be refused, if there is any: nothing here is an edge
    if has_header or (first.cells[0] == "" and width > 2):  # pandas leaves its index unnamed
        return head.below(separator, first)
    is_header = _is_header(first, rows, ids, is_named(first))
    if is_header is None:
        raise ValueError(
            f"{head.path}, line {head.line(first)}, column 1: {listed(first.cells)} may be a header or an edge"
            f"{'' if first is edge else ' between unknown ids'}. Pass `--edges-header` or `--no-edges-header`."
        )
    return head.below(separator, first) if is_header else Layout(separator, None, first)


def _is_hashtag(cell: str, ids: set[str]) -> bool:
    return re.fullmatch(r"[#%]\w+", cell) is not None and any(other.startswith(cell[0]) for other in ids)


def _is_header(first: Row, rows: list[Row], ids: set[str], is_named: bool) -> bool | None:
    """Whether the first row is a header, or `None` if there is no telling."""
    if sum(cell in ids for cell in first.cells) > 1:
        return None if is_named and not any(map(_NUMBER.fullmatch, first.cells)) else False
    if is_named:
        return True
    if not ids.isdisjoint(first.cells) or any(map(_NUMBER.fullmatch, first.cells[:2])):
        return False
    below = [row.cells for row in rows if row.start > first.start and len(row.cells) == len(first.cells)]
    for name, cells in zip(first.cells, zip(*below, strict=True), strict=False):
        # A word above numbers, or a name in snake case above ids that have no underscore.
        is_numbered = all(re.search(r"\d", cell) for cell in cells)
        stands_out = is_numbered or ("_" in name and "_" not in "".join(cells))
        if stands_out and re.fullmatch(r"\D+\d?", name) and _shape(name) not in map(_shape, cells):
            return True
    return None


def _shape(cell: str) -> str:
    return re.sub(r"\d+", "0", re.sub(r"[^\W\d_]+", "a", cell))
