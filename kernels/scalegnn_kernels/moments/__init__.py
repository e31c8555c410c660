"""The mean and the spread of each column, as batch norm needs them."""

from scalegnn_kernels.moments.function import column_moments

__all__ = ["column_moments"]
