"""The cut of a block in plain torch, which the kernels must agree with."""

import torch
from torch import Tensor

from scalegnn_kernels.selecting import row_entries


def count_in_torch(indptr: Tensor, indices: Tensor, rows: Tensor, table: Tensor, base: int) -> Tensor:
    scanned, entries = row_entries(indptr, rows)
    return torch.searchsorted((table[indices[entries]] >= base).nonzero().squeeze(1), scanned)


def write_in_torch(
    indptr: Tensor, indices: Tensor, rows: Tensor, table: Tensor, base: int, ends: Tensor, nnz: int
) -> tuple[Tensor, Tensor]:
    _, entries = row_entries(indptr, rows)
    columns = table[indices[entries]] - base
    return columns[columns >= 0], entries[columns >= 0]
