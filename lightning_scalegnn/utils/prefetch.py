"""Prepares the next item of an iterator while the caller works on this one."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import torch

T = TypeVar("T")


def one_ahead(items: Iterator[T], thread: str) -> Iterator[T]:
    """`items` must not communicate, draw from a global generator, or yield `None`. Each name is one thread."""
    worker = worker_named(thread)
    item = next(items, None)
    while item is not None:
        upcoming = worker.submit(next, items, None)
        yield item
        item = upcoming.result()


def in_new_thread(work: Callable[[], T]) -> T:
    """`work()`, in a thread that ends with it. Unlike a named worker, it has all of the process's cores."""
    with ThreadPoolExecutor(1, "scalegnn-once") as thread:
        return thread.submit(work).result()


def wait_for_worker(name: str) -> None:
    """Until it has done all that it was given."""
    worker_named(name).submit(lambda: None).result()


def worker_named(name: str) -> ThreadPoolExecutor:
    return _worker(name, os.getpid())


@cache
def _worker(name: str, process: int) -> ThreadPoolExecutor:
    """One for each process, as a forked child has none of its parent's threads."""
    worker, threads = ThreadPoolExecutor(1, f"scalegnn-{name}"), torch.get_num_threads()
    # A second team of OpenMP threads would spin on the step's cores. Reading the count first stops torch from
    # resetting it, and setting ours again restores the default for other new threads.
    worker.submit(torch.get_num_threads)
    worker.submit(torch.set_num_threads, 1).result()
    torch.set_num_threads(threads)
    return worker
