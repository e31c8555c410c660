"""Choosing entries in Triton. Each row has places of its own, so nothing is counted first.

A program for each row searches for a threshold, and then writes the entries below it. Before that, a program for each
chunk of a long row does the same, so that the row's own program reads only their shortlists. Where a row takes all its
entries, or draws any with replacement, a lane serves each place.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from scalegnn_kernels.gpu.elements import draw, stream
from scalegnn_kernels.gpu.indexing import count_below, for_any_sizes, programs_for
from scalegnn_kernels.hashing import signed
from scalegnn_kernels.neighbours import Choice, Drawn, Frontier, Room, reference
from scalegnn_kernels.neighbours.frontier import Reading

_OPTIONS = {"ENTRIES": 64, "num_warps": 1}
_TILE = 256
_LEAST_PICKS = 32  # a warp's lanes, so that small fan-outs share their compiled code
_NEVER = tl.constexpr(reference.NEVER)
_STEP_BITS = tl.constexpr(reference.STEP_BITS)


def starts(indptr: Tensor, frontier: Frontier, most: int) -> Tensor:
    return _summed_lengths(indptr, frontier, most, None)


def choose(
    indptr: Tensor, indices: Tensor, num_cols: int, frontier: Frontier, choice: Choice, room: Room, reading: Reading
) -> tuple[Tensor, ...]:
    rows = *_rows(indptr, frontier), indices, num_cols
    drawn = _new_drawn(indptr, room)
    by_places = programs_for(room.size, _TILE)
    if reading.takes_all:
        barred_indptr, barred, _, lists, num_barred = _barring(choice)
        limited = choice.times, choice.limits, choice.weights, barred_indptr, barred, lists, num_barred
        _take_all[by_places](*rows, *drawn, room.size, room.starts, *limited, choice.times_of_columns, _TILE)
    elif not reading.replaces:
        _select(rows, frontier, choice, reading, room, drawn)
    elif choice.excludes and not choice.latest:
        single = choice._replace(fan_out=1)
        _select(rows, frontier, single, reading, room._replace(width=1), drawn, draws=choice.fan_out)
    else:
        among = counts = None
        if choice.latest:
            counts = indptr.new_empty(frontier.most)
            _select(rows, frontier, choice, reading, room, drawn, counts)
            among = drawn.entries
            drawn = _new_drawn(indptr, room)
        seed = signed(choice.seed)
        _draw_any[by_places](*rows, *drawn, room.size, room.width, seed, among, counts, choice.by_column, _TILE)
    return tuple(drawn)


def _rows(indptr: Tensor, frontier: Frontier) -> tuple[Any, ...]:
    """What all kernels start with."""
    return indptr, len(indptr) - 1, frontier.names, frontier.start, frontier.end, frontier.most


def _new_drawn(like: Tensor, room: Room) -> Drawn:
    return Drawn(*(like.new_empty(room.size) for _ in Drawn._fields))


def _barring(choice: Choice) -> tuple[Any, ...]:
    if choice.barred is None:
        return None, None, None, None, 0
    return *choice.barred, choice.lists, len(choice.barred.entries)


def _summed_lengths(indptr: Tensor, frontier: Frontier, most: int, chunk: int | None) -> Tensor:
    lengths = indptr.new_empty(frontier.most + 1)
    _lengths[programs_for(len(lengths), _TILE)](*_rows(indptr, frontier), lengths, most, chunk, _TILE)
    return lengths.cumsum_(0)


def _select(
    rows: tuple[Any, ...],
    frontier: Frontier,
    choice: Choice,
    reading: Reading,
    room: Room,
    drawn: Drawn,
    counts: Tensor | None = None,
    draws: int = 1,
) -> None:
    """Each row chooses `draws` times, each time in a stream and in places of its own."""
    indptr = rows[0]
    table = None if choice.weights is None else reference.exponentials(indptr.device)
    longest_read = reading.longest_read or reference.NEVER
    numbers = choice.most, draws, signed(choice.seed), longest_read, reading.chunk, reading.most_chunks or 0
    tensors = choice.repeats, choice.times, choice.limits, choice.weights, table, *(choice.timeline or (None, None))
    arguments = *numbers, *tensors, *_barring(choice)
    flags = {"BY_COLUMN": choice.by_column, "OF_COLUMNS": choice.times_of_columns, "LATEST": choice.latest} | _OPTIONS
    chunk_starts = shortlists = None
    if reading.most_chunks is not None:
        chunk_starts = _summed_lengths(indptr, frontier, longest_read, reading.chunk)
        programs = draws * reading.most_chunks
        shortlists = indptr.new_empty(programs * choice.most)
        outputs = shortlists, None, None, None, None, 0
        _choose[(programs,)](*rows, *outputs, chunk_starts, None, *arguments, OF_CHUNKS=True, PICKS=0, **flags)
    picks = 0 if reading.longest_read is None else max(_LEAST_PICKS, triton.next_power_of_2(choice.most))
    places = *drawn, counts, room.starts, room.width
    launch = _choose[(draws * frontier.most,)]
    launch(*rows, *places, chunk_starts, shortlists, *arguments, OF_CHUNKS=False, PICKS=picks, **flags)


@for_any_sizes
def _lengths(
    indptr: tl.tensor,
    num_rows: tl.int64,
    names: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    most_rows: tl.int64,
    lengths: tl.tensor,
    most: tl.int64,
    chunk: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """After a zero, each row's entries up to `most`. With `chunk`, its chunks if it has several and is no longer."""
    number = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    _position, _name, _tree, first, stop = _row_at(tl.maximum(number - 1, 0), indptr, num_rows, names, start, end)
    degree = tl.where(number > 0, stop - first, 0)
    if chunk is None:
        length = tl.minimum(degree, most)
    else:
        length = tl.where((degree > chunk) & (degree <= most), (degree + chunk - 1) // chunk, 0)
    tl.store(lengths + number, length, number <= most_rows)


@for_any_sizes
def _take_all(
    indptr: tl.tensor,
    num_rows: tl.int64,
    names: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    most_rows: tl.int64,
    indices: tl.tensor,
    num_cols: tl.int64,
    entries: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    size: tl.int64,
    starts: tl.tensor,
    times: tl.tensor,
    limits: tl.tensor,
    weights: tl.tensor,
    barred_indptr: tl.tensor,
    barred: tl.tensor,
    lists: tl.tensor,
    num_barred: tl.int64,
    OF_COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    places = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    at = count_below(starts + 1, most_rows, places + 1)
    position, _name, tree, first, stop = _row_at(at, indptr, num_rows, names, start, end)
    entry = first + places - tl.load(starts + at)
    is_allowed = entry < stop
    if weights is not None:
        is_allowed &= tl.load(weights + entry, is_allowed, 0.0) > 0
    if times is not None:
        timed = tl.load(indices + entry, is_allowed, 0).to(tl.int64) if OF_COLUMNS else entry
        is_allowed &= tl.load(times + timed, is_allowed, 0) <= tl.load(limits + tree)
    if barred is not None:
        listed, list_stop = _own_list(tree, entry, entry + 1, barred_indptr, barred, lists, num_barred)
        while tl.max(list_stop - listed) > 0:
            is_allowed &= entry != tl.load(barred + listed, listed < list_stop, -1)
            listed += 1
    chosen = tl.where(is_allowed, entry, -1)
    _put(chosen, places, places < size, position, tree * num_cols, indices, entries, sources, targets)


@for_any_sizes
def _draw_any(
    indptr: tl.tensor,
    num_rows: tl.int64,
    names: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    most_rows: tl.int64,
    indices: tl.tensor,
    num_cols: tl.int64,
    entries: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    size: tl.int64,
    width: tl.int64,
    seed: tl.int64,
    among: tl.tensor,
    counts: tl.tensor,
    BY_COLUMN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Each place draws one of its row's entries, or one of the `counts` that the row's places have in `among`."""
    places = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    at = places // width
    position, name, tree, first, stop = _row_at(at, indptr, num_rows, names, start, end)
    count = stop - first if among is None else tl.load(counts + at, at < most_rows, 0)
    bits = draw(stream(seed, tree if BY_COLUMN else name), places - at * width).to(tl.int64)
    offset = bits * count >> 32
    if among is None:
        chosen = tl.where(count > 0, first + offset, -1)
    else:
        chosen = tl.load(among + at * width + offset, count > 0, -1)
    _put(chosen, places, places < size, position, tree * num_cols, indices, entries, sources, targets)


@for_any_sizes
def _choose(
    indptr: tl.tensor,
    num_rows: tl.int64,
    names: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    most_rows: tl.int64,
    indices: tl.tensor,
    num_cols: tl.int64,
    entries: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    counts: tl.tensor,
    starts: tl.tensor,
    width: tl.int64,
    chunk_starts: tl.tensor,
    shortlists: tl.tensor,
    most: tl.int64,
    draws: tl.int32,
    seed: tl.int64,
    longest_read: tl.int64,
    chunk: tl.int64,
    most_chunks: tl.int64,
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
    num_barred: tl.int64,
    OF_CHUNKS: tl.constexpr,
    BY_COLUMN: tl.constexpr,
    OF_COLUMNS: tl.constexpr,
    LATEST: tl.constexpr,
    PICKS: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    zero = tl.full((), 0, tl.int64)
    number = zero + tl.program_id(0) // draws  # of the row, or of the chunk
    turn = zero + tl.program_id(0) % draws
    at = number
    if OF_CHUNKS:
        if number >= tl.load(chunk_starts + most_rows):
            return
        at = count_below(chunk_starts + 1, most_rows, number + 1)
        cursor = (turn * most_chunks + number) * most
        room_end = cursor + most
    elif starts is None:
        cursor = (at * draws + turn) * width
        room_end = cursor + width
    else:
        cursor = tl.load(starts + at)
        room_end = tl.load(starts + at + 1)
    room_start = cursor
    position, name, tree, first, stop = _row_at(at, indptr, num_rows, names, start, end)
    state = stream(seed, (tree if BY_COLUMN else name) * draws + turn)
    limit = zero if limits is None else tl.load(limits + tree)
    list_start = zero
    list_stop = zero
    if barred is not None:
        list_start, list_stop = _own_list(tree, first, stop, barred_indptr, barred, lists, num_barred)

    # It reads from `begin` to `finish`: entries, or places in the shortlists.
    begin = first
    finish = stop
    if OF_CHUNKS:
        begin = first + (number - tl.load(chunk_starts + at)) * chunk
        finish = tl.minimum(begin + chunk, stop)
    if PICKS > 0:  # noqa: SIM102 (the outer test is made when the kernel is compiled)
        if stop - first > longest_read:
            row = name - tree * num_rows
            early = stop - first  # the entries that are not too late
            if timeline is not None:
                last = tl.load(timeline_indptr + row + 1)
                early -= _count_late(timeline + last - early, early, first, indices, times, limit, OF_COLUMNS)
            allowed = early
            if barred is not None:
                allowed = early - _count_barred(barred, list_start, list_stop, first, stop)
            count = tl.minimum(allowed, most)
            turns = tl.arange(0, PICKS).to(tl.int64)
            picked = turns if LATEST else _pick(stream(state, row), allowed, count, turns)
            if barred is not None:
                picked = _step_over(picked, barred, barred_places, list_start, list_stop, first, stop)
            if timeline is not None:
                picked = tl.load(timeline + last - early + picked, turns < count, 0)
            _put(
                first + picked, cursor + turns, turns < count, position, tree * num_cols,
                indices, entries, sources, targets,
            )  # fmt: skip
            cursor += count
            finish = begin
    within = finish - begin
    is_listed = zero > 0
    if shortlists is not None:
        first_chunk = tl.load(chunk_starts + at)
        last_chunk = tl.load(chunk_starts + at + 1)
        is_listed = (first_chunk < last_chunk) & (last_chunk <= most_chunks)
        begin = tl.where(is_listed, (turn * most_chunks + first_chunk) * most, begin)
        finish = tl.where(is_listed, (turn * most_chunks + last_chunk) * most, finish)

    # `below` priorities, fewer than `most`, are at most `low`. `within` are at most `high`.
    low = zero - 1
    high = zero + (1 << 32)
    below = zero
    if (times is not None or weights is not None) or barred is not None:
        lowest = tl.full((ENTRIES,), _NEVER, tl.int64)
        highest = -lowest
        tally = tl.full((ENTRIES,), 0, tl.int32)
        done = begin
        while done < finish:
            _scanned, own = _priorities(
                done + tl.arange(0, ENTRIES), finish, shortlists, is_listed, first, state, limit, indices, repeats,
                times, weights, table, barred, list_start, list_stop, BY_COLUMN, OF_COLUMNS, LATEST,
            )  # fmt: skip
            lowest = tl.minimum(lowest, own)
            highest = tl.where(own == _NEVER, highest, tl.maximum(highest, own))
            tally += (own != _NEVER).to(tl.int32)
            done += ENTRIES
        low = tl.min(lowest) - 1
        high = tl.max(highest)
        within = tl.sum(tally).to(tl.int64)
    while (within > most) & (low + 1 < high):
        if weights is None and not LATEST:  # Draws are spread evenly, so the threshold can be interpolated.
            share = ((most - below).to(tl.float32) + 0.5) / (within - below + 1).to(tl.float32)
            middle = tl.minimum(low + 1 + ((high - low - 1).to(tl.float32) * share).to(tl.int64), high - 1)
        else:
            middle = (low >> 1) + (high >> 1) + (low & high & 1)
        tally = tl.full((ENTRIES,), 0, tl.int32)
        done = begin
        while done < finish:
            _scanned, own = _priorities(
                done + tl.arange(0, ENTRIES), finish, shortlists, is_listed, first, state, limit, indices, repeats,
                times, weights, table, barred, list_start, list_stop, BY_COLUMN, OF_COLUMNS, LATEST,
            )  # fmt: skip
            tally += (own <= middle).to(tl.int32)
            done += ENTRIES
        found = tl.sum(tally).to(tl.int64)
        is_enough = found >= most
        high = tl.where(is_enough, middle, high)
        within = tl.where(is_enough, found, within)
        low = tl.where(is_enough, low, middle)
        below = tl.where(is_enough, below, found)

    ties = most - below
    done = begin
    while done < finish:
        scanned, own = _priorities(
            done + tl.arange(0, ENTRIES), finish, shortlists, is_listed, first, state, limit, indices, repeats,
            times, weights, table, barred, list_start, list_stop, BY_COLUMN, OF_COLUMNS, LATEST,
        )  # fmt: skip
        is_kept = own <= high
        if within > most:  # Of those with the priority `high`, the first are kept.
            is_tied = own == high
            is_kept &= ~is_tied | (tl.cumsum(is_tied.to(tl.int32), 0) <= ties)
            ties -= tl.sum(is_tied.to(tl.int32))
        places = cursor + tl.cumsum(is_kept.to(tl.int32), 0) - 1
        _put(scanned, places, is_kept, position, tree * num_cols, indices, entries, sources, targets)
        cursor += tl.sum(is_kept.to(tl.int32))
        done += ENTRIES
    if counts is not None:
        tl.store(counts + at, cursor - room_start)
    while cursor < room_end:
        gaps = cursor + tl.arange(0, ENTRIES)
        _put(gaps * 0 - 1, gaps, gaps < room_end, position, zero, indices, entries, sources, targets)
        cursor += ENTRIES


@triton.jit
def _row_at(
    at: tl.tensor, indptr: tl.tensor, num_rows: tl.tensor, names: tl.tensor, start: tl.tensor, end: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Of the frontier's nodes: their positions, names and trees, and their rows' bounds. One beyond it is empty."""
    position = tl.load(start) + at
    exists = position < tl.load(end)
    name = tl.load(names + position, exists, 0)
    tree = name // num_rows
    row = name - tree * num_rows
    return position, name, tree, tl.load(indptr + row, exists, 0), tl.load(indptr + row + 1, exists, 0)


@triton.jit
def _own_list(
    tree: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    barred_indptr: tl.tensor,
    barred: tl.tensor,
    lists: tl.tensor,
    num_barred: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """A run of `barred` that has all that the tree may not choose of the entries from `first` to `stop`."""
    if lists is None:
        list_start = count_below(barred, num_barred, first)
        list_stop = count_below(barred, num_barred, stop)
    else:
        own = tl.load(lists + tree)
        list_start = tl.load(barred_indptr + own)
        list_stop = tl.load(barred_indptr + own + 1)
    return list_start, list_stop


@triton.jit
def _put(
    chosen: tl.tensor,
    places: tl.tensor,
    mask: tl.tensor,
    position: tl.tensor,
    first_name: tl.tensor,
    indices: tl.tensor,
    entries: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
) -> None:
    """Write entries, or -1 for none. A shortlist has no `sources` and `targets`."""
    tl.store(entries + places, chosen, mask)
    if sources is not None:
        is_entry = mask & (chosen >= 0)
        name = first_name + tl.load(indices + chosen, is_entry, 0)
        tl.store(sources + places, tl.where(is_entry, name, -1), mask)
        tl.store(targets + places, tl.where(is_entry, position, -1), mask)


@triton.jit
def _priorities(
    places: tl.tensor,
    finish: tl.tensor,
    shortlists: tl.tensor,
    is_listed: tl.tensor,
    first: tl.tensor,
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
) -> tuple[tl.tensor, tl.tensor]:
    """The entries at some places, and their priorities."""
    is_allowed = places < finish
    entries = places
    if shortlists is not None:
        shortlisted = tl.load(shortlists + places, places < tl.where(is_listed, finish, 0), -1)
        entries = tl.where(is_listed, shortlisted, places)
        is_allowed &= entries >= 0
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
    return entries, tl.where(is_allowed, out, _NEVER)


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
