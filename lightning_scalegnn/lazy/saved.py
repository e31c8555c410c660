"""What autograd saves for backward, where torch would not have saved it. The user may write to such a tensor."""

import weakref
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from lightning_scalegnn.utils.memory import memory_of

_SAVED: "set[weakref.ref[_Saved]]" = set()  # Each reference removes itself.


class _Saved:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.detach()
        self.version = tensor._version
        _SAVED.add(weakref.ref(self, _SAVED.discard))

    def unpack(self) -> Tensor:
        if self.tensor._version != self.version:
            raise RuntimeError("A tensor needed for gradient computation has been modified by an inplace operation.")
        return self.tensor


HOOKS = torch.autograd.graph.saved_tensors_hooks(_Saved, _Saved.unpack)


def may_defer() -> bool:
    """Whether work may wait. Not under `torch.utils.checkpoint`, whose two passes must save the same tensors."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is None


def saving_for_writes() -> AbstractContextManager[object]:
    """What autograd saves inside it is copied before a write. Torch would not have saved it, or not written."""
    return HOOKS if may_defer() else nullcontext()


def copy_saved(memory: int) -> None:
    """Give backward its own copy of what it will read of this memory."""
    for reference in _SAVED.copy():
        saved = reference()
        if saved is not None and memory_of(saved.tensor) == memory and saved.tensor._version == saved.version:
            saved.tensor = saved.tensor.clone()
            saved.version = saved.tensor._version
