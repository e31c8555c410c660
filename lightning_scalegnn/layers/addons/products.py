"""`pyg-lib`'s products with a weight for each group of rows, and its sort."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_scalegnn.layers.addons.pointers import index_of
from lightning_scalegnn.tensor import ShardedTensor, TorchFunction, share
from lightning_scalegnn.tensor.rules.registry import require, sharded
from lightning_scalegnn.tensor.sorting import LARGEST_SPAN, sorting_order


def _segment_matmul(func: TorchFunction, input: Tensor, ptr: Tensor, other: Tensor) -> Tensor:
    input = sharded(input).operand()
    require(input.ndim == 2 and input.row_dim == 0 and other.ndim == 3 and ptr.shape == (len(other) + 1,))
    require(len(other) > 0 and other.dtype == input.dtype and not isinstance(other, ShardedTensor))
    rows = input.rows
    plain = rows.executor.plain
    segments = plain(share(index_of(ptr, rows, len(input)), rows, 0))
    order = segments.argsort(stable=True)
    parts = plain(input.to_local()).index_select(0, order).split(segments.bincount(minlength=len(other)).tolist())
    products = [part @ weight for part, weight in zip(parts, share(other, rows, None), strict=True)]
    return input.like(torch.cat(products).to(input.dtype).index_select(0, order.argsort()))


def _grouped_matmul(func: TorchFunction | None, input: Sequence[Tensor], other: Sequence[Tensor]) -> list[Tensor]:
    return [(left @ right).to(left.dtype) for left, right in zip(input, other, strict=True)]


def _in_place_of_grouped_matmul(plain: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
    """`pyg-lib` wraps the operator in an `autograd.Function` that sets its results' `requires_grad` itself."""

    def grouped_matmul(inputs: list[Tensor], others: list[Tensor], biases: list[Tensor] | None) -> list[Tensor]:
        if not any(isinstance(each, ShardedTensor) for each in (*inputs, *others)):
            return plain(inputs, others, biases)
        products = _grouped_matmul(None, inputs, others)
        return products if biases is None else [each + bias for each, bias in zip(products, biases, strict=True)]

    return grouped_matmul


def is_sortable(values: object) -> bool:
    """Collective."""
    if not isinstance(values, ShardedTensor) or values.ndim != 1 or values.dtype not in (torch.long, torch.int):
        return False
    return len(values) == 0 or int(values.max()) - int(values.min()) < LARGEST_SPAN


def index_sort(func: TorchFunction | None, indices: Any, max: int | None = None) -> tuple[Tensor, Tensor]:
    require(is_sortable(indices))
    order = sorting_order(indices)
    return indices[order], order


def in_place_of_index_sort(plain: Callable[..., tuple[Tensor, Tensor]]) -> Callable[..., tuple[Tensor, Tensor]]:
    """For a function that may call torch's `sort` in place of the operator."""

    def sort(inputs: Tensor, max_value: int | None) -> tuple[Tensor, Tensor]:
        return index_sort(None, inputs) if is_sortable(inputs) else plain(inputs, max_value)

    return sort


OPERATORS = {
    "pyg::segment_matmul": _segment_matmul,
    "pyg::grouped_matmul": _grouped_matmul,
    "pyg::index_sort": index_sort,
}
FUNCTIONS = {
    "pyg_lib.ops:grouped_matmul": _in_place_of_grouped_matmul,
    "pyg_lib.ops:index_sort": in_place_of_index_sort,
}
