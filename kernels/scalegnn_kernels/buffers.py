"""Recycling large CPU buffers, as faulting fresh pages in costs more than a kernel's pass over them.

A tensor borrows a mapping through a memoryview that only its storage refers to. So the view dies with the storage,
and autograd, which adds gradients in place if nothing else holds their storage, still does.
"""

import collections
import contextlib
import math
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

# The C allocator recycles smaller blocks well enough.
MIN_BYTES = 2**20
_HUGE_PAGE = 2**21
# How much larger or smaller than a buffer's first tensor a later one may be.
_TOLERANCE = 1.25
# How much the pool may hold, relative to the most that was in use at once.
_SLACK = 1.125

Allocate = Callable[[Sequence[int], torch.dtype], Tensor]
_entry_allocator: ContextVar[Allocate | None] = ContextVar("entry_allocator", default=None)


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """`torch.empty`, reusing the memory of large CPU tensors that have died. Their storage cannot grow."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < MIN_BYTES or torch.device(device).type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    # Unlike `view`, this leaves a tensor without a base.
    return torch.frombuffer(_pool.lend(nbytes), dtype=dtype).resize_(shape)


def per_entry(count: int, dtype: torch.dtype, device: torch.device | str) -> Tensor:
    """An empty vector with an element for each of a sparse matrix's entries."""
    allocate = _entry_allocator.get() if torch.device(device).type == "cpu" else None
    return torch.empty(count, dtype=dtype, device=device) if allocate is None else allocate((count,), dtype)


@contextlib.contextmanager
def entries_from(allocate: Allocate) -> Iterator[None]:
    """Matrices that this thread derives on the CPU get their arrays from `allocate`, which may map a file."""
    token = _entry_allocator.set(allocate)
    try:
        yield
    finally:
        _entry_allocator.reset(token)


def release_buffers() -> None:
    """Give the idle buffers back to the system, and forget the peak that bounds the pool."""
    _pool.release()


def idle_bytes() -> int:
    """What `release_buffers` would give back."""
    return _pool.idle_bytes()


class _Buffer:
    def __init__(self, nbytes: int) -> None:
        # Room to grow costs nothing until it is touched. The mapping is private, so a forked child has its own.
        capacity = math.ceil(nbytes * _TOLERANCE / _HUGE_PAGE) * _HUGE_PAGE
        self.memory = mmap.mmap(-1, capacity, access=mmap.ACCESS_COPY)
        self.first = self.touched = nbytes
        with contextlib.suppress(AttributeError, OSError):  # the system has no huge pages
            self.memory.madvise(mmap.MADV_HUGEPAGE, 0, nbytes // _HUGE_PAGE * _HUGE_PAGE)

    def fits(self, nbytes: int) -> bool:
        """Judged by the first tensor. If it grew with each one, the buffer would leave its size to a new one."""
        return self.first / _TOLERANCE <= nbytes <= self.first * _TOLERANCE


class Pool:
    """`make(nbytes)` returns a new buffer, with the members of `_Buffer`."""

    def __init__(self, make: Callable[[int], Any] = _Buffer, slack: float = _SLACK) -> None:
        self.make, self.slack = make, slack
        self.lock = threading.Lock()
        # A storage may die on any thread, even while that holds the lock, so it only joins this queue.
        self.returned: collections.deque[_Buffer] = collections.deque()
        self.idle: list[_Buffer] = []  # the longest idle first
        self.lent_bytes = self.peak_bytes = 0

    def lend(self, nbytes: int) -> memoryview:
        with self.lock:
            self._collect()
            fitting = (buffer for buffer in reversed(self.idle) if buffer.fits(nbytes))
            if buffer := next(fitting, None):
                self.idle.remove(buffer)
                buffer.touched = max(buffer.touched, nbytes)
            else:
                self._make_room(nbytes)
                buffer = self.make(nbytes)
            self.lent_bytes += buffer.touched
            self.peak_bytes = max(self.peak_bytes, self.lent_bytes)
        view = memoryview(buffer.memory)[:nbytes]
        weakref.finalize(view, self.returned.append, buffer).atexit = False
        return view

    def idle_bytes(self) -> int:
        with self.lock:
            self._collect()
            return sum(buffer.touched for buffer in self.idle)

    def release(self) -> None:
        with self.lock:
            self._collect()
            self.idle.clear()
            self.peak_bytes = self.lent_bytes

    def _collect(self) -> None:
        while self.returned:
            self.idle.append(self.returned.popleft())
            self.lent_bytes -= self.idle[-1].touched

    def _make_room(self, nbytes: int) -> None:
        needed = self.lent_bytes + nbytes
        excess = needed + sum(buffer.touched for buffer in self.idle) - self.slack * max(self.peak_bytes, needed)
        while excess > 0:
            excess -= self.idle.pop(0).touched


_pool = Pool()


def _after_fork() -> None:
    # The parent's lock may be held for good, and its buffers would be copied on the first write.
    global _pool
    _pool.idle.clear()
    _pool.returned.clear()
    _pool = Pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
