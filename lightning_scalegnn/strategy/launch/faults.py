"""Ends a run on every rank once it has failed on one.

The news travels through the process group's key-value store, which works whatever collective a rank is stuck in.
"""

import faulthandler
import itertools
import multiprocessing
import os
import sys
import threading
import time
import traceback
import zlib
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import numpy as np
import psutil
import torch
import torch.distributed as dist

from lightning_scalegnn.comm import CollectiveError, World, process_groups
from lightning_scalegnn.comm.mpi import library, progress
from lightning_scalegnn.strategy.launch import rendezvous, stalls
from lightning_scalegnn.utils.device import finish_all_streams

T = TypeVar("T")
_POLL_SECONDS = 1.0
_ANSWER_SECONDS = 2.0  # for the store
_GRACE_SECONDS = 5.0  # for the other ranks to meet the same error
_PATIENCE_SECONDS = 20.0  # for a rank to raise by itself, before it is ended
_TEARDOWN_SECONDS = 20.0  # for a failed rank to get its weights back from a device
_runs = itertools.count()


class FaultWatch:
    """Lasts for one `fit`, `validate`, `test` or `predict`.

    Args:
        parent: The id of the process that started this rank, if the rank must not outlive it.
    """

    def __init__(self, parent: int | None) -> None:
        self._parent, self._over = parent, threading.Event()
        self._store: Any = None
        self._stalls: stalls.StallWatch | None = None
        self._cause: str | None = None
        self._device: torch.device | None = None  # one whose collectives no closed connection ends
        self._neighbour: tuple[int, psutil.Process] | None = None
        self._has_aborted = self._has_deadline = False
        self._thread = threading.Thread(target=self._watch, name="scalegnn-watch", daemon=True)
        self._thread.start()

    def connect(self) -> None:
        """Call once the process group exists."""
        run = f"scalegnn/{rendezvous.attempt()}/{next(_runs)}"
        self._store = dist.PrefixStore(run, _own_connection(dist.group.WORLD))
        self._stalls = stalls.of_process(stalls.StallWatch, dist.group.WORLD)
        self._stalls.on_verdict = self._note_cause

    def attach(self, world: World) -> None:
        """Collective. A rank that waits for its device notices no death, so each watches the next one of its host."""
        world.ledger.explain = self.explain
        if world.has_native_collectives:
            self._device, near = world.device, world.hosts.neighbours
            rank = near[(near.index(world.rank) + 1) % len(near)]
            pid, born = world.everyone.all_gather_object((os.getpid(), psutil.Process().create_time()))[rank]
            with suppress(psutil.Error):
                if abs((process := psutil.Process(pid)).create_time() - born) < 2:  # or it is in another container
                    self._neighbour = rank, process

    def require_sound_device(self) -> None:
        """Before the weights are saved."""
        if self._device is not None and not self._over.is_set():
            finish_all_streams(self._device)  # An abort may be what ends this wait.
        if self._has_aborted:
            raise RuntimeError(
                "A rank has failed, and the collectives that it left unfinished may have spoilt the weights. Use an "
                "earlier checkpoint."
            )

    def after_teardown(self) -> None:
        if self._has_deadline:
            faulthandler.cancel_dump_traceback_later()
            self._has_deadline = False

    def stop(self) -> None:
        if self._stalls is not None:
            self._stalls.on_verdict = None
        if self._device is not None and not self._over.is_set():
            _unless_stuck(lambda: self._store.set(f"done/{dist.get_rank()}", ""), _ANSWER_SECONDS)
        self._over.set()
        self._thread.join(_ANSWER_SECONDS)  # A thread that is inside torch when Python exits aborts the process.

    def explain(self) -> str | None:
        """The error of the first rank that failed, if one has."""
        _unless_stuck(self._read_cause, _ANSWER_SECONDS)
        return self._cause

    def fail(self, error: BaseException) -> bool:
        """Tell the other ranks. Returns whether all met this same error, which leaves them in step and connected."""
        self.stop()
        if self._store is None:
            return False
        is_reachable = _unless_stuck(lambda: self._store.add("left", 0), _ANSWER_SECONDS) is not None
        is_shared = is_reachable and bool(_unless_stuck(lambda: self._is_shared(error), 4 * _GRACE_SECONDS))
        if not is_shared and self._device is not None:
            self._abort("".join(traceback.format_exception(error)))
        if not is_shared:
            process_groups.close_all()
        if is_reachable:
            _unless_stuck(self._leave, 2 * _GRACE_SECONDS)
        return is_shared

    def _abort(self, cause: str) -> None:
        """Anything that waits for the device may now wait for ever, so the cause comes first, and then a deadline."""
        assert self._device is not None
        _say(f"ScaleGNN aborts the collectives of process {os.getpid()}. {cause}")
        self._has_aborted = self._has_deadline = True
        faulthandler.dump_traceback_later(_TEARDOWN_SECONDS, exit=True, file=2)  # It needs no interpreter lock.
        process_groups.abort_device_work(self._device)

    def _is_shared(self, error: BaseException) -> bool:
        store, is_shared = self._store, False
        if not isinstance(error, CollectiveError):
            message = f"{type(error).__name__}: {error}"
            place = traceback.extract_tb(error.__traceback__)[-1]
            store.compare_set("cause", "", f"Rank {dist.get_rank()} failed at {place[0]}:{place[1]} with {message}")
            if store.compare_set("message", "", message).decode() == message:
                store.add("alike", 1)
                is_shared = self._all_reach("alike")
        # The first verdict binds all, or a slow rank would keep the groups that the others have closed.
        return store.compare_set("verdict", "", "shared" if is_shared else "broken") == b"shared"

    def _leave(self) -> None:
        """Rank 0 keeps the store open until the others have read it."""
        self._store.add("left", 1)
        if dist.get_rank() == 0:
            self._all_reach("left")

    def _all_reach(self, counter: str) -> bool:
        deadline = time.monotonic() + _GRACE_SECONDS
        while self._store.add(counter, 0) < dist.get_world_size():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
        return True

    def _note_cause(self, cause: str) -> None:
        self._store.compare_set("cause", "", cause)

    def _read_cause(self) -> None:
        if self._cause is None and self._store is not None and self._store.check(["cause"]):
            self._cause = self._store.get("cause").decode()

    def _trouble(self) -> str | None:
        if self._parent is not None and _is_orphan(self._parent):
            return self._cause or "The process that started this rank has ended."
        try:
            if self._neighbour is not None and _is_gone(self._neighbour[1]):
                if not self._store.check([f"done/{self._neighbour[0]}"]):
                    self._store.compare_set("cause", "", f"Rank {self._neighbour[0]} was killed, or has crashed.")
                self._neighbour = self._neighbour[0], psutil.Process()
            self._read_cause()
        except dist.DistError:
            return self._cause or "Rank 0 has ended, or cannot be reached."
        return self._cause

    def _watch(self) -> None:
        """The last resort, for a rank that no closed connection wakes: one that waits on NCCL, or to connect."""
        while not self._over.wait(_POLL_SECONDS):
            if trouble := self._trouble():
                if self._device is not None and not self._over.wait(2 * _GRACE_SECONDS):
                    self._abort(trouble)
                elif not self._over.wait(0 if self._store is None else _PATIENCE_SECONDS):
                    _say(f"ScaleGNN ends process {os.getpid()}. {trouble}")
                    os._exit(1)
                return


