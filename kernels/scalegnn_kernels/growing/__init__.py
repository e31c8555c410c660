"""Adding drawn entries to a sample on a device: their sources are numbered as they first appear, and their gaps closed.

A sample's vectors are as long as the host can bound them, and -1 fills their ends. Only the device knows the counts.
"""

from scalegnn_kernels.growing.function import grow
from scalegnn_kernels.growing.reference import EdgesSoFar, Grown, NodesSoFar

__all__ = ["EdgesSoFar", "Grown", "NodesSoFar", "grow"]
