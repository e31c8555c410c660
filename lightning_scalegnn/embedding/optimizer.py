"""What an optimizer needs where each rank has other rows of a table: its state, clipping and the overflow flag."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_scalegnn.comm import Group
from lightning_scalegnn.embedding.checkpoint import read_whole
from lightning_scalegnn.embedding.rows import TableLayout, copy_own
from lightning_scalegnn.embedding.stepping import parameters_of
from lightning_scalegnn.embedding.stored import StoredRows
from lightning_scalegnn.embedding.weight import TableWeight
from lightning_scalegnn.ops.executor import Executor
from lightning_scalegnn.tensor import ShardedTensor
from lightning_scalegnn.tensor.redistribute import share


def is_table(parameter: Tensor) -> bool:
    return isinstance(parameter, TableWeight)


def empty_rows(rows: TableLayout, row_shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return rows.executor.empty((rows.size, *row_shape), dtype)


def fill(local: Tensor, rows: TableLayout, stored: Tensor | StoredRows) -> Tensor:
    if isinstance(stored, StoredRows):
        stored.read_into(rows, local)
    elif isinstance(stored, ShardedTensor):  # from a `state_dict` that was kept in memory
        local.copy_(share(stored.detach(), rows, 0))
    else:
        copy_own(stored.to_dense(), rows, local)
    return local


def with_own_state(optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's state for an optimizer, sharded where it has a row for each of a sharded table's."""
    weights = parameters_of(optimizer)
    if any(map(is_table, weights)):
        numbers = [number for group in state["param_groups"] for number in group["params"]]
        by_number = dict(state["state"])
        for weight, number in zip(weights, numbers, strict=False):
            if isinstance(weight, TableWeight) and number in by_number:
                by_number[number] = {name: _sharded_like(weight, value) for name, value in by_number[number].items()}
        state = state | {"state": by_number}
    return read_whole(state)


def _sharded_like(weight: TableWeight, value: Any) -> object:
    shape, rows = tuple(getattr(value, "shape", ())), weight.table.rows
    has_rows = shape[:1] == weight.shape[:1] if isinstance(value, StoredRows) else shape == weight.shape
    if not has_rows:
        return value
    return ShardedTensor(fill(empty_rows(rows, shape[1:], value.dtype), rows, value), rows)


@torch.no_grad()
def shard_state(optimizer: Optimizer, weight: TableWeight) -> None:
    """What the optimizer made for the weight while that was whole, as Adagrad does."""
    state = optimizer.state.get(weight, {})
    state.update({name: _sharded_like(weight, value) for name, value in state.items()})


@torch.no_grad()
def clip_by_norm(everyone: Group, optimizer: Optimizer, limit: float) -> Tensor:
    """Returns the 2-norm before clipping. Each row counts once, on the rank that has it."""
    replicated, own_rows = _with_gradients(optimizer)
    parameters = replicated + own_rows
    if not parameters:
        return torch.zeros(())
    zero = torch.zeros((), device=parameters[0].device)
    square = sum((Executor.squared_norm(_values(p)) for p in replicated), zero)
    square = square + everyone.all_reduce(sum((Executor.squared_norm(_values(p)) for p in own_rows), zero))
    factor = (limit / (square.sqrt() + 1e-6)).clamp(max=1.0)
    for parameter in parameters:
        _values(parameter).mul_(factor)
    return square.sqrt()


@torch.no_grad()
def clip_by_value(optimizer: Optimizer, limit: float) -> None:
    replicated, own_rows = _with_gradients(optimizer)
    for parameter in replicated + own_rows:
        _values(parameter).clamp_(-limit, limit)


@torch.no_grad()
def share_overflow(everyone: Group, optimizer: Optimizer) -> None:
    """A gradient scaler looks at this rank's gradients, and all ranks must skip a step together."""
    replicated, own_rows = _with_gradients(optimizer)
    overflows = any(not bool(_values(parameter).isfinite().all()) for parameter in own_rows)
    if everyone.all_reduce_ints([overflows], "max")[0]:
        for parameter in (parameter for parameter in replicated + own_rows if parameter.numel()):
            if parameter.grad.is_sparse:
                first = torch.zeros((1, 1), dtype=torch.long, device=parameter.device)
                row = Executor.plain(parameter[:1]).clone()
                parameter.grad = torch.sparse_coo_tensor(first, row, parameter.shape)
            _values(parameter).fill_(torch.inf)


def _with_gradients(optimizer: Optimizer) -> tuple[list[Any], list[Any]]:
    """The parameters that every rank holds, and this rank's rows of tables."""
    parameters = parameters_of(optimizer)
    replicated = [p for p in parameters if not is_table(p) and p.grad is not None]
    own_rows = [p.table.local for p in parameters if isinstance(p, TableWeight) and p.table.local.grad is not None]
    return replicated, own_rows


def _values(parameter: Any) -> Tensor:
    """Of its gradient, each row once. Writing to them changes it."""
    if not parameter.grad.is_sparse:
        return parameter.grad
    parameter.grad = parameter.grad.coalesce()
    return parameter.grad.values()
