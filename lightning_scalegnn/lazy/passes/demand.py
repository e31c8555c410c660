"""Passes the demand for some rows from a graph's root to its inputs, so that no other rows are computed.

A mask or an index asks for listed rows. A slice of a neighbourhood's seeds asks for the first rows: in hop order, the
first k rows of a layer need only the first k' of its input. The runner works out those counts for each batch.
"""

from collections import Counter
from dataclasses import replace
from enum import Enum, auto

from lightning_scalegnn.lazy import ops
from lightning_scalegnn.lazy.capture import INDICES
from lightning_scalegnn.lazy.graph import Needs
from lightning_scalegnn.lazy.terms import Term, TermGraph, given, rewritten


class Want(Enum):
    """Which rows of a graph's root are asked for."""

    ALL = auto()
    LISTED = auto()
    FIRST = auto()

    __hash__ = object.__hash__  # It is in each plan's key, and `Enum` hashes in Python.


def restrict(graph: TermGraph, want: Want) -> TermGraph:
    if want is Want.ALL:
        return graph
    partial = _partial_terms(graph, want)
    if want is Want.FIRST:
        return TermGraph(_Restricted(partial).first(graph.root), graph.others)
    return TermGraph(_Restricted(partial).listed(graph.root, graph.root.records_grad), graph.others)


def fork_selections(graph: TermGraph) -> TermGraph:
    """Let one step give a tensor to the one product that reads it, and its listed rows to the others."""
    readers = [term for term in graph.in_order() if term.op in (ops.SELECT, ops.PRODUCT_AT) and term.records_grad]
    counts = Counter((term.op, term.rows[0].slot) for term in readers)
    slots = {
        slot for _, slot in counts if slot is not None and counts[ops.SELECT, slot] == counts[ops.PRODUCT_AT, slot] == 1
    }
    forks: dict[int | None, Term] = {}

    def forked(term: Term) -> Term:
        if term.op not in (ops.SELECT, ops.PRODUCT_AT) or not term.records_grad or term.rows[0].slot not in slots:
            return term
        (source,) = term.rows
        if source.slot not in forks:
            forks[source.slot] = Term(ops.FORK, rows=(source,), operands=(given(INDICES),), records_grad=True)
        is_selection = term.op is ops.SELECT
        result = Term(ops.RESULT, int(is_selection), operands=(forks[source.slot],), records_grad=True)
        return result if is_selection else replace(term, rows=(result,))

    return rewritten(graph, forked)


def _partial_terms(graph: TermGraph, want: Want) -> set[Term]:
    """Those that are needed, but of which no user needs all rows."""
    whole = set(graph.others)
    wanted = {graph.root}
    partial = set()
    for term in reversed(graph.in_order()):
        if term in whole or (term in wanted and not _can_be_partial(term, want)):
            whole.update(term.rows + term.operands)
        elif term in wanted:
            partial.add(term)
            if term.selected is not None:
                continue
            if want is Want.LISTED and term.op.needs is not Needs.SAME:
                whole.update(term.rows)
            else:
                wanted.update(term.rows)
    return partial


def _can_be_partial(term: Term, want: Want) -> bool:
    if term.op.needs is Needs.ALL:
        return False
    return term.op.needs is Needs.SAME or want is Want.FIRST or term.op.at_rows is not None


class _Restricted:
    """Builds the partial form of each term once."""

    def __init__(self, partial: set[Term]) -> None:
        self._partial = partial
        self._indices = given(INDICES)
        self._built: dict[Term, Term] = {}
        self._selections: dict[tuple[Term, bool], Term] = {}

    def first(self, term: Term) -> Term:
        if term not in self._partial:
            return term
        if term not in self._built:
            self._built[term] = replace(term, rows=tuple(map(self.first, term.rows)), is_partial=True)
        return self._built[term]

    def listed(self, term: Term, records_grad: bool) -> Term:
        """`records_grad` is its user's."""
        if term not in self._partial:
            return self._selection(term, records_grad)
        if term not in self._built:
            self._built[term] = self._at_indices(term)
        return self._built[term]

    def _at_indices(self, term: Term) -> Term:
        if term.selected is not None:
            return replace(term.selected, dtype=term.dtype, row_dim=term.row_dim, row_shape=term.row_shape)
        if term.op.at_rows is not None:
            return replace(term, op=term.op.at_rows, operands=(*term.operands, self._indices), is_partial=True)
        rows = tuple(self.listed(source, term.records_grad) for source in term.rows)
        return replace(term, rows=rows, is_partial=True)

    def _selection(self, term: Term, records_grad: bool) -> Term:
        if (term, records_grad) not in self._selections:
            self._selections[term, records_grad] = Term(
                ops.SELECT,
                term.row_dim,
                rows=(term,),
                operands=(self._indices,),
                dtype=term.dtype,
                row_dim=term.row_dim,
                row_shape=term.row_shape,
                records_grad=records_grad,
            )
        return self._selections[term, records_grad]
