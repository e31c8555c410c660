"""Operations along a dim: local along the features, and local then all-reduced along the rows."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_scalegnn.comm.collectives import replicated_sum
from lightning_scalegnn.tensor.redistribute import share
from lightning_scalegnn.tensor.rules.autocast import reduced_dtype
from lightning_scalegnn.tensor.rules.pointwise import broadcast_locals, pointwise
from lightning_scalegnn.tensor.rules.registry import argument, first_sharded, require, rule, sharded, wrap_dim
from lightning_scalegnn.tensor.sharded import NoRule, Rule, ShardedTensor
from scalegnn_kernels.autograd import RawFunction


def _dims(dim: Any, ndim: int) -> tuple[int, ...]:
    if dim is None or isinstance(dim, bool) or dim in ((), []):
        return tuple(range(ndim))
    return tuple(wrap_dim(int(d), ndim) for d in (dim if isinstance(dim, tuple | list) else (dim,)))


def _wrap_reduced(lead: ShardedTensor, row_dim: int, ndim: int, dims: tuple[int, ...], out: Any) -> Any:
    kept = (out[0] if isinstance(out, tuple) else out).ndim == ndim
    return lead.like(out, row_dim if kept else row_dim - sum(dim < row_dim for dim in dims))


def along(names: str, position: int = 1, default: int | None = None, name: str = "dim") -> Callable[[Rule], Rule]:
    """Rules that are local unless the argument at `position` names the sharded dim.

    In that case the decorated `function(func, input, *args, **kwargs)` runs.
    """

    def register(over_rows: Rule) -> Rule:
        @rule(names)
        def local_or_global(func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
            if func.__name__ in ("max", "min") and isinstance(argument(args, kwargs, 0, "other"), Tensor):
                return pointwise(func, input, *args, **kwargs)
            input = sharded(input)
            require(not any(isinstance(value, Tensor) for value in (*args, *kwargs.values())))
            dims = _dims(argument(args, kwargs, position - 1, name, default), input.ndim)
            if input.row_dim not in dims and "quantile" in func.__name__:  # It refuses a rank with no rows.
                local = input.to_local()
                padded = torch.cat([local, local.sum(input.row_dim, keepdim=True).detach()], input.row_dim)
                out = _wrap_reduced(input, input.row_dim, input.ndim, dims, func(padded, *args, **kwargs))
                return out.like(out.to_local().narrow(out.row_dim, 0, input.rows.size))
            if input.row_dim not in dims:
                return _wrap_reduced(input, input.row_dim, input.ndim, dims, func(input.to_local(), *args, **kwargs))
            try:
                return over_rows(func, input, *args, **kwargs)
            except TypeError as error:
                require(error.__traceback__ and error.__traceback__.tb_next)
                raise

        return over_rows

    return register


def _only_local(*_: Any, **__: Any) -> Any:
    raise NoRule


along("cummax cummin cumprod cumprod_ cumsum cumsum_ logcumsumexp median nanmedian prod")(_only_local)
along("argsort glu mode sort", default=-1)(_only_local)
along("diff kthvalue topk", position=2, default=-1)(_only_local)
along("nanquantile quantile", position=2)(_only_local)
along("roll", position=2, name="dims")(_only_local)


def _count(input: Tensor, dim: Any) -> int:
    return math.prod(input.size(d) for d in _dims(dim, input.ndim))


def _widened(input: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Sums over many rows and ranks are made in at least float32."""
    input = input.to(dtype or input.dtype)
    return input.float() if input.dtype in (torch.bfloat16, torch.float16) else input


