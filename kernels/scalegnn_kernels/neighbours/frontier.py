"""The choice for rows whose number only a device knows: its arguments, and its form in plain torch."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from scalegnn_kernels.csr import Pattern
from scalegnn_kernels.neighbours import barring
from scalegnn_kernels.neighbours.reference import Choice, choose_in_torch
from scalegnn_kernels.neighbours.replacement import with_replacement
from scalegnn_kernels.rows import row_indices


class Frontier(NamedTuple):
    """The nodes `names[start:end]`. A node's *name* is its row, plus its tree times the number of rows.

    Attributes:
        start: `[1]`, on the device. So is `end`.
        most: What the host knows `end - start` not to exceed.
        is_disjoint: Whether there are several trees.
    """

    names: Tensor
    start: Tensor
    end: Tensor
    most: int
    is_disjoint: bool


class Room(NamedTuple):
    """The places for the chosen entries. Each row has `width` of them, or else those from its number in `starts`."""

    size: int
    width: int = 0
    starts: Tensor | None = None


class Drawn(NamedTuple):
    """A value for each place of a `Room`, or -1 where it holds no entry."""

    entries: Tensor  # positions in the graph
    sources: Tensor  # the names of their columns
    targets: Tensor  # positions among the frontier's `names`


class RowLengths(NamedTuple):
    """What the host knows of the lengths of a graph's rows."""

    longest: int
    split_entries: int  # in the rows that are longer than `hubs.SPLIT`


class Reading(NamedTuple):
    """How the rows are read.

    Attributes:
        longest_read: A row with more entries is a hub. `None` if no row is one.
        chunk: A longer row is read in chunks of this size, of which a program each keeps the best entries.
        most_chunks: So many have room for those, and the rows beyond them are read whole. `None` if no row is split.
    """

    takes_all: bool
    replaces: bool
    longest_read: int | None
    chunk: int
    most_chunks: int | None


def starts_in_torch(indptr: Tensor, frontier: Frontier, most: int) -> Tensor:
    rows = _names(frontier) % (len(indptr) - 1)
    lengths = indptr.new_zeros(frontier.most + 1)
    lengths[1 : 1 + len(rows)] = (indptr[rows + 1] - indptr[rows]).clamp_(max=most)
    return lengths.cumsum_(0)


def choose_for_in_torch(
    indptr: Tensor, indices: Tensor, num_cols: int, frontier: Frontier, choice: Choice, room: Room, reading: Reading
) -> tuple[Tensor, ...]:
    graph = Pattern(indptr, indices, num_cols).matrix(None)
    names = _names(frontier)
    rows = names % graph.shape[0]
    trees = names // graph.shape[0]
    choice = choice._replace(streams=trees if choice.by_column else names)
    if choice.limits is not None:
        choice = choice._replace(limits=choice.limits[trees])
    if choice.lists is not None:
        choice = choice._replace(lists=choice.lists[trees])
    elif choice.barred is not None:
        choice = choice._replace(lists=barring.lists_by_row(choice.barred, graph, rows))
    choose = partial(choose_in_torch, longest_read=reading.longest_read)
    chosen = with_replacement(choose, graph, rows, choice) if reading.replaces else choose(graph, rows, choice)

    at = row_indices(chosen.indptr, len(chosen.entries))
    if reading.takes_all:
        offsets = chosen.entries - indptr[rows][at]
    else:
        offsets = torch.arange(len(at), device=at.device) - chosen.indptr[at]
    places = offsets + (at * room.width if room.starts is None else room.starts[at])
    values = chosen.entries, chosen.columns + trees[at] * num_cols, at + frontier.start
    return tuple(indptr.new_full((room.size,), -1).index_copy_(0, places, each) for each in values)


def _names(frontier: Frontier) -> Tensor:
    return frontier.names[int(frontier.start) : int(frontier.end)]
