"""Makes programs of gathers, scatters and the row-wise work between them. Each runs on one chunk of edges at a time.

Nothing has to decide whether a layer's `message` treats each edge by itself. Its calls are recorded for as long as they
do, and any other call needs its operands' values, which are then computed whole.
"""

from collections import defaultdict
from dataclasses import replace
from itertools import accumulate, pairwise

import torch

from lightning_scalegnn.lazy import ops
from lightning_scalegnn.lazy.chunked import Body, Compute, Kernel, Read
from lightning_scalegnn.lazy.graph import Needs, Op
from lightning_scalegnn.lazy.kernels import Arithmetic
from lightning_scalegnn.lazy.passes.formulas import kept_width, with_formulas
from lightning_scalegnn.lazy.passes.fuse import has_stages
from lightning_scalegnn.lazy.passes.members import ProgramMembers
from lightning_scalegnn.lazy.passes.repeats import arithmetic_of
from lightning_scalegnn.lazy.terms import Term, TermGraph
from lightning_scalegnn.ops.edgewise import CHUNK, Access
from scalegnn_kernels import formulas


def make_programs(graph: TermGraph) -> TermGraph:
    """Of the graph's `others`, only the scatters remain that share a program with one that the root needs."""
    lowering = _Lowering(graph)
    root = lowering.whole(graph.root)
    return TermGraph(root, tuple(lowering.siblings))


def kernel_of(term: Term) -> Kernel:
    """The term's kernel, for rows that are in the first dim."""
    input_dims = tuple(source.row_dim for source in term.rows)
    if term.op.in_own_dims and (term.row_dim or any(input_dims)):
        return Kernel(term.op, term.attrs, input_dims, term.row_dim)
    return Kernel(term.op, term.attrs)


def _within(outer: range, columns: range) -> range:
    return outer[columns.start : columns.stop]


class _Lowering:
    """Visits the terms in the order in which they will run, so that it knows which will have been computed."""

    def __init__(self, graph: TermGraph) -> None:
        self._terms = graph.in_order()
        self._computed: dict[Term, Term] = {term: term for term in self._terms if term.is_input}
        self.siblings: list[Term] = []
        self.users: dict[Term, list[Term]] = defaultdict(list)
        for term in self._terms:
            for source in term.rows:
                self.users[source].append(term)

    def is_waiting(self, term: Term) -> bool:
        return term not in self._computed

    def whole(self, term: Term) -> Term:
        """What computes all rows of `term`."""
        if not self.is_waiting(term):
            return self._computed[term]
        if term.op is ops.SCATTER:
            self._add_program([term, *self._siblings_of(term)], term)
        elif term.op is ops.GATHER or (term.is_chunked and term.op.needs is Needs.SAME):
            self._add_program([term], None)
        else:
            self._computed[term] = replace(term, rows=tuple(map(self.whole, term.rows)))
        return self._computed[term]

    def ancestors(self, terms: list[Term]) -> list[Term]:
        """What `terms` follow from and is yet to be computed, each before its inputs."""
        needed = {source for term in terms for source in term.rows}
        found = []
        for term in reversed(self._terms):
            if term in needed and self.is_waiting(term):
                found.append(term)
                needed.update(term.rows)
        return found

    def _add_program(self, roots: list[Term], scatter: Term | None) -> None:
        program = _Program(self, roots, scatter).as_term()
        for number, root in enumerate(roots):
            result = replace(root, op=ops.RESULT, attrs=number, rows=(), operands=(program,), is_chunked=False)
            self._computed[root] = result
            if number:
                self.siblings.append(result)

    def _siblings_of(self, scatter: Term) -> list[Term]:
        """Other reductions of the same messages, which one pass can serve."""
        ancestors = self.ancestors([scatter])
        if any(term.op is ops.SCATTER for term in ancestors):
            return []
        siblings = []
        for other in self._terms:
            is_alike = other.op is ops.SCATTER and other.ends == scatter.ends
            if not is_alike or other is scatter or not self.is_waiting(other):
                continue
            own = self.ancestors([other])
            shares_messages = not set(own).isdisjoint(ancestors)
            follows_scatter = any(term.op is ops.SCATTER for term in own)
            if shares_messages and not follows_scatter and other.records_grad == scatter.records_grad:
                siblings.append(other)
        return siblings


