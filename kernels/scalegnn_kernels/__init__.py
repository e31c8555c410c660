"""Sparse products, block cutting and counter-based randomness on plain tensors of one device.

The CPU runs Numba kernels; any other device runs the same operations in plain torch.
"""

from scalegnn_kernels.csr import Csr
from scalegnn_kernels.cut import cut_block
from scalegnn_kernels.hashing import mix
from scalegnn_kernels.permutation import permute
from scalegnn_kernels.product import spmm
from scalegnn_kernels.randomness import dropout, uniform

__all__ = ["Csr", "cut_block", "dropout", "mix", "permute", "spmm", "uniform"]
