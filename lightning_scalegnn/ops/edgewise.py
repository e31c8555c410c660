"""A list of calls that runs on each chunk of edges, so that no result between them is ever whole."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_scalegnn.comm import Grid
from lightning_scalegnn.ops.chunked.chunks import Chunk, Ends, Reduction
from lightning_scalegnn.ops.chunked.passes import Access, Pass
from lightning_scalegnn.ops.executor import executor_of

__all__ = ["CHUNK", "Access", "Chunk", "Ends", "Program", "Reduction"]

CHUNK = -1  # the slot of the chunk itself


class _Step(NamedTuple):
    function: Callable[..., Tensor] | None  # `None` reads an operand
    inputs: Sequence[int]  # slots, or the operand's number
    reaches: frozenset[int]  # the operands that its gradient flows to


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
        self._steps: list[_Step] = []

    def read(self, operand: Tensor, access: Access | Ends) -> int:
        number = len(self._operands)
        self._operands.append(operand)
        self._access.append(access)
        self._steps.append(_Step(None, [number], frozenset([number] if operand.requires_grad else [])))
        return len(self._steps) - 1

    def call(self, function: Callable[..., Tensor], inputs: Sequence[int], has_gradient: bool = True) -> int:
        reaches = frozenset().union(*(self._steps[slot].reaches for slot in inputs if slot != CHUNK and has_gradient))
        self._steps.append(_Step(function if has_gradient else _constant(function), inputs, reaches))
        return len(self._steps) - 1

    def run(self, outputs: Sequence[int], row_bytes: int, saves_memory: bool) -> list[Tensor]:
        """`row_bytes` is an edge's share of the widest slot."""
        operands, steps, targets = self._operands, self._steps, self._targets
        memory = self._executor.memory(operands[0].device)
        chunks = self._chunks(max(1, memory.chunk_size(operands, max(row_bytes, 1), len(steps))), saves_memory)
        # Plain autograd reaches fewer tensors in a second derivative, and so fewer collectives. Ranks differ in their
        # chunks, so only a rank that is alone may go by those.
        is_alone_and_small = len(chunks) == self._executor.grid.replica.size == 1
        if not self._executor.recomputes and (not saves_memory or is_alone_and_small):
            pairs = zip(operands, self._access, strict=True)
            pieces = [t.index_select(0, access.index) if isinstance(access, Ends) else t for t, access in pairs]
            return [out.contiguous() for out in _on_pieces(steps, outputs, chunks[0], *pieces)]
        place, length = (Access.EDGES, self._num_edges) if targets is None else (Access.TARGETS, targets.count)
        results: dict[int, Any] = {}
        # One pass for the results whose gradients reach the same operands, and constants go along.
        for reach in sorted({steps[slot].reaches for slot in outputs}, key=sorted, reverse=True):
            if own := [slot for slot in outputs if slot not in results and steps[slot].reaches in (reach, set())]:
                function = partial(_on_pieces, steps, own)
                work = Pass(function, lambda _: chunks, memory, self._access, [place] * len(own), [length] * len(own))
                found = work([operand if at in reach else operand.detach() for at, operand in enumerate(operands)])
                results.update(zip(own, found, strict=True))
        return [results[slot] if steps[slot].reaches else results[slot].detach() for slot in outputs]

    def _chunks(self, most: int, saves_memory: bool) -> Sequence[Chunk]:
        targets = self._targets
        is_small = self._num_edges + (0 if targets is None else targets.count) <= most
        if is_small or not (saves_memory or self._executor.recomputes):
            return [Chunk(slice(None)) if targets is None else targets.whole()]
        size = 1 << most.bit_length() - 1  # Layers of similar widths then share their chunks.
        if targets is None:
            return [Chunk(slice(start, start + size)) for start in range(0, self._num_edges, size)]
        return targets.chunks(size)


def _on_pieces(steps: Sequence[_Step], outputs: Sequence[int], chunk: Chunk, *pieces: Tensor) -> list[Tensor]:
    slots: dict[int, Any] = {}
    inner, read = chunk._replace(needs_values=True), {each for step in steps if step.function for each in step.inputs}
    for slot, (function, inputs, _) in enumerate(steps):
        slots[CHUNK] = inner if slot in read else chunk
        slots[slot] = pieces[inputs[0]] if function is None else function(*[slots[each] for each in inputs])
    return [slots[slot] for slot in outputs]


def _constant(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def without_gradient(*inputs: object) -> Tensor:
        with torch.no_grad():
            return function(*inputs).detach()

    return without_gradient
