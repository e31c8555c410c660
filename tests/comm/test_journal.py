"""The comparison of journals, on programs that are simulated: no rank is started."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_scalegnn.comm.journal import Journal, Stream, disorder
from lightning_scalegnn.utils.callsite import Callsite

# The groups of a 2 x 2 grid.
TEAMS = {"world": [{0, 1, 2, 3}], "x": [{0, 1}, {2, 3}], "y": [{0, 2}, {1, 3}]}
programs = st.lists(st.tuples(st.sampled_from(list(TEAMS)), st.integers(1, 3)), max_size=30)


def team(axis, rank):
    return next(members for members in TEAMS[axis] if rank in members)


def stream(axis, rank):
    return Stream(str(sorted(team(axis, rank))), axis)


def journal_after(calls, rank):
    journal = Journal([stream(axis, rank).group for axis in TEAMS])
    for axis, line in calls:
        journal.enter(stream(axis, rank), "all-gather", Callsite("user.py", line), is_tagged=True)
        journal.wait_for(stream(axis, rank))
    return Journal.from_lists(*json.loads(json.dumps(journal.as_lists())))


def calls_entered(by_rank):
    """How far each rank gets, where a call ends once its team has made the same one."""
    done = [0] * 4
    for _ in range(sum(map(len, by_rank))):
        for rank in range(4):
            call = by_rank[rank][done[rank] : done[rank] + 1]
            members = team(call[0][0], rank) if call else ()
            if all(by_rank[member][done[member] : done[member] + 1] == call for member in members):
                for member in members:
                    done[member] += 1
    return [count + 1 for count in done]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(programs, st.lists(st.integers(0, 30), min_size=4, max_size=4))
def test_ranks_at_any_points_of_one_program_are_in_order(program, points):
    assert disorder({rank: journal_after(program[:point], rank) for rank, point in enumerate(points)}) == []


def named(calls_by_rank):
    found = disorder({rank: journal_after(calls, rank) for rank, calls in enumerate(calls_by_rank)})
    return [(rank, event.site.lineno) for rank, event in found]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(programs, st.integers(0, 30), st.integers(0, 3), st.sampled_from(list(TEAMS)))
def test_one_more_call_on_one_rank_is_named(program, place, odd_rank, axis):
    by_rank = [[*program, ("world", 4)] for _ in range(4)]
    by_rank[odd_rank].insert(min(place, len(program)), (axis, 99))
    entered = [calls[:count] for calls, count in zip(by_rank, calls_entered(by_rank), strict=True)]
    assert (odd_rank, 99) in named(entered)


def test_ranks_that_wait_in_a_ring_are_all_named():
    assert named([[("x", 10)], [("y", 11)], [("y", 12)], [("x", 13)]]) == [(0, 10), (1, 11), (2, 12), (3, 13)]
