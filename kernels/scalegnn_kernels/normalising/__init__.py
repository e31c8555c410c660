"""The values that a mean or GCN gives a block. GCN takes two passes: its degrees, and then its loops and its scaling.

Between the passes, ranks that share the block's rows add up their degrees. Nothing here has a gradient.
"""

from scalegnn_kernels.normalising.function import averaging, degrees, normalised, normalised_alone
from scalegnn_kernels.normalising.reference import Loops

__all__ = ["Loops", "averaging", "degrees", "normalised", "normalised_alone"]
