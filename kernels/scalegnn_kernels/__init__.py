"""Sparse and dense products, attention, fused row passes, block cutting and counter-based randomness on one device.

The CPU runs Numba kernels and a GPU runs Triton ones. Plain torch is their reference, and serves everywhere else.
"""

from scalegnn_kernels import attention
from scalegnn_kernels.activations import ACTIVATIONS
from scalegnn_kernels.buffers import empty, release_buffers
from scalegnn_kernels.clustering import cluster_rows
from scalegnn_kernels.csr import Csr
from scalegnn_kernels.cut import cut_block
from scalegnn_kernels.dense import linear, matmul
from scalegnn_kernels.fused import row_pass
from scalegnn_kernels.hashing import mix
from scalegnn_kernels.moments import column_moments
from scalegnn_kernels.permutation import permute
from scalegnn_kernels.product import add_product, entry_dots, spmm
from scalegnn_kernels.randomness import dropout, uniform

__all__ = [
    "ACTIVATIONS",
    "Csr",
    "add_product",
    "attention",
    "cluster_rows",
    "column_moments",
    "cut_block",
    "dropout",
    "empty",
    "entry_dots",
    "linear",
    "matmul",
    "mix",
    "permute",
    "release_buffers",
    "row_pass",
    "spmm",
    "uniform",
]
