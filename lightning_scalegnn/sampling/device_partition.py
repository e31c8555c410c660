"""A sample's nodes, drawn on a device."""

from collections.abc import Callable
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from lightning_scalegnn.sampling.partition import NodePartition
from lightning_scalegnn.sampling.resident import Residence
from lightning_scalegnn.sampling.subset import Complement, Draw, Listed, Members, Population, Subset
from lightning_scalegnn.utils.device import upload
from scalegnn_kernels.permutation import permute_run


def drawn_slots(subset: Subset | None, num_nodes: int, residence: Residence) -> Tensor:
    """What `subset.within` gives for all slots. The host does not wait for it."""
    if subset is None:
        return torch.arange(num_nodes, device=residence.device)
    if isinstance(subset, Listed):
        return upload(torch.from_numpy(subset.within([(0, num_nodes)])[0]), residence.device)
    parts = [_slots(draw.population, _numbers(draw, residence.device), residence) for draw in subset.draws]
    return (parts[0] if len(parts) == 1 else torch.cat(parts)).sort().values


def _numbers(draw: Draw, device: torch.device) -> Tensor:
    return permute_run(draw.start, draw.count, draw.population.size, draw.key, device)


def _slots(population: Population, numbers: Tensor, residence: Residence) -> Tensor:
    if not isinstance(population, Members | Complement):
        return numbers
    listed = residence.once(
        id(population), lambda: (population, torch.from_numpy(population.table).to(numbers.device))
    )[1]
    return (
        listed[numbers]
        if isinstance(population, Members)
        else numbers + torch.searchsorted(listed, numbers, right=True)
    )


class DevicePartition(NodePartition):
    """The same nodes as `on_host`, which works them out again, from the same keys, only if something asks it.

    Args:
        slots: All of the sample's, ascending.
        counts: Each rank's number of them.
        is_seed: Tells, of the slots of this rank or else of all, whether those nodes come before the others.
    """

    def __init__(
        self,
        on_host: NodePartition,
        slots: Tensor,
        counts: list[int],
        is_seed: Callable[["DevicePartition", bool], Tensor],
    ) -> None:
        super().__init__(on_host.graph_nodes, on_host.subset, on_host.axes, on_host.coordinates, on_host.is_seed)
        self._on_host, self.all_slots, self.counts, self._are_seeds = on_host, slots, counts, is_seed
        self._starts = list(accumulate(counts, initial=0))
        self.own_slots = slots[self._starts[self.rank] : self._starts[self.rank + 1]]
        self.owned_among: dict[int, list[int]] = {}

    @property
    def on_host(self) -> NodePartition:
        return self._on_host

    @cached_property
    def _fibre_counts(self) -> np.ndarray:
        return np.reshape(self.counts, (-1, self.axes[2]))[self._fibres]

    def own_counts_among(self, owners: int) -> list[int]:
        return self.owned_among.get(owners) or self.on_host.own_counts_among(owners)

    def numbered(self, of_sources: bool) -> Tensor:
        """The block's sources or targets, each as its number among the whole graph's on that side."""
        (x, y, z), (i, j, _) = self.axes, self.coordinates
        if not of_sources or y == 1:
            parts = (0, x * y * z) if of_sources else (i * y * z, (i + 1) * y * z)
            slots, first = self._parts(*parts), 0 if of_sources else self.target_range.start
            return slots - first if first else slots
        numbers = accumulate(map(len, self.source_ranges), initial=0)
        runs = zip(range(j, x * y, y), self.source_ranges, numbers, strict=False)
        return torch.cat([self._parts(fibre * z, (fibre + 1) * z) + (first - run.start) for fibre, run, first in runs])

    @cached_property
    def _places(self) -> Tensor:
        return self._keys(self.all_slots).argsort()

    def _seed_mask(self, slots: Tensor) -> Tensor:
        return self._are_seeds(self, slots is self.own_slots)

    def _slots(self, fibres: slice) -> Tensor:
        runs = [self._parts(fibre * self.axes[2], (fibre + 1) * self.axes[2]) for fibre in self._fibres[fibres]]
        return runs[0] if len(runs) == 1 else torch.cat(runs)

    def _parts(self, first: int, end: int) -> Tensor:
        return self.all_slots[self._starts[first] : self._starts[end]]
