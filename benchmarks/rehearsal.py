"""Runs a GPU's tables on the tests' simulated device, tiny, so that a mistake in them costs no time on a GPU."""

import importlib
import os
import subprocess
import sys
import warnings
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.harness import ROOT

_TIME_KERNELS = {
    "shapes",
    "tiles",
}  # The other tables run the kernels' torch forms, since Triton's interpreter is slow.


def run_apart(names: list[str]) -> None:
    """In a process of its own, which sees no GPU, since the simulated device cannot be taken away again."""
    if not names:
        return
    print(f"Rehearsing {', '.join(names)} on the simulated device.", flush=True)
    command = [sys.executable, "-m", "benchmarks", "--device", "sim", "--threads", "1", *names]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    process = subprocess.run(command, cwd=ROOT, env=environment, **output)
    if process.returncode:
        sys.exit(f"{process.stdout}\nThe rehearsal failed, so nothing ran on a GPU. `--no-rehearsal` leaves it out.")


def install_device(tree: Path = ROOT) -> None:
    """That of a checkout. It must come before Triton's import."""
    sys.path.append(str(tree / "tests"))
    importlib.import_module("support.simulated_device")
    warnings.filterwarnings("error", "The Triton kernel")


def quickened(name: str) -> AbstractContextManager[Any]:
    """Around the table of this name."""
    if name in _TIME_KERNELS:  # A guard first checks its kernel on an example, whose hub is slow to interpret.
        return mock.patch.multiple("scalegnn_kernels.gpu.examples", ROW_LENGTHS=(0, 3, 1, 9, 0, 4, 2), COLUMNS=11)
    return without_triton()


def without_triton() -> AbstractContextManager[Any]:
    return mock.patch("scalegnn_kernels.gpu.guard.TRITON_DEVICES", set())


def trainer_options(precision: str = "32-true") -> dict[str, Any]:
    """What puts a Trainer on the simulated device."""
    device = importlib.import_module("support.simulated_device")
    options = {"accelerator": device.SimulatedAccelerator()}
    if precision != "32-true":
        options["plugins"] = device.mixed_precision(precision)
    return options
