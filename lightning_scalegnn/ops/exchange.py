"""Moves rows between their owners and the ranks that hold a block. Collective over the replica.

`spread` is an all-to-all over z and then an all-gather along a side. `collect`, its adjoint, is a reduce-scatter along
a side and then an all-to-all over z.
"""

from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from lightning_scalegnn.comm import Finish, Grid, Group, even_counts
from lightning_scalegnn.ops.block import Side

T = TypeVar("T")
# It pauses whenever it has just started a transfer, and returns its result.
Pipeline = Generator[None, None, Tensor]


class Exchange(NamedTuple):
    z: Group
    side: Side
    widths: list[int]  # the columns that each rank along z works on
    wire: torch.dtype | None  # what the rows travel as, if not as they are

    @classmethod
    def of(cls, grid: Grid, side: Side, width: int) -> Self:
        return cls(grid.z, side, even_counts(width, grid.z.size), grid.run.wire_dtype)

    def spread(self, rows: Tensor) -> Pipeline:
        """From this rank's whole rows to its slice of the columns of all the nodes of the side."""
        z, side = self.z, self.side
        if z.size * side.axis.size > 1:
            rows = rows.to(self.wire or rows.dtype)
        if z.size > 1:
            rows = yield from _pause(z.start_rows_to_columns(rows, side.fibre, self.widths))
        if side.axis.size > 1:
            rows = yield from _pause(side.start_gather(rows))
        return rows

    def collect(self, columns: Tensor, dtype: torch.dtype, is_summed: bool = False) -> Pipeline:
        """With `is_summed`, the ranks along the side have added up their columns already."""
        z, side, wire = self.z, self.side, self.wire or dtype
        if side.axis.size > 1 and not is_summed:
            columns = yield from _pause(side.start_reduce(columns.to(wire), wire if z.size > 1 else dtype))
        if z.size > 1:
            columns = yield from _pause(z.start_columns_to_rows(columns.to(wire), side.fibre, self.widths))
        return columns.to(dtype)


def finish(pipeline: Pipeline) -> Tensor:
    return interleave([pipeline])[0]


def interleave(pipelines: Sequence[Generator[None, None, T]], meanwhile: Callable[[], None] | None = None) -> list[T]:
    """Advance the pipelines in turn, so that one computes while the others are on the wire.

    Args:
        meanwhile: Runs once all have started their first transfer.
    """
    results: dict[int, T] = {}
    while len(results) < len(pipelines):
        for index, pipeline in enumerate(pipelines):
            if index not in results:
                try:
                    next(pipeline)
                except StopIteration as end:
                    results[index] = end.value
        if meanwhile is not None:
            meanwhile()
            meanwhile = None
    return [results[index] for index in range(len(pipelines))]


def _pause(wait: Finish) -> Pipeline:
    yield
    return wait()
