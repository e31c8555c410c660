"""A table of edges or of pairs to predict. It is read once, or twice where no table lists the nodes."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from lightning_scalegnn.io.tabular import edge_layout, layout
from lightning_scalegnn.io.tabular.batch import Batch, is_numeric, is_text
from lightning_scalegnn.io.tabular.cells import MISSING, Numbers, matches
from lightning_scalegnn.io.tabular.ends import are_of_two_types, find_ends
from lightning_scalegnn.io.tabular.ids import IdIndex, id_text, names_of_ids
from lightning_scalegnn.io.tabular.options import TableOptions, flag_of
from lightning_scalegnn.io.tabular.table import InputTable
from lightning_scalegnn.io.tabular.time_units import TimeUnits
from lightning_scalegnn.io.tabular.times import Times

# Missing values, comments, psql's footer, NetworkX's attributes, and integers that became floats
_NO_ID = rf"{MISSING}|{layout.SPREADSHEET_ERROR}|[#%](\s.*)?|\(\d+( rows?\))?|.* \{{.*|-?\d+\.0|\d[.,]\d+e\+\d+"
_TIME_NAME = re.compile(r"(.*[_ ])?(t|ts|time|timestamp|date|datetime)|.*ed_(at|on)", re.IGNORECASE)
_OPTIONS = {"edge_attr": "edge_feature_columns", "edge_weight": "weight_column", "edge_label": "pair_label_column"}


class EdgeTable:
    """`ends` are the sources' and the targets' ids. With a `split`, the rows are pairs, and may have a label."""

    def __init__(
        self, entries: list[str], options: TableOptions, scratch: Path, ends: tuple[IdIndex, IdIndex], split: str | None
    ) -> None:
        self._options, self._ids, self._split = options, ends, split
        self._has_header = True  # as a first file in Parquet has
        self.table = table = InputTable("edges", entries, options, scratch, self._layout)
        self._numbers = Numbers(options.decimal, table.first.separator)
        self._values = {name: columns for name, columns in self._value_columns().items() if columns}
        self.time, self._time_name = table.find(options.time_column), "edge_label_time" if split else "edge_time"
        self.names = {name: [table.names[column] for column in own] for name, own in self._values.items()}
        self._ends, title = self._find_ends(), f"Pairs ({split})" if split else "Edges"
        if table.first.header is not None:
            self.names["ends"] = layout.folded([table.names[end] for end in self._ends])
        else:
            table.notes.append(f"{title}: there is no header, so the first row counts and the columns are numbered.")
        roles = {"the source and the target are": self._ends, **self._values, self._time_name: self.time}
        table.describe(
            title, roles, "`--pair-label-column`" if split else "`--weight-column`, `--edge-feature-columns`"
        )

    def require_times(self) -> None:
        """Without its times, a table of events would show every seed the future."""
        table, wanted = self.table, self._options.time_column
        if wanted is None or self.time:
            return
        unused = table.others([*self._ends, *(column for own in self._values.values() for column in own)])
        if found := [column for column in unused if _TIME_NAME.fullmatch(table.names[column].strip())]:
            raise ValueError(
                f"{table.first.path} has no column {wanted!r} for `--time-column`, but {table.listed(found[:1])} seems "
                f"to hold its times. Rename that to {wanted!r}, or in a typed graph pass `--time-column TYPE=NAME` for "
                "each type that has times."
            )

    def _value_columns(self) -> dict[str, list[int]]:
        if self._split:
            return {"edge_label": self.table.flagged("pair_label_column") or self.table.find("label")}
        return {name: self.table.flagged(_OPTIONS[name]) for name in ("edge_attr", "edge_weight")}

    def _layout(self, head: layout.Head, names: list[str] | None) -> layout.TextLayout:
        options, has_header = self._options, self._options.edges_header
        given = [options.source_column, options.target_column, options.weight_column, options.time_column]
        given += [
            *(options.edge_feature_columns or []),
            *(name for ids in self._ids for name in names_of_ids(ids.node_type)),
        ]
        if names and self._has_header:
            if found := layout.find_header(head, set(names)):
                return found
            given, has_header = [], None
        found = edge_layout.find(head, has_header, list(filter(None, given)), self._ids)
        self._has_header = found.header is not None if names is None else self._has_header
        return found

    def _find_ends(self) -> list[int]:
        table, is_of_one_type, given = self.table, self._ids[0] is self._ids[1], []
        for ids, option in zip(self._ids, ("source_column", "target_column"), strict=True):
            # By position, integer ids of two types could be swapped unnoticed.
            own = (column for name in names_of_ids(ids.node_type) if not is_of_one_type for column in table.find(name))
            given.append(next(iter(table.flagged(option) or own), None))
        free = table.others([*given, *self.time, *(column for own in self._values.values() for column in own)])
        batch = next(table.batches(free), None) if len(free) > 2 and all(ids.has_table for ids in self._ids) else None
        unlikely = [column for column in free[2:] if batch and not self._has_ids(batch.columns[column][:100])]
        found = find_ends({column: table.names[column] for column in free}, given, unlikely)
        if len(set(found)) < 2:
            raise ValueError(
                f"{table.first.path}: there is no telling which of {table.listed(range(len(table.names)))} hold the "
                "edges' sources and targets. Pass `--source-column` and `--target-column`, or `--separator`."
            )
        may_mix = is_of_one_type and not self._ids[0].has_table and given == [None, None]
        is_konect = any(line.startswith("% bip") for line in table.first.skipped)
        if may_mix and (is_konect or are_of_two_types(*(table.names[end] for end in found))):
            raise ValueError(
                f"{table.first.path}: {table.listed(found)} seem to be two types of nodes, whose ids would be mixed. "
                "Write `--edges user,rates,item=FILE`, or pass `--source-column` if they are of one type."
            )
        return found

    def _has_ids(self, cells: pa.Array) -> bool:
        words = {str(cell).removesuffix(".0") for cell in cells if is_text(cells.type) or is_numeric(cells.type)}
        return any(ids.known(words) for ids in self._ids)

    def collect_ids(self) -> None:
        """Number the nodes that have no table as they first occur, row by row."""
        growing = dict.fromkeys(ids for ids in self._ids if not ids.has_table)
        for batch in self.table.batches(self._ends) if growing else ():
            for ids in growing:
                rows, new = zip(*(self._new_ids(batch, end) for end in (0, 1) if self._ids[end] is ids), strict=True)
                ids.add_new(pa.concat_arrays(new).take(np.concatenate(rows).argsort(kind="stable")))

    def _new_ids(self, batch: Batch, end: int) -> tuple[np.ndarray, pa.Array]:
        column, rows = self._ends[end], np.flatnonzero(self._find(batch, end) < 0)
        ids, name = id_text(batch, column).take(rows), self.table.names[column]
        is_header = np.asarray(pc.equal(ids, name)) & (self._has_header and not name.isdecimal())
        if (is_bad := is_header | matches(ids, _NO_ID)).any():
            problem = "looks like no id. Correct or remove the row, or list the nodes in a table for `--nodes`."
            batch.refuse(int(rows[is_bad.argmax()]), column, problem)
        return rows, ids

    def _find(self, batch: Batch, end: int) -> np.ndarray:
        return self._ids[end].find(id_text(batch, self._ends[end]))

    def runs(self, units: TimeUnits) -> Iterator[dict[str, Tensor]]:
        times = Times(self._options, units)
        for batch in self.table.batches(self._ends, self.time, *self._values.values()):
            run = {"edge_index": np.stack([self._find(batch, 0), self._find(batch, 1)])}
            if run["edge_index"].min(initial=0) < 0:
                row, end = np.argwhere(run["edge_index"].T < 0)[0]
                of_type = f" of the type {node_type!r}" if (node_type := self._ids[end].node_type) else ""
                fix = f"Add that node, remove the {'pair' if self._split else 'edge'}, or spell the id as it does."
                batch.refuse(int(row), self._ends[end], f"is not the id of a node{of_type}. {fix}")
            for name, columns in self._values.items():
                values = self._numbers.matrix(batch, columns, fix := f"change `{flag_of(_OPTIONS[name])}`")
                if name != "edge_attr" and values.shape[1] != 1:
                    batch.refuse(0, columns[0], f"is not one number. Split the column, or {fix}.")
                run[name] = values if name == "edge_attr" else values[:, 0]
            run |= {self._time_name: times.read(batch, self.time[0])} if self.time else {}
            yield {name: torch.from_numpy(rows) for name, rows in run.items()}
        units.compare_tables()
        self.table.report(self._numbers.rounded)
