"""Time to accuracy: training time until the validation score is within a point of NeighborLoader's best.

The best is that of one long run for each fan-out. Then each side searches on one seed: the fan-outs, then the batch
sizes at the best of them, then the learning rates. A run is abandoned once it is slower than its side's best so far.
Only the winner runs the other seeds. Trimming changes no result, so the peer searches in that form, the faster one.
"""

import itertools
import json
import math
import multiprocessing
import os
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks import graphs, trainees
from benchmarks.evaluator import Evaluator, check_against_pyg
from benchmarks.harness import Options, Side, launch, print_table
from benchmarks.trainees import SNAPSHOTS_PER_DOUBLING, Setting, Snapshot

OURS, UNIFORM = "scalegnn, neighbourhoods", "scalegnn, uniform"
UNCHANGED, TRIMMED = "NeighborLoader", "NeighborLoader, trimmed"
SIDES = (OURS, UNIFORM, UNCHANGED, TRIMMED)
# The likeliest winners come first, so that the others are abandoned early.
NEIGHBOURHOODS = {"fan_out": ((10, 3, 1), (5, 5, 5), (15, 10, 5)), "batch": (256, 64, 1024), "lr": (0.003, 0.01)}
SAMPLES = {"batch": (1 / 8, 1 / 32, 1 / 2), "lr": NEIGHBOURHOODS["lr"]}
NEAR = 2.0  # points below the target within which every snapshot is evaluated
PATIENCE = 4  # A later seed is abandoned after so many times the first one's time.
LEVEL = 0.1  # A run has levelled off if the last half of its time gained fewer points.


@dataclass
class Run:
    """An evaluation costs as much as many steps, so a snapshot is scored only when that is asked for."""

    setting: Setting
    evaluator: Evaluator
    snapshots: list[Snapshot] = field(default_factory=list)
    scores: dict[int, float] = field(default_factory=dict)
    ending: str = ""  # why it stopped, if not at the target

    @property
    def seconds(self) -> float:
        return self.snapshots[-1].seconds

    @property
    def best(self) -> float:
        return max(self.scores.values())

    def score(self, index: int) -> float:
        if index not in self.scores:
            self.scores[index] = self.evaluator.score(self.snapshots[index].weights)
        return self.scores[index]

    def time_to(self, target: float) -> float:
        """Looks back from the first snapshot known to be there, or from the last. Infinite if none is there."""
        known = min((index for index, score in self.scores.items() if score >= target), default=len(self.snapshots) - 1)
        for index in range(known, -1, -1):
            if self.score(index) < target - NEAR:
                break
        return min((self.snapshots[i].seconds for i, score in self.scores.items() if score >= target), default=math.inf)

    def has_levelled_off(self) -> bool:
        early = [score for index, score in self.scores.items() if self.snapshots[index].seconds <= self.seconds / 2]
        if not early or self.best >= max(early) + LEVEL:
            return False
        self.score_second_half()  # One poor snapshot must not end a run.
        return self.best < max(early) + LEVEL

    def score_second_half(self) -> None:
        for index, snapshot in enumerate(self.snapshots):
            if snapshot.seconds > self.seconds / 2:
                self.score(index)

    def curve(self) -> list[tuple[float, float]]:
        indices = sorted({*self.scores, *range(0, len(self.snapshots), SNAPSHOTS_PER_DOUBLING)})
        return [(round(self.snapshots[index].seconds, 3), round(self.score(index), 2)) for index in indices]


