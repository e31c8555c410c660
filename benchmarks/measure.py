"""The inside of a side's process: timing, memory, fingerprints of results, and the report to the harness."""

import ctypes
import gc
import importlib
import json
import platform
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

LIBRARIES = ["torch", "numba", "lightning", "torch_geometric", "torch_sparse", "pyg_lib", "dgl"]

# What a side wants printed beside its versions, by topic.
NOTES: dict[str, Any] = {}


class Measurement(NamedTuple):
    """A figure, and numbers on which all sides must agree (none, for a side that computes something else)."""

    value: float
    check: Sequence[float] = ()


def now() -> float:
    """The time in seconds, once the GPU has done its work."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_calls(work: Callable[[], Any], seconds: float = 0.3, calls: int = 3) -> tuple[float, Any]:
    """The median milliseconds of at least `calls` calls over at least `seconds`, and the last result."""
    start = now()
    work()  # compiles, and fills caches
    # Threads that have slept can share one core for a while after they wake. A long call has outlasted that.
    warm = now() + seconds if now() - start < 0.5 else 0
    while now() < warm:
        work()
    times: list[float] = []
    while len(times) < calls or sum(times) < seconds:
        result = None  # freed first, as a training step would
        start = now()
        result = work()
        times.append(now() - start)
    return 1000 * statistics.median(times), result


def fingerprint(*matrices: Any) -> list[float]:
    """Random projections of dense matrices, whose distances follow those of the matrices."""
    rng = np.random.default_rng(0)
    numbers = []
    for matrix in matrices:
        left, right = (rng.standard_normal((4, size)) for size in matrix.shape)
        numbers += ((left.astype(np.float32) @ matrix.detach().float().cpu().numpy()) * right).sum(1).tolist()
    return numbers


def peak_memory() -> float:
    """The most MB of private and shared anonymous memory since the last reset; on a GPU, of its tensors there."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 1e6
    # Linux keeps the exact peak only of all resident pages. Those of files, a store's too, stay.
    status = _status()
    return status["VmHWM"] - status["RssFile"]


@contextmanager
def watched_memory() -> Iterator[Callable[[], float]]:
    """The same peak where mapped files come and go, by looking every few milliseconds."""
    readings, done = [0.0], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            readings.append((status := _status())["RssAnon"] + status["RssShmem"])

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield lambda: max(readings)
    finally:
        done.set()


def _status() -> dict[str, float]:
    """In MB."""
    fields = (line.split() for line in Path("/proc/self/status").read_text().splitlines() if line.endswith(" kB"))
    return {name.rstrip(":"): int(size) * 1024 / 1e6 for name, size, _ in fields}


def reset_peak_memory() -> float:
    """Give freed memory back, so that using it again counts as growth. Returns the MB still held."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    return peak_memory()


def describe_process() -> str:
    versions = [f"{name} {sys.modules[name].__version__}" for name in LIBRARIES if name in sys.modules]
    notes = [f"{topic} {value}" for topic, value in NOTES.items()]
    return ", ".join([*notes, f"Python {platform.python_version()}", *versions])


def _main(module: str, function: str, arguments: str, report: str) -> None:
    cases = getattr(importlib.import_module(module), function)(**json.loads(arguments))
    Path(report).write_text(json.dumps([cases, describe_process()]))


if __name__ == "__main__":
    # The sides write their notes to the imported module, not to this second copy of it.
    importlib.import_module("benchmarks.measure")._main(*sys.argv[1:])
