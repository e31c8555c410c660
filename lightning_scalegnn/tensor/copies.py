"""Tells whether ordinary tensors still have the values that something was worked out from.

Only the values can tell: no version counter sees a write through `.data` or NumPy.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from lightning_scalegnn.comm.memo import Memo

T = TypeVar("T")

_INTEGERS = {dtype.itemsize: dtype for dtype in (torch.int8, torch.int16, torch.int32, torch.int64)}
_STALE = (
    "An index, edge list or buffer on the device was written to through `.data` since ScaleGNN last used it. "
    "Write to the tensor itself, or pass a new one."
)


class Copy:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.values = [tensor.clone() for tensor in tensors]
        self.follow(tensors)

    def follow(self, tensors: Sequence[Tensor]) -> None:
        self.identity = _identity(tensors)
        self._held = [] if self.identity is None else list(tensors)  # so that no other tensor gets their memory


def find_equal(known: Sequence[tuple[Copy, T]], tensors: Sequence[Tensor]) -> T | None:
    """The result that is listed with a copy of `tensors`, which have the copies' shapes, dtypes and devices.

    To compare on a device, the host must wait. So it trusts the very same tensors, unless their version has changed,
    and leaves the comparison to the device, which ends the run if it fails.
    """
    if (identity := _identity(tensors)) is not None:
        for copy, result in known:
            if copy.identity == identity:
                for old, new in zip(copy.values, tensors, strict=True):
                    torch._assert_async((_bits(old) == _bits(new)).all(), _STALE)
                return result
    for copy, result in known:
        if all(map(have_same_bits, copy.values, tensors)):
            copy.follow(tensors)
            return result
    return None


def once_for(tensors: Sequence[Tensor], memo: Memo, key: Hashable, build: Callable[[], T], keeps: int = 4) -> T:
    """`build()`, or an earlier result for the same values. So many are kept for each `key` and shape."""
    shapes = tuple((tensor.shape, tensor.dtype, tensor.device) for tensor in tensors)
    known: list[tuple[Copy, T]] = memo.get((key, shapes), list)
    if (result := find_equal(known, tensors)) is None:
        result = build()
        known[:] = [*known, (Copy(tensors), result)][-keeps:]
    return result


def have_same_bits(old: Tensor, new: Tensor) -> bool:
    return old.dtype == new.dtype and torch.equal(_bits(old), _bits(new))


def _bits(tensor: Tensor) -> Tensor:
    """NaN would differ from itself."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.view(_INTEGERS[tensor.itemsize]) if tensor.is_floating_point() else tensor


def _identity(tensors: Sequence[Tensor]) -> list[tuple[object, ...]] | None:
    if any(tensor.is_cpu or tensor.is_inference() for tensor in tensors):
        return None
    return [(id(tensor), tensor.data_ptr(), tensor.stride(), tensor._version) for tensor in tensors]
