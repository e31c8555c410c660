"""The table of nodes. A first pass indexes the ids and learns what the columns hold; a second reads the rows."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from lightning_scalegnn.io.tabular.batch import Batch, is_numeric, is_text, shown
from lightning_scalegnn.io.tabular.cells import Numbers, count_numbers
from lightning_scalegnn.io.tabular.ids import IdIndex, id_text
from lightning_scalegnn.io.tabular.labels import Labels, split_masks
from lightning_scalegnn.io.tabular.layout import Head, Layout, find_header, folded, plain_layout, repeated_header
from lightning_scalegnn.io.tabular.lists import id_lists
from lightning_scalegnn.io.tabular.options import TableOptions
from lightning_scalegnn.io.tabular.table import Table


class NodeTable:
    def __init__(self, entries: list[str], options: TableOptions, scratch: Path, node_type: str | None = None) -> None:
        self._options, self.node_type = options, node_type
        self._id_names = [options.id_column] if options.id_column else ["id", *self.own_names]
        self._table = table = Table(entries, options, scratch, self._layout)
        if not table.files:
            raise ValueError(f"There are no nodes in {', '.join(entries)}. Pass a table with a row for each node.")
        ignored = table.columns(options.ignore_columns, "ignore-columns")
        named = next((name for name in self._id_names if table.find(name) is not None), self._id_names[0])
        default_id = "1" if table.files[0].header is None else named
        self._id = table.column(options.id_column or default_id, "id-column")
        self.list_columns = dict(map(self._list_column, options.slot_columns or []))
        self._features = table.columns(options.feature_columns, "feature-columns")
        labels = table.columns(options.label_columns, "label-columns")
        self._split = table.columns([options.split_column] if options.split_column else None, "split-column")
        taken = {self._id, *ignored, *self._features, *labels, *self._split, *self.list_columns.values()}
        if options.label_columns is None:
            labels = self._by_default("label", taken)
        self._split = self._split or self._by_default("split", taken)
        if leaked := set(labels) & set(self._features):
            raise ValueError(f"{table.listed(leaked)} is both a label and a feature. Remove it from one of the flags.")
        taken |= {*labels, *self._split, *self._by_default("label", set()), *self._by_default("split", set())}

        self._numbers = Numbers(options.decimal, table.files[0].separator)
        self.labels = Labels(labels, options, self._numbers)
        declares_text = all(file.separator is None for file in table.files) and any(map(is_text, table.types(self._id)))
        self.ids = IdIndex(scratch, declares_text)
        others = [column for column in range(len(table.names)) if column not in taken and not table.is_index(column)]
        self._features += self._survey(others if options.feature_columns is None else [])
        self._index_ids()
        self.notes = [*table.notes, *self._describe()]

    @property
    def own_names(self) -> list[str]:
        """What a column of this type's ids is likely to be called."""
        return [f"{self.node_type}{suffix}" for suffix in ("_id", "id", " id", "")] if self.node_type else []

    def _list_column(self, given: str) -> tuple[str, int]:
        """The name is spelled as in the flag, so that a module does not depend on the header's letter case."""
        column = self._table.column(given, "slot-columns")
        name = (self._table.names[column] if given.isdecimal() else given).strip()
        if re.fullmatch(r"|x|y|pos|num_nodes|adj_t|edge_.*|.*_(mask|offsets|edge_label_index)", name):
            raise ValueError(
                f"{self._table.files[0].top}: {name!r} means something else in a batch. Rename the column."
            )
        return f"slot_{name}" if name.isdecimal() else name, column

    def _layout(self, head: Head, names: list[str] | None) -> Layout:
        if self._options.nodes_header is False:
            return plain_layout(head, has_header=False, width=len(names) if names else None)
        if names:
            return repeated_header(head, names) or plain_layout(head, has_header=False, width=len(names))
        names = [name for name in folded(self._id_names) if not name.isdecimal()]
        layouts = (find_header(head, partial(_has_name, name)) for name in names)
        layout = next(filter(None, layouts), None)
        return layout or plain_layout(head, has_header=True)

    def _by_default(self, name: str, taken: set[int]) -> list[int]:
        column = self._table.find(name)
        return [] if column is None or column in taken else [column]

    def _survey(self, candidates: list[int]) -> list[int]:
        """The first pass. Returns the candidates that hold numbers, judged on all their cells."""
        types = self._table.types
        typed = {column for column in candidates if any(map(is_numeric, types(column)))}
        texts = [column for column in candidates if column not in typed and any(map(is_text, types(column)))]
        counts = {column: np.zeros(2, np.int64) for column in texts}
        for batch in self._table.batches([self._id, *self.labels.columns, *texts]):
            ids = id_text(batch, self._id)
            self._refuse_headers(batch, ids)
            self.ids.append(ids)
            self.labels.survey(batch)
            for column in texts:
                if is_text(batch.columns[column].type):
                    counts[column] += count_numbers(batch.columns[column])
        numeric = {column for column, (numbers, words) in counts.items() if numbers and numbers >= words}
        return sorted(typed | numeric)

    def _refuse_headers(self, batch: Batch, ids: pa.Array) -> None:
        """Files that were joined with `cat` repeat their header."""
        names = self._table.names
        row = pc.index(ids, names[self._id]).as_py()
        if row < 0 or len(batch.columns) == 1 or self._table.files[0].header is None:
            return
        if all(cells[row].as_py() == names[column] for column, cells in batch.columns.items()):
            batch.refuse(row, self._id, "repeats the header. Remove the row, or pass the parts as separate files.")

    def _index_ids(self) -> None:
        if not self.ids.size:
            raise ValueError(f"There are no nodes in {self._table.files[0].path}. Add a row for each node.")
        if repeat := self.ids.seal():
            second, first = (self._table.place(node, self._id) for node in repeat)
            value = shown(str(self.ids.slice(repeat[0], 1)[0].as_py()))
            raise ValueError(f"{second}: the id {value} is repeated from {first}. Give each node one row.")

    def _describe(self) -> Iterator[str]:
        table, labels, features = self._table, self.labels.columns, self._features
        dtype = "text" if is_text(self.ids.type) else self.ids.type
        yield f"Nodes: the ids are {table.listed([self._id])} ({dtype})."
        yield f"Nodes: `x` is {table.listed(features)}." if features else "Nodes: there are no features."
        if self.list_columns:
            yield f"Nodes: the lists of ids are {table.listed(self.list_columns.values())}."
        if labels:
            meaning = self.labels.decide(f"{table.files[0].path}, column {table.listed(labels)}")
            yield f"Nodes: `y` is {table.listed(labels)} ({meaning})."
        else:
            yield "Nodes: there are no labels. `--label-columns` names them."
        if self._split:
            yield f"Nodes: the masks come from {table.listed(self._split)}."
        else:
            yield "Nodes: there is no split. `--split-column` names it."
        used = {self._id, *features, *labels, *self._split, *self.list_columns.values()}
        if left_out := sorted(set(range(len(table.names))) - used):
            yield f"Nodes: left out {table.listed(left_out)}."

    def _refuse_totals(self, sums: np.ndarray, last: np.ndarray) -> None:
        """A spreadsheet's row of totals would pass for a node without edges."""
        if ((last != 0) & np.isclose(sums, 2 * last, rtol=1e-4)).sum() * 2 >= max(1, np.count_nonzero(last)):
            where = self._table.place(self.ids.size - 1, self._id)
            raise ValueError(f"{where}: the last row holds the totals of the others, and is no node. Remove it.")

    def runs(self) -> Iterator[dict[str, Tensor]]:
        last_id = str(self.ids.slice(self.ids.size - 1, 1)[0].as_py())
        may_have_totals = self._features and re.fullmatch(r"(grand )?(totals?|sum):?", last_id, re.IGNORECASE)
        sums = last = np.zeros(1)
        fix = "leave the column out with `--ignore-columns` or `--feature-columns`; for ids see `--slot-columns`"
        for batch in self._table.batches([*self._features, *self.labels.columns, *self._split] or [self._id]):
            run = {}
            if self._features:
                run["x"] = self._numbers.matrix(batch, self._features, fix)
                if may_have_totals:
                    sums, last = sums + run["x"].sum(0, np.float64), run["x"][-1]
            masks = split_masks(batch, self._split[0]) if self._split else {}
            if self.labels.columns:
                run["y"] = self.labels.read(batch, np.any(list(masks.values()), axis=0))
            if run or masks:
                yield {name: torch.from_numpy(rows) for name, rows in (run | masks).items()}
        if may_have_totals:
            self._refuse_totals(sums, last)

    def lists(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        if not self.list_columns:
            return
        start = 0
        for batch in self._table.batches(self.list_columns.values()):
            for name, column in self.list_columns.items():
                ids, rows = id_lists(batch, column)
                yield name, torch.from_numpy(ids), torch.from_numpy(start + rows)
            start += batch.size


def _has_name(name: str, cells: list[str]) -> bool:
    return name in folded(cells)
