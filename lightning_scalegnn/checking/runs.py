"""Which runs a check makes, and which of them it compares."""

import itertools
import math
import re
from datetime import timedelta
from typing import cast

import lightning.fabric
import lightning_fabric
from torch import nn
from torch.utils.data import DataLoader
from torch_geometric.data import Data, HeteroData

from lightning_scalegnn.checking import departures
from lightning_scalegnn.checking.forks import RankError, on_ranks
from lightning_scalegnn.checking.loops import Step, record_loop
from lightning_scalegnn.checking.recording import Recording, record
from lightning_scalegnn.checking.report import Axes, CheckReport, largest_differences
from lightning_scalegnn.loaders.loader import Loader
from lightning_scalegnn.session.grids import GridOptions
from lightning_scalegnn.strategy.packages import LightningModule

_IS_WRAPPED = lightning.fabric.is_wrapped, lightning_fabric.is_wrapped


def check(
    module: nn.Module,
    datamodule: object = None,
    grid: Axes = (2, 2, 2),
    *,
    step: Step | None = None,
    steps: int = 3,
    tolerance: float = 1e-3,
    timeout: timedelta = timedelta(minutes=10),
) -> CheckReport:
    """Run a few steps on a grid and on plain PyG, then print and return how they differ.

    The runs happen in forks of this process, on the CPU, so the module, the data and the random state stay as
    they are. Each fork needs the memory for its share, and the plain one for a whole batch.

    Args:
        module: A LightningModule of either Lightning package, or with `step` any model.
        datamodule: Any LightningDataModule, or `None` if the module has its own loaders. With `step`, a loader, a list
            of batches or a graph.
        grid: The ranks as `(x, y, z)`.
        step: For a plain loop: `step(model, batch)` returns the loss, or a tuple that starts with it.
        steps: Batches to train on, and at most to validate, test and predict on.
        tolerance: The largest relative difference that counts as rounding.
        timeout: How long one run may take before the check fails.
    """
    _check_kinds(module, datamodule, step)
    axes = _checked_arguments(module, grid, steps, timeout)
    report = CheckReport(axes, tolerance)

    def run(on: Axes | None, leader: Recording | None = None, as_written: bool = True) -> list[Recording]:
        def on_rank() -> Recording:
            if not as_written:
                departures.switch_off(module)
            seen = departures.watch()
            if step is None:
                recording = record(cast(LightningModule, module), datamodule, on, steps, leader)
            else:
                recording = record_loop(module, datamodule, step, on, steps)
            recording.departures = sorted(seen)
            return recording

        try:
            return on_ranks(math.prod(on or ()), on_rank, timeout.total_seconds())
        except RankError as error:
            place = "plain PyG" if on is None else f"the grid {on}"
            report.error, report.traceback = f"The run on {place} stopped. {error}", error.details
            raise

    def compare(title: str, ranks: list[Recording], reference: Axes | None, as_written: bool = True) -> None:
        (expected,) = run(reference, ranks[0], as_written)
        report.differences[title] = largest_differences([rank.values for rank in ranks], expected.values)

    try:
        ranks = run(axes)
        report.gathers = ranks[0].gathers
        if used := " and ".join(ranks[0].departures):
            compare(f"Grid {axes} against one rank, with {used} on", ranks, (1, 1, 1))
            compare(f"Grid {axes} against plain PyG, with {used} off", run(axes, None, False), None, False)
        else:
            compare(f"Grid {axes} against plain PyG", ranks, None)
    except RankError as error:
        report.fixed_indices = re.findall(r"FixedIndexError: At (.+?:\d+), ", str(error))[:1]
        if "CollectiveError" not in str(error):  # That one names its lines itself.
            print(report.traceback, end="")
    print(report)
    return report


def _check_kinds(module: object, data: object, step: object) -> None:
    if step is None and not isinstance(module, LightningModule):
        raise TypeError(
            f"`module` is a {type(module).__name__}, but must be a LightningModule. For a plain model, pass its "
            "loader and `step`, a function from the model and a batch to the loss."
        )
    if step is None:
        return
    if not callable(step):
        raise TypeError(f"`step` is {step!r}, but must be a function from the model and a batch to the loss.")
    if not isinstance(module, nn.Module):
        raise TypeError(f"`module` is a {type(module).__name__}, but must be a `torch.nn.Module`.")
    if any(is_wrapped(value) for is_wrapped in _IS_WRAPPED for value in (module, data)):
        raise TypeError("The model or its loader was set up by Fabric, which the check does itself. Check them before.")
    if not isinstance(data, Loader | DataLoader | Data | HeteroData | list | tuple):
        raise TypeError(
            f"With `step`, the second argument must be a loader, a list of batches or a graph, but it is a "
            f"{type(data).__name__}."
        )


def _checked_arguments(module: nn.Module, grid: Axes, steps: int, timeout: timedelta) -> Axes:
    if any(tensor.device.type != "cpu" for tensor in itertools.chain(module.parameters(), module.buffers())):
        raise ValueError(
            "The check runs on the CPU, but the module is on another device. Check it before moving it, and with no "
            "table on `meta`."
        )
    if type(steps) is not int or steps < 1:
        raise ValueError(f"`steps` is {steps!r}, but must be a whole number of 1 or more.")
    if not isinstance(timeout, timedelta):
        raise TypeError(f"`timeout` is {timeout!r}, but must be a `timedelta`, such as `timedelta(minutes=5)`.")
    axes = GridOptions.parse(grid, None).axes
    if axes is None:
        raise ValueError('`grid` is "auto", but the check has no devices to choose from. Pass sizes such as (2, 2, 2).')
    return axes
