"""Sparse attention: scores, softmax and weighted sum in one pass over a row's entries."""

from scalegnn_kernels.attention.function import attend, attend_backward, differentiate_again, row_deltas
from scalegnn_kernels.attention.reference import Attended, Operands, Settings, Upstream

__all__ = [
    "Attended",
    "Operands",
    "Settings",
    "Upstream",
    "attend",
    "attend_backward",
    "differentiate_again",
    "row_deltas",
]
