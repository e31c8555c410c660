"""The base class of the kernels' differentiable functions, and which of their gradients are used."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class Function(torch.autograd.Function):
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
