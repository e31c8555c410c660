"""Finds the points within a radius of others, on plain tensors of any device.

Points are sorted into bins as wide as the radius, so a centre's neighbours are in the bins around its own. In a
periodic cell the points are first moved inside it, and their images near its faces are added as further points.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_CANDIDATES = 1 << 17  # pairs whose distances are held at once
_CENTRES = 1 << 14  # centres whose bins are looked up at once
_MOST_IMAGES = 1 << 31
_KEY_BITS = 62
_BINNED_DIMS = 3  # Each further one would triple the bins to look at.
_SLACK = 1.0001  # so that rounding never puts a neighbour two bins away


class Points(NamedTuple):
    coordinates: Tensor  # [N, D]
    graphs: Tensor  # the graph that each is in


class Lattices(NamedTuple):
    """Each graph's cell, `[graphs, D, D]`, in float64. A direction that does not repeat has rows of zeros."""

    vectors: Tensor
    duals: Tensor  # A point's product with a row is its coordinate along that row's vector.


class NearPairs(NamedTuple):
    """Pairs, ordered by centre, then by neighbour, then by shift."""

    counts: Tensor  # of each centre's neighbours
    neighbours: Tensor
    shifts: Tensor  # [pairs, D] in a cell, and otherwise [pairs, 0]


class _Images(NamedTuple):
    """Copies of points, ordered by point and then by shift."""

    of_point: Tensor
    shifts: Tensor


class _Candidates(NamedTuple):
    centres: Tensor  # ascending
    images: Tensor


def search(
    points: Points,
    centres: Points,
    radius: float,
    lattices: Lattices | None = None,
    limit: int | None = None,
    themselves: Tensor | None = None,
) -> NearPairs:
    """The points nearer to each centre than `radius`. What one centre gets does not depend on the other centres.

    Args:
        limit: A centre with more neighbours keeps the nearest. Of equally near ones it keeps the first.
        themselves: For each centre, a point that is no neighbour of it. That point's other images still are.
    """
    width = 0 if lattices is None else points.coordinates.size(1)
    nothing = points.graphs.new_zeros(0)
    if len(points.graphs) == 0 or len(centres.graphs) == 0 or radius <= 0:
        return NearPairs(torch.zeros_like(centres.graphs), nothing, nothing.view(0, width))
    images = _images(points, radius, lattices)
    bins = _Bins(_moved(_rows(points, images.of_point), images.shifts, lattices), radius)
    homes = _shifts_into_cell(centres, lattices)
    parts = []
    for run, pairs in bins.candidates(_moved(centres, homes, lattices)):
        neighbours = images.of_point[pairs.images]
        shifts = images.shifts[pairs.images] - homes[pairs.centres]
        squares = _squared_distances(_rows(points, neighbours), centres.coordinates[pairs.centres], shifts, lattices)
        is_near = squares < radius * radius
        if themselves is not None:
            is_near &= (neighbours != themselves[pairs.centres]) | (shifts != 0).any(1)
        kept = is_near.nonzero().squeeze(1)
        owners = pairs.centres[kept] - run.start
        order = (owners * len(images.of_point) + pairs.images[kept]).argsort()
        kept = kept[order]
        counts = owners.bincount(minlength=len(run))
        if limit is not None and int(counts.max()) > limit:
            kept = kept[_are_nearest(owners, counts, squares[kept], limit)]
            counts = counts.clamp(max=limit)
        parts.append(NearPairs(counts, neighbours[kept], shifts[kept]))
    return NearPairs(*map(torch.cat, zip(*parts, strict=True)))


def places_in_runs(counts: Tensor) -> tuple[Tensor, Tensor]:
    """For consecutive runs of these lengths: each item's run, and its place in that run."""
    runs = torch.repeat_interleave(counts)
    starts = counts.cumsum(0) - counts
    return runs, torch.arange(len(runs), device=counts.device) - starts[runs]


