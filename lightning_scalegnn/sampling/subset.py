"""Pseudo-random sets of nodes that are computed, not stored, so that a rank can work out just its part of one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from scalegnn_kernels.permutation import permute_array

_SCANNED_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Population:
    """The slots to draw from, numbered in ascending order. This one is all of them."""

    size: int

    def slots(self, numbers: np.ndarray) -> np.ndarray:
        return numbers

    def count_below(self, slots: np.ndarray) -> np.ndarray:
        return slots


class Members(Population):
    """The slots of an ascending list."""

    def __init__(self, members: np.ndarray) -> None:
        super().__init__(len(members))
        self.table = members

    def slots(self, numbers: np.ndarray) -> np.ndarray:
        return self.table[numbers]

    def count_below(self, slots: np.ndarray) -> np.ndarray:
        return self.table.searchsorted(slots)


class Complement(Population):
    """The slots that an ascending list leaves out."""

    def __init__(self, members: np.ndarray, num_nodes: int) -> None:
        super().__init__(num_nodes - len(members))
        self._members = members
        self.table = members - np.arange(len(members))  # the others below each member

    def slots(self, numbers: np.ndarray) -> np.ndarray:
        return numbers + self.table.searchsorted(numbers, "right")

    def count_below(self, slots: np.ndarray) -> np.ndarray:
        return slots - self._members.searchsorted(slots)


@dataclass(frozen=True, eq=False)
class Draw:
    """`count` consecutive nodes, from `start`, of the permutation of `population` that `key` names. It wraps around."""

    population: Population
    key: int
    start: int
    count: int

    def within(self, ranges: np.ndarray) -> list[np.ndarray]:
        """For each `(first, end)` of slots, those that are drawn, ascending.

        A rank of a large grid wants so few slots that testing each one is quicker than listing the whole draw.
        """
        ranges = self.population.count_below(ranges)
        if 0 < np.diff(ranges).sum() < self.count:
            runs = [self._tested(first, end) for first, end in ranges.tolist()]
        else:
            runs = [self._listed[first:end] for first, end in self._listed.searchsorted(ranges).tolist()]
        return [self.population.slots(run) for run in runs]

    def slots(self) -> np.ndarray:
        """All that are drawn, ascending."""
        return self.population.slots(self._listed)

    @cached_property
    def _listed(self) -> np.ndarray:
        turns = np.arange(self.start, self.start + self.count)
        if self.start + self.count > self.population.size:
            turns[max(self.population.size - self.start, 0) :] -= self.population.size
        numbers = permute_array(turns, self.population.size, self.key)
        numbers.sort()  # NumPy's vectorised sort is several times faster than torch's.
        return numbers

    def _tested(self, first: int, end: int) -> np.ndarray:
        drawn = [np.empty(0, np.int64)]
        for start in range(first, end, _SCANNED_AT_ONCE):
            numbers = np.arange(start, min(start + _SCANNED_AT_ONCE, end))
            turns = permute_array(numbers, self.population.size, self.key, inverse=True) - self.start
            is_drawn = ((turns >= 0) & (turns < self.count)) | (turns < self.count - self.population.size)
            drawn.append(start + np.flatnonzero(is_drawn))
        return np.concatenate(drawn)


class Subset:
    """The nodes of some draws from pools that share no node."""

    def __init__(self, *draws: Draw) -> None:
        self.draws = draws
        self.size = sum([draw.count for draw in draws])

    def slots(self) -> np.ndarray:
        """All of them, ascending."""
        if len(self.draws) == 1:
            return self.draws[0].slots()
        return np.sort(np.concatenate([draw.slots() for draw in self.draws]))

    def within(self, ranges: Sequence[Sequence[int]] | np.ndarray) -> list[np.ndarray]:
        """For each `(first, end)` of slots, those in the subset, ascending."""
        runs = zip(*(draw.within(np.asarray(ranges)) for draw in self.draws), strict=True)
        return [parts[0] if len(parts) == 1 else np.sort(np.concatenate(parts)) for parts in runs]


class Listed(Subset):
    """The nodes of an ascending list."""

    def __init__(self, slots: np.ndarray) -> None:
        self._slots, self.size = slots.astype(np.int64, copy=False), len(slots)

    @classmethod
    def everything(cls, count: int) -> "Listed":
        return cls(np.arange(count))

    def slots(self) -> np.ndarray:
        return self._slots

    def within(self, ranges: Sequence[Sequence[int]] | np.ndarray) -> list[np.ndarray]:
        return [self._slots[first:end] for first, end in self._slots.searchsorted(ranges).tolist()]
