"""Reading and counting several masks at some nodes in one pass. A node has a byte, with a bit for each mask."""

from scalegnn_kernels.masks.function import TakenMasks, packed, take_masks

__all__ = ["TakenMasks", "packed", "take_masks"]
