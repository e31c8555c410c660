"""The inside of a side's process: timing, fingerprints of results, and the report to the harness."""

import importlib
import json
import platform
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

LIBRARIES = ["torch", "numba", "lightning", "torch_geometric", "torch_sparse", "pyg_lib", "dgl"]


class Measurement(NamedTuple):
    """A figure, and numbers on which all sides must agree (none, for a side that computes something else)."""

    value: float
    check: Sequence[float] = ()


def time_calls(work: Callable[[], Any], seconds: float = 0.3, calls: int = 3) -> tuple[float, Any]:
    """The median milliseconds of at least `calls` calls over at least `seconds`, and the last result."""
    work()  # compiles, and fills caches
    # Threads that have slept can share one core for a while after they wake.
    warm = time.perf_counter() + seconds
    while time.perf_counter() < warm:
        work()
    times: list[float] = []
    while len(times) < calls or sum(times) < seconds:
        result = None  # freed first, as a training step would
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times), result


def fingerprint(*matrices: Any) -> list[float]:
    """Random projections of dense matrices, whose distances follow those of the matrices."""
    rng = np.random.default_rng(0)
    numbers = []
    for matrix in matrices:
        left, right = (rng.standard_normal((4, size)) for size in matrix.shape)
        numbers += ((left @ matrix.detach().double().cpu().numpy()) * right).sum(1).tolist()
    return numbers


def _main(module: str, function: str, arguments: str, report: str) -> None:
    cases = getattr(importlib.import_module(module), function)(**json.loads(arguments))
    versions = [f"{name} {sys.modules[name].__version__}" for name in LIBRARIES if name in sys.modules]
    Path(report).write_text(json.dumps([cases, ", ".join([f"Python {platform.python_version()}", *versions])]))


if __name__ == "__main__":
    _main(*sys.argv[1:])
