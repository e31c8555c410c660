"""Linear algebra on a small matrix in each row, such as an atom's virial or an edge's rotation."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_scalegnn.tensor.fallback import on_whole_tensors
from lightning_scalegnn.tensor.redistribute import share
from lightning_scalegnn.tensor.rules.registry import first_sharded, require, rule, sharded, wrap_dim
from lightning_scalegnn.tensor.sharded import ShardedTensor


def _stack(input: Tensor, *others: object) -> ShardedTensor:
    """`input`, if its last two dims lie within a row and it is the call's only tensor."""
    input = sharded(input)
    require(input.row_dim < input.ndim - 2 and not any(isinstance(other, Tensor) for other in others))
    return input


@rule("det logdet matrix_exp slogdet tril tril_ triu triu_ linalg.det linalg.matrix_exp linalg.slogdet")
def of_each_matrix(func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    input = _stack(input, *args, *kwargs.values())
    return input.like(func(input.to_local(), *args, **kwargs))


def _unless_any_fails(lead: ShardedTensor, on_rows: Callable[[], Any], on_whole: Callable[[], Any]) -> Any:
    """A matrix that is singular on one rank must raise on all, with its place in the whole tensor. Collective."""
    try:
        out = on_rows()
    except torch.linalg.LinAlgError:
        out = None
    [has_failed] = lead.rows.group.all_reduce_ints([out is None], "max")
    return on_whole() if has_failed else lead.like(out)


@rule(
    "cholesky inverse matrix_power pinverse svd linalg.cholesky linalg.eigh linalg.eigvalsh linalg.inv "
    "linalg.matrix_power linalg.pinv linalg.qr linalg.svd linalg.svdvals"
)
def factorised(func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    stack = _stack(input, *args, *kwargs.values())
    require("mode" not in kwargs and "r" not in args)  # `qr` would then give a Q without rows.
    return _unless_any_fails(
        stack, lambda: func(stack.to_local(), *args, **kwargs), lambda: on_whole_tensors(func, stack, *args, **kwargs)
    )


@rule("linalg.solve")
def solve(func: Any, matrices: Tensor, sides: Tensor) -> Tensor:
    if sides.shape == matrices.shape[:-1]:
        return func(matrices, sides.unsqueeze(-1)).squeeze(-1)
    lead = _stack(first_sharded(matrices, sides))
    require(matrices.shape[:-2] == sides.shape[:-2])
    local = [share(tensor, lead.rows, lead.row_dim) for tensor in (matrices, sides)]
    return _unless_any_fails(lead, lambda: func(*local), lambda: on_whole_tensors(func, matrices, sides))


@rule("linalg.matrix_norm")
def matrix_norm(func: Any, input: Tensor, ord: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False) -> Tensor:
    require(ord == "fro" and len(dim) == 2)
    return torch.linalg.vector_norm(input, 2, dim, keepdim)


@rule("diag_embed")
def diag_embed(func: Any, input: ShardedTensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    require(all(wrap_dim(dim, input.ndim + 1) > input.row_dim for dim in (dim1, dim2)))
    return input.like(func(input.to_local(), offset, dim1, dim2))


@rule("diagonal")
def diagonal(func: Any, input: ShardedTensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    require(all(wrap_dim(dim, input.ndim) > input.row_dim for dim in (dim1, dim2)))
    twin = input.twin().diagonal(offset, dim1, dim2)
    return input.viewed(input.to_local().diagonal(offset, dim1, dim2), input.row_dim, twin)


@rule("linalg.diagonal")
def last_diagonal(func: Any, input: ShardedTensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    return input.diagonal(offset, dim1, dim2)
