"""Runs a list of calls on each chunk of edges, and again in backward, so that no result between them is ever whole."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

import scalegnn_kernels as kernels
from lightning_scalegnn.comm import sum_dtype
from lightning_scalegnn.ops.edgewise.chunks import Chunk, Ends, rows_at

# The size of a chunk's widest tensor. On the CPU a few of them stay in the cache; a GPU wants few, long launches.
CHUNK_BYTES = {"cpu": 2 << 20, "device": 256 << 20}
CHUNK = -1  # the slot of the chunk itself


class Access(Enum):
    """Which rows of an operand a chunk reads. With `Ends` in its place, those that its edges name."""

    EDGES = auto()
    TARGETS = auto()
    ALL = auto()


class _Step(NamedTuple):
    function: Callable[..., Tensor] | None  # `None` reads an operand
    inputs: Sequence[int]  # slots, or the operand's number
    reaches: frozenset[int]  # the operands that its gradient flows to


class Program:
    """Each step fills one *slot* from earlier ones.

    Args:
        targets: If given, the results have a row for each of these, and otherwise one for each edge.
    """

    def __init__(self, num_edges: int, targets: Ends | None) -> None:
        self.num_edges, self.targets = num_edges, targets
        self._operands: list[Tensor] = []
        self._access: list[Access | Ends] = []
        self._steps: list[_Step] = []
        self._outputs: Sequence[int] = ()

    def read(self, operand: Tensor, access: Access | Ends) -> int:
        number = len(self._operands)
        self._operands.append(operand)
        self._access.append(access)
        self._steps.append(_Step(None, [number], frozenset([number] if operand.requires_grad else [])))
        return len(self._steps) - 1

    def call(self, function: Callable[..., Tensor], inputs: Sequence[int], has_gradient: bool = True) -> int:
        reaches = [self._steps[slot].reaches for slot in inputs if slot != CHUNK and has_gradient]
        self._steps.append(
            _Step(function if has_gradient else _constant(function), inputs, frozenset().union(*reaches))
        )
        return len(self._steps) - 1

    def run(self, outputs: Sequence[int], row_bytes: int) -> Sequence[Tensor]:
        """Once. With `row_bytes` of 0, or few edges, it is one chunk and plain autograd."""
        operands, self._operands, self._outputs = self._operands, [], outputs
        most = CHUNK_BYTES["cpu" if operands[0].is_cpu else "device"] // max(row_bytes, 1)
        # Ranks differ in their chunks, so either way backward must reach the same tensors, and their collectives.
        reached = {self._steps[slot].reaches for slot in outputs} - {frozenset()}
        if row_bytes == 0 or self.num_edges <= max(most, 1) or len(reached) > 1:
            return [out.contiguous() for out in self.whole(operands)]
        size = 1 << max(most, 1).bit_length() - 1  # Layers of similar widths then share their chunks.
        if self.targets is None:
            chunks = [Chunk(slice(start, start + size)) for start in range(0, self.num_edges, size)]
        else:
            chunks = self.targets.chunks(size)
        wanted = frozenset().union(*reached)
        return _InChunks.apply(self, chunks, *(t if at in wanted else t.detach() for at, t in enumerate(operands)))

    def whole(self, operands: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(operands, self._access, strict=True)
        pieces = [t.index_select(0, access.index) if isinstance(access, Ends) else t for t, access in pairs]
        return self.on_pieces(Chunk(slice(None)) if self.targets is None else self.targets.whole(), pieces)

    def on_pieces(self, chunk: Chunk, pieces: Sequence[Tensor]) -> list[Tensor]:
        slots: dict[int, Any] = {CHUNK: chunk}
        for slot, (function, inputs, _) in enumerate(self._steps):
            slots[slot] = pieces[inputs[0]] if function is None else function(*[slots[each] for each in inputs])
        return [slots[slot] for slot in self._outputs]

    def rows_read(self, chunk: Chunk) -> list[slice | Tensor | None]:
        rows = {Access.EDGES: chunk.edges, Access.TARGETS: _targets(chunk), Access.ALL: None}
        return [
            _cut(access.index, chunk.edges) if isinstance(access, Ends) else rows[access] for access in self._access
        ]

    def rows_written(self, chunk: Chunk) -> slice | Tensor:
        return chunk.edges if self.targets is None else _targets(chunk)

    def is_read_once(self, operand: int) -> bool:
        return self._access[operand] in (Access.EDGES, Access.TARGETS)

    def constants(self) -> list[bool]:
        return [not self._steps[slot].reaches for slot in self._outputs]


def _constant(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def without_gradient(*inputs: object) -> Tensor:
        with torch.no_grad():
            return function(*inputs).detach()

    return without_gradient


def _targets(chunk: Chunk) -> slice:
    return slice(chunk.targets.start, chunk.targets.stop)


def _cut(tensor: Tensor, rows: slice | Tensor | None) -> Tensor:
    return (
        tensor.detach()
        if rows is None
        else rows_at(tensor, rows)
        if isinstance(rows, Tensor)
        else tensor.detach()[rows]
    )


class _InChunks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Program, chunks: list[Chunk], *operands: Tensor) -> tuple[Tensor, ...]:
        length = program.num_edges if program.targets is None else program.targets.count
        outputs: list[Tensor] = []
        for chunk in chunks:
            results = program.on_pieces(chunk, list(map(_cut, operands, program.rows_read(chunk))))
            outputs = outputs or [kernels.empty((length, *out.shape[1:]), out.dtype, out.device) for out in results]
            for output, result in zip(outputs, results, strict=True):
                output[program.rows_written(chunk)] = result
        ctx.program, ctx.chunks = program, chunks
        ctx.save_for_backward(*operands)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(out for out, is_constant in zip(outputs, program.constants(), strict=True) if is_constant)
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted = [at for at, is_needed in enumerate(ctx.needs_input_grad[2:]) if is_needed]
        given = {at: grad for at, grad in enumerate(grads) if grad is not None and not ctx.program.constants()[at]}
        found: dict[int, Tensor] = {}
        if given:
            backward = _backward_whole if torch.is_grad_enabled() else _backward_in_chunks
            with torch.enable_grad(), torch._C._DisableAutocast():
                found = backward(ctx.program, ctx.chunks, ctx.saved_tensors, wanted, given)
        return None, None, *(found.get(at) for at in range(len(ctx.needs_input_grad) - 2))


def _backward_whole(
    program: Program, _: list[Chunk], operands: Sequence[Tensor], wanted: list[int], grads: dict[int, Tensor]
) -> dict[int, Tensor]:
    """For second derivatives, whose graph keeps every chunk's tensors anyway."""
    aliases = [operand.view_as(operand) for operand in operands]  # One operand may have been computed from another.
    results = program.whole(aliases)
    inputs = [aliases[at] for at in wanted]
    found = torch.autograd.grad([results[at] for at in grads], inputs, list(grads.values()), create_graph=True)
    return dict(zip(wanted, found, strict=True))


