"""The maximum over neighbours in plain torch, which the kernels must agree with."""

import math

import torch
from torch import Tensor

from scalegnn_kernels.rows import row_indices
from scalegnn_kernels.vectors import sum_dtype

_GATHER_LIMIT = 2**24  # the most elements that the plain-torch forms gather at once


def _pieces(indptr: Tensor, indices: Tensor, width: int) -> list[tuple[Tensor, Tensor]]:
    step = max(1, _GATHER_LIMIT // width)
    return list(zip(row_indices(indptr, len(indices)).split(step), indices.split(step), strict=True))


def maxima_in_torch(dense: Tensor, indptr: Tensor, indices: Tensor) -> Tensor:
    out = dense.new_full((len(indptr) - 1, dense.size(1)), -math.inf)
    for rows, columns in _pieces(indptr, indices, dense.size(1)):
        out.scatter_reduce_(0, rows[:, None].expand(-1, dense.size(1)), dense.index_select(0, columns), "amax")
    return out


def matched_in_torch(
    of_rows: Tensor, of_columns: Tensor, values: Tensor | None, indptr: Tensor, indices: Tensor
) -> Tensor:
    out = torch.zeros_like(of_rows, dtype=sum_dtype(of_rows.dtype))
    for rows, columns in _pieces(indptr, indices, out.size(1)):
        matches = (of_rows.index_select(0, rows) == of_columns.index_select(0, columns)).to(out.dtype)
        out.index_add_(0, rows, matches if values is None else matches * values.index_select(0, columns))
    return out