@dataclass
class Contestant:
    """A side's process, which holds the graph between runs."""

    name: str
    pipe: Connection
    evaluator: Evaluator
    cap: float
    versions: str = ""

    def train(self, setting: Setting, target: float, seed: int = 0, limit: float = math.inf, hint: float = 0) -> Run:
        """Train until the target, `limit` or the cap. `hint` is a likely time, which spares early evaluations."""
        run, end = Run(setting, self.evaluator), min(limit, self.cap)
        self.pipe.send((setting, seed))
        pause = min(hint, end) / 2 if hint else min(self.cap / 16, 1)
        while True:
            self.pipe.send(min(pause, end))
            run.snapshots += self.pipe.recv()
            run.score(len(run.snapshots) - 1)
            if run.time_to(target) < math.inf:
                break
            if run.seconds >= end:
                run.ending = "abandoned" if end == limit else "hit the cap"
                break
            if not hint and run.seconds >= self.cap / 16 and run.has_levelled_off():
                run.ending = "levelled off"
                break
            pause = 1.3 * run.seconds
        self.pipe.send(None)
        self.versions = self.pipe.recv()
        if run.time_to(target) < math.inf:
            run.ending = ""
        outcome = f"{run.ending} at {run.seconds:.2f} s" if run.ending else f"{run.time_to(target):.2f} s"
        steps = run.snapshots[-1].steps
        print(f"- {self.name}, {setting}, seed {seed}: {outcome} (best {run.best:.2f}, {steps} steps run)", flush=True)
        return run

    def search(self, target: float, start: Setting, done: Sequence[Run] = (), limit: float = math.inf) -> Run:
        """The fastest run; or, if none gets to the target, the one that comes closest."""
        runs = list(done)

        def leader() -> Run:
            return min(runs, key=lambda run: (run.time_to(target), -run.best))

        def attempt(setting: Setting) -> None:
            if all(run.setting != setting for run in runs):
                end = min([limit, *(run.time_to(target) for run in runs)])
                runs.append(self.train(setting, target, limit=end, hint=end if end < math.inf else 0))

        attempt(start)
        for option, values in (NEIGHBOURHOODS if start.fan_out else SAMPLES).items():
            best = leader().setting
            for value in values:
                attempt(best._replace(**{option: value}))
        return leader()


def run(options: Options) -> None:
    if options.sparse_python is None:
        print("\nLeft out: Time to accuracy, which needs --sparse-python.")
        return
    check_against_pyg()
    results = json.loads(options.curves.read_text()) if options.curves and options.curves.exists() else {}
    for name in options.graphs:
        if path := _graph(name, options):
            if options.keep_search and name not in results:
                raise SystemExit(f"--keep-search needs --curves, with a file that holds a search on {name}.")
            results[name] = _race(name, path, options, results[name] if options.keep_search else None)
            if options.curves:
                options.curves.write_text(json.dumps(results) + "\n")
    if options.plot and results:
        plot(results, options.plot)


def plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    figure = Figure(figsize=(1.2 + 4.2 * len(results), 3.6), layout="constrained")
    for axes, (name, result) in zip(figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True):
        for side in SIDES:
            axes.plot(*zip(*result["sides"][side]["curve"], strict=True), ".-", label=side)
        axes.axhline(result["target"], color="grey", linestyle=":", label="target")
        axes.set(title=name, xscale="log", xlabel="training time, s", ylabel=f"validation {result['metric']}, %")
        axes.set_ylim(result["target"] - 25, result["target"] + 3)
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter="{x:g}", minor_formatter="")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=min(5, 2 * len(results)))
    figure.savefig(path, dpi=150)


