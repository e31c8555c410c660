"""The sparse product in plain torch, which the kernels must agree with."""

import functools
import warnings

import torch
from torch import Tensor

from scalegnn_kernels.rows import row_indices
from scalegnn_kernels.vectors import (
    sum_dtype,
)

# The most elements that a plain-torch form gathers at once.
_GATHER_LIMIT = 2**24


def multiply_in_torch(
    dense: Tensor, indptr: Tensor, indices: Tensor, values: Tensor | None, rows: Tensor | None, live: Tensor | None
) -> Tensor:
    if rows is not None:
        return multiply_in_torch(dense, indptr, indices, values, None, live).index_select(0, rows)
    shape = (len(indptr) - 1, len(dense))
    nnz = len(indices)
    wide = dense.to(sum_dtype(dense.dtype))
    values = wide.new_ones(nnz) if values is None else values
    # cuSPARSE refuses more entries than places, and torch does not promise that it adds in a fixed order.
    if nnz > shape[0] * shape[1] or torch.are_deterministic_algorithms_enabled():
        return _add_by_index(wide, indptr, indices, values).to(dense.dtype)
    _use_up_sparse_warnings()
    with torch.autocast(dense.device.type, enabled=False):
        dtype = torch.int64 if nnz >= 2**31 else indices.dtype
        indptr, indices = indptr.to(dtype), indices.to(dtype)
        sparse = torch.sparse_csr_tensor(indptr, indices, values.contiguous(), shape, check_invariants=False)
        return (sparse @ wide.contiguous()).to(dense.dtype)


@functools.cache
def _use_up_sparse_warnings() -> None:
    """torch gives each once. A filter around each product would make Python repeat other warnings in every step."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse (CSR tensor support is in beta|invariant checks)")
        indptr = torch.zeros(1, dtype=torch.long, device="cpu")
        torch.sparse_csr_tensor(indptr, indptr[:0], indptr[:0], (0, 0), device="cpu", check_invariants=False)


def _add_by_index(dense: Tensor, indptr: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    out = dense.new_zeros(len(indptr) - 1, dense.shape[1])
    step = max(1, _GATHER_LIMIT // dense.shape[1])
    pieces = (vector.split(step) for vector in (row_indices(indptr, len(indices)), indices, values))
    for rows, columns, factors in zip(*pieces, strict=True):
        out.index_add_(0, rows, dense.index_select(0, columns) * factors[:, None])
    return out


def dots_in_torch(left: Tensor, right: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    out, step = left.new_empty(len(rows), dtype=sum_dtype(left.dtype)), max(1, _GATHER_LIMIT // max(1, left.shape[1]))
    for row, col, piece in zip(rows.split(step), columns.split(step), out.split(step), strict=True):
        torch.sum(left[row].to(out.dtype) * right[col].to(out.dtype), dim=1, out=piece)
    return out
