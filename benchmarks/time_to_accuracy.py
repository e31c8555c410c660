"""Time to accuracy: training time until the validation score is within a point of NeighborLoader's best.

The best is that of one long run for each fan-out. Then each side searches on one seed: three batch sizes, and the
other learning rate at the best of them. A run is abandoned once it is slower than its side's best so far. Only the
winner runs the other seeds.
"""

import json
import math
import multiprocessing
import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks import graphs, trainees
from benchmarks.evaluator import Evaluator, check_against_pyg
from benchmarks.harness import Options, Side, launch, print_table
from benchmarks.trainees import SNAPSHOTS_PER_DOUBLING, Setting, Snapshot

OURS, PEER, CLUSTERS, NO_EDGES = "scalegnn", "NeighborLoader", "ClusterLoader", "scalegnn, no edges"
# The likeliest winners come first, so that the others are abandoned early.
LEARNING_RATES = (0.003, 0.01)
BATCHES = {OURS: (1 / 8, 1 / 32, 1 / 2), PEER: (256, 64, 1024), CLUSTERS: (1 / 8, 1 / 32, 1 / 2)}
FAN_OUTS = [(5, 5, 5), (15, 10, 5)]
NEAR = 2.0  # points below the target within which every snapshot is evaluated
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
    spent: float  # on partitioning, where each run's clock starts
    evaluator: Evaluator
    cap: float

    def train(self, setting: Setting, target: float, seed: int = 0, limit: float = math.inf, hint: float = 0) -> Run:
        """Train until the target, `limit` or the cap. `hint` is a likely time, which spares early evaluations."""
        run, end = Run(setting, self.evaluator), min(limit, self.spent + self.cap)
        self.pipe.send((setting, seed))
        pause = (min(hint, end) - self.spent) / 2 if hint else min(self.cap / 16, 1)
        while True:
            self.pipe.send(min(self.spent + pause, end))
            run.snapshots += self.pipe.recv()
            run.score(len(run.snapshots) - 1)
            if run.time_to(target) < math.inf:
                break
            if run.seconds >= end:
                run.ending = "abandoned" if end == limit else "hit the cap"
                break
            if not hint and run.seconds - self.spent >= self.cap / 4 and run.has_levelled_off():
                run.ending = "levelled off"
                break
            pause = 1.5 * (run.seconds - self.spent)
        self.pipe.send(None)
        if run.time_to(target) < math.inf:
            run.ending = ""
        outcome = f"{run.ending} at {run.seconds:.2f} s" if run.ending else f"{run.time_to(target):.2f} s"
        steps = run.snapshots[-1].steps
        print(f"- {self.name}, {setting}, seed {seed}: {outcome} (best {run.best:.2f}, {steps} steps run)", flush=True)
        return run

    def search(self, target: float, done: list[Run]) -> Run:
        """The fastest run; or, if none gets to the target, the one that comes closest."""
        runs = list(done)

        def rank(run: Run) -> tuple[float, float]:
            return run.time_to(target), -run.best

        def attempt(setting: Setting) -> None:
            if all(run.setting != setting for run in runs):
                limit = min((run.time_to(target) for run in runs), default=math.inf)
                runs.append(self.train(setting, target, limit=limit, hint=limit if limit < math.inf else 0))

        for fan_out in FAN_OUTS if self.name == PEER else [()]:
            for batch in BATCHES[self.name]:
                attempt(Setting(batch, LEARNING_RATES[0], fan_out))
            leader = min((run for run in runs if run.setting.fan_out == fan_out), key=rank)
            for lr in LEARNING_RATES[1:]:
                attempt(leader.setting._replace(lr=lr))
        return min(runs, key=rank)


def run(options: Options) -> None:
    if options.sparse_python is None:
        print("\nLeft out: Time to accuracy, which needs --sparse-python.")
        return
    check_against_pyg()
    results = json.loads(options.curves.read_text()) if options.curves and options.curves.exists() else {}
    for name in options.graphs:
        paths = {name: graphs.synthetic(options.nodes)} if name == "synthetic" else graphs.real(options.data, name)
        if paths and (result := _race(name, paths[name], options)):
            results[name] = result
            if options.curves:
                options.curves.write_text(json.dumps(results) + "\n")
    if options.plot and results:
        plot(results, options.plot)


def plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    figure = Figure(figsize=(4.2 * len(results), 3.6), layout="constrained")
    for axes, (name, result) in zip(figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True):
        for colour, side in enumerate([OURS, PEER, CLUSTERS, NO_EDGES]):
            if side in result["sides"]:
                axes.plot(*zip(*result["sides"][side]["curve"], strict=True), ".-", color=f"C{colour}", label=side)
        axes.axhline(result["target"], color="grey", linestyle=":", label="target")
        axes.set(title=name, xscale="log", xlabel="training time, s", ylabel=f"validation {result['metric']}, %")
        bests = [side["best"] for side in result["sides"].values()]
        axes.set_ylim(min(bests) - 12, max(*bests, result["target"]) + 2)
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter="{x:g}", minor_formatter="")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=min(5, 2 * len(results)))
    figure.savefig(path, dpi=150)


def _race(name: str, path: str, options: Options) -> dict[str, Any] | None:
    print(f"\n## Time to accuracy: {name}, at most {options.cap:g} s of training in a run\n", flush=True)
    graph = graphs.load(path)
    evaluator, metric = Evaluator(graph), "ROC AUC" if graph["y"].max() == 1 else "accuracy"
    with ExitStack() as stack:
        started = [stack.enter_context(_started(side, path, evaluator, options)) for side in (OURS, PEER, CLUSTERS)]
        sides = {side.name: side for side in started if side}
        if PEER not in sides:
            return None
        long_runs = [sides[PEER].train(Setting(BATCHES[PEER][0], LEARNING_RATES[0], f), math.inf) for f in FAN_OUTS]
        for run in long_runs:
            run.score_second_half()
        target = max(run.best for run in long_runs) - 1
        print(f"- The target is a validation {metric} of {target:.2f}.")
        for run in long_runs:
            seconds = run.time_to(target)
            print(f"- {PEER}, {run.setting}, seed 0: " + (f"{seconds:.2f} s" if seconds < math.inf else "never there"))

        runs = {name: [side.search(target, long_runs if name == PEER else [])] for name, side in sides.items()}
        for seed in range(1, options.rounds):
            for side, (winner, *_) in runs.items():
                if (seconds := winner.time_to(target)) < math.inf:
                    runs[side].append(sides[side].train(winner.setting, target, seed, hint=seconds))
        print("- With no edges in the samples, for as long as the slower of scalegnn and NeighborLoader took:")
        limit = max(_median(runs[side], target).seconds for side in (OURS, PEER))
        runs[NO_EDGES] = [sides[OURS].train(runs[OURS][0].setting._replace(edges=False), target, limit=limit)]

    summaries = {side: _summary(seeds, target) for side, seeds in runs.items()}
    _print_results(summaries)
    return {"metric": metric, "target": target, "cap": options.cap, "sides": summaries}


@contextmanager
def _started(name: str, path: str, evaluator: Evaluator, options: Options) -> Iterator[Contestant | None]:
    ours, theirs = multiprocessing.Pipe()
    side = Side(name, trainees.serve, {"name": name, "path": path}, needs=None if name == OURS else "sparse")
    process = subprocess.Popen(
        **launch(side, options, os.devnull, descriptor=theirs.fileno()), pass_fds=[theirs.fileno()]
    )
    theirs.close()
    try:
        spent, text = ours.recv()
        print(f"Left out: {name}: {text}" if spent is None else f"- {name}: {text}", flush=True)
        if spent:
            print(f"- {name}: each run's time includes {spent:.2f} s of partitioning.")
        yield None if spent is None else Contestant(name, ours, spent, evaluator, options.cap)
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
    ours, rows = summaries[OURS], [["", "best setting", "seeds", "best score", "median s", "/ first"]]
    for name, side in summaries.items():
        seconds = f"over {side['seconds']:.2f}, {side['ending']}" if side["ending"] else f"{side['seconds']:.2f}"
        bound = "over " if side["ending"] else "under " if ours["ending"] else ""
        ratio = "" if side["ending"] and ours["ending"] else f"{bound}{side['seconds'] / ours['seconds']:.2f}"
        rows.append([name, side["setting"], str(side["seeds"]), f"{side['best']:.2f}", seconds, ratio])
    print_table(rows)
