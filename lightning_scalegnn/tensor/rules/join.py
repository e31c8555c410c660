"""Operations that join or repeat tensors."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_scalegnn.tensor.layout import joined
from lightning_scalegnn.tensor.redistribute import share
from lightning_scalegnn.tensor.repeated import is_column_of_ids, repeated
from lightning_scalegnn.tensor.rules.registry import first_sharded, require, rule, sharded, wrap_dim
from lightning_scalegnn.tensor.sharded import ShardedTensor


@rule("cat concat concatenate")
def cat(func: Any, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    lead = first_sharded(*tensors)
    # torch skips a flat empty tensor, which people start an accumulation with.
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    tensors = [tensor.to(dtype) for tensor in tensors if tensor is lead or tensor.shape != (0,)]
    require(all(tensor.ndim == lead.ndim for tensor in tensors))
    dim = wrap_dim(dim, lead.ndim)
    if dim != lead.row_dim:
        return lead.like(torch.cat([share(tensor, lead.rows, lead.row_dim) for tensor in tensors], dim))
    parts = [t.rows if isinstance(t, ShardedTensor) else lead.rows.block_distributed(t.size(dim)) for t in tensors]
    require(all(part.group.handle is lead.rows.group.handle for part in parts))
    local = torch.cat([share(tensor, part, dim) for tensor, part in zip(tensors, parts, strict=True)], dim)
    return ShardedTensor(local, joined(parts), dim)


@rule("stack")
def stack(func: Any, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    lead = first_sharded(*tensors)
    require(all(tensor.shape == lead.shape for tensor in tensors))
    dim = wrap_dim(dim, lead.ndim + 1)
    local = torch.stack([share(tensor, lead.rows, lead.row_dim) for tensor in tensors], dim)
    return lead.like(local, lead.row_dim + (dim <= lead.row_dim))


@rule("hstack")
def hstack(func: Any, tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(tensors), 0 if tensors[0].ndim == 1 else 1)


@rule("row_stack vstack")
def vstack(func: Any, tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.view(1, -1) if tensor.ndim < 2 else tensor for tensor in tensors])


@rule("column_stack")
def column_stack(func: Any, tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.unsqueeze(-1) if tensor.ndim < 2 else tensor for tensor in tensors], 1)


@rule("repeat tile")
def repeat(func: Any, input: ShardedTensor, *repeats: Any) -> Tensor:
    times = list(repeats[0] if isinstance(repeats[0], Sequence) else repeats)
    shape = func(input.twin(), times).shape
    ndim = len(shape)
    times, dim = [1] * (ndim - len(times)) + times, input.row_dim + ndim - input.ndim
    copies, times[dim] = times[dim], 1
    require(0 < copies <= 64 and (input.rows.length > 1 or copies == 1))
    if copies == 1 and is_column_of_ids(input) and shape.numel() > input.shape.numel():
        return repeated(input, times, shape, dim)
    out = input.like(input.to_local().repeat(times), dim)
    return out if copies == 1 else torch.cat([out] * copies, dim)


@rule("repeat_interleave")
def repeat_interleave(func: Any, input: Tensor, repeats: Any, dim: int | None = None, **options: Any) -> Tensor:
    input = sharded(input if dim is not None else input.flatten())
    dim = wrap_dim(dim or 0, input.ndim)
    if dim != input.row_dim:
        return input.like(func(input.to_local(), share(repeats, input.rows, None), dim, **options))
    require(isinstance(repeats, int) and repeats > 0)
    return ShardedTensor(func(input.to_local(), repeats, dim), input.rows.merged(repeats), dim)


@rule("F.pad")
def pad(func: Any, input: ShardedTensor, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Tensor:
    start = 2 * (input.ndim - 1 - input.row_dim)
    require(mode == "constant" or len(pad) <= start)
    added = pad[start : start + 2]
    if not any(added):
        return input.like(func(input.to_local(), pad, mode, value))
    require(len(added) == 2 and min(added) >= 0)
    dim = input.row_dim
    out = func(input, [*pad[:start], 0, 0, *pad[start + 2 :]], mode, value)
    before, after = (
        torch.full([*out.shape[:dim], count, *out.shape[dim + 1 :]], value or 0, dtype=out.dtype, device=out.device)
        for count in added
    )
    return torch.cat([part for part in (before, out, after) if part is out or part.size(dim)], dim)
