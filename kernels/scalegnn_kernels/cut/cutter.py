"""Cutting blocks out of a graph on a device. It takes two steps, so that the host can read many sizes at once."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels.csr import Csr, Pattern
from scalegnn_kernels.cut.reference import count_in_torch, write_in_torch
from scalegnn_kernels.gpu import examples, guard
from scalegnn_kernels.jit import index_dtype


class Cutter:
    """Its table has each chosen column's new number, plus a base that rises with every cut.

    What earlier cuts left there is below the base. So the table needs no clearing, and a cut costs nothing for the
    columns that it leaves out. One cut must finish before the next starts.
    """

    def __init__(self, graph: Csr) -> None:
        self.graph = graph
        self._table = graph.indptr.new_full((graph.num_cols,), -1, dtype=index_dtype(graph.num_cols + 1))
        self._next_base = 0

    def start(self, rows: Tensor, cols: Tensor) -> "Started":
        """For strictly ascending int64 ids on the graph's device, which are trusted."""
        graph, table = self.graph, self._table
        if self._next_base + len(cols) > torch.iinfo(table.dtype).max:
            table.fill_(-1)
            self._next_base = 0
        base, self._next_base = self._next_base, self._next_base + len(cols)
        table.index_copy_(0, cols, torch.arange(base, self._next_base, dtype=table.dtype, device=table.device))
        arguments = graph.indptr, graph.indices, rows.contiguous(), table, base
        if not (len(rows) and len(cols) and graph.nnz):
            return Started(arguments, rows.new_zeros(len(rows) + 1), len(cols))
        return Started(arguments, _count_in_triton(*arguments), len(cols))


class Started(NamedTuple):
    arguments: tuple[Tensor, Tensor, Tensor, Tensor, int]
    indptr: Tensor
    num_cols: int

    def finish(self, nnz: int) -> tuple[Pattern, Tensor]:
        """Given `indptr[-1]`: the block, and the position in the graph of each of its entries."""
        if nnz == 0:
            return Pattern(self.indptr, self.arguments[3].new_empty(0), self.num_cols), self.indptr.new_empty(0)
        indices, entries = _write_in_triton(*self.arguments, self.indptr, nnz)
        return Pattern(self.indptr, indices, self.num_cols), entries


def _count_example(indptr: Tensor, indices: Tensor, rows: Tensor, table: Tensor, base: int) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    chosen = rng.random(examples.COLUMNS) < 0.4
    numbers = np.where(chosen, chosen.cumsum() + 6, rng.integers(0, 7, examples.COLUMNS))
    return *examples.pattern(rng, indices), examples.like([0, 1, 3, 5, 6], rows), examples.like(numbers, table), 7


def _write_example(
    indptr: Tensor, indices: Tensor, rows: Tensor, table: Tensor, base: int, *_: object
) -> tuple[Any, ...]:
    arguments = indptr, indices, rows, table, base = _count_example(indptr, indices, rows, table, base)
    is_kept, bounds = (table[indices] >= base).tolist(), indptr.tolist()
    ends = np.cumsum([0, *(sum(is_kept[bounds[row] : bounds[row + 1]]) for row in rows.tolist())])
    return *arguments, examples.like(ends, indptr), int(ends[-1])


_count_in_triton = guard.Guard("cut.count", count_in_torch, _count_example)
_write_in_triton = guard.Guard("cut.write", write_in_torch, _write_example)
