"""Choosing a node's neighbours with replacement, on the host or on a device."""

import torch
from torch import Tensor

from scalegnn_kernels import Csr
from scalegnn_kernels.hashing import draw_in_torch, stream_in_torch
from scalegnn_kernels.neighbours import Choice, Chosen, choose


def choose_with_replacement(graph: Csr, rows: Tensor, choice: Choice, room: int) -> Chosen:
    """As `choose`, but a row that may take any entry draws exactly `fan_out` times. Each row needs its own stream.

    Args:
        room: On a device, `fan_out` times the number of rows that have entries.
    """
    if choice.latest:
        latest = choose(graph, rows, choice, room)
        indptr, places = _uniform(latest.indptr, torch.arange(len(rows), device=rows.device), choice, room)
        return Chosen(indptr, _at(latest.entries, places), _at(latest.columns, places))
    if not choice.excludes:
        indptr, entries = _uniform(graph.indptr, rows, choice, room)
        return Chosen(indptr, entries, _at(graph.indices, entries))
    return _one_at_a_time(graph, rows, choice, room)


def _uniform(indptr: Tensor, rows: Tensor, choice: Choice, room: int) -> tuple[Tensor, Tensor]:
    """The bounds of each row's draws, and the drawn entries. No row is read."""
    assert choice.streams is not None
    starts = indptr[rows]
    degrees = indptr[rows + 1] - starts
    has_entries = degrees > 0
    bounds = torch.cat([rows.new_zeros(1), has_entries.cumsum(0) * choice.fan_out])
    if rows.is_cpu:
        drawing = has_entries.nonzero()[:, 0]
    else:  # The host would wait for `nonzero`.
        drawing = (~has_entries).long().argsort(stable=True)[: room // choice.fan_out]
    states = stream_in_torch(choice.seed, choice.streams[drawing])
    bits = draw_in_torch(states[:, None], torch.arange(choice.fan_out, device=rows.device))
    entries = starts[drawing][:, None] + (bits * degrees[drawing][:, None] >> 32)
    return bounds, entries.where(has_entries[drawing][:, None], -1).view(-1)


def _one_at_a_time(graph: Csr, rows: Tensor, choice: Choice, room: int) -> Chosen:
    """Each draw is a row of its own that chooses one entry, and so obeys times, weights and barred entries."""
    assert choice.streams is not None
    draws = choice.fan_out

    def for_each_draw(values: Tensor) -> Tensor:
        return values[:, None].expand(-1, draws).flatten().contiguous()

    single = choice._replace(
        fan_out=1,
        streams=(choice.streams[:, None] * draws + torch.arange(draws, device=rows.device)).view(-1),
        limits=None if choice.limits is None else for_each_draw(choice.limits),
        lists=None if choice.lists is None else for_each_draw(choice.lists),
    )
    chosen = choose(graph, for_each_draw(rows), single, room)
    return chosen._replace(indptr=chosen.indptr[::draws].contiguous())


def _at(values: Tensor, places: Tensor) -> Tensor:
    """The spare room on a device stays -1."""
    return values[places.clamp(min=0)].long().where(places >= 0, -1)
