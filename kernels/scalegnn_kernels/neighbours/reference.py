"""The choice of entries in plain torch, which the kernels must agree with."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels.csr import Csr
from scalegnn_kernels.hashing import draw_in_torch, stream_in_torch
from scalegnn_kernels.neighbours import barring, hubs
from scalegnn_kernels.rows import row_indices
from scalegnn_kernels.selecting import row_entries

NEVER = 2**63 - 1  # the priority of an entry that may not be chosen
STEP_BITS = 20  # of a draw, that fall between two values of `exponentials`


class Choice(NamedTuple):
    """How rows choose. By default each takes a uniform subset of its entries.

    Attributes:
        fan_out: The most entries that a row keeps, or -1 for all.
        seed: Unsigned, and well mixed.
        streams: For each row, the number of the random stream that it draws from. By default all use the same.
        by_column: Whether an entry's random number is its column's, so that rows of one stream choose alike.
        repeats: With that, whether each of the graph's entries has the column of an earlier one in its row.
        times: int64, for each of the graph's entries, or with `times_of_columns` for each column.
        limits: With those, each row's latest time.
        latest: Whether to take the latest entries, rather than random ones.
        weights: fp32, for each of the graph's entries. They are drawn in proportion, without replacement.
        timeline: Of the graph and `times`. Without it, hubs with times are read like other rows.
        barred: Lists of entries that may not be chosen.
        lists: With those, the list that each row obeys.
    """

    fan_out: int
    seed: int
    streams: Tensor | None = None
    by_column: bool = False
    repeats: Tensor | None = None
    times: Tensor | None = None
    times_of_columns: bool = False
    limits: Tensor | None = None
    latest: bool = False
    weights: Tensor | None = None
    timeline: hubs.Timeline | None = None
    barred: barring.Barred | None = None
    lists: Tensor | None = None

    @property
    def most(self) -> int:
        return 2**62 if self.fan_out < 0 else self.fan_out

    @property
    def longest_read(self) -> int | None:
        """A row with more entries is treated as a hub. `None` if all rows are read."""
        if self.weights is not None or self.most > hubs.HUB or (self.times is not None and self.timeline is None):
            return None
        return hubs.SHARING_HUB if self.by_column and self.streams is None else hubs.HUB

    @property
    def excludes(self) -> bool:
        return self.times is not None or self.weights is not None or self.barred is not None


class Chosen(NamedTuple):
    """The entries that some rows have chosen."""

    indptr: Tensor
    entries: Tensor  # positions in the graph
    columns: Tensor  # int64


@cache
def exponentials(device: torch.device) -> Tensor:
    """-log(1 - u) in fixed point, at even steps of u. A logarithm would round differently on each device."""
    values = -np.log1p(-np.arange(2 ** (32 - STEP_BITS)) / 2 ** (32 - STEP_BITS))
    return torch.from_numpy(np.rint(np.append(values, values[-1] + 2) * 2**32).astype(np.int64)).to(device)


def choose_in_torch(graph: Csr, rows: Tensor, choice: Choice, longest_read: int | None) -> Chosen:
    indptr = graph.indptr
    indices = graph.indices
    scanned, entries = row_entries(indptr, rows)
    row, columns = row_indices(scanned, len(entries)), indices[entries].long()
    offsets = entries - indptr[rows][row]
    priorities = _priorities_in_torch(choice, row, entries, columns, offsets)
    barred_at = barred_places = rows[:0]
    if choice.barred is not None and choice.lists is not None:
        barred_at, barred_entries, barred_places = barring.in_rows(choice.barred, choice.lists, indptr, rows)
        priorities[scanned[barred_at] + barred_entries - indptr[rows][barred_at]] = NEVER
    order = priorities.argsort(stable=True)
    ranks = torch.empty_like(offsets).index_copy_(0, order[row[order].argsort(stable=True)], offsets)
    kept = ((ranks < choice.most) & (priorities != NEVER)).nonzero()[:, 0]
    bounds, entries = torch.searchsorted(kept, scanned), entries[kept]
    if longest_read is not None:
        allowed = torch.cat([rows.new_zeros(1), (priorities != NEVER).cumsum(0)])[scanned].diff()
        at = (scanned.diff() > longest_read).nonzero()[:, 0]
        hub, turn, picked = _pick_in_torch(rows[at], at, allowed[at], choice, barred_at, barred_places)
        entries[bounds[at][hub] + turn] = indptr[rows[at]][hub] + picked
    return Chosen(bounds, entries, indices[entries].long())


def _pick_in_torch(
    rows: Tensor, at: Tensor, allowed: Tensor, choice: Choice, barred_at: Tensor, barred_places: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """For each entry that these hubs take: which hub's it is, its number there, and its offset in the row."""
    streams = torch.zeros_like(at) if choice.streams is None else choice.streams[at]
    states, turns = stream_in_torch(stream_in_torch(choice.seed, streams), rows), torch.arange(choice.most).to(at)
    hub, turn = (turns < allowed[:, None]).nonzero().unbind(1)
    offsets = turn if choice.latest else hubs.pick_in_torch(states, allowed, choice.most)[hub, turn]
    early = allowed  # the entries that are not too late
    for own, place in zip(barred_at, barred_places, strict=True):
        offsets = offsets + ((at[hub] == own) & (offsets >= place))
        early = early + (at == own)
    if choice.timeline is not None:
        offsets = choice.timeline.offsets[(choice.timeline.indptr[rows + 1] - early)[hub] + offsets]
    return hub, turn, offsets


def _priorities_in_torch(choice: Choice, row: Tensor, entries: Tensor, columns: Tensor, offsets: Tensor) -> Tensor:
    states = stream_in_torch(choice.seed, torch.zeros_like(row) if choice.streams is None else choice.streams[row])
    out = draw_in_torch(states, columns if choice.by_column else offsets)
    if choice.by_column and choice.repeats is not None:
        out = draw_in_torch(~states, entries).where(choice.repeats[entries], out)
    if choice.weights is not None:
        table, step, weights = exponentials(row.device), out >> STEP_BITS, choice.weights[entries]
        waits = 1 + table[step] + ((table[step + 1] - table[step]) * (out & (1 << STEP_BITS) - 1) >> STEP_BITS)
        out = (waits.double() / weights.double()).view(torch.long).where(weights > 0, NEVER)
    if choice.times is not None and choice.limits is not None:
        times = choice.times[columns if choice.times_of_columns else entries]
        out = ((~times).clamp_(-NEVER, NEVER - 1) if choice.latest else out).where(times <= choice.limits[row], NEVER)
    return out
