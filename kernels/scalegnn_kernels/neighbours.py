"""Choosing some of each row's entries.

Every entry gets an integer *priority*, and a row keeps those with the lowest. So all forms choose alike, bit for bit.
The longest rows are left to `hubs`.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels import barring, hubs
from scalegnn_kernels.csr import Csr
from scalegnn_kernels.gpu import examples, guard
from scalegnn_kernels.hashing import draw, draw_in_torch, stream, stream_in_torch
from scalegnn_kernels.jit import as_array, helper, kernel, runs_numba
from scalegnn_kernels.rows import row_indices
from scalegnn_kernels.selecting import row_entries
from scalegnn_kernels.threads import count_parts, even_range, launch
from scalegnn_kernels.vectors import prefetch

NEVER = 2**63 - 1  # the priority of an entry that may not be chosen
STEP_BITS = 20  # of a draw, that fall between two values of `exponentials`
_AHEAD, _LINES = 4, 6  # the rows by which prefetching leads, and the most cache lines that it asks of one
_NONE = np.empty(0, np.int64)


class Choice(NamedTuple):
    """How rows choose. By default each takes a uniform subset of its entries.

    Attributes:
        fan_out: The most entries that a row keeps, or -1 for all.
        seed: Unsigned, and well mixed.
        streams: For each row, the number of the random stream that it draws from. By default all use the same.
        by_column: Whether an entry's random number is its column's, so that rows of one stream choose alike.
        repeats: With that, whether each of the graph's entries has the column of an earlier one in its row.
        times: int64, for each of the graph's entries, or with `times_of_columns` for each column.
        limits: With those, each row's latest time.
        latest: Whether to take the latest entries, rather than random ones.
        weights: fp32, for each of the graph's entries. They are drawn in proportion, without replacement.
        timeline: Of the graph and `times`. Without it, hubs with times are read like other rows.
        barred: Lists of entries that may not be chosen.
        lists: With those, the list that each row obeys.
    """

    fan_out: int
    seed: int
    streams: Tensor | None = None
    by_column: bool = False
    repeats: Tensor | None = None
    times: Tensor | None = None
    times_of_columns: bool = False
    limits: Tensor | None = None
    latest: bool = False
    weights: Tensor | None = None
    timeline: hubs.Timeline | None = None
    barred: barring.Barred | None = None
    lists: Tensor | None = None

    @property
    def most(self) -> int:
        return 2**62 if self.fan_out < 0 else self.fan_out

    @property
    def longest_read(self) -> int | None:
        """A row with more entries is treated as a hub. `None` if all rows are read."""
        if self.weights is not None or self.most > hubs.HUB or (self.times is not None and self.timeline is None):
            return None
        return hubs.SHARING_HUB if self.by_column and self.streams is None else hubs.HUB

    @property
    def excludes(self) -> bool:
        return self.times is not None or self.weights is not None or self.barred is not None


class Chosen(NamedTuple):
    """On a device, -1 fills the room after the last entry."""

    indptr: Tensor
    entries: Tensor  # positions in the graph
    columns: Tensor  # int64


def room_for(indptr: Tensor, rows: Tensor, fan_out: int) -> Tensor:
    """The most entries that each of these rows can keep."""
    degrees = indptr[rows + 1] - indptr[rows]
    return degrees if fan_out < 0 else degrees.clamp_(max=fan_out)


def choose(graph: Csr, rows: Tensor, choice: Choice, room: int | None = None) -> Chosen:
    """For int64 `rows`, which are trusted. Given the sum of `room_for`, the host need not wait for a device."""
    if runs_numba(rows):
        return _choose_in_numba(graph, rows, choice)
    room = int(room_for(graph.indptr, rows, choice.fan_out).sum()) if room is None else room
    if room == 0:
        return Chosen(rows.new_zeros(len(rows) + 1), rows[:0], rows[:0])
    return Chosen(*_choose_in_triton(rows.contiguous(), graph.indptr, graph.indices, choice, choice.longest_read, room))


@cache
def exponentials(device: torch.device) -> Tensor:
    """-log(1 - u) in fixed point, at even steps of u. A logarithm would round differently on each device."""
    values = -np.log1p(-np.arange(2 ** (32 - STEP_BITS)) / 2 ** (32 - STEP_BITS))
    return torch.from_numpy(np.rint(np.append(values, values[-1] + 2) * 2**32).astype(np.int64)).to(device)


def _choose_in_torch(
    rows: Tensor, indptr: Tensor, indices: Tensor, choice: Choice, longest_read: int | None, room: int
) -> tuple[Tensor, ...]:
    scanned, entries = row_entries(indptr, rows)
    row, columns = row_indices(scanned, len(entries)), indices[entries].long()
    offsets = entries - indptr[rows][row]
    priorities = _priorities_in_torch(choice, row, entries, columns, offsets)
    barred_at = barred_places = rows[:0]
    if choice.barred is not None and choice.lists is not None:
        barred_at, barred_entries, barred_places = barring.in_rows(choice.barred, choice.lists, indptr, rows)
        priorities[scanned[barred_at] + barred_entries - indptr[rows][barred_at]] = NEVER
    order = priorities.argsort(stable=True)
    ranks = torch.empty_like(offsets).index_copy_(0, order[row[order].argsort(stable=True)], offsets)
    kept = ((ranks < choice.most) & (priorities != NEVER)).nonzero()[:, 0]
    bounds, entries = torch.searchsorted(kept, scanned), entries[kept]
    if longest_read is not None:
        allowed = torch.cat([rows.new_zeros(1), (priorities != NEVER).cumsum(0)])[scanned].diff()
        at = (scanned.diff() > longest_read).nonzero()[:, 0]
        hub, turn, picked = _pick_in_torch(rows[at], at, allowed[at], choice, barred_at, barred_places)
        entries[bounds[at][hub] + turn] = indptr[rows[at]][hub] + picked
    padding = rows.new_full((room - len(kept),), -1)
    return bounds, torch.cat([entries, padding]), torch.cat([indices[entries].long(), padding])


def _pick_in_torch(
    rows: Tensor, at: Tensor, allowed: Tensor, choice: Choice, barred_at: Tensor, barred_places: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """For each entry that these hubs take: which hub's it is, its number there, and its offset in the row."""
    streams = torch.zeros_like(at) if choice.streams is None else choice.streams[at]
    states, turns = stream_in_torch(stream_in_torch(choice.seed, streams), rows), torch.arange(choice.most).to(at)
    hub, turn = (turns < allowed[:, None]).nonzero().unbind(1)
    offsets = turn if choice.latest else hubs.pick_in_torch(states, allowed, choice.most)[hub, turn]
    early = allowed  # the entries that are not too late
    for own, place in zip(barred_at, barred_places, strict=True):
        offsets = offsets + ((at[hub] == own) & (offsets >= place))
        early = early + (at == own)
    if choice.timeline is not None:
        offsets = choice.timeline.offsets[(choice.timeline.indptr[rows + 1] - early)[hub] + offsets]
    return hub, turn, offsets