def _graph(name: str, options: Options) -> str | None:
    if name == "synthetic":
        return graphs.synthetic(options.nodes)
    if name == "few_labels":
        return graphs.few_labels(options.nodes * 300 // 245)
    return graphs.real(options.data, name).get(name)


def _race(name: str, path: str, options: Options, searched: dict[str, Any] | None) -> dict[str, Any]:
    """`searched` is an earlier result, whose target and settings are kept."""
    print(f"\n## Time to accuracy: {name}, at most {options.cap:g} s of training in a run\n", flush=True)
    graph = graphs.load(path)
    evaluator, metric = Evaluator(graph), "ROC AUC" if graph["y"].max() == 1 else "accuracy"
    with ExitStack() as stack:
        sides = {side: stack.enter_context(_started(side, path, evaluator, options)) for side in SIDES}
        target, runs = _search(sides, metric) if searched is None else _repeat(sides, searched)
        for seed in range(1, options.rounds):
            for side, (winner, *_) in runs.items():
                if (seconds := winner.time_to(target)) < math.inf:
                    runs[side].append(sides[side].train(winner.setting, target, seed, PATIENCE * seconds, seconds))
        for side in sides.values():
            print(f"- {side.name}: {side.versions}")

    summaries = {side: _summary(runs[side], target) for side in SIDES}
    _print_results(summaries)
    return {"metric": metric, "target": target, "cap": options.cap, "threads": options.threads, "sides": summaries}


def _search(sides: Mapping[str, Contestant], metric: str) -> tuple[float, dict[str, list[Run]]]:
    """The target, and each side's best run on the first seed."""
    # Trimming changes no result, so the faster form of the peer sets the target.
    first = _first(NEIGHBOURHOODS)
    long_runs = [sides[TRIMMED].train(first._replace(fan_out=f), math.inf) for f in NEIGHBOURHOODS["fan_out"]]
    for run in long_runs:
        run.score_second_half()
    target = max(run.best for run in long_runs) - 1
    print(f"- The target is a validation {metric} of {target:.2f}.")
    for run in long_runs:
        seconds = run.time_to(target)
        print(f"- {TRIMMED}, {run.setting}, seed 0: {f'{seconds:.2f} s' if seconds < math.inf else 'never there'}")

    trimmed = sides[TRIMMED].search(target, first, long_runs)
    runs = {OURS: [sides[OURS].search(target, trimmed.setting)]}
    runs[UNCHANGED] = [sides[UNCHANGED].train(trimmed.setting, target, hint=trimmed.time_to(target))]
    runs[UNIFORM] = [sides[UNIFORM].search(target, _first(SAMPLES), limit=trimmed.time_to(target))]
    runs[TRIMMED] = [trimmed]
    return target, runs


def _repeat(sides: Mapping[str, Contestant], searched: dict[str, Any]) -> tuple[float, dict[str, list[Run]]]:
    """The same from an earlier search. Its times only spare evaluations."""
    settings = {str(setting): setting for choices in (NEIGHBOURHOODS, SAMPLES) for setting in _all(choices)}
    target = searched["target"]
    runs: dict[str, list[Run]] = {}
    for side in (TRIMMED, OURS, UNCHANGED, UNIFORM):
        earlier = searched["sides"][side]
        limit = runs[TRIMMED][0].time_to(target) if side == UNIFORM else math.inf
        runs[side] = [sides[side].train(settings[earlier["setting"]], target, limit=limit, hint=earlier["seconds"])]
    return target, runs


def _all(choices: Mapping[str, Sequence[Any]]) -> list[Setting]:
    return [Setting(**dict(zip(choices, values, strict=True))) for values in itertools.product(*choices.values())]


def _first(choices: Mapping[str, Sequence[Any]]) -> Setting:
    return Setting(**{option: values[0] for option, values in choices.items()})


@contextmanager
def _started(name: str, path: str, evaluator: Evaluator, options: Options) -> Iterator[Contestant]:
    ours, theirs = multiprocessing.Pipe()
    peer = name in (UNCHANGED, TRIMMED)
    arguments = {"path": path, "descriptor": theirs.fileno(), "peer": peer, "trimmed": name == TRIMMED}
    side = Side(name, trainees.serve, arguments, needs="sparse" if peer else None)
    process = subprocess.Popen(**launch(side, options, os.devnull), pass_fds=[theirs.fileno()])
    theirs.close()
    try:
        ours.recv()  # The next side starts only once this one is idle.
        yield Contestant(name, ours, evaluator, options.cap)
    finally:
        process.kill()
        process.wait()


def _median(runs: list[Run], target: float) -> Run:
    return sorted(runs, key=lambda run: run.time_to(target))[len(runs) // 2]


def _summary(runs: list[Run], target: float) -> dict[str, Any]:
    """`seconds` is a lower bound where the median run has an `ending`."""
    median = _median(runs, target)
    curve, seconds = median.curve(), median.time_to(target)
    return {
        "setting": str(median.setting),
        "seconds": min(seconds, median.seconds),
        "ending": "" if seconds < math.inf else median.ending,
        "seeds": len(runs),
        "best": median.best,
        "curve": curve,
    }


def _print_results(summaries: dict[str, dict[str, Any]]) -> None:
    ours = min(summaries[OURS], summaries[UNIFORM], key=lambda side: (bool(side["ending"]), side["seconds"]))
    rows = [["", "best setting", "seeds", "best score", "median s", "/ our better"]]
    for name, side in summaries.items():
        seconds = f"over {side['seconds']:.2f}, {side['ending']}" if side["ending"] else f"{side['seconds']:.2f}"
        bound = "over " if side["ending"] else "under " if ours["ending"] else ""
        ratio = "" if side["ending"] and ours["ending"] else f"{bound}{side['seconds'] / ours['seconds']:.2f}"
        rows.append([name, side["setting"], str(side["seeds"]), f"{side['best']:.2f}", seconds, ratio])
    print_table(rows)
