"""An activation's gradient as a formula. Torch takes a dozen passes over the rows to differentiate that again."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from scalegnn_kernels.autograd import Function, used_gradients
from scalegnn_kernels.formulas.formula import CACHED, Formula, gradient_of
from scalegnn_kernels.formulas.function import DTYPES, LEAST_VALUES, FormulaInput, FormulaOutput, evaluate
from scalegnn_kernels.formulas.tracing import trace

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {"silu": torch.nn.functional.silu, "sigmoid": torch.sigmoid}
_LANES = 64  # Any width would do, and one spares compiling others.


def suits(activation: str | None, x: Tensor, grad: Tensor) -> bool:
    return activation in ACTIVATIONS and x.dtype == grad.dtype and x.dtype in DTYPES and x.numel() >= LEAST_VALUES


def activation_gradient(activation: str | None, x: Tensor, grad: Tensor) -> Tensor:
    """That of the activation's input `x`, a matrix. It is differentiable any number of times."""
    width = _LANES if x.numel() % _LANES == 0 else x.size(1)
    return _OnRows.apply(_gradient_formula(activation, width), width, [True], x, grad)[0]


@lru_cache(CACHED)
def _gradient_formula(activation: str | None, width: int) -> Formula:
    formula = trace(ACTIVATIONS[activation], [(1, width)])
    assert formula is not None
    return gradient_of(formula, (True,), (True,))


class _OnRows(Function):
    """A formula on rows of `width` elements. All operands and results have one shape."""

    @staticmethod
    def forward(ctx: Any, formula: Formula, width: int, wanted: Sequence[bool], *operands: Tensor | None) -> Any:
        ctx.set_materialize_grads(False)
        ctx.formula = formula
        ctx.width = width
        ctx.save_for_backward(*operands)
        shape = next(operand.shape for operand in operands if operand is not None)
        rows = shape.numel() // width
        inputs = [None if operand is None else FormulaInput(operand.reshape(rows, width)) for operand in operands]
        results = evaluate(formula, rows, inputs, [FormulaOutput((rows, width)) if each else None for each in wanted])
        return tuple(None if result is None else result.resize_(shape) for result in results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        operands = ctx.saved_tensors
        given = tuple(grad is not None for grad in grads)
        if not any(given):
            return (None,) * len(ctx.needs_input_grad)
        needed = tuple(used_gradients(ctx, operands))
        return (
            None,
            None,
            None,
            *_OnRows.apply(gradient_of(ctx.formula, needed, given), ctx.width, needed, *operands, *grads),
        )
