"""Bias, norm, activation, dropout and residual in one pass over the rows, and one more for their gradients."""

from scalegnn_kernels.fused.function import row_pass

__all__ = ["row_pass"]
