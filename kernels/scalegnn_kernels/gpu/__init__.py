"""What the Triton kernels share, and the guard that decides whether they run.

`gpu.product` is `product/gpu.py`, and so on. Each is imported at first use, since it imports Triton.
"""

import importlib
from types import ModuleType

OPERATIONS = (
    "attention",
    "cut",
    "formulas",
    "fused",
    "gather",
    "growing",
    "masks",
    "maxima",
    "moments",
    "neighbours",
    "normalising",
    "permutation",
    "product",
    "randomness",
    "transposing",
    "walking",
)


def __getattr__(operation: str) -> ModuleType:
    if operation not in OPERATIONS:
        raise AttributeError(f"No operation named {operation!r} has a Triton form.")
    return importlib.import_module(f"scalegnn_kernels.{operation}.gpu")
