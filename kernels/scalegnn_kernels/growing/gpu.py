"""The growth of a sample in Triton: a hash table finds where each name first appears, and a scan numbers those places.

The known names and then the drawn ones are *listed*, and the table holds places in that list. A slot keeps the lowest
place that reaches it. The other moves on to the next slot, unless it has the same name. So in whatever order the
programs run, the first slot of a name's run that has this name holds its lowest place.

Each program of the scan has one span of the places. It counts its own, and later adds the counts of those before it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from scalegnn_kernels import hashing
from scalegnn_kernels.gpu.indexing import for_any_sizes, programs_for
from scalegnn_kernels.growing import EdgesSoFar
from scalegnn_kernels.jit import index_dtype
from scalegnn_kernels.neighbours import Drawn

_TILE = 512
_MAX_PROGRAMS = 1024
_STEP = tl.constexpr(hashing.STEP_64)


def grow(
    names: Tensor, count: Tensor, edges: EdgesSoFar, drawn: Drawn, most_nodes: int, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    room = len(drawn.entries)
    length = len(names) + room
    most_edges = len(edges.entries) + room
    bits = (2 * length - 1).bit_length()
    table = names.new_full((1 << bits,), length, dtype=index_dtype(length + 1))
    listed = names, len(names), drawn.sources, room, table, bits
    _insert[programs_for(length, _TILE)](*listed, _TILE)

    longest = max(most_nodes, most_edges)
    span_bits = (max(_TILE, -(-longest // _MAX_PROGRAMS)) - 1).bit_length()
    programs = programs_for(longest, 1 << span_bits)
    scan = table.new_empty(room), table.new_empty(room), names.new_empty(3 * programs[0]), span_bits
    _find_firsts[programs](*listed, drawn.targets, *scan, _TILE)

    new_names = names.new_empty(most_nodes)
    new_edges = names.new_empty(most_edges, dtype=dtype), names.new_empty(most_edges), names.new_empty(most_edges)
    sizes = names.new_empty(3)
    outputs = new_names, most_nodes, *new_edges, most_edges, sizes
    _append[programs](names, len(names), count, *edges, *drawn, room, *scan, *outputs, _TILE, _MAX_PROGRAMS)
    return new_names, *new_edges, sizes


@for_any_sizes
def _insert(
    known: tl.tensor,
    most_known: tl.int64,
    drawn: tl.tensor,
    room: tl.int64,
    table: tl.tensor,
    bits: tl.int32,
    TILE: tl.constexpr,
) -> None:
    length = most_known + room  # which also marks an empty slot
    place = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    name = _name_at(place, place < length, known, most_known, drawn)
    slot = _first_slot(name, bits)
    is_moving = name >= 0
    while tl.max(is_moving.to(tl.int32)) > 0:
        held = tl.atomic_min(table + slot, place.to(table.dtype.element_ty), is_moving, sem="relaxed").to(tl.int64)
        is_moving &= held != length
        other = _name_at(held, is_moving, known, most_known, drawn)
        is_moving &= other != name
        name = tl.where(held > place, other, name)
        place = tl.maximum(held, place)
        slot = _next_slot(slot, bits)


@for_any_sizes
def _find_firsts(
    known: tl.tensor,
    most_known: tl.int64,
    drawn: tl.tensor,
    room: tl.int64,
    table: tl.tensor,
    bits: tl.int32,
    targets: tl.tensor,
    firsts: tl.tensor,
    ranks: tl.tensor,
    totals: tl.tensor,
    span_bits: tl.int32,
    TILE: tl.constexpr,
) -> None:
    """Where each drawn name is first listed, and for a new one, its rank among the span's."""
    start = tl.program_id(0).to(tl.int64) << span_bits
    stop = tl.minimum((tl.program_id(0).to(tl.int64) + 1) << span_bits, room)
    new = tl.full((), 0, tl.int32)
    kept = tl.full((TILE,), 0, tl.int32)
    loops = kept
    while start < stop:
        at = start + tl.arange(0, TILE)
        name = tl.load(drawn + at, at < stop, -1)
        slot = _first_slot(name, bits)
        first = tl.full((TILE,), -1, tl.int64)
        is_looking = name >= 0
        while tl.max(is_looking.to(tl.int32)) > 0:
            first = tl.where(is_looking, tl.load(table + slot, is_looking, 0).to(tl.int64), first)
            is_looking &= _name_at(first, is_looking, known, most_known, drawn) != name
            slot = _next_slot(slot, bits)
        is_new = first == most_known + at
        tl.store(firsts + at, first, at < stop)
        tl.store(ranks + at, new + tl.cumsum(is_new.to(tl.int32), 0) - 1, is_new)
        new += tl.sum(is_new.to(tl.int32))
        kept += (name >= 0).to(tl.int32)
        is_known = (name >= 0) & (first < most_known)
        loops += (is_known & (first == tl.load(targets + at, is_known, -1))).to(tl.int32)
        start += TILE
    tl.store(totals + 3 * tl.program_id(0), new)
    tl.store(totals + 3 * tl.program_id(0) + 1, tl.sum(kept))
    tl.store(totals + 3 * tl.program_id(0) + 2, tl.sum(loops))