def _backward_in_chunks(
    program: Program, chunks: list[Chunk], operands: Sequence[Tensor], wanted: list[int], grads: dict[int, Tensor]
) -> dict[int, Tensor]:
    totals = {}
    for at in wanted:
        shape, dtype, device = operands[at].shape, operands[at].dtype, operands[at].device
        is_summed = not program.is_read_once(at)
        total = kernels.empty(shape, sum_dtype(dtype) if is_summed else dtype, device)
        totals[at] = total.zero_() if is_summed else total
    for chunk in chunks:
        rows = program.rows_read(chunk)
        pieces = list(map(_cut, operands, rows))
        inputs = [pieces[at].requires_grad_() for at in wanted]
        results = program.on_pieces(chunk, pieces)
        seeds = [_cut(grad, program.rows_written(chunk)) for grad in grads.values()]
        for at, grad in zip(wanted, torch.autograd.grad([results[at] for at in grads], inputs, seeds), strict=True):
            if (place := rows[at]) is None:
                totals[at] += grad
            elif program.is_read_once(at):
                totals[at][place] = grad
            else:
                assert isinstance(place, Tensor)
                totals[at].index_add_(0, place, grad.to(totals[at].dtype))
    return {at: total.to(operands[at].dtype) for at, total in totals.items()}
