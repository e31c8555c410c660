"""Products of dense matrices, by torch or by a kernel, as the processor and the shapes suggest."""

from scalegnn_kernels.dense.function import linear, matmul, products_through

__all__ = ["linear", "matmul", "products_through"]
