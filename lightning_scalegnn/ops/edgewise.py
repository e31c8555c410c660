"""A list of calls that runs on each chunk of edges, so that no result between them is ever whole."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_scalegnn.comm import Grid
from lightning_scalegnn.ops.chunked.chunks import Access, Chunk, Ends, Reduction
from lightning_scalegnn.ops.chunked.derivatives import Groups
from lightning_scalegnn.ops.chunked.generated import Generated
from lightning_scalegnn.ops.chunked.memory import Memory
from lightning_scalegnn.ops.chunked.passes import Pass
from lightning_scalegnn.ops.chunked.taps import Tap
from lightning_scalegnn.ops.executor import executor_of
from scalegnn_kernels import formulas

__all__ = ["CHUNK", "Access", "Chunk", "Ends", "Gathered", "Program", "Reduction", "Tap", "Traced"]

CHUNK = -1  # the slot of the chunk itself
_KEPT_SHARE = 1 / 48  # of a rank's memory. Two derivatives keep about four times as much, and there are many layers.


class Gathered(NamedTuple):
    """A row of `table` for each edge, for a step that reads them where they are."""

    table: Tensor
    ends: Ends


class Traced(NamedTuple):
    """A program as a formula."""

    formula: formulas.Formula
    row_shape: Sequence[int]  # of its result
    groups: dict[Hashable, Groups]  # as in `Generated`


class _Step(NamedTuple):
    function: Callable[..., Tensor] | None  # `None` reads an operand
    inputs: Sequence[int]  # slots, or the operand's number
    reaches: frozenset[int]  # the operands that its gradient flows to
    is_program: bool = False  # whether it also takes `Gathered` rows


class Program:
    """Each step fills one *slot* from earlier ones.

    Args:
        targets: If given, the results have a row for each of these, and otherwise one for each edge.
    """

    def __init__(self, grid: Grid, num_edges: int, targets: Ends | None) -> None:
        self._executor = executor_of(grid)
        self._num_edges = num_edges
        self._targets = targets
        self._operands: list[Tensor] = []
        self._access: list[Access | Ends] = []
        self._taps: dict[int, Tap] = {}
        self._steps: list[_Step] = []

    def read(self, operand: Tensor | Gathered | Tap | None, access: Access | Ends) -> int:
        if operand is None:
            return self.call(lambda: None, [], has_gradient=True, is_program=False)
        number = len(self._operands)
        if isinstance(operand, Gathered):
            operand, access = operand
        elif isinstance(operand, Tap):
            self._taps[number] = operand
            operand = operand.zeros
        self._operands.append(operand)
        self._access.append(access)
        self._steps.append(_Step(None, [number], frozenset([number] if operand.requires_grad else [])))
        return len(self._steps) - 1

    def call(self, function: Callable[..., Any], inputs: Sequence[int], has_gradient: bool, is_program: bool) -> int:
        reaches = frozenset().union(*(self._steps[slot].reaches for slot in inputs if slot != CHUNK and has_gradient))
        self._steps.append(_Step(function if has_gradient else _constant(function), inputs, reaches, is_program))
        return len(self._steps) - 1

    def run(self, outputs: Sequence[int], row_bytes: int, saves_memory: bool, kept_bytes: float) -> list[Tensor]:
        """An edge has `row_bytes` in the widest slot, and `kept_bytes` in all that a run without chunks would keep."""
        operands = self._operands
        steps = self._steps
        saves_memory = saves_memory and not self._may_keep(row_bytes, kept_bytes)
        memory = self._executor.memory(operands[0].device)
        stored = [operand for at, operand in enumerate(operands) if at not in self._taps]
        chunks = self._chunks(max(1, memory.chunk_size(stored, max(row_bytes, 1), len(steps))), saves_memory)
        # Plain autograd reaches fewer tensors in a second derivative, and so fewer collectives. Ranks differ in their
        # chunks, so only a rank that is alone may go by those.
        is_alone_and_small = len(chunks) == self._executor.grid.replica.size == 1
        if not self._executor.recomputes and (not saves_memory or is_alone_and_small):
            return [out.contiguous() for out in self.run_whole(outputs, chunks[0])]
        results: dict[int, Any] = {}
        # One pass for the results whose gradients reach the same operands, and constants go along.
        for reach in sorted({steps[slot].reaches for slot in outputs}, key=sorted, reverse=True):
            if own := [slot for slot in outputs if slot not in results and steps[slot].reaches in (reach, set())]:
                work = self._pass(own, chunks, memory)
                found = work([operand if at in reach else operand.detach() for at, operand in enumerate(operands)])
                results.update(zip(own, found, strict=True))
        return [results[slot] if steps[slot].reaches else results[slot].detach() for slot in outputs]

    def run_whole(self, outputs: Sequence[int], chunk: Chunk) -> list[Tensor]:
        """With plain autograd. The chunk has all edges."""
        steps = self._steps
        as_tensors = {slot for step in steps if step.function and not step.is_program for slot in step.inputs}
        pieces: list[Any] = []
        for slot, step in enumerate(steps):
            if step.function is None:
                pieces.append(self._whole(step.inputs[0], slot in as_tensors or slot in outputs))
        return _on_pieces(steps, outputs, chunk, *pieces)

    def traced(self, output: int) -> Traced | None:
        """`None` unless its steps are only arithmetic."""
        pairs = zip(self._operands, self._access, strict=True)
        shapes = [operand.shape if access is Access.ALL else (1, *operand.shape[1:]) for operand, access in pairs]
        row_shape: list[int] = []

        def result_of(*pieces: Tensor) -> Tensor:
            [result] = _on_pieces(self._steps, [output], _OneEdge(slice(1)), *pieces)
            row_shape.extend(result.shape[1:])
            return result

        formula = formulas.trace(result_of, shapes, self._taps)
        return None if formula is None else Traced(formula, row_shape, {})

    def run_traced(self, traced: Traced, output: int, chunk: Chunk, is_summed: bool) -> Tensor:
        """By one kernel, for the chunk that has all edges. The result has a row for each target if it `is_summed`."""
        like = self._operands[0]
        shape = (len(chunk.targets) if is_summed else self._num_edges, *traced.row_shape)
        work = self._pass([output], [chunk], Memory(like.device))._replace(
            writes=[Access.TARGETS if is_summed else Access.EDGES],
            generated=Generated(traced.formula, self._num_edges, chunk.target, [shape], traced.groups),
            known=None if chunk.needs_values else [like.new_empty(shape)],
        )
        [result] = work(self._operands)
        assert result is not None
        return result

    def _may_keep(self, row_bytes: int, kept_bytes: float) -> bool:
        """Whether to do without chunks. With forces, computing each chunk again would double the work."""
        if kept_bytes == 0:  # It has only formulas, which have one history in any form, so each rank may choose.
            return self._num_edges * row_bytes >= 4 * formulas.LEAST_VALUES
        grid = self._executor.grid
        edges = grid.run.differentiated_edges
        return edges is not None and edges * kept_bytes <= _KEPT_SHARE * grid.world.hosts.memory

    def _whole(self, number: int, as_tensor: bool) -> Tensor | Gathered | Tap:
        operand = self._operands[number]
        access = self._access[number]
        if isinstance(access, Ends):
            return operand.index_select(0, access.index) if as_tensor else Gathered(operand, access)
        return self._taps.get(number, operand)

    def _pass(self, outputs: Sequence[int], chunks: Sequence[Chunk], memory: Memory) -> Pass:
        targets = self._targets
        writes = [Access.EDGES if targets is None else Access.TARGETS] * len(outputs)
        lengths = [self._num_edges if targets is None else targets.count] * len(outputs)
        function = partial(_on_pieces, self._steps, outputs)
        return Pass(function, lambda _: chunks, memory, self._access, writes, lengths, taps=self._taps)

    def _chunks(self, most: int, saves_memory: bool) -> Sequence[Chunk]:
        targets = self._targets
        is_small = self._num_edges + (0 if targets is None else targets.count) <= most
        if is_small or not (saves_memory or self._executor.recomputes):
            return [Chunk(slice(None)) if targets is None else targets.whole()]
        size = 1 << most.bit_length() - 1  # Layers of similar widths then share their chunks.
        if targets is None:
            return [Chunk(slice(start, start + size)) for start in range(0, self._num_edges, size)]
        return targets.chunks(size)


class _OneEdge(Chunk):
    """What a trace runs on. Its edge is its target's only one."""

    def spread(self, rows: Tensor) -> Tensor:
        return rows

    def reduce(self, how: Reduction, rows: Tensor) -> Tensor:
        return rows


