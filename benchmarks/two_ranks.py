"""Two ranks: Step on each two-rank grid, against one rank and "ddp". Ranks have one thread each."""

from benchmarks import step
from benchmarks.harness import Options, Side

GRIDS = [(2, 1, 1), (1, 2, 1), (1, 1, 2), "auto"]


def run(options: Options) -> None:
    grids = [Side(f"grid {grid}", step.measure, {"strategy": {"grid": grid}}, ranks=2) for grid in GRIDS]
    # The same nodes in a step, but as two samples, which together hold half as many edges.
    ddp = Side("ddp", step.measure, {"strategy": "ddp", "share": step.SHARE / 2}, ranks=2)
    # What a second core gives on this machine when nothing is sent.
    threads = Side("one rank, two threads", step.measure, threads=2)
    sides = [Side("one rank", step.measure, ranks=1), threads, *grids, ddp]
    medians = step.compare_steps("Two ranks: samples of a quarter of the synthetic graph", sides, options)

    times = {name: cases[step.TIME] for name, cases in medians.items()}
    best = min((side.name for side in grids), key=times.__getitem__)
    one, replicas = (times[name] / times[best] for name in ("one rank", "ddp"))
    print(f"\nThe best, {best}, is {one:.2f} times as fast as one rank, and {replicas:.2f} times as fast as ddp.")
