"""Makes the next batch while a step runs: in a thread, and for a device on a stream of its own."""

import time
from collections.abc import Iterator
from concurrent.futures import Future
from typing import NamedTuple

import torch

from lightning_scalegnn.batch.sharded_batch import ShardedBatch
from lightning_scalegnn.comm import Grid
from lightning_scalegnn.embedding.requests import Request
from lightning_scalegnn.sampling import LocalBatch
from lightning_scalegnn.utils.device import on_stream, side_stream, using
from lightning_scalegnn.utils.prefetch import in_new_thread, worker_named

_QUICK_SECONDS = 0.002  # Making such a batch is mostly Python, so a thread would only fight the step for its lock.


class Prepared(NamedTuple):
    """The next batch, as far as it has been made."""

    local: LocalBatch
    request: Request | None = None  # for the rows of the walks' table
    sharded: ShardedBatch | None = None  # if its sizes have travelled ahead of it


class Feed:
    """The batches of one epoch.

    Args:
        count: How many there are.
        is_ahead: Whether to use the thread.
    """

    def __init__(self, batches: Iterator[Prepared], count: int, grid: Grid, is_ahead: bool) -> None:
        self._batches = batches
        self._left = count
        self._device = grid.device
        self._is_ahead = is_ahead
        # Several ranks must all have the next batch or none, since its sizes travel at the end of the step.
        self._quick = _QUICK_SECONDS if grid.world.size == 1 and grid.device.type == "cpu" else 0.0
        self._seconds = 0.0  # that the latest batch took to make
        self._future: Future[Prepared] | None = None
        self.upcoming: Prepared | None = None

    def take(self) -> Prepared:
        if self._is_ahead and self._future is None and self.upcoming is None and self._device.type != "cpu":
            # The graph moves in with the first batch, and no step runs. On a CPU the training thread makes that one.
            self._start(on_all_cores=True)
        prepared = self.peek() or self._next()
        self.upcoming = None
        self._left -= 1
        if self._is_ahead and self._left and self._seconds >= self._quick:
            self._start()
        return prepared

    def peek(self) -> Prepared | None:
        """The next batch, if the thread was asked for one."""
        if self._future is not None:
            future, self._future = self._future, None
            self.upcoming = future.result()
            if self._device.type != "cpu":
                computing = torch.accelerator.current_stream(self._device)
                computing.wait_stream(side_stream(self._device))
                for tensor in self.upcoming.local.on_device:
                    tensor.record_stream(computing)  # Or the sampler could reuse its memory while the step reads it.
        return self.upcoming

    def _start(self, on_all_cores: bool = False) -> None:
        if self._device.type != "cpu":
            # The sampler then ends no sooner than the last step, which keeps the host from running far ahead.
            side_stream(self._device).wait_stream(torch.accelerator.current_stream(self._device))
        worker = worker_named("sampler")  # It makes one batch at a time, for all loaders.
        self._future = worker.submit(in_new_thread, self._make) if on_all_cores else worker.submit(self._make)

    def _make(self) -> Prepared:
        with using(self._device) if self._device.type == "cpu" else on_stream(side_stream(self._device)):
            return self._next()

    def _next(self) -> Prepared:
        start = time.perf_counter()
        prepared = next(self._batches)
        self._seconds = time.perf_counter() - start
        return prepared
