"""Where rows are trimmed, any other row-wise call on deferred work is deferred too, so that it needs no more rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from lightning_scalegnn.tensor import deferred
from lightning_scalegnn.tensor.rules import fusion, pointwise
from lightning_scalegnn.tensor.rules.registry import argument, functions
from lightning_scalegnn.tensor.sharded import DEFERRING_RULES, Rule, ShardedTensor, TorchFunction, writes_in_place

# From a call's first sharded operand and its arguments to the result's row dim, or `None` if it is not row-wise.
RowDim = Callable[[ShardedTensor, tuple[Any, ...], dict[str, Any]], int | None]

_PLAIN = (bool, int, float, str, type(None), torch.dtype)
_LARGEST_OPERAND = 1 << 16  # An ordinary one is copied.


def _row_map(func: TorchFunction, row_dim: RowDim, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    near = args[0] if args and isinstance(args[0], tuple | list) else args
    lead = next((arg for arg in near if isinstance(arg, ShardedTensor) and arg.expression is not None), None)
    if lead is None or not lead.rows.is_trimmed or not lead.is_floating_point():
        return None
    leaves, spec = tree_flatten((args, kwargs))
    if writes_in_place(func, kwargs) or not deferred.may_defer() or not all(_suits(leaf, lead) for leaf in leaves):
        return None
    if (dim := row_dim(lead, args, kwargs)) is None:
        return None
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, ShardedTensor)]
    sharded = [leaves[at] for at in places]
    kept = [
        None if at in places else leaf.clone() if isinstance(leaf, Tensor) else leaf for at, leaf in enumerate(leaves)
    ]
    kind = lead.device.type
    autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None

    def on_rows(*rows: Tensor) -> Tensor:
        given = dict(zip(places, rows, strict=True))
        args, kwargs = tree_unflatten([given.get(at, leaf) for at, leaf in enumerate(kept)], spec)
        if autocast is None:
            return func(*args, **kwargs)
        with torch.autocast(kind, autocast, cache_enabled=False):
            return func(*args, **kwargs)

    try:
        with torch.no_grad():
            example = on_rows(*(nothing := [_no_rows(tensor) for tensor in sharded]))
    except (RuntimeError, TypeError, ValueError, IndexError):
        return None  # The call's own rule will raise.
    if not isinstance(example, Tensor) or any(example is tensor for tensor in nothing):
        return None
    shape = [*example.shape[:dim], lead.rows.length, *example.shape[dim + 1 :]]
    expr = deferred.RowMap(lead.executor, [fusion.source_of(tensor) for tensor in sharded], on_rows, example, dim)
    return fusion.owning(ShardedTensor.deferred(expr, lead.rows, dim, shape, example.dtype, lead.device), expr)


def _suits(value: object, lead: ShardedTensor) -> bool:
    """Whether it has the rows of `lead`, or is the same for all of them."""
    if isinstance(value, ShardedTensor):
        is_alike = value.rows is lead.rows and (value.ndim, value.row_dim) == (lead.ndim, lead.row_dim)
        has_rows_first = value.row_dim == 0 or (
            value.expression is not None and value.expression.depth < deferred.MAX_DEPTH
        )
        return (
            is_alike and has_rows_first and not (value.is_permuted or value.is_gradient) and value.device == lead.device
        )
    if type(value) in (Tensor, torch.nn.Parameter):
        assert isinstance(value, Tensor)
        dim = value.ndim - lead.ndim + lead.row_dim
        is_broadcast = value.ndim <= lead.ndim and (dim < 0 or value.size(dim) == 1)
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


def _deferring(earlier: Rule | None, row_dim: RowDim) -> Rule:
    def rule(func: TorchFunction, *args: Any, **kwargs: Any) -> Tensor | None:
        if earlier is not None and (out := earlier(func, *args, **kwargs)) is not None:
            return out
        return _row_map(func, row_dim, args, kwargs)

    return rule


_OPERATORS = " ".join(f"__{form}{name}__" for name in ("add", "sub", "mul", "truediv", "pow") for form in ("", "r"))
_ROW_DIMS = {
    f"{pointwise.ARITHMETIC} {pointwise.ACTIVATIONS} {_OPERATORS} __neg__ clone": _each,
    "max min": _of_two,
    "to float double half bfloat16": _cast,
    "prelu": _prelu,
    "cat concat concatenate": _along(1, 0, 0),
    "stack": _along(1, 0, 1),
    "sum mean amax amin": _along(1, None, -1),
    "F.normalize": _along(2, 1, 0),
}
for _names, _row_dim in _ROW_DIMS.items():
    DEFERRING_RULES.update({func: _deferring(DEFERRING_RULES.get(func), _row_dim) for func in set(functions(_names))})
