"""Which rank holds which of a batch's nodes."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lightning_scalegnn.graph import ids_of, slots_of
from lightning_scalegnn.sampling.subset import Subset
from lightning_scalegnn.utils.caching import cached_method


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
        target_counts: The nodes in each part (i, *, *), as a `[y, z]` array.
        source_counts: The nodes in each part (*, j, *), as an `[x, z]` array.
    """

    def __init__(
        self,
        graph_nodes: int,
        subset: Subset | None,
        axes: tuple[int, int, int],
        coordinates: tuple[int, int, int],
        is_seed: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.subset, self.coordinates = subset, coordinates
        self._graph_nodes, self._axes, self._is_seed = graph_nodes, axes, is_seed
        self.num_nodes = graph_nodes if subset is None else subset.size
        self.hop_bounds = [graph_nodes] if is_seed is None else [graph_nodes, 2 * graph_nodes]
        (x, y, z), (i, j, _) = axes, coordinates
        fibres = [*range(i * y, (i + 1) * y), *range(j, x * y, y)]
        bounds = np.array([self._bounds(range(fibre * z, (fibre + 1) * z + 1)) for fibre in fibres])
        self._ranges = bounds[:, [0, -1]]
        if subset is not None:
            self._runs = subset.within(self._ranges)
            bounds = np.array([run.searchsorted(edges) for run, edges in zip(self._runs, bounds, strict=True)])
        self.target_counts, self.source_counts = np.split(np.diff(bounds), [y])

    @cached_property
    def own_slots(self) -> Tensor:
        _, j, k = self.coordinates
        return self.fibre.split(self.target_counts[j].tolist())[k].clone()

    @cached_property
    def own_ids(self) -> Tensor:
        return ids_of(self.own_slots, self._graph_nodes)

    @cached_method
    def own_keys(self) -> Tensor:
        return self.own_ids if self._is_seed is None else self._keys(self.own_slots)

    @property
    def targets(self) -> Tensor:
        """The slots in parts (i, *, *)."""
        return self._slots(slice(0, self._axes[1]))

    @property
    def sources(self) -> Tensor:
        """The slots in parts (*, j, *)."""
        return self._slots(slice(self._axes[1], None))

    @property
    def fibre(self) -> Tensor:
        """The slots in parts (i, j, *)."""
        return self._slots(slice(self.coordinates[1], self.coordinates[1] + 1))

    @cached_property
    def own_positions(self) -> Tensor:
        if self.is_in_id_order:
            return self.own_ids
        rank = np.ravel_multi_index(self.coordinates, self._axes)
        return self._positions.split(self.counts)[rank]

    @cached_property
    def all_slots(self) -> Tensor:
        """By place."""
        if self.subset is None:
            return torch.arange(self._graph_nodes, device="cpu")
        return torch.from_numpy(self.subset.within([(0, self._graph_nodes)])[0])

    @cached_property
    def counts(self) -> list[int]:
        """Each rank's number of nodes."""
        bounds = np.array(self._bounds(range(int(np.prod(self._axes)) + 1)))
        return np.diff(bounds if self.subset is None else self.all_slots.numpy().searchsorted(bounds)).tolist()

    def positions(self, places: Tensor) -> Tensor:
        return ids_of(places, self.num_nodes) if self.is_in_id_order else self._positions[places]

    def places(self, positions: Tensor) -> Tensor:
        if self.is_in_id_order:
            return slots_of(positions, self.num_nodes)
        return self._places.to(positions.device)[positions]

    @property
    def is_in_id_order(self) -> bool:
        return self.subset is None and self._is_seed is None

    @cached_property
    def _places(self) -> Tensor:
        return torch.from_numpy(self._keys(self.all_slots).numpy().argsort())

    @cached_property
    def _positions(self) -> Tensor:
        return torch.empty_like(self._places).index_copy_(0, self._places, torch.arange(self.num_nodes, device="cpu"))

    def _keys(self, slots: Tensor) -> Tensor:
        ids = ids_of(slots, self._graph_nodes)
        return ids if self._is_seed is None else ids + self._graph_nodes * ~self._is_seed(slots)

    def _bounds(self, parts: range) -> list[int]:
        """The first slot of each of these parts."""
        x, y, z = self._axes
        return [self._graph_nodes * part // (x * y * z) for part in parts]

    def _slots(self, fibres: slice) -> Tensor:
        runs = [np.arange(*ends) for ends in self._ranges[fibres]] if self.subset is None else self._runs[fibres]
        return torch.from_numpy(runs[0] if len(runs) == 1 else np.concatenate(runs))
