"""Works out, for one batch, how many of its first rows each step of a plan must compute."""

from typing import Any

from torch import Tensor

from lightning_scalegnn.lazy import ops
from lightning_scalegnn.lazy.capture import Capture
from lightning_scalegnn.lazy.graph import Needs
from lightning_scalegnn.lazy.plan import Plan, Step
from lightning_scalegnn.ops.block import Block


class Trimming:
    """Each step is computed once, for the most rows that any of its users needs.

    Attributes:
        counts: By a step's output, how many rows it reads of each input. A step that is not needed has none.
        replaced: By slot, the blocks that were cut to their first rows, and the results that nodes have already.
    """

    def __init__(self, captured: Capture) -> None:
        self._captured = captured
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
        return None

    def cut_inputs(self, step: Step, inputs: list[Any]) -> None:
        """Replace the step's rows by their first. Users share a slice, as backward pads each to its source's size."""
        term = step.term
        for number, count in enumerate(self.counts[step.output]):
            row_dim = term.rows[number].row_dim
            if inputs[number].size(row_dim) != count:
                key = (step.inputs[number], count, term.records_grad)
                if key not in self._slices:
                    self._slices[key] = inputs[number].narrow(row_dim, 0, count)
                inputs[number] = self._slices[key]

    def _cut_block(self, step: Step, count: int) -> Block:
        slot = step.inputs[len(step.term.rows)]
        block = self._captured.values[slot]
        key = (id(block), count)
        if key not in self._blocks:
            self._blocks[key] = block.first_rows(count)
        self.replaced[slot] = self._blocks[key]
        return self._blocks[key]
