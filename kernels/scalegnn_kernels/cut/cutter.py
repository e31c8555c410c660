"""Cutting blocks out of a graph on a device. It takes two steps, so that the host can read many sizes at once."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels.csr import Csr, Pattern
from scalegnn_kernels.cut.reference import count_in_torch, split_in_torch, write_in_torch
from scalegnn_kernels.gpu import examples, guard
from scalegnn_kernels.jit import index_dtype

_PIECE = 8192  # entries. Several programs share a longer row.
_RUN = 1 << 22  # rows, that are measured at once
_EXAMPLE_ROWS = (0, 1, 3, 5, 6)


class Cutter:
    """Its table has each chosen column's new number, plus a base that rises with every cut.

    What earlier cuts left there is below the base. So the table needs no clearing, and a cut costs nothing for the
    columns that it leaves out. One cut must finish before the next starts.
    """

    def __init__(self, graph: Csr) -> None:
        self.graph = graph
        self._table = graph.indptr.new_full((graph.num_cols,), -1, dtype=index_dtype(graph.num_cols + 1))
        self._next_base = 0
        self._further_pieces = _count_further_pieces(graph.indptr)

    def start(self, rows: Tensor, cols: Tensor) -> "Started":
        """For strictly ascending int64 ids on the graph's device, which are trusted."""
        graph, table = self.graph, self._table
        if self._next_base + len(cols) > torch.iinfo(table.dtype).max:
            table.fill_(-1)
            self._next_base = 0
        base, self._next_base = self._next_base, self._next_base + len(cols)
        indptr = graph.indptr
        rows = rows.contiguous()
        if not (len(rows) and len(cols) and graph.nnz):
            none = rows.new_zeros(len(rows) + 1)
            return Started((indptr, graph.indices, rows, table, base, none), none, len(cols))
        firsts = None
        if self._further_pieces:
            indptr, rows, firsts = _split_in_triton(indptr, rows, _PIECE, len(rows) + self._further_pieces)
        arguments = indptr, graph.indices, rows, table, base
        ends = _count_in_triton(*arguments, cols.contiguous())
        return Started((*arguments, ends), ends if firsts is None else ends.index_select(0, firsts), len(cols))


class Started(NamedTuple):
    """A cut whose entries have been counted."""

    arguments: tuple[Tensor, Tensor, Tensor, Tensor, int, Tensor]
    indptr: Tensor
    num_cols: int

    def finish(self, nnz: int) -> tuple[Pattern, Tensor]:
        """Given `indptr[-1]`: the block, and the position in the graph of each of its entries."""
        if nnz == 0:
            return Pattern(self.indptr, self.arguments[3].new_empty(0), self.num_cols), self.indptr.new_empty(0)
        indices, entries = _write_in_triton(*self.arguments, nnz)
        return Pattern(self.indptr, indices, self.num_cols), entries


def _count_further_pieces(indptr: Tensor) -> int:
    """Those of all rows, beyond each one's first. The host waits."""
    counts = []
    for start in range(0, len(indptr) - 1, _RUN):
        lengths = indptr[start : start + _RUN + 1].diff()
        counts.append(((lengths - 1).clamp_(min=0) // _PIECE).sum())
    return int(sum(counts))


def _split_example(indptr: Tensor, rows: Tensor, *_: int) -> tuple[Any, ...]:
    indptr, _indices = examples.pattern(np.random.default_rng(0), indptr)
    return indptr, examples.like(_EXAMPLE_ROWS, rows), 64, 40


def _count_example(
    indptr: Tensor, indices: Tensor, rows: Tensor, table: Tensor, base: int, *_: object
) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    cols = examples.like(np.flatnonzero(rng.random(examples.COLUMNS) < 0.4), rows)
    table = examples.like(rng.integers(0, 7, examples.COLUMNS), table)
    return *examples.pattern(rng, indices), examples.like(_EXAMPLE_ROWS, rows), table, 7, cols


def _write_example(*given: Any) -> tuple[Any, ...]:
    *arguments, cols = _count_example(*given)
    ends = count_in_torch(*arguments, cols)  # type: ignore[call-arg]
    return *arguments, ends, int(ends[-1])


_split_in_triton = guard.Guard("cut.split", split_in_torch, _split_example)
_count_in_triton = guard.Guard("cut.count", count_in_torch, _count_example)
_write_in_triton = guard.Guard("cut.write", write_in_torch, _write_example)
