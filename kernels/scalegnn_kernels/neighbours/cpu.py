"""The choice of entries in Numba."""

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels.csr import Csr
from scalegnn_kernels.hashing import draw, stream
from scalegnn_kernels.jit import as_array, helper, kernel
from scalegnn_kernels.neighbours import barring, hubs
from scalegnn_kernels.neighbours.reference import NEVER, STEP_BITS, Choice, Chosen, exponentials
from scalegnn_kernels.threads import count_parts, even_range, launch
from scalegnn_kernels.vectors import prefetch

_AHEAD, _LINES = 4, 6  # the rows by which prefetching leads, and the most cache lines that it asks of one
_NONE = np.empty(0, np.int64)


def choose_in_numba(graph: Csr, rows: Tensor, choice: Choice) -> Chosen:
    arrays = as_array(graph.indptr), as_array(graph.indices), as_array(rows)
    bounds = np.zeros(len(rows) + 1, np.int64)
    longest_read = choice.longest_read or NEVER
    scanned = make_room(arrays[0], arrays[2], choice.most, longest_read, bounds)
    entries, columns = np.empty(bounds[-1], np.int64), np.empty(bounds[-1], np.int64)
    streams, times, limits = (
        _NONE if v is None else as_array(v) for v in (choice.streams, choice.times, choice.limits)
    )
    repeats = _NONE.view(np.bool_) if choice.repeats is None else as_array(choice.repeats)
    weights = _NONE.view(np.float32) if choice.weights is None else as_array(choice.weights)
    randomness = np.uint64(choice.seed), streams, choice.by_column, repeats
    timeline = (_NONE, _NONE) if choice.timeline is None else map(as_array, choice.timeline)
    limited = times, choice.times_of_columns, limits, choice.latest, *timeline, longest_read
    barred = (_NONE,) * 4 if choice.barred is None else map(as_array, (*choice.barred, choice.lists))
    counts, table = np.empty(len(rows), np.int64), as_array(exponentials(rows.device))
    results = bounds, entries, columns, counts
    launch(choose_rows, count_parts(scanned), *arrays, *randomness, *limited, *barred, weights, table, *results)
    if choice.excludes:
        _close_gaps(bounds, counts, entries, columns)
    return Chosen(*map(torch.from_numpy, (bounds, entries[: bounds[-1]], columns[: bounds[-1]])))


@kernel
def make_room(indptr: np.ndarray, rows: np.ndarray, most: int, longest_read: int, bounds: np.ndarray) -> int:
    """Returns about how many entries will be read."""
    scanned = 0
    for at in range(len(rows)):
        degree = indptr[rows[at] + 1] - indptr[rows[at]]
        bounds[at + 1], scanned = bounds[at] + min(degree, most), scanned + min(degree, longest_read)
    return scanned


@kernel
def choose_rows(
    indptr: np.ndarray,
    indices: np.ndarray,
    rows: np.ndarray,
    seed: np.uint64,
    streams: np.ndarray,
    by_column: bool,
    repeats: np.ndarray,
    times: np.ndarray,
    times_of_columns: bool,
    limits: np.ndarray,
    latest: bool,
    timeline_indptr: np.ndarray,
    timeline: np.ndarray,
    longest_read: int,
    barred_indptr: np.ndarray,
    barred_entries: np.ndarray,
    barred_places: np.ndarray,
    lists: np.ndarray,
    weights: np.ndarray,
    table: np.ndarray,
    bounds: np.ndarray,
    entries: np.ndarray,
    columns: np.ndarray,
    counts: np.ndarray,
    part: int,
    parts: int,
) -> None:
    start, stop = even_range(len(rows), part, parts)
    longest, is_uniform = 0, len(times) == 0 and len(weights) == 0 and len(lists) == 0
    for at in range(start, stop):
        longest = max(longest, min(indptr[rows[at] + 1] - indptr[rows[at]], longest_read))
    priorities, kept = np.empty(longest, np.int64), np.empty(longest, np.int64)
    as_floats = priorities.view(np.float64)
    for at in range(start, stop):
        prefetch(indptr, rows[min(at + 2 * _AHEAD, stop - 1)])
        ahead = rows[min(at + _AHEAD, stop - 1)]
        for line in range(_LINES):
            prefetch(indices, min(indptr[ahead] + 16 * line, indptr[ahead + 1]))
        first, room = indptr[rows[at]], bounds[at + 1] - bounds[at]
        degree, count = indptr[rows[at] + 1] - first, room
        state = stream(seed, streams[at] if len(streams) else 0)
        if is_uniform and room == degree:
            for offset in range(degree):
                kept[offset] = offset
        elif degree > longest_read and is_uniform:
            hubs.pick(stream(state, rows[at]), degree, count, kept)
        elif degree > longest_read:
            listed = slice(barred_indptr[lists[at]], barred_indptr[lists[at] + 1]) if len(lists) else slice(0, 0)
            allowed = degree - barring.count_in_row(barred_entries[listed], first, degree)
            offsets = timeline[:0]
            if len(times):
                offsets = timeline[timeline_indptr[rows[at]] : timeline_indptr[rows[at] + 1]]
                late = hubs.count_late(offsets, first, indices, times, times_of_columns, limits[at])
                offsets = offsets[late:]
                allowed -= late
            count = min(room, allowed)
            if latest:
                for number in range(count):
                    kept[number] = number
            else:
                hubs.pick(stream(state, rows[at]), allowed, count, kept)
            barring.step_over(barred_entries[listed], barred_places[listed], first, degree, kept[:count])
            if len(times):
                for number in range(count):
                    kept[number] = offsets[kept[number]]
        else:
            _draw(priorities, degree, state, indices, first, by_column, repeats)
            if len(weights):
                _weigh(priorities, as_floats, degree, weights, first, table)
            for offset in range(degree if len(times) else 0):
                time = times[indices[first + offset] if times_of_columns else first + offset]
                own = min(max(~time, -NEVER), NEVER - 1) if latest else priorities[offset]
                priorities[offset] = own if time <= limits[at] else NEVER
            if len(lists):
                for number in range(barred_indptr[lists[at]], barred_indptr[lists[at] + 1]):
                    if first <= barred_entries[number] < first + degree:
                        priorities[barred_entries[number] - first] = NEVER
            count = _keep_lowest(priorities, degree, room, is_uniform, kept)
        for number in range(count):
            entry, place = np.uint64(first + kept[number]), np.uint64(bounds[at] + number)
            entries[place], columns[place] = entry, indices[entry]
        counts[at] = count


