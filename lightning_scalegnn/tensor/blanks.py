"""Blanks: ordinary tensors with one value throughout, such as `torch.zeros(N, F)`, that sharded rows are written to.

No rule sees a blank being made, since that call has no sharded argument. So the first write puts a sharded tensor in
its place. For a write in place, the user's very object is *adopted*: it becomes that tensor.
"""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_scalegnn.comm import Group, RunContext
from lightning_scalegnn.tensor import mirror
from lightning_scalegnn.tensor.layout import Layout
from lightning_scalegnn.tensor.redistribute import whole
from lightning_scalegnn.tensor.sharded import ShardedTensor
from lightning_scalegnn.utils.brackets import no_model
from lightning_scalegnn.utils.memory import is_held_elsewhere

_GIVEN_BACK = WeakIdKeyDictionary()


def rows_for(tensor: Tensor, dim: int, like: ShardedTensor) -> Layout | None:
    """The layout that this dim of an ordinary tensor would get, if it is as long as some rows of the batch."""
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and tensor.is_contiguous()
    if not is_plain or tensor.requires_grad or tensor.numel() == 0 or tensor.device != like.rows.grid.device:
        return None
    rows = like.rows.known_rows(tensor.size(dim))
    if rows is None or rows.nodes.tensor_class is not None or rows.is_whole_in_other_order:
        return None
    return rows


def value_of(tensor: Tensor, group: Group) -> float | None:
    """The one value that an ordinary tensor has, if it needs no gradient. Collective, as `torch.empty` may differ."""
    if type(tensor) is not Tensor or tensor.requires_grad or tensor.is_complex() or tensor.numel() == 0:
        return None
    lowest, highest = torch.stack(tensor.aminmax()).tolist()
    is_blank, is_zero, is_other = group.all_reduce_ints([lowest == highest, lowest == 0, lowest != 0], "min")
    return lowest if is_blank and (is_zero or is_other) else None


def may_adopt(tensor: Tensor, rows: Layout) -> bool:
    """Whether nothing else can reach its memory, on any rank. Collective."""
    if rows.grid.run.adopted is None:
        return False
    is_alone = tensor._base is None and tensor._use_count() == 1 and not is_held_elsewhere(tensor)  # type: ignore[attr-defined]
    is_free = is_alone and not _is_lent(tensor) and not vars(tensor) and _can_swap(tensor)
    return bool(rows.group.all_reduce_ints([is_free], "min")[0])


def _can_swap(tensor: Tensor) -> bool:
    """Not if torch itself refers to it weakly, as its profiler does to record shapes. Only a trial tells."""
    other = torch.empty(0)
    try:
        torch._C._swap_tensor_impl(tensor, other)
    except RuntimeError:
        return False
    torch._C._swap_tensor_impl(tensor, other)
    return True


def _is_lent(tensor: Tensor) -> bool:
    """Whether another process has its memory, or another library, as NumPy may. Only torch's own can be resized."""
    storage = tensor.untyped_storage()
    if tensor.is_cpu and storage.is_shared():
        return True
    return not storage.resizable() and tensor.new_empty(1).untyped_storage().resizable()  # Some devices have none such.


def filled(tensor: Tensor, value: float, rows: Layout, dim: int) -> ShardedTensor:
    shape = [*tensor.shape[:dim], rows.size, *tensor.shape[dim + 1 :]]
    like = rows.executor.place(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
    return ShardedTensor(like.new_full(shape, value), rows, dim)


def adopt(tensor: Any, shards: ShardedTensor) -> ShardedTensor:
    """Turn `tensor` into `shards`, which nothing else may hold."""
    _swap(tensor, shards)
    if tensor.node is not None:
        tensor.node.owner = weakref.ref(tensor)
    tensor.rows.grid.run.adopted.append((weakref.ref(tensor), tensor.rows.group))
    return tensor


def adopt_as_it_is(tensor: Tensor, rows: Layout, dim: int) -> bool:
    """For a write that would gather otherwise. Says whether `tensor` is sharded now. Collective.

    It may hold anything, as `torch.empty` does. But one that outlives its steps would be gathered after each, unseen.
    """
    if not may_adopt(tensor, rows):
        return False
    value = value_of(tensor, rows.group)
    if value is not None:
        adopt(tensor, filled(tensor, value, rows, dim))
    elif tensor in _GIVEN_BACK:
        return False
    else:
        shards = filled(tensor, 0, rows, dim)
        shards.copy_(tensor)
        adopt(tensor, shards)
    return True


def start_adopting(run: RunContext) -> None:
    """When a step begins. Collective."""
    stop_adopting(run)
    run.adopted = []


@no_model
def stop_adopting(run: RunContext) -> None:
    """When a step and its backward are over. Collective.

    What all ranks still hold becomes ordinary again. It may be older than the step, as a running sum is, and one rank
    alone may then read or save it.
    """
    adopted = run.adopted or []
    run.adopted = None
    for group in {id(group): group for _, group in adopted}.values():
        tensors = [reference() for reference, own in adopted if own is group]
        are_held = group.all_reduce_ints([tensor is not None for tensor in tensors], "min")
        for tensor in itertools.compress(tensors, are_held):
            _drop_unused_views(tensor.mirrors)
            if group.all_reduce_ints([_may_give_back(tensor)], "min")[0]:
                with torch.inference_mode(False), torch.enable_grad():
                    _swap(tensor, whole(tensor).clone())
                _GIVEN_BACK[tensor] = True


def _drop_unused_views(mirrors: list[mirror.Mirror]) -> None:
    """One link may hold a view of another's copy."""
    count = None
    while count != len(mirrors):
        count = len(mirrors)
        mirror.sweep(mirrors)


def _may_give_back(tensor: ShardedTensor) -> bool:
    """Not if a view of it, or its `.grad`, would be cut off."""
    local = tensor.to_local()
    if tensor.mirrors or tensor.is_permuted or local.retains_grad or (local.requires_grad and local.is_leaf):
        return False
    return not is_held_elsewhere(tensor.executor.stored(local)) and _can_swap(tensor)


def _swap(first: Any, second: Any) -> None:
    """As `torch.utils.swap_tensors`, which refuses a tensor that has a weak reference."""
    kind = first.__class__
    attributes = first.__dict__
    first.__class__ = second.__class__
    first.__dict__ = second.__dict__
    second.__class__ = kind
    second.__dict__ = attributes
    torch._C._swap_tensor_impl(first, second)
