"""`radius_graph`, on ordinary and on sharded positions. Each rank searches around its own atoms."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from lightning_scalegnn.layers import watch
from lightning_scalegnn.layers.cell_list import Lattices, NearPairs, Points, places_in_runs, search
from lightning_scalegnn.tensor import Layout, ShardedTensor, TorchFunction, whole
from lightning_scalegnn.tensor.redistribute import BELOW
from lightning_scalegnn.tensor.rules.registry import first_sharded
from lightning_scalegnn.tensor.sharded import RULES, operands
from lightning_scalegnn.utils.callsite import callsite

Periodic = bool | Sequence[bool] | Tensor
_FLOWS = ("source_to_target", "target_to_source")


class _NotGiven(int):
    """A default that can be told from the same number."""


_PYGS_LIMIT = _NotGiven(32)


class RadiusQuery(NamedTuple):
    """What a search asks for, beside its tensors."""

    radius: float
    limit: int | None
    skips_itself: bool  # whether centre i is no neighbour of point i
    centres_first: bool  # whether they are the first row of the edges


@overload
def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = ...,
    loop: bool = ...,
    max_num_neighbors: int | None = ...,
    flow: str = ...,
    num_workers: int = ...,
    batch_size: int | None = ...,
) -> Tensor: ...


@overload
def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = ...,
    loop: bool = ...,
    max_num_neighbors: int | None = ...,
    flow: str = ...,
    num_workers: int = ...,
    batch_size: int | None = ...,
    *,
    cell: Tensor,
    pbc: Periodic | None = ...,
) -> tuple[Tensor, Tensor]: ...


def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int | None = _PYGS_LIMIT,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
    *,
    cell: Tensor | None = None,
    pbc: Periodic | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """The edges into each atom from all that are nearer to it than `r`, ordered by target, source and shift.

    With sharded positions it is collective, and each rank gets the edges that end in its own atoms.

    Args:
        x: The positions, `[N, D]`, in any order, inside the cell or not.
        batch: Each atom's graph. No edge joins two graphs.
        loop: Whether an atom is its own neighbour. Its other images are its neighbours in any case.
        max_num_neighbors: An atom with more keeps the nearest. `None` keeps all, and so does the default in a cell.
        flow: Which row of the result has the sources, as in PyG.
        num_workers: Ignored, as is `batch_size`. They keep PyG's calls working.
        cell: The lattice vectors as rows: `[D, D]`, or for each of G graphs `[G, D, D]` or `[G * D, D]`.
        pbc: Which of those directions repeat: one flag, `[D]`, `[G, D]` or `[G * D]`. By default all do.

    Returns:
        `edge_index`, and with a `cell` also integer `shifts`, `[E, D]`. An edge comes from the image of its source at
        `x[source] + shifts @ cell`.
    """
    if flow not in _FLOWS:
        raise _bad_argument(f"`flow` is {flow!r}", f"Pass {_FLOWS[0]!r} or {_FLOWS[1]!r}.")
    if cell is None and pbc is not None:
        raise _bad_argument("`pbc` is given without a `cell`", "Pass the lattice vectors as `cell`.")
    if cell is not None and max_num_neighbors is _PYGS_LIMIT:
        max_num_neighbors = None
    query = RadiusQuery(float(r), max_num_neighbors, skips_itself=not loop, centres_first=flow == _FLOWS[1])
    edge_index, shifts = edges_within(x, x, batch, batch, query, cell, pbc)
    return edge_index if cell is None else (edge_index, shifts)


def edges_within(
    x: Tensor,
    y: Tensor,
    batch_x: Tensor | None,
    batch_y: Tensor | None,
    query: RadiusQuery,
    cell: Tensor | None = None,
    pbc: Periodic | None = None,
) -> tuple[Tensor, Tensor]:
    """The edges between the centres `y` and their neighbours among `x`, and the edges' shifts."""
    edge_index, shifts = radius_search(x, y, batch_x, batch_y, cell, pbc, query)
    if watch.current is not None:
        watch.current.mark_edges(edge_index)
    return edge_index, shifts


