"""Where a text file's edges start. Ids tell an edge from a header or a title."""

import re
from typing import NoReturn

from lightning_scalegnn.io.tabular.batch import listed
from lightning_scalegnn.io.tabular.ends import names_an_end, pair_of
from lightning_scalegnn.io.tabular.ids import IdIndex
from lightning_scalegnn.io.tabular.layout import Head, Row, TextLayout, folded, is_number, plain_layout, usual_width
from lightning_scalegnn.io.tabular.records import BLANKS


def find(head: Head, has_header: bool | None, names: list[str], ends: tuple[IdIndex, IdIndex]) -> TextLayout:
    """`names` are those that the header may have, beside the usual ones."""
    if not all(ids.has_table for ids in ends):
        return _of_edge_list(head, has_header, names)
    cells = {cell for rows in head.rows.values() for row in rows for cell in row.cells}
    ids = ends[0].known(cells) | ends[1].known(cells)

    def fit(separator: str) -> tuple[int, bool]:
        rows = head.rows[separator]
        return sum(min(2, sum(cell in ids for cell in row.cells)) for row in rows), usual_width(rows) > 1

    return _among_ids(head, max(head.rows, key=fit), has_header, names, ids)


def _of_edge_list(head: Head, has_header: bool | None, names: list[str]) -> TextLayout:
    """Where no table lists the nodes, the rows below one show what ids look like."""
    numbers = {mark: sum(all(map(is_number, [*row.cells, ""][:2])) for row in rows) for mark, rows in head.rows.items()}
    separator = max([plain_layout(head, has_header=False).separator, *numbers], key=numbers.__getitem__)
    rows, width = head.rows[separator], usual_width(head.rows[separator])
    full = [row for row in rows if not row.is_comment and len(row.cells) == width and sum(map(bool, row.cells)) > 1]
    for place, row in enumerate(full[:3] if has_header is None else ()):
        below = [other.cells[:2] for other in full[place + 1 :] if other.cells != row.cells]
        verdicts = {_is_id(row.cells, end, below) for end in (0, 1)}
        if True not in verdicts and (False in verdicts or _is_named(row, names)):
            return head.below(separator, row)
        if place == 0 and (verdicts == {True} or (verdicts == {True, None} and not any(map(is_number, row.cells[:2])))):
            break
        if row is full[:3][-1] or verdicts == {True}:
            _refuse_as_unclear(head, full[0])
    ids = {cell for row in full[bool(has_header) :] for cell in row.cells[:2]}
    return _among_ids(head, separator, has_header, names, ids)


def _is_id(cells: list[str], end: int, below: list[list[str]]) -> bool | None:
    """Whether a cell is an id or a column's name, or `None` if there is no telling."""
    cell, column = cells[end], [row[end] for row in below]
    if is_number(cell) or any(cell in row for row in below):
        return True
    if _shape(cell) in map(_shape, column):
        return True if re.search(r"\d", cell) and not pair_of(*cells[:2]) else None
    are_numbered = all(map(is_number, column)) or (len(column) >= 20 and all(re.search(r"\d", own) for own in column))
    return False if column and are_numbered else None


def _among_ids(head: Head, separator: str, has_header: bool | None, names: list[str], ids: set[str]) -> TextLayout:
    rows, width = head.rows[separator], usual_width(head.rows[separator])

    def is_edge(row: Row) -> bool:
        is_hashtag = re.fullmatch(r"[#%]\w+", row.cells[0]) and any(
            other[0] == row.cells[0][0] for other in ids if other
        )
        has_id = bool(is_hashtag) if row.is_comment else not ids.isdisjoint(row.cells)
        return row.cells[0] in ids or (len(row.cells) == width and has_id)

    def is_row(row: Row) -> bool:
        filled = [cell for cell in row.cells if cell]
        is_full = len(row.cells) == width and len(filled) > 1
        return is_edge(row) or (not row.is_comment and (is_full or all(map(is_number, filled))))

    first, edge = next(filter(is_row, rows), None), next(filter(is_edge, rows), None)
    if has_header is False:
        return TextLayout(separator, None, first)
    above = [row for row in rows if edge is None or row.start < edge.start]
    for row in above:
        if not row.is_comment and _is_named(row, names) and (len(row.cells) == width or separator != BLANKS):
            return head.below(separator, row)
    for row in (row.uncommented() for row in reversed(above) if row.is_comment and first is edge):
        if len(row.cells) == width and _is_named(row, names):
            return TextLayout(separator, row, first)
    if first is None:  # Nothing here is an edge, so any prose is to be refused.
        return TextLayout(separator, None, next((row for row in rows if not row.is_comment), None))
    is_pandas_index = first.cells[0] == "" and width > 2 and (ids.isdisjoint(first.cells) or rows[-1].cells[0] != "")
    if (is_header := has_header or is_pandas_index or _is_header(first, rows, ids, names)) is None:
        _refuse_as_unclear(head, first)
    return head.below(separator, first) if is_header else TextLayout(separator, None, first)


def _refuse_as_unclear(head: Head, row: Row) -> NoReturn:
    where, flags = f"{head.path}, line {head.line(row)}, column 1", "`--edges-header` or `--no-edges-header`"
    raise ValueError(f"{where}: {listed(row.cells)} may be a header or an edge. Pass {flags}.")


def _is_named(row: Row, names: list[str]) -> bool:
    is_given = any(cell in folded(names) and not is_number(cell) for cell in folded(row.cells))
    return is_given or sum(map(names_an_end, row.cells)) > 1


def _is_header(first: Row, rows: list[Row], ids: set[str], names: list[str]) -> bool | None:
    """Whether the first row is a header, or `None` if there is no telling."""
    if sum(cell in ids for cell in first.cells) > 1:
        return None if _is_named(first, names) and not any(map(is_number, first.cells)) else False
    if _is_named(first, names) or not ids.isdisjoint(first.cells) or any(map(is_number, first.cells[:2])):
        return _is_named(first, names)
    below = [row.cells for row in rows if row.start > first.start and len(row.cells) == len(first.cells)]
    for name, cells in zip(first.cells, zip(*below, strict=True), strict=False):
        # A word above numbers, or a name in snake case above ids that have no underscore.
        stands_out = all(re.search(r"\d", cell) for cell in cells) or ("_" in name and "_" not in "".join(cells))
        if stands_out and re.fullmatch(r"\D+\d?", name) and _shape(name) not in map(_shape, cells):
            return True
    return None


def _shape(cell: str) -> str:
    return re.sub(r"\d+", "0", re.sub(r"[^\W\d_]+", "a", cell))
