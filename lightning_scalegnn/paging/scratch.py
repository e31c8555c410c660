"""Tensors in mapped files. The files have no names, so they are private to the user and end with the process."""

import ctypes
import functools
import math
import mmap
import os
import tempfile
import weakref
from collections.abc import MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_scalegnn.utils.units import format_bytes
from scalegnn_kernels.buffers import Pool

_SHARED_FILE, _ALIGNMENT = 8 << 20, 64  # Tensors of under a quarter of this size share a file.
_TOLERANCE = 1.25
_SLACK = 1.5  # Idle files are kept up to this multiple of the most that was in use, as a new one's pages cost more.


class Scratch:
    def __init__(self, folder: str) -> None:
        self._files: weakref.WeakValueDictionary[int, _File] = weakref.WeakValueDictionary()
        self._pool = Pool(functools.partial(_new_file, folder, self._files), _SLACK)
        self._shared, self._used = memoryview(b""), 0

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        count = math.prod(shape)
        if (nbytes := count * dtype.itemsize) >= _SHARED_FILE // 4:
            return torch.frombuffer(self._pool.lend(nbytes), dtype=dtype).resize_(shape)
        if self._used + nbytes > len(self._shared):
            self._shared, self._used = self._pool.lend(_SHARED_FILE), 0
        offset, self._used = self._used, self._used + -(-nbytes // _ALIGNMENT) * _ALIGNMENT
        return torch.frombuffer(self._shared, dtype=dtype, count=count, offset=offset).resize_(shape)

    def files(self) -> list["_File"]:
        """Any thread may ask."""
        return [file for reference in self._files.valuerefs() if (file := reference())]

    def close(self) -> None:
        """Delete the idle files now, and the others once their tensors have died."""
        self._shared = memoryview(b"")
        self._pool.release()
        self._pool = Pool(self._pool.make, _SLACK)


def unmap(address: int, nbytes: int) -> None:
    """Take pages of a scratch file out of this process. Their contents stay, so it is safe at any time."""
    _libc().madvise(address - address % mmap.PAGESIZE, nbytes + address % mmap.PAGESIZE, mmap.MADV_DONTNEED)


def check_folder(folder: str) -> None:
    _File(folder, 1)


def _new_file(folder: str, files: MutableMapping[int, "_File"], nbytes: int) -> "_File":
    file = _File(folder, nbytes)
    files[id(file)] = file
    return file


class _File:
    """Mapped through libc, since Python's `mmap` would keep a descriptor open for each file."""

    def __init__(self, folder: str, size: int) -> None:
        self.touched = size  # what `Pool` counts
        try:
            with tempfile.TemporaryFile(dir=folder, prefix="scalegnn-") as file:
                # With its blocks reserved, a full disk is an error now and not a signal at the first write.
                getattr(os, "posix_fallocate", lambda fd, _, size: os.ftruncate(fd, size))(file.fileno(), 0, size)
                address = _libc().mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, file.fileno(), 0)
                if address == ctypes.c_void_p(-1).value:
                    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        except OSError as error:
            raise OSError(
                error.errno,
                f"`memory_budget` could not put a scratch file of {format_bytes(size)} in {folder} "
                f"({error.strerror}). Set `offload_dir` to an existing, writable folder with room, on a fast disk.",
            ) from None
        self._address, self._size = address, size
        weakref.finalize(self, _libc().munmap, address, size).atexit = False
        if hasattr(mmap, "MADV_HUGEPAGE"):  # Mapping a chunk then takes a few faults, not thousands.
            _libc().madvise(address, size, mmap.MADV_HUGEPAGE)

    @property
    def memory(self) -> np.ndarray:
        array: Any = (ctypes.c_ubyte * self._size).from_address(self._address)
        array.file = self  # It keeps the mapping alive.
        return np.frombuffer(array, np.uint8)

    def fits(self, nbytes: int) -> bool:
        """Only while it is cached: a write to an evicted page would first read the old contents back."""
        if not self._size / _TOLERANCE <= nbytes <= self._size:
            return False
        pages = np.ones(-(-self._size // mmap.PAGESIZE), np.uint8)
        _libc().mincore(self._address, self._size, pages.ctypes.data)
        return bool((pages[: nbytes // mmap.PAGESIZE] & 1).sum() >= nbytes // mmap.PAGESIZE / _TOLERANCE)

    def unmap(self) -> None:
        unmap(self._address, self._size)


@functools.cache
def _libc() -> ctypes.CDLL:
    libc, pointer, size, number = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes, libc.mmap.restype = [pointer, size, number, number, number, ctypes.c_int64], pointer
    libc.munmap.argtypes, libc.madvise.argtypes = [pointer, size], [pointer, size, number]
    libc.mincore.argtypes = [pointer, size, pointer]
    return libc
