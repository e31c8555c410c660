"""What an optimizer needs where each rank has other rows of a table: its state, clipping and the overflow flag."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_scalegnn.comm import Group, sum_dtype
from lightning_scalegnn.embedding.rows import TableLayout, copy_own
from lightning_scalegnn.embedding.stored import StoredRows
from lightning_scalegnn.embedding.weight import TableWeight
from lightning_scalegnn.paging import Paged, loaded
from lightning_scalegnn.tensor import ShardedTensor


def rows_of(parameter: Tensor) -> TableLayout | None:
    """The layout, if this is a rank's rows of a table. Optimizers outlive the run, so the parameter itself tells."""
    return getattr(parameter, "table_rows", None)


def is_table(parameter: Tensor) -> bool:
    return isinstance(parameter, TableWeight) or rows_of(parameter) is not None


def empty_rows(rows: TableLayout, row_shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    shape, offloader = (rows.size, *row_shape), rows.grid.offloader
    if offloader is None:
        return torch.empty(shape, dtype=dtype, device=rows.grid.device)
    return Paged(offloader.empty(shape, dtype), offloader)


def fill(local: Tensor, rows: TableLayout, stored: Tensor | StoredRows) -> Tensor:
    if isinstance(stored, StoredRows):
        stored.read_into(rows, local)
    else:
        copy_own(stored.to_dense(), rows, local)
    return local


def with_sharded_state(optimizer: Optimizer, state: dict[str, Any]) -> dict[str, object]:
    """An optimizer's `state_dict`, where what it keeps for each row of a table is a sharded tensor."""
    return _mapped(optimizer, state, lambda value, rows: ShardedTensor(value.to_dense(), rows), is_whole=False)


def with_own_state(optimizer: Optimizer, state: dict[str, object]) -> dict[str, object]:
    """A checkpoint's state for an optimizer, with only this rank's rows of it."""

    def own(value: Tensor | StoredRows, rows: TableLayout) -> Tensor:
        return fill(empty_rows(rows, value.shape[1:], value.dtype), rows, value)

    return _mapped(optimizer, state, own, is_whole=True)


def _mapped(
    optimizer: Optimizer, state: dict[str, Any], convert: Callable[[Tensor, TableLayout], Tensor], is_whole: bool
) -> dict[str, object]:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if not any(map(is_table, parameters)):
        return state
    numbers, by_number = [number for group in state["param_groups"] for number in group["params"]], dict(state["state"])
    for parameter, number in zip(parameters, numbers, strict=False):
        if (rows := rows_of(parameter)) is not None and number in by_number:
            shape = (rows.length if is_whole else len(parameter), *parameter.shape[1:])
            by_number[number] = {
                key: convert(value, rows) if tuple(getattr(value, "shape", ())) == shape else value
                for key, value in by_number[number].items()
            }
    return state | {"state": by_number}


@torch.no_grad()
def clip_by_norm(everyone: Group, optimizer: Optimizer, limit: float) -> None:
    """Each row counts once, on the rank that has it."""
    parameters = _with_gradients(optimizer)
    if not parameters:
        return
    zero = torch.zeros((), device=parameters[0].device)
    replicated = sum((_square(_values(p)) for p in parameters if not is_table(p)), zero)
    sharded = sum((_square(_values(p)) for p in parameters if is_table(p)), zero)
    factor = (limit / ((replicated + everyone.all_reduce(sharded)).sqrt() + 1e-6)).clamp(max=1.0)
    for parameter in parameters:
        _values(parameter).mul_(factor)


@torch.no_grad()
def clip_by_value(optimizer: Optimizer, limit: float) -> None:
    for parameter in _with_gradients(optimizer):
        _values(parameter).clamp_(-limit, limit)


@torch.no_grad()
def share_overflow(everyone: Group, optimizer: Optimizer) -> None:
    """A gradient scaler looks at this rank's gradients, and all ranks must skip a step together."""
    parameters = _with_gradients(optimizer)
    overflows = any(not bool(_values(parameter).isfinite().all()) for parameter in filter(is_table, parameters))
    if everyone.all_reduce_ints([overflows], "max")[0]:
        for parameter in (parameter for parameter in parameters if parameter.numel()):
            if parameter.grad.is_sparse:
                first = torch.zeros((1, 1), dtype=torch.long, device=parameter.device)
                parameter.grad = torch.sparse_coo_tensor(first, loaded(parameter[:1]).clone(), parameter.shape)
            _values(parameter).fill_(torch.inf)


def _with_gradients(optimizer: Optimizer) -> list[Any]:
    return [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]


def _values(parameter: Any) -> Tensor:
    """Of its gradient, each row once. Writing to them changes it."""
    if not parameter.grad.is_sparse:
        return parameter.grad
    parameter.grad = parameter.grad.coalesce()
    return parameter.grad.values()


def _square(grad: Tensor) -> Tensor:
    if isinstance(grad, Paged):
        return loaded(grad.square().sum(dtype=sum_dtype(grad.dtype)))
    return torch.linalg.vector_norm(grad, dtype=sum_dtype(grad.dtype)).square()
