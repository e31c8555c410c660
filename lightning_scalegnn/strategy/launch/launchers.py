"""Lightning's launchers, made to leave no rank behind. Each serves both Lightning packages."""

import atexit
import ctypes
import inspect
import multiprocessing
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from lightning.fabric.strategies.launchers.multiprocessing import _disable_module_memory_sharing
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import launchers
from lightning.pytorch.strategies.launchers.multiprocessing import _GlobalStateSnapshot, _WorkerOutput
from pytorch_lightning.strategies import launchers as standalone

from lightning_scalegnn import schema
from lightning_scalegnn.loaders import following
from lightning_scalegnn.strategy.launch import errors
from lightning_scalegnn.strategy.launch.environments import ranks_on_this_host
from lightning_scalegnn.strategy.refusals import check_callbacks

T = TypeVar("T")
U = TypeVar("U")
START_METHODS = ("popen", "spawn", "fork", "forkserver")

_PARENT = "SCALEGNN_PARENT_PID"
_STOPPED = "stopped by SIGTERM"
_PREDICTIONS = "predictions.pt"
_SCHEMA = "schema.pt"
_EXIT_SECONDS = 10
_OMP_PAUSE_SOFT = 1
_IMPORTER = os.getpid()
_scripts: list[subprocess.Popen] = []  # They outlast the Trainer that started them.
# By process id, since what this process starts or forks in its turn has another parent.
_parents = {os.getpid(): int(os.environ.pop(_PARENT))} if _PARENT in os.environ else {}


def choose(strategy: Any, start_method: str | None) -> "ScriptLauncher | ChildLauncher | None":
    """`None` for one device. A notebook cannot run itself again, so there the ranks are forked."""
    if strategy.world_size == 1:
        return None
    is_notebook = strategy._lightning.trainer.connectors.accelerator_connector._IS_INTERACTIVE
    return of_kind(strategy, start_method or ("fork" if is_notebook else "popen"), ScriptLauncher, ChildLauncher)


def of_kind(strategy: Any, start_method: str, for_scripts: Callable[..., T], for_children: Callable[..., U]) -> T | U:
    """A launcher of the one class or the other."""
    environment = strategy.cluster_environment
    if start_method == "popen" or environment.creates_processes_externally:
        is_torchruns = type(environment).__name__ == "TorchElasticEnvironment"  # It checks `devices` against its own.
        local_size = strategy.num_processes if is_torchruns else ranks_on_this_host(environment, strategy.num_processes)
        return for_scripts(environment, local_size, strategy.num_nodes)
    return for_children(strategy, start_method)


def starting_script() -> int | None:
    """The id of the process that has run this script again to make it a rank, if one has."""
    return _parents.get(os.getpid())


@contextmanager
def starting_scripts(launcher: Any) -> Iterator[None]:
    """Around the call that starts the other ranks, and gives `launcher` a new list of them."""
    os.environ[_PARENT] = str(os.getpid())
    try:
        yield
    finally:
        del os.environ[_PARENT]
        _scripts.extend(launcher.procs)


def child_preparation(start_method: str, args: object) -> Callable[[], None]:
    """In the parent. The result is what each child calls first."""
    if start_method == "fork":
        return partial(_after_fork, _release_openmp_threads(), signal.getsignal(signal.SIGTERM))
    return partial(_after_spawn, _GlobalStateSnapshot.capture(), args)


@contextmanager
def children_ended() -> Iterator[None]:
    """No process that is started in the block outlives it."""
    others = set(multiprocessing.active_children())
    try:
        yield
    finally:
        for process in set(multiprocessing.active_children()) - others:
            process.kill()
            process.join()


@standalone._SubprocessScriptLauncher.register
class ScriptLauncher(launchers._SubprocessScriptLauncher):
    """Every rank runs the whole script, started by rank 0 or by a tool such as torchrun."""

    def launch(self, function: Callable[..., T], *args: object, trainer: Any = None, **kwargs: object) -> T:
        def as_rank() -> T:
            with trainer.strategy._connected(starting_script()):
                return function(*args, **kwargs)

        check_callbacks(trainer, trainer.strategy._lightning, in_children=False)
        atexit.unregister(end_scripts)
        try:
            return super().launch(as_rank)
        except Exception:
            atexit.register(end_scripts)
            raise

    def _call_children_scripts(self) -> None:
        with starting_scripts(self):
            super()._call_children_scripts()


def end_scripts() -> None:
    """Rank 0 exits after a failed run, and takes along any rank that caught the error and went on."""
    deadline = time.monotonic() + _EXIT_SECONDS
    for process in _scripts:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))
        process.kill()


