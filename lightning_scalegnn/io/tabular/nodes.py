"""The table of nodes. A first pass indexes the ids and learns what the columns hold; a second reads the rows."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import torch
from torch import Tensor

from lightning_scalegnn.graph.columns import Columns
from lightning_scalegnn.io.source import Source
from lightning_scalegnn.io.tabular import layout
from lightning_scalegnn.io.tabular.batch import is_numeric, is_text, listed, shown
from lightning_scalegnn.io.tabular.categories import Categories
from lightning_scalegnn.io.tabular.cells import Numbers, count_numbers
from lightning_scalegnn.io.tabular.ids import IdIndex, id_text, names_of_ids
from lightning_scalegnn.io.tabular.labels import Labels, split_masks
from lightning_scalegnn.io.tabular.lists import id_lists
from lightning_scalegnn.io.tabular.options import TableOptions
from lightning_scalegnn.io.tabular.table import InputTable
from lightning_scalegnn.io.tabular.time_units import TimeUnits
from lightning_scalegnn.io.tabular.times import Times

_FIX = "pass the column in `--categorical-columns`, `--slot-columns` or `--ignore-columns`"


class NodeTable:
    def __init__(self, entries: list[str], options: TableOptions, scratch: Path, node_type: str | None) -> None:
        self._options, self._id_names = options, [options.id_column] if options.id_column else ["id"]
        self._id_names += [] if options.id_column else names_of_ids(node_type)
        self._table = table = InputTable("nodes", entries, options, scratch, self._layout)
        named = next((name for name in self._id_names if table.find(name)), "id")
        [self._id] = table.flagged("id_column", "1" if table.first.header is None else named)
        is_pandas = table.names == [str(column) for column in range(len(table.names))]
        if (
            table.first.separator
            and options.nodes_header is None
            and layout.is_number(table.names[self._id]) > is_pandas
        ):
            flags = "`--nodes-header` or `--no-nodes-header`"
            raise ValueError(f"{table.first.top}: {table.listed([self._id])} may be an id or a name. Pass {flags}.")
        self._lists = dict(map(self._named_list, options.slot_columns or [], table.flagged("slot_columns")))
        categorical, labels, split = map(table.flagged, ("categorical_columns", "label_columns", "split_column"))
        features = [column for column in table.flagged("feature_columns") if column not in categorical]
        self.time = [] if layout.is_position(options.time_column or "") else table.find(options.time_column)
        taken = [self._id, *table.flagged("ignore_columns"), *self._lists.values(), *self.time]
        taken += [*categorical, *features, *labels, *split]
        if options.label_columns is None:
            labels = [column for column in table.find("label") if column not in taken]
        split = split or [column for column in table.find("split") if column not in taken]
        if leaked := set(labels) & {*features, *categorical}:
            raise ValueError(f"{table.listed(leaked)} is both a label and a feature. Remove it from one of the flags.")
        others = table.others([*taken, *table.find("label"), *table.find("split")])

        self._numbers = Numbers(options.decimal, table.first.separator, may_be_missing=True)
        self._labels, self._categories = Labels(labels, options, self._numbers), Categories(categorical)
        declares_text = all(file.separator is None for file in table.files) and table.has_type(self._id, is_text)
        self.ids = IdIndex(scratch, node_type, has_table=True, is_text=declares_text)
        features += self._survey(others if options.feature_columns is None else [])
        self._roles = {"x": features, "categories": categorical, "time": self.time, "y": labels, "the split is": split}
        self._columns = Columns([], {table.names[c]: own.to_pylist() for c, own in self._categories.values.items()})
        roles = {"the ids are": [self._id]} | self._roles | {name: [column] for name, column in self._lists.items()}
        table.describe("Nodes", roles, "`--label-columns`, `--categorical-columns`")
        table.notes += [f"Nodes: {name!r} has {listed(values)}." for name, values in self._columns.categories.items()]
        if labels:
            table.notes.append(f"Nodes: `y` has {self._labels.decide(f'{table.first.path}, {table.listed(labels)}')}.")

    def source(self, units: TimeUnits) -> Source:
        source = Source(self.ids.size, self._runs(units), (), self.ids.runs(), self._labels.class_names)
        source.notes, source.columns = self._table.notes, self._columns
        source.names = {"y": [self._table.names[column] for column in self._labels.columns]}
        source.list_names, source.lists = list(self._lists), self._list_runs()
        return source

    def _named_list(self, given: str, column: int) -> tuple[str, int]:
        """The name is spelled as in the flag, so that a module does not depend on the header's letter case."""
        name = (self._table.names[column] if layout.is_position(given) else given).strip()
        if re.fullmatch(r"|x|y|pos|num_nodes|adj_t|edge_.*|.*_(mask|offsets|edge_label_index)", name):
            raise ValueError(f"{self._table.first.top}: {name!r} means something else in a batch. Rename the column.")
        return f"slot_{name}" if name.isdecimal() else name, column

    def _layout(self, head: layout.Head, names: list[str] | None) -> layout.TextLayout:
        if self._options.nodes_header is False or names:
            found = layout.find_header(head, set(names)) if names and self._options.nodes_header is not False else None
            return found or layout.plain_layout(head, has_header=False, width=len(names) if names else None)
        named = (layout.find_header(head, {name}) for name in self._id_names if not layout.is_position(name))
        return next(filter(None, named), None) or layout.plain_layout(head, has_header=True)

    def _survey(self, candidates: list[int]) -> list[int]:
        """The first pass. Returns the candidates that hold numbers, judged on all their cells."""
        table = self._table
        typed = {column for column in candidates if table.has_type(column, is_numeric)}
        counts = {c: np.zeros(2, np.int64) for c in candidates if c not in typed and table.has_type(c, is_text)}
        for batch in table.batches([self._id], self._labels.columns, self._categories.values, counts):
            self.ids.append(ids := id_text(batch, self._id))
            row = pc.index(ids, table.names[self._id]).as_py()  # Files that were joined with `cat` repeat their header.
            is_named = row >= 0 and len(batch.columns) > 1 and table.first.header
            if is_named and all(cells[row].as_py() == table.names[column] for column, cells in batch.columns.items()):
                batch.refuse(row, self._id, "repeats the header. Remove the row, or pass the parts as separate files.")
            self._labels.survey(batch)
            self._categories.survey(batch)
            for column in (column for column in counts if is_text(batch.columns[column].type)):
                counts[column] += count_numbers(batch.columns[column])
        if not self.ids.size:
            raise ValueError(f"There are no nodes in {table.first.path}. Add a row for each node.")
        if repeat := self.ids.seal():
            (second, first), value = (table.place(node, self._id) for node in repeat), shown(self.ids.text(repeat[0]))
            raise ValueError(f"{second}: the id {value} is repeated from {first}. Give each node one row.")
        return sorted(typed | {column for column, (numbers, words) in counts.items() if numbers and numbers >= words})

    def _runs(self, units: TimeUnits) -> Iterator[dict[str, Tensor]]:
        table, times = self._table, Times(self._options, units)
        features, categorical, time, labels, split = self._roles.values()
        # A spreadsheet's row of totals would pass for a node without edges.
        may_have_totals = re.fullmatch(r"(grand )?(totals?|sum):?", self.ids.text(self.ids.size - 1), re.IGNORECASE)
        sums = last = np.zeros(1)
        for batch in table.batches(*self._roles.values()) if any(self._roles.values()) else ():
            run = {"x": self._numbers.matrix(batch, features, _FIX)} if features else {}
            run |= {"categories": self._categories.read(batch)} if categorical else {}
            run |= {"time": times.read(batch, time[0])} if time else {}
            masks = split_masks(batch, split[0]) if split else {}
            run |= {"y": self._labels.read(batch, np.any(list(masks.values()), axis=0))} if labels else {}
            if features and may_have_totals:
                sums, last = sums + np.nansum(run["x"], 0, np.float64), np.nan_to_num(run["x"][-1])
            yield {name: torch.from_numpy(rows) for name, rows in (run | masks).items()}
        if ((last != 0) & np.isclose(sums, 2 * last, rtol=1e-4)).sum() * 2 >= max(1, np.count_nonzero(last)):
            where = table.place(self.ids.size - 1, self._id)
            raise ValueError(f"{where}: the last row holds the totals of the others, and is no node. Remove it.")
        units.compare_tables()
        table.report(self._numbers.rounded)
        for name, width in ((table.names[column], self._numbers.widths[column]) for column in features):
            self._columns.features.extend([name] if width == 1 else [f"{name}[{place}]" for place in range(width)])

    def _list_runs(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        start = 0
        for batch in self._table.batches(self._lists.values()) if self._lists else ():
            for name, column in self._lists.items():
                ids, rows = id_lists(batch, column)
                yield name, torch.from_numpy(ids), torch.from_numpy(start + rows)
            start += batch.size
