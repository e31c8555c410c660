"""One attribute's rows on this rank, from the first time that a step needs them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_scalegnn.ops.executor import Executor
from lightning_scalegnn.tensor import TensorCache
from lightning_scalegnn.utils.device import upload
from lightning_scalegnn.utils.memory import is_held_elsewhere

Dtype = torch.dtype | None  # what floating-point attributes become, if the precision asks for it


class Placement(NamedTuple):
    """Where and as what a grid holds a batch's values."""

    executor: Executor
    device: torch.device
    dtype: Dtype

    def cast(self, value: Tensor) -> Tensor:
        """`value` on the device, in the batch's dtype."""
        if type(value) is not Tensor:
            value = value.to(self.device)
        elif value.device != self.device:
            value = upload(value, self.device)
        return value.to(self.dtype) if self.dtype and value.is_floating_point() else value

    def copied(self, value: Tensor) -> Tensor:
        """A copy of a tensor that must survive a write to the batch."""
        return self.executor.place(value).clone()


class LocalAttribute:
    """Calling it gives the rows. They serve later batches of the same nodes while nobody writes to them, or keeps them.

    It refers to no other attribute, so a module that keeps a batch's labels does not keep its features.

    Args:
        read: Returns a new copy of the graph's values.
        ahead: Such a copy, if one was read ahead.

    Attributes:
        cache: What was worked out from the graph's values.
    """

    __slots__ = ("_ahead", "_kept", "_placement", "_read", "_version", "cache")

    def __init__(self, read: Callable[[], Tensor], placement: Placement, ahead: Tensor | None = None) -> None:
        self._read = read
        self._placement = placement
        # A tensor of its own, so that the memory's count of holders tells whether the `LocalBatch` still lives.
        self._ahead = None if ahead is None else ahead.detach()
        self._kept: Tensor | None = None
        self._version = 0  # of `_kept`, when it was read
        self.cache = TensorCache()

    def __call__(self) -> Tensor:
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return self()
        kept = self._kept
        if kept is None or kept._version != self._version:
            kept = self._placement.cast(self._placement.executor.place(self._unshared()))
        elif is_held_elsewhere(self._placement.executor.stored(kept)):
            kept = kept.clone()  # The module has kept an earlier batch's tensor, which a write must not reach.
        self._kept = kept
        self._version = kept._version
        return kept.detach()  # A new tensor, so that `requires_grad_` ends with the step.

    def forget_ahead(self) -> None:
        """The graph's values have changed since."""
        self._ahead = None

    def _unshared(self) -> Tensor:
        """The graph's values, in memory that a step may write to."""
        ahead = self._ahead
        if ahead is None:
            return self._read()
        self._ahead = None  # Kept, it would outlive a cast or a copy to the device.
        return ahead.clone() if is_held_elsewhere(ahead) else ahead
