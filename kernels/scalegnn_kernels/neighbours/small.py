"""All hops of a small batch in one Numba call. Hop by hop, the Python around the kernels would be most of its cost."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels.csr import Csr, Pattern
from scalegnn_kernels.jit import as_array, kernel
from scalegnn_kernels.neighbours.cpu import choose_rows, make_room
from scalegnn_kernels.neighbours.reference import NEVER, Choice
from scalegnn_kernels.numbering import Repeats, mark_repeats, number_ids


class Expanded(NamedTuple):
    """Some seeds with their sampled neighbourhoods."""

    nodes: Tensor  # rows of the graph: the seeds, then each hop's new ones
    matrix: Csr  # the chosen entries, from position to position among `nodes`
    entries: Tensor  # where each of those is in the graph
    nodes_by_hop: list[int]  # with the seeds first
    entries_by_hop: list[int]


class Hops(NamedTuple):
    """How each hop chooses, in the form that the kernel takes."""

    most: np.ndarray
    longest_read: np.ndarray
    by_column: np.ndarray

    @classmethod
    def of(cls, fan_outs: Sequence[int], is_shared: bool) -> "Hops":
        """Rows that share take a column's random number. Otherwise each row has a stream of its own."""
        choices = [Choice(fan_out, 0, by_column=is_shared and fan_out > 0) for fan_out in fan_outs]
        return cls(
            np.array([choice.most for choice in choices], np.int64),
            np.array([choice.longest_read or NEVER for choice in choices], np.int64),
            np.array([choice.by_column for choice in choices], np.bool_),
        )


def expand(graph: Csr, repeats: Repeats, rows: Tensor, hops: Hops, seeds: Sequence[int]) -> Expanded:
    """What `choose` and `number` give hop by hop, for uniform choices in a square graph on the host. It is serial.

    Args:
        rows: The distinct int64 rows to start from, which are trusted.
        seeds: The `Choice.seed` of each hop.
    """
    nodes, indptr, indices, entries, sizes, are_any = _expand(
        as_array(graph.indptr),
        as_array(graph.indices),
        as_array(rows),
        *hops,
        np.array(seeds, np.uint64),
        repeats.is_searched,
        repeats.marks,
        repeats.are_any,
    )
    repeats.are_any |= are_any
    nodes_by_hop, entries_by_hop = sizes.tolist()
    matrix = Pattern(torch.from_numpy(indptr), torch.from_numpy(indices), len(nodes)).matrix(None)
    return Expanded(torch.from_numpy(nodes), matrix, torch.from_numpy(entries), nodes_by_hop, entries_by_hop[1:])


@kernel
def _expand(
    indptr: np.ndarray,
    indices: np.ndarray,
    rows: np.ndarray,
    most: np.ndarray,
    longest_read: np.ndarray,
    by_column: np.ndarray,
    seeds: np.ndarray,
    is_searched: np.ndarray,
    marks: np.ndarray,
    are_any: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray, bool]:
    none = np.empty(0, np.int64)
    no_weights = np.empty(0, np.float32)
    off = np.bool_(len(none))  # Numba would compile the callee again for a literal.
    nodes = _joined(none, rows)
    ends = np.zeros(1, np.int64)  # of each expanded row's entries
    sources = none
    entries = none
    sizes = np.zeros((2, len(most) + 1), np.int64)
    sizes[0, 0] = len(nodes)
    for hop in range(len(most)):
        frontier = nodes[len(nodes) - sizes[0, hop] :]
        bounds = np.zeros(len(frontier) + 1, np.int64)
        make_room(indptr, frontier, most[hop], longest_read[hop], bounds)
        count = bounds[-1]
        chosen = np.empty(count, np.int64)
        columns = np.empty(count, np.int64)
        if count:
            if by_column[hop]:
                are_any |= mark_repeats(indptr, indices, frontier, is_searched, marks)
            streams = none if by_column[hop] else frontier
            repeats = marks if by_column[hop] and are_any else marks[:0]
            counts = np.empty(len(frontier), np.int64)
            # fmt: off
            choose_rows(
                indptr, indices, frontier, seeds[hop], streams, by_column[hop], repeats,
                none, off, none, off, none, none, longest_read[hop], none, none, none, none, no_weights, none,
                bounds, chosen, columns, counts, len(none), len(none) + 1,
            )
            # fmt: on
        for row in range(len(bounds)):
            bounds[row] += len(entries)
        ends = _joined(ends, bounds[1:])
        entries = _joined(entries, chosen)

        known = len(nodes)
        bits = 1
        while 1 << bits <= 2 * (known + count):
            bits += 1
        listed = np.empty(known + count, np.int64)
        positions = np.empty(count, np.int64)
        total = number_ids(nodes, columns, np.full(1 << bits, -1, np.int32), bits, listed, positions)
        nodes = _joined(nodes, listed[known:total])
        sources = _joined(sources, positions)
        sizes[0, hop + 1] = len(nodes) - known
        sizes[1, hop + 1] = count
    ends = _joined(ends, np.full(sizes[0, -1], len(entries), np.int64))
    narrow = np.empty(len(sources), np.int32)
    for entry in range(len(sources)):
        narrow[entry] = sources[entry]
    return nodes, ends, narrow, entries, sizes, are_any


@kernel
def _joined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """`np.concatenate`, which Numba takes seconds to compile."""
    out = np.empty(len(first) + len(second), np.int64)
    for at in range(len(first)):
        out[at] = first[at]
    for at in range(len(second)):
        out[len(first) + at] = second[at]
    return out
