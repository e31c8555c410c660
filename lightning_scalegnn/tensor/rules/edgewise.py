"""Defers scatters of deferred gathers, and the views and other calls that messages are made of."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import scalegnn_kernels as kernels
from lightning_scalegnn.comm.collectives import linear_map
from lightning_scalegnn.tensor import deferred
from lightning_scalegnn.tensor.cache import TensorCache
from lightning_scalegnn.tensor.deferred import Expr, RowMap
from lightning_scalegnn.tensor.edgewise import Scatter, View, has_gradient
from lightning_scalegnn.tensor.gathering import ends_of
from lightning_scalegnn.tensor.redistribute import is_vector
from lightning_scalegnn.tensor.rules.fusion import defer_also
from lightning_scalegnn.tensor.sharded import ShardedTensor, TorchFunction, is_in_place, owning
from lightning_scalegnn.utils.memory import shares_memory

_ALL = slice(None)


def _waiting(tensor: object) -> Expr | None:
    """The expression of a tensor that is part of a message, or of its reduction."""
    if not isinstance(tensor, ShardedTensor) or (expr := tensor.expression) is None or not tensor.is_near_edges:
        return None
    is_usable = tensor.row_dim == 0 and tensor.is_floating_point() and tensor.shape.numel() > 0
    return expr if is_usable and expr.depth < deferred.MAX_DEPTH and deferred.may_defer() else None


def _view(input: ShardedTensor, expr: Expr, twin: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    view = View(input.executor, expr, function, twin.shape[1:])
    out = ShardedTensor.deferred(view, input.rows, 0, twin.shape, input.dtype, input.device, twin.stride())
    out.mirrors = input.mirrors
    return owning(out, view)


@defer_also("expand flatten reshape squeeze unflatten unsqueeze view")
def reshape(func: TorchFunction, input: Any = None, *args: Any, **kwargs: Any) -> Tensor | None:
    if (expr := _waiting(input)) is None:
        return None
    twin, expands = func(source := input.twin(), *args, **kwargs), func is Tensor.expand
    if (
        twin is source
        or not shares_memory(twin, source)
        or (twin.dtype, twin.shape[:1]) != (input.dtype, input.shape[:1])
    ):
        return None
    if expands and twin.ndim != input.ndim:
        return None
    method, shape = Tensor.expand if expands else Tensor.reshape, twin.shape[1:]
    return _view(input, expr, twin, lambda rows: method(rows, (len(rows), *shape)))


@defer_also("__getitem__")
def columns(func: TorchFunction, input: Any, key: Any) -> Tensor | None:
    if type(key) is not tuple or not key or (expr := _waiting(input)) is None:
        return None
    bounds = [
        bound for item in key for bound in ((item.start, item.stop, item.step) if type(item) is slice else [item])
    ]
    if not all(type(bound) is int or bound is None or bound is Ellipsis for bound in bounds):
        return None
    used = sum(item is not None and item is not Ellipsis for item in key)
    if key[0] != _ALL and not (key[0] is Ellipsis and used < input.ndim):
        return None
    return _view(input, expr, input.twin()[key], lambda rows: rows[key])


@defer_also("detach")
def detach(func: TorchFunction, input: Any) -> Tensor | None:
    return None if (expr := _waiting(input)) is None else _view(input, expr, input.twin(), Tensor.detach)


@defer_also("requires_grad")
def requires_grad(func: TorchFunction, input: Any) -> bool | None:
    return None if (expr := _waiting(input)) is None else has_gradient(expr)


@defer_also("F.dropout")
def dropout(func: TorchFunction, input: Any, p: float, training: bool, inplace: bool) -> Tensor | None:
    """Of a tensor that is no matrix."""
    if (expr := _waiting(input)) is None or inplace or not (training and 0 < p <= 1):
        return None
    seed, keys = input.rows.grid.run.random.next_seed(), input.rows.keys.to(input.device)
    example = torch.empty((0, *input.shape[1:]), dtype=input.dtype, device="meta")
    dropped = RowMap(input.executor, [expr, keys], partial(_dropped, p, seed), example, 0)
    return owning(ShardedTensor.deferred(dropped, input.rows, 0, input.shape, input.dtype, input.device), dropped)


def _dropped(p: float, seed: int, rows: Tensor, keys: Tensor) -> Tensor:
    def masked(rows: Tensor) -> Tensor:
        return kernels.dropout(rows.reshape(len(rows), rows.shape[1:].numel()), p, seed, keys).view(rows.shape)

    return linear_map(rows, masked, masked)


class _Zeros:
    """As a tensor's `pending`, it shows that nothing has seen or changed its values."""

    def __init__(self, shape: tuple[int, ...], like: Tensor) -> None:
        self._shape, self._dtype, self._device = shape, like.dtype, like.device

    def __call__(self) -> Tensor:
        with torch.inference_mode(False):
            return torch.zeros(self._shape, dtype=self._dtype, device=self._device)


@defer_also("new_zeros")
def zeros(func: TorchFunction, input: Any, *size: Any, **options: Any) -> Tensor | None:
    """What PyG scatters into."""
    size = tuple(size[0]) if len(size) == 1 and isinstance(size[0], tuple | list) else size
    if options or _waiting(input) is None or size[1:] != input.shape[1:] or not size or size[0] == len(input):
        return None
    nodes = input.rows.nodes
    if (rows := next((rows for rows in (nodes, *nodes.siblings) if rows.length == size[0]), None)) is None:
        return None
    shape = rows.length, *input.shape[1:]
    return ShardedTensor.deferred(_Zeros((rows.size, *shape[1:]), input), rows, 0, shape, input.dtype, input.device)


@defer_also("index_add index_add_ scatter_add scatter_add_ scatter_reduce scatter_reduce_")
def scatter(func: TorchFunction, out: Any = None, *args: Any, **options: Any) -> Tensor | None:
    if not isinstance(getattr(out, "pending", None), _Zeros) or len(args) < 3:
        return None
    dim, index, source, *how = args
    how += [options.pop("reduce")] if "reduce" in options else []
    if (how, options) not in (([], {}), (["amax"], {"include_self": False}), (["amin"], {"include_self": False})):
        return None
    if bool(how) != ("reduce" in func.__name__) or (expr := _waiting(source)) is None or expr.in_chunks is None:
        return None
    if (
        not isinstance(index, ShardedTensor)
        or index.rows is not source.rows
        or index.row_dim
        or index.dtype != torch.long
    ):
        return None
    shape = source.shape[:1] if "index" in func.__name__ else source.shape
    if dim not in (0, -source.ndim) or index.shape != shape or not is_vector(index, 0) or out.rows is source.rows:
        return None
    if (out.shape[1:], out.dtype, out.device) != (source.shape[1:], source.dtype, source.device):
        return None
    if (ends := ends_of(out.rows, index)) is None:
        return None
    reduced = Scatter(out.executor, expr, ends, how[0] if how else "sum")
    if not is_in_place(func):
        return owning(ShardedTensor.deferred(reduced, out.rows, 0, out.shape, out.dtype, out.device), reduced)
    out.cache = TensorCache()
    return owning(out, reduced)
