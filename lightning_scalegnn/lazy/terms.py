"""A graph without its values, as the passes see it."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from lightning_scalegnn.lazy.graph import KNOWN, Op


class Entry(NamedTuple):
    """What `capture` notes of a node. `Term` explains the fields."""

    slot: int
    op: Op
    dtype: torch.dtype
    row_dim: int
    row_shape: tuple[int, ...]
    attrs: Hashable = None
    rows: tuple[int, ...] = ()
    num_operands: int = 0
    records_grad: bool = False
    is_chunked: bool = False
    is_owned: bool = False
    is_shared: bool = False
    ends: int | None = None
    selected: int | None = None
    node: int | None = None


@dataclass(frozen=True, eq=False)
class Term:
    """An op on other terms, or an input. The fields that a `Node` has too mean the same.

    Attributes:
        slot: For an input, where its value is. Otherwise that of the node which keeps the result, if any does.
        is_owned: Whether the user may hold it.
        is_shared: Whether a node outside this graph needs it.
        is_private: Whether only one term can ever read it, and that one records gradients as it does.
        is_partial: Whether only the rows that were asked for are computed, or those that they follow from.
        ends: For a gather or scatter, a number that those with the same index share.
        selected: The input that has its rows at the indices that are asked for, if they were computed before.
        node: If it is owned and may get a tap, the input that is its `Node`.
    """

    op: Op
    attrs: Any = None
    rows: tuple["Term", ...] = ()
    operands: tuple["Term", ...] = ()
    slot: int | None = None
    dtype: torch.dtype | None = None
    row_dim: int = 0
    row_shape: tuple[int, ...] = ()
    records_grad: bool = False
    is_chunked: bool = False
    is_owned: bool = False
    is_shared: bool = False
    is_private: bool = False
    is_partial: bool = False
    ends: int | None = None
    selected: "Term | None" = None
    node: "Term | None" = None

    @property
    def is_input(self) -> bool:
        return self.op is KNOWN

    @property
    def row_size(self) -> int:
        return math.prod(self.row_shape)

    @property
    def passes_gradient(self) -> bool:
        return self.records_grad and self.op.passes_gradient and self.dtype is not None and self.dtype.is_floating_point


class TermGraph(NamedTuple):
    root: Term
    others: tuple[Term, ...] = ()  # further results that come cheaply with the root, or until `passes/edges.py` may

    def in_order(self) -> list[Term]:
        return in_order([self.root, *self.others])


def given(slot: int) -> Term:
    """An input that has no rows."""
    return Term(KNOWN, slot=slot)


def graph_of(structure: Iterable[tuple[Any, ...]], root: int) -> TermGraph:
    entries = {fields[0]: Entry(*fields) for fields in structure}
    uses = Counter(source for entry in entries.values() for source in entry.rows)
    user_records_grad = {source: entry.records_grad for entry in entries.values() for source in entry.rows}
    terms: dict[int, Term] = {}
    for slot, entry in entries.items():
        is_held = entry.is_owned or entry.is_shared or entry.op is KNOWN or slot == root
        terms[slot] = Term(
            entry.op,
            entry.attrs,
            rows=tuple(terms[source] for source in entry.rows),
            operands=tuple(given(slot + 1 + number) for number in range(entry.num_operands)),
            slot=slot,
            dtype=entry.dtype,
            row_dim=entry.row_dim,
            row_shape=entry.row_shape,
            records_grad=entry.records_grad,
            is_chunked=entry.is_chunked,
            is_owned=entry.is_owned or slot == root,
            is_shared=entry.is_shared,
            is_private=not is_held and uses[slot] == 1 and user_records_grad[slot] == entry.records_grad,
            ends=entry.ends,
            selected=None if entry.selected is None else given(entry.selected),
            node=None if entry.node is None else given(entry.node),
        )
    others = [term for slot, term in terms.items() if slot != root and not uses[slot]]
    return TermGraph(terms[root], tuple(others))


def in_order(roots: Iterable[Term]) -> list[Term]:
    """`roots` and all that they follow from, each after its inputs."""
    found: dict[Term, None] = {}

    def visit(term: Term) -> None:
        if term not in found:
            for source in term.rows + term.operands:
                visit(source)
            found[term] = None

    for root in roots:
        visit(root)
    return list(found)


def rewritten(graph: TermGraph, rewrite: Callable[[Term], Term]) -> TermGraph:
    """The graph with `rewrite` of each term in its place. A term's inputs have been rewritten by then."""
    new: dict[Term, Term] = {}
    for term in graph.in_order():
        if term.is_input:
            new[term] = term
            continue
        rows = tuple(new[source] for source in term.rows)
        operands = tuple(new[source] for source in term.operands)
        new[term] = rewrite(replace(term, rows=rows, operands=operands))
    return TermGraph(new[graph.root], tuple(new[term] for term in graph.others))
