"""Sparse attention: scores, softmax and weighted sum in one pass over a row's entries."""

from scalegnn_kernels.attention.function import Grads, Passes, attend, attend_backward, attend_by, row_deltas
from scalegnn_kernels.attention.reference import Attended, Operands, Settings, Upstream

__all__ = [
    "Attended",
    "Grads",
    "Operands",
    "Passes",
    "Settings",
    "Upstream",
    "attend",
    "attend_backward",
    "attend_by",
    "row_deltas",
]
