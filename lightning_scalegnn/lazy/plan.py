"""What the passes leave of a graph: a list of steps. It is cached by the graph's structure, not by its row counts."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from lightning_scalegnn.lazy.graph import Needs
from lightning_scalegnn.lazy.passes.demand import Want, fork_selections, restrict
from lightning_scalegnn.lazy.passes.edges import make_programs
from lightning_scalegnn.lazy.passes.fuse import fuse_rows, merge_weights, move_biases_from_sums
from lightning_scalegnn.lazy.terms import Term, TermGraph, graph_of

_CACHED_PLANS = 1024


class Step(NamedTuple):
    """A term with its slots."""

    term: Term
    inputs: tuple[int, ...]  # those of its rows, then those of its operands
    output: int
    frees: tuple[int, ...]  # those that no later step reads
    is_chained: bool  # whether it runs in chunks of rows, under a budget
    may_stay_chained: bool  # whether its one user does too, and may compute it along the way


@dataclass(frozen=True, eq=False)
class Plan:
    want: Want
    steps: tuple[Step, ...]
    result: int  # its slot
    num_slots: int
    kept: tuple[int, ...]  # the slots of the nodes that keep a step's result
    records_grad: bool  # whether any step does


@lru_cache(_CACHED_PLANS)
def plan_for(
    structure: tuple[tuple[Any, ...], ...],
    root: int,
    num_values: int,
    want: Want,
    recomputes: bool,
    saves_launches: bool,
    refused_merges: tuple[int, ...] = (),
) -> Plan:
    """The plan for a `Capture`. `recomputes` and `saves_launches` are its executor's."""
    graph = graph_of(structure, root)
    if saves_launches:
        graph = move_biases_from_sums(graph)
    graph = fuse_rows(graph)
    graph = make_programs(graph)
    graph = restrict(graph, want)
    if want is Want.FIRST:
        graph = merge_weights(graph, refused_merges)
    if want is Want.LISTED and saves_launches:
        graph = fork_selections(graph)
    return _scheduled(graph, want, num_values, recomputes)


def _scheduled(graph: TermGraph, want: Want, num_values: int, recomputes: bool) -> Plan:
    in_order = graph.in_order()
    terms = [term for term in in_order if not term.is_input]
    slots = {term: term.slot for term in in_order if term.is_input and term.slot is not None}
    slots.update((term, num_values + number) for number, term in enumerate(terms))
    last_users = {slots[term]: term for term in terms}
    last_users.update((slots[source], term) for term in terms for source in term.rows + term.operands)
    last_users.pop(slots[graph.root], None)
    frees = defaultdict(list)
    for slot, user in last_users.items():
        frees[user].append(slot)
    chained = {term for term in terms if recomputes and term.op.needs is Needs.SAME}
    uses = Counter(source for term in terms for source in term.rows)  # Each program that repeats a gather adds one.
    steps = []
    for term in terms:
        inputs = tuple(slots[source] for source in term.rows + term.operands)
        has_one_user = term.is_private and uses[term] == 1
        may_stay_chained = term.op.is_cheap and has_one_user and last_users.get(slots[term]) in chained
        steps.append(Step(term, inputs, slots[term], tuple(frees[term]), term in chained, may_stay_chained))
    kept = tuple(term.slot for term in terms if term.slot is not None)
    records_grad = any(term.records_grad for term in terms)
    return Plan(want, tuple(steps), slots[graph.root], num_values + len(terms), kept, records_grad)
