"""In which pieces the sources of each chunk arrive. Collective over the replica.

The ranks along x work on their chunks together. A source's owner fetches it once for all of them, and sends it to
those that name it. The last piece of a chunk holds rows that the next names too, and stays for it.
"""

from collections.abc import Iterator
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_scalegnn.ops.block import Block, Side
from lightning_scalegnn.ops.tiled.chunking import named_columns

_NEARLY_ALL = 0.9  # Runs of rows move so much faster than lists that a few spare ones are worth it.


class Delivery(NamedTuple):
    own: Tensor  # the rows of this rank that it contributes
    side: Side
    columns: Tensor  # of the block, in the order in which they arrive


class _Demand(NamedTuple):
    named: Tensor  # columns of this rank's block
    counts: list[int]  # of those, in each run
    asked: Tensor  # rows of this rank's fibre, by one rank of x after another
    askers: list[int]
    parts: list[Tensor]  # for each part of the fibre, its rows that any rank asked for


def deliveries(block: Block, chunks: list[Tensor], limit: int) -> Iterator[list[Delivery]]:
    """For each chunk. No rank contributes more than `limit` rows to one."""
    held = [torch.empty(0, dtype=torch.long, device="cpu")] * len(block.sources.fibre)
    demands = chain((_demand(block, rows, limit) for rows in chunks), [None])
    for number, (demand, following) in enumerate(pairwise(demands)):
        assert demand is not None
        wanted_next = following.parts if following else [part[:0] for part in held]
        plans = [_plan(*lists, limit, number % 2 == 0) for lists in zip(held, demand.parts, wanted_next, strict=True)]
        (count,) = block.grid.replica.all_reduce_ints([max(-(-len(rest) // limit) for _, rest, _ in plans)], "max")
        by_part = [[first, *(rest.tensor_split(count) if count else ()), last] for first, rest, last in plans]
        held = [last if len(last) or len(rest) else first for first, rest, last in plans]
        yield _deliver(block, demand, list(zip(*by_part, strict=True)))


def _demand(block: Block, rows: Tensor, limit: int) -> _Demand:
    side, named = block.sources, named_columns(block.matrix, rows)
    counts, askers, asked = side.axis.ask(named, [0, *accumulate(side.counts)])
    wanted = asked.new_zeros(sum(side.fibre), dtype=torch.bool).index_fill_(0, asked, True).split(side.fibre)
    # A CPU maps a run rather than copying it, so if one piece holds all rows, those that it never reads cost nothing.
    is_free = block.grid.replica.size == 1 and block.grid.device.type == "cpu" and sum(side.fibre) <= limit
    parts = [(mask | is_free | (mask.sum() >= _NEARLY_ALL * len(mask))).nonzero()[:, 0] for mask in wanted]
    return _Demand(named, counts, asked, askers, parts)


def _plan(held: Tensor, wanted: Tensor, wanted_next: Tensor, limit: int, ascending: bool) -> tuple[Tensor, ...]:
    """The piece that is here already, the rows between, and the piece to hold on to.

    That comes from either end in turn, so where all rows are wanted, every piece is one run.
    """
    rest = wanted[~torch.isin(wanted, held)]
    shared = rest[torch.isin(rest, wanted_next)]
    last = shared[-limit:] if ascending else shared[:limit]
    return held if len(rest) < len(wanted) else held[:0], rest[~torch.isin(rest, last)], last


def _deliver(block: Block, demand: _Demand, pieces: list[tuple[Tensor, ...]]) -> list[Delivery]:
    grid, side, axis = block.grid, block.sources, block.sources.axis
    sizes = grid.replica.all_reduce_ints([sum(map(len, parts)) for parts in pieces])
    pieces = [parts for parts, size in zip(pieces, sizes, strict=True) if size]
    starts = list(accumulate(side.fibre, initial=0))
    lists = [torch.cat([rows + start for rows, start in zip(parts, starts, strict=False)]) for parts in pieces]
    fibres = [list(map(len, parts)) for parts in pieces]
    if axis.size == 1:
        sides, columns = [Side(axis, [sum(fibre)], fibre) for fibre in fibres], lists
    else:
        piece_of, position = (demand.asked.new_empty(starts[-1]) for _ in range(2))
        for number, rows in enumerate(lists):
            piece_of[rows], position[rows] = number, torch.arange(len(rows), device="cpu")
        of_asked = piece_of[demand.asked]
        served = _by_piece(position[demand.asked], of_asked, demand.askers, len(pieces))
        of_named = axis.all_to_all(of_asked, demand.askers, demand.counts)
        named = _by_piece(demand.named, of_named, demand.counts, len(pieces))
        sides = [Side(axis, named[piece][1], fibre, served[piece]) for piece, fibre in enumerate(fibres)]
        columns = [rows for rows, _ in named]
    return [Delivery(*fields) for fields in zip((parts[grid.z.rank] for parts in pieces), sides, columns, strict=True)]


def _by_piece(values: Tensor, pieces: Tensor, counts: list[int], count: int) -> list[tuple[Tensor, list[int]]]:
    """For values in one run for each rank: those of each piece, and how many of them each run has."""
    table = torch.stack([run.bincount(minlength=count) for run in pieces.split(counts)], 1)
    return list(zip(values[pieces.argsort(stable=True)].split(table.sum(1).tolist()), table.tolist(), strict=False))
