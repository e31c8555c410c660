"""The sparse product in plain torch, which the kernels must agree with."""

import warnings

import torch
from torch import Tensor

from scalegnn_kernels.rows import row_indices
from scalegnn_kernels.vectors import (
    sum_dtype,
)

# The most elements that the plain-torch gradient of the values gathers at once.
_GATHER_LIMIT = 2**24


def multiply_in_torch(
    dense: Tensor, indptr: Tensor, indices: Tensor, values: Tensor | None, rows: Tensor | None, live: Tensor | None
) -> Tensor:
    if rows is not None:
        return multiply_in_torch(dense, indptr, indices, values, None, live).index_select(0, rows)
    shape, nnz, wide = (len(indptr) - 1, len(dense)), len(indices), dense.to(sum_dtype(dense.dtype))
    values = wide.new_ones(nnz) if values is None else values
    with torch.autocast(dense.device.type, enabled=False), warnings.catch_warnings():
        if nnz > shape[0] * shape[1]:  # duplicates; cuSPARSE refuses so many
            coordinates = (row_indices(indptr, nnz), indices.long())
            return (wide.new_zeros(shape).index_put_(coordinates, values, accumulate=True) @ wide).to(dense.dtype)
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        dtype = torch.int64 if nnz >= 2**31 else indices.dtype
        indptr, indices = indptr.to(dtype), indices.to(dtype)
        sparse = torch.sparse_csr_tensor(indptr, indices, values.contiguous(), shape, check_invariants=False)
        return (sparse @ wide.contiguous()).to(dense.dtype)


def dots_in_torch(left: Tensor, right: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    out, step = left.new_empty(len(rows), dtype=sum_dtype(left.dtype)), max(1, _GATHER_LIMIT // max(1, left.shape[1]))
    for row, col, piece in zip(rows.split(step), columns.split(step), out.split(step), strict=True):
        torch.sum(left[row].to(out.dtype) * right[col].to(out.dtype), dim=1, out=piece)
    return out
