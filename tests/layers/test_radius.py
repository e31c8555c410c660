"""`radius_graph` against a search of all pairs, on ordinary and sharded positions."""

import itertools
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch_geometric.nn as gnn
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch_geometric.data import Data
from torch_geometric.nn.models import schnet

from lightning_scalegnn import radius_graph
from lightning_scalegnn.layers import cell_list
from lightning_scalegnn.tensor import ShardedTensor, whole
from support import graphs, simulated_ranks
from support.marks import long
from support.shards import compare, on_ranks, sharded_batch
from support.simulated_cases import kept_grid


class System(NamedTuple):
    pos: torch.Tensor
    r: float
    batch: torch.Tensor
    options: dict


@st.composite
def systems(draw):
    """Atoms in no order and outside the cell. Coordinates are multiples of 1/4, so distances tie and are exact."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 10_000)))
    count, dims, parts = draw(st.integers(1, 14)), draw(st.sampled_from([3, 3, 1, 2, 5])), draw(st.integers(1, 3))
    pos = torch.randint(-8, 9, (count, dims), generator=generator) / 4
    options = {
        "loop": draw(st.booleans()),
        "max_num_neighbors": draw(st.sampled_from([None, None, 0, 1, 5])),
        "flow": draw(st.sampled_from(["source_to_target", "target_to_source"])),
    }
    batch = torch.randint(parts, (count,), generator=generator)
    batch[-1] = parts - 1
    if dims <= 3 and draw(st.booleans()):
        shear = torch.randint(-2, 3, (parts, dims, dims), generator=generator).tril(-1) / 4
        cell = shear + torch.diag_embed(torch.randint(4, 14, (parts, dims), generator=generator) / 4)
        pbc = torch.rand(parts, dims, generator=generator) < 0.75
        cell = cell[:, :, torch.randperm(dims, generator=generator)]
        options |= {"cell": cell * pbc[:, :, None] if draw(st.booleans()) else cell, "pbc": pbc}
    elif draw(st.booleans()):
        pos[0] = 1e15  # an atom without neighbours, far beyond the bins
    return System(pos, draw(st.sampled_from([1.0, 1.75, 2.5, 0.25, 0.0])), batch, options)


def all_pairs(pos, r, batch, loop=False, max_num_neighbors=None, flow="source_to_target", cell=None, pbc=None):
    pos, dims, found = pos.detach().double(), pos.size(1), []
    for target, graph in enumerate(batch.tolist()):
        shifts, moves = torch.zeros(1, dims, dtype=torch.long), torch.zeros(1, dims)
        if cell is not None:
            steps = [torch.arange(-13, 14) if repeats else torch.tensor([0]) for repeats in pbc[graph]]
            shifts = torch.cartesian_prod(*steps).view(-1, dims)
            moves = shifts.double() @ cell[graph].double()
        squares = (pos[:, None] + moves - pos[target]).square().sum(2)
        is_near = (squares < r * r) & (batch == graph)[:, None]
        is_near[target, len(shifts) // 2] &= loop
        pairs = is_near.nonzero()
        nearest = squares[is_near].argsort(stable=True)[:max_num_neighbors].sort().values
        sources, images = pairs[nearest].t()
        found.append(torch.column_stack([sources, torch.full_like(sources, target), shifts[images]]))
    found = torch.cat(found)
    edge_index = found[:, :2].t() if flow == "source_to_target" else found[:, :2].t().flip(0)
    return edge_index if cell is None else (edge_index, found[:, 2:])


def in_small_chunks():
    return mock.patch.multiple(cell_list, _CANDIDATES=200, _CENTRES=5)


@settings(max_examples=120, deadline=None, derandomize=True)
@given(systems())
def test_edges_are_those_of_all_pairs(system):
    pos, r, batch, options = system
    with in_small_chunks():
        assert_close(radius_graph(pos, r, batch, **options), all_pairs(pos, r, batch, **options))


def check_sharded(grid, system):
    pos, r, batch, options = system
    grid.memo.next_batch()
    data = sharded_batch(Data(pos=pos, part=batch), grid)
    with in_small_chunks():
        found = radius_graph(data.pos, r, data.part, **options)
    edge_index, *shifts = found if "cell" in options else [found]
    ends = edge_index.to_local()[int(options["flow"] == "source_to_target")]
    assert set(ends.cpu().tolist()) <= set(data.pos.rows.positions().tolist())
    assert all(each.rows is edge_index.rows for each in shifts) and not grid.run.gathers
    found = [whole(each).cpu() for each in (edge_index, *shifts)]
    assert_close(found if shifts else found[0], all_pairs(pos, r, batch, **options))


@pytest.mark.parametrize("run", [((3, 1, 1), None), *long(((1, 2, 2), None), ((2, 1, 1), 1 << 20))])
@settings(max_examples=6, deadline=None, derandomize=True)
@given(st.lists(systems(), min_size=5, max_size=5))
def test_each_rank_finds_the_edges_into_its_own_atoms(run, batches):
    axes, budget = run
    on_ranks(axes, lambda grid: [check_sharded(grid, system) for system in batches], budget=budget)


def molecules(count=41):
    generator = torch.Generator().manual_seed(0)
    pos = torch.rand(count, 3, generator=generator) * 3
    z = torch.randint(1, 5, (count,), generator=generator)
    return Data(pos=pos, z=z, part=torch.arange(count) * 3 // count)


@pytest.mark.long
def test_on_the_simulated_device():
    data = molecules()
    cells = {"cell": torch.eye(3).expand(3, 3, 3) * 2, "pbc": torch.ones(3, 3, dtype=torch.bool)}

    def check():
        grid = kept_grid((2, 1, 1), None)
        for options in ({"max_num_neighbors": 3}, cells):
            check_sharded(grid, System(data.pos, 1.2, data.part, options | {"flow": "source_to_target"}))
        on_device = {name: value.to(grid.device) for name, value in cells.items()}
        found = radius_graph(data.pos.to(grid.device), 1.2, data.part.to(grid.device), **on_device)
        assert_close([each.cpu() for each in found], all_pairs(data.pos, 1.2, data.part, **cells))

    simulated_ranks.run(2, check, triton=False)


def test_a_rank_looks_only_at_the_pairs_of_its_own_atoms():
    def pairs_measured(grid):
        data = sharded_batch(molecules(900), grid)
        with mock.patch.object(cell_list, "_squared_distances", wraps=cell_list._squared_distances) as measure:
            radius_graph(data.pos, 0.3)
        return sum(len(call.args[1]) for call in measure.call_args_list)

    [alone] = on_ranks((1, 1, 1), pairs_measured)
    shared = on_ranks((3, 1, 1), pairs_measured)
    assert sum(shared) == alone < 900**2 / 20 and max(shared) < 0.4 * alone


def test_pygs_schnet_gets_its_energies_and_forces_without_an_add_on():
    def energies_and_forces(model, batch):
        is_sharded = isinstance(batch.pos, ShardedTensor)
        search = schnet.radius_graph if is_sharded else lambda pos, r, batch, **_: all_pairs(pos, r, batch)
        with mock.patch.object(schnet, "radius_graph", search):
            energies = model(batch.z, batch.pos, batch.part)
        return energies, torch.autograd.grad(energies.sum(), batch.pos, create_graph=True)

    def check(grid):
        sample = graphs.sample_of(molecules())
        return compare(grid, sample, energies_and_forces, lambda: gnn.SchNet(8, 8, 2, 5, cutoff=1.5), ("pos",))

    assert on_ranks((3, 1, 1), check) == [{}] * 3


def test_pygs_radius_finds_the_points_around_other_centres():
    data = molecules()
    centres, of_centres = data.pos[::4] + 0.1, data.part[::4]
    expected = ((torch.cdist(centres, data.pos) < 1.2) & (of_centres[:, None] == data.part)).nonzero().t()

    def check(grid):
        batch = sharded_batch(data, grid)
        sharded = batch.pos[::4] + 0.1, batch.part[::4]
        for (x, batch_x), (y, batch_y) in [
            ((batch.pos, batch.part), sharded),
            ((batch.pos, batch.part), (centres, of_centres)),
            ((data.pos, data.part), sharded),
        ]:
            assert_close(whole(gnn.radius(x, y, 1.2, batch_x, batch_y)), expected)

    on_ranks((3, 1, 1), check)


def test_only_a_cell_lifts_the_default_limit():
    pos = molecules().pos
    assert radius_graph(pos, 9.0).shape == (2, 41 * 32)
    assert radius_graph(pos, torch.inf, cell=torch.eye(3), pbc=False)[0].shape == (2, 41 * 40)
    assert radius_graph(pos, 9.0, max_num_neighbors=32, cell=torch.eye(3), pbc=False)[0].shape == (2, 41 * 32)


def test_every_edge_has_its_reverse_when_the_radius_is_a_lattice_distance():
    sites = torch.tensor(list(itertools.product(range(4), repeat=3))) * 0.3 + 7.1
    edge_index, shifts = radius_graph(sites, 0.3, cell=torch.eye(3) * 1.2)
    edges = torch.column_stack([edge_index.t(), shifts])
    reverses = torch.column_stack([edge_index.flip(0).t(), -shifts])
    assert len(edges) and torch.equal(edges.unique(dim=0), reverses.unique(dim=0))


def test_no_atoms_have_no_edges():
    edge_index, shifts = radius_graph(torch.zeros(0, 3), 1.0, torch.zeros(0, dtype=torch.long), cell=torch.eye(3))
    assert (edge_index.shape, shifts.shape) == ((2, 0), (0, 3))


BAD_ARGUMENTS = {
    "the radius is -1.0": {"r": -1},
    "`max_num_neighbors` is -1": {"max_num_neighbors": -1},
    "`flow` is 'up'": {"flow": "up"},
    "without a `cell`": {"pbc": True},
    r"`batch` is a .* shape \[3\]": {"batch": torch.zeros(3, dtype=torch.long)},
    "`batch` holds -1": {"batch": torch.tensor([0, -1])},
    r"`cell` has shape \[3\]": {"cell": torch.ones(3)},
    r"`pbc` has shape \[2\]": {"cell": torch.eye(3), "pbc": [True, False]},
    "`cell` is for 2 graphs, but the atoms are in 1": {"cell": torch.eye(3).repeat(2, 1)},
    "graph 0, .* span no cell": {"cell": torch.ones(3, 3)},
    "in the same unit": {"cell": torch.eye(3) * 1e-10},
}


def test_every_rank_refuses_a_bad_argument_even_without_atoms():
    def check(grid):
        pos = sharded_batch(Data(pos=torch.eye(2, 3)), grid).pos
        for message, arguments in BAD_ARGUMENTS.items():
            with pytest.raises(ValueError, match=message):
                radius_graph(pos, **{"r": 1.0} | arguments)
        with pytest.raises(ValueError, match=r"at \S+:\d+, atom 0 is at \[inf, nan, nan\]"):
            radius_graph(pos / 0, 1.0)

    on_ranks((3, 1, 1), check)
