"""A formula on tensors: the layout of its arguments, and the choice of a form."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from scalegnn_kernels.formulas import cpu
from scalegnn_kernels.formulas.call import FormulaCall, Signature
from scalegnn_kernels.formulas.formula import Formula
from scalegnn_kernels.formulas.reference import evaluate_in_torch
from scalegnn_kernels.gpu.guard import Guard
from scalegnn_kernels.jit import runs_numba

DTYPES = (torch.float32, torch.float64)
_EDGES_OF_A_SUM = 256  # A weight's gradient is summed in two levels, since a long running sum would lose digits.
_EXAMPLE_EDGES = 5


class Source(NamedTuple):
    """An operand. An edge reads its own row, or the one that `index` names. Without rows, it reads the whole tensor."""

    tensor: Tensor
    index: Tensor | None = None
    has_rows: bool = True


class Destination(NamedTuple):
    """A result, to which an edge adds as it would read from a `Source`."""

    shape: Sequence[int]
    index: Tensor | None = None
    has_rows: bool = True


def evaluate(
    formula: Formula, num_edges: int, sources: Sequence[Source | None], destinations: Sequence[Destination | None]
) -> list[Tensor | None]:
    """The results, with no gradient. All operands have one of `DTYPES`. The indices are not checked."""
    like = next(source.tensor for source in sources if source is not None).detach()
    indices = _Indices(num_edges, like.device)
    read = {number: source for number, source in enumerate(sources) if source and number in formula.operands}
    written = {number: each for number, each in enumerate(destinations) if each and number in formula.written}
    signature = Signature(
        formula,
        like.dtype,
        tuple((number, indices.number_of(source.index)) for number, source in read.items()),
        tuple((number, indices.of_result(destination)) for number, destination in written.items()),
    )
    operands = [_matrix(source, num_edges) for source in read.values()]
    shapes = [_matrix_shape(destination, num_edges) for destination in written.values()]
    call = FormulaCall(signature, num_edges, operands, indices.tensors(), shapes)
    found = dict(zip(written, _results(like, call), strict=True)) if written and num_edges else {}
    results: list[Tensor | None] = []
    for number, destination in enumerate(destinations):
        if destination is None:
            results.append(None)
        elif number not in found:
            results.append(like.new_zeros(destination.shape))
        else:
            result = found[number] if destination.has_rows else found[number].sum(0)
            results.append(result.resize_(destination.shape))  # Unlike `view`, this leaves it without a base.
    return results


def _results(like: Tensor, call: FormulaCall) -> list[Tensor]:
    if runs_numba(like):
        return cpu.evaluate(call)
    # A GPU's kernel adds with atomics, in any order.
    is_ordered = torch.are_deterministic_algorithms_enabled() and call.signature.added_to
    form = evaluate_in_torch if is_ordered else _evaluate_in_triton
    with torch._C._DisableAutocast():
        return form(like.new_empty(0), f"{id(call.signature.formula)} {call.signature[2:]}", call)


class _Indices:
    """A call's distinct indices."""

    def __init__(self, num_edges: int, device: torch.device) -> None:
        self._all: list[Tensor] = []
        self._num_edges = num_edges
        self._device = device
        self._of_sums: Tensor | None = None

    def number_of(self, index: Tensor | None) -> int | None:
        if index is None:
            return None
        if not any(index is other for other in self._all):
            self._all.append(index)
        return next(number for number, other in enumerate(self._all) if other is index)

    def of_result(self, destination: Destination) -> int | None:
        if destination.has_rows:
            return self.number_of(destination.index)
        if self._of_sums is None:
            self._of_sums = torch.arange(self._num_edges, device=self._device) // _EDGES_OF_A_SUM
        return self.number_of(self._of_sums)

    def tensors(self) -> list[Tensor]:
        return [index.long().contiguous() for index in self._all]


def _matrix(source: Source, num_edges: int) -> Tensor:
    tensor = source.tensor.detach()
    if not source.has_rows:
        return tensor.contiguous().view(1, -1).expand(num_edges, -1)
    matrix = tensor.reshape(len(tensor), math.prod(tensor.shape[1:]))
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def _matrix_shape(destination: Destination, num_edges: int) -> tuple[int, int]:
    if destination.has_rows:
        return destination.shape[0], math.prod(destination.shape[1:])
    return -(-num_edges // _EDGES_OF_A_SUM), math.prod(destination.shape)


def _example(like: Tensor, variant: str, call: FormulaCall) -> tuple[Tensor, str, FormulaCall]:
    """Its values are at least 1, so that a division by one of them is harmless."""
    generator = torch.Generator().manual_seed(0)
    size = _EXAMPLE_EDGES
    operands = [(1 + torch.rand(size, operand.size(1), generator=generator)).to(like) for operand in call.operands]
    indices = [torch.randint(size, (size,), generator=generator).to(like.device) for _ in call.indices]
    shapes = [(size, width) for _, width in call.shapes]
    return like, variant, replace(call, num_edges=size, operands=operands, indices=indices, shapes=shapes)


_evaluate_in_triton = Guard("formulas.evaluate", evaluate_in_torch, _example)
