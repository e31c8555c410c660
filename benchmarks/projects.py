"""Projects: a training step of public projects' own models, against plain Lightning. `make bench-projects` runs it.

It needs the projects' environment, so `python -m benchmarks` does not list it.
"""

import argparse
import itertools
import logging
import math
import statistics
import time
import warnings
from importlib import import_module
from typing import Any, NamedTuple

import torch

from benchmarks import public_projects, ranks
from benchmarks.harness import describe_machine, print_rows
from benchmarks.measure import peak_memory, reset_peak_memory

TITLES = {
    "nequip": "NequIP",
    "schnetpack": "PaiNN",
    "neural_lam": "GraphLAM",
    "chemprop": "MPNN",
    "relbench": "RelBench",
}
DEFAULT = ["nequip", "schnetpack", "neural_lam", "chemprop"]
HEADING = ["Model", "plain ms", "plain MB", "speed on 1 rank", "speed on 2 ranks", "memory on 1", "memory on each of 4"]
COMPARED_STEPS = 2  # Four ranks take no more, as only their memory counts.
TOLERANCE = 2e-3


class Result(NamedTuple):
    milliseconds: float
    megabytes: float
    losses: list[float]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.projects", description=__doc__.splitlines()[0])
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"any of {', '.join(TITLES)} (default: the first four)"
    )
    parser.add_argument("--small", action="store_true", help="use the tests' sizes, whose figures mean nothing")
    parser.add_argument(
        "--steps", type=int, default=3, help="timed steps, after one that is not (default: %(default)s)"
    )
    parser.add_argument("--rounds", type=int, default=1, help="fresh processes for each side (default: %(default)s)")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in TITLES]:
        parser.error(f"no project is named {', '.join(unknown)}; choose from {', '.join(TITLES)}")
    if options.steps < 1 or options.rounds < 1:
        parser.error("--steps and --rounds must be at least 1")
    print(f"{describe_machine()}; torch {torch.__version__}; one thread for each rank")
    print("Speed is plain Lightning's time over ours. Memory is ours over plain Lightning's.")
    print_rows(HEADING, (_row(name, options) for name in options.names or DEFAULT), math.inf)


def _row(name: str, options: argparse.Namespace) -> list[str]:
    """The sides are known by their numbers of ranks, with 0 for plain Lightning."""
    runs: dict[int, list[Result]] = {0: [], 1: [], 2: []}
    for turn in range(options.rounds):
        for count in reversed(runs) if turn % 2 else runs:
            runs[count].append(_side(name, count, options.small, 1 + options.steps))
    runs[4] = [_side(name, 4, options.small, COMPARED_STEPS)]
    expected = runs[0][0].losses
    for count, results in runs.items():
        if not math.dist(results[0].losses, expected) <= TOLERANCE * math.hypot(*expected):
            raise SystemExit(f"{name} on {count} ranks has the losses {results[0].losses}, not {expected}.")
    times = {count: statistics.median(each.milliseconds for each in results) for count, results in runs.items()}
    memory = {count: statistics.median(each.megabytes for each in results) for count, results in runs.items()}
    ratios = times[0] / times[1], times[0] / times[2], memory[1] / memory[0], memory[4] / memory[0]
    return [TITLES[name], f"{times[0]:.0f}", f"{memory[0]:.0f}", *(f"{ratio:.2f}" for ratio in ratios)]


def _side(name: str, count: int, is_small: bool, steps: int) -> Result:
    """Of the slowest rank, and of the largest."""
    arguments = {"name": name, "is_plain": count == 0, "is_small": is_small, "steps": steps}
    results = [result for result, _ in ranks.run(max(count, 1), measure, arguments, (), "cpu")]
    milliseconds = max(result.milliseconds for result in results)
    return Result(milliseconds, max(result.megabytes for result in results), results[0].losses)


def measure(name: str, is_plain: bool, is_small: bool, steps: int) -> Result:
    """The memory is the peak growth after a small run. It includes the module, and leaves the dataset out."""
    project = public_projects.driver(name)
    warnings.simplefilter("ignore")
    for package in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
        logging.getLogger(package).setLevel(logging.ERROR)
    size = project.SMALL if is_small else project.FULL
    _train(project, project.SMALL, project.loader(project.SMALL, 1), is_plain)
    project.module(size)  # The first call may build a graph, and store it.
    loader = project.loader(size, steps)
    before = reset_peak_memory()
    ends, losses = _train(project, size, loader, is_plain)
    seconds = statistics.median(end - start for start, end in itertools.pairwise(ends))
    return Result(1000 * seconds, peak_memory() - before, losses[:COMPARED_STEPS])


def _train(project: Any, size: int, loader: Any, is_plain: bool) -> tuple[list[float], list[float]]:
    """When each step ended, and its loss."""
    from lightning_scalegnn import ScaleGNNStrategy

    ends: list[float] = []
    losses: list[float] = []

    def end_step(_: Any, __: Any, outputs: dict[str, torch.Tensor], *___: Any) -> None:
        losses.append(float(outputs["loss"]))
        ends.append(time.perf_counter())

    torch.manual_seed(0)
    watch = import_module(project.PACKAGE).callbacks.LambdaCallback(on_train_batch_end=end_step)
    strategy = "auto" if is_plain else ScaleGNNStrategy(strict=True, data_parallel=1, **project.OPTIONS)
    public_projects.trainer(project, strategy, callbacks=[watch], limit_val_batches=0).fit(project.module(size), loader)
    return ends, losses


if __name__ == "__main__":
    import_module("benchmarks.projects").main()  # The ranks find its functions under that name.
