"""Checks of the kernels that a device samples with, against the host's."""

import os
from contextlib import nullcontext
from unittest import mock

import numpy as np
import torch
from neighbour_cases import FORMS, random_choice

from scalegnn_kernels import Csr, growing, jit, masks, mix, neighbours, sorting, transposing
from scalegnn_kernels.neighbours import Choice, Drawn, Frontier, Room, RowLengths, barring, hubs
from support.interpreter import programs_backwards

GUARDS = [
    neighbours.function._choose_in_triton,
    neighbours.function._starts_in_triton,
    growing.function._grow_in_triton,
    transposing.function._transpose_in_triton,
    masks.function._take_in_triton,
]
LENGTHS = [0, 600, 150, 3, 513]


def on_host():
    return mock.patch.object(jit, "NUMBA_DEVICES", {"cpu"})


def backwards_if_interpreted():
    return programs_backwards() if os.environ.get("TRITON_INTERPRET") == "1" else nullcontext()


def moved(value, device):
    if isinstance(value, tuple):
        return type(value)(*(moved(each, device) for each in value))
    return value.to(device) if isinstance(value, torch.Tensor) else value


def assert_chooses_as_the_host(graph, rows, choice, device, is_disjoint=True, replaces=False, is_exact=False):
    """The `limits` and `lists` of the choice are those of each tree, and in a disjoint batch each row has its own."""
    trees = torch.arange(len(rows)) * is_disjoint
    names = rows + trees * graph.shape[0]
    own = choice._replace(streams=(trees if is_disjoint else None) if choice.by_column else names)
    if choice.barred is not None and choice.lists is None:
        own = own._replace(lists=barring.lists_by_row(choice.barred, graph, rows))
    with on_host():
        expected = (neighbours.choose_with_replacement if replaces else neighbours.choose)(graph, rows, own)
    at = torch.repeat_interleave(expected.indptr.diff())

    degrees = graph.indptr.diff()
    lengths = RowLengths(int(degrees.max()), int(degrees[degrees > hubs.SPLIT].sum()))
    listed = torch.cat([torch.tensor([1, 0]), names, torch.tensor([-1])])
    frontier = Frontier(listed, torch.tensor([2]), torch.tensor([2 + len(rows)]), len(rows) + 1, is_disjoint)
    graph, frontier, choice = graph.to(device), moved(frontier, device), moved(choice, device)
    room = Room(frontier.most * choice.fan_out, choice.fan_out)
    if is_exact or choice.fan_out < 0:
        starts = neighbours.starts_for(graph, frontier, choice)
        room = Room(max(1, int(starts[-1])), starts=starts)
        if choice.fan_out > 0 and int(starts[-1]) == 0:
            return
    drawn = moved(neighbours.choose_for(graph, lengths, frontier, choice, room, replaces), "cpu")
    is_kept = drawn.entries >= 0
    assert drawn.entries[is_kept].tolist() == expected.entries.tolist()
    assert drawn.sources[is_kept].tolist() == (expected.columns + trees[at] * graph.num_cols).tolist()
    assert drawn.targets[is_kept].tolist() == (at + 2).tolist()
    assert all((vector[~is_kept] == -1).all() for vector in drawn)


def check_neighbours(device):
    with mock.patch.object(hubs, "SPLIT", 128):
        for seed, (form, fan_out) in enumerate(zip(FORMS, (2, 70, 3, 5, -1, 4, 1, 7, 3, 2, 9, 30), strict=True)):
            assert_chooses_as_the_host(*random_choice(LENGTHS, form, fan_out, seed), device, is_exact=seed % 2)
        graph, _, choice = random_choice(LENGTHS, "shared", 3, 0)
        barred = barring.Barred(None, graph.indptr[[1, 1, 3, 4]] + torch.tensor([0, 200, 1, 512]), None)
        for fan_out, is_shared in ((3, True), (2, False), (-1, False)):
            choice = choice._replace(fan_out=fan_out, by_column=is_shared, barred=barring.by_row(barred, graph))
            assert_chooses_as_the_host(graph, torch.tensor([4, 0, 3, 1]), choice, device, is_disjoint=False)
        for form in ("own", "latest", "barred in time"):
            assert_chooses_as_the_host(*random_choice(LENGTHS, form, 2, 1), device, replaces=True)


