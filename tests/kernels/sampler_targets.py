"""Launches of the kernels that a device samples with, for `triton_targets.py` to compile."""

import numpy as np
import torch

from scalegnn_kernels.gpu import cut, growing, masks, neighbours, normalising, permutation, transposing
from scalegnn_kernels.growing import EdgesSoFar
from scalegnn_kernels.neighbours import Choice, Drawn, Frontier, Room
from scalegnn_kernels.neighbours.barring import Barred
from scalegnn_kernels.neighbours.frontier import Reading
from scalegnn_kernels.neighbours.hubs import Timeline
from scalegnn_kernels.normalising import Loops


def launch_sampler(index_dtype, optional):
    ids = torch.tensor([0, 600])
    indices = torch.zeros(600, dtype=index_dtype)
    floats = torch.ones(600)
    cut.split(ids, ids, 64, 9)
    cut.write(ids, indices, ids, indices, 0, cut.count(ids, indices, ids, indices, 0, ids), 1)
    normalising.normalise(ids, indices, None, Loops(0, 0, 1, 1.0, False), None, None, None)
    normalising.shares(ids, indices if optional else None, 600)
    permutation.walk(ids, 5, 2**63, False, 3)
    masks.take(ids.byte(), ids, 0, 3 if optional else 1, 1024)
    transposing.transpose(ids, indices, np.array([(600, 1)]), index_dtype)
    growing.grow(ids, ids, EdgesSoFar(indices, ids, ids, ids), Drawn(ids, ids, ids), 4, index_dtype)

    frontier = Frontier(ids, ids, ids, 1, optional)
    barred = {"barred": Barred(ids, ids, ids), "lists": ids if optional else None}
    times = {"times": ids, "limits": ids, "timeline": Timeline(ids, ids), "times_of_columns": optional}
    weighted = Choice(3, 2**63, None, True, floats > 0, weights=floats)
    read = Reading(False, False, None, 1024, None)
    ways = [
        (Choice(3, 1, by_column=optional), Room(3, 3), read._replace(longest_read=8192, most_chunks=2)),
        (weighted._replace(**times), Room(3, starts=ids), read),
        (Choice(100, 1, **times, **barred), Room(100, 100), read._replace(longest_read=512)),
        (Choice(3, 1, latest=True, **times), Room(3, 3), read._replace(replaces=True, longest_read=512)),
        (Choice(3, 1), Room(3, 3), read._replace(replaces=True)),
        (Choice(-1, 1, **times, barred=barred["barred"]), Room(3, starts=ids), read._replace(takes_all=True)),
        (Choice(-1, 1, weights=floats, **barred), Room(3, starts=ids), read._replace(takes_all=True)),
    ]
    for choice, room, reading in ways:
        neighbours.choose(ids, indices, 1, frontier, choice, room, reading)
    neighbours.starts(ids, frontier, 3)
