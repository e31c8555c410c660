"""Simulation: rank 0's real step in a large world, on a synthetic graph with the sizes of ogbn-papers100M.

The other ranks do not exist. torch's fake process group takes the messages, and what would come back is supplied as
if every rank were like this one. So sizes, calls and memory are real, but the values, and any time on a link, are not.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from time import process_time
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch_geometric.nn import GCNConv

from benchmarks import models
from benchmarks.harness import Options, Side, print_table, run_side
from benchmarks.measure import Measurement, peak_memory, reset_peak_memory
from lightning_scalegnn import planner
from lightning_scalegnn.batch.sharded_batch import ShardedBatch
from lightning_scalegnn.comm.averaging import deferred_mean
from lightning_scalegnn.comm.grid import Grid, GridShape, World
from lightning_scalegnn.comm.group import Group
from lightning_scalegnn.graph.attributes import Attribute, Kind
from lightning_scalegnn.graph.graph import Graph
from lightning_scalegnn.layers.adapt import adapted
from lightning_scalegnn.ops import block
from lightning_scalegnn.sampling.local_batch import GridRank
from lightning_scalegnn.sampling.sample import Sample
from lightning_scalegnn.sampling.schedule import Schedule
from lightning_scalegnn.sampling.usage import Usage
from scalegnn_kernels import Csr, release_buffers

NODES, EDGES, FEATURES, CLASSES, LABELLED = 111_059_956, 1_615_685_872, 128, 172, 0.011
SHARE, RANKS_PER_HOST, GPU_MEMORY = 1 / 4, 8, 80e9
PREDICTED, SIMULATED = [2**power for power in range(3, 12)], [128, 512, 2048]


def run(options: Options) -> None:
    nodes = round(NODES * options.nodes / 245_000)  # `--nodes` shrinks this graph too
    print(f"\n## Simulation: one rank's step on a quarter of a synthetic graph of {nodes:,} nodes\n", flush=True)
    plans = {ranks: plan(nodes, ranks) for ranks in PREDICTED}
    counted = {}
    for ranks in SIMULATED:
        cases, _ = run_side(Side("rank 0", measure, threads=1), options, nodes=nodes, axes=plans[ranks].shape.axes)
        counted[ranks] = {case: measurement.value for case, measurement in cases.items()}
    rows = [["ranks", *map(str, SIMULATED)], ["grid", *(str(plans[ranks].shape) for ranks in SIMULATED)]]
    rows += [[case, *(f"{counted[ranks][case]:,.0f}" for ranks in SIMULATED)] for case in counted[SIMULATED[0]]]
    rows.append(["MB sent, predicted", *(f"{plans[ranks].bytes_sent / 1e6:,.0f}" for ranks in SIMULATED)])
    rows.append(["MB, predicted", *(f"{plans[ranks].memory / 1e6:,.0f}" for ranks in SIMULATED)])
    print_table(rows)
    if options.scaling_plot:
        _plot(nodes, plans, counted, options.scaling_plot)


def plan(nodes: int, ranks: int, replicas: int = 1) -> planner.Estimate:
    workload = planner.Workload(nodes, round(nodes * EDGES / NODES), FEATURES, round(nodes * SHARE), LABELLED)
    return planner.choose(
        replicas, workload, planner.Model.of(_net()), planner.Cluster.of("gpu", ranks, RANKS_PER_HOST, GPU_MEMORY)
    )


def measure(nodes: int, axes: tuple[int, int, int]) -> dict[str, Measurement]:
    shape = GridShape(*axes)
    with _fake_world(shape.replica_size) as world:
        grid = Grid(world, shape)
        _steps(_RankZerosPart(100 * shape.replica_size, shape), grid)  # compiles
        graph = _RankZerosPart(nodes, shape)
        release_buffers()
        before = reset_peak_memory()
        counts = _steps(graph, grid) | {"MB": peak_memory() - before}
    return {case: Measurement(value) for case, value in counts.items()}


def _net() -> torch.nn.Module:
    return models.ResidualGCN(FEATURES, CLASSES, GCNConv)


def _steps(graph: Graph, grid: Grid) -> dict[str, float]:
    """What the second of two steps did."""
    net, ledger = _net(), grid.world.ledger
    optimizer, schedule = (
        torch.optim.Adam(net.parameters()),
        Schedule(graph.num_nodes, int(graph.num_nodes * SHARE) + 1),
    )
    for step in range(2):
        grid.memo.clear()
        start, sent, calls = process_time(), ledger.bytes_sent.total(), ledger.calls.total()
        local = Sample(graph, schedule.subsets(0, step, 0)).local_batch(GridRank.of(grid))
        sampled, batch = process_time(), ShardedBatch(local, grid).data()
        with adapted(net):
            loss = models.masked_loss(net(batch.x, batch.edge_index), batch)
        with deferred_mean(list(net.parameters()), grid.world):
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        counts = {
            "rows": len(local.nodes[None].partition.own_ids),
            "block edges": local.edges[None].block().nnz,
            "collectives": ledger.calls.total() - calls,
            "ms sampling, one CPU core": 1000 * (sampled - start),
            "ms computing, one CPU core": 1000 * (process_time() - sampled),
            "MB sent": (ledger.bytes_sent.total() - sent) / 1e6,
        }
        del local, batch, loss
    return counts


class _RankZerosPart(Graph):
    """Uniform random edges into parts (0, *, *), and attributes for part (0, 0, 0). The rest is never generated."""

    has_loops = False

    def __init__(self, nodes: int, shape: GridShape) -> None:
        rng, targets, own = np.random.default_rng(0), nodes // shape.x, nodes // shape.replica_size
        indptr = np.zeros(nodes + 1, np.int64)  # Pages that are never touched take no memory.
        indptr[1 : targets + 1] = rng.poisson(EDGES / NODES, targets).cumsum()
        indptr[-1] = indptr[targets]
        indices = torch.from_numpy(rng.integers(nodes, size=indptr[-1], dtype=np.int32))
        super().__init__(Csr(torch.from_numpy(indptr), indices, nodes), indices.new_empty(0))
        values = {"x": torch.randn(own, FEATURES), "y": torch.randint(CLASSES, (own,))}
        values["train_mask"] = torch.rand(own) < LABELLED
        self.attributes = {name: Attribute(Kind.NODE, value) for name, value in values.items()}
        self.attributes["edge_index"] = Attribute(Kind.EDGE_INDEX, None)

    def edge_rows(self, entries: Tensor) -> Tensor:
        return entries

    def slots_where(self, mask: Tensor) -> Tensor:
        return mask.nonzero()[:, 0]


@contextlib.contextmanager
def _fake_world(size: int) -> Iterator[World]:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    send, compacted = Group._send, block.Side.compacted

    def send_and_receive_zeros(group: Group, outgoing: Any, incoming: dict[int, Tensor], *rest: Any) -> Any:
        for tensor in incoming.values():
            tensor.zero_()
        return send(group, outgoing, incoming, *rest)

    def compacted_alike(side: block.Side, usage: Usage, sizes: np.ndarray, grid: Grid) -> Any:
        """Each rank wants as many of this one's rows as this one wants of it."""
        sizes = sizes.copy()
        for number, member in enumerate(side.axis.members):
            sizes[grid.replica.members.index(member), [0, number]] = usage.counts[number], usage.counts[0]
        return compacted(side, usage, sizes, grid)

    def wanted_rows(group: Group, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        group.start_all_to_all(rows, sent, received)()
        own = rows[: sent[0]]
        return torch.cat([own, *(own[torch.randint(len(own), (count,)).sort().values] for count in received[1:])])

    supplied = {
        "_send": send_and_receive_zeros,
        "all_to_all": wanted_rows,
        "transpose_counts": _counted(lambda group, counts: list(counts)),
        "all_gather_ints": _counted(lambda group, values: np.tile(values, (group.size, 1))),
        "all_gather_object": lambda group, value: [value] * group.size,
    }
    dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
    try:
        with (
            mock.patch.multiple(Group, **supplied),
            mock.patch.object(block.Side, "compacted", compacted_alike),
            mock.patch.dict("os.environ", SCALEGNN_SHARED_MEMORY="0"),
        ):
            world = World(torch.device("cpu"))
            world.run.overlap = True
            yield world
    finally:
        dist.destroy_process_group()


def _counted(answer: Any) -> Any:
    """A small collective that is only counted, and answered here."""

    def collective(group: Group, *args: Any) -> Any:
        group.ledger.calls[group.name] += group.size > 1
        return answer(group, *args)

    return collective


def _plot(nodes: int, plans: dict[int, planner.Estimate], counted: dict[int, dict[str, float]], path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, 3, figsize=(11, 3.6), layout="constrained")
    panels = [("seconds", 1e3, "ms a sample", None), ("bytes_sent", 1e-6, "MB sent by a rank", "MB sent")]
    for axis, (field, scale, label, case) in zip(axes, [*panels, ("memory", 1e-6, "MB on a rank", "MB")], strict=True):
        values = [scale * getattr(estimate, field) for estimate in plans.values()]
        axis.loglog(list(plans), values, marker=".", label="predicted, one replica")
        axis.loglog(
            list(plans), [values[0] * PREDICTED[0] / ranks for ranks in plans], ":", color="grey", label="ideal"
        )
        if case:
            axis.loglog(
                list(counted), [counts[case] for counts in counted.values()], "x", ms=9, label="one simulated rank"
            )
        else:
            hosts = {ranks: ranks // RANKS_PER_HOST for ranks in plans}
            times = [scale * plan(nodes, ranks, count).seconds / count for ranks, count in hosts.items()]
            axis.loglog(list(plans), times, marker=".", color="C2", label="predicted, a replica a host")
        axis.set_xticks(PREDICTED[::2], [f"{ranks:,}" for ranks in PREDICTED[::2]])
        axis.xaxis.minorticks_off()
        axis.set(xlabel="ranks", ylabel=label)
        axis.legend(frameon=False)
    figure.suptitle("Simulated, not measured on a cluster: a quarter of a graph with the sizes of ogbn-papers100M")
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
