"""What the user can say about the tables. Each field is a flag of `scalegnn convert`."""

# ruff: noqa: RUF009

import io
from dataclasses import dataclass, field
from typing import Any

from lightning_scalegnn.io.tabular.records import BLANKS, COLONS


def _flag(help: str) -> Any:
    return field(default=None, metadata={"help": help})


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@dataclass(frozen=True)
class TableOptions:
    """`None` leaves a choice to the reader. A column is given by its name or its position: 1 or -1, and on."""

    source_column: str | None = _flag("The edges' column of source ids. Default: the first.")
    target_column: str | None = _flag("The edges' column of target ids. Default: the second.")
    weight_column: str | None = _flag("The edges' column that becomes `edge_weight`. Default: none.")
    edge_feature_columns: list[str] | None = _flag("The edges' columns that become `edge_attr`. Default: none.")
    pair_label_column: str | None = _flag("The pairs' column that becomes `edge_label`. Default: `label`.")
    id_column: str | None = _flag("The nodes' column of ids. Default: `id`.")
    label_columns: list[str] | None = _flag("The nodes' columns that become `y`. Default: `label`.")
    label_type: str | None = _flag("`text`: each value names a class. `number`: float targets. Default: detected.")
    missing_labels: list[str] | None = _flag("Labels that mean 'no label', as an empty cell does.")
    split_column: str | None = _flag("The nodes' column that holds train, val or test. Default: `split`.")
    feature_columns: list[str] | None = _flag("The nodes' columns that become `x`. Default: the other numeric ones.")
    categorical_columns: list[str] | None = _flag("The nodes' columns that become `categories`. Default: none.")
    time_column: str | None = _flag("The column that becomes `time` or `edge_time`, exactly. Default: none.")
    time_format: str | None = _flag("Such as `%d/%m/%Y`, `seconds` or `milliseconds`. Default: detected.")
    slot_columns: list[str] | None = _flag("The nodes' columns that hold lists of 64-bit ids. Default: none.")
    ignore_columns: list[str] | None = _flag("The nodes' columns to leave out.")
    separator: str | None = _flag("One character, `::`, `tab` or `space`. Default: detected in each file.")
    decimal: str | None = _flag("The decimal mark, `.` or `,`. Default: detected.")
    encoding: str | None = _flag("Such as `cp1252`. Default: UTF-8, or what a byte-order mark says.")
    edges_header: bool | None = _flag("Whether the edges' text files name their columns. Default: detected.")
    nodes_header: bool | None = _flag("Whether the nodes' text files name their columns. Default: they do.")

    def __post_init__(self) -> None:
        if self.label_type not in (None, "text", "number"):
            raise ValueError(f"`--label-type` is {self.label_type!r}. Pass `text` or `number`.")
        if "%Z" in (self.time_format or ""):
            raise ValueError("`--time-format` has `%Z`, but names of zones are not read. Use `%z`, for `+0100`.")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"`--decimal` is {self.decimal!r}. Pass `.` or `,`.")
        if (mark := self.delimiter) is not None and (len(mark) != 1 or not mark.isascii() or mark in '"\r\n\0'):
            raise ValueError(f"`--separator` is {mark!r}. Pass one ASCII character, `::`, `tab` or `space`.")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f"`--encoding` is {self.encoding!r}. Pass one that Python knows, like `cp1252`.") from None

    @property
    def delimiter(self) -> str | None:
        """The separator's character. A space stands for any run of blanks."""
        named = {"tab": "\t", "\\t": "\t", "space": BLANKS, "::": COLONS}
        return self.separator and named.get(self.separator.lower(), self.separator)
