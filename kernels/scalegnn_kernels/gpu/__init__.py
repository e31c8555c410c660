"""Triton kernels, and the guard that decides whether they run. Only the kernels' own modules import Triton."""
