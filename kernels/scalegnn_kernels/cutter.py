"""Cutting blocks out of a graph on a device. It takes two steps, so that the host can read many sizes at once."""

from typing import NamedTuple

import torch
from torch import Tensor

from scalegnn_kernels.csr import Csr, Pattern
from scalegnn_kernels.gpu import examples, guard
from scalegnn_kernels.jit import index_dtype
from scalegnn_kernels.selecting import row_entries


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


def _count_in_torch(indptr: Tensor, indices: Tensor, rows: Tensor, table: Tensor, base: int) -> Tensor:
    scanned, entries = row_entries(indptr, rows)
    return torch.searchsorted((table[indices[entries]] >= base).nonzero().squeeze(1), scanned)


def _write_in_torch(
    indptr: Tensor, indices: Tensor, rows: Tensor, table: Tensor, base: int, ends: Tensor, nnz: int
) -> tuple[Tensor, Tensor]:
    _, entries = row_entries(indptr, rows)
    columns = table[indices[entries]] - base
    return columns[columns >= 0], entries[columns >= 0]


_count_in_triton = guard.Guard("cut.count", _count_in_torch, examples.cut_count)
_write_in_triton = guard.Guard("cut.write", _write_in_torch, examples.cut_write)