class _Program:
    """The steps of one program, which computes the `roots`.

    Args:
        scatter: If the roots are scatters, the first of them.
    """

    def __init__(self, lowering: _Lowering, roots: list[Term], scatter: Term | None) -> None:
        self._lowering = lowering
        self._roots = roots
        self._scatter = scatter
        self._inputs: list[Term] = []
        self._steps: list[Read | Compute] = []
        self._numbers: dict[tuple[Term, Access], int] = {}
        self._narrowed_numbers: dict[tuple[Term, range], int] = {}
        self._widest = 0
        self._saves_memory = False
        self._members = ProgramMembers(roots, lowering.ancestors(roots), lowering.users, lowering.is_waiting)

    def as_term(self) -> Term:
        access = Access.EDGES if self._scatter is None else Access.TARGETS
        outputs = tuple(self._number(root, access) for root in self._roots)
        dims = tuple(root.row_dim for root in self._roots)
        targets = None if self._scatter is None else self._input(self._scatter.operands[0])
        body = Body(tuple(self._steps), outputs, dims, targets, self._widest, self._saves_memory)
        body = with_formulas(body)
        body = body._replace(kept_width=kept_width(body))
        return Term(ops.PROGRAM, body, rows=tuple(self._inputs), records_grad=self._roots[0].records_grad)

    def _input(self, term: Term) -> int:
        if term not in self._inputs:
            self._inputs.append(term)
        return self._inputs.index(term)

    def _read(self, computed: Term, access: Access | int) -> int:
        self._steps.append(Read(self._input(computed), computed.row_dim, access, computed.row_size))
        return len(self._steps) - 1

    def _compute(
        self, kernel: Kernel | Op, rows: list[int], operands: tuple[Term, ...] = (), has_gradient: bool = True
    ) -> int:
        if isinstance(kernel, Op):
            kernel = Kernel(kernel, None)
        self._steps.append(Compute(kernel, tuple(rows), tuple(map(self._input, operands)), has_gradient))
        return len(self._steps) - 1

    def _on_edges(self, number: int, term: Term, arithmetic: Arithmetic | None, columns: range | None = None) -> int:
        """Note that a new step works on the edges' rows of `term`, or on some of their columns."""
        width = term.row_size if columns is None else term.row_size // term.row_shape[-1] * len(columns)
        step = self._steps[number]
        assert isinstance(step, Compute)
        self._steps[number] = step._replace(
            width=width, arithmetic=arithmetic if term.dtype in formulas.DTYPES else None
        )
        return number

    def _tapped(self, number: int, term: Term, columns: range | None = None, weight: Term | None = None) -> int:
        """The step, with a tap if the user holds `term`. With a `weight`, the step is a linear layer on that term."""
        if term not in self._members.repeated or term.node is None or not term.passes_gradient:
            return number
        zeros = self._read(Term(ops.NEW_TAP, columns, operands=(term.node,), records_grad=True), Access.EDGES)
        if weight is not None:
            return self._compute(ops.TAP, [number, zeros], (weight,))
        return self._on_edges(self._compute(ops.TAP, [number, zeros]), term, Arithmetic.SIMPLE, columns)

    def _number(self, term: Term, access: Access) -> int:
        """The step that gives a chunk's rows of `term`."""
        if (term, access) in self._numbers:
            return self._numbers[term, access]
        is_inside = term in self._members
        if is_inside:
            number = self._tapped(self._inlined(term, access), term)
        else:
            number = self._read(self._lowering.whole(term), access)
        if access is Access.EDGES:
            self._widest = max(self._widest, term.row_size)
            self._saves_memory |= is_inside and term not in self._roots
        self._numbers[term, access] = number
        return number

    def _inlined(self, term: Term, access: Access) -> int:
        if term.op is ops.GATHER:
            number = self._gathered(term)
            return number if term.passes_gradient else self._compute(ops.DETACH, [number], has_gradient=False)
        if term.op is ops.SCATTER:
            return self._scattered(term)
        if summands := self._linear_before_gather(term):
            return self._on_edges(self._compute(ops.ADD, summands), term, Arithmetic.SIMPLE)
        if term.op is ops.COLUMNS and access is Access.EDGES and self._can_narrow(term.rows[0], term.attrs):
            rows = [self._narrowed(term.rows[0], term.attrs)]
            return self._on_edges(self._compute(ops.ADD, rows, (), term.passes_gradient), term, Arithmetic.SIMPLE)
        rows = [self._number(source, access) for source in term.rows]
        number = self._compute(kernel_of(term), rows, term.operands, term.passes_gradient)
        return self._on_edges(number, term, arithmetic_of(term)) if access is Access.EDGES else number

    def _can_narrow(self, term: Term, columns: range | None) -> bool:
        """Whether some columns of `term` need only those of a linear layer, which then computes no others.

        Each slice has its own gradient for the layer's input, so that must not be wider than the slice.
        """
        if columns is None or not self._lowering.is_waiting(term) or term.row_shape[-1] == 1:
            return False
        if term.op is ops.LINEAR:
            is_free = not term.is_owned and not self._parts(term)
            return (is_free or term.node is not None) and term.rows[0].row_shape[-1] <= len(columns)
        if term not in self._members:
            return False
        if term.op is ops.COLUMNS:
            return term.attrs is not None and self._can_narrow(term.rows[0], _within(term.attrs, columns))
        is_elementwise = term.op is ops.TORCH and term.attrs.is_elementwise
        return is_elementwise and any(self._can_narrow(source, columns) for source in term.rows)

    def _narrowed(self, term: Term, columns: range) -> int:
        """The step that gives these columns of the edges' rows of `term`."""
        if (term, columns) not in self._narrowed_numbers:
            self._narrowed_numbers[term, columns] = self._new_narrowed(term, columns)
        return self._narrowed_numbers[term, columns]

    def _new_narrowed(self, term: Term, columns: range) -> int:
        if term.row_shape[-1] == 1:
            return self._number(term, Access.EDGES)  # It is broadcast.
        if not self._can_narrow(term, columns):
            rows = [self._number(term, Access.EDGES)]
            number = self._compute(Kernel(ops.SOME_COLUMNS, columns), rows, has_gradient=self._roots[0].records_grad)
            return self._on_edges(number, term, Arithmetic.SIMPLE, columns)
        self._saves_memory = True
        arithmetic: Arithmetic | None = Arithmetic.SIMPLE
        if term.op is ops.LINEAR:
            parts = [Term(ops.WEIGHT_ROWS, columns, operands=(each,), records_grad=True) for each in term.operands]
            rows = [self._number(term.rows[0], Access.EDGES)]
            number = self._compute(ops.LINEAR, rows, tuple(parts), term.passes_gradient)
            arithmetic = None
            self._members.repeated.add(term)
        elif term.op is ops.COLUMNS:
            rows = [self._narrowed(term.rows[0], _within(term.attrs, columns))]
            number = self._compute(ops.ADD, rows, (), term.passes_gradient)
        else:
            rows = [self._narrowed(source, columns) for source in term.rows]
            number = self._compute(kernel_of(term), rows, term.operands, term.passes_gradient)
            arithmetic = arithmetic_of(term)
        return self._tapped(self._on_edges(number, term, arithmetic, columns), term, columns)

    def _gathered(self, gather: Term, table: Term | None = None) -> int:
        """A row for each edge, of the gather's own source or of another `table` with the same rows."""
        if table is None and self._members.has_the_targets(gather):
            number = self._compute(ops.SPREAD, [CHUNK, self._number(gather.rows[0], Access.TARGETS)])
            return self._on_edges(number, gather, Arithmetic.SIMPLE)
        if table is None:
            table = self._lowering.whole(gather.rows[0])
        if self._members.has_the_targets(gather):
            number = self._compute(ops.SPREAD, [CHUNK, self._read(table, Access.TARGETS)])
            return self._on_edges(number, table, Arithmetic.SIMPLE)
        return self._read(table, self._input(gather.operands[0]))

    def _scattered(self, scatter: Term) -> int:
        (source,) = scatter.rows
        passes = scatter.passes_gradient
        if scatter.attrs.how != "sum":
            rows = [CHUNK, self._number(source, Access.EDGES)]
            return self._compute(Kernel(ops.REDUCE, scatter.attrs.how), rows, has_gradient=passes)
        if not (scatter.attrs.is_dense and self._commutes_with_sum(source)):
            return self._summed(source, passes)
        self._saves_memory = True
        sums = self._summed(source.rows[0], passes)
        return self._compute(ops.LINEAR_AFTER_SUM, [CHUNK, sums], source.operands, passes)

    def _commutes_with_sum(self, term: Term) -> bool:
        """Whether it is a linear layer that is best applied after the sum, where it has fewer rows."""
        if term.op is not ops.LINEAR or not self._members.is_private(term) or self._parts(term):
            return False
        return term.dtype != torch.float16  # The sum of its inputs could overflow where that of its results does not.

    def _summed(self, term: Term, passes: bool) -> int:
        """The ReLU of a sum is applied while the messages are summed."""
        if summands := self._rectified_summands(term):
            self._widest = max(self._widest, term.row_size)
            self._saves_memory = True
            return self._compute(ops.RECTIFIED_SUM, [CHUNK, *summands], has_gradient=passes)
        rows = [CHUNK, self._number(term, Access.EDGES)]
        number = self._compute(Kernel(ops.REDUCE, "sum"), rows, has_gradient=passes)
        return self._on_edges(number, term, Arithmetic.SIMPLE)

    def _rectified_summands(self, term: Term) -> list[int]:
        is_relu = has_stages(term, "activation") and term.attrs.settings == (("activation", "relu"),)
        if not is_relu or not self._members.is_private(term) or not self._members.is_private(term.rows[0]):
            return []
        (total,) = term.rows
        if has_stages(total, "residual"):
            return [self._number(source, Access.EDGES) for source in total.rows]
        return self._linear_before_gather(total)

    def _parts(self, linear: Term) -> tuple[Term, ...]:
        """The runs of columns that make up a linear layer's input, if some have fewer rows before their gather."""
        (source,) = linear.rows
        is_joined = source.op is ops.TORCH and source.attrs.joins_columns and source in self._members
        parts = source.rows if is_joined else (source,)
        modes = {term.records_grad for term in (linear, source, *parts) if not term.is_input}
        if modes == {self._roots[0].records_grad} and any(map(self._expands, parts)):
            return parts
        return ()

    def _expands(self, part: Term) -> bool:
        if part.op is not ops.GATHER or part not in self._members or part.rows[0] in self._members:
            return False
        return part.attrs.is_dense

    def _linear_before_gather(self, linear: Term) -> list[int]:
        """The steps whose sum is `linear`, if it is a linear layer on gathered rows."""
        if linear.op is not ops.LINEAR or not (parts := self._parts(linear)):
            return []
        weight = linear.operands[0]
        bias = linear.operands[1:]
        bounds = pairwise(accumulate((part.row_shape[-1] for part in parts), initial=0))
        # Lowering one part may compute another, so their kinds are settled first.
        expand = [self._expands(part) for part in parts]
        summands = []
        for part, expands, (start, stop) in zip(parts, expand, bounds, strict=True):
            columns = Term(ops.WEIGHT_COLUMNS, range(start, stop), operands=(weight,), records_grad=linear.records_grad)
            if not expands:
                number = self._compute(ops.LINEAR, [self._number(part, Access.EDGES)], (columns,))
                summands.append(self._on_edges(number, linear, None))
                continue
            table = Term(
                ops.LINEAR,
                rows=(self._lowering.whole(part.rows[0]),),
                operands=(columns, *bias),
                dtype=linear.dtype,
                row_dim=linear.row_dim,
                row_shape=linear.row_shape,
                records_grad=linear.records_grad,
            )
            summands.append(self._tapped(self._gathered(part, table), part, weight=columns))
            self._saves_memory = True
            bias = ()
        if parts != linear.rows:
            summands[0] = self._tapped(summands[0], linear.rows[0], weight=weight)
        return summands
