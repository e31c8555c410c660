"""A call whose operands come from a replica's own batch and from one that all replicas evaluate together."""

from collections.abc import Iterator
from typing import Any, TypeVar

from torch import Tensor

from lightning_scalegnn.comm import collectives
from lightning_scalegnn.tensor.layout import Layout
from lightning_scalegnn.tensor.redistribute import shard
from lightning_scalegnn.tensor.sharded import ShardedTensor
from lightning_scalegnn.utils.brackets import no_model

T = TypeVar("T")


def narrowed(operands: T) -> T:
    """`operands`, all on one replica's ranks if any is. Each replica then has all rows of the others. Collective."""
    layouts = [tensor.rows for tensor in _batch_tensors(operands)]
    narrowest = min(layouts, key=lambda rows: rows.group.size, default=None)
    if narrowest is None or all(rows.group.size == narrowest.group.size for rows in layouts):
        return operands
    return _moved(operands, narrowest)


def _batch_tensors(value: object) -> Iterator[ShardedTensor]:
    """A table's own tensors lie on all ranks, and have other rules."""
    if isinstance(value, ShardedTensor):
        if value.rows.nodes.tensor_class is None:
            yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _batch_tensors(item)


@no_model
def _moved(value: Any, like: Layout) -> Any:
    if all(tensor.rows.group.size == like.group.size for tensor in _batch_tensors(value)):
        return value
    if isinstance(value, dict):
        return {name: _moved(item, like) for name, item in value.items()}
    if isinstance(value, list):
        return [_moved(item, like) for item in value]
    if isinstance(value, tuple):
        return tuple(_moved(item, like) for item in value)
    replicas = value.rows.group.size // like.group.size
    # Every replica sends its gradient back, and like any other it is to be their mean.
    local = collectives.linear_map(value.to_local(), Tensor.clone, lambda grad: grad / replicas)
    return shard(value.like(local), like.block_distributed(value.rows.length), value.row_dim)
