"""TorchScript on a batch's tensors. Its interpreter skips `__torch_function__`, so a patch leads each call there."""

import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import handle_torch_function
from torch.utils._pytree import tree_leaves

from lightning_scalegnn.tensor.sharded import ShardedTensor


class _State(threading.local):
    depth = 0  # of the TorchScript calls that are running
    refusal: RuntimeError | None = None


_STATE = _State()


def is_running() -> bool:
    """Whether this thread is inside TorchScript."""
    return _STATE.depth > 0


def kept(refusal: RuntimeError) -> RuntimeError:
    """`refusal`, which the call will raise again, since TorchScript drops the text of an error."""
    if is_running():
        _STATE.refusal = refusal
    return refusal


def call(native: Callable[..., Any], script: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    """In place of `native`, the `__call__` of a scripted or traced function or method."""
    ours = [leaf for leaf in tree_leaves((args, kwargs)) if _is_ours(leaf)]
    if ours:
        return handle_torch_function(script, ours, *args, **kwargs)
    _STATE.depth += 1
    try:
        return native(script, *args, **kwargs)
    except RuntimeError:
        refusal = _STATE.refusal
        if refusal is None:
            raise
        raise refusal from None
    finally:
        _STATE.depth -= 1
        if not is_running():
            _STATE.refusal = None


def _is_ours(value: object) -> bool:
    """Whether it is one of this package's tensors, which hold no memory that TorchScript could read."""
    if not isinstance(value, Tensor):
        return False
    return isinstance(value, ShardedTensor) or getattr(type(value), "outranks_sharded", False)
