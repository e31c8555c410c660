"""Running the parts of a serial kernel on several threads.

Torch's OpenMP workers spin for milliseconds after each operation, and would compete with any other threads for
the cores. So the main thread lends its parts to those very workers. Plain threads serve where that is not possible.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from scalegnn_kernels.jit import helper

# Work is counted in simple operations on one element, of about a nanosecond each.
MIN_PART_WORK = 100_000
# Threads take parts as they finish, which evens out cores of unequal speed.
PARTS_PER_THREAD = 4

_Region = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_forked = False


def count_parts(work: int, per_thread: int = PARTS_PER_THREAD) -> int:
    """How many parts this much work is worth."""
    parts = work // MIN_PART_WORK
    if parts < 2 or (threads := torch.get_num_threads()) == 1:
        return 1
    return parts if parts < threads else threads * min(parts // threads, per_thread)


def launch(task: Callable[..., Any], parts: int, *args: Any) -> list[Any]:
    """Return `task(*args, part, parts)` for each part, computed on torch's number of threads."""
    if parts == 1:
        return [task(*args, 0, 1)]
    if (threads := torch.get_num_threads()) == 1:
        return [task(*args, part, parts) for part in range(parts)]

    pending = iter(range(parts))
    results: list[Any] = [None] * parts
    errors: list[BaseException] = []

    def drain(_: object = None) -> None:
        try:
            for part in pending:
                results[part] = task(*args, part, parts)
        except BaseException as error:  # it cannot cross OpenMP's C frames
            errors.append(error)

    # A forked child has OpenMP's records but not its threads, and another caller would start a second spinning team.
    if not _forked and threading.current_thread() is threading.main_thread() and (parallel := _openmp()):
        parallel(_Region(drain), None, threads, 0)
    else:
        others = [_pool().submit(drain) for _ in range(min(threads, parts) - 1)]
        drain()
        for other in others:
            if not other.cancel():
                other.result()
    if errors:
        raise errors.pop()
    return results


@helper
def even_range(size: int, part: int, parts: int) -> tuple[int, int]:
    """One of `parts` near-equal ranges of `range(size)`."""
    return size * part // parts, size * (part + 1) // parts


@helper
def row_range(indptr: np.ndarray, part: int, parts: int) -> tuple[int, int]:
    """One of `parts` ranges of rows with near-equal work, where a row costs as much as an entry."""
    start, stop = even_range(indptr[-1] + len(indptr) - 1, part, parts)
    return _row_at(indptr, start), _row_at(indptr, stop)


@helper
def _row_at(indptr: np.ndarray, work: int) -> int:
    low, high = 0, len(indptr) - 1
    while low < high:
        middle = (low + high) // 2
        if indptr[middle] + middle < work:
            low = middle + 1
        else:
            high = middle
    return low


@functools.cache
def _openmp() -> Any:
    """The call that opens a parallel region in torch's own OpenMP runtime, if it has one."""
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is not None:
        parallel.argtypes = [_Region, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        parallel.restype = None
    return parallel


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="scalegnn-kernel")


def _after_fork() -> None:
    global _forked
    _forked = True
    _pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
