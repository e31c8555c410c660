"""What the user can say about the tables. Each field is a flag of `scalegnn convert`."""

from dataclasses import dataclass, field
from typing import Any


def _flag(help: str) -> Any:
    return field(default=None, metadata={"help": help})


@dataclass(frozen=True)
class TableOptions:
    """`None` leaves a choice to the reader. A table without a header has the columns `1`, `2` and so on."""

    source_column: str | None = _flag("The edges' column of source ids. Default: the first.")
    target_column: str | None = _flag("The edges' column of target ids. Default: the second.")
    weight_column: str | None = _flag("The edges' column that becomes `edge_weight`. Default: none.")
    edge_feature_columns: list[str] | None = _flag("The edges' columns that become `edge_attr`. Default: none.")
    id_column: str | None = _flag("The nodes' column of ids. Default: `id`.")
    label_columns: list[str] | None = _flag("The nodes' columns that become `y`. Default: `label`.")
    label_type: str | None = _flag("`class`, or `number` for float targets. Default: classes, unless fractional.")
    split_column: str | None = _flag("The nodes' column that holds train, val or test. Default: `split`.")
    feature_columns: list[str] | None = _flag("The nodes' columns that become `x`. Default: the other numeric ones.")
    ignore_columns: list[str] | None = _flag("The nodes' columns to leave out.")
    separator: str | None = _flag("One character, `tab` or `space`. Default: detected in each file.")
    decimal: str | None = _flag("The decimal mark, `.` or `,`. Default: detected.")
    encoding: str | None = _flag("Such as `cp1252`. Default: UTF-8, or what a byte-order mark says.")
    edges_header: bool | None = _flag("Whether the edges' text files name their columns. Default: detected.")
    nodes_header: bool | None = _flag("Whether the nodes' text files name their columns. Default: they do.")
