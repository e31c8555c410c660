"""Other row-wise calls on deferred work are deferred too, where rows are trimmed or edges are computed in chunks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from lightning_scalegnn.tensor import deferred
from lightning_scalegnn.tensor.cache import TensorCache
from lightning_scalegnn.tensor.redistribute import shard
from lightning_scalegnn.tensor.rules import fusion, pointwise
from lightning_scalegnn.tensor.rules.registry import argument, with_in_place
from lightning_scalegnn.tensor.sharded import ShardedTensor, TorchFunction, owning, writes_in_place

# From a call's first sharded operand and its arguments to the result's row dim, or `None` if it is not row-wise.
RowDim = Callable[[ShardedTensor, tuple[Any, ...], dict[str, Any]], int | None]

_PLAIN = (bool, int, float, str, type(None), torch.dtype)
_LARGEST_OPERAND = 1 << 22  # An ordinary one is copied.


def _row_map(row_dim: RowDim, func: TorchFunction, /, *args: Any, **kwargs: Any) -> Tensor | None:
    near = args[0] if args and isinstance(args[0], tuple | list) else args
    lead = next((arg for arg in near if _is_waiting(arg)), None)
    if lead is None or not (lead.rows.is_trimmed or lead.is_near_edges):
        return None
    in_place, earlier = writes_in_place(func, kwargs), lead.expression
    assert earlier is not None
    # As in `fusion.defers`, a write to a tensor without memory is just a new expression.
    if not deferred.may_defer() or (
        in_place and not (lead is args[0] and lead.is_near_edges and earlier.is_untouched())
    ):
        return None
    (leaves, spec), takes_weights = tree_flatten((args, kwargs)), row_dim in _WITH_WEIGHTS
    if lead.is_near_edges and not takes_weights:
        leaves = [shard(leaf, lead.rows, lead.row_dim) if _has_rows_of(lead, leaf) else leaf for leaf in leaves]
        args, kwargs = tree_unflatten(leaves, spec)
    if not all(_suits(leaf, lead, takes_weights) for leaf in leaves):
        return None
    if (dim := row_dim(lead, args, kwargs)) is None:
        return None
    tensors = {at: leaf for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
    sharded = {at: tensor for at, tensor in tensors.items() if isinstance(tensor, ShardedTensor)}
    ordinary = {at: tensor for at, tensor in tensors.items() if at not in sharded}
    places, kept = [*sharded, *ordinary], [None if at in tensors else leaf for at, leaf in enumerate(leaves)]
    kind = lead.device.type
    autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None

    def on_rows(*operands: Tensor) -> Tensor:
        given = dict(zip(places, (operands[0].clone(), *operands[1:]) if in_place else operands, strict=True))
        args, kwargs = tree_unflatten([given.get(at, leaf) for at, leaf in enumerate(kept)], spec)
        if autocast is None:
            return func(*args, **kwargs)
        with torch.autocast(kind, autocast, cache_enabled=False):
            return func(*args, **kwargs)

    try:
        with torch.no_grad():
            example = on_rows(*(nothing := [_no_rows(tensor) for tensor in sharded.values()]), *ordinary.values())
    except (RuntimeError, TypeError, ValueError, IndexError):
        return None  # The call's own rule will raise.
    if not isinstance(example, Tensor) or any(example is tensor for tensor in nothing):
        return None
    shape = [*example.shape[:dim], lead.rows.length, *example.shape[dim + 1 :]]
    sources = [fusion.source_of(tensor) for tensor in sharded.values()]
    weights = [fusion.snapshot(tensor, lead, tensor.dtype) for tensor in ordinary.values()]
    expr = deferred.RowMap(lead.executor, sources, on_rows, example, dim, weights)
    is_of_columns = dim < example.ndim - 1 and example.size(-1) == sum(tensor.size(-1) for tensor in nothing)
    expr.joins_columns = row_dim is _joined and is_of_columns and {t.dtype for t in nothing} == {example.dtype}
    if in_place:
        earlier.owner, lead.cache = lambda: None, TensorCache()
        return owning(lead, expr)
    return owning(ShardedTensor.deferred(expr, lead.rows, dim, shape, example.dtype, lead.device), expr)


def _is_waiting(value: object) -> bool:
    return isinstance(value, ShardedTensor) and value.expression is not None and value.is_floating_point()


def _has_rows_of(lead: ShardedTensor, value: object) -> bool:
    """Such as PyG's `degree`, which is an ordinary tensor."""
    if not isinstance(value, Tensor) or type(value) not in (Tensor, torch.nn.Parameter, ShardedTensor):
        return False
    dim, is_alike = lead.row_dim, (value.ndim, value.layout, value.device) == (lead.ndim, lead.layout, lead.device)
    return is_alike and getattr(value, "row_dim", dim) == dim and 1 < value.size(dim) == lead.rows.length


