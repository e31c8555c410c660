"""Telling which ids have been seen before."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels.csr import Csr
from scalegnn_kernels.hashing import STEP_32
from scalegnn_kernels.jit import as_array, kernel, runs_numba
from scalegnn_kernels.threads import count_parts, launch


class Numbered(NamedTuple):
    numbers: Tensor
    new: Tensor  # the ids that were not known, in order. On a device, -1 fills the room after the last.
    num_new: Tensor  # `[1]`


def number(known: Tensor, ids: Tensor, span: int) -> Numbered:
    """Number `ids` in the order in which they first appear, after the distinct `known` ones. The host does not wait.

    Args:
        ids: int64, below `span`, and as scattered as slots are. On a device, those that are -1 are skipped.
    """
    if runs_numba(ids):
        bits = min(span, 2 * (len(known) + len(ids))).bit_length()
        table = np.full(1 << bits, -1, np.int32 if bits < 31 else np.int64)
        listed, numbers = np.empty(len(known) + len(ids), np.int64), np.empty(len(ids), np.int64)
        count = number_ids(as_array(known), as_array(ids), table, bits, listed, numbers)
        return Numbered(*map(torch.from_numpy, (numbers, listed[len(known) : count], np.array([count - len(known)]))))
    if len(ids) == 0:
        return Numbered(ids, ids, ids.new_zeros(1))
    values, order = torch.cat([known, ids]).sort(stable=True)
    first = order[torch.searchsorted(values, ids)] - len(known)
    is_new = (first == torch.arange(len(ids), device=ids.device)) & (ids >= 0)
    counts = is_new.cumsum(0)
    new = ids.new_full((len(ids) + 1,), -1).index_copy_(0, counts * is_new, ids)[1:]
    return Numbered((counts[first.clamp(min=0)] - 1).where(first >= 0, first) + len(known), new, counts[-1:])


class Repeats:
    """The entries of a graph on the host whose column came earlier in their row. A row is searched when first named."""

    def __init__(self, graph: Csr) -> None:
        self._graph, self.are_any = graph, False
        # Pages that are never written take no memory.
        self.is_searched, self.marks = np.zeros(graph.shape[0], np.bool_), np.zeros(graph.nnz, np.bool_)

    def among(self, rows: Tensor) -> Tensor | None:
        """A mark for each of the graph's entries, which is right for these rows. `None` if none is set."""
        graph = as_array(self._graph.indptr), as_array(self._graph.indices)
        listed = as_array(rows)

        def search(part: int, parts: int) -> bool:
            # Threads that meet in one row write the same marks.
            own = listed[len(listed) * part // parts : len(listed) * (part + 1) // parts]
            return mark_repeats(*graph, own, self.is_searched, self.marks)

        if any(launch(search, count_parts(len(listed)))):
            self.are_any = True
        return torch.from_numpy(self.marks) if self.are_any else None


@kernel
def number_ids(
    known: np.ndarray, ids: np.ndarray, table: np.ndarray, bits: int, listed: np.ndarray, numbers: np.ndarray
) -> int:
    count, mask = 0, len(table) - 1
    for at in range(-len(known), len(ids)):
        value = known[len(known) + at] if at < 0 else ids[at]
        place = np.uint64((value + (value >> bits) * STEP_32) & mask)
        while table[place] >= 0 and listed[np.uint64(table[place])] != value:
            place = np.uint64((np.int64(place) + 1) & mask)
        is_new = table[place] < 0
        found = count if is_new else table[place]
        table[place], listed[count] = found, value
        count += is_new
        if at >= 0:
            numbers[at] = found
    return count


@kernel
def mark_repeats(
    indptr: np.ndarray, indices: np.ndarray, rows: np.ndarray, is_searched: np.ndarray, marks: np.ndarray
) -> bool:
    table, are_any = np.empty(0, np.int64), False
    for row in rows:
        if is_searched[row]:
            continue
        size = 8
        while size < 4 * (indptr[row + 1] - indptr[row]):
            size *= 2
        table = table if len(table) >= size else np.empty(size, np.int64)
        table[:size] = -1
        for entry in range(indptr[row], indptr[row + 1]):
            column = indices[np.uint64(entry)]
            place = column & (size - 1)
            while table[place] >= 0 and table[place] != column:
                place = (place + 1) & (size - 1)
            if table[place] == column:
                marks[entry] = are_any = True
            table[place] = column
        is_searched[row] = True
    return are_any
