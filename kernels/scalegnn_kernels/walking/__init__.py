"""Random walks that depend only on a seed and each walk's number, so on no rank, thread or batch."""

from scalegnn_kernels.walking.function import walk, wander, windows

__all__ = ["walk", "wander", "windows"]
