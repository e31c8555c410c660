"""The parts of the small arguments on which each kernel is checked. They leave torch's generators alone."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

# Empty rows, short ones, and a hub that several programs share.
ROW_LENGTHS = (0, 3, 1, 1700, 0, 70, 2)
COLUMNS = 301
DENSE_ROWS = 37
# The same for the kernels that take a tile, and so can be told to split short rows: in chunks of 16.
SHORT_LENGTHS = (0, 3, 1, 93, 0, 11, 2, 16)
SHORT_COLUMNS = 23


def pattern(rng: np.random.Generator, indices: Tensor) -> tuple[Tensor, Tensor]:
    indptr = torch.tensor([0, *np.cumsum(ROW_LENGTHS)], device=indices.device)
    return indptr, like(rng.integers(0, COLUMNS, sum(ROW_LENGTHS)), indices)


def short_pattern(rng: np.random.Generator, indices: Tensor) -> tuple[Tensor, Tensor]:
    indptr = torch.tensor([0, *np.cumsum(SHORT_LENGTHS)], device=indices.device)
    return indptr, like(rng.integers(0, SHORT_COLUMNS, sum(SHORT_LENGTHS)), indices)


def normal(rng: np.random.Generator, model: Tensor, length: int) -> Tensor:
    return like(rng.standard_normal((length, *model.shape[1:])), model)


def like(data: Any, model: Tensor) -> Tensor:
    return torch.tensor(data, dtype=model.dtype, device=model.device)
