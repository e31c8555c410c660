"""Arithmetic on each edge's rows, with its gathers and its sums at the nodes, as one generated kernel.

`trace` turns torch calls into a `Formula`. The gradient of a formula is a formula, so a derivative is one kernel too.
"""

from scalegnn_kernels.formulas.formula import Formula, gradient_of
from scalegnn_kernels.formulas.function import DTYPES, LEAST_VALUES, FormulaInput, FormulaOutput, evaluate
from scalegnn_kernels.formulas.tracing import POWERS, trace

__all__ = [
    "DTYPES",
    "LEAST_VALUES",
    "POWERS",
    "Formula",
    "FormulaInput",
    "FormulaOutput",
    "evaluate",
    "gradient_of",
    "trace",
]
