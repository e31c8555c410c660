"""Indices that repeat one position along each row, as `index[:, None].repeat(1, F)` does for `scatter` and `gather`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_scalegnn.tensor.cache import CacheKey
from lightning_scalegnn.tensor.redistribute import is_vector, vector_of
from lightning_scalegnn.tensor.sharded import NoRule, ShardedTensor, outside_inference_mode

_POSITIONS = CacheKey[ShardedTensor]()


def is_column_of_ids(tensor: ShardedTensor) -> bool:
    return tensor.dtype == torch.long and tensor.shape.numel() == tensor.rows.length


def repeated(column: ShardedTensor, times: Sequence[int], shape: torch.Size, row_dim: int) -> ShardedTensor:
    """`column.repeat(times)`. A scatter reads only the column, so the copies are made once something else asks."""
    local = column.to_local().clone(memory_format=torch.contiguous_format)

    def copies() -> Tensor:
        with outside_inference_mode():
            return local.repeat(times)

    positions = ShardedTensor(local.view(-1), column.rows)
    positions.cache = column.current_cache()  # with its routes
    out = ShardedTensor.deferred(copies, column.rows, row_dim, shape, column.dtype, column.device)
    out.cache.put(_POSITIONS, positions)
    return out


def positions_along(index: Tensor, dim: int) -> Tensor:
    """The flat form of an index that varies along `dim` alone. Any other has no rule. Collective."""
    if index.ndim == 1:
        return index
    if is_vector(index, dim):
        return vector_of(index, dim)
    if index.numel() == 0 or (isinstance(index, ShardedTensor) and index.row_dim != dim):
        raise NoRule
    if not isinstance(index, ShardedTensor):
        is_repeated = _is_repeated(index, dim)
    elif (positions := index.recall(_POSITIONS)) is not None:
        return positions
    else:
        is_repeated = all(index.rows.group.all_reduce_ints([_is_repeated(index.to_local(), dim)], "min"))
    if not is_repeated:
        raise NoRule
    return vector_of(index, dim)


def _is_repeated(index: Tensor, dim: int) -> bool:
    first = index[tuple(slice(None) if each == dim else slice(1) for each in range(index.ndim))]
    return bool((index == first).all())
