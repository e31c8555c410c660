"""Which terms a program on edges computes itself. It reads all others, once they have been computed whole."""

from collections.abc import Callable, Mapping, Sequence

from lightning_scalegnn.lazy import ops
from lightning_scalegnn.lazy.graph import Needs
from lightning_scalegnn.lazy.passes.repeats import Repeating
from lightning_scalegnn.lazy.terms import Term


class ProgramMembers:
    """A program's roots, with all that only they need or that is cheap to repeat.

    Args:
        ancestors: What the roots follow from and is yet to be computed, each before its inputs.

    Attributes:
        repeated: The members that something else may need too.
    """

    def __init__(
        self,
        roots: Sequence[Term],
        ancestors: Sequence[Term],
        users: Mapping[Term, list[Term]],
        is_waiting: Callable[[Term], bool],
    ) -> None:
        self._first = roots[0]
        self._users = users
        self._is_waiting = is_waiting
        self._all = set(roots)
        self.repeated: set[Term] = set()
        repeating = Repeating(is_waiting, users)
        at_nodes: set[Term] = set()  # what a gather reads, which has no row for each edge
        for term in [*roots, *ancestors]:
            if term.op is ops.GATHER or (term in at_nodes and term.op is not ops.SCATTER):
                at_nodes.update(term.rows)
            if term in self._all or not self._can_join(term):
                continue
            if self._is_free(term):
                self._all.add(term)
            elif term not in at_nodes and repeating.is_worthwhile(term):
                self._all.add(term)
                self.repeated.add(term)

    def __contains__(self, term: Term) -> bool:
        """A term that has been computed whole in the meantime is none."""
        return term in self._all and self._is_waiting(term)

    def is_private(self, term: Term) -> bool:
        """Whether it is a member that only one term can ever read."""
        return term.is_private and term in self and term not in self.repeated

    def has_the_targets(self, term: Term) -> bool:
        """Whether a gather or a scatter has the index that the program reduces by."""
        return self._first.op is ops.SCATTER and term.ends == self._first.ends

    def _can_join(self, term: Term) -> bool:
        if term.op is ops.SCATTER:
            return self.has_the_targets(term)
        return term.op is ops.GATHER or term.op.needs is Needs.SAME or term.op.is_view

    def _is_free(self, term: Term) -> bool:
        """Whether nothing else needs it. A gather that the user does not hold is always cheap to repeat."""
        if term.is_owned:
            return False
        if term.op is ops.GATHER:
            return True
        users = filter(self._is_waiting, self._users[term])
        return not term.is_shared and all(map(self._computes_inputs, users))

    def _computes_inputs(self, user: Term) -> bool:
        if user not in self._all or user in self.repeated:
            return False
        return user.op is not ops.GATHER or self.has_the_targets(user)