def _suits(value: object, lead: ShardedTensor, takes_weights: bool) -> bool:
    """Whether it has the rows of `lead`, or is the same for all of them."""
    if isinstance(value, ShardedTensor):
        is_alike = value.rows is lead.rows and (value.ndim, value.row_dim) == (lead.ndim, lead.row_dim)
        return is_alike and not (value.is_permuted or value.is_gradient) and value.device == lead.device
    if type(value) in (Tensor, torch.nn.Parameter):
        assert isinstance(value, Tensor)
        dim = value.ndim - lead.ndim + lead.row_dim
        is_broadcast = takes_weights or (value.ndim <= lead.ndim and (dim < 0 or value.size(dim) == 1))
        return is_broadcast and value.layout == torch.strided and value.numel() <= _LARGEST_OPERAND
    return isinstance(value, _PLAIN)


def _no_rows(tensor: ShardedTensor) -> Tensor:
    shape = [0 if dim == tensor.row_dim else size for dim, size in enumerate(tensor.shape)]
    return torch.empty(shape, dtype=tensor.dtype, device=tensor.device)


def _each(lead: ShardedTensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
    return lead.row_dim


def _of_two(lead: ShardedTensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
    return lead.row_dim if len(args) == 2 and isinstance(args[1], Tensor) else None


def _cast(lead: ShardedTensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
    return lead.row_dim if all(isinstance(value, torch.dtype) for value in (*args[1:], *kwargs.values())) else None


def _prelu(lead: ShardedTensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
    return 0 if (lead.ndim, lead.row_dim) == (2, 0) and lead is args[0] else None


def _matmul(lead: ShardedTensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
    if len(args) != 2 or not isinstance(args[0], ShardedTensor) or not isinstance(args[1], Tensor):
        return None
    within = lead.ndim - lead.row_dim - 1  # the dims after the rows'
    is_row_wise = within > 1 if isinstance(args[1], ShardedTensor) else within > 0 and args[1].ndim <= 2
    return lead.row_dim if is_row_wise else None


def _norm(lead: ShardedTensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
    shape, others = argument(args, kwargs, 1, "normalized_shape"), (*args[1:], *kwargs.values())
    is_within_rows = isinstance(shape, tuple | list) and len(shape) < lead.ndim - lead.row_dim
    return lead.row_dim if is_within_rows and not any(isinstance(other, ShardedTensor) for other in others) else None


def _of_three(lead: ShardedTensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
    return lead.row_dim if len(args) == 3 else None


def _along(position: int, default: int | None, change: int) -> RowDim:
    """For a call along another dim than the rows'. `change` is the dims that it adds, or unless `keepdim` drops."""

    def row_dim(lead: ShardedTensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
        dim, ndim = argument(args, kwargs, position, "dim", default), lead.ndim + max(change, 0)
        if type(dim) is not int or not -ndim <= dim < ndim:
            return None
        if isinstance(args[0], tuple | list) and not all(isinstance(tensor, ShardedTensor) for tensor in args[0]):
            return None
        if change > 0:
            return lead.row_dim + (dim % ndim <= lead.row_dim)
        is_dropped = change < 0 and not argument(args, kwargs, position + 1, "keepdim", False)
        return None if dim % ndim == lead.row_dim else lead.row_dim - (is_dropped and dim % ndim < lead.row_dim)

    return row_dim


_joined, _WITH_WEIGHTS = _along(1, 0, 0), (_matmul, _norm)
_OPERATORS = " ".join(
    f"__{form}{name}__" for name in ("add", "sub", "mul", "truediv", "pow") for form in ("", "r", "i")
)
_ROW_DIMS = {
    f"{with_in_place(pointwise.ARITHMETIC + pointwise.ACTIVATIONS)} {_OPERATORS} __neg__ clone": _each,
    "__ge__ __gt__ __le__ __lt__ ge gt le lt masked_fill": _each,
    "max min": _of_two,
    "where": _of_three,
    "__matmul__ bmm matmul mm": _matmul,
    "F.layer_norm F.rms_norm": _norm,
    "log_softmax softmax": _along(1, None, 0),
    "torch.norm Tensor.norm linalg.norm linalg.vector_norm": _along(2, None, -1),
    "to float double half bfloat16": _cast,
    "prelu": _prelu,
    "cat concat concatenate": _joined,
    "stack": _along(1, 0, 1),
    "sum mean amax amin": _along(1, None, -1),
    "F.normalize": _along(2, 1, 0),
}
for _names, _row_dim in _ROW_DIMS.items():
    fusion.defer_also(_names)(partial(_row_map, _row_dim))