def _priorities_in_torch(choice: Choice, row: Tensor, entries: Tensor, columns: Tensor, offsets: Tensor) -> Tensor:
    states = stream_in_torch(choice.seed, torch.zeros_like(row) if choice.streams is None else choice.streams[row])
    out = draw_in_torch(states, columns if choice.by_column else offsets)
    if choice.by_column and choice.repeats is not None:
        out = draw_in_torch(~states, entries).where(choice.repeats[entries], out)
    if choice.weights is not None:
        table, step, weights = exponentials(row.device), out >> STEP_BITS, choice.weights[entries]
        waits = 1 + table[step] + ((table[step + 1] - table[step]) * (out & (1 << STEP_BITS) - 1) >> STEP_BITS)
        out = (waits.double() / weights.double()).view(torch.long).where(weights > 0, NEVER)
    if choice.times is not None and choice.limits is not None:
        times = choice.times[columns if choice.times_of_columns else entries]
        out = ((~times).clamp_(-NEVER, NEVER - 1) if choice.latest else out).where(times <= choice.limits[row], NEVER)
    return out


def _example(
    rows: Tensor, _: Tensor, indices: Tensor, choice: Choice, longest_read: int | None, __: int
) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    indptr, indices = examples.pattern(rng, indices)
    rows, nnz = examples.like([5, 3, 0, 1, 6, 5], rows), len(indices)
    values = {
        "streams": rng.integers(3, size=len(rows)),
        "repeats": rng.random(nnz) < 0.3,
        "times": 2**40 + rng.integers(9, size=examples.num_columns() if choice.times_of_columns else nnz),
        "limits": 2**40 + rng.integers(9, size=len(rows)),
        "weights": rng.integers(4, size=nnz) / 3,
    }
    given = {name: getattr(choice, name) for name in values}
    tensors: dict[str, Any] = {
        name: examples.like(values[name], model) for name, model in given.items() if model is not None
    }
    graph = Csr(indptr.cpu(), indices.cpu(), examples.num_columns())
    times, limits = (torch.from_numpy(values[name]) for name in ("times", "limits"))
    timeline = None if choice.timeline is None else hubs.timeline(graph, times, choice.times_of_columns)
    if timeline is not None:
        tensors["timeline"] = hubs.Timeline(*(tensor.to(rows.device) for tensor in timeline))
    if choice.barred is not None:
        own_rows = rows.cpu()[:, None]
        columns = graph.indices[graph.indptr[own_rows]].long()
        barred = barring.find(graph, own_rows, columns, limits, None, times, choice.times_of_columns, timeline)
        tensors["barred"] = barring.Barred(*(tensor.to(rows.device) for tensor in barred))
        tensors["lists"] = torch.arange(len(rows), device=rows.device)
    choice = choice._replace(fan_out=2, **tensors)
    return rows, indptr, indices, choice, longest_read and hubs.HUB, int(room_for(indptr, rows, 2).sum())


_choose_in_triton = guard.Guard("neighbours.choose", _choose_in_torch, _example)


def _choose_in_numba(graph: Csr, rows: Tensor, choice: Choice) -> Chosen:
    arrays = as_array(graph.indptr), as_array(graph.indices), as_array(rows)
    bounds = np.zeros(len(rows) + 1, np.int64)
    longest_read = choice.longest_read or NEVER
    scanned = _make_room(arrays[0], arrays[2], choice.most, longest_read, bounds)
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
    launch(_choose, count_parts(scanned), *arrays, *randomness, *limited, *barred, weights, table, *results)
    if choice.excludes:
        _close_gaps(bounds, counts, entries, columns)
    return Chosen(*map(torch.from_numpy, (bounds, entries[: bounds[-1]], columns[: bounds[-1]])))


@kernel
def _make_room(indptr: np.ndarray, rows: np.ndarray, most: int, longest_read: int, bounds: np.ndarray) -> int:
    """Returns about how many entries will be read."""
    scanned = 0
    for at in range(len(rows)):
        degree = indptr[rows[at] + 1] - indptr[rows[at]]
        bounds[at + 1], scanned = bounds[at] + min(degree, most), scanned + min(degree, longest_read)
    return scanned


@kernel
def _choose(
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
