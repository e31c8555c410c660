"""Attributes that are not dense tensors: sparse tensors, frames, arrays and lists."""

from enum import Enum, auto
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.typing import SparseTensor

from scalegnn_kernels.rows import row_indices
from scalegnn_kernels.selecting import row_entries


class Sparse:
    """A sparse tensor at rest. It is no `Tensor`, so that nothing takes it for a dense one."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape, self.ndim = tensor, tensor.shape, tensor.ndim
        self.layout: torch.layout | AddOnLayout = tensor.layout

    @property
    def has_rows(self) -> bool:
        """Whether any of its rows make a tensor of the same layout, which blocks and batches of matrices do not."""
        if self.tensor.layout in (torch.sparse_csr, torch.sparse_csc):
            return self.ndim == 2 + self.tensor.dense_dim()
        return self.tensor.is_sparse and self.tensor.sparse_dim() > 0

    @cached_property
    def coo(self) -> Tensor:
        return self.tensor.to_sparse_coo().coalesce()

    @cached_property
    def _bounds(self) -> Tensor:
        return torch.searchsorted(self.coo.indices()[0].contiguous(), torch.arange(self.shape[0] + 1, device="cpu"))

    def take(self, rows: Tensor) -> Tensor:
        bounds, entries = row_entries(self._bounds, rows.long())
        indices, values = self.coo.indices()[:, entries], self.coo.values()[entries]
        indices[0] = row_indices(bounds, len(entries))
        shape = len(rows), *self.shape[1:]
        taken = torch.sparse_coo_tensor(indices, values, shape, check_invariants=False, is_coalesced=True)
        return taken if self.tensor.is_sparse else taken.to_sparse(layout=self.tensor.layout)


class AddOnLayout(Enum):
    """In place of one of torch's layouts, for a `torch_sparse.SparseTensor`."""

    WITH_VALUES = auto()
    WITHOUT_VALUES = auto()


class AddOnSparse(Sparse):
    """A `torch_sparse.SparseTensor` at rest. Its `tensor` has the entries in their order, repeated ones too."""

    def __init__(self, matrix: SparseTensor) -> None:
        row, col, value = matrix.coo()
        entries = torch.ones(len(col), device="cpu") if value is None else value.detach().cpu()
        indices = torch.stack([row.cpu(), col.cpu()])
        super().__init__(torch.sparse_coo_tensor(indices, entries, matrix.sizes(), check_invariants=False))
        self.edge_index = indices.flip(0)
        self.entries = entries
        self.layout = AddOnLayout.WITHOUT_VALUES if value is None else AddOnLayout.WITH_VALUES


def is_frame(value: object) -> bool:
    """PyTorch Frame's `TensorFrame`, or anything else that holds tensors by row and is indexed by a tensor of rows."""
    is_named_so = any(kind.__name__ == "TensorFrame" for kind in type(value).__mro__)
    needed = ("__len__", "__getitem__") if is_named_so else ("__len__", "__getitem__", "num_rows", "to")
    return all(hasattr(value, name) for name in needed)


def is_ids(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.int32, torch.int64) and value.layout == torch.strided


def length_of(value: Any, dim: int = 0) -> int | None:
    """`None` for what a sample cannot take rows of."""
    if isinstance(value, Tensor | np.ndarray):
        return value.shape[dim] if value.ndim else None
    if isinstance(value, Sparse):
        return value.shape[0] if value.has_rows else None
    return len(value) if isinstance(value, list | tuple) or is_frame(value) else None


def rows_of(value: Any, rows: Tensor, dim: int) -> Any:
    """A copy of some rows of anything but a dense tensor."""
    if isinstance(value, Sparse):
        return value.take(rows)
    if isinstance(value, np.ndarray):
        return value.take(rows.numpy(), dim)
    return value[rows.long()] if is_frame(value) else [value[row] for row in rows.tolist()]