class _Bins:
    """Points in the order of their bins. Only bins that hold a point take memory."""

    def __init__(self, points: Points, radius: float) -> None:
        coordinates = points.coordinates.double()
        extents = coordinates.amax(0) - coordinates.amin(0)
        self._dims = extents.argsort(descending=True, stable=True)[:_BINNED_DIMS].tolist()
        self._origin = coordinates.median(0).values
        self._width = radius * _SLACK
        self._graphs = int(points.graphs.max()) + 1
        self._side = 1 << ((_KEY_BITS - self._graphs.bit_length()) // len(self._dims))
        self._keys, self._order = self._keys_of(points).sort()
        # Three bins along the last dim have consecutive keys, so they are one run of points.
        steps = itertools.product((-1, 0, 1), repeat=len(self._dims) - 1)
        offsets = [sum(step * self._side**power for power, step in enumerate(each, 1)) for each in steps]
        self._offsets = torch.tensor(offsets, device=coordinates.device)

    def _keys_of(self, points: Points) -> Tensor:
        """Points far from the origin share the outermost bins, which costs time and loses no neighbour."""
        keys = points.graphs.clamp(max=self._graphs)
        for dim in self._dims:
            along = (points.coordinates[:, dim].double() - self._origin[dim]) / self._width
            bins = (along.floor() + self._side // 2).clamp(1, self._side // 4 * 3)
            keys = keys * self._side + bins.long()
        return keys

    def candidates(self, centres: Points) -> Iterator[tuple[range, _Candidates]]:
        """Runs of centres, each with all the points in the bins around them."""
        keys = self._keys_of(centres)
        for first in range(0, len(keys), _CENTRES):
            middles = keys[first : first + _CENTRES, None] + self._offsets
            starts = torch.searchsorted(self._keys, middles - 1)
            counts = torch.searchsorted(self._keys, middles + 2) - starts
            for run in _runs_of_bounded_sum(counts.sum(1)):
                spans, places = places_in_runs(counts[run.start : run.stop].flatten())
                images = self._order[starts[run.start : run.stop].flatten()[spans] + places]
                among_all = range(first + run.start, first + run.stop)
                yield among_all, _Candidates(spans // len(self._offsets) + among_all.start, images)


def _runs_of_bounded_sum(counts: Tensor) -> Iterator[range]:
    """A run exceeds the bound by no more than its last count."""
    counts = counts.cpu()
    chunks = (counts.cumsum(0) - counts) // _CANDIDATES
    ends = chunks.unique_consecutive(return_counts=True)[1].cumsum(0).tolist()
    return itertools.starmap(range, itertools.pairwise([0, *ends]))


def _rows(points: Points, index: Tensor) -> Points:
    return Points(points.coordinates[index], points.graphs[index])


def _fractions(points: Points, lattices: Lattices) -> Tensor:
    duals = lattices.duals.unbind(1)
    return torch.stack([(points.coordinates * dual[points.graphs]).sum(1) for dual in duals], 1)


def _shifts_into_cell(points: Points, lattices: Lattices | None) -> Tensor:
    if lattices is None:
        return points.graphs.new_zeros(len(points.graphs), 0)
    return -_fractions(points, lattices).floor().long()


def _translations(shifts: Tensor, graphs: Tensor, lattices: Lattices) -> Tensor:
    """Not by a matrix product, whose rounding may depend on the number of rows."""
    total = lattices.vectors.new_zeros(shifts.shape)
    for shift, vectors in zip(shifts.unbind(1), lattices.vectors.unbind(1), strict=True):
        total += shift[:, None] * vectors[graphs]
    return total


def _moved(points: Points, shifts: Tensor, lattices: Lattices | None) -> Points:
    if lattices is None:
        return points
    return Points(points.coordinates + _translations(shifts, points.graphs, lattices), points.graphs)


def _images(points: Points, radius: float, lattices: Lattices | None) -> _Images:
    """All that may be within `radius` of the cell."""
    of_point = torch.arange(len(points.graphs), device=points.graphs.device)
    if lattices is None:
        return _Images(of_point, of_point.new_zeros(len(of_point), 0))
    fractions = _fractions(points, lattices)
    cells_per_length = lattices.duals.norm(dim=2)[points.graphs]
    repeats = cells_per_length > 0
    reach = (cells_per_length * radius * _SLACK + (_SLACK - 1)).where(repeats, 0)
    lowest = (-reach - fractions).ceil() * repeats
    counts = (1 + reach - fractions).floor() * repeats - lowest + 1
    if not (total := float(counts.prod(1).sum())) <= _MOST_IMAGES:
        raise ValueError(
            f"A radius of {radius} reaches {total:.3g} images of the atoms. Give `r` and `cell` in the same unit."
        )
    shifts = lowest.long()
    for dim, along in enumerate(counts.long().unbind(1)):
        copied, steps = places_in_runs(along[of_point])
        of_point = of_point[copied]
        shifts = shifts[copied]
        shifts[:, dim] += steps
    return _Images(of_point, shifts)


def _squared_distances(points: Points, centres: Tensor, shifts: Tensor, lattices: Lattices | None) -> Tensor:
    """A pair and its reverse round alike, so both are inside the radius or neither is."""
    vectors = points.coordinates - centres
    if lattices is not None:
        vectors += _translations(shifts, points.graphs, lattices)
    total = vectors.new_zeros(len(vectors))
    for along in vectors.unbind(1):
        total += along * along
    return total


def _are_nearest(owners: Tensor, counts: Tensor, squares: Tensor, limit: int) -> Tensor:
    """Whether each pair is among the `limit` nearest of its owner's. `owners` ascend."""
    order = squares.argsort(stable=True)
    order = order[owners[order].argsort(stable=True)]
    places = places_in_runs(counts)[1]
    return torch.empty_like(places).index_copy_(0, order, places) < limit
