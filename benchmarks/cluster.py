"""Cluster: two hosts of four ranks, joined at 200 Mbit/s. Bytes are read from the link's counter."""

import math
import os
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch_geometric.nn import GCN

from benchmarks import graphs, hosts, lightning_runs, step
from benchmarks.harness import Options, Side, compare, print_table, run_side
from benchmarks.measure import Measurement, now
from lightning_scalegnn import planner
from lightning_scalegnn.comm.grid import World
from lightning_scalegnn.comm.hosts import Hosts
from lightning_scalegnn.loaders.loader import workload_of

RATE, RANKS, SUMMED = 25_000_000, 8, 64_000_000
TIME, SENT, PREDICTED = "ms", "MB over the link", "predicted"
WIDE, SMALL_GRAPH = 1024, 8192


def run(options: Options) -> None:
    try:
        with hosts.two_hosts() as pair:
            _reduction(pair, options)
            _placement(pair, options)
            _replicas(pair, options)
    except hosts.Unavailable as error:
        print(f"\nLeft out: Cluster, as {error}.")


def _side(name: str, pair: list[int], function: Any, in_turn: bool = False, **arguments: Any) -> Side:
    """`in_turn` numbers the ranks round robin, rather than host by host."""
    places = [pair[rank % 2 if in_turn else 2 * rank // RANKS] for rank in range(RANKS)]
    return Side(name, function, arguments, ranks=RANKS, hosts=places)


def _reduction(pair: list[int], options: Options) -> None:
    for host in pair:
        hosts.limit(RATE, host)
    sides = [_side(name, pair, summing, is_flat=name != "two levels") for name in ("two levels", "Gloo, flat")]
    ours, _ = compare("Cluster: the sum of 64 MB", sides, options, "", against_best=False).values()
    print(f"\nTwo levels send {1e6 * ours[SENT] / SUMMED:.3f} of the least possible, which is 64 MB each way.")


def _placement(pair: list[int], options: Options) -> None:
    print("\n## Cluster: MB that leave a host in a step, with the ranks numbered round robin")
    for host in pair:
        hosts.limit(None, host)
    rows, path = [["grid", "as numbered", "placed", PREDICTED]], graphs.stored(graphs.synthetic(options.nodes))
    for axes in ((2, 1, 2), (4, 1, 2), (2, 2, 2)):
        before, after = (
            run_side(_side("", pair, placing, True, axes=axes, is_placed=is_placed), options, path=path)[0]
            for is_placed in (False, True)
        )
        figures = (f"{figure.value:.1f}" for figure in (before[SENT], after[SENT], after[PREDICTED]))
        rows.append([f"{axes} x {RANKS // math.prod(axes)}", *figures])
    print_table(rows)


def _replicas(pair: list[int], options: Options) -> None:
    for host in pair:
        hosts.limit(RATE, host)
    sides = [_side("default", pair, wide, is_flat=False), _side("flat, unstaged", pair, wide, is_flat=True)]
    title = f"Cluster: a step of eight replicas of a GCN of width {WIDE}"
    compare(title, sides, options, "", against_best=False, path=graphs.synthetic(SMALL_GRAPH))


def _reading() -> np.ndarray:
    return np.array([1000 * now(), hosts.bytes_sent() / 1e6])


def summing(is_flat: bool) -> dict[str, Measurement]:
    group = None if is_flat else World(torch.device("cpu")).gradients
    for length in (1000, SUMMED // 4):  # The first opens the connections.
        values = torch.full((length,), float(dist.get_rank()))
        dist.barrier()
        before = _reading()
        dist.all_reduce(values) if group is None else group.start_all_reduce(values)()
        dist.barrier()
        milliseconds, sent = _reading() - before
    return {TIME: Measurement(milliseconds, [float(values.min()), float(values.max())]), SENT: Measurement(sent)}


def placing(path: str, axes: list[int], is_placed: bool) -> dict[str, Measurement]:
    os.environ["SCALEGNN_HIERARCHY"] = str(int(is_placed))
    if not is_placed:  # as if nothing were known of the hosts
        survey = Hosts.survey
        Hosts.survey = lambda *args: replace(survey(*args), of_rank=[0] * RANKS, ranks_per_host=RANKS)
    module = lightning_runs.Classifier(step.net())
    _, sent = _per_step(module, lightning_runs.stored_datamodule(path, step.SHARE), {"grid": tuple(axes)})
    pool, workload = module.trainer.strategy._pool, workload_of(module.trainer.train_dataloader.source, True)
    estimate = planner.estimate(pool.shapes[True], workload, planner.Model.of(module), pool._cluster)
    return {SENT: Measurement(sent), PREDICTED: Measurement(estimate.bytes_between_hosts / 1e6)}


def wide(path: str, is_flat: bool) -> dict[str, Measurement]:
    if is_flat:
        os.environ["SCALEGNN_HIERARCHY"] = "0"
    torch.manual_seed(0)
    graph = graphs.load(path)
    module = lightning_runs.Classifier(GCN(graph["x"].size(1), WIDE, 6, int(graph["y"].max()) + 1))
    strategy = {"grid": (1, 1, 1), "overlap": not is_flat}
    milliseconds, sent = _per_step(module, lightning_runs.datamodule(graph, 1 / 16), strategy)
    check = [float(parameter.detach().norm()) for parameter in module.parameters()]
    return {TIME: Measurement(milliseconds, check), SENT: Measurement(sent)}


def _per_step(module: Any, datamodule: Any, strategy: dict[str, Any], steps: int = 4) -> np.ndarray:
    readings: list[np.ndarray] = []

    def after_step(_: Any) -> bool:
        readings.append(_reading())
        return len(readings) > steps

    lightning_runs.fit(module, datamodule, after_step, strategy)
    return (readings[-1] - readings[0]) / steps