def radius_search(*arguments: Any) -> tuple[Tensor, Tensor]:
    """The search as one torch function, so that what watches a step sees none of its inner sums and lookups."""
    tensors = [value for value in arguments if isinstance(value, Tensor)]
    if has_torch_function(tensors):
        return handle_torch_function(radius_search, tensors, *arguments)
    found = _find(None, *arguments)
    centres = torch.repeat_interleave(found.counts)
    return _edge_index(found.neighbours, centres, arguments[-1]), found.shifts


def _sharded_search(func: TorchFunction, *arguments: Any) -> tuple[Tensor, Tensor]:
    arguments = operands(arguments)
    x, y, _, batch_y, *_, query = arguments
    over_centres = [each for each in (y, batch_y) if isinstance(each, ShardedTensor) and each.row_dim == 0]
    if over_centres and len(over_centres[0]) == len(y):
        rows = over_centres[0].rows
    else:
        rows = first_sharded(*arguments).rows.block_distributed(len(y))
    shards = {id(each): each for each in arguments if isinstance(each, ShardedTensor)}
    with torch.no_grad():
        wholes: dict[int, Any] = {key: rows.executor.plain(whole(each)) for key, each in shards.items()}
    own = rows.executor.plain(rows.positions()).to(x.device)
    found = _find(own, *(wholes.get(id(each), each) for each in arguments))

    degrees = rows.executor.plain(whole(ShardedTensor(found.counts, rows)))
    owners, places = places_in_runs(found.counts)
    centres = own[owners]
    positions = (degrees.cumsum(0) - degrees)[centres] + places
    counts = rows.group.all_gather_int(len(positions))
    edges = Layout(rows.grid, sum(counts), sum(counts), positions.to(rows.grid.device), rows.nodes)
    edges.known_counts = counts
    edge_index = ShardedTensor(_edge_index(found.neighbours, centres, query), edges, 1)
    edge_index.current_cache().put(BELOW, max(len(x), len(y)))
    return edge_index, ShardedTensor(found.shifts, edges)


RULES[radius_search] = _sharded_search


def _edge_index(neighbours: Tensor, centres: Tensor, query: RadiusQuery) -> Tensor:
    return torch.stack([centres, neighbours] if query.centres_first else [neighbours, centres])


def _find(
    own: Tensor | None,
    x: Tensor,
    y: Tensor,
    batch_x: Tensor | None,
    batch_y: Tensor | None,
    cell: Tensor | None,
    pbc: Periodic | None,
    query: RadiusQuery,
) -> NearPairs:
    """The neighbours of the centres `own`, or of all. The checks read whole tensors, so all ranks raise alike."""
    if math.isnan(query.radius) or query.radius < 0:
        raise _bad_argument(f"the radius is {query.radius}", "Pass a distance of 0 or more.")
    if query.limit is not None and query.limit < 0:
        raise _bad_argument(f"`max_num_neighbors` is {query.limit}", "Pass 0 or more, or `None` to keep all.")
    is_single = cell is None and x.is_floating_point() and torch.float64 not in (x.dtype, y.dtype)
    dtype = torch.float32 if is_single else torch.float64  # At the radius itself, round as PyG does.
    points = _points(x, batch_x, dtype)
    centres = points if y is x and batch_y is batch_x else _points(y, batch_y, dtype)
    if points.coordinates.size(1) != centres.coordinates.size(1):
        finding = f"`x` has shape {list(x.shape)} and `y` has {list(y.shape)}"
        raise _bad_argument(finding, "Give both the same number of coordinates.")
    lattices = None if cell is None else _lattices(cell, True if pbc is None else pbc, points)
    if own is None:
        own = torch.arange(len(y), device=x.device)
    # A rank without centres would miss the error of a search that refuses its cell.
    asked = own if len(own) else torch.arange(min(len(y), 1), device=x.device)
    centres = Points(centres.coordinates[asked], centres.graphs[asked])
    found = search(points, centres, query.radius, lattices, query.limit, asked if query.skips_itself else None)
    return found if len(own) else NearPairs(*(each[:0] for each in found))


