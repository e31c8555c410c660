"""Entries that a row may not choose, such as the edge that is to be predicted. The host finds them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels.csr import Csr
from scalegnn_kernels.jit import as_array, helper, kernel
from scalegnn_kernels.neighbours import hubs
from scalegnn_kernels.rows import row_indices
from scalegnn_kernels.selecting import row_entries

_NONE = np.empty(0, np.int64)


class Barred(NamedTuple):
    """Lists of entries. A list may have entries of several rows, and those of one row ascend.

    Attributes:
        indptr: Where each list starts.
        entries: Positions in the graph.
        places: For a hub's entry, its place among those that the hub would choose from if none were barred.
    """

    indptr: Tensor
    entries: Tensor
    places: Tensor


def find(
    graph: Csr,
    rows: Tensor,
    columns: Tensor,
    limits: Tensor,
    own_times: Tensor | None = None,
    times: Tensor | None = None,
    times_of_columns: bool = False,
    timeline: hubs.Timeline | None = None,
) -> Barred:
    """For each limit, a list of the entries at some positions of the matrix.

    Args:
        rows: int64 `[lists, positions]`. The rows of a list differ, and -1 stands for none.
        columns: Of the same shape.
        limits: Each list's time, which is also the limit of the rows that obey the list.
        own_times: For each of the graph's entries. With them, only those of the list's time count.
        times: As in the `Choice` that is to obey the lists, and likewise the next two. None is before `own_times`.
    """
    vectors = [own_times, times, *(timeline or (None, None))]
    optional = [_NONE if vector is None else as_array(vector) for vector in vectors]
    required = map(as_array, (graph.indptr, graph.indices, rows, columns, limits))
    return Barred(*map(torch.from_numpy, _find(*required, *optional, times_of_columns)))


@kernel
def _find(
    indptr: np.ndarray,
    indices: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    limits: np.ndarray,
    own_times: np.ndarray,
    times: np.ndarray,
    timeline_indptr: np.ndarray,
    timeline: np.ndarray,
    times_of_columns: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    bounds = np.zeros(len(rows) + 1, np.int64)
    entries = []
    places = []
    for number in range(len(rows)):
        limit = limits[number]
        for position in range(rows.shape[1]):
            row = rows[number, position]
            column = columns[number, position]
            if row < 0:
                continue
            first = indptr[row]
            degree = indptr[row + 1] - first
            offsets = timeline[timeline_indptr[row] : timeline_indptr[row + 1]] if len(timeline) else timeline
            late = 0
            start = 0
            time = limit
            if len(offsets):  # A hub reads only the run of its timeline that has the wanted time.
                time = times[column] if times_of_columns else limit
                if time > limit:
                    continue
                late = hubs.count_late(offsets, first, indices, times, times_of_columns, limit)
                start = hubs.count_late(offsets, first, indices, times, times_of_columns, time)
            for place in range(start, degree):
                entry = first + (offsets[place] if len(offsets) else place)
                if len(offsets) and times[indices[entry] if times_of_columns else entry] != time:
                    break
                if indices[entry] == column and (len(own_times) == 0 or own_times[entry] == limit):
                    entries.append(entry)
                    places.append(place - late)
        bounds[number + 1] = len(entries)
    return bounds, np.array(entries, np.int64), np.array(places, np.int64)


@helper
def count_in_row(entries: np.ndarray, first: int, degree: int) -> int:
    """How many entries of one list are in a row."""
    count = 0
    for entry in entries:
        count += first <= entry < first + degree
    return count


@helper
def step_over(entries: np.ndarray, places: np.ndarray, first: int, degree: int, picked: np.ndarray) -> None:
    """Turn a hub's places among its entries that one list allows into places among all."""
    for number in range(len(entries)):
        if first <= entries[number] < first + degree:
            for turn in range(len(picked)):
                picked[turn] += picked[turn] >= places[number]


def in_rows(barred: Barred, lists: Tensor, indptr: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """In torch. For each barred entry of these rows: the row's position in `rows`, the entry, and its place."""
    bounds, listed = row_entries(barred.indptr, lists)
    at = row_indices(bounds, len(listed))
    entries = barred.entries[listed]
    is_inside = (entries >= indptr[rows][at]) & (entries < indptr[rows + 1][at])
    return at[is_inside], entries[is_inside], barred.places[listed][is_inside]


def by_row(barred: Barred, graph: Csr) -> Barred:
    """The entries of all lists, in a list for each row that has some. It is for a graph without times."""
    entries = barred.entries.unique()
    rows = torch.searchsorted(graph.indptr, entries, right=True) - 1
    counts = rows.unique_consecutive(return_counts=True)[1]
    indptr = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
    return Barred(indptr, entries, entries - graph.indptr[rows])


def lists_by_row(barred: Barred, graph: Csr, rows: Tensor) -> Tensor:
    """Each row's own among the lists of `by_row`. A row that has none gets another's, which bars nothing of it."""
    firsts = barred.entries[barred.indptr[:-1]]
    return torch.searchsorted(firsts, graph.indptr[rows]).clamp_(max=len(firsts) - 1)
