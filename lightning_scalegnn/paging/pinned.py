"""A GPU's slow memory: pinned buffers of about their tensors' size, where torch's would have up to twice that."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from lightning_scalegnn.utils import device as devices
from lightning_scalegnn.utils import page_locks
from scalegnn_kernels.buffers import Pool

_LEAST_BYTES = 16 << 20  # A smaller tensor is torch's: its rounding costs less than a wait for the device.
_HEADROOM = 1.0625  # The next sample's tensor may be a little larger, and locking pages is slow.
_TOLERANCE = 1.25  # how much larger than its tensor a reused buffer may be


class PinnedBuffers:
    """A buffer serves another tensor once its own has died. Such a tensor's storage cannot grow."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = Pool(partial(_LockedBuffer, device))

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        nbytes = math.prod(shape) * dtype.itemsize
        if self._serves(nbytes):
            with suppress(MemoryError):
                memory = self._pool.lend(nbytes)
                devices.finish_all_streams(self._device)  # A copy of the buffer's last tensor may be on its way.
                return torch.frombuffer(memory, dtype=dtype).resize_(shape)
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=devices.can_pin(self._device))

    def pinned(self, tensor: Tensor) -> Tensor:
        """The same values in pinned memory."""
        if not self._serves(tensor.nbytes) or tensor.is_pinned():
            return devices.pinned(tensor, self._device)
        return self.empty(tensor.shape, tensor.dtype).copy_(tensor)

    def close(self) -> None:
        """Free the idle buffers now, and the others once their tensors have died."""
        self._pool.release()
        self._pool = Pool(self._pool.make)

    def _serves(self, nbytes: int) -> bool:
        return nbytes >= _LEAST_BYTES and page_locks.can_lock(self._device)


class _LockedBuffer:
    def __init__(self, device: torch.device, nbytes: int) -> None:
        self.touched = math.ceil(_HEADROOM * nbytes)  # what `Pool` counts
        self.memory = page_locks.new_pages(self.touched)
        self._lock = page_locks.lock(torch.frombuffer(self.memory, dtype=torch.uint8), device)
        if self._lock is None:
            raise MemoryError(f"The driver did not lock {self.touched} bytes.")

    def fits(self, nbytes: int) -> bool:
        return nbytes <= self.touched <= _TOLERANCE * nbytes
