"""Defers scatters of deferred gathers, and the views and other calls that messages are made of."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import scalegnn_kernels as kernels
from lightning_scalegnn.comm.collectives import linear_map
from lightning_scalegnn.paging import Paged
from lightning_scalegnn.tensor import deferred
from lightning_scalegnn.tensor.cache import TensorCache
from lightning_scalegnn.tensor.deferred import Expr, RowMap
from lightning_scalegnn.tensor.edgewise import Scatter, View, has_gradient, with_length
from lightning_scalegnn.tensor.gathering import ends_of, has_large_hub
from lightning_scalegnn.tensor.redistribute import is_vector, on_rows
from lightning_scalegnn.tensor.rules import fusion
from lightning_scalegnn.tensor.rules.fusion import defer_also
from lightning_scalegnn.tensor.sharded import ShardedTensor, TorchFunction, is_in_place, owning
from lightning_scalegnn.utils.memory import shares_memory

_ALL = slice(None)


def _waiting(tensor: object) -> Expr | None:
    """The expression of a tensor that is part of a message, or of its reduction."""
    if not isinstance(tensor, ShardedTensor) or (expr := tensor.expression) is None or not tensor.is_near_edges:
        return None
    is_usable = tensor.is_floating_point() and tensor.shape.numel() > 0
    return expr if is_usable and expr.depth < deferred.MAX_DEPTH and deferred.may_defer() else None


def _view(input: ShardedTensor, expr: Expr, twin: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    view = View(input.executor, expr, function, twin.shape)
    out = ShardedTensor.deferred(view, input.rows, input.row_dim, twin.shape, input.dtype, input.device, twin.stride())
    out.mirrors = input.mirrors
    return owning(out, view)


@defer_also("expand flatten reshape squeeze unflatten unsqueeze view")
def reshape(func: TorchFunction, input: Any = None, *args: Any, **kwargs: Any) -> Tensor | None:
    if (expr := _waiting(input)) is None:
        return None
    twin, expands = func(source := input.twin(), *args, **kwargs), func is Tensor.expand
    kept = input.row_dim + 1  # the dims up to the rows'
    is_view = twin is not source and shares_memory(twin, source) and twin.dtype == input.dtype
    if not is_view or twin.shape[:kept] != input.shape[:kept] or (expands and twin.ndim != input.ndim):
        return None
    method, shape = Tensor.expand if expands else Tensor.reshape, twin.shape[kept:]
    return _view(input, expr, twin, lambda rows: method(rows, (*rows.shape[:kept], *shape)))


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
    kept = input.row_dim + 1
    if key[:kept] != (_ALL,) * kept and not (key[0] is Ellipsis and used <= input.ndim - kept):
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
    dim = input.row_dim
    example = torch.empty(with_length(input.shape, dim, 0), dtype=input.dtype, device="meta")
    return _result(RowMap(input.executor, [expr, keys], partial(_dropped, p, seed, dim), example, dim), input)


def _dropped(p: float, seed: int, dim: int, rows: Tensor, keys: Tensor) -> Tensor:
    def masked(rows: Tensor) -> Tensor:
        return kernels.dropout(rows.reshape(len(rows), rows.shape[1:].numel()), p, seed, keys).view(rows.shape)

    return on_rows(lambda rows: linear_map(rows, masked, masked), rows, dim)


@defer_also("F.linear")
def linear(func: TorchFunction, input: Any = None, *args: Any, **kwargs: Any) -> Tensor | None:
    """Of a tensor that is no matrix."""
    if _waiting(input) is None or input.ndim < max(3, input.row_dim + 2):
        return None
    return None if (expr := fusion.linear("linear", input, *args, **kwargs)) is None else _result(expr, input)


def _result(expr: Expr, like: ShardedTensor) -> ShardedTensor:
    shape = with_length(expr.shape, expr.row_dim, like.rows.length)
    return owning(
        ShardedTensor.deferred(expr, like.rows, expr.row_dim, shape, expr.dtype or like.dtype, like.device), expr
    )


class _Zeros:
    """As a tensor's `pending`, it shows that nothing has seen or changed its values."""

    def __init__(self, shape: tuple[int, ...], like: ShardedTensor) -> None:
        self._shape, self._dtype, self._device = shape, like.dtype, like.device
        self._offloader = like.rows.grid.offloader if like.device == like.rows.grid.device else None

    def __call__(self) -> Tensor:
        with torch.inference_mode(False):
            if self._offloader is None:
                return torch.zeros(self._shape, dtype=self._dtype, device=self._device)
            # Or each view would be paged by itself, and lose its link to the base.
            return Paged(self._offloader.empty(self._shape, self._dtype), self._offloader).zero_()


@defer_also("new_zeros")
def zeros(func: TorchFunction, input: Any, *size: Any, **options: Any) -> Tensor | None:
    """What PyG scatters into."""
    size = tuple(size[0]) if len(size) == 1 and isinstance(size[0], tuple | list) else size
    if options or _waiting(input) is None:
        return None
    nodes, dim = input.rows.nodes, input.row_dim
    for rows in (nodes, *nodes.siblings):
        if rows.length != input.rows.length and size == (shape := with_length(input.shape, dim, rows.length)):
            zeros = _Zeros(with_length(shape, dim, rows.size), input)
            return ShardedTensor.deferred(zeros, rows, dim, shape, input.dtype, input.device)
    return None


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
    if not _fits(out, dim, index, source, is_flat="index" in func.__name__):
        return None
    if (ends := ends_of(out.rows, index)) is None or has_large_hub(index, ends, expr):
        return None
    reduced = Scatter(out.executor, expr, ends, how[0] if how else "sum")
    if not is_in_place(func):
        return _result(reduced, out)
    out.cache = TensorCache()
    return owning(out, reduced)


def _fits(out: ShardedTensor, dim: int, index: object, source: ShardedTensor, is_flat: bool) -> bool:
    """Whether each row of `source` goes, whole, to one of `out`."""
    rows, own = source.rows, source.row_dim
    if not isinstance(index, ShardedTensor) or dim not in (own, own - source.ndim) or out.rows is rows:
        return False
    form = ((rows.length,), 0) if is_flat else (source.shape, own)
    is_index = (index.rows, index.dtype, (index.shape, index.row_dim)) == (rows, torch.long, form)
    is_alike = (out.row_dim, out.dtype, out.device) == (own, source.dtype, source.device)
    return (
        is_index
        and is_vector(index, index.row_dim)
        and is_alike
        and with_length(out.shape, own, rows.length) == source.shape
    )
