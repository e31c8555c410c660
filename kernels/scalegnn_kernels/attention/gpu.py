"""Sparse attention in Triton. Hubs are split as in the product.

A *unit* is one head of one row, or in backward's second pass of one column. A table `[nodes, heads, channels]` is read
as `[units, channels]`, and a warp serves one unit or several. So no number of heads is padded.

Nothing is added by atomics, so each run gives the same bits.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from scalegnn_kernels.attention import reference
from scalegnn_kernels.attention.reference import Attended, Operands, Settings, Transposed, Upstream
from scalegnn_kernels.gpu import tiles
from scalegnn_kernels.gpu.elements import levels
from scalegnn_kernels.gpu.spans import Spans, own_slots, read_indices, spans_of, write_rows
from scalegnn_kernels.gpu.tiles import TILES, WarpTile, count_blocks
from scalegnn_kernels.hashing import mix, signed
from scalegnn_kernels.randomness import keep_rule
from scalegnn_kernels.rows import row_indices

_SHIFTS_AT_ONCE = 2**24  # elements of the shifts' gradient, or of the features', for a run of entries at a time
_LOWEST = tl.constexpr(reference.LOWEST)
_jit = triton.jit(
    do_not_specialize=["num_rows", "chunk_bits", "first", "count", "seed", "threshold", "first_head"],
    do_not_specialize_on_alignment=[
        "indptr",
        "indices",
        "rows",
        "order",
        "edge",
        "keys",
        "lse",
        "delta",
        "grad_scores",
    ],
)


class Sizes(NamedTuple):
    """What is compiled into a kernel."""

    heads: int
    width: int  # of a query or a key
    channels: int  # of a message
    depth: int  # of an edge's features
    units: int  # of a program
    entries: int  # of each unit, in a turn


class Inputs(NamedTuple):
    """A kernel's operands and settings. A table that is absent is `None`."""

    query: tl.tensor
    key: tl.tensor
    message: tl.tensor
    att: tl.tensor  # the rows for the program's units, already read
    edge: tl.tensor
    projection: tl.tensor  # `[depth, heads, width]`
    keys: tl.tensor
    slope: tl.tensor
    scale: tl.tensor
    seed: tl.tensor
    threshold: tl.tensor
    boost: tl.tensor
    first_head: tl.tensor


class OfColumn(NamedTuple):
    """What an entry takes from its column."""

    key: tl.tensor
    message: tl.tensor


class OfRow(NamedTuple):
    """What an entry takes from its row, in backward."""

    query: tl.tensor
    grad: tl.tensor
    lse: tl.tensor
    delta: tl.tensor


class Softmax(NamedTuple):
    """A weighted sum so far. Its weights are `exp(score - peak)`, and add up to `total`."""

    peak: tl.tensor
    total: tl.tensor
    sums: tl.tensor


class Pulled(NamedTuple):
    """An entry's terms of the gradients."""

    query: tl.tensor
    key: tl.tensor
    message: tl.tensor
    att: tl.tensor


def forward(
    indptr: Tensor, indices: Tensor, operands: Operands, settings: Settings, tile: WarpTile = TILES[0]
) -> Attended:
    like = operands.messages
    num_rows = len(indptr) - 1
    out = like.new_empty(num_rows, *like.shape[1:])
    lse = _floats(like, num_rows, like.size(1))
    scores = _floats(like, len(indices), like.size(1)) if settings.with_scores else None
    _Launcher(operands, settings, tile, tables=1).by_units(_attend, (out, lse), indptr, indices, scores)
    return Attended(out, lse, scores)


def backward(
    indptr: Tensor,
    indices: Tensor,
    transposed: Transposed,
    operands: Operands,
    settings: Settings,
    upstream: Upstream,
    tile: WarpTile = TILES[0],
) -> Operands:
    query, key, value, att, edge, projection = operands
    launcher = _Launcher(operands, settings, tile, tables=2)
    given = [_contiguous(tensor) for tensor in upstream]

    grad_query = query.new_empty(query.shape)
    att_by_row = None if att is None else _floats(query, *query.shape)
    launcher.by_units(_pull_back, (grad_query, att_by_row), indptr, indices, False, None, *given)
    grad_att = None if att is None or att_by_row is None else att_by_row.sum(0).to(att.dtype)

    grad_key = key.new_empty(key.shape)
    grad_value = None if value is None else value.new_empty(value.shape)
    launcher.by_units(_pull_back, (grad_key, grad_value), *transposed[:2], True, transposed[2], *given)

    if edge is None or projection is None:
        return Operands(grad_query, grad_key, grad_value, grad_att)
    of_shifts = _edge_gradients(launcher, indptr, indices, edge, projection, given)
    return Operands(grad_query, grad_key, grad_value, grad_att, *of_shifts)