def sweep_neighbours(device):
    """Every form with each kind of room, and with so few chunks that some long rows are read whole."""
    with mock.patch.object(hubs, "SPLIT", 128), mock.patch.object(neighbours.function, "_MOST_CHUNKS", 7):
        for seed, form in enumerate(FORMS):
            for fan_out, is_exact in ((-1, True), (2, False), (550, True)):
                assert_chooses_as_the_host(*random_choice(LENGTHS, form, fan_out, seed), device, is_exact=is_exact)
            graph, rows, choice = random_choice(LENGTHS, form, 2, seed + 1)
            assert_chooses_as_the_host(graph, rows, choice, device, replaces=True)
        # Equal priorities: all entries have one column, and none is marked as a repeat.
        graph = Csr(torch.tensor([0, 300]), torch.zeros(300, dtype=torch.int32), 1)
        assert_chooses_as_the_host(graph, torch.tensor([0]), Choice(5, mix(0), by_column=True), device, False)


def check_growing(device):
    """The names of the second hop are so few that nearly all of them meet in the table."""
    rng = np.random.default_rng(0)
    for order in (nullcontext, backwards_if_interpreted):
        listed = [2**50, 7]
        expected = []
        nodes = growing.NodesSoFar(torch.tensor(listed, device=device), torch.tensor([2], device=device))
        none = nodes.names[:0]
        edges = growing.EdgesSoFar(none.int(), none, none, nodes.count * 0)
        for room, span in ((1300, 2000), (700, 9), (3, 1)):
            values = np.stack(
                [rng.integers(2**40, size=room), rng.integers(span, size=room), rng.integers(2, size=room)]
            )
            values[:, rng.random(room) < 0.2] = -1
            with order():
                grown = growing.grow(nodes, edges, Drawn(*torch.tensor(values, device=device)), 2**51)
            nodes, edges = grown.nodes, grown.edges
            entries, names, targets = values[:, values[0] >= 0].tolist()
            listed = list(dict.fromkeys(listed + names))
            new = list(zip(map(listed.index, names), targets, entries, strict=True))
            expected += new
            assert grown.sizes.tolist() == [len(listed), len(expected), sum(edge[0] == edge[1] for edge in new)]
            assert nodes.names.tolist() == listed + [-1] * (len(nodes.names) - len(listed))
            got = list(zip(*(vector.tolist() for vector in edges[:3]), strict=True))
            assert got == expected + [(-1, -1, -1)] * (len(got) - len(expected))


def sweep_growing(device):
    """A program's span has several tiles."""
    with mock.patch("scalegnn_kernels.growing.gpu._MAX_PROGRAMS", 2):
        check_growing(device)


def check_transposing(device):
    """Column 0 has a run of entries, which share a few buckets, and column 1 every third entry."""
    indptr = torch.tensor([0, 0, 5, 5, 200, 700, 700])
    indices = torch.cat([torch.randint(3, (5,)), torch.randint(2, 40, (195,)), torch.randint(2, 600, (500,))]).int()
    indices[::3] = 1
    indices[150:190] = 0
    reaches = [(1, 0, 2), (3, 5, 3), (4, 200, 40), (5, 700, 600)]
    for order in (nullcontext, backwards_if_interpreted):
        corners = transposing.Corners(Csr(indptr, indices, 600).to(device).pattern, [reach[1:] for reach in reaches])
        for rows, nnz, columns in reaches:
            with order():
                transpose = corners.transpose(rows, nnz, columns)
                got = transpose.pattern().indptr, transpose.pattern().indices, transpose.order()
            with on_host():
                expected = sorting.transpose(indptr[: rows + 1], indices[:nnz], columns)
            torch.testing.assert_close([tensor.cpu() for tensor in got], expected)
            assert transpose.pattern().shape == (columns, rows)
            assert all(tensor.data_ptr() % 16 == 0 for tensor in got)


def check_masks(device):
    for count, length in ((3, 2500), (1, 3), (2, 0)):
        given = list(torch.rand(count, 50) < 0.4)
        ids = torch.randint(50, (length,))
        taken = masks.take_masks(masks.packed(given).to(device), (ids + 9).to(device), 9, count)
        torch.testing.assert_close([mask.cpu() for mask in taken.masks], [mask[ids] for mask in given])
        assert taken.counts.sum(0).tolist() == [int(mask[ids].sum()) for mask in given]


CHECKS = [check_neighbours, check_growing, check_transposing, check_masks]
