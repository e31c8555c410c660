"""Ordinary tensors that stand for views of sharded ones."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from lightning_scalegnn.lazy import saving_for_writes
from lightning_scalegnn.tensor.mirror import Mirror, update
from lightning_scalegnn.tensor.sharded import writes_in_place
from lightning_scalegnn.utils.memory import memory_of


class MirroredTensor(Tensor):
    """`h[0]`, for instance. It acts as a plain tensor, and passes on what is written to it."""

    mirrors: list[Mirror]

    @classmethod
    def __torch_function__(cls, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        if not all(issubclass(cls, kind) for kind in types):
            return NotImplemented
        if func == Tensor.data.__get__:  # type: ignore[attr-defined]
            func = Tensor.detach  # No version counter would see a write to `.data`.
        views = {id(leaf): leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)}
        is_write = writes_in_place(func, kwargs or {})
        if is_write:
            for view in views.values():
                update(view.mirrors)  # A tensor that was given other `.data` still counts its writes on the shard.
        with ExitStack() as stack:
            lists = dict(stack.enter_context(_as_plain(view)) for view in views.values())
            if is_write:  # The mirror then writes to the view once more.
                stack.enter_context(saving_for_writes())
            result = func(*args, **kwargs or {})
        for memory, mirrors in lists.items():
            mark_views(result, memory, mirrors)
        return result


@contextmanager
def _as_plain(view: Tensor) -> Iterator[tuple[int, list[Mirror]]]:
    """Switching all subclasses off instead would also reach the sharded tensors in a backward pass."""
    mirrors = vars(view).pop("mirrors")
    view.__class__ = Tensor
    version = view._version
    try:
        yield memory_of(view), mirrors
        if view._version != version:
            update(mirrors)
    finally:
        view.__class__ = MirroredTensor
        vars(view)["mirrors"] = mirrors


def mark_views(result: object, memory: int, mirrors: list[Mirror]) -> bool:
    """Turn the ordinary tensors in `result` that have this memory into mirrored ones. Returns whether there are any."""
    tensors = [leaf for leaf in tree_leaves(result) if type(leaf) is Tensor and leaf.layout == torch.strided]
    views = [tensor for tensor in tensors if memory_of(tensor) == memory]
    for view in views:
        view.__class__ = MirroredTensor
        vars(view)["mirrors"] = mirrors
    return bool(views)
