"""Turns a parameter into a sharded table's weight and back, while it stays the same Python object."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from lightning_scalegnn.embedding.table import EmbeddingTable
from lightning_scalegnn.embedding.weight import TableWeight


def make_sharded(weight: Tensor, table: EmbeddingTable) -> TableWeight:
    """`weight` keeps its hooks and the user's attributes. Its own values are freed."""
    if isinstance(weight, TableWeight):
        make_ordinary(weight, None)
    if not weight.is_meta:
        weight.data, weight.grad = weight.new_empty(0, *weight.shape[1:]), None
    hooks = list((weight._backward_hooks or {}).values())
    late_hooks = list((weight._post_accumulate_grad_hooks or {}).values())
    other = TableWeight(table)
    vars(other).update(vars(weight) | vars(other))
    _swap(weight, other)
    sharded = cast(TableWeight, weight)
    sharded.emptied = other
    for hook in hooks:
        sharded.register_hook(hook)
    for hook in late_hooks:
        sharded.register_post_accumulate_grad_hook(hook)
    return sharded


def emptied(weight: TableWeight) -> Tensor:
    """The parameter that it was, without values. A copy of a sharded weight never was one."""
    if weight.emptied is not None:
        return weight.emptied
    return nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype, device="meta"))


def make_ordinary(weight: TableWeight, values: Tensor | None) -> None:
    """Without `values`, it is left empty, or on `meta` if it came from there."""
    requires_grad = weight.requires_grad
    _swap(weight, emptied(weight))
    weight.requires_grad_(requires_grad)
    if values is not None:
        take_values(weight, values)


def take_values(parameter: Any, values: Tensor) -> None:
    """As `.data =`, which cannot cross between all kinds of device."""
    other = nn.Parameter(values, parameter.requires_grad)
    vars(other).update(vars(parameter) | vars(other))
    _swap(parameter, other)
    # The Python object lists its hooks, and assigning them hands them to the tensor that it now stands for.
    parameter._backward_hooks = parameter._backward_hooks
    parameter._post_accumulate_grad_hooks = parameter._post_accumulate_grad_hooks


def _swap(first: Tensor, second: Tensor) -> None:
    """As `torch.utils.swap_tensors`, which refuses a tensor that a weak reference or a kept graph refers to."""
    torch._C._swap_tensor_impl(first, second)
    first.__class__, second.__class__ = second.__class__, first.__class__
    first.__dict__, second.__dict__ = second.__dict__, first.__dict__
