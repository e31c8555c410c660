"""Sparse attention in Numba. One thread takes each row, and in backward each row and then each column.

An operand that is absent is an empty array, so that one compiled kernel serves all small inputs. A large input
repays a kernel for its own sizes, whose loops unroll.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels.activations import exp_and_expm1
from scalegnn_kernels.attention.entries import (
    Terms,
    dropped,
    fill,
    prefetch_row,
    pull_back_message,
    pull_back_score,
    pull_back_shift,
    pull_weights,
    read_message,
    scale_runs,
    score_entry,
    store_runs,
)
from scalegnn_kernels.attention.reference import LOWEST, Attended, Operands, Settings, Transposed, Upstream
from scalegnn_kernels.buffers import empty
from scalegnn_kernels.constants import Constant, with_constants
from scalegnn_kernels.hashing import mix
from scalegnn_kernels.jit import as_array, lean_kernel
from scalegnn_kernels.lanes import LANES, full, if_above, read, write
from scalegnn_kernels.randomness import keep_rule
from scalegnn_kernels.threads import count_parts, even_range, launch, row_range
from scalegnn_kernels.vectors import CACHE_LINE, multiply_add, sum_lanes

DTYPES = (torch.float32, torch.bfloat16)
_LOOKAHEAD = 4  # entries
_SPECIALISED_FROM = 1 << 21  # entries x channels
_MAX_PART_ENTRIES = 1 << 17  # A part sums the weights' gradients in fp32.


def forward(indptr: Tensor, indices: Tensor, operands: Operands, settings: Settings) -> Attended:
    terms, rows = _terms(indices, operands, settings), len(indptr) - 1
    out = empty((rows, terms.heads, terms.channels), operands.messages.dtype, "cpu")
    lse = empty((rows, terms.heads), torch.float32, "cpu")
    scores = empty((len(indices), terms.heads), torch.float32, "cpu") if settings.with_scores else None
    parts = _count_parts(indices, terms)
    launch(_forward, parts, *map(_flat, (indptr, indices, out, lse, scores)), terms, _scratch(parts, 7, terms))
    return Attended(out, lse, scores)


def backward(
    indptr: Tensor, indices: Tensor, transposed: Transposed, operands: Operands, settings: Settings, upstream: Upstream
) -> Operands:
    terms, (query, key, value, att, edge, projection) = _terms(indices, operands, settings), operands
    grad_query, grad_key = (empty(table.shape, table.dtype, "cpu") for table in (query, key))
    grad_value = grad_key[:0] if value is None else empty(value.shape, value.dtype, "cpu")
    grad_edge = empty((len(indices), terms.depth), torch.float32, "cpu")
    parts = max(_count_parts(indices, terms), len(indices) // _MAX_PART_ENTRIES)
    grad_att, grad_projection = (torch.zeros(parts, n, *query.shape[1:], dtype=torch.float32) for n in (1, terms.depth))
    given = _flat(upstream.grad.to(operands.messages.dtype)), *map(_floats, upstream[1:])
    for pattern, own, by_columns in (
        ((indptr, indices, transposed[2]), grad_query, False),
        (transposed, grad_key, True),
    ):
        outputs = tuple(map(_flat, (own, grad_value, grad_att, grad_edge, grad_projection)))
        launch(_backward, parts, *map(_flat, pattern), by_columns, terms, given, outputs, _scratch(parts, 9, terms))
    return Operands(
        grad_query,
        grad_key,
        None if value is None else grad_value,
        None if att is None else grad_att.sum((0, 1)).to(att.dtype),
        None if edge is None else grad_edge.to(edge.dtype),
        None if projection is None else grad_projection.sum(0).permute(1, 2, 0).to(projection.dtype),
    )


def head_dots(left: Tensor, right: Tensor) -> Tensor:
    """The sums of `left * right` over the last dim."""
    out = empty(right.shape[:-1], torch.float32, "cpu")
    arrays = map(_flat, (left.to(right.dtype), right, out))
    launch(_head_dots, count_parts(right.numel() // 4), *arrays, right.shape[-1])
    return out


def _terms(indices: Tensor, operands: Operands, settings: Settings) -> Terms:
    (query, key, _, att, edge, projection), (threshold, boost) = operands, keep_rule(settings.p)
    (_, heads, width), channels = query.shape, operands.messages.size(2)
    size = Constant if len(indices) * heads * channels >= _SPECIALISED_FROM else int
    return Terms(
        query=_flat(query),
        key=_flat(key),
        value=_flat(operands.messages),
        att=_floats(att),
        edge=_floats(edge),
        projection=_floats(None if projection is None else projection.permute(2, 0, 1)),
        keys=np.empty(0, np.int64) if settings.keys is None else _flat(settings.keys),
        is_additive=size(att is not None),
        drops=size(settings.keys is not None),
        heads=size(heads),
        width=size(width),
        channels=size(channels),
        depth=size(0 if edge is None else edge.size(1)),
        runs=size(1 if width == 1 else heads),
        run=size(heads if width == 1 else width),
        slope=np.float32(settings.slope),
        scale=np.float32(width**-0.5 if att is None else 1),
        seed=np.uint64(mix(settings.seed)),
        threshold=threshold,
        boost=np.float32(boost),
        first_head=settings.first_head,
    )


def _flat(tensor: Tensor | None) -> Any:
    return np.empty(0, np.float32) if tensor is None else as_array(tensor).reshape(-1)


def _floats(tensor: Tensor | None) -> Any:
    return _flat(None if tensor is None else tensor.float())


def _scratch(parts: int, count: int, terms: Terms) -> np.ndarray:
    """Rows for each part. Heads are padded to whole vectors, as a load waits long for a masked store before it."""
    size = terms.heads * -(-max(terms.width, terms.channels) // LANES) * LANES
    return np.zeros((parts, count, size + CACHE_LINE), np.float32)


def _count_parts(indices: Tensor, terms: Terms) -> int:
    return count_parts(len(indices) * (16 + terms.heads * terms.channels // 8))


@lean_kernel
def _forward(
    indptr: np.ndarray,
    indices: np.ndarray,
    out: np.ndarray,
    lse: np.ndarray,
    all_scores: np.ndarray,
    terms: Terms,
    scratch: np.ndarray,
    part: int,
    parts: int,
) -> None:
    t = with_constants(terms)
    heads, channels, last = t.heads, t.channels, len(indices) - 1
    mine = scratch[part]
    scores, peak, total, weights, factors, shift, sums = mine[0], mine[1], mine[2], mine[3], mine[4], mine[5], mine[6]
    start, stop = row_range(indptr, part, parts)
    for row in range(start, stop):
        fill(peak, 1, heads, LOWEST)
        fill(total, 1, heads, 0)
        fill(sums, heads, channels, 0)
        for entry in range(indptr[row], indptr[row + 1]):
            column, ahead = indices[np.uint64(entry)], indices[np.uint64(min(entry + _LOOKAHEAD, last))]
            prefetch_row(t.key, ahead, heads * t.width)
            score_entry(t, row, column, entry, shift, scores)
            prefetch_row(t.value, ahead, heads * channels)
            for head in range(0, heads, LANES):
                score, highest = read(scores, head, LANES), read(peak, head, LANES)
                if len(all_scores):
                    write(score, all_scores, entry * heads + head, heads - head)
                # Of the new weight and the factor for the earlier ones, one is 1.
                lower = exp_and_expm1(if_above(score, highest, highest - score, score - highest))[0]
                weight, factor = if_above(score, highest, 1, lower), if_above(score, highest, lower, 1)
                write(if_above(score, highest, score, highest), peak, head, LANES)
                write(multiply_add(factor, read(total, head, LANES), weight), total, head, LANES)
                write(factor, factors, head, LANES)
                write(dropped(t, weight, entry, head), weights, head, LANES)
            slot = 0
            for head in range(heads):
                weight, factor = full(weights[np.uint64(head)]), full(factors[np.uint64(head)])
                for channel in range(0, channels, LANES):
                    message = read_message(t, column, head * channels + channel, channels - channel, shift)
                    write(multiply_add(factor, read(sums, slot, LANES), weight * message), sums, slot, LANES)
                    slot += LANES
        for head in range(heads):
            mass = total[head] if total[head] else np.float32(1)
            lse[row * heads + head], factors[head] = peak[head] + math.log(mass), 1 / mass
        scale_runs(sums, factors, heads, channels)
        store_runs(sums, heads, channels, out, row)


@lean_kernel
def _backward(
    indptr: np.ndarray,
    indices: np.ndarray,
    order: np.ndarray,
    by_columns: bool,
    terms: Terms,
    upstream: tuple[np.ndarray, ...],
    outputs: tuple[np.ndarray, ...],
    scratch: np.ndarray,
    part: int,
    parts: int,
) -> None:
    """By rows, the gradients of the queries and of `att`. By columns, on the transposed pattern, all the others."""
    (grad, lse, delta, grad_scores), (grad_own, grad_value, grad_att, grad_edge, grad_projection) = upstream, outputs
    t = with_constants(terms)
    heads, channels, last = t.heads, t.channels, len(indices) - 1
    mine = scratch[part]
    scores, pulls, weights, slopes, shift = mine[0], mine[1], mine[2], mine[3], mine[4]
    grad_shift, sums, att_sums, value_sums = mine[5], mine[6], mine[7], mine[8]
    start, stop = row_range(indptr, part, parts)
    for own in range(start, stop):
        fill(sums, t.runs, t.run, 0)
        fill(value_sums, heads, channels, 0)
        for position in range(indptr[own], indptr[own + 1]):
            other, ahead = indices[np.uint64(position)], indices[np.uint64(min(position + _LOOKAHEAD, last))]
            if by_columns:
                row, column, entry = other, own, order[np.uint64(position)]
                prefetch_row(t.query, ahead, heads * t.width)
                prefetch_row(lse, ahead, heads)
                prefetch_row(delta, ahead, heads)
            else:
                row, column, entry = own, other, position
                prefetch_row(t.key, ahead, heads * t.width)
            score_entry(t, row, column, entry, shift, scores)
            pull_weights(t, grad, row, column, shift, pulls)
            prefetch_row(grad if by_columns else t.value, ahead, heads * channels)
            for head in range(0, heads, LANES):
                at, count = row * heads + head, heads - head
                gap = read(scores, head, LANES) - read(lse, at, count)
                weight = exp_and_expm1(if_above(gap, 0, 0, gap))[0]
                kept = dropped(t, weight, entry, head)
                slope = kept * read(pulls, head, LANES) - weight * read(delta, at, count)
                if len(grad_scores):
                    slope = slope + read(grad_scores, entry * heads + head, count)
                write(kept, weights, head, LANES)
                write(slope * t.scale, slopes, head, LANES)
            pull_back_score(t, row, column, by_columns, shift, slopes, sums, att_sums, grad_shift)
            if by_columns:
                pull_back_message(t, grad, row, weights, value_sums, grad_shift)
                pull_back_shift(t, entry, grad_shift, grad_edge, grad_projection, part)
        if by_columns and len(grad_value):
            store_runs(value_sums, heads, channels, grad_value, own)
        elif by_columns:  # The values are the keys.
            for slot in range(heads if channels == 1 else len(sums)):
                sums[slot] += value_sums[slot * LANES if channels == 1 else slot]
        store_runs(sums, t.runs, t.run, grad_own, own)
    if not by_columns:
        store_runs(att_sums, t.runs, t.run, grad_att, part)


@lean_kernel
def _head_dots(left: np.ndarray, right: np.ndarray, out: np.ndarray, channels: int, part: int, parts: int) -> None:
    start, stop = even_range(len(out), part, parts)
    for head in range(start, stop):
        total = full(0)
        for channel in range(0, channels, LANES):
            at, count = head * channels + channel, channels - channel
            total = multiply_add(read(left, at, count), read(right, at, count), total)
        out[head] = sum_lanes(total)
