"""A differentiable pass over chunks. It keeps only its operands: the gradients are such a pass themselves."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_scalegnn.comm import sum_dtype
from lightning_scalegnn.ops.chunked.chunks import Chunk, Ends, Rows, rows_at
from lightning_scalegnn.ops.chunked.derivatives import Tensors, connected, pull_back, without_rows
from lightning_scalegnn.ops.chunked.memory import Memory
from lightning_scalegnn.utils.memory import shares_memory

ChunkFunction = Callable[..., Tensors]


class Access(Enum):
    """Which rows of a tensor belong to a chunk. With `Ends` in its place, those that its edges name."""

    EDGES = auto()  # or, in work that has no edges, the chunk's rows
    TARGETS = auto()
    ALL = auto()


class Pass(NamedTuple):
    """`function(chunk, *pieces)` for each chunk. Where chunks share rows of a result, their values are summed.

    Attributes:
        cut: From the operands that are cut to the chunks. A gradient has more operands, and may get smaller chunks.
        reads: For each operand.
        writes: For each result.
        lengths: For each result that is cut, its number of rows.
        known: The results, if only their history is missing.
        may_pass_on: Whether a result that is just an operand, as the gradient of a sum is, may be that operand.
    """

    function: ChunkFunction
    cut: Callable[[Sequence[Tensor]], Sequence[Chunk]]
    memory: Memory
    reads: Sequence[Access | Ends]
    writes: Sequence[Access | Ends]
    lengths: Sequence[int]
    known: Tensors | None = None
    may_pass_on: bool = False

    def __call__(self, operands: Tensors) -> Tensors:
        return _Recorded.apply(self, *self.placed(operands))

    def placed(self, operands: Tensors) -> Tensors:
        """The operands, held where the pass reads them. Differentiable."""
        return [
            None if operand is None else self.memory.operand(operand, is_cut=access is not Access.ALL)
            for operand, access in zip(operands, self.reads, strict=True)
        ]


class _Recorded(torch.autograd.Function):
    """A pass as one node of autograd's graph."""

    @staticmethod
    def forward(ctx: Any, work: Pass, *operands: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.work = work._replace(known=None)
        ctx.save_for_backward(*operands)
        ctx.set_materialize_grads(False)
        if work.known is not None:
            return tuple(work.known)
        return tuple(_run(work, operands))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        work, inputs = ctx.work, ctx.saved_tensors
        gradients = work._replace(
            function=partial(_pull_back, work.function, ctx.needs_input_grad[1:]),
            reads=[*work.reads, *work.writes],
            writes=work.reads,
            lengths=[len(tensor) if tensor is not None and tensor.ndim else 0 for tensor in inputs],
        )
        operands = gradients.placed([*inputs, *grads])
        if torch.is_grad_enabled():
            return None, *_with_history(work, gradients, operands)
        # Not through `apply`, which would return a view. Autograd copies a shared gradient only if it is one object.
        are_same = all(placed is grad for placed, grad in zip(operands[len(inputs) :], grads, strict=True))
        return None, *_run(gradients._replace(may_pass_on=are_same), operands)


def _with_history(work: Pass, gradients: Pass, operands: Tensors) -> Tensors:
    """The `gradients` of `work`, for a second derivative."""

    def attach(known: Tensors, inputs: Tensors) -> Tensors:
        function = partial(_pull_back, work.function, [value is not None for value in known])
        return gradients._replace(function=function, known=known)(inputs)

    with torch.no_grad():
        values = _run(gradients, operands)
    device = work.memory.device
    leaves = without_rows(operands, [access is not Access.ALL for access in gradients.reads], device)
    no_edges = Chunk(slice(0), range(0), torch.empty(0, dtype=torch.long, device=device))
    return connected(values, operands, partial(gradients.function, no_edges), leaves, attach)


def _pull_back(function: ChunkFunction, needed: Sequence[bool], chunk: Chunk, *pieces: Tensor) -> Tensors:
    return pull_back(partial(function, chunk._replace(needs_values=False)), needed, *pieces)


def _run(work: Pass, operands: Tensors) -> Tensors:
    """The results, with no history."""
    memory = work.memory
    pairs = list(zip(operands, work.reads, strict=True))
    cut = [operand for operand, access in pairs if operand is not None and access is not Access.ALL]
    chunks = work.cut(cut)

    def load(chunk: Chunk) -> tuple[Chunk, Tensors]:
        return chunk, [_piece(memory, chunk, operand, access) for operand, access in pairs]

    results = _Results(work, operands, is_one_chunk=len(chunks) == 1)
    with torch._C._DisableAutocast():
        for chunk, pieces in memory.visits(chunks, load, cut):
            results.add(chunk, pieces, work.function(chunk, *pieces))
            del pieces
            memory.release([*cut, *results.totals])
        memory.flush([*cut, *results.totals])
        return results.finished()


def _piece(memory: Memory, chunk: Chunk, operand: Tensor | None, access: Access | Ends) -> Tensor | None:
    if operand is None:
        return None
    if access is Access.ALL:
        return operand.detach()
    return memory.read(operand, _rows(chunk, access))


def _rows(chunk: Chunk, access: Access | Ends) -> Rows:
    if access is Access.TARGETS:
        return slice(chunk.targets.start, chunk.targets.stop)
    if not isinstance(access, Ends):
        return chunk.edges
    if isinstance(chunk.edges, Tensor):
        return rows_at(access.index, chunk.edges)
    return access.index[chunk.edges]


class _Results:
    """A pass's results, as its chunks fill them in. Sums are taken in at least fp32."""

    def __init__(self, work: Pass, operands: Tensors, is_one_chunk: bool) -> None:
        self._work = work
        self._operands = operands
        self._is_one_chunk = is_one_chunk
        self._dtypes: dict[int, torch.dtype] = {}
        self.totals: list[Tensor | None] = [None] * len(work.writes)

    def add(self, chunk: Chunk, pieces: Tensors, parts: Tensors) -> None:
        """Take what the function made of one chunk's `pieces`."""
        for number, (part, access) in enumerate(zip(parts, self._work.writes, strict=True)):
            if part is None:
                continue
            self._dtypes[number] = part.dtype
            if access is Access.ALL:
                total = self.totals[number]
                self.totals[number] = part if total is None else total.to(sum_dtype(total.dtype)) + part
            elif (operand := self._passed_on(part, access, pieces)) is not None:
                self.totals[number] = operand
            elif self._is_whole(part, access, chunk, pieces):
                self.totals[number] = self._work.memory.operand(part.contiguous(), is_cut=True)
            else:
                self._write(number, _rows(chunk, access), part, is_summed=isinstance(access, Ends))

    def finished(self) -> Tensors:
        return [None if total is None else total.to(self._dtypes[number]) for number, total in enumerate(self.totals)]

    def _passed_on(self, part: Tensor, access: Access | Ends, pieces: Tensors) -> Tensor | None:
        """The operand of which `part` is the piece, if the result may be that operand."""
        if not self._work.may_pass_on or isinstance(access, Ends):
            return None
        for operand, piece, read in zip(self._operands, pieces, self._work.reads, strict=True):
            if piece is part and read is access:
                return operand
        return None

    def _is_whole(self, part: Tensor, access: Access | Ends, chunk: Chunk, pieces: Tensors) -> bool:
        """Whether `part` is the result as it is, in memory of its own."""
        if not self._is_one_chunk or isinstance(access, Ends) or isinstance(_rows(chunk, access), Tensor):
            return False
        return not any(other is not None and shares_memory(part, other) for other in (*pieces, *self.totals))

    def _write(self, number: int, rows: Rows, part: Tensor, is_summed: bool) -> None:
        memory, total = self._work.memory, self.totals[number]
        if total is None:
            shape = (self._work.lengths[number], *part.shape[1:])
            total = memory.empty(shape, sum_dtype(part.dtype)).zero_() if is_summed else memory.empty(shape, part.dtype)
            self.totals[number] = total
        memory.write(total, rows, part, add=is_summed)
