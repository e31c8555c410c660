"""Custom `autograd.Function`s on sharded tensors. torch's `apply` skips `__torch_function__`, so a patch leads here."""

import inspect
from functools import cache
from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import _SingleLevelFunction
from torch.nn.modules._functions import BackwardHookFunction
from torch.utils.checkpoint import CheckpointFunction, check_backward_validity, checkpoint

from lightning_scalegnn.tensor.fallback import gather_tier
from lightning_scalegnn.tensor.interception import intercepted
from lightning_scalegnn.tensor.redistribute import share
from lightning_scalegnn.tensor.rules.autograd import local_like, local_of
from lightning_scalegnn.tensor.sharded import ShardedTensor
from lightning_scalegnn.utils.brackets import no_model

_local_of = no_model(local_of)  # It may compute the rows, here outside any rule.


def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    if not any(map(isinstance, (*args, *kwargs.values()), repeat(ShardedTensor))):
        out = intercepted(super(_SingleLevelFunction, function).apply, *args, **kwargs)
        return tuple(map(_connected, out)) if type(out) is tuple else _connected(out)
    if _has_setup_context(function):
        bound = inspect.signature(function.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        args, kwargs = bound.args, bound.kwargs
    if kwargs:
        raise TypeError(f"Pass the arguments of `{function.__name__}.apply` by position when one is a batch's tensor.")
    args = tuple(arg.operand() if isinstance(arg, ShardedTensor) else arg for arg in args)
    if function is CheckpointFunction:  # The reentrant form starts a backward of its own on the outputs.
        return _checkpoint(*args)
    if function is BackwardHookFunction:  # A module's backward hooks read autograd's own gradients.
        return gather_tier(module_backward_hook, *args)
    return _on_shards(function)(*args)


def _checkpoint(function: Any, preserve_rng_state: bool, *args: Any) -> Any:
    """As in torch, nothing inside gets a gradient unless an input needs one."""
    if torch.is_grad_enabled() and not any(map(_needs_gradient, args)):
        check_backward_validity(args)  # torch's warning
        with torch.no_grad():
            return function(*args)
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state)


def _needs_gradient(value: Any) -> bool:
    """torch says so also of a view that was taken under `no_grad`."""
    if not isinstance(value, Tensor):
        return False
    return value.requires_grad or any(link.is_cut_off for link in getattr(value, "mirrors", ()))


def module_backward_hook(*tensors: Tensor) -> Any:
    return BackwardHookFunction.apply(*tensors)


def _has_setup_context(function: Any) -> bool:
    return function.setup_context is not _SingleLevelFunction.setup_context


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: ShardedTensor) -> Tensor:
        ctx.layout = tensor.rows, tensor.row_dim
        return _local_of(tensor).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return ShardedTensor(grad, *ctx.layout)


def _connected(out: Any) -> Any:
    """A function of ordinary tensors may reach a sharded one through a closure. Autograd then records the wrapper."""
    if not isinstance(out, ShardedTensor):
        return out
    with torch._C.DisableTorchFunctionSubclass():
        if not out.requires_grad:
            return out
    return ShardedTensor(intercepted(super(_SingleLevelFunction, _Unwrap).apply, out), out.rows, out.row_dim)


@cache
def _on_shards(function: Any) -> Any:
    """`function` for autograd's local tensors, while its own code sees sharded ones and so keeps its meaning."""

    def wrapped(value: Any, like: Any) -> Any:
        return value if like is None or value is None else ShardedTensor(value, *like)

    def layout_of(value: Any) -> Any:
        return (value.rows, value.row_dim) if isinstance(value, ShardedTensor) else None

    calls: list[dict[str, Any]] = []  # An extra argument would show in `ctx.needs_input_grad`.

    def forward(ctx: Any, *_: Any) -> Any:
        call = calls.pop()
        args = call.pop("args")
        if not _has_setup_context(function):
            out = function.forward(ctx, *args)
        else:
            out = function.forward(*args)
            function.setup_context(ctx, args, out)
        for marked in ("dirty_tensors", "non_differentiable"):
            if getattr(ctx, marked):
                setattr(ctx, marked, tuple(map(_local_of, getattr(ctx, marked))))
        ctx.input_layouts = [layout_of(arg) for arg in args]
        ctx.output_layouts = call["layouts"] = [layout_of(item) for item in (out if isinstance(out, tuple) else (out,))]
        return tuple(map(_local_of, out)) if isinstance(out, tuple) else _local_of(out)

    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        out = function.backward(ctx, *map(wrapped, grads, ctx.output_layouts))
        pairs = zip(out if isinstance(out, tuple) else (out,), ctx.input_layouts, strict=False)
        return tuple(share(grad, *like) if like else local_like(grad, None) for grad, like in pairs)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    local_function: Any = type(function.__name__, (torch.autograd.Function,), methods)

    def apply_to_shards(*args: Any) -> Any:
        local_args, call = [*map(_local_of, args)], {"args": args}
        calls.append(call)
        out = local_function.apply(*local_args)
        return tuple(map(wrapped, out, call["layouts"])) if isinstance(out, tuple) else wrapped(out, call["layouts"][0])

    return apply_to_shards
