"""A keyed permutation of `range(size)` that needs no table.

A Feistel network permutes the numbers of just enough bits, and is applied again until the result is below `size`
(cycle walking). Stored graphs depend on the exact outputs.
"""

from scalegnn_kernels.permutation.function import permute, permute_array, permute_run

__all__ = ["permute", "permute_array", "permute_run"]
