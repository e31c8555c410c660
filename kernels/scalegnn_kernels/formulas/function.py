"""A formula on tensors: the layout of its arguments, and the choice of a form."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from scalegnn_kernels.formulas import cpu
from scalegnn_kernels.formulas.call import FormulaCall, KernelKey
from scalegnn_kernels.formulas.formula import Formula
from scalegnn_kernels.formulas.reference import evaluate_in_torch
from scalegnn_kernels.gpu.guard import Guard
from scalegnn_kernels.jit import runs_numba

DTYPES = (torch.float32, torch.float64)
LEAST_VALUES = 1 << 18  # in a formula's widest tensor. Fewer would not repay compiling it.
_EDGES_OF_A_SUM = 256  # A weight's gradient is summed in two levels, since a long running sum would lose digits.
_EXAMPLE_EDGES = 5


class FormulaInput(NamedTuple):
    """An operand. An edge reads its own row, the one that `rows` has for it, or unless it `has_rows` all of it."""

    tensor: Tensor
    rows: Tensor | None = None
    has_rows: bool = True


class FormulaOutput(NamedTuple):
    """A result, to which an edge adds as it would read from a `FormulaInput`."""

    shape: Sequence[int]
    rows: Tensor | None = None
    has_rows: bool = True


def evaluate(
    formula: Formula, num_edges: int, inputs: Sequence[FormulaInput | None], outputs: Sequence[FormulaOutput | None]
) -> list[Tensor | None]:
    """The results, with no gradient. All operands have one of `DTYPES`. The indices are not checked."""
    like = next(input.tensor for input in inputs if input is not None).detach()
    indices = _Indices(num_edges, like.device)
    read = {number: input for number, input in enumerate(inputs) if input and number in formula.operands}
    written = {number: each for number, each in enumerate(outputs) if each and number in formula.written}
    key = KernelKey(
        formula,
        like.dtype,
        tuple((number, indices.number_of(input.rows)) for number, input in read.items()),
        tuple((number, indices.of_result(output)) for number, output in written.items()),
    )
    operands = [_matrix(input, num_edges) for input in read.values()]
    shapes = [_matrix_shape(output, num_edges) for output in written.values()]
    call = FormulaCall(key, num_edges, operands, indices.tensors(), shapes)
    found = dict(zip(written, _results(like, call), strict=True)) if written and num_edges else {}
    results: list[Tensor | None] = []
    for number, output in enumerate(outputs):
        if output is None:
            results.append(None)
        elif number not in found:
            results.append(like.new_zeros(output.shape))
        else:
            result = found[number] if output.has_rows else found[number].sum(0)
            results.append(result.resize_(output.shape))  # Unlike `view`, this leaves it without a base.
    return results


def _results(like: Tensor, call: FormulaCall) -> list[Tensor]:
    if runs_numba(like):
        return cpu.evaluate(call)
    # A GPU's kernel adds with atomics, in any order.
    is_ordered = torch.are_deterministic_algorithms_enabled() and call.key.added_to
    form = evaluate_in_torch if is_ordered else _evaluate_in_triton
    with torch._C._DisableAutocast():
        return form(like.new_empty(0), str(hash(call.key)), call)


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

    def of_result(self, output: FormulaOutput) -> int | None:
        if output.has_rows:
            return self.number_of(output.rows)
        if self._of_sums is None:
            self._of_sums = torch.arange(self._num_edges, device=self._device) // _EDGES_OF_A_SUM
        return self.number_of(self._of_sums)

    def tensors(self) -> list[Tensor]:
        return [index.long().contiguous() for index in self._all]


def _matrix(input: FormulaInput, num_edges: int) -> Tensor:
    tensor = input.tensor.detach()
    if not input.has_rows:
        return tensor.contiguous().view(1, -1).expand(num_edges, -1)
    matrix = tensor.reshape(len(tensor), math.prod(tensor.shape[1:]))
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def _matrix_shape(output: FormulaOutput, num_edges: int) -> tuple[int, int]:
    if output.has_rows:
        return output.shape[0], math.prod(output.shape[1:])
    return -(-num_edges // _EDGES_OF_A_SUM), math.prod(output.shape)


def _example(like: Tensor, variant: str, call: FormulaCall) -> tuple[Tensor, str, FormulaCall]:
    """Its values are at least 1, so that a division by one of them is harmless."""
    generator = torch.Generator().manual_seed(0)
    size = _EXAMPLE_EDGES
    operands = [(1 + torch.rand(size, operand.size(1), generator=generator)).to(like) for operand in call.operands]
    indices = [torch.randint(size, (size,), generator=generator).to(like.device) for _ in call.indices]
    shapes = [(size, width) for _, width in call.shapes]
    return like, variant, call._replace(num_edges=size, operands=operands, indices=indices, shapes=shapes)


_evaluate_in_triton = Guard("formulas.evaluate", evaluate_in_torch, _example)
