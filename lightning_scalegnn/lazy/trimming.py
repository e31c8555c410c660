"""Works out, for one batch, how many of its first rows each step of a plan must compute."""

from collections import defaultdict
from typing import Any, NamedTuple

from torch import Tensor

from lightning_scalegnn.lazy import ops
from lightning_scalegnn.lazy.capture import Capture
from lightning_scalegnn.lazy.forks import fork
from lightning_scalegnn.lazy.graph import Needs
from lightning_scalegnn.lazy.plan import Plan, Step
from lightning_scalegnn.ops.block import Block

_PRODUCTS = (ops.PRODUCT, ops.MERGED_PRODUCT)


class _Fork(NamedTuple):
    """A value that one product reads, while other steps read fewer of its rows."""

    product: int  # that step's output
    count: int  # type: ignore[assignment]  # the most rows that one of those others reads


class Trimming:
    """Each step is computed once, for the most rows that any of its users needs.

    Args:
        may_fork: Whether to use `forks.fork`.

    Attributes:
        counts: By a step's output, how many rows it reads of each input. A step that is not needed has none.
        replaced: By slot, the blocks that were cut to their first rows, and the results that nodes have already.
    """

    def __init__(self, captured: Capture, may_fork: bool) -> None:
        self._captured = captured
        self._may_fork = may_fork
        self._forks: dict[int, _Fork] = {}  # by slot
        self._forked: dict[int, tuple[Tensor, Tensor]] = {}  # by slot, what `fork` has returned
        self._blocks: dict[tuple[int, int], Block] = {}  # by the whole block's id, and the rows
        self._slices: dict[tuple[int, int, bool], Tensor] = {}  # by slot, count and whether gradients are on
        self.counts: dict[int, list[int]] = {}
        self.replaced: dict[int, Any] = {}

    def count_rows(self, plan: Plan, count: int) -> int | None:
        """Pass the demand for `count` rows back. If merged weights would not pay, stop and return their slot."""
        self.counts = {}
        self.replaced = {}
        wanted = {plan.result: count}
        for step in reversed(plan.steps):
            term = step.term
            if not term.is_partial or step.output not in wanted:
                continue
            count = wanted[step.output]
            assert term.slot is not None
            node = self._captured.nodes[term.slot]
            if node.selections and (rows := node.known_first(count)) is not None:
                self.replaced[step.output] = rows
                continue
            counts = [count] * len(term.rows)
            if term.op.needs is not Needs.SAME:
                targets, sources = self._cut_block(step, count).matrix.shape
                if term.op is ops.MERGED_PRODUCT and sources < 2 * targets:
                    return term.slot
                counts = [sources] * len(term.rows)
                if term.op.needs is Needs.TARGETS_THEN_SOURCES:
                    counts[0] = targets
            self.counts[step.output] = counts
            for slot, needed in zip(step.inputs, counts, strict=False):
                if needed > wanted.get(slot, -1):
                    wanted[slot] = needed
        if self._may_fork:
            self._find_forks(plan)
        return None

    def _find_forks(self, plan: Plan) -> None:
        products: dict[int, list[Step]] = defaultdict(list)  # by slot, those that read it
        counts: dict[int, list[int]] = defaultdict(list)  # by slot, how many rows each other step reads
        for step in plan.steps:
            if step.output not in self.counts or not step.term.records_grad:
                continue
            if step.term.op in _PRODUCTS:
                products[step.inputs[0]].append(step)
                continue
            for slot, count in zip(step.inputs, self.counts[step.output], strict=False):
                counts[slot].append(count)
        for slot, (product, *further) in products.items():
            fewer = [count for count in counts[slot] if count < self.counts[product.output][0]]
            if fewer and not further:
                self._forks[slot] = _Fork(product.output, max(fewer))

    def cut_inputs(self, step: Step, inputs: list[Any]) -> None:
        """Replace the step's rows by their first. Users share a slice, as backward pads each to its source's size."""
        term = step.term
        for number, count in enumerate(self.counts[step.output]):
            row_dim = term.rows[number].row_dim
            if step.inputs[number] in self._forks and term.records_grad:
                inputs[number] = self._from_fork(step, step.inputs[number], inputs[number], count)
            if inputs[number].size(row_dim) != count:
                key = (step.inputs[number], count, term.records_grad)
                if key not in self._slices:
                    self._slices[key] = inputs[number].narrow(row_dim, 0, count)
                inputs[number] = self._slices[key]

    def _from_fork(self, step: Step, slot: int, rows: Tensor, count: int) -> Tensor:
        """What has the step's `count` first rows of the value in `slot`."""
        planned = self._forks[slot]
        is_product = step.output == planned.product
        if not is_product and count > planned.count:
            return rows
        if slot not in self._forked:
            self._forked[slot] = fork(rows, planned.count)
        for_product, first = self._forked[slot]
        return for_product if is_product else first

    def _cut_block(self, step: Step, count: int) -> Block:
        slot = step.inputs[len(step.term.rows)]
        block = self._captured.values[slot]
        key = (id(block), count)
        if key not in self._blocks:
            self._blocks[key] = block.first_rows(count)
        self.replaced[slot] = self._blocks[key]
        return self._blocks[key]
