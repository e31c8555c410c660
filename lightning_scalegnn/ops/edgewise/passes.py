"""A differentiable pass over chunks of edges. It keeps only its operands: the gradients are such a pass themselves."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_scalegnn.comm import sum_dtype
from lightning_scalegnn.ops.edgewise.chunks import Chunk, Ends, rows_at
from lightning_scalegnn.ops.edgewise.memory import Memory
from lightning_scalegnn.paging.chunks import add_widely
from lightning_scalegnn.paging.derivatives import Tensors, connected, pull_back, without_rows
from lightning_scalegnn.paging.offloader import Rows


class Access(Enum):
    """Which rows of a tensor belong to a chunk. With `Ends` in its place, those that its edges name."""

    EDGES = auto()
    TARGETS = auto()
    ALL = auto()


class Pass(NamedTuple):
    """`function(chunk, *pieces)` for each chunk. Where chunks share rows of a result, their values are summed."""

    function: Callable[..., Sequence[Tensor | None]]
    chunks: Sequence[Chunk]
    memory: Memory
    reads: Sequence[Access | Ends]
    writes: Sequence[Access | Ends]
    lengths: Sequence[int]  # of the results that are cut
    known: Tensors | None = None  # the results, if only their history is missing

    def __call__(self, operands: Tensors) -> Tensors:
        return _Pass.apply(self, *self.placed(operands))

    def placed(self, operands: Tensors) -> Tensors:
        pairs, place = zip(operands, self.reads, strict=True), self.memory.operand
        return [t if t is None else place(t, access is not Access.ALL) for t, access in pairs]


def _rows(chunk: Chunk, access: Access | Ends) -> Rows:
    if isinstance(access, Ends):
        return rows_at(access.index, chunk.edges) if isinstance(chunk.edges, Tensor) else access.index[chunk.edges]
    return chunk.edges if access is Access.EDGES else slice(chunk.targets.start, chunk.targets.stop)


def _run(work: Pass, operands: Sequence[Tensor | None]) -> list[Tensor | None]:
    memory = work.memory

    def piece(chunk: Chunk, operand: Tensor, access: Access | Ends) -> Tensor:
        return operand.detach() if access is Access.ALL else memory.read(operand, _rows(chunk, access))

    def load(chunk: Chunk) -> tuple[Chunk, list[Tensor | None]]:
        pairs = zip(operands, work.reads, strict=True)
        return chunk, [None if operand is None else piece(chunk, operand, access) for operand, access in pairs]

    totals: list[Any] = [None] * len(work.writes)
    dtypes = {}
    for chunk, pieces in memory.visits(work.chunks, load):
        for at, (part, access) in enumerate(zip(work.function(chunk, *pieces), work.writes, strict=True)):
            if part is None:
                continue
            dtypes[at], is_summed = part.dtype, isinstance(access, Ends)
            if access is Access.ALL:
                totals[at] = part if totals[at] is None else add_widely(totals[at], part)
                continue
            if totals[at] is None:
                dtype = sum_dtype(part.dtype) if is_summed else part.dtype
                total = memory.empty((work.lengths[at], *part.shape[1:]), dtype)
                totals[at] = total.zero_() if is_summed else total
            memory.write(totals[at], _rows(chunk, access), part, add=is_summed)
        del pieces
        memory.release([*operands, *totals])
    memory.release([*operands, *totals], is_over=True)
    return [None if total is None else total.to(dtypes[at]) for at, total in enumerate(totals)]


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: Pass, *operands: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.work = work._replace(known=None)
        ctx.save_for_backward(*operands)
        ctx.set_materialize_grads(False)
        if work.known is not None:
            return tuple(work.known)
        with torch._C._DisableAutocast():
            return tuple(_run(work, operands))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        work, operands = ctx.work, ctx.saved_tensors
        function = partial(_pull_back, work.function, ctx.needs_input_grad[1:])
        lengths = [len(operand) if operand is not None and operand.ndim else 0 for operand in operands]
        gradients = Pass(function, work.chunks, work.memory, [*work.reads, *work.writes], work.reads, lengths)
        if not torch.is_grad_enabled():
            return None, *gradients([*operands, *grads])
        return None, *_with_history(work, gradients, gradients.placed([*operands, *grads]))


def _with_history(work: Pass, gradients: Pass, operands: Tensors) -> Tensors:
    """The `gradients` of `work`, for a second derivative."""

    def attach(known: Tensors, inputs: Tensors) -> Tensors:
        function = partial(_pull_back, work.function, [value is not None for value in known])
        return gradients._replace(function=function, known=known)(inputs)

    with torch.no_grad():
        values = gradients(operands)
    device = work.memory.device
    leaves = without_rows(operands, [access is not Access.ALL for access in gradients.reads], device)
    no_edges = Chunk(slice(0), range(0), torch.empty(0, dtype=torch.long, device=device))
    return connected(values, operands, partial(gradients.function, no_edges), leaves, attach)


def _pull_back(
    function: Callable[..., Sequence[Tensor | None]], needed: Sequence[bool], chunk: Chunk, *pieces: Tensor
) -> list[Tensor | None]:
    return pull_back(partial(function, chunk._replace(needs_values=False)), needed, *pieces)