def _on_pieces(steps: Sequence[_Step], outputs: Sequence[int], chunk: Chunk, *pieces: Any) -> list[Tensor]:
    """Runs the steps that the outputs need, and lets go of each result after its last use."""
    last_users = _last_users(steps, outputs)
    inner = chunk if chunk.needs_values else chunk._replace(needs_values=True)
    slots: dict[int, Any] = {}
    for slot, (function, inputs, _, _) in enumerate(steps):
        if slot not in last_users and slot not in outputs:
            continue
        if function is None:
            slots[slot] = pieces[inputs[0]]
            continue
        slots[CHUNK] = inner if slot in last_users else chunk
        slots[slot] = function(*[slots[each] for each in inputs])
        for each in inputs:
            if last_users[each] == slot and each not in outputs:
                slots[each] = None
    return [slots[slot] for slot in outputs]


def _last_users(steps: Sequence[_Step], outputs: Sequence[int]) -> dict[int, int]:
    last_users: dict[int, int] = {}
    for slot in reversed(range(len(steps))):
        if steps[slot].function is not None and (slot in last_users or slot in outputs):
            for each in steps[slot].inputs:
                last_users.setdefault(each, slot)
    return last_users


def _constant(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def without_gradient(*inputs: object) -> Tensor:
        with torch.no_grad():
            return function(*inputs).detach()

    return without_gradient
