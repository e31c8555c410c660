"""Cutting a block out of a graph that may be far larger than memory.

On the CPU the chosen columns are a bitmap, with a count of the ones before each word. That tells whether a column is
chosen, and its new number, in a quarter of a byte for each node. Other devices use a `Cutter`.
"""

from scalegnn_kernels.cut.function import cut_block

__all__ = ["cut_block"]