def _edge_gradients(
    launcher: "_Launcher", indptr: Tensor, indices: Tensor, edge: Tensor, projection: Tensor, given: list[Any]
) -> tuple[Tensor, Tensor]:
    """Those of `edge` and of `projection`, by dense products with the gradient of the shifts."""
    weights = projection.flatten(0, 1).float()
    grad_edge = edge.new_empty(edge.shape)
    grad_weights = torch.zeros_like(weights)
    rows = row_indices(indptr, len(indices))
    step = max(1, _SHIFTS_AT_ONCE // max(weights.shape))
    for first in range(0, len(indices), step):
        features = edge[first : first + step].float()
        grad_shifts = _floats(edge, len(features), len(weights))
        count = len(features)
        launcher.launch(_pull_back_shifts, launcher.tile, count, grad_shifts, rows, indices, first, count, *given)
        grad_edge[first : first + step] = grad_shifts @ weights
        grad_weights += grad_shifts.t() @ features
    return grad_edge, grad_weights.reshape(projection.shape).to(projection.dtype)


class _Launcher:
    """The arguments that all kernels end with.

    Args:
        tables: How many wide tables an entry's turn holds in registers, against the one that `tile` is meant for.
    """

    def __init__(self, operands: Operands, settings: Settings, tile: WarpTile, tables: int) -> None:
        query, key, value, att, edge, projection = operands
        self._operands = operands
        self._tables = tables
        # Lanes pass each entry's weight on, which would take a barrier in a program of several warps.
        self.tile = tile._replace(warps=1)
        if projection is not None:
            projection = projection.permute(2, 0, 1)
        tensors = map(_contiguous, (query, key, value, att, edge, projection, settings.keys))
        noise = signed(mix(settings.seed)), *keep_rule(settings.p), settings.first_head
        self._arguments = *tensors, settings.slope, query.size(2) ** -0.5, *noise

    def launch(self, kernel: Any, tile: WarpTile, count: int, *first_arguments: Any) -> None:
        """For all heads of so many rows, chunks or entries."""
        _, heads, width = self._operands.query.shape
        messages = self._operands.messages
        extent = tiles.of_whole_rows(tile, max(width, messages.size(2)), messages.itemsize)
        # A load of 16-bit numbers takes twice the registers once they are widened.
        entries = max(1, extent.entries * messages.itemsize // 4 // (self._tables if width > 1 else 1))
        depth = 0 if self._operands.edge is None else self._operands.edge.size(1)
        sizes = Sizes(heads, width, messages.size(2), depth, extent.rows, entries)
        programs = count_blocks(count * heads, extent.rows)
        kernel[(programs,)](*first_arguments, *self._arguments, SIZES=sizes, num_warps=extent.warps)

    def by_units(self, kernel: Any, outputs: tuple[Any, Any], indptr: Tensor, indices: Tensor, *others: Any) -> None:
        """First for the chunks, and then for the rows."""
        num_rows = len(indptr) - 1
        chunk = tiles.chunk_for(self.tile, self._operands.messages.shape[1:].numel(), len(indices))
        chunks = count_blocks(len(indices), chunk)
        pattern = indptr, indices, num_rows, chunk.bit_length() - 1
        of_chunks = [None if out is None else _floats(out, chunks, *out.shape[1:]) for out in outputs]
        if len(indices) >= chunk:
            self.launch(kernel, tiles.for_chunks(self.tile), chunks, *of_chunks, None, None, *pattern, *others)
        self.launch(kernel, self.tile, num_rows, *outputs, *of_chunks, *pattern, *others)


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


@_jit
def _attend(
    out: tl.tensor,
    out_lse: tl.tensor,
    chunk_out: tl.tensor,
    chunk_lse: tl.tensor,
    indptr: tl.tensor,
    indices: tl.tensor,
    num_rows: tl.int64,
    chunk_bits: tl.int32,
    all_scores: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    message: tl.tensor,
    att: tl.tensor,
    edge: tl.tensor,
    projection: tl.tensor,
    keys: tl.tensor,
    slope: tl.float32,
    scale: tl.float32,
    seed: tl.int64,
    threshold: tl.int32,
    boost: tl.float32,
    first_head: tl.int32,
    SIZES: tl.constexpr,
) -> None:
    slots = own_slots(SIZES.units)
    heads = (slots % SIZES.heads).to(tl.int32)
    if att is not None:
        att = _read(att, heads * 0, heads, heads >= 0, SIZES.heads, SIZES.width)
    inputs = Inputs(query, key, message, att, edge, projection, keys, slope, scale, seed, threshold, boost, first_head)
    spans = spans_of(indptr, num_rows, slots // SIZES.heads, None, chunk_out is None, chunk_bits)
    own_query = _read(query, spans.rows, heads, spans.count > 0, SIZES.heads, SIZES.width)
    zeros = _zeros(SIZES.units, 1)
    softmax = Softmax(zeros + _LOWEST, zeros, _zeros(SIZES.units, SIZES.channels))
    most = tl.max(spans.count)
    done = 0
    while done < most:
        columns = read_indices(indices, spans, done, SIZES.entries)
        sources = [_read_source(inputs, column, heads, column >= 0, SIZES) for column in columns]
        for turn in tl.static_range(len(columns)):
            exists = columns[turn] >= 0
            entries = spans.start + done + turn
            source = _shifted(inputs, sources[turn], entries, heads, exists, SIZES)
            score = _score(inputs, own_query, source.key, SIZES)
            if all_scores is not None:
                tl.store(all_scores + entries * SIZES.heads + heads, score, exists)
            softmax = _absorbed(softmax, score, source.message, _kept(inputs, entries, heads, exists), exists)
        done += SIZES.entries
    if chunk_out is not None:
        most = tl.max(spans.chunks)
        done = 0
        while done < most:
            exists = done < spans.chunks
            score = _read(chunk_lse, spans.first_chunk + done, heads, exists, SIZES.heads, 1)
            result = _read(chunk_out, spans.first_chunk + done, heads, exists, SIZES.heads, SIZES.channels)
            softmax = _absorbed(softmax, score, result, None, exists)
            done += 1
    total = tl.where(softmax.total == 0, 1.0, softmax.total)
    tl.store(out_lse + slots, softmax.peak + tl.log(total), spans.has_result)
    write_rows(out, slots, spans.has_result, _columns(SIZES.channels), SIZES.channels, softmax.sums / total)


@_jit
def _pull_back(
    first_grad: tl.tensor,
    second_grad: tl.tensor,
    chunk_first: tl.tensor,
    chunk_second: tl.tensor,
    indptr: tl.tensor,
    indices: tl.tensor,
    num_rows: tl.int64,
    chunk_bits: tl.int32,
    BY_COLUMNS: tl.constexpr,
    order: tl.tensor,
    grad: tl.tensor,
    lse: tl.tensor,
    delta: tl.tensor,
    grad_scores: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    message: tl.tensor,
    att: tl.tensor,
    edge: tl.tensor,
    projection: tl.tensor,
    keys: tl.tensor,
    slope: tl.float32,
    scale: tl.float32,
    seed: tl.int64,
    threshold: tl.int32,
    boost: tl.float32,
    first_head: tl.int32,
    SIZES: tl.constexpr,
) -> None:
    """By rows, the gradients of the query and of `att`. By columns, those of the key and the value."""
    SECOND_WIDTH: tl.constexpr = SIZES.channels if BY_COLUMNS else SIZES.width
    slots = own_slots(SIZES.units)
    heads = (slots % SIZES.heads).to(tl.int32)
    if att is not None:
        att = _read(att, heads * 0, heads, heads >= 0, SIZES.heads, SIZES.width)
    inputs = Inputs(query, key, message, att, edge, projection, keys, slope, scale, seed, threshold, boost, first_head)
    spans = spans_of(indptr, num_rows, slots // SIZES.heads, None, chunk_first is None, chunk_bits)
    if BY_COLUMNS:
        own = _read_source(inputs, spans.rows, heads, spans.count > 0, SIZES)
    else:
        own = _read_target(query, grad, lse, delta, spans.rows, heads, spans.count > 0, SIZES)
    first_sums = _zeros(SIZES.units, SIZES.width)
    second_sums = _zeros(SIZES.units, SECOND_WIDTH)
    most = tl.max(spans.count)
    done = 0
    while done < most:
        nodes = read_indices(indices, spans, done, SIZES.entries)
        if BY_COLUMNS:
            others = [_read_target(query, grad, lse, delta, node, heads, node >= 0, SIZES) for node in nodes]
        else:
            others = [_read_source(inputs, node, heads, node >= 0, SIZES) for node in nodes]
        for turn in tl.static_range(len(nodes)):
            exists = nodes[turn] >= 0
            entries = spans.start + done + turn
            if order is not None:
                entries = tl.load(order + entries, exists, 0).to(tl.int64)
            if BY_COLUMNS:
                pulled = _pulled(inputs, others[turn], own, grad_scores, entries, heads, exists, SIZES)
                first_sums += pulled.key
                second_sums += pulled.message
            else:
                pulled = _pulled(inputs, own, others[turn], grad_scores, entries, heads, exists, SIZES)
                first_sums += pulled.query
                second_sums += pulled.att
        done += SIZES.entries
    if BY_COLUMNS and message is None:
        first_sums += second_sums
    _finish(first_grad, chunk_first, first_sums, spans, slots, heads, SIZES.heads, SIZES.width)
    if second_grad is not None:
        _finish(second_grad, chunk_second, second_sums, spans, slots, heads, SIZES.heads, SECOND_WIDTH)


@_jit
def _pull_back_shifts(
    out: tl.tensor,
    rows: tl.tensor,
    indices: tl.tensor,
    first: tl.int64,
    count: tl.int64,
    grad: tl.tensor,
    lse: tl.tensor,
    delta: tl.tensor,
    grad_scores: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    message: tl.tensor,
    att: tl.tensor,
    edge: tl.tensor,
    projection: tl.tensor,
    keys: tl.tensor,
    slope: tl.float32,
    scale: tl.float32,
    seed: tl.int64,
    threshold: tl.int32,
    boost: tl.float32,
    first_head: tl.int32,
    SIZES: tl.constexpr,
) -> None:
    """The gradient of the shifts of `count` entries, from `first` on. A unit is here one head of one entry."""
    slots = own_slots(SIZES.units)
    heads = (slots % SIZES.heads).to(tl.int32)
    if att is not None:
        att = _read(att, heads * 0, heads, heads >= 0, SIZES.heads, SIZES.width)
    inputs = Inputs(query, key, message, att, edge, projection, keys, slope, scale, seed, threshold, boost, first_head)
    exists = slots // SIZES.heads < count
    entries = first + slots // SIZES.heads
    target = _read_target(query, grad, lse, delta, tl.load(rows + entries, exists, 0), heads, exists, SIZES)
    source = _read_source(inputs, tl.load(indices + entries, exists, 0), heads, exists, SIZES)
    pulled = _pulled(inputs, target, source, grad_scores, entries, heads, exists, SIZES)
    grad_shift = pulled.key + pulled.message if att is None else pulled.key
    write_rows(out, slots, exists, _columns(SIZES.width), SIZES.width, grad_shift)


@triton.jit
def _zeros(UNITS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.zeros((UNITS, triton.next_power_of_2(WIDTH)), tl.float32)


@triton.jit
def _columns(WIDTH: tl.constexpr) -> tl.tensor:
    return tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]


@triton.jit
def _read(
    table: tl.tensor, nodes: tl.tensor, heads: tl.tensor, exists: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """One head of each of these nodes."""
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    pointers = table + (heads * WIDTH + columns) + nodes.to(tl.int64) * (HEADS * WIDTH)
    return tl.load(pointers, exists & (columns < WIDTH), 0.0).to(tl.float32)


@triton.jit
def _read_source(
    inputs: Inputs, nodes: tl.tensor, heads: tl.tensor, exists: tl.tensor, SIZES: tl.constexpr
) -> OfColumn:
    key = _read(inputs.key, nodes, heads, exists, SIZES.heads, SIZES.width)
    message = (
        key if inputs.message is None else _read(inputs.message, nodes, heads, exists, SIZES.heads, SIZES.channels)
    )
    return OfColumn(key, message)


@triton.jit
def _read_target(
    query: tl.tensor,
    grad: tl.tensor,
    lse: tl.tensor,
    delta: tl.tensor,
    nodes: tl.tensor,
    heads: tl.tensor,
    exists: tl.tensor,
    SIZES: tl.constexpr,
) -> OfRow:
    return OfRow(
        _read(query, nodes, heads, exists, SIZES.heads, SIZES.width),
        _read(grad, nodes, heads, exists, SIZES.heads, SIZES.channels),
        _read(lse, nodes, heads, exists, SIZES.heads, 1),
        _read(delta, nodes, heads, exists, SIZES.heads, 1),
    )


@triton.jit
def _shifted(
    inputs: Inputs, source: OfColumn, entries: tl.tensor, heads: tl.tensor, exists: tl.tensor, SIZES: tl.constexpr
) -> OfColumn:
    """With the projection of the entry's features added."""
    if inputs.edge is not None:
        shift = tl.zeros_like(source.key)
        for feature in range(SIZES.depth):
            value = tl.load(inputs.edge + entries * SIZES.depth + feature, exists, 0.0).to(tl.float32)
            shift += value * _read(inputs.projection, heads * 0 + feature, heads, exists, SIZES.heads, SIZES.width)
        source = OfColumn(source.key + shift, source.message + shift if inputs.att is None else source.message)
    return source


@triton.jit
def _score(inputs: Inputs, query: tl.tensor, key: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    if inputs.att is None:
        terms = query * key * inputs.scale
    else:
        both = query + key
        terms = tl.where(both > 0, both, both * inputs.slope) * inputs.att
    return terms if SIZES.width == 1 else tl.sum(terms, 1, keep_dims=True)


@triton.jit
def _kept(inputs: Inputs, entries: tl.tensor, heads: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Dropout's factor for each weight."""
    factor = 1.0
    if inputs.keys is not None:
        drawn = levels(inputs.seed, tl.load(inputs.keys + entries, exists, 0), heads + inputs.first_head)
        factor = tl.where(drawn >= inputs.threshold, inputs.boost, 0.0)
    return factor


@triton.jit
def _absorbed(softmax: Softmax, score: tl.tensor, message: tl.tensor, kept: tl.tensor, exists: tl.tensor) -> Softmax:
    """With one more message."""
    score = tl.where(exists, score, float("-inf"))
    peak = tl.maximum(softmax.peak, score)
    shrink = tl.exp(softmax.peak - peak)
    weight = tl.exp(score - peak)
    total = softmax.total * shrink + weight
    if kept is not None:
        weight *= kept
    return Softmax(peak, total, softmax.sums * shrink + weight * message)


@triton.jit
def _pulled(
    inputs: Inputs,
    target: OfRow,
    source: OfColumn,
    grad_scores: tl.tensor,
    entries: tl.tensor,
    heads: tl.tensor,
    exists: tl.tensor,
    SIZES: tl.constexpr,
) -> Pulled:
    """The compiler drops the terms that a kernel does not use."""
    source = _shifted(inputs, source, entries, heads, exists, SIZES)
    gap = _score(inputs, target.query, source.key, SIZES) - target.lse
    weight = tl.where(exists, tl.exp(tl.where(gap > 0, 0.0, gap)), 0.0)
    kept = weight * _kept(inputs, entries, heads, exists)
    grad_score = kept * tl.sum(target.grad * source.message, 1, keep_dims=True) - weight * target.delta
    if grad_scores is not None:
        grad_score += _read(grad_scores, entries, heads, exists, SIZES.heads, 1)
    grad_score = tl.where(exists, grad_score, 0.0)
    if inputs.att is None:
        grad_query = grad_score * inputs.scale * source.key
        grad_key = grad_score * inputs.scale * target.query
        grad_att = tl.zeros_like(grad_key)
    else:
        both = target.query + source.key
        grad_activated = grad_score * tl.where(both > 0, 1.0, inputs.slope)
        grad_att = grad_activated * both
        grad_query = grad_activated * inputs.att
        grad_key = grad_query
    return Pulled(grad_query, grad_key, kept * target.grad, grad_att)


@triton.jit
def _finish(
    out: tl.tensor,
    of_chunks: tl.tensor,
    sums: tl.tensor,
    spans: Spans,
    slots: tl.tensor,
    heads: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Write each unit's sums, with those of its chunks."""
    if of_chunks is not None:
        most = tl.max(spans.chunks)
        done = 0
        while done < most:
            sums += _read(of_chunks, spans.first_chunk + done, heads, done < spans.chunks, HEADS, WIDTH)
            done += 1
    write_rows(out, slots, spans.has_result, _columns(WIDTH), WIDTH, sums)
