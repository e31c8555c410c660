"""Finds the edges that lack a reverse, by sorting rather than by a table of all edges."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lightning_scalegnn.io.writer.sorter import Sorter

_EVENT = ("target", "source", "time")


class Reverses:
    """Each edge is filed as itself, and as a wish for its reverse. An edge sorts just before the wishes it meets.

    With times, only an edge of the same time meets a wish: a later answer is another event.
    """

    def __init__(self, scratch: Path, num_nodes: int) -> None:
        self._scratch = scratch
        self._pairs = Sorter(scratch, (*_EVENT, "is_wish"), (0, num_nodes - 1))

    def add(self, edges: np.ndarray, times: np.ndarray | None = None) -> None:
        self._dtype = edges.dtype
        times = np.zeros(len(edges), np.int8) if times is None else times
        for is_wish, ends in enumerate((("source", "target"), ("target", "source"))):
            pairs = np.empty(len(edges), [*edges.dtype.descr, ("time", times.dtype), ("is_wish", np.int8)])
            pairs["source"], pairs["target"], pairs["is_wish"] = edges[ends[0]], edges[ends[1]], is_wish
            pairs["id"], pairs["values"] = edges["id"], edges["values"]
            pairs["time"] = times
            self._pairs.add(pairs)

    def missing(self, num_edges: int) -> Iterator[np.ndarray]:
        """The edges to add, numbered from `num_edges` in the order of those that they reverse."""
        unmet = Sorter(self._scratch, ("id",), (0, num_edges))
        last_edge = dict.fromkeys(_EVENT, -1)
        for pairs in self._pairs.runs():
            is_edge = pairs["is_wish"] == 0
            latest = is_edge.cumsum()
            is_unmet = np.zeros(len(pairs), bool)
            for field in _EVENT:
                of_edges = np.append(last_edge[field], pairs[field][is_edge])
                is_unmet |= of_edges[latest] != pairs[field]
                last_edge[field] = of_edges[-1]
            unmet.add(pairs[is_unmet])
        for wishes in unmet.runs():
            edges = np.empty(len(wishes), self._dtype)
            for field in ("source", "target", "values"):
                edges[field] = wishes[field]
            edges["id"] = num_edges + np.arange(len(edges))
            num_edges += len(edges)
            yield edges
