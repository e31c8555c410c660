"""Runs the sides of a benchmark in turn, checks that they agree, and prints their ratios."""

import itertools
import json
import math
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from benchmarks import ranks
from benchmarks.measure import Measurement

ROOT = Path(__file__).parent.parent
REHEARSED_NODES = 128


@dataclass(frozen=True)
class Options:
    """The command line's flags."""

    dgl_python: str | None
    sparse_python: str | None
    data: Path | None
    threads: int
    rounds: int
    nodes: int
    device: str
    graphs: list[str]
    cap: float
    curves: Path | None
    keep_search: bool
    plot: Path | None
    scaling_plot: Path | None
    other_tree: Path | None

    @property
    def is_rehearsal(self) -> bool:
        """Whether a GPU's table runs on the simulated device, where it should be as small as it can."""
        return self.device == "sim"

    @property
    def torch_device(self) -> torch.device:
        return torch.device("cpu") if self.device == "cpu" else torch.device(self.device, 0)

    @property
    def gpu_nodes(self) -> int:
        """Of a GPU's graph. By default they are as many as ogbn-products has."""
        return REHEARSED_NODES if self.is_rehearsal else 10 * self.nodes

    @property
    def timing(self) -> dict[str, Any]:
        """Keywords for `measure.time_calls`."""
        return {"seconds": 0, "calls": 1} if self.is_rehearsal else {}


@dataclass(frozen=True)
class Side:
    """One contestant.

    Attributes:
        function: Defined at a module's top level. Returns a `Measurement` for each case, by name.
        arguments: Keywords for this side alone, as JSON values.
        needs: The peer's environment, `"dgl"` or `"sparse"`; `None` is this one.
        threads: Overrides the common number.
        ranks: Run this many connected ranks of one thread each, and keep the largest of their figures.
        hosts: For each rank, the host from `hosts.two_hosts` that it runs on.
    """

    name: str
    function: Callable[..., dict[str, Measurement]]
    arguments: dict[str, Any] = field(default_factory=dict)
    needs: str | None = None
    threads: int | None = None
    ranks: int | None = None
    hosts: Sequence[int] = ()

    def python(self, options: Options) -> str | None:
        return sys.executable if self.needs is None else getattr(options, f"{self.needs}_python")


def compare(
    title: str,
    sides: Sequence[Side],
    options: Options,
    unit: str = "ms",
    tolerance: float = 1e-4,
    against_best: bool = True,
    **arguments: Any,
) -> dict[str, dict[str, float]]:
    """Print the medians of each side, and the best peer's over those of the first side. Lower figures are better.

    Args:
        tolerance: How far checks may differ, relative to their size.
        against_best: `False` prints each side's ratio to the first, in place of the best peer's.
        arguments: Keywords for every side, as JSON values.

    Returns:
        The medians, by side and then by case.
    """
    print(f"\n## {title}\n", flush=True)
    for side in sides:
        if side.python(options) is None:
            print(f"Left out: {side.name}, which needs --{side.needs}-python.")
    sides = [side for side in sides if side.python(options) is not None]

    runs: dict[str, list[dict[str, Measurement]]] = {side.name: [] for side in sides}
    versions = {}
    for turn in range(options.rounds):
        for side in reversed(sides) if turn % 2 else sides:
            cases, versions[side.name] = run_side(side, options, **arguments)
            runs[side.name].append(cases)
            _check_agreement(side.name, cases, runs[sides[0].name][0], tolerance)

    medians = {
        name: {case: statistics.median(run[case].value for run in rounds) for case in rounds[0]}
        for name, rounds in runs.items()
    }
    for name, libraries in versions.items():
        print(f"- {name}: {libraries}")
    (_print_against_best if against_best else _print_against_first)(medians, unit)
    return medians


def run_side(side: Side, options: Options, **arguments: Any) -> tuple[dict[str, Measurement], str]:
    """Run a side in a fresh process. Returns its measurements, and the versions of the libraries that it used."""
    if side.ranks:
        results = ranks.run(side.ranks, side.function, arguments | side.arguments, side.hosts, options.device)
        cases, versions = results[0]
        return {case: max(rank[case] for rank, _ in results) for case in cases}, versions
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        process = subprocess.run(**launch(side, options, str(report), **arguments), capture_output=True, text=True)
        if process.returncode:
            raise SystemExit(f"{side.name} failed with status {process.returncode}:\n{process.stderr}")
        cases, versions = json.loads(report.read_text())
    return {case: Measurement(*fields) for case, fields in cases.items()}, versions


def launch(side: Side, options: Options, report: str, **arguments: Any) -> dict[str, Any]:
    """The keywords with which `subprocess` starts a side that writes its results to the file `report`."""
    threads = str(side.threads or options.threads)
    environment = os.environ | {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads, "DGLBACKEND": "pytorch"}
    call = [side.function.__module__, side.function.__name__, json.dumps(arguments | side.arguments), report]
    command = [os.path.abspath(side.python(options)), "-m", "benchmarks.measure", *call]
    return {"args": command, "cwd": ROOT, "env": environment}


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """In Markdown; the first row is the heading."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print()
    for label, *cells in [rows[0], ["-" * width for width in widths], *rows[1:]]:
        print("|", " | ".join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]), "|", flush=True)


def print_rows(heading: Sequence[str], rows: Iterable[Sequence[str]], seconds: float) -> None:
    """A table in Markdown whose rows are printed as they are measured. After so many seconds, no other is begun."""
    deadline = time.monotonic() + seconds
    print()
    for row in itertools.chain([heading, ["---"] * len(heading)], rows):
        print("|", " | ".join(row), "|", flush=True)
        if time.monotonic() > deadline:
            print(f"\nThis table's {seconds:.0f} s are over, so any further rows are left out.", flush=True)
            return


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe_machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    vectors = [name for name in ("avx512f", "avx2") if name in fields.get("flags", "").split()]
    name = fields.get("model name", platform.processor())
    return f"{name} ({vectors[0] if vectors else platform.machine()}), {count_cores()} cores"


def _check_agreement(name: str, cases: dict[str, Measurement], first: dict[str, Measurement], tolerance: float) -> None:
    for case, measurement in cases.items():
        got, expected = measurement.check, first[case].check
        if got and expected and not math.dist(got, expected) <= tolerance * math.hypot(*expected):
            raise SystemExit(f"{name} computes something else for '{case}': {got}, not {expected}.")


def _print_against_first(medians: dict[str, dict[str, float]], unit: str) -> None:
    first = next(iter(medians.values()))
    rows = [[unit, *(heading for case in first for heading in (case, "/ first"))]]
    for name, side in medians.items():
        rows.append([name])
        for case, base in first.items():
            rows[-1] += [f"{side[case]:.1f}", f"{side[case] / base:.2f}" if base else ""] if case in side else ["", ""]
    print_table(rows)


def _print_against_best(medians: dict[str, dict[str, float]], unit: str) -> None:
    ours, *peers = medians.values()
    ratios = {case: min(peer[case] for peer in peers) / ours[case] for case in ours} if peers else {}
    rows = [[unit, *medians, "best peer / first"]]
    for case in ours:
        ratio = f"{ratios[case]:.2f}" if ratios else ""
        rows.append([case, *(f"{side[case]:.2f}" for side in medians.values()), ratio])
    print_table(rows)
    if len(ratios) > 1:
        mean, lowest = statistics.geometric_mean(ratios.values()), min(ratios.values())
        print(f"\nGeometric mean of the ratios: {mean:.2f}; lowest: {lowest:.2f}")