class MpiWatch(FaultWatch):
    """MPI's launcher ends a job that loses a rank, and an abort ends it from any rank."""

    def connect(self) -> None:
        with progress.LOCK:
            self._ranks = _own_communicator()
        stalls.of_process(stalls.MpiStallWatch, dist.group.WORLD)

    def fail(self, error: BaseException) -> bool:
        self.stop()
        if not hasattr(self, "_ranks"):
            return False
        if not isinstance(error, CollectiveError):
            own = np.array([zlib.crc32(f"{type(error)} {error}".encode())])
            everyones = np.zeros(self._ranks.size, int)
            with suppress(dist.DistError):
                with progress.LOCK:
                    compared = progress.Work([self._ranks.Iallgather(own, everyones)], int, None)
                if compared.wait(timedelta(seconds=_GRACE_SECONDS)) and (everyones == own).all():
                    return True
        details = "".join(traceback.format_exception(error))
        print(f"Rank {self._ranks.rank} aborts the job.\n{details}", file=sys.stderr, flush=True)
        time.sleep(0.2)  # The launcher must pass that on first.
        with progress.LOCK:
            library.load().COMM_WORLD.Abort(1)
        return False


@cache
def _own_communicator() -> Any:
    return library.load().COMM_WORLD.Dup()


def _unless_stuck(call: Callable[[], T], seconds: float) -> T | None:
    """`None` if the store has ended with rank 0, or does not answer, as behind a link that was cut."""
    results: list[T] = []

    def attempt() -> None:
        with suppress(dist.DistError):
            results.append(call())

    thread = threading.Thread(target=attempt, name="scalegnn-store", daemon=True)
    thread.start()
    thread.join(seconds)
    return next(iter(results), None)


@cache
def _own_connection(_: object) -> dist.Store:
    """A client serves one call at a time, and the main thread may be waiting on its own."""
    return dist.distributed_c10d._get_default_store().clone()  # type: ignore[attr-defined]


def _is_orphan(parent: int) -> bool:
    """A fork server is its ranks' parent, and outlives the process that has asked it for them."""
    starter = multiprocessing.parent_process()
    return os.getppid() != parent or (starter is not None and not starter.is_alive())


def _is_gone(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.Error:
        return True


def _say(message: str) -> None:
    with suppress(OSError):
        print(message, file=sys.stderr, flush=True)
