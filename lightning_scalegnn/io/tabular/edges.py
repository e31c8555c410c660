"""A table of edges or of pairs to predict, read once."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lightning_scalegnn.io.tabular.batch import Batch
from lightning_scalegnn.io.tabular.cells import Numbers
from lightning_scalegnn.io.tabular.ids import id_text
from lightning_scalegnn.io.tabular.layout import SOURCE, TARGET, Head, Layout, edges_layout, repeated_header
from lightning_scalegnn.io.tabular.nodes import NodeTable
from lightning_scalegnn.io.tabular.options import TableOptions
from lightning_scalegnn.io.tabular.table import Table


class EdgeTable:
    """`ends` are the sources' and the targets' tables. With a `split`, the rows are pairs, and may have a label."""

    def __init__(
        self,
        entries: list[str],
        options: TableOptions,
        scratch: Path,
        ends: tuple[NodeTable, NodeTable],
        split: str | None = None,
    ) -> None:
        if split:
            options = dataclasses.replace(options, weight_column=None, edge_feature_columns=None)
        self._options, self._nodes, self._split = options, ends, split
        self._has_header = True  # as a first file in Parquet has
        self._table = table = Table(entries, options, scratch, self._layout)
        sizes = [file.num_rows for file in table.files]
        self.size = None if None in sizes else sum(size or 0 for size in sizes)
        if not table.files:
            raise ValueError(
                f"There is no table in {', '.join(entries)}. For a graph without edges, write only `source,target`."
            )
        self._weight = table.columns([options.weight_column] if options.weight_column else None, "weight-column")
        self._features = table.columns(options.edge_feature_columns, "edge-feature-columns")
        self._label = []
        if split and (options.pair_label_column or table.find("label") is not None):
            self._label = [table.column(options.pair_label_column or "label", "pair-label-column")]
        self._ends = self._find_ends()
        self.notes = [*table.notes, *self._describe()]

    def _layout(self, head: Head, names: list[str] | None) -> Layout:
        options = self._options
        if names and self._has_header:
            if layout := repeated_header(head, names):
                return layout
            return edges_layout(head, None, [], self._known)
        flagged = [options.source_column, options.target_column, options.weight_column]
        given = [name for name in [*flagged, *(options.edge_feature_columns or [])] if name]
        given += [name for nodes in self._nodes for name in nodes.own_names]
        layout = edges_layout(head, options.edges_header, given, self._known)
        if names is None:
            self._has_header = layout.header is not None
        return layout

    def _known(self, cells: set[str]) -> set[str]:
        return self._nodes[0].ids.known(cells) | self._nodes[1].ids.known(cells)

    def _find_ends(self) -> list[int]:
        table, options = self._table, self._options
        source = table.column(options.source_column, "source-column") if options.source_column else None
        target = table.column(options.target_column, "target-column") if options.target_column else None
        if self._nodes[0] is not self._nodes[1]:  # By position, integer ids of two types could be swapped unnoticed.
            own = [table.find_first(nodes.own_names) for nodes in self._nodes]
            source = own[0] if source is None else source
            target = own[1] if target is None else target
        taken = {source, target, *self._weight, *self._features, *self._label}
        free = [column for column in range(len(table.names)) if column not in taken and not table.is_index(column)]

        def named(pattern: re.Pattern[str]) -> int | None:
            # Further right, `from` and `end` are as likely to be dates.
            sure = [c for c in free if re.match("source|src|target|tgt|dst|dest", table.names[c], re.IGNORECASE)]
            return next((column for column in free[:2] + sure if pattern.fullmatch(table.names[column])), None)

        ends = [named(SOURCE) if source is None else source, named(TARGET) if target is None else target]
        if None in ends:  # a lone `source` further right says where the row came from
            ends = [end if end in (source, target, *free[:2]) else None for end in ends]
        rest = (column for column in free if column not in ends)
        found = [next(rest, -1) if end is None else end for end in ends]
        if -1 in found or found[0] == found[1]:
            raise ValueError(
                f"{table.files[0].path}: edges need a column of sources and another of targets, but the columns are "
                f"{table.listed(range(len(table.names)))}. Pass `--separator`, `--source-column` or `--target-column`."
            )
        return found

    def _describe(self) -> Iterator[str]:
        table, title = self._table, f"Pairs ({self._split})" if self._split else "Edges"
        if table.files[0].header is None:
            row = "a pair" if self._split else "an edge"
            yield f"{title}: there is no header, so the first row is {row} and the columns are numbered."
        yield f"{title}: from {table.listed(self._ends[:1])} to {table.listed(self._ends[1:])}."
        for name, columns in ("edge_weight", self._weight), ("edge_attr", self._features), ("edge_label", self._label):
            if columns:
                yield f"{title}: `{name}` is {table.listed(columns)}."
        if left_out := sorted(set(range(len(table.names))) - set(self._used)):
            flags = "`--pair-label-column`" if self._split else "`--weight-column` and `--edge-feature-columns`"
            yield f"{title}: left out {table.listed(left_out)}. See {flags}."

    @property
    def _used(self) -> list[int]:
        return [*self._ends, *self._weight, *self._features, *self._label]

    def runs(self) -> Iterator[dict[str, Tensor]]:
        numbers = Numbers(self._options.decimal, self._table.files[0].separator)
        for batch in self._table.batches(self._used):
            run = {"edge_index": self._edge_index(batch)}
            if self._features:
                run["edge_attr"] = numbers.matrix(batch, self._features, "pass other `--edge-feature-columns`")
            if self._weight:
                weights = numbers.matrix(batch, self._weight, "pass another `--weight-column`")
                if weights.shape[1] != 1:
                    batch.refuse(0, self._weight[0], "is not one weight. Pass the column in `--edge-feature-columns`.")
                run["edge_weight"] = weights[:, 0]
            if self._label:
                labels = numbers.matrix(batch, self._label, "pass another `--pair-label-column`")
                if labels.shape[1] != 1:
                    batch.refuse(0, self._label[0], "is not one label. Pass another `--pair-label-column`.")
                run["edge_label"] = labels[:, 0]
            yield {name: torch.from_numpy(rows) for name, rows in run.items()}

    def _edge_index(self, batch: Batch) -> np.ndarray:
        edge_index = np.stack(
            [nodes.ids.find(id_text(batch, column)) for nodes, column in zip(self._nodes, self._ends, strict=True)]
        )
        if edge_index.min(initial=0) < 0:
            row, end = np.argwhere(edge_index.T < 0)[0]
            of_type = f" of the type {node_type!r}" if (node_type := self._nodes[end].node_type) else ""
            problem = (
                f"is not the id of a node{of_type}. Add that node, remove the {'pair' if self._split else 'edge'}, or "
                "spell the id exactly as it does."
            )
            batch.refuse(int(row), self._ends[end], problem)
        return edge_index
