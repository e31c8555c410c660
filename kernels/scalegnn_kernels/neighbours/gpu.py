"""Choosing entries in Triton: a program for each row bisects for a threshold, and then writes the entries below it."""

import triton
import triton.language as tl
from torch import Tensor

from scalegnn_kernels.gpu.elements import draw, stream
from scalegnn_kernels.hashing import signed
from scalegnn_kernels.neighbours import Choice, reference

_OPTIONS = {"ENTRIES": 64, "num_warps": 1}
_NEVER, _STEP_BITS = tl.constexpr(reference.NEVER), tl.constexpr(reference.STEP_BITS)


def choose(
    rows: Tensor, indptr: Tensor, indices: Tensor, choice: Choice, longest_read: int | None, room: int
) -> tuple[Tensor, ...]:
    table = None if choice.weights is None else reference.exponentials(rows.device)
    bounds, chosen = rows.new_zeros(len(rows) + 1), rows.new_full((2, room), -1)
    timeline = choice.timeline or (None, None)
    tensors = choice.streams, choice.repeats, choice.times, choice.limits, choice.weights, table, *timeline
    barred = *(choice.barred or (None, None, None)), choice.lists
    numbers = choice.most, longest_read or 0, signed(choice.seed)
    arguments = rows, indptr, indices, *tensors, *barred, bounds, *chosen, *numbers
    flags = {"BY_COLUMN": choice.by_column, "OF_COLUMNS": choice.times_of_columns, "LATEST": choice.latest} | _OPTIONS
    flags["PICKS"] = triton.next_power_of_2(choice.most) if longest_read else 0
    _choose[(len(rows),)](*arguments, COUNTS=True, **flags)
    bounds.cumsum_(0)
    _choose[(len(rows),)](*arguments, COUNTS=False, **flags)
    return bounds, *chosen


