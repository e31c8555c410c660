"""Views and reshapes that keep each row in one piece."""

import math
from typing import Any

import torch
from torch import Tensor

from lightning_scalegnn.tensor import mirror
from lightning_scalegnn.tensor.fallback import gather_tier
from lightning_scalegnn.tensor.layout import Layout
from lightning_scalegnn.tensor.redistribute import is_vector, share
from lightning_scalegnn.tensor.rules.registry import require, rule, sharded, wrap_dim
from lightning_scalegnn.tensor.sharded import NoRule, ShardedTensor, in_order_of
from lightning_scalegnn.utils.memory import shares_memory


def _local_shape(shape: torch.Size, dim: int, size: int) -> list[int]:
    return [*shape[:dim], size, *shape[dim + 1 :]]


def _sharing_cache(source: ShardedTensor, view: ShardedTensor) -> ShardedTensor:
    """PyG broadcasts an index anew for each scatter; its routes should be planned only once."""
    are_vectors = view.rows is source.rows and is_vector(source, source.row_dim) and is_vector(view, view.row_dim)
    if are_vectors and not (source.dtype.is_floating_point and view.shape.numel() != source.shape.numel()):
        view.cache = source.current_cache()
    return view


def _reshaped_rows(input: ShardedTensor, shape: torch.Size) -> tuple[Layout, int]:
    """The layout and the sharded dim after a reshape, which may merge rows with other dims or undo that."""
    rows, before = input.rows, math.prod(input.shape[: input.row_dim])
    after = math.prod(input.shape[input.row_dim + 1 :])
    base, factor = rows.merged_from or (rows, 1)
    dims = [dim for dim in range(len(shape)) if math.prod(shape[:dim]) == before]
    for dim in dims:
        if shape[dim] == rows.length and math.prod(shape[dim + 1 :]) == after:
            return rows, dim
    for dim in dims:
        rest = math.prod(shape[dim + 1 :])
        if rest and after and factor * after % rest == 0 and shape[dim] == base.length * (factor * after // rest):
            return base.merged(factor * after // rest), dim
    require(shape.numel())
    base, copies = base.stacked_from or (base, 1)
    outer = before * copies
    inner = factor * after
    for dim in range(len(shape)):
        leading = math.prod(shape[:dim])
        rest = math.prod(shape[dim + 1 :])
        if outer % leading == 0 and inner % rest == 0:
            return base.stacked(outer // leading).merged(inner // rest), dim
    raise NoRule


def _unfolded_rows(input: ShardedTensor, shape: torch.Size) -> Layout | None:
    """The layout that the rows need for a reshape that cuts them into several dims, one of which runs over nodes."""
    nodes = input.rows.nodes
    if nodes.tensor_class is not None or shape.numel() == 0:
        return None
    before = math.prod(input.shape[: input.row_dim])
    after = math.prod(input.shape[input.row_dim + 1 :])
    for dim, length in enumerate(shape):
        leading = math.prod(shape[:dim])
        rest = math.prod(shape[dim + 1 :])
        for rows in (nodes, *nodes.siblings):
            if rows.length == length > 1 and leading % before == 0 and rest % after == 0:
                return rows.stacked(leading // before).merged(rest // after)
    return None


def _moved_view(input: ShardedTensor, rows: Layout) -> ShardedTensor:
    """A copy in another layout, which stands for a view of all of `input`."""
    own, dim = input.rows, input.row_dim

    def read(local: Tensor) -> Tensor:
        return share(ShardedTensor(local, own, dim), rows, dim)

    def write(local: Tensor, copy: Tensor) -> None:
        local.copy_(share(ShardedTensor(copy, rows, dim), own, dim))

    twin = input.twin()
    copy = share(input, rows, dim)
    copy = in_order_of(twin, copy) if input.is_permuted else copy
    mirror.add(input.mirrors, mirror.Mirror(input.to_local(), copy, read, write, own.group))
    return input.viewed(copy[...], dim, twin, rows)


@rule("flatten ravel reshape squeeze unflatten unsqueeze view")
def reshape(func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    input = sharded(input)
    source = input.twin()
    twin = func(source, *args, **kwargs)
    if twin is source:
        return input
    require(twin.dtype == input.dtype)
    try:
        rows, dim = _reshaped_rows(input, twin.shape)
    except NoRule:
        if (unfolded := _unfolded_rows(input, twin.shape)) is not None:
            return func(_moved_view(input, unfolded), *args, **kwargs)
        require(not shares_memory(twin, source))
        return gather_tier(func, input, *args, **kwargs).clone()  # The whole copy has views that this tensor lacks.
    shape = _local_shape(twin.shape, dim, rows.size)
    if not shares_memory(twin, source):
        copy = input.to_local().clone(memory_format=torch.contiguous_format)
        return ShardedTensor(torch.ops.aten._unsafe_view(copy, shape), rows, dim)  # as torch's own copy is no view
    return _sharing_cache(input, input.viewed(input.to_local().reshape(shape), dim, twin, rows))


@rule("squeeze_ swapaxes_ swapdims_ t_ transpose_ unsqueeze_")
def reshape_in_place(func: Any, input: ShardedTensor, *args: Any, **kwargs: Any) -> Tensor:
    local = input.to_local()
    if local.retains_grad or (local.requires_grad and not torch.is_grad_enabled()):
        raise RuntimeError(
            f"`{func.__name__}` changes the shape of a sharded tensor in place, under `no_grad` or after "
            "`retain_grad`, which would lose its gradient. Use its out-of-place form."
        )
    torch.autograd.graph.increment_version(local)  # torch counts it as a write.
    with torch.enable_grad():  # torch refuses later writes to a view that was taken under `no_grad`.
        view = sharded(getattr(input, func.__name__[:-1])(*args, **kwargs))
    input.become(view)
    return input


@rule("expand_as reshape_as view_as")
def shaped_as(func: Any, input: Tensor, other: Tensor) -> Tensor:
    return getattr(input, func.__name__.removesuffix("_as"))(other.shape)


@rule("broadcast_to expand")
def expand(func: Any, input: ShardedTensor, *args: Any, **kwargs: Any) -> Tensor:
    twin = func(input.twin(), *args, **kwargs)
    dim = input.row_dim + twin.ndim - input.ndim
    require(twin.size(dim) == input.rows.length)
    return _sharing_cache(input, input.viewed(input.to_local().expand(_local_shape(twin.shape, dim, -1)), dim, twin))


@rule("atleast_1d atleast_2d atleast_3d")
def at_least(func: Any, input: Tensor) -> Tensor:
    source = sharded(input).twin()
    twin = func(source)
    return input if twin.ndim == source.ndim else input.view(twin.shape)


@rule("imag real")
def complex_part(func: Any, input: ShardedTensor) -> Tensor:
    source = input.twin()
    twin = func(source)
    return input if twin is source else input.viewed(func(input.to_local()), input.row_dim, twin)


@rule("contiguous")
def contiguous(func: Any, input: ShardedTensor, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
    # Ask the global strides: one local row is contiguous whatever they are.
    if input.is_contiguous(memory_format=memory_format):
        return input
    return input.like(input.to_local().clone(memory_format=memory_format))


@rule("H T mH mT moveaxis movedim permute swapaxes swapdims t transpose")
def permute(func: Any, input: ShardedTensor, *args: Any, **kwargs: Any) -> Tensor:
    # Each dim's size is its number, so the result's shape spells the permutation.
    order = func(torch.empty(tuple(range(input.ndim)), device="meta"), *args, **kwargs).shape
    return input.viewed(input.to_local().permute(order), order.index(input.row_dim), input.twin().permute(order))


def _along(dim: int, index: int | slice) -> tuple[int | slice, ...]:
    return (*[slice(None)] * dim, index)


@rule("select")
def select(func: Any, input: ShardedTensor, dim: int, index: int) -> Tensor:
    return input[_along(wrap_dim(dim, input.ndim), index)]


@rule("narrow")
def narrow(func: Any, input: Tensor, dim: int, start: int, length: int) -> Tensor:
    func(sharded(input).twin(), dim, int(start), length)  # Raises torch's own errors.
    start = int(start) + (input.size(dim) if start < 0 else 0)
    return input[_along(wrap_dim(dim, input.ndim), slice(start, start + length))]


@rule("unbind")
def unbind(func: Any, input: ShardedTensor, dim: int = 0) -> tuple[Tensor, ...]:
    require(wrap_dim(dim, input.ndim) != input.row_dim)
    return tuple(input.select(dim, index) for index in range(input.size(dim)))


@rule("chunk split split_with_sizes tensor_split unsafe_chunk unsafe_split")
def split(func: Any, input: ShardedTensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
    if func.__name__ == "tensor_split":  # A list of indices need not ascend.
        require(args and isinstance(args[0], int))
    pieces, start = [], 0
    for twin in func(input.twin(), *args, **kwargs):
        pieces.append(input.narrow(dim, start, twin.size(dim)))
        start += twin.size(dim)
    return tuple(pieces)
