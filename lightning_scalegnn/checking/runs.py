"""Which runs a check makes, and which of them it compares."""

import itertools
import math
import re
from datetime import timedelta

from lightning_scalegnn.checking import departures
from lightning_scalegnn.checking.forks import RankError, on_ranks
from lightning_scalegnn.checking.recording import Recording, record
from lightning_scalegnn.checking.report import Axes, CheckReport, largest_differences
from lightning_scalegnn.session.grids import GridOptions
from lightning_scalegnn.strategy.packages import LightningModule


def check(
    module: LightningModule,
    datamodule: object = None,
    grid: Axes = (2, 2, 2),
    *,
    steps: int = 3,
    tolerance: float = 1e-3,
    timeout: timedelta = timedelta(minutes=10),
) -> CheckReport:
    """Run a few steps on a grid and on plain PyG, then print and return how they differ.

    The runs happen in forks of this process, on the CPU, so the module, the data and the random state stay as
    they are. Each fork needs the memory for its share, and the plain one for a whole batch.

    Args:
        module: A LightningModule of either Lightning package.
        datamodule: Any LightningDataModule, or `None` if the module has its own loaders.
        grid: The ranks as `(x, y, z)`.
        steps: Batches to train on, and at most to validate, test and predict on.
        tolerance: The largest relative difference that counts as rounding.
        timeout: How long one run may take before the check fails.
    """
    axes = _checked_arguments(module, grid, steps, timeout)
    report = CheckReport(axes, tolerance)

    def run(on: Axes | None, leader: Recording | None = None, as_written: bool = True) -> list[Recording]:
        def on_rank() -> Recording:
            if not as_written:
                departures.switch_off(module)
            seen = departures.watch()
            recording = record(module, datamodule, on, steps, leader)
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


def _checked_arguments(module: object, grid: Axes, steps: int, timeout: timedelta) -> Axes:
    if not isinstance(module, LightningModule):
        raise TypeError(f"`module` is a {type(module).__name__}, but must be a LightningModule.")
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
