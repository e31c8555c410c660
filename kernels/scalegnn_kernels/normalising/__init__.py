"""GCN's preparation of a block in two passes: its degrees, and then its loops and its scaling together.

Between the passes, ranks that share the block's rows add up their degrees. Nothing here has a gradient.
"""

from scalegnn_kernels.normalising.function import degrees, normalised
from scalegnn_kernels.normalising.reference import Loops

__all__ = ["Loops", "degrees", "normalised"]
