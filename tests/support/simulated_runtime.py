"""The simulated device's `torch.cuda.cudart()`: it locks the host's pages by the rules of CUDA's runtime."""

import math
import mmap
import threading
from pathlib import Path

SUCCESS = 0
INVALID_VALUE = 1
OUT_OF_MEMORY = 2
ALREADY_REGISTERED = 712
NOT_REGISTERED = 713
NOT_SUPPORTED = 801
READ_ONLY = 8


class Runtime:
    """An error is returned, and also raised by the same thread's next launch, as torch does on a GPU.

    Attributes:
        locked: The bytes of each locked run of memory, by its address.
        limit: How many bytes may be locked in all.
        locks_read_only: Whether it takes that flag, without which it refuses pages that cannot be written to.
        faults: What would have let a real device read freed memory. A finalizer would swallow an exception.
    """

    def __init__(self):
        self.locked = {}
        self.limit = math.inf
        self.locks_read_only = True
        self.faults = []
        self._in_use = set()  # by work that the host has not waited for
        self._thread = threading.local()

    def cudaHostRegister(self, address, nbytes, flags):
        if flags & READ_ONLY and not self.locks_read_only:
            return self._fail(NOT_SUPPORTED)
        if nbytes == 0 or not _is_mapped(address, nbytes, "r" if flags & READ_ONLY else "w"):
            return self._fail(INVALID_VALUE)
        if any(start < address + nbytes and address < start + size for start, size in self.locked.copy().items()):
            return self._fail(ALREADY_REGISTERED)
        if sum(self.locked.values()) + nbytes > self.limit:
            return self._fail(OUT_OF_MEMORY)
        self.locked[address] = nbytes
        return SUCCESS

    def cudaHostUnregister(self, address):
        if address not in self.locked:
            self.faults.append("Memory was unlocked that is not locked.")
            return self._fail(NOT_REGISTERED)
        if address in self._in_use:
            self.faults.append("Memory was unlocked while the device may be using it.")
        if not _is_mapped(address, self.locked.pop(address), "r"):
            self.faults.append("Memory was freed while it was locked.")
        return SUCCESS

    def use(self, tensor):
        """Note that the device works on a host tensor. Returns whether all of that is locked."""
        first = tensor.data_ptr()
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        for start, size in self.locked.copy().items():
            if start <= first and first + (last + 1) * tensor.itemsize <= start + size:
                self._in_use.add(start)
                return True
        return False

    def synchronize(self):
        self._in_use.clear()

    def raise_last_error(self):
        if error := vars(self._thread).pop("error", SUCCESS):
            raise RuntimeError(f"CUDA error {error}, of an earlier call in this thread.")

    def _fail(self, error):
        self._thread.error = error
        return error


def _is_mapped(address, nbytes, permission):
    reached = address - address % mmap.PAGESIZE
    for span, permissions, *_ in map(str.split, Path("/proc/self/maps").read_text().splitlines()):
        start, end = (int(bound, 16) for bound in span.split("-"))
        if start <= reached < end and permission in permissions:
            reached = end
    return reached >= address + nbytes
