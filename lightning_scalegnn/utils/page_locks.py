"""Host memory that a device can read and write itself, locked at its exact size through CUDA's or ROCm's runtime.

Only mappings that this package has made are locked. A user's tensor may get other memory at any time, as through
`share_memory_`, and the device would go on reading the pages that it had.
"""

import mmap
import os
import weakref
from contextlib import suppress

import torch
from torch import Tensor

from lightning_scalegnn.utils.device import finish_all_streams, using
from lightning_scalegnn.utils.prefetch import in_new_thread

# The flags of `cudaHostRegister`, which `hipHostRegister` shares.
_PORTABLE = 1
_MAPPED = 2
_READ_ONLY = 8


class PageLock:
    """A contiguous tensor's pages are locked for as long as this lives, and until the device has done its work."""

    def __init__(self, tensor: Tensor, device: torch.device) -> None:
        self.tensor = tensor
        weakref.finalize(self, _unlock, tensor, device, os.getpid()).atexit = False


_FILES: "weakref.WeakValueDictionary[int, PageLock]" = weakref.WeakValueDictionary()  # by address


def can_lock(device: torch.device) -> bool:
    return hasattr(torch.get_device_module(device), "cudart")


def new_pages(nbytes: int) -> mmap.mmap:
    """Memory to be locked. It is shared, since a fork would have to copy locked pages that are private."""
    pages = mmap.mmap(-1, nbytes)
    with suppress(AttributeError, OSError):  # the system has no huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def lock(tensor: Tensor, device: torch.device) -> PageLock | None:
    """For a tensor on `new_pages`. `None` if the driver refuses."""
    return _lock(tensor, device, _PORTABLE | _MAPPED)


def lock_file(tensor: Tensor, device: torch.device) -> PageLock | None:
    """For a tensor on a whole read-only map, whose pages all processes of a host share. Not every driver allows it."""
    found = _FILES.get(tensor.data_ptr())  # Pages cannot be locked twice.
    if found is None and (found := _lock(tensor, device, _PORTABLE | _MAPPED | _READ_ONLY)) is not None:
        _FILES[tensor.data_ptr()] = found
    return found


def _lock(tensor: Tensor, device: torch.device, flags: int) -> PageLock | None:
    def register() -> int:
        with using(device):
            return int(
                torch.get_device_module(device).cudart().cudaHostRegister(tensor.data_ptr(), tensor.nbytes, flags)
            )

    # A refusal stays behind as the thread's last error, which torch would raise at its next launch.
    return PageLock(tensor, device) if in_new_thread(register) == 0 else None


def _unlock(tensor: Tensor, device: torch.device, process: int) -> None:
    if os.getpid() == process:  # A forked child cannot use the device.
        with using(device):
            finish_all_streams(device)
            torch.get_device_module(device).cudart().cudaHostUnregister(tensor.data_ptr())
