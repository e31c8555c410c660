"""Gives the holes in the C allocator's heap back to the system.

glibc holds on to freed blocks of up to 32 MB, and often cannot reuse them for torch's aligned tensors.
"""

import ctypes
import functools
import mmap
import os


class Heap:
    def __init__(self) -> None:
        self._floor = _private_bytes()

    def trim(self) -> None:
        if hasattr(_libc(), "malloc_trim"):
            _libc().malloc_trim(0)
        self._floor = _private_bytes()

    def trim_if_grown(self, nbytes: float) -> None:
        """Not sooner, since the pages must then be faulted in again."""
        self._floor = min(self._floor, private := _private_bytes())
        if private > self._floor + nbytes:
            self.trim()


def _private_bytes() -> int:
    """This process's resident memory that no file backs; 0 where the system does not tell."""
    try:
        resident, shared = os.pread(_statistics(os.getpid()), 128, 0).split()[1:3]
    except OSError:
        return 0
    return (int(resident) - int(shared)) * mmap.PAGESIZE


@functools.cache
def _statistics(process: int) -> int:
    return os.open(f"/proc/{process}/statm", os.O_RDONLY)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
