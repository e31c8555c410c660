"""A differentiable pass over chunks. It keeps only its operands: the gradients are such a pass themselves."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_scalegnn.comm import sum_dtype
from lightning_scalegnn.ops.chunked.chunks import Access, Chunk, Ends, Rows, rows_at
from lightning_scalegnn.ops.chunked.derivatives import Groups, Tensors, dependencies, pull_back, without_rows
from lightning_scalegnn.ops.chunked.generated import Generated
from lightning_scalegnn.ops.chunked.memory import Memory
from lightning_scalegnn.ops.chunked.siblings import Siblings
from lightning_scalegnn.ops.chunked.taps import Tap
from lightning_scalegnn.utils.memory import shares_memory
from scalegnn_kernels.autograd import RawFunction, used_gradients

ChunkFunction = Callable[..., Tensors]


class Pass(NamedTuple):
    """`function(chunk, *pieces)` for each chunk. Where chunks share rows of a result, their values are summed.

    Attributes:
        cut: From the operands that are cut to the chunks. A gradient has more operands, and may get smaller chunks.
        reads: For each operand.
        writes: For each result.
        lengths: For each result that is cut, its number of rows.
        known: The results, if only their history is missing.
        may_pass_on: Whether a result that is just an operand, as the gradient of a sum is, may be that operand.
        taps: By number, the operands that are a tap's zeros. The function gets `None` for one that is not wanted.
        generated: What computes the results in the function's place.
        siblings: If it gives some of a pass's gradients, all nodes that do. `sibling` is its number among them.
    """

    function: ChunkFunction
    cut: Callable[[Sequence[Tensor]], Sequence[Chunk]]
    memory: Memory
    reads: Sequence[Access | Ends]
    writes: Sequence[Access | Ends]
    lengths: Sequence[int]
    known: Tensors | None = None
    may_pass_on: bool = False
    taps: Mapping[int, Tap] = MappingProxyType({})
    generated: Generated | None = None
    siblings: Siblings | None = None
    sibling: int = 0

    def __call__(self, operands: Tensors) -> Tensors:
        return _Recorded.apply(self, *self.placed(operands))

    def placed(self, operands: Tensors) -> Tensors:
        """The operands, held where the pass reads them. Differentiable."""
        return [
            operand if operand is None or at in self.taps else self.memory.operand(operand, access is not Access.ALL)
            for at, (operand, access) in enumerate(zip(operands, self.reads, strict=True))
        ]

    def wants(self, operand: int) -> bool:
        """Whether the operand of this number takes part."""
        return operand not in self.taps or self.taps[operand].is_wanted


class _Recorded(RawFunction):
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
        if work.siblings is not None and not torch.is_grad_enabled():
            return None, *work.siblings.gradients(work.sibling, inputs, work.wants)
        used = used_gradients(ctx, (work, *inputs))[1:]
        return None, *_gradients(work, inputs, grads, [need and work.wants(at) for at, need in enumerate(used)])


def _gradients(work: Pass, inputs: Tensors, grads: Tensors, needed: Sequence[bool]) -> Tensors:
    if not any(needed):
        return [None] * len(inputs)
    gradients = _gradient_pass(work, inputs, grads, needed)
    operands = gradients.placed([*inputs, *grads])
    if torch.is_grad_enabled():
        return _with_history(work, gradients, operands)
    # Not through `apply`, which would return a view. Autograd copies a shared gradient only if it is one object.
    are_same = all(placed is grad for placed, grad in zip(operands[len(inputs) :], grads, strict=True))
    return _run(gradients._replace(may_pass_on=are_same), operands)


def _gradient_pass(work: Pass, inputs: Tensors, grads: Tensors, needed: Sequence[bool]) -> Pass:
    """Its operands are the `inputs` of `work`, and then the `grads` of its results."""
    return work._replace(
        function=partial(_pull_back, work.function, needed),
        reads=[*work.reads, *work.writes],
        writes=work.reads,
        lengths=[len(tensor) if tensor is not None and tensor.ndim else 0 for tensor in inputs],
        generated=None if work.generated is None else work.generated.gradient(needed, inputs, grads),
        siblings=None,
    )


def _some_gradients(work: Pass, operands: Tensors, chosen: Tensors) -> Pass:
    """The pass for those of the gradients of `work` for which `chosen` has a tensor."""
    count = len(work.reads)
    return _gradient_pass(work, operands[:count], operands[count:], [each is not None for each in chosen])


def _second_derivative(work: Pass, operands: Tensors, grads: Tensors, needed: Sequence[bool]) -> Tensors:
    return _gradients(_some_gradients(work, operands, grads), operands, grads, needed)


def _with_history(work: Pass, gradients: Pass, operands: Tensors) -> Tensors:
    """The `gradients` of `work`, each with a history that leads only to the operands that it depends on."""
    with torch.no_grad():
        values = _run(gradients, operands)
    groups = _groups(gradients, values, operands)
    siblings = Siblings(partial(_second_derivative, work)) if len(groups) > 1 else None
    nodes = []
    for reached, numbers in groups.items():
        known = [value if number in numbers else None for number, value in enumerate(values)]
        inputs = [tensor if tensor is None or at in reached else tensor.detach() for at, tensor in enumerate(operands)]
        node = _some_gradients(work, operands, known)._replace(known=known)
        if siblings is not None:
            node = node._replace(siblings=siblings, sibling=siblings.add(inputs))
        nodes.append(node(inputs))
    results = list(values)
    for sibling, numbers in enumerate(groups.values()):
        attached = nodes[sibling] if siblings is None else siblings.behind(sibling, nodes[sibling])
        for number in numbers:
            results[number] = attached[number]
    return results


def _groups(gradients: Pass, values: Tensors, operands: Tensors) -> Groups:
    """A formula keeps them, since finding them can take longer than its kernel."""

    def found() -> Groups:
        device = gradients.memory.device
        leaves = without_rows(operands, [access is not Access.ALL for access in gradients.reads], device)
        no_edges = Chunk(slice(0), range(0), torch.empty(0, dtype=torch.long, device=device))
        return dependencies(values, partial(gradients.function, no_edges), leaves)

    if (generated := gradients.generated) is None:
        return found()
    key = generated.formula, *(None if tensor is None else tensor.requires_grad for tensor in (*operands, *values))
    if key not in generated.groups:
        generated.groups[key] = found()
    return generated.groups[key]


def _pull_back(function: ChunkFunction, needed: Sequence[bool], chunk: Chunk, *pieces: Tensor) -> Tensors:
    return pull_back(partial(function, chunk._replace(needs_values=False)), needed, *pieces)


def _run(work: Pass, operands: Tensors) -> Tensors:
    """The results, with no history."""
    if work.generated is not None:
        return work.generated.run(operands, work.reads, work.writes)
    memory = work.memory
    stored = [None if at in work.taps else operand for at, operand in enumerate(operands)]
    pairs = list(zip(stored, work.reads, strict=True))
    cut = [operand for operand, access in pairs if operand is not None and access is not Access.ALL]
    chunks = work.cut(cut)

    def load(chunk: Chunk) -> tuple[Chunk, Tensors]:
        pieces = [_piece(memory, chunk, operand, access) for operand, access in pairs]
        for at, tap in work.taps.items():
            pieces[at] = tap.zeros.detach()[chunk.edges] if tap.is_wanted else None
        return chunk, pieces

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