@helper
def _draw(
    out: np.ndarray,
    degree: int,
    state: np.uint64,
    indices: np.ndarray,
    first: int,
    by_column: bool,
    repeats: np.ndarray,
) -> None:
    if not by_column:
        for offset in range(degree):
            out[offset] = draw(state, np.uint32(offset))
        return
    for offset in range(degree):
        out[offset] = draw(state, np.uint32(indices[np.uint64(first + offset)]))
    for offset in range(degree if len(repeats) else 0):
        if repeats[np.uint64(first + offset)]:
            out[offset] = draw(~state, np.uint32(first + offset))


@helper
def _weigh(
    draws: np.ndarray, as_floats: np.ndarray, degree: int, weights: np.ndarray, first: int, table: np.ndarray
) -> None:
    """An exponential wait over the weight (Efraimidis and Spirakis, 2006). Positive floats sort as their bits do."""
    for offset in range(degree):
        step, rest = draws[offset] >> STEP_BITS, draws[offset] & (1 << STEP_BITS) - 1
        wait = 1 + table[step] + ((table[step + 1] - table[step]) * rest >> STEP_BITS)
        if weights[first + offset] > 0:
            as_floats[offset] = np.float64(wait) / np.float64(weights[first + offset])
        else:
            draws[offset] = NEVER


@helper
def _keep_lowest(priorities: np.ndarray, degree: int, room: int, are_draws: bool, kept: np.ndarray) -> int:
    """Bisects for a threshold. Fewer than `room` priorities are at most `low`, and enough are at most `high`."""
    low, high, below, within = -1, 2**32, 0, degree
    if not are_draws:
        low, high, within = NEVER, -NEVER, 0
        for offset in range(degree):
            is_allowed = priorities[offset] != NEVER
            low, within = min(low, priorities[offset] - 1), within + is_allowed
            high = max(high, priorities[offset] if is_allowed else -NEVER)
    while within > room and low + 1 < high:
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        if are_draws:  # They are spread evenly, so the threshold can be interpolated.
            middle = low + 1 + int((high - low - 1) * ((room - below + 0.5) / (within - below + 1)))
        found = 0
        for offset in range(degree):
            found += priorities[offset] <= middle
        is_enough = found >= room
        high, within = (middle, found) if is_enough else (high, within)
        low, below = (low, below) if is_enough else (middle, found)
    count, ties = 0, room - below
    if within <= room:
        for offset in range(degree):
            kept[np.uint64(count)] = offset
            count += priorities[offset] <= high
        return count
    for offset in range(degree):
        is_tied = low < priorities[offset] <= high and ties > 0
        kept[np.uint64(count)] = offset
        count, ties = count + (priorities[offset] <= low or is_tied), ties - is_tied
    return count


@kernel
def _close_gaps(bounds: np.ndarray, counts: np.ndarray, entries: np.ndarray, columns: np.ndarray) -> None:
    end = 0
    for at in range(len(counts)):
        first, bounds[at] = bounds[at], end
        for place in range(first, first + counts[at]):
            entries[end], columns[end] = entries[place], columns[place]
            end += 1
    bounds[-1] = end