@for_any_sizes
def _append(
    known: tl.tensor,
    most_known: tl.int64,
    num_known: tl.tensor,
    old_sources: tl.tensor,
    old_targets: tl.tensor,
    old_entries: tl.tensor,
    num_old: tl.tensor,
    drawn_entries: tl.tensor,
    drawn: tl.tensor,
    drawn_targets: tl.tensor,
    room: tl.int64,
    firsts: tl.tensor,
    ranks: tl.tensor,
    totals: tl.tensor,
    span_bits: tl.int32,
    names: tl.tensor,
    most_nodes: tl.int64,
    sources: tl.tensor,
    targets: tl.tensor,
    entries: tl.tensor,
    most_edges: tl.int64,
    sizes: tl.tensor,
    TILE: tl.constexpr,
    PROGRAMS: tl.constexpr,
) -> None:
    programs = tl.arange(0, PROGRAMS)
    exists = programs < tl.num_programs(0)
    new = tl.load(totals + 3 * programs, exists, 0)
    kept = tl.load(totals + 3 * programs + 1, exists, 0)
    old_nodes = tl.load(num_known)
    old_edges = tl.load(num_old)
    num_nodes = old_nodes + tl.sum(new)
    num_edges = old_edges + tl.sum(kept)
    if tl.program_id(0) == 0:
        tl.store(sizes, num_nodes)
        tl.store(sizes + 1, num_edges)
        tl.store(sizes + 2, tl.sum(tl.load(totals + 3 * programs + 2, exists, 0)))
    first_numbers = old_nodes + tl.cumsum(new, 0) - new  # of each span's new nodes
    cursor = old_edges + tl.sum(tl.where(programs < tl.program_id(0), kept, 0))

    start = tl.program_id(0).to(tl.int64) << span_bits
    stop = (tl.program_id(0).to(tl.int64) + 1) << span_bits
    while start < stop:
        at = start + tl.arange(0, TILE)
        _carry_over(at, known, old_nodes, names, num_nodes, most_nodes)
        _carry_over(at, old_sources, old_edges, sources, num_edges, most_edges)
        _carry_over(at, old_targets, old_edges, targets, num_edges, most_edges)
        _carry_over(at, old_entries, old_edges, entries, num_edges, most_edges)

        first = tl.load(firsts + at, at < room, -1).to(tl.int64)
        among_drawn = first - most_known
        is_drawn = among_drawn >= 0
        span = tl.where(is_drawn, among_drawn >> span_bits, 0).to(tl.int32)
        number = tl.where(
            is_drawn, tl.gather(first_numbers, span, 0) + tl.load(ranks + among_drawn, is_drawn, 0), first
        )
        is_new = among_drawn == at
        tl.store(names + number, tl.load(drawn + at, is_new, 0), is_new)

        is_kept = first >= 0
        places = cursor + tl.cumsum(is_kept.to(tl.int32), 0) - 1
        tl.store(sources + places, number, is_kept)
        tl.store(targets + places, tl.load(drawn_targets + at, is_kept, 0), is_kept)
        tl.store(entries + places, tl.load(drawn_entries + at, is_kept, 0), is_kept)
        cursor += tl.sum(is_kept.to(tl.int32))
        start += TILE


@triton.jit
def _carry_over(
    at: tl.tensor, old: tl.tensor, num_old: tl.tensor, out: tl.tensor, count: tl.tensor, length: tl.tensor
) -> None:
    """Write what lies before the new values, and the -1 behind them."""
    tl.store(out + at, tl.load(old + at, at < num_old, -1), (at < num_old) | ((at >= count) & (at < length)))


@triton.jit
def _name_at(place: tl.tensor, mask: tl.tensor, known: tl.tensor, most_known: tl.tensor, drawn: tl.tensor) -> tl.tensor:
    is_known = place < most_known
    of_known = tl.load(known + place, mask & is_known, -1)
    return tl.where(is_known, of_known, tl.load(drawn + (place - most_known), mask & ~is_known, -1))


@triton.jit
def _first_slot(name: tl.tensor, bits: tl.tensor) -> tl.tensor:
    return ((name.to(tl.uint64) * _STEP) >> (64 - bits).to(tl.uint64)).to(tl.int64)


@triton.jit
def _next_slot(slot: tl.tensor, bits: tl.tensor) -> tl.tensor:
    return tl.where((slot + 1) >> bits > 0, 0, slot + 1)