def _points(x: Tensor, batch: Tensor | None, dtype: torch.dtype) -> Points:
    if x.ndim not in (1, 2) or 0 in x.shape[1:]:
        raise _bad_argument(f"the positions have shape {list(x.shape)}", "Pass one row for each atom.")
    coordinates = x.detach().to(dtype).reshape(len(x), math.prod(x.shape[1:]))
    if len(wrong := (~coordinates.isfinite()).any(1).nonzero()):
        atom = int(wrong[0])
        raise _bad_argument(f"atom {atom} is at {coordinates[atom].tolist()}", "Positions must be finite.")
    if batch is None:
        return Points(coordinates, torch.zeros(len(x), dtype=torch.long, device=x.device))
    if batch.shape != (len(x),) or batch.is_floating_point():
        finding = f"`batch` is a {batch.dtype} tensor of shape {list(batch.shape)}"
        raise _bad_argument(finding, f"Pass an integer for each of the {len(x)} atoms.")
    if len(batch) and (lowest := int(batch.min())) < 0:
        raise _bad_argument(f"`batch` holds {lowest}", "Number the graphs from 0.")
    return Points(coordinates, batch.to(x.device, torch.long))


def _lattices(cell: Tensor, pbc: Periodic, points: Points) -> Lattices:
    dims = points.coordinates.size(1)
    graphs = int(points.graphs.max()) + 1 if len(points.graphs) else 1
    cell = torch.as_tensor(cell, dtype=torch.float64, device="cpu").detach()
    is_stack = cell.ndim == 3 and cell.shape[1:] == (dims, dims)
    if not is_stack and (cell.ndim != 2 or cell.size(1) != dims or len(cell) % dims):
        advice = f"Pass the {dims} lattice vectors as the rows of a [{dims}, {dims}] matrix, or one for each graph."
        raise _bad_argument(f"`cell` has shape {list(cell.shape)}", advice)
    repeats = torch.as_tensor(pbc, device="cpu").bool()
    if repeats.numel() == 1:
        repeats = repeats.reshape(1).expand(dims)
    if repeats.ndim > 2 or repeats.numel() % dims or repeats.shape[1:] not in ((), (dims,)):
        advice = f"Pass one flag, or {dims} for all graphs or for each."
        raise _bad_argument(f"`pbc` has shape {list(repeats.shape)}", advice)
    repeats = _for_each_graph("pbc", repeats.reshape(-1, dims), graphs)
    vectors = _for_each_graph("cell", cell.reshape(-1, dims, dims), graphs).where(repeats[:, :, None], 0)
    is_sound = vectors.isfinite().flatten(1).all(1)
    is_sound &= torch.linalg.matrix_rank(vectors.nan_to_num(0, 0, 0)) == repeats.sum(1)
    if not is_sound.all():
        graph = int((~is_sound).nonzero()[0])
        finding = f"the periodic vectors of graph {graph}, {vectors[graph][repeats[graph]].tolist()}, span no cell"
        raise _bad_argument(finding, "Pass independent vectors, and `pbc=False` for a direction that does not repeat.")
    duals = torch.linalg.pinv(vectors).mT * repeats[:, :, None]
    return Lattices(vectors.to(points.graphs.device), duals.to(points.graphs.device))


def _for_each_graph(name: str, values: Tensor, graphs: int) -> Tensor:
    if len(values) == 1:
        return values.expand(graphs, *values.shape[1:])
    if len(values) < graphs or graphs == 1:
        finding = f"`{name}` is for {len(values)} graphs, but the atoms are in {graphs}"
        raise _bad_argument(finding, "Pass it once, or once for each graph that `batch` names.")
    return values[:graphs]  # The last graphs may have no atoms.


def _bad_argument(finding: str, advice: str) -> ValueError:
    return ValueError(f"In the radius search at {callsite()}, {finding}. {advice}")
