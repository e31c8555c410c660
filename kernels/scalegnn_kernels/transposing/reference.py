"""The transposes of corners in plain torch, which the kernels must agree with."""

import numpy as np
import torch
from torch import Tensor

from scalegnn_kernels import sorting


def transpose_in_torch(indptr: Tensor, indices: Tensor, corners: np.ndarray, dtype: torch.dtype) -> list[Tensor]:
    """For each corner's entries and columns, in turn: its transpose's `indptr`, `indices` and `Pattern.order`."""
    out = []
    for nnz, num_cols in corners.tolist():
        bounds, rows, order = sorting.transpose(indptr.clamp(max=nnz), indices[:nnz], num_cols)
        out += [bounds, rows.to(dtype), order.to(dtype)]
    return out
