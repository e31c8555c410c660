"""Scattering rows by an index: they travel to the ranks that own their destinations."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_scalegnn.comm.collectives import replicated_sum
from lightning_scalegnn.tensor import blanks
from lightning_scalegnn.tensor.fallback import writable
from lightning_scalegnn.tensor.gathering import add_messages
from lightning_scalegnn.tensor.redistribute import (
    is_vector,
    on_rows,
    require_no_replicas_between,
    route_to,
    shard,
    share,
    vector_of,
    whole,
)
from lightning_scalegnn.tensor.repeated import positions_along
from lightning_scalegnn.tensor.route import checked_positions, summed_at
from lightning_scalegnn.tensor.rules.registry import first_sharded, require, rule, sharded, wrap_dim
from lightning_scalegnn.tensor.sharded import ShardedTensor, is_in_place


def _broadcast(indices: Tensor, like: Tensor, dim: int) -> Tensor:
    return indices.to(like.device).view([-1 if d == dim else 1 for d in range(like.ndim)]).expand_as(like)


def assign_rows(out: ShardedTensor, index: ShardedTensor, source: Tensor, wrap: bool = False) -> None:
    """`out[index] = source` along the rows. Of rows with one destination the last wins, on any grid.

    As in torch, each of them gets the destination's gradient.
    """
    dim, route = out.row_dim, route_to(out.rows, index, merge=False, wrap=wrap)
    rows, keys = on_rows(route.send, share(source, index.rows, dim), dim), route.send(index.rows.keys)
    latest = keys.new_full((out.rows.size,), -1).scatter_reduce_(0, route.indices, keys, "amax")
    winners = (keys == latest[route.indices]).nonzero().squeeze(1)
    of_target = torch.empty_like(latest).index_copy_(0, route.indices[winners], winners)
    won = rows.detach().index_select(dim, of_target[route.indices].to(out.device))
    rows = rows.clone()
    rows.detach().copy_(won)  # Threads write in any order, so all write the same.
    out.to_local().index_copy_(dim, route.indices.to(out.device), rows)


def _scatter_rows(
    out: Tensor, dim: int, index: ShardedTensor, source: Tensor, reduce: str | None, include_self: bool = True
) -> Tensor:
    """Combine the rows of `source` into those of `out`, in place. `index` names one destination for each."""
    is_sum = reduce == "sum" and include_self
    if not isinstance(out, ShardedTensor):
        if is_sum:
            out_rows = index.rows.block_distributed(out.size(dim))
            positions = checked_positions(out_rows, vector_of(index.to_local(), index.row_dim)).to(out.device)
            part = summed_at(share(source, index.rows, dim), dim, positions.clone(), out.size(dim))
            update, result = Tensor.add_, replicated_sum(part, index.rows.group)
        else:
            distributed = shard(out, index.rows.block_distributed(out.size(dim)), dim)
            _scatter_rows(distributed, dim, index, source, reduce, include_self)
            update, result = Tensor.copy_, whole(distributed)  # type: ignore[assignment]
        with writable(out):
            return update(out, result)
    if reduce is None:
        assign_rows(out, index, source)
        return out
    require_no_replicas_between(index.rows, out.rows)
    route = route_to(out.rows, index, merge=is_sum)
    if is_sum and add_messages(out, index, source, route):
        return out
    rows_here = on_rows(route.send, share(source, index.rows, dim), dim)
    indices = _broadcast(route.indices, rows_here, dim)
    if is_sum:
        out.to_local().scatter_add_(dim, indices, rows_here)
    else:
        out.to_local().scatter_reduce_(dim, indices, rows_here, reduce, include_self=include_self)
    return out


def _within_rows(func: Any, input: Tensor, dim: int, *tensors: Any) -> ShardedTensor | None:
    """The tensor whose rows the operation stays within, if it scatters along another dim."""
    lead = first_sharded(input, *tensors)
    if lead.ndim != input.ndim or lead.row_dim == dim:
        return None
    require(lead is input or not is_in_place(func))
    return lead


def _promoted(input: Tensor, src: Tensor) -> tuple[Tensor, Tensor]:
    """In the one dtype that autocast gives them. Where it gives none, this raises torch's own error."""
    nothing = partial(torch.empty, 1, device=input.device)
    index = torch.zeros(1, dtype=torch.long, device=input.device)
    dtype = nothing(dtype=input.dtype).scatter_add(0, index, nothing(dtype=src.dtype)).dtype
    return input.to(dtype), src.to(dtype)


def _target(func: Any, input: Tensor) -> Tensor:
    return input if is_in_place(func) else input.clone()


