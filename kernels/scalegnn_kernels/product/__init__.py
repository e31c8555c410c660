"""The product of a sparse and a dense matrix, with its gradients.

One thread sums each row, in a fixed order, so the result does not depend on the number of threads.
"""

from scalegnn_kernels.product.function import add_product, entry_dots, spmm

__all__ = ["add_product", "entry_dots", "spmm"]
