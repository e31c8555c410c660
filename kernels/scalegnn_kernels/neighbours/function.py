"""The choice of entries: the checks of its arguments, and the choice of a form for their device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels.csr import Csr
from scalegnn_kernels.gpu import examples, guard
from scalegnn_kernels.jit import runs_numba
from scalegnn_kernels.neighbours import barring, cpu, hubs
from scalegnn_kernels.neighbours.reference import Choice, Chosen, choose_in_torch


def room_for(indptr: Tensor, rows: Tensor, fan_out: int) -> Tensor:
    """The most entries that each of these rows can keep."""
    degrees = indptr[rows + 1] - indptr[rows]
    return degrees if fan_out < 0 else degrees.clamp_(max=fan_out)


def choose(graph: Csr, rows: Tensor, choice: Choice, room: int | None = None) -> Chosen:
    """For int64 `rows`, which are trusted. Given the sum of `room_for`, the host need not wait for a device."""
    if runs_numba(rows):
        return cpu.choose_in_numba(graph, rows, choice)
    room = int(room_for(graph.indptr, rows, choice.fan_out).sum()) if room is None else room
    if room == 0:
        return Chosen(rows.new_zeros(len(rows) + 1), rows[:0], rows[:0])
    return Chosen(*_choose_in_triton(rows.contiguous(), graph.indptr, graph.indices, choice, choice.longest_read, room))


def _example(
    rows: Tensor, _: Tensor, indices: Tensor, choice: Choice, longest_read: int | None, __: int
) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    indptr, indices = examples.pattern(rng, indices)
    rows, nnz = examples.like([5, 3, 0, 1, 6, 5], rows), len(indices)
    values = {
        "streams": rng.integers(3, size=len(rows)),
        "repeats": rng.random(nnz) < 0.3,
        "times": 2**40 + rng.integers(9, size=examples.COLUMNS if choice.times_of_columns else nnz),
        "limits": 2**40 + rng.integers(9, size=len(rows)),
        "weights": rng.integers(4, size=nnz) / 3,
    }
    given = {name: getattr(choice, name) for name in values}
    tensors: dict[str, Any] = {
        name: examples.like(values[name], model) for name, model in given.items() if model is not None
    }
    graph = Csr(indptr.cpu(), indices.cpu(), examples.COLUMNS)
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


_choose_in_triton = guard.Guard("neighbours.choose", choose_in_torch, _example)