def _scatter(
    func: Any, input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str | None, include_self: bool = True
) -> Tensor:
    """`index` is flat, or broadcast along the other dims."""
    require(all(d == dim or source.size(d) == input.size(d) for d in range(input.ndim)))
    require(source.dtype == input.dtype)
    if not isinstance(index, ShardedTensor):
        lead = first_sharded(source, input)
        rows = lead.rows if lead is source else lead.rows.block_distributed(source.size(dim))
        index = shard(positions_along(index, dim), rows)
    if isinstance(input, ShardedTensor):
        return _scatter_rows(_target(func, input), dim, index, source, reduce, include_self)
    # One number for each node is as small as an index, and is often sorted or summed up next.
    is_wide = input.numel() > input.size(dim) and input.device == source.device
    own = blanks.rows_for(input, dim, index) if is_wide else None
    is_split = own is not None and (not is_in_place(func) or blanks.may_adopt(input, own))
    value = blanks.value_of(input, index.rows.group) if is_split or not include_self else None
    if own is None or not is_split or value is None:
        out = _target(func, input)
    else:
        source = shard(source, index.rows, dim)
        out = source.new_zeros(input.shape) if value == 0 else blanks.filled(input, value, own, dim)
        out = blanks.adopt(input, sharded(out)) if is_in_place(func) else out
    is_mean = reduce == "mean" and not include_self and input.is_floating_point()
    if value == 0 and (reduce == "sum" or is_mean):
        return _summed_into_zeros(out, dim, sharded(positions_along(index, dim)), source, is_mean)
    return _scatter_rows(out, dim, index, source, reduce, include_self)


def _summed_into_zeros(out: Tensor, dim: int, index: ShardedTensor, source: Tensor, is_mean: bool) -> Tensor:
    """As a plain sum, which can be recorded, and whose terms for one row travel as one."""
    if isinstance(out, ShardedTensor):
        out.index_add_(dim, index, source)
    else:
        _scatter_rows(out, dim, index, source, "sum")
    if not is_mean:
        return out
    counts = torch.zeros(out.size(dim), dtype=index.dtype, device=out.device)
    counts = blanks.filled(counts, 0, out.rows, 0) if isinstance(out, ShardedTensor) else counts
    counts = _scatter_rows(counts, 0, index, torch.ones_like(index, device=out.device), "sum").clamp(min=1)
    with nullcontext() if isinstance(out, ShardedTensor) else writable(out):
        return out.div_(counts.view([-1 if d == dim else 1 for d in range(out.ndim)]))


@rule("scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_")
def scatter(
    func: Any, input: Tensor, dim: int, index: Tensor, src: Any = None, reduce: str | None = None, **options: Any
) -> Tensor:
    dim, src = wrap_dim(dim, input.ndim), options.pop("value", src)
    require(index.ndim == input.ndim)
    if func.__name__ == "scatter_add" and isinstance(src, Tensor) and src.dtype != input.dtype:
        input, src = _promoted(input, src)
    if (lead := _within_rows(func, input, dim, index, src)) is not None:
        local, local_index, local_src = (share(tensor, lead.rows, lead.row_dim) for tensor in (input, index, src))
        return lead.like(func(local, dim, local_index, local_src, **options, **({"reduce": reduce} if reduce else {})))
    src = src if isinstance(src, Tensor) else input.new_full((), src).expand(index.shape)
    require(src.shape == index.shape)
    require(all(t.row_dim == dim for t in (index, src) if isinstance(t, ShardedTensor)))
    if not is_vector(index, dim):
        index = positions_along(index, dim)
    reduce = "sum" if "add" in func.__name__ else {"add": "sum", "multiply": "prod"}.get(reduce or "", reduce)
    return _scatter(func, input, dim, index, src, reduce, **options)


@rule("index_add index_add_ index_copy index_copy_ index_reduce index_reduce_")
def index_scatter(
    func: Any, input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str | None = None, **options: Any
) -> Tensor:
    dim = wrap_dim(dim, input.ndim)
    require(index.ndim == 1 and source.ndim == input.ndim and source.size(dim) == len(index))
    if not isinstance(index, ShardedTensor) and (lead := _within_rows(func, input, dim, source)) is not None:
        local, local_source = (share(tensor, lead.rows, lead.row_dim) for tensor in (input, source))
        return lead.like(func(local, dim, index, local_source, *([reduce] if reduce else []), **options))
    require(all(t.row_dim == dim for t in (input, source) if isinstance(t, ShardedTensor)))
    if (alpha := options.pop("alpha", 1)) != 1:
        source = source * alpha
    reduce = "sum" if "add" in func.__name__ else reduce
    return _scatter(func, input, dim, index, source, reduce, **options)


@rule("bincount")
def bincount(func: Any, input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    rows = first_sharded(input, weights).rows
    local = share(input, rows, 0)
    lowest, highest = torch.stack(local.aminmax()).tolist() if len(local) else (0, -1)
    below, highest = rows.group.all_reduce_ints([-lowest, highest], "max")
    require(below <= 0)
    counts = func(local, share(weights, rows, 0), max(int(minlength), highest + 1))
    # With no local rows torch ignores the weights' dtype.
    dtype = func(local.new_zeros(1), None if weights is None else weights.new_zeros(()).view(1)).dtype
    return rows.group.all_reduce(counts.to(dtype))
