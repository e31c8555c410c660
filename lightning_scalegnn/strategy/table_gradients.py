"""What Lightning decides from all gradients, where each rank has other rows of a table's."""

from typing import Any

import torch
from torch import Tensor

from lightning_scalegnn.comm.group import Group, sum_dtype
from lightning_scalegnn.paging import Paged, loaded
from lightning_scalegnn.strategy.table_state import is_table


@torch.no_grad()
def clip_by_norm(everyone: Group, optimizer: Any, limit: float) -> None:
    """Each row counts once, on the rank that has it."""
    parameters = _with_gradients(optimizer)
    if not parameters:
        return
    squares = [torch.zeros((), device=parameters[0].device)] * 2
    for parameter in parameters:
        squares[is_table(parameter)] = squares[is_table(parameter)] + _square(_values(parameter))
    factor = (limit / ((squares[False] + everyone.all_reduce(squares[True])).sqrt() + 1e-6)).clamp(max=1.0)
    for parameter in parameters:
        _values(parameter).mul_(factor)


@torch.no_grad()
def clip_by_value(optimizer: Any, limit: float) -> None:
    for parameter in _with_gradients(optimizer):
        _values(parameter).clamp_(-limit, limit)


@torch.no_grad()
def share_overflow(everyone: Group, optimizer: Any) -> None:
    """A gradient scaler looks at this rank's gradients, and all ranks must skip a step together."""
    parameters = _with_gradients(optimizer)
    overflows = any(not bool(_values(parameter).isfinite().all()) for parameter in filter(is_table, parameters))
    if everyone.all_reduce_ints([overflows], "max")[0]:
        for parameter in (parameter for parameter in parameters if parameter.numel()):
            if parameter.grad.is_sparse:
                first = torch.zeros((1, 1), dtype=torch.long, device=parameter.device)
                parameter.grad = torch.sparse_coo_tensor(first, loaded(parameter[:1]).clone(), parameter.shape)
            _values(parameter).fill_(torch.inf)


def _with_gradients(optimizer: Any) -> list[Any]:
    return [
        parameter for group in optimizer.param_groups for parameter in group["params"] if parameter.grad is not None
    ]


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
