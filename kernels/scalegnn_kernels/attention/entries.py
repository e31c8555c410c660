"""The Numba kernels' work on one entry, and on their rows of scratch."""

from typing import Any, NamedTuple

import numpy as np

from scalegnn_kernels.hashing import stream
from scalegnn_kernels.jit import helper
from scalegnn_kernels.lanes import LANES, Vector, full, if_above, keep_drawn, read, write
from scalegnn_kernels.vectors import CACHE_LINE, multiply_add, prefetch, sum_lanes


class Terms(NamedTuple):
    """The operands, flat, and the settings."""

    query: Any
    key: Any
    value: Any
    att: Any
    edge: Any
    projection: Any  # [D, H * S]
    keys: Any
    is_additive: int
    drops: int
    heads: int
    width: int  # S
    channels: int  # C
    depth: int  # D
    # Scores go through the channels of one head after the other. Heads of one channel form a single run instead.
    runs: int
    run: int
    slope: Any
    scale: Any
    seed: Any
    threshold: int
    boost: Any
    first_head: int


@helper
def score_entry(t: Terms, row: int, column: int, entry: int, shift: np.ndarray, scores: np.ndarray) -> None:
    """Fill in an entry's shift and its scores."""
    width = t.heads * t.width
    for at in range(0, width if t.depth else 0, LANES):
        total = full(0)
        for feature in range(t.depth):
            weights = read(t.projection, feature * width + at, width - at)
            total = multiply_add(t.edge[np.uint64(entry * t.depth + feature)], weights, total)
        write(total, shift, at, LANES)
    for head in range(t.runs):
        total = full(0)
        for channel in range(0, t.run, LANES):
            at, count = head * t.run + channel, t.run - channel
            query, key = _query_and_key(t, row, column, at, count, shift)
            if t.is_additive:
                term = read(t.att, at, count) * if_above(query + key, 0, query + key, (query + key) * t.slope)
            else:
                term = query * key
            if t.width == 1:
                write(term, scores, channel, LANES)
            total = total + term
        if t.width > 1:
            scores[np.uint64(head)] = sum_lanes(total) * t.scale


@helper
def pull_weights(t: Terms, grad: np.ndarray, row: int, column: int, shift: np.ndarray, pulls: np.ndarray) -> None:
    """The gradient of each head's weight."""
    for head in range(t.heads):
        total = full(0)
        for channel in range(0, t.channels, LANES):
            at, count = head * t.channels + channel, t.channels - channel
            pull = read(grad, row * t.heads * t.channels + at, count)
            total = multiply_add(pull, read_message(t, column, at, count, shift), total)
        pulls[np.uint64(head)] = sum_lanes(total)


@helper
def pull_back_score(
    t: Terms,
    row: int,
    column: int,
    by_columns: bool,
    shift: np.ndarray,
    slopes: np.ndarray,
    sums: np.ndarray,
    att_sums: np.ndarray,
    grad_shift: np.ndarray,
) -> None:
    """Add the gradient of the key, by columns, or else of the query, to `sums`."""
    slot = 0
    for head in range(t.runs):
        for channel in range(0, t.run, LANES):
            at, count = head * t.run + channel, t.run - channel
            slope = read(slopes, channel, count) if t.width == 1 else full(slopes[np.uint64(head)])
            query, key = _query_and_key(t, row, column, at, count, shift)
            if t.is_additive:
                slope = if_above(query + key, 0, slope, slope * t.slope)
                term = slope * read(t.att, at, count)
                if not by_columns:
                    _add(slope * (query + key), att_sums, slot)
            else:
                term = slope * (query if by_columns else key)
            _add(term, sums, slot)
            if t.depth:
                write(term, grad_shift, at, count)
            slot += LANES


@helper
def pull_back_message(
    t: Terms, grad: np.ndarray, row: int, weights: np.ndarray, sums: np.ndarray, grad_shift: np.ndarray
) -> None:
    slot = 0
    for head in range(t.heads):
        for channel in range(0, t.channels, LANES):
            at, count = head * t.channels + channel, t.channels - channel
            term = read(grad, row * t.heads * t.channels + at, count) * weights[np.uint64(head)]
            _add(term, sums, slot)
            if t.depth and not t.is_additive:
                write(read(grad_shift, at, count) + term, grad_shift, at, count)
            slot += LANES


@helper
def pull_back_shift(
    t: Terms, entry: int, grad_shift: np.ndarray, grad_edge: np.ndarray, grad_projection: np.ndarray, part: int
) -> None:
    width = t.heads * t.width
    for feature in range(t.depth):
        total, value = full(0), t.edge[np.uint64(entry * t.depth + feature)]
        for at in range(0, width, LANES):
            grad, mine = read(grad_shift, at, width - at), (part * t.depth + feature) * width + at
            total = multiply_add(grad, read(t.projection, feature * width + at, width - at), total)
            write(multiply_add(value, grad, read(grad_projection, mine, width - at)), grad_projection, mine, width - at)
        grad_edge[np.uint64(entry * t.depth + feature)] = sum_lanes(total)


@helper
def _query_and_key(t: Terms, row: int, column: int, at: int, count: int, shift: np.ndarray) -> tuple[Vector, Vector]:
    width = t.heads * t.width
    key = read(t.key, column * width + at, count)
    return read(t.query, row * width + at, count), key + read(shift, at, count) if t.depth else key


@helper
def read_message(t: Terms, column: int, at: int, count: int, shift: np.ndarray) -> Vector:
    value = read(t.value, column * t.heads * t.channels + at, count)
    return value + read(shift, at, count) if t.depth and not t.is_additive else value


@helper
def dropped(t: Terms, weights: Vector, entry: int, head: int) -> Vector:
    if not t.drops:
        return weights
    return keep_drawn(weights * t.boost, stream(t.seed, t.keys[np.uint64(entry)]), t.first_head + head, t.threshold)


@helper
def fill(scratch: np.ndarray, runs: int, run: int, value: float) -> None:
    for slot in range(0, runs * -(-run // LANES) * LANES, LANES):
        write(full(value), scratch, slot, LANES)


@helper
def _add(vector: Vector, scratch: np.ndarray, slot: int) -> None:
    write(read(scratch, slot, LANES) + vector, scratch, slot, LANES)


@helper
def scale_runs(scratch: np.ndarray, factors: np.ndarray, runs: int, run: int) -> None:
    slot = 0
    for index in range(runs):
        for _ in range(0, run, LANES):
            write(read(scratch, slot, LANES) * factors[index], scratch, slot, LANES)
            slot += LANES


@helper
def store_runs(scratch: np.ndarray, runs: int, run: int, table: np.ndarray, row: int) -> None:
    """Write padded runs as one row of a table."""
    slot = 0
    for index in range(runs):
        for channel in range(0, run, LANES):
            write(read(scratch, slot, LANES), table, (row * runs + index) * run + channel, run - channel)
            slot += LANES


@helper
def prefetch_row(table: np.ndarray, row: int, width: int) -> None:
    for at in range(0, width, CACHE_LINE // 4):  # Numba knows an itemsize only at run time.
        prefetch(table, row * width + at)
