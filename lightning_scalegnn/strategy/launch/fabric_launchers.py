"""Fabric's launchers, made to leave no rank behind, and the end of a script that has no call around its loop."""

import atexit
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib.machinery import PathFinder
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any, TypeVar

import lightning.fabric.connector
import torch
from lightning.fabric.strategies.launchers import _MultiProcessingLauncher, _SubprocessScriptLauncher
from lightning_fabric.strategies import launchers as standalone
from torch.distributed.constants import default_pg_timeout

from lightning_scalegnn.comm import CollectiveError
from lightning_scalegnn.session.batches import made_whole
from lightning_scalegnn.strategy.launch import errors, launchers

T = TypeVar("T")
_RESULT = "result.pt"
_running: dict[int, Any] = {}  # the launched strategy, by process id: a fork must leave its parent's alone


def choose(strategy: Any, start_method: str | None) -> "FabricScriptLauncher | FabricChildLauncher | None":
    """`None` for one device. A notebook cannot run itself again, so there the ranks are forked."""
    if strategy.world_size == 1:
        return None
    start_method = start_method or ("fork" if lightning.fabric.connector._IS_INTERACTIVE else "popen")
    return launchers.of_kind(strategy, start_method, FabricScriptLauncher, FabricChildLauncher)


@standalone._SubprocessScriptLauncher.register
class FabricScriptLauncher(_SubprocessScriptLauncher):
    """Every rank runs the whole script. The ranks stay connected after the call, until the script ends."""

    def launch(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        try:
            return super().launch(function, *args, **kwargs)
        except (Exception, KeyboardInterrupt) as error:
            _fail(error)
            raise

    def _call_children_scripts(self) -> None:
        with launchers.starting_scripts(self):
            super()._call_children_scripts()


@standalone._MultiProcessingLauncher.register
class FabricChildLauncher(_MultiProcessingLauncher):
    """The ranks are children of a process that only waits, and last for one function."""

    def launch(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        prepare = launchers.child_preparation(self._start_method, (args, kwargs))
        with launchers.children_ended(), _sigterm_passed_on(), errors.received() as folder:
            super().launch(partial(_as_child, prepare, folder, self._strategy, function), *args, **kwargs)
            return torch.load(folder / _RESULT, "cpu", weights_only=False)  # Its own rank wrote it.


@contextmanager
def _sigterm_passed_on() -> Iterator[None]:
    """The ranks get the signal, and end or run their own handlers. This process goes on waiting for them."""
    if threading.current_thread() is not threading.main_thread():  # No other may set a handler.
        yield
        return
    others = set(multiprocessing.active_children())

    def pass_on(number: int, frame: FrameType | None) -> None:
        ranks = set(multiprocessing.active_children()) - others
        for rank in ranks:
            rank.terminate()
        if callable(earlier):
            earlier(number, frame)
        elif not ranks:
            sys.exit(128 + number)

    earlier = signal.signal(signal.SIGTERM, pass_on)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier or signal.SIG_DFL)


def _as_child(
    prepare: Callable[[], None], folder: Path, strategy: Any, function: Callable[..., object], /, *args: Any, **kw: Any
) -> None:
    """The result goes into a file, since a pipe would fill up. The parent waits for it, so no rank may exit quietly."""
    prepare()
    try:
        with errors.sent(folder, strategy.local_rank):
            result = made_whole(function(*args, **kw))
            strategy.teardown()
            if strategy.local_rank == 0:
                torch.save(result, folder / _RESULT)
    except BaseException as error:
        strategy._stop(error)
        if isinstance(error, Exception):
            raise
        raise RuntimeError(f"Rank {strategy.global_rank} was ended by {error!r}.") from error


def keep_script_from_running_again() -> None:
    """PyG's `Sequential` imports the file that builds it. A script without a main guard would launch a second time."""
    script = sys.modules["__main__"]
    path = Path(getattr(script, "__file__", ""))
    # The name must stand for the script, and not for an installed package.
    found = PathFinder.find_spec(path.stem)
    if found is not None and found.origin == os.path.realpath(path):
        sys.modules.setdefault(path.stem, script)


def end_earlier_run() -> None:
    """A process has one launched strategy at a time, since each watches torch's default group."""
    if (earlier := _running.pop(os.getpid(), None)) is not None:
        earlier.teardown()


def end_with_script(strategy: Any) -> None:
    """Unless it is torn down before, the strategy ends with the script, or with an exception that nothing catches."""
    _running[os.getpid()] = strategy
    if strategy.world_size > 1:
        _hook_exceptions()
        atexit.unregister(_at_exit)
        atexit.register(_at_exit)  # Registered last, it runs while the threads that watch the ranks still do.


def forget(strategy: Any) -> None:
    if _running.get(os.getpid()) is strategy:
        del _running[os.getpid()]


def _fail(error: BaseException) -> None:
    if (strategy := _running.get(os.getpid())) is not None and strategy.world_size > 1:
        atexit.register(launchers.end_scripts)
        strategy._stop(error)


@cache
def _hook_exceptions() -> None:
    earlier = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, stack: TracebackType | None) -> None:
        earlier(kind, error, stack)
        try:
            _fail(error)
        except Exception as explained:
            print(explained, file=sys.stderr, flush=True)

    sys.excepthook = hook


def _at_exit() -> None:
    """Wait for the others, since they end if rank 0 does. If one is still in its loop, or fails, the job has failed."""
    if (strategy := _running.get(os.getpid())) is None:
        return
    deadline = time.monotonic() + (strategy._connection.timeout or default_pg_timeout).total_seconds()
    try:
        strategy._finish(keeps_tables=False)
    except Exception as error:
        if isinstance(error, CollectiveError) and time.monotonic() >= deadline:
            return  # Another rank has long work of its own to do.
        traceback.print_exception(error)
        launchers.end_scripts()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # Nothing else changes the status once Python is exiting.