@standalone._MultiProcessingLauncher.register
class ChildLauncher(launchers._MultiProcessingLauncher):
    """The ranks are children of a process that only waits, and last for one call of the Trainer."""

    def launch(self, function: Callable[..., T], *args: object, trainer: Any = None, **kwargs: object) -> T:
        check_callbacks(trainer, trainer.strategy._lightning, in_children=True)
        stopped = trainer.strategy._lightning.utilities.exceptions.SIGTERMException
        prepare = child_preparation(self._start_method, args)

        def pass_on(number: int, _: object) -> None:
            if not self.procs:
                raise stopped
            self.kill(number)

        self.procs = []
        with children_ended(), ExitStack() as undo:
            if threading.current_thread() is threading.main_thread():  # No other may set a handler.
                earlier = signal.signal(signal.SIGTERM, pass_on)
                undo.callback(signal.signal, signal.SIGTERM, earlier or signal.SIG_DFL)
            folder = undo.enter_context(errors.received())
            if trainer.state.fn == "predict":
                function = partial(_predict, function, folder / _PREDICTIONS)
            result = super().launch(
                partial(_as_child, prepare, folder, trainer, function), *args, trainer=trainer, **kwargs
            )
            if (folder / _PREDICTIONS).exists():
                result = torch.load(folder / _PREDICTIONS, "cpu", weights_only=False)  # Its own rank wrote it.
            if (folder / _SCHEMA).exists():
                entries = torch.load(folder / _SCHEMA)
                schema.remember(trainer.lightning_module, schema.loaded(entries))
                following.restore(trainer.lightning_module, entries)
        if result == _STOPPED:
            raise stopped
        return result

    def _recover_results_in_main_process(self, worker_output: _WorkerOutput, trainer: Trainer) -> None:
        """Tables that were built on the `meta` device get their memory now."""
        module = trainer.lightning_module
        blank = [(name, p) for name, p in module.named_parameters(remove_duplicate=False) if p.is_meta]
        if blank and worker_output.weights_path is not None:
            state = torch.load(worker_output.weights_path, weights_only=True, mmap=True)
            filled = {id(p): torch.nn.Parameter(torch.empty_like(state[name]), p.requires_grad) for name, p in blank}
            for name, parameter in blank:
                owner, _, key = name.rpartition(".")
                module.get_submodule(owner)._parameters[key] = filled[id(parameter)]
        super()._recover_results_in_main_process(worker_output, trainer)


def _as_child(
    prepare: Callable[[], None], folder: Path, trainer: Any, function: Callable[..., T], /, *args: Any, **kwargs: Any
) -> T | str:
    """The parent waits for rank 0's result unless a rank fails, so no rank may exit quietly."""
    prepare()
    try:
        with trainer.strategy._connected(os.getppid()), errors.sent(folder, trainer.global_rank):
            is_fitting = trainer.state.fn == "fit"
            result = function(*args, **kwargs)
            if is_fitting and trainer.global_rank == 0:
                # The parent's module gets the weights, and what they stand for.
                module = trainer.lightning_module
                torch.save(schema.entry_of(module) | following.entry_of(module), folder / _SCHEMA)
            return result
    except trainer.strategy._lightning.utilities.exceptions.SIGTERMException as stop:
        trainer.state.status = type(trainer.state.status).INTERRUPTED
        trainer.strategy.on_exception(stop)
        for logger in trainer.loggers:
            logger.finalize("failed")
        trainer._teardown()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second signal must not cost the parent its result.
        return _STOPPED
    except (SystemExit, KeyboardInterrupt) as error:
        raise RuntimeError(f"Rank {trainer.global_rank} was ended by {error!r}.") from error


def _predict(predict: Any, path: Path, /, *args: object, **kwargs: object) -> Any:
    """Lightning returns nothing from a child, since a pipe would fill up. A file does not."""
    call, trainer = inspect.signature(predict).bind(*args, **kwargs), predict.__self__
    trainer.strategy._returns_predictions = call.arguments.get("return_predictions") is not False
    call.arguments["return_predictions"] = False
    if (result := predict(*call.args, **call.kwargs)) is not None and trainer.global_rank == 0:
        torch.save(result, path)


def _release_openmp_threads() -> bool:
    """A forked child inherits OpenMP's record of its threads but not the threads, and would wait for them."""
    if torch.get_num_threads() == 1 or os.getpid() != _IMPORTER:  # This may be such a child, and so wait itself.
        return False
    pause = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)
    return pause is not None and pause(_OMP_PAUSE_SOFT) == 0


def _after_fork(may_use_threads: bool, sigterm_handler: Callable[..., object] | int | None) -> None:
    signal.signal(signal.SIGTERM, sigterm_handler or signal.SIG_DFL)
    if not may_use_threads:
        torch.set_num_threads(1)


def _after_spawn(state: _GlobalStateSnapshot, args: object) -> None:
    """Lightning leaves both out for some start methods. With shared weights, every rank would update the same."""
    state.restore()
    _disable_module_memory_sharing(args)