@along("nansum sum")
def total(func: Any, input: ShardedTensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    out = replicated_sum(func(_widened(input.to_local(), dtype), _dims(dim, input.ndim), keepdim), input.rows.group)
    if dtype is None and input.is_floating_point():
        dtype = reduced_dtype(func, input.dtype, input.device)
    return out.to(dtype or out.dtype)


@along("mean nanmean")
def mean(func: Any, input: ShardedTensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    require((dtype or input.dtype).is_floating_point)
    wide = _widened(input, dtype)
    if func.__name__ == "nanmean":
        return (wide.nansum(dim, keepdim) / (~wide.isnan()).sum(dim, keepdim)).to(dtype or input.dtype)
    return (wide.sum(dim, keepdim) / _count(input, dim)).to(dtype or input.dtype)


@along("all any count_nonzero")
def count(func: Any, input: ShardedTensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    nonzero = (input != 0).sum(dim, keepdim)
    return {"all": nonzero == _count(input, dim), "any": nonzero > 0, "count_nonzero": nonzero}[func.__name__]


@along("std std_mean var var_mean")
def spread(
    func: Any,
    input: ShardedTensor,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Any:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    correction = correction if correction is not None else unbiased is not False
    wide = _widened(input)
    centre = wide.mean(dim, keepdim=True)
    out = (wide - centre).square().sum(dim, keepdim) / max(_count(input, dim) - correction, 0)
    out = (_root(out, 2) if func.__name__.startswith("std") else out).to(input.dtype)
    return (out, centre.view_as(out).to(input.dtype)) if func.__name__.endswith("mean") else out


def _root(value: Tensor, degree: float) -> Tensor:
    """With a gradient of 0 at 0, as torch's norms have."""
    return value.masked_fill(value == 0, 1).pow(1 / degree).masked_fill(value == 0, 0)


class _Extreme(RawFunction):
    """The largest or smallest value over all ranks. Ties share the gradient, as in `torch.amax`."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, group: Any, op: str, dims: tuple[int, ...]) -> Tensor:
        ctx.set_materialize_grads(False)
        if local.numel():
            own = getattr(local, f"a{op}")(dims, keepdim=True)
        else:
            shape = [1 if dim in dims else size for dim, size in enumerate(local.shape)]
            own = local.new_full(shape, _limits(local.dtype)[op == "min"])
        out = group.all_reduce(own, op)
        ctx.save_for_backward(local, out)
        ctx.group, ctx.dims = group, dims
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None, None]:
        if grad is None:
            return None, None, None, None
        local, out = ctx.saved_tensors
        winners = local == out
        return grad / ctx.group.all_reduce(winners.sum(ctx.dims, keepdim=True)) * winners, None, None, None


def _limits(dtype: torch.dtype) -> tuple[Any, Any]:
    if dtype.is_floating_point:
        return -math.inf, math.inf
    return (False, True) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


@along("amax amin")
def extreme(func: Any, input: ShardedTensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    require(input.numel())
    dims = _dims(dim, input.ndim)
    out = _Extreme.apply(input.to_local(), input.rows.group, func.__name__[-3:], dims)
    return (out if keepdim else out.squeeze(dims)).clone()


@along("aminmax")
def both_extremes(func: Any, input: ShardedTensor, *, dim: Any = None, keepdim: bool = False) -> Any:
    dims = _dims(dim, input.ndim)
    return torch.return_types.aminmax((input.amin(dims, keepdim), input.amax(dims, keepdim)))


@along("argmax argmin max min")
def extreme_and_where(func: Any, input: ShardedTensor, dim: int | None = None, keepdim: bool = False) -> Any:
    name = func.__name__
    if dim is None:
        require(not keepdim)
        return func(input.flatten(), 0) if name.startswith("arg") else extreme(func, input)
    best = extreme(func, sharded(input.detach()), dim, keepdim=True)
    shape = [-1 if d == input.row_dim else 1 for d in range(input.ndim)]
    positions = input.like(input.rows.positions().to(input.device).view(shape))
    indices = torch.where((input == best) | (input != input), positions, input.rows.length).amin(dim, keepdim=True)
    if name.startswith("arg"):
        return indices if keepdim else indices.squeeze(dim)
    values = input.masked_fill(positions != indices, 0).sum(dim, keepdim, dtype=input.dtype)
    return getattr(torch.return_types, name)([values, indices if keepdim else indices.squeeze(dim)])


@along("logsumexp")
def logsumexp(func: Any, input: ShardedTensor, dim: Any, keepdim: bool = False) -> Tensor:
    require(input.numel())
    wide = _widened(input)
    shift = wide.detach().amax(dim, keepdim=True).nan_to_num(0, 0, 0)
    out = (wide - shift).exp().sum(dim, keepdim=True).log() + shift
    if input.is_floating_point():
        out = out.to(reduced_dtype(torch.logsumexp, input.dtype, input.device))
    return out if keepdim else out.squeeze(dim)


@along("log_softmax softmax softmin")
def softmax(func: Any, input: ShardedTensor, dim: int | None, dtype: Any = None, _stacklevel: int = 0) -> Tensor:
    if dim is None:  # torch's old rule for a missing dim
        return func(input, dim=0 if input.ndim in (1, 3) else 1, dtype=dtype)
    require((dtype or input.dtype).is_floating_point)
    scores = _widened(input, dtype)
    scores = -scores if func.__name__ == "softmin" else scores
    logs = scores - scores.logsumexp(dim, keepdim=True)
    out = logs if "log" in func.__name__ else logs.exp()
    return out.to(dtype or reduced_dtype(func, input.dtype, input.device))


@along("linalg.norm linalg.vector_norm norm", position=2)
def norm(
    func: Any,
    input: ShardedTensor,
    p: Any = None,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
    ord: Any = None,
) -> Tensor:
    p = p if ord is None else ord
    is_matrix_norm = func is torch.linalg.norm and len(_dims(dim, input.ndim)) > 1 and p not in (None, "fro")
    require(p != "nuc" and not is_matrix_norm)
    p, sizes = 2 if p in (None, "fro") else p, _widened(input, dtype).abs()
    if math.isinf(p):
        out = (sizes.amax if p > 0 else sizes.amin)(_dims(dim, input.ndim), keepdim)
    elif p == 0:
        out = (sizes != 0).sum(dim, keepdim)
    else:
        out = _root(sizes.pow(p).sum(dim, keepdim), p)
    return out.to(dtype or reduced_dtype(torch.linalg.vector_norm, input.dtype, input.device))


@along("F.normalize", position=2, default=1)
def normalize(func: Any, input: ShardedTensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> Tensor:
    return input / input.norm(p, dim, keepdim=True).clamp_min(eps)


@rule("fft.fft fft.ifft fft.irfft fft.rfft")
def fourier(func: Any, input: ShardedTensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    require(wrap_dim(dim, input.ndim) != input.row_dim)
    local = input.to_local()
    if input.rows.size:
        return input.like(func(local, n, dim, norm))
    one_row = local.sum(input.row_dim, keepdim=True)  # It refuses a rank with no rows.
    return input.like(func(one_row, n, dim, norm).narrow(input.row_dim, 0, 0).clone())


@rule("flip")
def flip(func: Any, input: ShardedTensor, *args: Any, dims: Any = None) -> Tensor:
    dims = dims if dims is not None else args[0] if isinstance(args[0], tuple | list) else args
    require(input.row_dim not in _dims(dims, input.ndim))
    return input.like(input.to_local().flip(dims))


def _across_pairs(names: str, position: int | None, default: int | None) -> None:
    @rule(names)
    def pairs(func: Any, *args: Any, **kwargs: Any) -> Tensor:
        operands = broadcast_locals(args, kwargs)
        if operands is None:
            raise NoRule
        lead, row_dim, local_args, local_kwargs = operands
        ndim = max(value.ndim for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        dims = _dims(default if position is None else argument(args, kwargs, position, "dim", default), ndim)
        require(row_dim not in dims)
        return _wrap_reduced(lead, row_dim, ndim, dims, func(*local_args, **local_kwargs))


_across_pairs("cosine_similarity", 2, 1)
_across_pairs("pairwise_distance", None, -1)
_across_pairs("cross take_along_dim", 2, None)
_across_pairs("linalg.cross linalg.vecdot", 2, -1)


@rule("allclose equal")
def all_alike(func: Any, input: Tensor, other: Tensor, *args: Any, **kwargs: Any) -> bool:
    if func.__name__ == "equal":
        return input.shape == other.shape and bool((input == other).all())
    return bool(torch.isclose(input, other, *args, **kwargs).all())


@rule("__contains__")
def contains(func: Any, input: Tensor, element: Any) -> bool:
    return bool((input == element).any())


@rule("unique")
def unique(func: Any, input: ShardedTensor, *, dim: int | None = None, **options: Any) -> Any:
    require(dim is None)
    group = input.rows.group
    own = input.to_local().detach().unique()
    values = group.all_gather(own, group.all_gather_int(len(own))).unique()
    extras = []
    if options.get("return_inverse") or options.get("return_counts"):
        inverse = torch.bucketize(input, values)
        extras += [inverse] * bool(options.get("return_inverse"))
        extras += [inverse.flatten().bincount(minlength=len(values))] if options.get("return_counts") else []
    return (values, *extras) if extras else values


@rule("cdist")
def cdist(func: Any, x1: Tensor, x2: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    lead = first_sharded(x1, x2)
    require(x1.ndim == x2.ndim == 2 and lead.row_dim == 0)
    dims = (0, None) if lead is x1 else (None, 0)
    local = func(share(x1, lead.rows, dims[0]), share(x2, lead.rows, dims[1]), *args, **kwargs)
    return lead.like(local, 0 if lead is x1 else 1)
