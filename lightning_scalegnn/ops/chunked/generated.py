"""A pass whose function is a formula. One generated kernel then serves all edges, with no chunks and no copies."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from torch import Tensor

from lightning_scalegnn.ops.chunked.chunks import Access, Ends
from lightning_scalegnn.ops.chunked.derivatives import Groups, Tensors
from scalegnn_kernels import formulas


class Generated(NamedTuple):
    """The form of a pass that a kernel runs.

    Attributes:
        target: Each edge's, if the pass reads or writes targets.
        shapes: For each result, or `None` if that is not wanted.
        groups: What the gradients of this formula, and of its gradients, were found to depend on.
    """

    formula: formulas.Formula
    num_edges: int
    target: Tensor | None
    shapes: Sequence[Sequence[int] | None]
    groups: dict[Hashable, Groups]

    def gradient(self, needed: Sequence[bool], inputs: Tensors, grads: Tensors) -> "Generated":
        formula = formulas.gradient_of(self.formula, tuple(needed), tuple(grad is not None for grad in grads))
        pairs = zip(inputs, needed, strict=True)
        shapes = [tensor.shape if tensor is not None and is_needed else None for tensor, is_needed in pairs]
        return self._replace(formula=formula, shapes=shapes)

    def run(self, operands: Tensors, reads: Sequence[Access | Ends], writes: Sequence[Access | Ends]) -> Tensors:
        sources = [
            None if operand is None else formulas.FormulaInput(operand, self._index(access), access is not Access.ALL)
            for operand, access in zip(operands, reads, strict=True)
        ]
        destinations = [
            None if shape is None else formulas.FormulaOutput(shape, self._index(access), access is not Access.ALL)
            for shape, access in zip(self.shapes, writes, strict=True)
        ]
        return formulas.evaluate(self.formula, self.num_edges, sources, destinations)

    def _index(self, access: Access | Ends) -> Tensor | None:
        if isinstance(access, Ends):
            return access.index
        return self.target if access is Access.TARGETS else None
