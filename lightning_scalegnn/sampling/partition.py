"""Which rank holds which of a batch's nodes."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lightning_scalegnn.comm import even_bounds
from lightning_scalegnn.graph import ids_of, slots_of
from lightning_scalegnn.sampling.subset import Subset


class NodePartition:
    """A batch's nodes as rank `coordinates` of a grid with `axes` sees them. It needs no communication.

    A node has an *id* and a *slot* in the graph, a *key* that orders the batch's rows, a *position* among those
    rows, and a *place* among the batch's nodes sorted by slot, where each rank's nodes form one run.

    The fused tier needs only the nodes along this rank's block. Positions and places involve all of a sample's nodes,
    so they are worked out only if something asks.

    Args:
        subset: The batch's nodes, or `None` for all.
        is_seed: Tells, of slots, whether those nodes come before the others.

    Attributes:
        hop_bounds: The key at which each hop's nodes end. Seeds are the first hop, and all other nodes the second.
        num_seeds: If every rank can tell.
    """

    is_in_hop_order = False  # whether a rank's rows are in the batch's order, rather than by slot
    num_seeds: int | None = None

    def __init__(
        self,
        graph_nodes: int,
        subset: Subset | None,
        axes: tuple[int, int, int],
        coordinates: tuple[int, int, int],
        is_seed: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.graph_nodes, self.subset, self.is_seed = graph_nodes, subset, is_seed
        self.axes, self.coordinates = axes, coordinates
        self.is_whole, self.is_in_id_order = subset is None, subset is None and is_seed is None
        self.num_nodes = graph_nodes if subset is None else subset.size
        self.hop_bounds = [graph_nodes] if is_seed is None else [graph_nodes, 2 * graph_nodes]
        (x, y, z), (i, j, k) = axes, coordinates
        self.rank = (i * y + j) * z + k
        self._fibres = [*range(i * y, (i + 1) * y), *range(j, x * y, y)]  # of the targets, and then of the sources
        self._is_alone = x * y * z == 1

    @property
    def on_host(self) -> "NodePartition":
        return self

    @property
    def target_counts(self) -> np.ndarray:
        """The nodes in each part (i, *, *), as a `[y, z]` array."""
        return self._fibre_counts[: self.axes[1]]

    @property
    def source_counts(self) -> np.ndarray:
        """The nodes in each part (*, j, *), as an `[x, z]` array."""
        return self._fibre_counts[self.axes[1] :]

    # The whole graph's slots that this rank's part, its fibre, and its block's two sides cover.

    @property
    def own_range(self) -> range:
        return range(*self._bounds(range(self.rank, self.rank + 2)))

    @property
    def fibre_range(self) -> range:
        return self._ranges[self.coordinates[1]]

    @property
    def target_range(self) -> range:
        return range(self._ranges[0].start, self._ranges[self.axes[1] - 1].stop)

    @property
    def source_ranges(self) -> list[range]:
        return self._ranges[self.axes[1] :] if self.axes[1] > 1 else [range(self.graph_nodes)]

    @cached_property
    def own_slots(self) -> Tensor:
        if self._is_alone:
            return self.all_slots
        _, j, k = self.coordinates
        return self.fibre if self.axes[2] == 1 else self.fibre.split(self.target_counts[j].tolist())[k].clone()

    @cached_property
    def own_ids(self) -> Tensor:
        return ids_of(self.own_slots, self.graph_nodes)

    def own_keys(self) -> Tensor:
        return self.own_ids if len(self.hop_bounds) == 1 else self._own_keys

    def own_counts_among(self, owners: int) -> list[int]:
        """How many of this rank's nodes each of so many equal owners of the slots has."""
        return np.diff(self.own_slots.numpy().searchsorted(even_bounds(self.graph_nodes, owners))).tolist()

    @property
    def targets(self) -> Tensor:
        """The slots in parts (i, *, *)."""
        return self._slots(slice(0, self.axes[1]))

    @property
    def sources(self) -> Tensor:
        """The slots in parts (*, j, *)."""
        return self._slots(slice(self.axes[1], None))

    @property
    def fibre(self) -> Tensor:
        """The slots in parts (i, j, *)."""
        return self._slots(slice(self.coordinates[1], self.coordinates[1] + 1))

    @cached_property
    def own_positions(self) -> Tensor:
        return self.own_ids if self.is_in_id_order else self._positions.split(self.counts)[self.rank]

    @cached_property
    def all_slots(self) -> Tensor:
        """By place."""
        if self.subset is None:
            return torch.arange(self.graph_nodes, device="cpu")
        return torch.from_numpy(self.subset.slots())

    @cached_property
    def counts(self) -> list[int]:
        """Each rank's number of nodes."""
        if self._is_alone:
            return [self.num_nodes]
        bounds = np.array(self._bounds(range(math.prod(self.axes) + 1)))
        return np.diff(bounds if self.subset is None else self.all_slots.numpy().searchsorted(bounds)).tolist()

    def positions(self, places: Tensor) -> Tensor:
        return ids_of(places, self.num_nodes) if self.is_in_id_order else self._positions[places]

    def places(self, positions: Tensor) -> Tensor:
        if self.is_in_id_order:
            return slots_of(positions, self.num_nodes)
        return self._places.to(positions.device)[positions]

    @cached_property
    def _own_keys(self) -> Tensor:
        return self._keys(self.own_slots)

    @cached_property
    def _places(self) -> Tensor:
        return torch.from_numpy(self._keys(self.all_slots).numpy().argsort())

    @cached_property
    def _positions(self) -> Tensor:
        places = self._places
        return torch.empty_like(places).index_copy_(0, places, torch.arange(self.num_nodes, device=places.device))

    def _keys(self, slots: Tensor) -> Tensor:
        is_own = len(slots) == len(self.own_slots)  # They are this rank's or everyone's.
        ids = self.own_ids if is_own else ids_of(slots, self.graph_nodes)
        return ids if self.is_seed is None else ids + self.graph_nodes * ~self._seed_mask(slots)

    def _seed_mask(self, slots: Tensor) -> Tensor:
        assert self.is_seed is not None
        return self.is_seed(slots)

    def _bounds(self, parts: range) -> list[int]:
        """The first slot of each of these parts."""
        size = math.prod(self.axes)
        return [self.graph_nodes * part // size for part in parts]

    @cached_property
    def _ranges(self) -> list[range]:
        z = self.axes[2]
        return [range(*self._bounds(range(fibre * z, (fibre + 2) * z, z))) for fibre in self._fibres]

    @cached_property
    def _runs(self) -> list[np.ndarray]:
        assert self.subset is not None
        return self.subset.within([(run.start, run.stop) for run in self._ranges])

    @cached_property
    def _fibre_counts(self) -> np.ndarray:
        if self._is_alone:
            return np.array([[self.num_nodes], [self.num_nodes]])
        z = self.axes[2]
        bounds = [self._bounds(range(fibre * z, (fibre + 1) * z + 1)) for fibre in self._fibres]
        if self.subset is None:
            return np.diff(bounds)
        return np.diff([run.searchsorted(edges) for run, edges in zip(self._runs, bounds, strict=True)])

    def _slots(self, fibres: slice) -> Tensor:
        if self._is_alone:
            return self.all_slots
        is_whole = self.subset is None
        runs = [np.arange(run.start, run.stop) for run in self._ranges[fibres]] if is_whole else self._runs[fibres]
        return torch.from_numpy(runs[0] if len(runs) == 1 else np.concatenate(runs))


class SeededPartition(NodePartition):
    """All nodes, with those at `seeds`, which are distinct slots, first and in that order."""

    def __init__(
        self, graph_nodes: int, seeds: Tensor, axes: tuple[int, int, int], coordinates: tuple[int, int, int]
    ) -> None:
        super().__init__(graph_nodes, None, axes, coordinates)
        self._seeds, self._numbers = seeds.sort()
        self.hop_bounds, self.num_seeds, self.is_in_id_order = [len(seeds), len(seeds) + graph_nodes], len(seeds), False

    def _keys(self, slots: Tensor) -> Tensor:
        found = torch.searchsorted(self._seeds, slots).clamp_(max=len(self._seeds) - 1)
        return self._numbers[found].where(self._seeds[found] == slots, super()._keys(slots) + len(self._seeds))
