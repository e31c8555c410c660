"""Keeps MPI's requests moving. Most libraries advance them only inside a call, so a thread makes such calls."""

import atexit
import functools
import os
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from lightning_scalegnn.comm.mpi import library

LOCK = threading.RLock()  # around every call to MPI, so no more than `THREAD_SERIALIZED` is needed
_SPINS, _PAUSE, _THREAD_PAUSE = 200, 1e-4, 5e-4  # Sleeping matters where ranks outnumber the cores.
_TESTS = 8  # A test moves only so much through shared memory.


class Work(dist.Work):
    """`finish` runs once the requests are complete, and keeps their buffers alive until then."""

    def __init__(self, requests: Sequence[object], finish: Callable[[], object], timeout: timedelta | None) -> None:
        super().__init__()
        self._requests, self._timeout = list(requests), timeout
        self._finish: Callable[[], object] | None = finish
        _engine().add(self)

    def is_completed(self) -> bool:
        if not self.advance():
            return False
        finish, self._finish = self._finish, None
        if finish is not None:
            finish()
        return True

    def advance(self) -> bool:
        with LOCK:
            for _ in range(_TESTS):
                if self._requests and library.load().Request.Testall(self._requests):
                    self._requests = []
            return not self._requests

    def wait(self, timeout: timedelta | None = None) -> bool:
        timeout, start, spins = timeout or self._timeout, time.monotonic(), 0
        while not self.is_completed():
            if timeout is not None and time.monotonic() - start > timeout.total_seconds():
                raise dist.DistBackendError(f"MPI did not finish within {timeout}.")
            spins += 1
            if spins < _SPINS:
                os.sched_yield()
            else:
                time.sleep(_PAUSE)
        return True


class _Engine:
    def __init__(self) -> None:
        self._open: list[Work] = []
        self._device: int | None = None
        self._wanted, self._is_over = threading.Event(), False
        threading.Thread(target=self._run, name="scalegnn-mpi", daemon=True).start()
        atexit.register(self._stop)

    def add(self, work: Work) -> None:
        with LOCK:
            self._open.append(work)
            self._device = torch.cuda.current_device() if torch.cuda.is_initialized() else None
            self._wanted.set()

    def _run(self) -> None:
        while self._wanted.wait():
            time.sleep(_THREAD_PAUSE)
            if self._device is not None:  # A CUDA-aware library works on the calling thread's device.
                torch.cuda.set_device(self._device)
            with LOCK:
                if self._is_over:
                    return
                self._open = [work for work in self._open if not work.advance()]
                if not self._open:
                    self._wanted.clear()

    def _stop(self) -> None:
        """Before mpi4py finalises the library."""
        with LOCK:
            self._is_over = True


_engine = functools.cache(_Engine)
