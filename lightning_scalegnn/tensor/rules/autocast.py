"""Autocast's dtypes, for the rules that compute an operation out of others.

A rule that calls the operation itself on the local rows needs none of this.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache

import torch
from torch import Tensor

Reduction = Callable[..., Tensor]  # takes a vector and `dim`


def reduced_dtype(reduction: Reduction, dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The dtype that `reduction` gives for such floats. CUDA's autocast widens a sum, and the CPU's does not."""
    if dtype.itemsize >= 4 or not torch.is_autocast_enabled(device.type):
        return dtype
    return _ask_torch(reduction, dtype, device)


@cache
def _ask_torch(reduction: Reduction, dtype: torch.dtype, device: torch.device) -> torch.dtype:
    return reduction(torch.empty(0, dtype=dtype, device=device), dim=0).dtype


def without_autocast() -> AbstractContextManager[object]:
    """For a call in place or with `out=`, which autocast leaves alone."""
    return torch._C._DisableAutocast()
