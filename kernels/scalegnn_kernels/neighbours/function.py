"""The choice of entries: the choice of a form for their device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels.csr import Csr
from scalegnn_kernels.gpu import examples, guard
from scalegnn_kernels.jit import runs_numba
from scalegnn_kernels.neighbours import barring, cpu, hubs
from scalegnn_kernels.neighbours.frontier import (
    Drawn,
    Frontier,
    Reading,
    Room,
    RowLengths,
    choose_for_in_torch,
    starts_in_torch,
)
from scalegnn_kernels.neighbours.reference import Choice, Chosen, choose_in_torch
from scalegnn_kernels.neighbours.replacement import with_replacement

_LEAST_SIFTING = 8  # A chunk keeps at most one in so many of its entries.
_MOST_CHUNKS = 1 << 16
_MOST_SHORTLISTED = 1 << 22  # entries, that all chunks keep together
_EXAMPLE_ROWS = (5, 3, 0, 1, 6, 5)


def choose(graph: Csr, rows: Tensor, choice: Choice) -> Chosen:
    """For int64 `rows`, which are trusted. The host waits for a device."""
    if runs_numba(rows):
        return cpu.choose_in_numba(graph, rows, choice)
    return choose_in_torch(graph, rows, choice, choice.longest_read)


def choose_with_replacement(graph: Csr, rows: Tensor, choice: Choice) -> Chosen:
    """As `choose`, but a row that may take any entry draws exactly `fan_out` times. Each row needs its own stream."""
    return with_replacement(choose, graph, rows, choice)


def starts_for(graph: Csr, frontier: Frontier, choice: Choice) -> Tensor:
    """The `Room.starts` that give each row just the places that it can fill. The last is their number."""
    return _starts_in_triton(graph.indptr, frontier, choice.most)


def choose_for(
    graph: Csr, lengths: RowLengths, frontier: Frontier, choice: Choice, room: Room, replaces: bool
) -> Drawn:
    """What `choose` or `choose_with_replacement` gives, with gaps. The host does not wait.

    Args:
        graph: It has entries.
        choice: With `by_column` a row's stream is its tree, and otherwise its name. The `limits` and `lists` are those
            of each tree. Without `lists`, the `barred` entries are as `barring.by_row` gives them.
        room: It is not empty. A fan-out of -1 needs its `starts`, and replacement a `width` of the fan-out.
    """
    reading = _reading(lengths, frontier, choice, replaces)
    return Drawn(*_choose_in_triton(graph.indptr, graph.indices, graph.num_cols, frontier, choice, room, reading))


def _reading(lengths: RowLengths, frontier: Frontier, choice: Choice, replaces: bool) -> Reading:
    if choice.fan_out < 0 or (replaces and not choice.excludes):
        return Reading(choice.fan_out < 0, replaces, None, hubs.SPLIT, None)
    draws = choice.fan_out if replaces and not choice.latest else 1
    has_one_stream = choice.by_column and not frontier.is_disjoint
    each = choice._replace(fan_out=choice.fan_out // draws, streams=None if has_one_stream else frontier.names)
    longest_read = each.longest_read
    if longest_read is not None and longest_read >= lengths.longest:
        longest_read = None

    chunk = max(hubs.SPLIT, _LEAST_SIFTING * each.most)
    longest = longest_read or lengths.longest
    if longest <= chunk:
        return Reading(False, replaces, longest_read, hubs.SPLIT, None)
    bounds = [frontier.most * -(-longest // chunk), _MOST_CHUNKS, _MOST_SHORTLISTED // choice.fan_out]
    if not frontier.is_disjoint:
        bounds.append(2 * lengths.split_entries // chunk)  # No row comes twice.
    return Reading(False, replaces, longest_read, chunk, max(1, min(bounds)))


def _starts_example(indptr: Tensor, frontier: Frontier, _: int) -> tuple[Any, ...]:
    indptr, _indices = examples.pattern(np.random.default_rng(0), indptr)
    return indptr, _example_frontier(frontier), 2


def _example_frontier(frontier: Frontier) -> Frontier:
    """With a node before it, and room to spare."""
    trees = np.arange(len(_EXAMPLE_ROWS)) * frontier.is_disjoint
    names = examples.like([2, *(_EXAMPLE_ROWS + trees * len(examples.ROW_LENGTHS)), -1], frontier.names)
    start, end = examples.like([1, 1 + len(trees)], names).split(1)
    return Frontier(names, start, end, len(trees) + 1, frontier.is_disjoint)


def _choice_example(
    _: Tensor, indices: Tensor, __: int, frontier: Frontier, choice: Choice, room: Room, reading: Reading
) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    indptr, indices = examples.pattern(rng, indices)
    frontier = _example_frontier(frontier)
    choice = _example_choice(rng, Csr(indptr.cpu(), indices.cpu(), examples.COLUMNS), choice, indptr.device)
    if room.starts is None:
        room = Room(frontier.most * choice.fan_out, choice.fan_out)
    else:
        starts = starts_in_torch(indptr, frontier, choice.most)
        room = Room(int(starts[-1]) + reading.takes_all, starts=starts)
    # The chunks of the last row find no room, unless the hub needs none.
    reading = reading._replace(
        longest_read=reading.longest_read and hubs.HUB, chunk=64, most_chunks=reading.most_chunks and 30
    )
    return indptr, indices, examples.COLUMNS, frontier, choice, room, reading


def _example_choice(rng: np.random.Generator, graph: Csr, model: Choice, device: torch.device) -> Choice:
    values = {
        "repeats": rng.random(graph.nnz) < 0.3,
        "times": 2**40 + rng.integers(9, size=examples.COLUMNS if model.times_of_columns else graph.nnz),
        "limits": 2**40 + rng.integers(9, size=len(_EXAMPLE_ROWS)),
        "weights": rng.integers(4, size=graph.nnz) / 3,
        "lists": np.arange(len(_EXAMPLE_ROWS)),
    }
    given = {name: getattr(model, name) for name in values}
    tensors: dict[str, Any] = {
        name: examples.like(values[name], tensor) for name, tensor in given.items() if tensor is not None
    }
    times = torch.from_numpy(values["times"])
    timeline = None if model.timeline is None else hubs.timeline(graph, times, model.times_of_columns)
    if timeline is not None:
        tensors["timeline"] = hubs.Timeline(*(tensor.to(device) for tensor in timeline))
    if model.barred is not None:
        rows = torch.tensor(_EXAMPLE_ROWS, device="cpu")[:, None]
        columns = graph.indices[graph.indptr[rows]].long()
        limits = torch.from_numpy(values["limits"])
        barred = barring.find(graph, rows, columns, limits, None, times, model.times_of_columns, timeline)
        if model.lists is None:
            barred = barring.by_row(barred, graph)
        tensors["barred"] = barring.Barred(*(tensor.to(device) for tensor in barred))
    return model._replace(fan_out=-1 if model.fan_out < 0 else 2, **tensors)


_starts_in_triton = guard.Guard("neighbours.starts", starts_in_torch, _starts_example)
_choose_in_triton = guard.Guard("neighbours.choose", choose_for_in_torch, _choice_example)
