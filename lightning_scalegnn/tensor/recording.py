"""Between sharded tensors and the nodes that `lazy/` computes them by.

A rank may compute a tensor that the others leave waiting, as when it alone prints something. So wherever recording a
call leads to other collectives than running it at once, the choice must not ask whether a value has been computed.
"""

from typing import Any

import torch
from torch import Tensor

from lightning_scalegnn.comm.gradients import enter
from lightning_scalegnn.lazy import Node, graph, known, may_defer, ops
from lightning_scalegnn.tensor.sharded import ShardedTensor

_LEAST_FEATURES = 16


def is_plain_matrix(tensor: Any) -> bool:
    """Whether it is a sharded matrix of floats, which the fused ops take."""
    if not isinstance(tensor, ShardedTensor) or tensor.is_gradient or tensor.is_permuted or tensor.row_dim:
        return False
    shape = tensor.shape
    return len(shape) == 2 and shape[1] > 0 and tensor.dtype.is_floating_point


def has_features_last(tensor: Any) -> bool:
    """Whether it is a plain matrix, or has more dims, as `[B, N, F]` does, and can be flattened to a wide one."""
    if not isinstance(tensor, ShardedTensor) or tensor.is_gradient or tensor.is_permuted:
        return False
    shape = tensor.shape
    if tensor.row_dim == len(shape) - 1 or not tensor.dtype.is_floating_point:
        return False
    return shape[1] > 0 if len(shape) == 2 else shape[-1] >= _LEAST_FEATURES and 0 not in shape


def can_defer(tensor: Any) -> bool:
    return is_plain_matrix(tensor) and may_defer()


def source_of(tensor: ShardedTensor) -> Node:
    """The node through which a new one reads this tensor."""
    node = tensor.node
    if node is not None and node.value is None and node.depth < graph.MAX_DEPTH:
        return node
    local = tensor.to_local()
    return known(tensor.executor, local, tensor.row_dim) if node is None else node


def source_as(tensor: ShardedTensor, dtype: torch.dtype) -> Node:
    source = source_of(tensor)
    return source if source.dtype is dtype else Node(ops.CAST, dtype, (source,), dtype=dtype)


def snapshot(tensor: Tensor | None, input: ShardedTensor, dtype: torch.dtype) -> Any:
    """An ordinary tensor as a node's operand. It is copied, as the optimizer may change it first."""
    if tensor is None:
        return None
    tensor = enter(tensor, input.rows.grid)
    return tensor.clone() if tensor.dtype is dtype else tensor.to(dtype)


def can_overwrite(tensor: ShardedTensor, *others: object) -> bool:
    """Whether an in-place call on `tensor` and `others` is recorded, and then passed to `overwrite`."""
    if tensor.node is None:
        return False
    if tensor.node.is_untouched():
        return True
    # Other ranks may still have it untouched, and what they record near edges decides later collectives.
    is_near_edges = any(isinstance(each, ShardedTensor) and each.is_near_edges for each in (tensor, *others))
    return is_near_edges and tensor.rows.group.size > 1


def overwrite(tensor: ShardedTensor, node: Node) -> ShardedTensor:
    """Give the tensor the values of `node`. If nothing shares its memory, since it has none yet, no write is needed."""
    earlier = tensor.node
    assert earlier is not None
    if earlier.is_untouched():
        tensor.replace_node(node)
        return tensor
    tensor.copy_(ShardedTensor.recorded(node, tensor.rows, tensor.device))
    earlier.take_marks(node)
    return tensor
