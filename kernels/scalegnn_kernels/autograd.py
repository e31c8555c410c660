"""The base classes of differentiable functions, and which of their gradients are used."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor


def stored(grad: Tensor | None) -> Any:
    """A gradient that has memory. In the second derivative of `abs`, torch passes zeros whose address is null."""
    return grad.clone() if type(grad) is Tensor and grad._is_zerotensor() else grad


class RawFunction(torch.autograd.Function):
    """A function whose `backward` may hand its gradients' memory to a kernel or a collective."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "backward" in vars(cls):
            cls.backward = staticmethod(_on_stored(cls.backward))  # type: ignore[method-assign]


def _on_stored(backward: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(backward)
    def on_stored(ctx: Any, *grads: Tensor | None) -> Any:
        try:
            return backward(ctx, *map(stored, grads))
        except RuntimeError as error:
            if not any(map(_is_batched, grads)):
                raise
            raise RuntimeError(
                "Batched gradients, as under `torch.vmap` or with `is_grads_batched=True` or `vectorize=True`, cannot "
                "pass through this package's kernels. Call `torch.autograd.grad` for each of them in a loop."
            ) from error

    return on_stored


def _is_batched(grad: Tensor | None) -> bool:
    return type(grad) is Tensor and grad.layout == torch.strided and not torch._C._has_storage(grad)


class Function(RawFunction):
    """For plain tensors outside `torch.func` transforms, so `apply` skips the Python that looks for others."""

    apply = vars(torch._C._FunctionBase)["apply"]


def used_gradients(ctx: Any, inputs: Sequence[object]) -> list[bool]:
    """`needs_input_grad`, without those that this backward drops: forces, for one, take no weight's gradient.

    Args:
        inputs: Those of `forward`. It matters only which of them are tensors.
    """
    nodes = iter(ctx.next_functions)
    return [isinstance(each, Tensor) and _will_run(next(nodes)[0]) for each in inputs]


def _will_run(node: Any) -> bool:
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # It is a leaf whose gradient `autograd.grad` returns.
        return True
