"""The largest of each row's neighbours, and the sums from which its gradient is made. Neither has a gradient."""

from scalegnn_kernels.maxima.function import matched_sums, row_maxima

__all__ = ["matched_sums", "row_maxima"]
