"""One evaluation of a formula, as each of its forms takes it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from scalegnn_kernels.buffers import empty
from scalegnn_kernels.formulas.formula import Formula


@dataclass(frozen=True)
class KernelKey:
    """What a kernel is generated for. A tensor has a row for each edge, or else the number of an index."""

    formula: Formula
    dtype: torch.dtype
    operands: tuple[tuple[int, int | None], ...]  # the number of each in the formula, and its index
    results: tuple[tuple[int, int | None], ...]

    @property
    def added_to(self) -> frozenset[int]:
        """The results that start as zeros. The stores of the others may overwrite."""
        return self.formula.overlapping | {result for result, index in self.results if index is not None}


class FormulaCall(NamedTuple):
    key: KernelKey
    num_edges: int
    operands: list[Tensor]  # matrices whose rows are contiguous
    indices: list[Tensor]  # contiguous int64
    shapes: list[tuple[int, int]]  # of the results

    def new_results(self, device: torch.device) -> list[Tensor]:
        results = []
        for (number, _), shape in zip(self.key.results, self.shapes, strict=True):
            result = empty(shape, self.key.dtype, device)
            has_gaps = len(self.key.formula.written[number]) < shape[1]
            results.append(result.zero_() if has_gaps or number in self.key.added_to else result)
        return results
