"""Operators that reach a sharded tensor from C++, past `__torch_function__`.

They arrive below autograd, which knows only the local tensors and takes the wrapper for one without a gradient. Such
an operator gathers, and is recorded on the whole tensors. It is refused wherever that record could be discarded.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from lightning_scalegnn.tensor import scripted
from lightning_scalegnn.tensor.fallback import gather_tier
from lightning_scalegnn.tensor.sharded import FALLBACKS, ShardedTensor
from lightning_scalegnn.utils.callsite import callsite


def _bypassed(operator: torch._ops.OpOverload, *args: object, **kwargs: object) -> Any:
    with torch.overrides.enable_reentrant_dispatch():
        if torch.is_grad_enabled():
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
            _require_gradient_passes(operator, tensors)
        return gather_tier(operator, *args, **kwargs)


def _require_gradient_passes(operator: torch._ops.OpOverload, tensors: list[Tensor]) -> None:
    sharded = [tensor for tensor in tensors if isinstance(tensor, ShardedTensor)]
    if not any(tensor.to_local().requires_grad for tensor in sharded):
        return
    if scripted.is_running():  # Its optimiser detaches whatever seems to need no gradient.
        message = (
            f"At {callsite()}, TorchScript reaches a batch's tensor that is none of its arguments, and would lose "
            "its gradient. Pass the tensor as an argument, or in a tuple, list or dict."
        )
        raise scripted.kept(RuntimeError(message))
    if operator is torch.ops.aten.detach.default:  # as in `torch.tensor(x)`, which means to cut it off
        return
    # Autograd gives a view the history of its base, and a result that of the operands whose gradients it sees.
    has_ordinary = any(not isinstance(tensor, ShardedTensor) and tensor.requires_grad for tensor in tensors)
    if has_ordinary or operator.is_view or operator._schema.is_mutable:
        raise RuntimeError(
            f"At {callsite()}, compiled code passes a batch's tensor to `{operator}`, where it would lose its "
            "gradient. Call torch's Python functions on the tensor instead."
        )


FALLBACKS["bypassed"] = _bypassed
