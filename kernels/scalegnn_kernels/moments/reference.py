"""The columns' moments in plain torch, which the kernels must agree with."""

import torch
from torch import Tensor

from scalegnn_kernels.vectors import sum_dtype


def moments_in_torch(x: Tensor) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(x.to(sum_dtype(x.dtype)), dim=0, correction=0)
    return mean, variance * len(x)
