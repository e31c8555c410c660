"""Which rank holds which of a batch's nodes."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lightning_scalegnn.comm.grid import even_bounds
from lightning_scalegnn.graph.ownership import ids_of, slots_of


class Placement:
    """A batch's nodes as rank `coordinates` of a grid with `axes` sees them. It needs no communication.

    A node has an *id* in the graph, a *position* among the batch's rows, and a *place* among the batch's nodes
    sorted by slot, where each rank's nodes form one run.

    Args:
        ids: The batch's nodes in row order, or `None` for all nodes in id order.

    Attributes:
        counts: The nodes of each part, as an array of the grid's shape.
    """

    def __init__(
        self, graph_nodes: int, ids: Tensor | None, axes: tuple[int, int, int], coordinates: tuple[int, int, int]
    ) -> None:
        self.ids, self.coordinates = ids, coordinates
        self.num_nodes = graph_nodes if ids is None else len(ids)
        bounds = np.array(even_bounds(graph_nodes, int(np.prod(axes))))
        if ids is not None:
            slots = slots_of(ids, graph_nodes).numpy()
            order = slots.argsort()
            self._slots, self._positions = torch.from_numpy(slots[order]), torch.from_numpy(order)
            bounds = np.searchsorted(self._slots.numpy(), bounds)
        self.counts = np.diff(bounds).reshape(axes)
        self._starts = bounds[:-1].reshape(axes)

    def places(self, *parts: int | slice) -> Tensor:
        """The places of the nodes in some parts of the grid, such as `(i, slice(None), slice(None))`."""
        runs = zip(self._starts[parts].ravel().tolist(), self.counts[parts].ravel().tolist(), strict=True)
        return torch.cat([torch.arange(start, start + count) for start, count in runs])

    def slots(self, places: Tensor) -> Tensor:
        return places if self.ids is None else self._slots[places]

    def positions(self, places: Tensor) -> Tensor:
        return ids_of(places, self.num_nodes) if self.ids is None else self._positions[places]

    def places_of(self, positions: Tensor) -> Tensor:
        if self.ids is None:
            return slots_of(positions, self.num_nodes)
        return self._places.to(positions.device)[positions]

    @cached_property
    def _places(self) -> Tensor:
        return torch.empty_like(self._positions).index_copy_(0, self._positions, torch.arange(self.num_nodes))

    @cached_property
    def own_positions(self) -> Tensor:
        return self.positions(self.places(*self.coordinates))

    @cached_property
    def own_ids(self) -> Tensor:
        return self.own_positions if self.ids is None else self.ids[self.own_positions]
