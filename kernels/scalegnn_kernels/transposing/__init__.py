"""The transposes of a sample's first rows, for all its hops at once and without a sort.

A *corner* of a pattern is its first entries, which name only so many of the first columns.
"""

from scalegnn_kernels.transposing.function import Corners, CornersAsked

__all__ = ["Corners", "CornersAsked"]
