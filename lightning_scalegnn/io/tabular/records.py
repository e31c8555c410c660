"""Text as rows of cells.

PyArrow parses a chunk that is regular. `split_record` defines the format: it reads any other chunk, and finds lines.
"""

import functools
import re

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

MAX_FIELD = 2**20
MAX_COLUMNS = 100_000
BLANKS = " "  # as a separator: any run of spaces and tabs
PADDING = " \t\xa0"


class BadQuote(Exception):
    """A quoted cell that starts at `offset` in the text, and has no end or goes on after it."""

    def __init__(self, column: int, offset: int, is_open: bool) -> None:
        self.column, self.offset, self.is_open = column, offset, is_open


def split_line(line: str, separator: str) -> list[str]:
    """The cells of a line, with no regard to quotes."""
    if separator == BLANKS:
        return re.split(r"[ \t]+", line.strip(PADDING), maxsplit=MAX_COLUMNS)
    return [cell.strip(PADDING) for cell in line.split(separator, MAX_COLUMNS)]


def split_record(text: str, start: int, separator: str) -> tuple[list[str], int]:
    """The cells of the row at `start`, and where the next row starts. Only quotes keep a cell's padding."""
    end = text.index("\n", start)
    if text.find('"', start, end) < 0:
        return split_line(text[start:end], separator), end + 1
    cells: list[str] = []
    while len(cells) <= MAX_COLUMNS:
        cell = _cell_pattern(separator).match(text, start)
        if cell is None:
            raise BadQuote(len(cells), start, is_open=not re.compile(r'[^"]*"(?:[^"]++|"")*+"').match(text, start))
        cells.append(cell[2].strip(PADDING) if cell[1] is None else cell[1].replace('""', '"'))
        start = cell.end()
        if cell[0].endswith("\n"):
            break
    return cells, start


@functools.cache
def _cell_pattern(separator: str) -> re.Pattern[str]:
    if separator == BLANKS:
        return re.compile(r'[ \t]*+(?:"((?:[^"]++|"")*+)"|(?!")([^ \t\n]*+))(?:[ \t]*+\n|[ \t])')
    mark, pad = re.escape(separator), f"[{PADDING.replace(separator, '')}]*+"
    return re.compile(rf'{pad}(?:"((?:[^"]++|"")*+)"{pad}|(?!")([^{mark}\n]*+))[{mark}\n]')


def parse_regular(text: str, separator: str, width: int) -> list[pa.Array] | None:
    """The columns of the rows that are not blank, unless PyArrow might read them otherwise than `split_record`."""
    has_quotes = '"' in text
    if separator == BLANKS:
        text = text.replace("\t", " ")
        while "  " in text and not has_quotes:
            text = text.replace("  ", " ")
        if has_quotes or "\xa0" in text:
            return None
        text = text.replace(" \n", "\n").replace("\n ", "\n").lstrip(" ")
    if text.startswith("\ufeff") or (has_quotes and not _has_plain_quotes(text, separator)):
        return None
    content, names = text.encode(), [str(column) for column in range(width)]
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(content),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(content) + 1),
            pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=has_quotes),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    columns = [column.combine_chunks() for column in table.columns]
    if any(pad in text for pad in PADDING.replace(separator, "")):
        columns = [pc.utf8_trim(column, PADDING) for column in columns]
    lengths = [pc.binary_length(column).to_numpy() for column in columns]
    if max(length.max(initial=0) for length in lengths) > MAX_FIELD:
        return None
    if lengths[0].all():
        return columns
    is_filled = pa.array(sum(lengths) > 0)
    return [column.filter(is_filled) for column in columns]


def _has_plain_quotes(text: str, separator: str) -> bool:
    """PyArrow lets a stray quote swallow the rows up to the next one, and does not say which cells were quoted."""
    mark = rf"\x{ord(separator):02x}"
    edge = rf'(?:[^"{PADDING}]|"")'
    cell = rf'(?:"(?:{edge}(?:(?:[^"]|"")*{edge})?)?"|[^"{mark}\n]*)'
    return pc.match_substring_regex(pa.scalar(text), rf"\A(?:{cell}[{mark}\n])*\z").as_py()
