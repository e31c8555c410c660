"""Planner: its bytes and memory beside those of real ranks that train from a store, and its grid on the Slow link."""

import math
from typing import Any

import numpy as np

from benchmarks import graphs, lightning_runs, slow_link, step
from benchmarks.harness import Options, print_table
from benchmarks.measure import peak_memory, reset_peak_memory
from benchmarks.ranks import run as on_ranks
from lightning_scalegnn import planner
from lightning_scalegnn.comm.grid import GridShape
from lightning_scalegnn.loaders.loader import workload_of

# A grid, replicas, and the share of the nodes in a batch.
CASES = [
    ((1, 1, 1), 1, 1 / 4),
    ((2, 1, 1), 1, 1),
    ((1, 1, 2), 2, 1 / 4),
    ((2, 2, 1), 1, 1 / 2),
    ((2, 2, 2), 1, 1),
    ((8, 1, 1), 1, 1 / 4),
    ((1, 1, 8), 1, 1),
]


def run(options: Options) -> None:
    print("\n## Planner: the mean over the ranks, on the synthetic graph", flush=True)
    paths = {"path": graphs.stored(graphs.synthetic(options.nodes)), "tiny": graphs.stored(graphs.tiny())}
    rows = [["grid, batch", "MB sent", "predicted", "error", "MB", "predicted", "error"]]
    for axes, replicas, share in CASES:
        arguments = paths | {"axes": axes, "replicas": replicas, "share": share}
        results = on_ranks(math.prod(axes) * replicas, measure, arguments, (), "cpu")
        rows.append([f"{GridShape(*axes, replicas)}, {share:g} of the nodes"])
        for counted, predicted in np.mean([result for result, _ in results], 0):
            rows[-1] += [f"{counted:.1f}", f"{predicted:.1f}", f"{predicted / counted - 1:+.1%}" if counted else ""]
    print_table(rows)
    slow_link.on_link(options, slow_link.compare_grids)


def measure(path: str, tiny: str, axes: tuple[int, int, int], replicas: int, share: float) -> list[Any]:
    """Counted and predicted: the MB sent in a step, and the peak MB."""

    def train(path: str) -> tuple[Any, float]:
        module, datamodule = lightning_runs.Classifier(step.net()), lightning_runs.stored_datamodule(path, share)
        sent: list[int] = []

        def after_step(_: Any) -> bool:
            sent.append(module.trainer.strategy._pool.world.ledger.bytes_sent.total())
            return len(sent) == 3

        lightning_runs.fit(module, datamodule, after_step, {"grid": axes})
        return module, (sent[-1] - sent[0]) / 2

    train(tiny)
    before = reset_peak_memory()
    module, sent = train(path)
    memory = peak_memory() - before
    shape = GridShape(*axes, replicas)
    cluster = planner.Cluster.of("cpu", *[shape.replica_size * replicas] * 2, math.inf)
    estimate = planner.estimate(
        shape, workload_of(module.trainer.train_dataloader.source, True), planner.Model.of(module), cluster
    )
    return [(sent / 1e6, estimate.bytes_sent / 1e6), (memory, estimate.memory / 1e6)]
