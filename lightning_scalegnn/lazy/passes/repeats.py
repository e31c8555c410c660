"""Which tensors of edges a program computes along the way although something else may need them too."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from lightning_scalegnn.lazy import ops
from lightning_scalegnn.lazy.kernels import Arithmetic
from lightning_scalegnn.lazy.terms import Term
from scalegnn_kernels import formulas
from scalegnn_kernels.formulas.elementwise import ACTIVATIONS

NARROW = 16  # values of an edge. Such a tensor, as a direction or its harmonics, is best stored.
_GATHERED_COST = 0.25  # A node's row serves several edges, and is likely in a cache.
_MOST_COST = 1.5  # of computing it again, over that of reading it


def arithmetic_of(term: Term) -> Arithmetic | None:
    """`None` unless a formula can compute this row-wise term."""
    if any(each.dtype not in formulas.DTYPES or each.dtype != term.dtype for each in (term, *term.rows)):
        return None
    if term.op is ops.TORCH:
        return term.attrs.arithmetic
    if term.op is ops.ROW_PASS:
        activation = dict(term.attrs.settings).get("activation")
        is_plain = {"norm", "dropout"}.isdisjoint(term.attrs.names) and activation in (None, *ACTIVATIONS)
        return Arithmetic.SIMPLE if is_plain else None
    return Arithmetic.SIMPLE if term.op.is_view and term.op.passes_gradient else None


class _Cost(NamedTuple):
    values: float  # that an edge reads
    has_gather: bool = False


class Repeating:
    """Weighs computing a term again, from the tensors that exist anyway, against storing it."""

    def __init__(self, is_waiting: Callable[[Term], bool], users: Mapping[Term, list[Term]]) -> None:
        self._is_waiting = is_waiting
        self._users = users
        self._costs: dict[Term, _Cost | None] = {}

    def is_worthwhile(self, term: Term) -> bool:
        return self._cost_of(term) is not None

    def _cost_of(self, term: Term) -> _Cost | None:
        """`None` if it is to be stored."""
        if term not in self._costs:
            self._costs[term] = self._new_cost(term) if self._can_repeat(term) else None
        return self._costs[term]

    def _can_repeat(self, term: Term) -> bool:
        if not self._is_waiting(term) or (term.is_owned and term.node is None):
            return False
        if term.row_size <= NARROW:
            return term.op.is_view and not term.is_owned
        is_joined = term.op is ops.TORCH and term.attrs.joins_columns
        return term.op is ops.GATHER or term.op.is_view or is_joined or arithmetic_of(term) is not None

    def _new_cost(self, term: Term) -> _Cost | None:
        if term.op is ops.GATHER:
            return _Cost(_GATHERED_COST * term.row_size, has_gather=True)
        costs = [self._cost_of(source) or _Cost(source.row_size) for source in term.rows]
        values = sum(cost.values for cost in costs)
        has_gather = any(cost.has_gather for cost in costs)
        if term.op.is_view:
            return _Cost(values * min(1, term.row_size / max(1, term.rows[0].row_size)), has_gather)
        # Such as a radial basis, of which each layer's dense product would keep a copy of its own.
        if not has_gather and any(user.op is ops.LINEAR for user in self._users[term]):
            return None
        return _Cost(values, has_gather) if values <= _MOST_COST * term.row_size else None
