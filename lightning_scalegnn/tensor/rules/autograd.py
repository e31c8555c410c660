"""Autograd's interface, forwarded to the local tensors."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import _SingleLevelFunction
from torch.nn.modules._functions import BackwardHookFunction
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from lightning_scalegnn.tensor.deferred import before_write
from lightning_scalegnn.tensor.fallback import gather_tier
from lightning_scalegnn.tensor.redistribute import share, whole
from lightning_scalegnn.tensor.rules.registry import rule
from lightning_scalegnn.tensor.sharded import RULES, ShardedTensor


@rule("grad_fn is_leaf output_nr requires_grad retains_grad")
def of_local(func: Any, input: ShardedTensor) -> Any:
    return func(input.to_local())


@rule("detach_ requires_grad_")
def on_local(func: Any, input: ShardedTensor, *args: Any, **kwargs: Any) -> Any:
    return input.like(func(input.to_local(), *args, **kwargs))


def _pieces(tensor: Any) -> list[Tensor]:
    """The tensors that autograd knows this one by: its rows, and selections that were computed without them."""
    if not isinstance(tensor, ShardedTensor):
        return [tensor]
    return [tensor.to_local(), *(rows for _, rows in tensor.selections)]


def _assembled(tensor: Any, grads: list[Any]) -> Any:
    """The gradient of `tensor` from those of its pieces."""
    if not isinstance(tensor, ShardedTensor):
        return grads[0]
    total = grads[0]
    for (indices, _), grad in zip(tensor.selections, grads[1:], strict=True):
        if grad is not None:
            total = (torch.zeros_like(tensor.to_local()) if total is None else total).index_add(0, indices, grad)
    return tensor.like(total)


@rule("retain_grad")
def retain_grad(func: Any, input: ShardedTensor) -> None:
    for piece in _pieces(input):
        piece.retain_grad()


@rule("grad")
def gradient(func: Any, input: ShardedTensor) -> Tensor | None:
    grad = _assembled(input, [piece.grad for piece in _pieces(input)])
    if grad is not None:
        grad.is_gradient = True
    return grad


@rule("data detach")
def detach(func: Any, input: ShardedTensor) -> Tensor:
    # Also for `.data`: a write that no version counter sees would miss mirrors and cached routes.
    return input.viewed(input.to_local().detach(), input.row_dim, input.twin())


def _local_like(value: Any, tensor: Any) -> Any:
    """`value`, a gradient or new data for `tensor`, as autograd holds it."""
    if isinstance(tensor, ShardedTensor):
        return share(value, tensor.rows, tensor.row_dim)
    return whole(value) if isinstance(value, ShardedTensor) else value


def _local(value: Any) -> Any:
    return value.to_local() if isinstance(value, ShardedTensor) else value


def _set(func: Any, input: Tensor, value: Any) -> None:
    before_write(_local(input))
    func(_local(input), _local_like(value, input))


def _set_data(func: Any, input: Tensor, value: Tensor) -> None:
    if (value.shape, value.dtype) != (input.shape, input.dtype):
        raise RuntimeError("Assigning to `.data` cannot change a batch tensor's shape or dtype. Use a new variable.")
    input.detach().copy_(value)


RULES.update({Tensor.requires_grad.__set__: _set, Tensor.grad.__set__: _set, Tensor.data.__set__: _set_data})  # type: ignore[attr-defined, union-attr]


@rule("register_hook")
def register_hook(func: Any, input: ShardedTensor, hook: Callable[[Tensor], Any]) -> Any:
    if input.selections:
        raise RuntimeError(
            "Some rows of this tensor were computed on their own, for a mask or index, so a hook would not see its "
            "whole gradient. Call `register_hook` before selecting rows of it or of what is computed from it."
        )
    rows, dim = input.rows, input.row_dim
    return input.to_local().register_hook(lambda grad: share(hook(ShardedTensor(grad, rows, dim)), rows, dim))


def _as_tuple(values: Any) -> tuple[Any, ...]:
    return (values,) if isinstance(values, Tensor) else tuple(values)


def _seeds(outputs: tuple[Any, ...], gradients: Any) -> list[Any]:
    seeds = []
    given = [None] * len(outputs) if gradients is None else _as_tuple(gradients)
    for output, gradient in zip(outputs, given, strict=True):
        if gradient is None and isinstance(output, ShardedTensor):
            if output.numel() != 1:
                raise RuntimeError("grad can be implicitly created only for scalar outputs")
            gradient = torch.ones_like(output)
        seeds.append(_local_like(gradient, output))
    return seeds


def _grad(func: Any, outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> tuple[Any, ...]:
    outputs, inputs = _as_tuple(outputs), _as_tuple(inputs)
    roots, pieces = [*map(_local, outputs)], [_pieces(tensor) for tensor in inputs]
    lenient = {"allow_unused": True} if any(len(group) > 1 for group in pieces) else {}
    flat = iter(func(roots, [p for group in pieces for p in group], _seeds(outputs, grad_outputs), **options | lenient))
    grads = tuple(_assembled(t, [next(flat) for _ in group]) for t, group in zip(inputs, pieces, strict=True))
    if not options.get("allow_unused") and any(grad is None for grad in grads):
        raise RuntimeError("One of the differentiated tensors was not used in the graph. Set `allow_unused=True`.")
    return grads


RULES[torch.autograd.grad] = _grad


_torch_backward = torch.autograd.backward


@wraps(_torch_backward)
def run_backward(tensors: Any, grad_tensors: Any = None, *args: Any, inputs: Any = None, **options: Any) -> None:
    if any(isinstance(leaf, ShardedTensor) for leaf in tree_leaves((tensors, grad_tensors, inputs))):
        outputs = _as_tuple(tensors)
        tensors, grad_tensors = [*map(_local, outputs)], _seeds(outputs, grad_tensors)
        inputs = inputs if inputs is None else [piece for tensor in tree_leaves(inputs) for piece in _pieces(tensor)]
    _torch_backward(tensors, grad_tensors, *args, **options | ({} if inputs is None else {"inputs": inputs}))


@rule("Tensor.backward")
def backward(func: Any, input: Tensor, gradient: Any = None, **options: Any) -> None:
    run_backward(input, gradient, **options)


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
        if function.setup_context is _SingleLevelFunction.setup_context:
            out = function.forward(ctx, *args)
        else:
            out = function.forward(*args)
            function.setup_context(ctx, args, out)
        for marked in ("dirty_tensors", "non_differentiable"):
            if getattr(ctx, marked):
                setattr(ctx, marked, tuple(map(_local, getattr(ctx, marked))))
        ctx.input_layouts = [layout_of(arg) for arg in args]
        ctx.output_layouts = call["layouts"] = [layout_of(item) for item in (out if isinstance(out, tuple) else (out,))]
        return tuple(map(_local, out)) if isinstance(out, tuple) else _local(out)

    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        out = function.backward(ctx, *map(wrapped, grads, ctx.output_layouts))
        pairs = zip(out if isinstance(out, tuple) else (out,), ctx.input_layouts, strict=False)
        return tuple(share(grad, *like) if like else _local_like(grad, None) for grad, like in pairs)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    local_function: Any = type(function.__name__, (torch.autograd.Function,), methods)

    def apply(*args: Any) -> Any:
        local_args, call = [*map(_local, args)], {"args": args}
        calls.append(call)
        out = local_function.apply(*local_args)
        return tuple(map(wrapped, out, call["layouts"])) if isinstance(out, tuple) else wrapped(out, call["layouts"][0])

    return apply


def apply_function(function: Any, *args: Any, **kwargs: Any) -> Any:
    if not any(isinstance(arg, ShardedTensor) for arg in (*args, *kwargs.values())):
        return super(_SingleLevelFunction, function).apply(*args, **kwargs)
    if kwargs:
        raise TypeError(f"Pass the arguments of `{function.__name__}.apply` by position when one is a batch's tensor.")
    if function is CheckpointFunction:  # The reentrant form starts a backward of its own on the outputs.
        return checkpoint(args[0], *args[2:], use_reentrant=False, preserve_rng_state=args[1])
    if function is BackwardHookFunction:  # A module's backward hooks read autograd's own gradients.
        return gather_tier(module_backward_hook, *args)
    return _on_shards(function)(*args)


def module_backward_hook(*tensors: Tensor) -> Any:
    return BackwardHookFunction.apply(*tensors)
