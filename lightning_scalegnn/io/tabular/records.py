"""Text as columns. PyArrow parses it, once the padding that it cannot read has been removed."""

import csv
import functools
import re

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

BLANKS = " "  # as a separator: any run of spaces and tabs
COLONS = "\x1f"  # stands for `::`, since PyArrow takes one character
PADDING = " \t\xa0"


def marked(text: str, separator: str | None) -> str:
    """Of the same length, so that positions stay."""
    return text.replace("::", f"{COLONS} ") if separator == COLONS else text


@functools.cache
def _cell(separator: str) -> re.Pattern[str]:
    """Its groups are the cell with its quotes, and the line feed if it is the row's last."""
    quoted = r'"(?:[^"]++|"")*+"'
    if separator == BLANKS:
        return re.compile(rf'[ \t]*+({quoted}|(?!")[^ \t\n]*+)(?:[ \t]*+(\n)|[ \t])')
    mark, pad = re.escape(separator), PADDING.replace(separator, "")
    return re.compile(rf'[{pad}]*+({quoted}|(?!")(?:[^{mark}\n]*[^{mark}\n{pad}])?)[{pad}]*+(?:(\n)|{mark})')


def row_end(text: str, start: int, separator: str) -> tuple[int, int | None]:
    """Where the next row starts. Or else a quote that is not closed at its cell's end, and its column."""
    end, column = text.index("\n", start) + 1, 0
    if text.find('"', start, end) < 0:
        return end, None
    while cell := _cell(separator).match(text, start):
        start, column = cell.end(), column + 1
        if cell[2]:
            return start, None
    return start, column


def _unpadded(rows: str, separator: str) -> str:
    return _cell(separator).sub(lambda cell: cell[1].strip("\xa0") + (cell[2] or separator), rows)


def cells_of(row: str, separator: str) -> list[str]:
    """For the rows around a table, whose widths differ."""
    csv.field_size_limit(max(csv.field_size_limit(), len(row)))
    return next(csv.reader([_unpadded(row, separator)], delimiter=separator)) or [""]


def whole_rows(text: str, separator: str) -> tuple[str, int, bool]:
    """The rows before any open quote as PyArrow reads them, their end in `text`, and whether cells are still padded."""
    if '"' in text and (separator == BLANKS or not _has_plain_quotes(text, separator)):
        end = 0
        while end < len(text) and (found := row_end(text, end, separator))[1] is None:
            end = found[0]
        return _unpadded(text[:end], separator), end, False
    rows = text
    if separator == BLANKS:
        rows = rows.replace("\t", " ")
        while "  " in rows:
            rows = rows.replace("  ", " ")
        rows = rows.replace(" \n", "\n").replace("\n ", "\n").lstrip(" ")
    return rows, len(text), any(pad in rows for pad in PADDING.replace(separator, ""))


def _has_plain_quotes(text: str, separator: str) -> bool:
    """PyArrow lets a stray quote swallow the rows up to the next one, and does not say which cells were quoted."""
    mark, pad = rf"\x{ord(separator):02x}", PADDING.replace(separator, "")
    edge = rf'(?:[^"{pad}]|"")'
    cell = rf'(?:"(?:{edge}(?:(?:[^"]|"")*{edge})?)?"|[^"{mark}\n]*)'
    return pc.match_substring_regex(pa.scalar(text), rf"\A(?:{cell}[{mark}\n])*\z").as_py()


def parse(rows: str, separator: str, width: int, is_padded: bool) -> list[pa.Array]:
    """The columns of the rows that are not blank. A row of another width raises `ArrowInvalid`."""

    def of_other_width(row: pyarrow.csv.InvalidRow) -> str:
        return "error" if any(cells_of(f"{row.text}\n", separator)) else "skip"

    content, names = f"\n{rows}".encode(), [str(column) for column in range(width)]  # At the start, U+FEFF is dropped.
    table = pyarrow.csv.read_csv(
        pa.py_buffer(content),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(content) + 1),
        pyarrow.csv.ParseOptions(
            delimiter=separator, newlines_in_values='"' in rows, invalid_row_handler=of_other_width
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    )
    columns = [column.combine_chunks() for column in table.columns]
    if is_padded:
        columns = [pc.utf8_trim(column, PADDING.replace(separator, "")) for column in columns]
    if pc.binary_length(columns[0]).to_numpy().all():
        return columns
    is_filled = pa.array(sum(pc.binary_length(column).to_numpy() for column in columns) > 0)
    return [column.filter(is_filled) for column in columns]
