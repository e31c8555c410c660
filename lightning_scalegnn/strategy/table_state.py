"""This rank's rows of a table's weight and optimizer state, to and from what a checkpoint holds."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_scalegnn.layers.embedding import rows as split
from lightning_scalegnn.layers.embedding.rows import TableLayout
from lightning_scalegnn.layers.embedding.weight import TableWeight
from lightning_scalegnn.paging import Paged
from lightning_scalegnn.strategy.table_files import StoredRows
from lightning_scalegnn.tensor.sharded import ShardedTensor


def rows_of(parameter: Tensor) -> TableLayout | None:
    """The layout, if this is a rank's rows of a table. Optimizers outlive the run, so the parameter itself tells."""
    return getattr(parameter, "table_rows", None)


def is_table(parameter: Tensor) -> bool:
    return isinstance(parameter, TableWeight) or rows_of(parameter) is not None


def empty_rows(rows: TableLayout, row_shape: Any, dtype: torch.dtype) -> Tensor:
    shape, tier = (rows.size, *row_shape), rows.grid.tier
    return (
        torch.empty(shape, dtype=dtype, device=rows.grid.device)
        if tier is None
        else Paged(tier.empty(shape, dtype), tier)
    )


def fill(local: Tensor, rows: TableLayout, stored: Tensor | StoredRows) -> Tensor:
    (stored.read_into if isinstance(stored, StoredRows) else partial(split.copy_own, stored.to_dense()))(rows, local)
    return local


def with_sharded_state(optimizer: Any, state: dict[str, Any]) -> dict[str, Any]:
    """An optimizer's `state_dict`, where what it keeps for each row of a table is a sharded tensor."""
    return _mapped(optimizer, state, lambda p: p.shape, lambda value, rows: ShardedTensor(value.to_dense(), rows))


def with_own_state(optimizer: Any, state: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's state for an optimizer, with only this rank's rows of it."""

    def own(value: Any, rows: TableLayout) -> Tensor:
        return fill(empty_rows(rows, value.shape[1:], value.dtype), rows, value)

    return _mapped(optimizer, state, lambda p: (p.table_rows.length, *p.shape[1:]), own)


def _mapped(optimizer: Any, state: dict[str, Any], shape_of: Any, convert: Any) -> dict[str, Any]:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if not any(map(is_table, parameters)):
        return state
    numbers, by_number = [number for group in state["param_groups"] for number in group["params"]], dict(state["state"])
    for parameter, number in zip(parameters, numbers, strict=False):
        if (rows := rows_of(parameter)) is not None and number in by_number:
            by_number[number] = {
                key: convert(value, rows) if tuple(getattr(value, "shape", ())) == tuple(shape_of(parameter)) else value
                for key, value in by_number[number].items()
            }
    return state | {"state": by_number}
