"""Arithmetic on each edge's rows, with its gathers and its sums at the nodes, as one generated kernel.

`trace` turns torch calls into a `Formula`. The gradient of a formula is a formula, so each derivative is one kernel too.
"""

from scalegnn_kernels.formulas.formula import Formula, gradient_of
from scalegnn_kernels.formulas.function import DTYPES, Destination, Source, evaluate
from scalegnn_kernels.formulas.tracing import trace

__all__ = ["DTYPES", "Destination", "Formula", "Source", "evaluate", "gradient_of", "trace"]
