"""Choosing a row's entries, and numbering what was chosen."""

import itertools
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from neighbour_cases import BARRED_COLUMN, FORMS, chosen_lists, random_choice

from scalegnn_kernels import Csr, jit, mix
from scalegnn_kernels.neighbours import Choice, barring, choose, hubs
from scalegnn_kernels.numbering import Repeats, number

SEEDED = settings(
    max_examples=25, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
LENGTHS = st.integers(0, 200) | st.sampled_from([hubs.HUB, hubs.HUB + 1, 700, hubs.SHARING_HUB + 1])


def one_row(columns):
    return Csr(torch.tensor([0, len(columns)]), torch.tensor(columns, dtype=torch.int32), max(columns) + 1)


def subsets(graph, draws=6000, **options):
    """How often each subset of a row's entries is chosen, in as many streams."""
    choice = Choice(seed=mix(1), streams=torch.arange(draws), **options)
    return Counter(map(tuple, chosen_lists(choose(graph, torch.zeros(draws, dtype=torch.long), choice))))


def assert_distributed(counts, chances):
    """Pearson's statistic stays within five deviations of its mean."""
    assert counts.keys() <= chances.keys()
    total = counts.total()
    statistic = sum((counts[key] - total * chance) ** 2 / (total * chance) for key, chance in chances.items())
    assert statistic < len(chances) - 1 + 5 * (2 * len(chances)) ** 0.5


@pytest.mark.parametrize("form", FORMS)
@SEEDED
@given(st.lists(LENGTHS, min_size=1, max_size=6), st.sampled_from([-1, 1, 2, 7, 90, 512, 513]), st.integers(0, 999))
def test_the_kernel_chooses_as_torch_does_and_nothing_that_is_excluded(form, lengths, fan_out, seed):
    graph, rows, choice = random_choice(lengths, form, fan_out, seed)
    got = chosen_lists(choose(graph, rows, choice))
    with mock.patch.object(jit, "NUMBA_DEVICES", set()):
        assert got == chosen_lists(choose(graph, rows, choice))
    for at, (row, entries) in enumerate(zip(rows.tolist(), got, strict=True)):
        allowed = torch.arange(graph.indptr[row], graph.indptr[row + 1])
        allowed = allowed if choice.weights is None else allowed[choice.weights[allowed] > 0]
        if choice.times is not None:
            times = choice.times[graph.indices.long()] if choice.times_of_columns else choice.times
            allowed = allowed[times[allowed] <= choice.limits[at]]
        if choice.barred is not None:
            is_barred = graph.indices[allowed] == BARRED_COLUMN
            if choice.times is not None and not choice.times_of_columns:
                is_barred &= times[allowed] == choice.limits[at]
            allowed = allowed[~is_barred]
        assert set(entries) <= set(allowed.tolist()) and len(set(entries)) == min(len(allowed), choice.most)
        if choice.latest:
            assert sorted(times[entries].tolist()) == sorted(times[allowed].tolist())[len(allowed) - len(entries) :]


@pytest.mark.parametrize("by_column", [False, True])
@SEEDED
@given(st.lists(st.integers(0, 4), min_size=2, max_size=7), st.integers(1, 3))
def test_each_subset_is_equally_likely_even_with_repeated_columns(by_column, columns, fan_out):
    graph = one_row(columns)
    repeats = Repeats(graph).among(torch.tensor([0]))
    possible = list(itertools.combinations(range(len(columns)), min(fan_out, len(columns))))
    counts = subsets(graph, fan_out=fan_out, by_column=by_column, repeats=repeats)
    assert_distributed(counts, dict.fromkeys(possible, 1 / len(possible)))


def test_weights_are_drawn_in_proportion_without_replacement():
    weights, chances = [1, 0, 2, 0.25, 5], Counter()
    for first, second in itertools.permutations([0, 2, 3, 4], 2):
        chance = weights[first] / sum(weights) * weights[second] / (sum(weights) - weights[first])
        chances[min(first, second), max(first, second)] += chance
    assert_distributed(subsets(one_row(range(5)), 30_000, fan_out=2, weights=torch.tensor(weights)), chances)


def test_rows_of_one_stream_prefer_the_same_columns():
    columns = torch.stack([torch.randperm(50) for _ in range(9)]).int()
    graph = Csr(torch.arange(0, 451, 50), columns.view(-1), 50)
    assert len(choose(graph, torch.arange(9), Choice(4, mix(2), by_column=True)).columns.unique()) == 4


def test_each_part_of_a_hub_is_equally_likely():
    counts = subsets(one_row(range(150_000)), 200, fan_out=10, by_column=True)
    tenths = Counter(entry // 15_000 for entries in counts.elements() for entry in entries)
    assert_distributed(tenths, dict.fromkeys(range(10), 0.1))


@pytest.mark.parametrize("fan_out", [1, 2, 3, 6])
def test_each_subset_of_a_hubs_past_is_equally_likely(fan_out):
    graph, times, past = one_row(range(1000)), torch.full((1000,), 2**62 + 1), [0, 17, 400, 401, 999]
    times[past] = 2**62 - torch.tensor([3, 0, 9, 0, 1])
    options = {"times": times, "limits": torch.full((6000,), 2**62), "timeline": hubs.timeline(graph, times, False)}
    counts = Counter(map(frozenset, subsets(graph, fan_out=fan_out, **options).elements()))
    possible = list(map(frozenset, itertools.combinations(past, min(fan_out, len(past)))))
    assert counts.keys() == set(possible)
    if len(possible) > 1:
        assert_distributed(counts, dict.fromkeys(possible, 1 / len(possible)))


def test_each_subset_of_what_a_hub_has_left_is_equally_likely():
    """Entries 17 and 999 are the barred column's at the limit, and entry 0 is its earlier one."""
    columns, times = torch.arange(1000), torch.full((1000,), 10)
    columns[[0, 17, 999]], times[[0, 17, 400, 401, 500, 999]] = 17, torch.tensor([3, 9, 9, 9, 1, 9])
    graph = one_row(columns.tolist())
    in_time = {"times": times, "timeline": hubs.timeline(graph, times, False)}
    barred = barring.find(graph, torch.tensor([[0]]), torch.tensor([[17]]), torch.tensor([9]), times, **in_time)
    options = {"limits": torch.full((6000,), 9), "barred": barred, "lists": torch.zeros(6000, dtype=torch.long)}
    counts = Counter(map(frozenset, subsets(graph, fan_out=2, **in_time, **options).elements()))
    possible = list(map(frozenset, itertools.combinations([0, 400, 401, 500], 2)))
    assert_distributed(counts, dict.fromkeys(possible, 1 / len(possible)))


def test_hubs_of_one_stream_and_length_choose_independently():
    graph = Csr(torch.arange(0, 20_001, 10_000), torch.arange(10_000).repeat(2).int(), 10_000)
    assert len(choose(graph, torch.arange(2), Choice(4, mix(2), by_column=True)).columns.unique()) == 8


@SEEDED
@given(st.lists(st.integers(0, 40), unique=True), st.lists(st.integers(0, 40)), st.sampled_from([1, 2**20, 2**40]))
def test_ids_are_numbered_as_they_first_appear(device, known, ids, step):
    listed = list(dict.fromkeys(known + ids))
    given = (step * torch.tensor(each, dtype=torch.long, device=device) for each in (known, ids))
    numbers, new, (count,) = number(*given, 41 * step)
    assert numbers.tolist() == [listed.index(value) for value in ids]
    assert (new[:count] // step).tolist() == listed[len(known) :] and (new[count:] == -1).all()


@SEEDED
@given(st.lists(st.lists(st.integers(0, 30), max_size=20), min_size=1, max_size=5))
def test_repeats_are_the_later_entries_of_a_column(rows):
    indices = torch.tensor([column for row in rows for column in row], dtype=torch.int32)
    marks = Repeats(Csr(torch.tensor(np.cumsum([0, *map(len, rows)])), indices, 31)).among(torch.arange(len(rows)))
    expected = [column in row[:at] for row in rows for at, column in enumerate(row)]
    assert marks.tolist() == expected if any(expected) else marks is None
