"""Choosing entries of a *hub*, a row too long to read, at a cost that does not grow with its length.

Floyd's algorithm (Bentley and Floyd, 1987) picks a uniform subset of its places. With times, the places are those of
its *timeline*, in which a bisection finds the entries that are not too late.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels.csr import Csr
from scalegnn_kernels.hashing import draw, draw_in_torch
from scalegnn_kernels.jit import as_array, helper

# Samples depend on these. A longer row is a hub. Rows that choose alike are worth reading for longer, since every
# neighbour that two of them share saves the step far more than a read.
HUB, SHARING_HUB = 512, 8192
# On a device, several programs share a longer row that has to be read. No sample depends on it.
SPLIT = 1024


class Timeline(NamedTuple):
    """The offsets of each hub's entries within its row, the latest first. Other rows have none."""

    indptr: Tensor
    offsets: Tensor


def timeline(graph: Csr, times: Tensor, times_of_columns: bool) -> Timeline | None:
    """On the host. `None` if the graph has no hub."""
    degrees = graph.indptr.diff()
    indptr = torch.cat([degrees.new_zeros(1), (degrees * (degrees > HUB)).cumsum(0)])
    if indptr[-1] == 0:
        return None
    offsets, all_times = np.empty(int(indptr[-1]), np.int64), as_array(times)
    bounds, columns, starts = map(as_array, (graph.indptr, graph.indices, indptr))
    for row in np.flatnonzero(degrees > HUB):
        entries = slice(bounds[row], bounds[row + 1])
        ages = ~all_times[columns[entries] if times_of_columns else entries]
        offsets[starts[row] : starts[row + 1]] = ages.argsort(kind="stable")
    return Timeline(indptr, torch.from_numpy(offsets))


@helper
def count_late(
    offsets: np.ndarray, first: int, indices: np.ndarray, times: np.ndarray, times_of_columns: bool, limit: int
) -> int:
    """How many entries, from the start of one hub's timeline, are later than `limit`."""
    low, high = 0, len(offsets)
    while low < high:
        middle = (low + high) >> 1
        entry = first + offsets[middle]
        is_late = times[indices[entry] if times_of_columns else entry] > limit
        low, high = (middle + 1, high) if is_late else (low, middle)
    return low


@helper
def pick(state: np.uint64, places: int, count: int, out: np.ndarray) -> None:
    """A uniform subset of `range(places)`. Two draws make a number, since one would favour the first places."""
    for turn in range(count):
        last = places - count + turn
        number = np.int64(draw(state, np.uint32(2 * turn))) << 31 ^ np.int64(draw(state, np.uint32(2 * turn + 1)))
        place, is_taken = number % (last + 1), False
        for earlier in range(turn):
            is_taken |= out[earlier] == place
        out[turn] = last if is_taken else place


def pick_in_torch(states: Tensor, places: Tensor, most: int) -> Tensor:
    """`pick` for several hubs. Of a row of the result, only the first `places` are meant."""
    out, counts = places.new_empty(len(places), most), places.clamp(max=most)
    for turn in range(most):
        last = places - counts + turn
        high, low = (draw_in_torch(states, torch.full_like(states, 2 * turn + half)) for half in (0, 1))
        place = (high << 31 ^ low) % (last + 1)
        out[:, turn] = last.where((out[:, :turn] == place[:, None]).any(1), place)
    return out
