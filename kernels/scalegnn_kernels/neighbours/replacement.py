"""Choosing with replacement, in plain torch on top of a choice without it."""

from collections.abc import Callable

import torch
from torch import Tensor

from scalegnn_kernels.csr import Csr
from scalegnn_kernels.hashing import draw_in_torch, stream_in_torch
from scalegnn_kernels.neighbours.reference import Choice, Chosen

Choose = Callable[[Csr, Tensor, Choice], Chosen]


def with_replacement(choose: Choose, graph: Csr, rows: Tensor, choice: Choice) -> Chosen:
    if choice.latest:
        latest = choose(graph, rows, choice)
        indptr, places = _uniform(latest.indptr, torch.arange(len(rows), device=rows.device), choice)
        return Chosen(indptr, latest.entries[places], latest.columns[places])
    if not choice.excludes:
        indptr, entries = _uniform(graph.indptr, rows, choice)
        return Chosen(indptr, entries, graph.indices[entries].long())
    return _one_at_a_time(choose, graph, rows, choice)


def _uniform(indptr: Tensor, rows: Tensor, choice: Choice) -> tuple[Tensor, Tensor]:
    """The bounds of each row's draws, and the drawn entries. No row is read."""
    assert choice.streams is not None
    starts = indptr[rows]
    degrees = indptr[rows + 1] - starts
    has_entries = degrees > 0
    bounds = torch.cat([rows.new_zeros(1), has_entries.cumsum(0) * choice.fan_out])
    drawing = has_entries.nonzero()[:, 0]
    states = stream_in_torch(choice.seed, choice.streams[drawing])
    bits = draw_in_torch(states[:, None], torch.arange(choice.fan_out, device=rows.device))
    entries = starts[drawing][:, None] + (bits * degrees[drawing][:, None] >> 32)
    return bounds, entries.view(-1)


def _one_at_a_time(choose: Choose, graph: Csr, rows: Tensor, choice: Choice) -> Chosen:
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
    chosen = choose(graph, for_each_draw(rows), single)
    return chosen._replace(indptr=chosen.indptr[::draws].contiguous())
