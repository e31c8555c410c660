"""Ends a job whose ranks wait in different collectives, within seconds.

A rank that has made no collective for a while posts its journal, and rank 0 compares those that it has. Only an order
of calls that can never finish is a fault, so a rank may be as slow as it likes.
"""

import atexit
import json
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import torch.distributed as dist

from lightning_scalegnn.comm import process_groups
from lightning_scalegnn.comm.journal import DEFAULT_GROUP, JOURNAL, USERS_GROUP, Event, Journal, disorder
from lightning_scalegnn.comm.ledger import OUT_OF_STEP_ADVICE
from lightning_scalegnn.comm.mpi import library, progress
from lightning_scalegnn.utils.callsite import is_users

_POLL_SECONDS = 1.0
_QUIET_POLLS = 2  # before a rank posts its journal


class StallWatch:
    """Lasts as long as the default group, since ranks also meet between runs, as in `trainer.save_checkpoint`.

    Attributes:
        on_verdict: Tells the current run of a fault. It is `None` between runs.
    """

    def __init__(self) -> None:
        self.on_verdict: Callable[[str], object] | None = None
        self._world, self._rank = dist.group.WORLD, dist.get_rank()
        self._over = threading.Event()
        self._latest: Event | None = None
        self._quiet_polls = 0
        self._is_posted = False
        self._connect()
        self._thread = threading.Thread(target=self._watch, name="scalegnn-stalls", daemon=True)
        self._thread.start()
        atexit.register(self._stop)

    def _connect(self) -> None:
        self._store = dist.distributed_c10d._get_default_store().clone()  # type: ignore[attr-defined]
        self._judged: object = None

    def _stop(self) -> None:
        self._over.set()
        self._thread.join(_POLL_SECONDS)  # A thread that is inside torch when Python exits aborts the process.

    def _watch(self) -> None:
        while not self._over.wait(_POLL_SECONDS) and dist.group.WORLD is self._world:
            with suppress(dist.DistError):  # Rank 0 has ended, which the run's own watch reports.
                self._poll()

    def _poll(self) -> None:
        if not (groups := self._stalled_groups()):
            return
        # The first group is new after a fault, which leaves earlier journals behind.
        board: Any = dist.PrefixStore(f"scalegnn/stalls/{groups[0]}", self._store)
        if not self._is_posted:
            board.set(str(self._rank), _report())
            board.append("ranks", f"{self._rank} ")
            self._is_posted = True
        if self._rank == 0 and (ranks := board.get("ranks").decode()) and (groups[0], ranks) != self._judged:
            self._judged = groups[0], ranks
            keys = sorted(set(ranks.split()))
            if verdict := _verdict(dict(zip(map(int, keys), board.multi_get(keys), strict=True))):
                board.set("verdict", verdict)
        if board.check(["verdict"]):
            self._wake(board.get("verdict").decode(), groups)

    def _stalled_groups(self) -> list[str]:
        """This rank's groups, if it is stalled. A wait for a device is not seen, so in a run any silence counts."""
        latest = next(iter(list(JOURNAL.events)[-1:]), None)
        if latest is not self._latest:
            self._latest, self._quiet_polls, self._is_posted = latest, 0, False
        self._quiet_polls += 1
        may_wait = JOURNAL.is_waiting or self.on_verdict is not None
        is_stalled = may_wait and self._quiet_polls > _QUIET_POLLS and JOURNAL.verdict is None
        return list(JOURNAL.groups) if is_stalled else []

    def _wake(self, verdict: str, groups: list[str]) -> None:
        handles = process_groups.open_handles()
        if JOURNAL.groups[:1] != groups[:1]:
            return  # The run has failed meanwhile, and these are the next one's.
        JOURNAL.verdict = verdict
        if (on_verdict := self.on_verdict) is not None:
            on_verdict(verdict)
        time.sleep(2 * _POLL_SECONDS)  # The others must read it before their connections close.
        if self._latest is not None and self._latest.stream == (DEFAULT_GROUP, DEFAULT_GROUP):
            handles.append(self._world)
        elif self._latest is not None and self._latest.stream.name == USERS_GROUP:
            handles += [handle for handle, name in process_groups.names().items() if name == self._latest.stream.group]
        for handle in handles:
            process_groups.disconnect(handle)


class MpiStallWatch(StallWatch):
    """Under MPI each process has a store of its own, so journals travel as messages, and a verdict aborts the job."""

    def _connect(self) -> None:
        with progress.LOCK:
            self._ranks = library.load().COMM_WORLD.Dup()
        self._sending: list[Any] = []
        self._arriving: list[Any] = []
        self._journals: dict[int, str] = {}

    def _poll(self) -> None:
        with progress.LOCK:
            if self._stalled_groups() and JOURNAL.is_waiting and not self._is_posted:
                self._sending.append(self._ranks.isend((self._rank, _report()), 0))
                self._is_posted = True
            self._sending = [request for request in self._sending if not request.Test()]
            has_news = self._rank == 0 and self._receive()
        if has_news and (verdict := _verdict(self._journals)):
            print(f"Rank 0 aborts the job. {verdict}", file=sys.stderr, flush=True)
            time.sleep(0.2)  # The launcher must pass that on first.
            with progress.LOCK:
                library.load().COMM_WORLD.Abort(1)

    def _receive(self) -> bool:
        while (message := self._ranks.improbe()) is not None:
            self._arriving.append(message.irecv())
        tested = [(request, *request.test()) for request in self._arriving]
        self._arriving = [request for request, is_done, _ in tested if not is_done]
        self._journals.update(posted for _, is_done, posted in tested if is_done)
        return len(self._arriving) < len(tested)


@cache
def of_process(kind: type[StallWatch], _: object) -> StallWatch:
    """The one watch for a default group. Collective at first."""
    return kind()


def _report() -> str:
    """With the user's innermost line, which a collective does not note if the Trainer stands between them."""
    stack = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
    lines = [
        f"{frame.f_code.co_filename}:{line}" for frame, line in stack if is_users(frame.f_globals.get("__name__", ""))
    ]
    return json.dumps(
        {"journal": JOURNAL.as_lists(list(process_groups.names().values())), "line": next(iter(lines), None)}
    )


def _verdict(posted: dict[int, Any]) -> str | None:
    reports = {rank: json.loads(text) for rank, text in posted.items()}
    places = []
    for rank, event in disorder({rank: Journal.from_lists(*report["journal"]) for rank, report in reports.items()}):
        line = reports[rank]["line"]
        suffix = "" if line in (None, str(event.site)) else f" and waits at {line}"
        places.append(f"rank {rank} reached {event}{suffix}")
    return f"The ranks fell out of step: {'; '.join(places)}. {OUT_OF_STEP_ADVICE}" if places else None
