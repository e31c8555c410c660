"""Sparse attention in Triton: a program for each row, or in backward's second pass each column, and group of heads.

As in the product, the entries are also cut into chunks of equal size. A first launch serves each chunk that lies
inside one row, and that row's program merges those results in place of their entries. Only the gradients of edge
features and of their projection are added by atomics.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from scalegnn_kernels.attention import reference
from scalegnn_kernels.attention.reference import Attended, Operands, Settings, Transposed, Upstream
from scalegnn_kernels.gpu.elements import levels
from scalegnn_kernels.hashing import mix, signed
from scalegnn_kernels.product.gpu import row_of
from scalegnn_kernels.randomness import keep_rule

_CHUNK = 512
_TILE, _MAX_COLUMNS = 1024, 128
_COPIES = tl.constexpr(64)  # of the projection's gradient, so that few programs add to one address at once
_LOWEST = tl.constexpr(reference.LOWEST)
_CHANGING = ["num_rows", "seed", "threshold", "first_head"]


def forward(indptr: Tensor, indices: Tensor, operands: Operands, settings: Settings) -> Attended:
    like, rows = operands.messages, len(indptr) - 1
    out, lse = like.new_empty(rows, *like.shape[1:]), _floats(like, rows, like.size(1))
    scores = _floats(like, len(indices), like.size(1)) if settings.with_scores else None
    _launch(_attend, indptr, indices, operands, settings, (out, lse), scores)
    return Attended(out, lse, scores)


def backward(
    indptr: Tensor, indices: Tensor, transposed: Transposed, operands: Operands, settings: Settings, upstream: Upstream
) -> Operands:
    query, key, value, att, edge, projection = operands
    given = [None if tensor is None else tensor.contiguous() for tensor in upstream]
    grad_query, att_rows = query.new_empty(query.shape), None if att is None else _floats(query, *query.shape)
    _launch(_pull_back, indptr, indices, operands, settings, (grad_query, att_rows), False, None, *given, None, None)
    grad_key, grad_value = key.new_empty(key.shape), operands.messages.new_empty(operands.messages.shape)
    grad_edge = None if edge is None else _floats(edge, *edge.shape).zero_()
    copies = None if projection is None else _floats(projection, _COPIES.value, *projection.shape).zero_()
    outputs = grad_key, grad_value
    _launch(_pull_back, *transposed[:2], operands, settings, outputs, True, transposed[2], *given, grad_edge, copies)
    keys = (grad_key.add_(grad_value), None) if value is None else outputs
    grad_att, grad_projection = (None if parts is None else parts.sum(0) for parts in (att_rows, copies))
    found: list[Any] = [grad_query, *keys, grad_att, grad_edge, grad_projection]
    return Operands._make(t if t is None else grad.to(t.dtype) for grad, t in zip(found, operands, strict=True))


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def _launch(
    kernel: Any, indptr: Tensor, indices: Tensor, operands: Operands, settings: Settings, outputs: Any, *others: Any
) -> None:
    """First for the chunks, and then for the rows. Each kernel has two `outputs`, with a row for each program."""
    (_, heads, width), channels, edge = operands.query.shape, operands.messages.size(2), operands.edge
    tensors = (*operands._replace(value=operands.messages), settings.keys)
    arguments = [None if tensor is None else tensor.contiguous() for tensor in tensors]
    sizes = len(indptr) - 1, heads, width, channels, 0 if edge is None else edge.size(1)
    noise = signed(mix(settings.seed)), *keep_rule(settings.p), settings.first_head
    rest = *others, indptr, indices, *arguments, *sizes, settings.slope, width**-0.5, *noise
    padded = {"WIDTH": triton.next_power_of_2(width), "CHANNELS": triton.next_power_of_2(channels)}
    group = min(triton.next_power_of_2(heads), max(1, _MAX_COLUMNS // max(padded.values())))
    tile = {"ENTRIES": min(32, max(1, _TILE // (group * max(padded.values())))), "HEADS": group, "CHUNK": _CHUNK}
    chunks, groups = len(indices) // _CHUNK, triton.cdiv(heads, group)
    partials = [None if out is None else _floats(out, max(1, chunks), *out.shape[1:]) for out in outputs]
    if chunks:
        kernel[chunks, groups](*partials, None, None, *rest, **padded, **tile)
    kernel[len(indptr) - 1, groups](*outputs, *partials, *rest, **padded, **tile)


@triton.jit(do_not_specialize=_CHANGING)
def _attend(
    out: tl.tensor,
    lse: tl.tensor,
    chunk_out: tl.tensor,
    chunk_lse: tl.tensor,
    all_scores: tl.tensor,
    indptr: tl.tensor,
    indices: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    att: tl.tensor,
    edge: tl.tensor,
    projection: tl.tensor,
    keys: tl.tensor,
    num_rows: tl.int64,
    num_heads: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
    depth: tl.tensor,
    slope: tl.float32,
    scale: tl.float32,
    seed: tl.int64,
    threshold: tl.int32,
    boost: tl.float32,
    first_head: tl.int32,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    ENTRIES: tl.constexpr,
    HEADS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    slot, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    row, start, stop, first, last = _work(indptr, num_rows, chunk_out is None, CHUNK)
    narrow, wide = _table(heads, num_heads, width, WIDTH), _table(heads, num_heads, channels, CHANNELS)
    peak, total = tl.full((HEADS,), _LOWEST, tl.float32), tl.zeros((HEADS,), tl.float32)
    sums = tl.zeros((HEADS, CHANNELS), tl.float32)
    while start < stop:
        entries, inside = _entries(start, stop, first, last, ENTRIES, CHUNK)
        rows, columns = row + tl.zeros_like(entries), tl.load(indices + entries, inside, 0).to(tl.int64)
        operands = _operands(
            query, key, value, att, edge, projection, depth, rows, columns, entries, inside, narrow, wide
        )
        scores = _scores(operands[0], operands[1], att, narrow, slope, scale)
        if all_scores is not None:
            mask = inside[:, None] & (heads < num_heads)[None, :]
            tl.store(all_scores + entries[:, None] * num_heads + heads[None, :], scores, mask)
        highest = tl.maximum(peak, tl.max(tl.where(inside[:, None], scores, _LOWEST), 0))
        weights = tl.where(inside[:, None], tl.exp(tl.where(inside[:, None], scores - highest[None, :], 0.0)), 0.0)
        kept = _dropped(weights, keys, entries, inside, heads + first_head, seed, threshold, boost)
        shrink = tl.exp(peak - highest)
        peak, total = highest, total * shrink + tl.sum(weights, 0)
        sums = sums * shrink[:, None] + tl.sum(kept[:, :, None] * operands[2], 0)
        start += ENTRIES
    if chunk_out is not None:
        while first < last:
            score = tl.load(chunk_lse + first * num_heads + heads, heads < num_heads, 0.0)
            highest = tl.maximum(peak, score)
            shrink, weight = tl.exp(peak - highest), tl.exp(score - highest)
            peak, total = highest, total * shrink + weight
            sums = sums * shrink[:, None] + weight[:, None] * _load(chunk_out, first, wide)
            first += 1
    total = tl.where(total == 0, 1.0, total)
    tl.store(lse + slot * num_heads + heads, peak + tl.log(total), heads < num_heads)
    _finish(out, None, sums / total[:, None], slot, first, last, wide)


@triton.jit(do_not_specialize=_CHANGING)
def _pull_back(
    grad_own: tl.tensor,
    grad_second: tl.tensor,
    chunk_own: tl.tensor,
    chunk_second: tl.tensor,
    BY_COLUMNS: tl.constexpr,
    order: tl.tensor,
    grad: tl.tensor,
    lse: tl.tensor,
    delta: tl.tensor,
    grad_scores: tl.tensor,
    grad_edge: tl.tensor,
    grad_projection: tl.tensor,
    indptr: tl.tensor,
    indices: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    att: tl.tensor,
    edge: tl.tensor,
    projection: tl.tensor,
    keys: tl.tensor,
    num_rows: tl.int64,
    num_heads: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
    depth: tl.tensor,
    slope: tl.float32,
    scale: tl.float32,
    seed: tl.int64,
    threshold: tl.int32,
    boost: tl.float32,
    first_head: tl.int32,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    ENTRIES: tl.constexpr,
    HEADS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """By rows, the gradients of the query and of `att`. By columns, those of the key and the value."""
    slot, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * HEADS + tl.arange(0, HEADS)
    own, start, stop, first, last = _work(indptr, num_rows, chunk_own is None, CHUNK)
    narrow, wide = _table(heads, num_heads, width, WIDTH), _table(heads, num_heads, channels, CHANNELS)
    sums, att_sums = tl.zeros((HEADS, WIDTH), tl.float32), tl.zeros((HEADS, WIDTH), tl.float32)
    value_sums = tl.zeros((HEADS, CHANNELS), tl.float32)
    while start < stop:
        entries, inside = _entries(start, stop, first, last, ENTRIES, CHUNK)
        rows, columns = own + tl.zeros_like(entries), tl.load(indices + entries, inside, 0).to(tl.int64)
        if BY_COLUMNS:
            rows, columns = columns, rows
        if order is not None:
            entries = tl.load(order + entries, inside, 0).to(tl.int64)
        q, k, v = _operands(
            query, key, value, att, edge, projection, depth, rows, columns, entries, inside, narrow, wide
        )
        at, mask = rows[:, None] * num_heads + heads[None, :], inside[:, None] & (heads < num_heads)[None, :]
        gaps = _scores(q, k, att, narrow, slope, scale) - tl.load(lse + at, mask, 0.0)
        weights = tl.where(mask, tl.exp(tl.where(gaps > 0, 0.0, gaps)), 0.0)
        kept = _dropped(weights, keys, entries, inside, heads + first_head, seed, threshold, boost)
        pulls = _gather(grad, rows, inside, wide)
        slopes = kept * tl.sum(pulls * v, 2) - weights * tl.load(delta + at, mask, 0.0)
        if grad_scores is not None:
            slopes += tl.load(grad_scores + entries[:, None] * num_heads + heads[None, :], mask, 0.0)
        if att is None:
            terms = slopes[:, :, None] * scale * (q if BY_COLUMNS else k)
        else:
            terms = slopes[:, :, None] * tl.where(q + k > 0, 1.0, slope)
            att_sums += tl.sum(terms * (q + k), 0)
            terms *= _load(att, 0, narrow)[None, :, :]
        sums += tl.sum(terms, 0)
        value_sums += tl.sum(kept[:, :, None] * pulls, 0)
        if grad_edge is not None:
            if att is None:
                terms += kept[:, :, None] * pulls
            _pull_back_shift(terms, edge, projection, grad_edge, grad_projection, depth, entries, inside, narrow)
        start += ENTRIES
    _finish(grad_own, chunk_own, sums, slot, first, last, narrow)
    if BY_COLUMNS:
        _finish(grad_second, chunk_second, value_sums, slot, first, last, wide)
    elif att is not None:
        _finish(grad_second, chunk_second, att_sums, slot, first, last, narrow)


@triton.jit
def _work(indptr: tl.tensor, num_rows: tl.tensor, IS_CHUNK: tl.constexpr, CHUNK: tl.constexpr) -> tl.tuple:
    """This program's row, the range of its entries less those of the chunks, and the range of those chunks."""
    slot = tl.program_id(0).to(tl.int64)
    if IS_CHUNK:
        start, first, last = slot * CHUNK, slot * 0, slot * 0
        row = row_of(indptr, num_rows, start)
        stop = tl.where(tl.load(indptr + row + 1) >= start + CHUNK, start + CHUNK, start)
    else:
        row, start, stop = slot, tl.load(indptr + slot), tl.load(indptr + slot + 1)
        first = (start + CHUNK - 1) // CHUNK
        last = tl.maximum(first, stop // CHUNK)
    return row, start, stop - (last - first) * CHUNK, first, last


@triton.jit
def _entries(
    start: tl.tensor, stop: tl.tensor, first: tl.tensor, last: tl.tensor, ENTRIES: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tuple:
    places = start + tl.arange(0, ENTRIES)
    return places + tl.where(places >= first * CHUNK, (last - first) * CHUNK, 0), places < stop


@triton.jit
def _table(heads: tl.tensor, num_heads: tl.tensor, width: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """Of a row of `[num_heads, width]`: this program's offsets, which of them exist, and the row's length."""
    columns = tl.arange(0, WIDTH)[None, :]
    return heads[:, None] * width + columns, (heads < num_heads)[:, None] & (columns < width), num_heads * width


@triton.jit
def _load(table: tl.tensor, row: tl.tensor, shape: tl.tuple) -> tl.tensor:
    return tl.load(table + row * shape[2] + shape[0], shape[1], 0.0).to(tl.float32)


@triton.jit
def _gather(table: tl.tensor, rows: tl.tensor, inside: tl.tensor, shape: tl.tuple) -> tl.tensor:
    offsets = rows[:, None, None] * shape[2] + shape[0][None, :, :]
    return tl.load(table + offsets, inside[:, None, None] & shape[1][None, :, :], 0.0).to(tl.float32)


@triton.jit
def _finish(
    table: tl.tensor,
    chunks: tl.tensor,
    sums: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    shape: tl.tuple,
) -> None:
    if chunks is not None:
        while first < last:
            sums += _load(chunks, first, shape)
            first += 1
    tl.store(table + row * shape[2] + shape[0], sums, shape[1])


@triton.jit
def _operands(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    att: tl.tensor,
    edge: tl.tensor,
    projection: tl.tensor,
    depth: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    entries: tl.tensor,
    inside: tl.tensor,
    narrow: tl.tuple,
    wide: tl.tuple,
) -> tl.tuple:
    """Each entry's query, shifted key and message."""
    k, v = _gather(key, columns, inside, narrow), _gather(value, columns, inside, wide)
    if edge is not None:
        shifts, feature = tl.zeros_like(k), tl.zeros((), tl.int32)
        while feature < depth:
            values = tl.load(edge + entries * depth + feature, inside, 0.0).to(tl.float32)
            weights = tl.load(projection + narrow[0] * depth + feature, narrow[1], 0.0).to(tl.float32)
            shifts += values[:, None, None] * weights[None, :, :]
            feature += 1
        k += shifts
        if att is None:
            v += shifts
    return _gather(query, rows, inside, narrow), k, v


@triton.jit
def _pull_back_shift(
    grad: tl.tensor,
    edge: tl.tensor,
    projection: tl.tensor,
    grad_edge: tl.tensor,
    grad_projection: tl.tensor,
    depth: tl.tensor,
    entries: tl.tensor,
    inside: tl.tensor,
    narrow: tl.tuple,
) -> None:
    copy, feature = grad_projection + tl.program_id(0) % _COPIES * narrow[2] * depth, tl.zeros((), tl.int32)
    while feature < depth:
        values = tl.load(edge + entries * depth + feature, inside, 0.0).to(tl.float32)
        weights = tl.load(projection + narrow[0] * depth + feature, narrow[1], 0.0).to(tl.float32)
        tl.atomic_add(grad_edge + entries * depth + feature, tl.sum(tl.sum(grad * weights[None, :, :], 2), 1), inside)
        tl.atomic_add(copy + narrow[0] * depth + feature, tl.sum(grad * values[:, None, None], 0), narrow[1])
        feature += 1


@triton.jit
def _scores(
    q: tl.tensor, k: tl.tensor, att: tl.tensor, narrow: tl.tuple, slope: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    if att is None:
        terms = q * k * scale
    else:
        terms = tl.where(q + k > 0, q + k, (q + k) * slope) * _load(att, 0, narrow)[None, :, :]
    return tl.sum(terms, 2)


@triton.jit
def _dropped(
    weights: tl.tensor,
    keys: tl.tensor,
    entries: tl.tensor,
    inside: tl.tensor,
    heads: tl.tensor,
    seed: tl.tensor,
    threshold: tl.tensor,
    boost: tl.tensor,
) -> tl.tensor:
    if keys is not None:
        drawn = levels(seed, tl.load(keys + entries, inside, 0)[:, None], heads[None, :])
        weights = tl.where(drawn >= threshold, weights * boost, 0.0)
    return weights
