"""Notices a sharded tensor inside an `autograd.Function` that this package's patch has missed.

Autograd knows only the local tensors, so such a function would silently cut the gradient off.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch

from lightning_scalegnn.utils.callsite import callsite


class _State(threading.local):
    depth = 0


_STATE = _State()


def intercepted(apply: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    _STATE.depth += 1
    try:
        return apply(*args, **kwargs)
    finally:
        _STATE.depth -= 1


def is_inside_patch() -> bool:
    return _STATE.depth > 0


def require_intercepted() -> None:
    # torch switches forward-mode gradients off in a function's `forward`, and otherwise only in inference mode.
    if not (torch._C._is_fwd_grad_enabled() or _STATE.depth or torch.is_inference_mode_enabled()):
        raise RuntimeError(
            f"At {callsite()}, a batch's tensor is inside an `autograd.Function` whose `apply` was stored before the "
            "run began, and would lose its gradient. Call `YourFunction.apply(...)` at the place where it is used."
        )
