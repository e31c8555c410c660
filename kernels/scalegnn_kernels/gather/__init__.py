"""Rows of a table that is too large for a device, which keeps some and reads the others from the host's memory."""

from scalegnn_kernels.gather.function import SplitRows

__all__ = ["SplitRows"]
