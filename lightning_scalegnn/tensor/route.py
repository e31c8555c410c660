"""Moves rows between the ranks that name them and the ranks that own them."""

from itertools import accumulate
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lightning_scalegnn.comm import collectives

if TYPE_CHECKING:
    from lightning_scalegnn.tensor.layout import Layout


def checked_positions(layout: "Layout", positions: Tensor, wrap: bool = False) -> Tensor:
    """`positions` as int64, counted from the end where negative if `wrap`. Every rank raises if one is wrong."""
    positions = layout.executor.plain(positions).to(layout.grid.device, torch.long)
    lowest, highest = torch.stack(positions.aminmax()).tolist() if len(positions) else (0, -1)
    below, highest = layout.group.all_reduce_ints([-lowest, highest], "max")
    if highest >= layout.length or below > (layout.length if wrap else 0):
        raise IndexError(
            f"Index {highest if highest >= layout.length else -below} is out of bounds for a tensor with "
            f"{layout.length} rows. Indices must be in the range 0 to {layout.length - 1}."
        )
    return torch.where(positions < 0, positions + layout.length, positions) if below > 0 else positions


class Route:
    """A plan for the rows of `layout` at `positions`, which differ between ranks. Collective.

    Args:
        merge: Whether a row that a rank names several times travels once.

    Attributes:
        indices: The local rows that the ranks named, in the order in which they travel.
    """

    def __init__(self, layout: "Layout", positions: Tensor, merge: bool = True) -> None:
        self._group = group = layout.group
        places = layout.places(positions)
        bounds = list(accumulate(layout.counts(), initial=0))
        start, end = bounds[group.rank : group.rank + 2]
        remote = group.size > 1 and bool(((places < start) | (places >= end)).any())
        self.is_local = not group.all_reduce_ints([remote])[0]
        if self.is_local:
            self.indices = places - start
            return
        if merge:
            places, self.among_distinct = places.unique(return_inverse=True)
        else:
            places, order = places.sort(stable=True)
            self.among_distinct = order.argsort()
        self._asked, self._served, self.indices = group.ask(places, bounds)

    def fetch(self, rows: Tensor) -> Tensor:
        """From the layout's local rows to one row for each position."""
        return self.answer(rows.index_select(0, self.indices.to(rows.device)))

    def fetch_distinct(self, rows: Tensor) -> Tensor:
        """For a route that is not local: the rows that were named. `among_distinct` has each position's."""
        served = rows.index_select(0, self.indices.to(rows.device))
        return collectives.all_to_all(served, self._group, self._served, self._asked)

    def answer(self, rows: Tensor) -> Tensor:
        """From one row for each of `indices` to one for each position."""
        if self.is_local:
            return rows
        rows = collectives.all_to_all(rows, self._group, self._served, self._asked)
        return rows.index_select(0, self.among_distinct.to(rows.device))

    def send(self, rows: Tensor) -> Tensor:
        """From one row for each position to one for each of `indices`. Merged rows are summed."""
        if self.is_local:
            return rows
        return self.send_distinct(summed_at(rows, 0, self.among_distinct.to(rows.device), self.num_distinct))

    def send_distinct(self, rows: Tensor) -> Tensor:
        """For a route that is not local: from one row for each that was named to one for each of `indices`."""
        return collectives.all_to_all(rows, self._group, self._asked, self._served)

    @property
    def num_distinct(self) -> int:
        return sum(self._asked)


def summed_at(source: Tensor, dim: int, index: Tensor, length: int) -> Tensor:
    """`index_add_` on zeros. torch's own keeps `source` for backward, which would forbid a later write to it."""

    def apply(source: Tensor) -> Tensor:
        return source.new_zeros((*source.shape[:dim], length, *source.shape[dim + 1 :])).index_add_(dim, index, source)

    return collectives.linear_map(source, apply, lambda grad: grad.index_select(dim, index))