@triton.jit(do_not_specialize=["most", "longest_read", "seed"])
def _choose(
    rows: tl.tensor,
    indptr: tl.tensor,
    indices: tl.tensor,
    streams: tl.tensor,
    repeats: tl.tensor,
    times: tl.tensor,
    limits: tl.tensor,
    weights: tl.tensor,
    table: tl.tensor,
    timeline_indptr: tl.tensor,
    timeline: tl.tensor,
    barred_indptr: tl.tensor,
    barred: tl.tensor,
    barred_places: tl.tensor,
    lists: tl.tensor,
    bounds: tl.tensor,
    entries: tl.tensor,
    columns: tl.tensor,
    most: tl.int64,
    longest_read: tl.int64,
    seed: tl.int64,
    COUNTS: tl.constexpr,
    BY_COLUMN: tl.constexpr,
    OF_COLUMNS: tl.constexpr,
    LATEST: tl.constexpr,
    PICKS: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    at, zero = tl.program_id(0), tl.zeros((), tl.int64)
    row = tl.load(rows + at)
    first, stop = tl.load(indptr + row), tl.load(indptr + row + 1)
    state = stream(seed, zero if streams is None else tl.load(streams + at))
    limit = zero if limits is None else tl.load(limits + at)
    list_start = zero if barred is None else tl.load(barred_indptr + tl.load(lists + at))
    list_stop = zero if barred is None else tl.load(barred_indptr + tl.load(lists + at) + 1)
    if PICKS > 0:  # noqa: SIM102 (the outer test is made when the kernel is compiled)
        if stop - first > longest_read:
            early = stop - first  # the entries that are not too late
            if timeline is not None:
                end = tl.load(timeline_indptr + row + 1)
                early -= _count_late(timeline + end - early, early, first, indices, times, limit, OF_COLUMNS)
            allowed = early
            if barred is not None:
                allowed = early - _count_barred(barred, list_start, list_stop, first, stop)
            count, turns = tl.minimum(allowed, most), tl.arange(0, PICKS).to(tl.int64)
            if COUNTS:
                tl.store(bounds + at + 1, count)
            else:
                picked = turns if LATEST else _pick(stream(state, row), allowed, count, turns)
                if barred is not None:
                    picked = _step_over(picked, barred, barred_places, list_start, list_stop, first, stop)
                if timeline is not None:
                    picked = tl.load(timeline + end - early + picked, turns < count, 0)
                targets = tl.load(bounds + at) + turns
                tl.store(entries + targets, first + picked, turns < count)
                tl.store(
                    columns + targets, tl.load(indices + first + picked, turns < count, 0).to(tl.int64), turns < count
                )
            return
    # Fewer than `most` priorities are at most `low`, and enough are at most `high`.
    low, high, below, within = zero - 1, zero + (1 << 32), zero, stop - first
    if (times is not None or weights is not None) or barred is not None:
        low, high, within, start = zero + _NEVER, zero - _NEVER, zero, first
        while start < stop:
            own = _priorities(
                start + tl.arange(0, ENTRIES), first, stop, state, limit, indices, repeats,
                times, weights, table, barred, list_start, list_stop, BY_COLUMN, OF_COLUMNS, LATEST,
            )  # fmt: skip
            low, high = tl.minimum(low, tl.min(own) - 1), tl.maximum(high, tl.max(tl.where(own == _NEVER, high, own)))
            within += tl.sum((own != _NEVER).to(tl.int64))
            start += ENTRIES
    if COUNTS:
        tl.store(bounds + at + 1, tl.minimum(within, most))
    else:
        while (within > most) & (low + 1 < high):
            middle, found, start = (low >> 1) + (high >> 1) + (low & high & 1), zero, first
            while start < stop:
                own = _priorities(
                    start + tl.arange(0, ENTRIES), first, stop, state, limit, indices, repeats,
                    times, weights, table, barred, list_start, list_stop, BY_COLUMN, OF_COLUMNS, LATEST,
                )  # fmt: skip
                found += tl.sum((own <= middle).to(tl.int64))
                start += ENTRIES
            high, within = tl.where(found >= most, middle, high), tl.where(found >= most, found, within)
            low, below = tl.where(found >= most, low, middle), tl.where(found >= most, below, found)
        cursor, ties, start = tl.load(bounds + at), most - below, first
        while start < stop:
            scanned = start + tl.arange(0, ENTRIES)
            own = _priorities(
                scanned, first, stop, state, limit, indices, repeats,
                times, weights, table, barred, list_start, list_stop, BY_COLUMN, OF_COLUMNS, LATEST,
            )  # fmt: skip
            is_tied = (own > low) & (own <= high)
            is_kept = (own <= low) | (is_tied & (tl.cumsum(is_tied.to(tl.int64), 0) <= ties))
            places = cursor + tl.cumsum(is_kept.to(tl.int64), 0) - 1
            tl.store(entries + places, scanned, is_kept)
            tl.store(columns + places, tl.load(indices + scanned, is_kept, 0).to(tl.int64), is_kept)
            cursor += tl.sum(is_kept.to(tl.int64))
            ties -= tl.sum(is_tied.to(tl.int64))
            start += ENTRIES


@triton.jit
def _priorities(
    entries: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    state: tl.tensor,
    limit: tl.tensor,
    indices: tl.tensor,
    repeats: tl.tensor,
    times: tl.tensor,
    weights: tl.tensor,
    table: tl.tensor,
    barred: tl.tensor,
    list_start: tl.tensor,
    list_stop: tl.tensor,
    BY_COLUMN: tl.constexpr,
    OF_COLUMNS: tl.constexpr,
    LATEST: tl.constexpr,
) -> tl.tensor:
    is_allowed = entries < stop
    columns = tl.load(indices + entries, is_allowed, 0).to(tl.int64)
    out = draw(state, columns if BY_COLUMN else entries - first).to(tl.int64)
    if BY_COLUMN and repeats is not None:
        other = (-1 - state.to(tl.int64)).to(tl.uint64)
        out = tl.where(tl.load(repeats + entries, is_allowed, 0), draw(other, entries).to(tl.int64), out)
    if weights is not None:
        weight, step = tl.load(weights + entries, is_allowed, 1.0), out >> _STEP_BITS
        before, after = tl.load(table + step), tl.load(table + step + 1)
        wait = 1 + before + ((after - before) * (out - (step << _STEP_BITS)) >> _STEP_BITS)
        is_allowed &= weight > 0
        out = (wait.to(tl.float64) / tl.where(is_allowed, weight, 1.0).to(tl.float64)).to(tl.int64, bitcast=True)
    if times is not None:
        time = tl.load(times + (columns if OF_COLUMNS else entries), is_allowed, 0)
        is_allowed &= time <= limit
        if LATEST:
            out = tl.minimum(tl.maximum(-1 - time, -_NEVER), _NEVER - 1)
    if barred is not None:
        listed = list_start
        while listed < list_stop:
            is_allowed &= entries != tl.load(barred + listed)
            listed += 1
    return tl.where(is_allowed, out, _NEVER)


@triton.jit
def _count_barred(
    barred: tl.tensor, list_start: tl.tensor, list_stop: tl.tensor, first: tl.tensor, stop: tl.tensor
) -> tl.tensor:
    count = tl.zeros((), tl.int64)
    listed = list_start
    while listed < list_stop:
        entry = tl.load(barred + listed)
        count += ((entry >= first) & (entry < stop)).to(tl.int64)
        listed += 1
    return count


@triton.jit
def _step_over(
    picked: tl.tensor,
    barred: tl.tensor,
    places: tl.tensor,
    list_start: tl.tensor,
    list_stop: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
) -> tl.tensor:
    listed = list_start
    while listed < list_stop:
        entry = tl.load(barred + listed)
        picked += ((picked >= tl.load(places + listed)) & (entry >= first) & (entry < stop)).to(tl.int64)
        listed += 1
    return picked


@triton.jit
def _count_late(
    offsets: tl.tensor,
    degree: tl.tensor,
    first: tl.tensor,
    indices: tl.tensor,
    times: tl.tensor,
    limit: tl.tensor,
    OF_COLUMNS: tl.constexpr,
) -> tl.tensor:
    low, high = tl.zeros((), tl.int64), degree
    while low < high:
        middle = (low + high) >> 1
        entry = first + tl.load(offsets + middle)
        is_late = tl.load(times + (tl.load(indices + entry).to(tl.int64) if OF_COLUMNS else entry)) > limit
        low, high = tl.where(is_late, middle + 1, low), tl.where(is_late, high, middle)
    return low


@triton.jit
def _pick(state: tl.tensor, places: tl.tensor, count: tl.tensor, turns: tl.tensor) -> tl.tensor:
    picked, turn = turns * 0 - 1, tl.zeros((), tl.int64)
    while turn < count:
        last = places - count + turn
        place = (draw(state, 2 * turn).to(tl.int64) << 31 ^ draw(state, 2 * turn + 1).to(tl.int64)) % (last + 1)
        is_taken = tl.max((picked == place).to(tl.int32)) > 0
        picked = tl.where(turns == turn, tl.where(is_taken, last, place), picked)
        turn += 1
    return picked
