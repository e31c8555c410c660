"""Offload: a whole-graph step under a tenth of the memory that it needs, and the rows that its products move."""

import functools
import json
import math
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import graphs, models, step
from benchmarks.harness import Options, Side, launch, print_table, run_side
from benchmarks.measure import Measurement, peak_memory, reset_peak_memory

CAP = 1300  # MB for the whole process and its cached pages, at the full size of the graph; the imports take 450
RANKS = 4


def run(options: Options) -> None:
    path = graphs.synthetic(options.nodes)
    stores = {"path": graphs.stored(path), "tiny": graphs.stored(graphs.tiny()), "device": options.device}
    needed = run_side(Side("in memory", measure), options, **stores, steps=1)[0][step.MEMORY].value
    budget = int(needed * 1e5)
    sides = [Side("in memory", measure), Side("a tenth", measure, {"budget": budget})]
    sides += [Side(name, measure, {"budget": times * budget}) for name, times in (("twice", 20), ("ample", 50))]
    title = f"Offload: whole-graph steps from a store, with budgets relative to {needed:,.0f} MB"
    medians = step.compare_steps(title, sides, options, **stores)
    print(f"\nUnder a tenth, memory grows by {medians['a tenth'][step.MEMORY] * 1e6 / budget:.2f} of the budget.")
    if options.device == "cpu":
        _under_a_cap(
            options, [*sides[:2], Side("Lightning and PyG", measure, {"library": "pyg", "path": path})], stores
        )
        _rows_moved(options, {"synthetic": path} | graphs.real(options.data, "amazon_computers"))


def measure(
    path: str, tiny: str, device: str, budget: int | None = None, steps: int = 3, library: str = "scalegnn"
) -> dict[str, Measurement]:
    """Mapped scratch pages count in the peak, as none stays mapped to the end. A store's are read first, and do."""
    options = {"strategy": {"memory_budget": budget}} if library == "scalegnn" else {}
    load = functools.partial(step.LIBRARIES[library], share=1, device=device, **options)
    small = {"strategy": {"memory_budget": 1 << 19}} if budget else {}  # It compiles the kernels for chunks.
    check = step.first_losses(load(tiny, **small)) if library == "scalegnn" else ()
    reset_peak_memory()
    step.per_step(load(tiny, **small) if library == "scalegnn" else lambda _, after: [after(0), after(0)], steps=1)
    on_tiny = peak_memory()
    seconds = step.per_step(load(path), steps)
    return {step.TIME: Measurement(1000 * seconds, check), step.MEMORY: Measurement(peak_memory() - on_tiny)}


def _under_a_cap(options: Options, sides: list[Side], stores: dict[str, Any]) -> None:
    print(f"\n## Offload under a hard cap of {CAP:,} MB, cached pages included")
    rows = [["", "ms a step"]]
    for side in sides:
        with _control_group(CAP * 10**6) as members, tempfile.NamedTemporaryFile("r") as report:
            if members is None:
                print("\nLeft out, as no control group with a memory limit can be made here.")
                return
            call = launch(side, options, report.name, **stores, steps=1)
            call["env"]["SCALEGNN_MEMORY"] = "inf"  # or the planner would refuse before the system kills
            process = subprocess.run(**call, preexec_fn=functools.partial(members.write_text, "0"), capture_output=True)
            if process.returncode not in (0, -9):
                raise SystemExit(f"{side.name} failed:\n{process.stderr.decode()}")
            time = "killed" if process.returncode else f"{json.load(report)[0][step.TIME][0]:,.0f}"
        rows.append([side.name, time])
    print_table(rows)


@contextmanager
def _control_group(limit: int) -> Iterator[Path | None]:
    """The list of processes of a new group inside this process's own, without swap."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    paths = {controllers: path for _, controllers, path in (line.split(":", 2) for line in lines)}
    is_legacy = "memory" in paths
    parent = f"/sys/fs/cgroup/memory{paths['memory']}" if is_legacy else f"/sys/fs/cgroup{paths.get('', '')}"
    limits = {"limit_in_bytes": limit, "swappiness": 0} if is_legacy else {"max": limit, "swap.max": 0}
    group = Path(parent, f"scalegnn-{os.getpid()}")
    try:
        group.mkdir()
        for name, value in limits.items():
            (group / f"memory.{name}").write_text(str(value))
    except OSError:
        yield None
    else:
        yield group / "cgroup.procs"
    finally:
        if group.exists():
            group.rmdir()


def _rows_moved(options: Options, paths: dict[str, str]) -> None:
    print(f"\n## Source rows that one product of width {models.WIDTH} moves, under a tenth of the planner's memory")
    rows = [["", "budget, MB", "tiles", "afresh", "/ afresh", "the same chunks, in order", "/ those", "busiest / mean"]]
    for name, path in paths.items():
        one, _ = run_side(Side(name, count_rows), options, path=path)
        budget, moved, afresh, unordered = (one[case].value for case in ("budget", "moved", "afresh", "unordered"))
        grids = (Side(name, count_rows, {"axes": axes}, ranks=RANKS) for axes in ((RANKS, 1, 1), (2, RANKS // 2, 1)))
        busiest = max(run_side(side, options, path=path)[0]["share"].value for side in grids)
        figures = (
            f"{moved:,.0f}",
            f"{afresh:,.0f}",
            f"{moved / afresh:.2f}",
            f"{unordered:,.0f}",
            f"{moved / unordered:.2f}",
        )
        rows.append([name, f"{budget / 1e6:.0f}", *figures, f"{busiest:.3f}"])
    print_table(rows)


def count_rows(path: str, axes: tuple[int, int, int] = (1, 1, 1)) -> dict[str, Measurement]:
    """`share` is the larger of this rank's nodes, edges and moved rows, each over the ranks' mean."""
    from torch_geometric.data import Data
    from torch_geometric.nn import GCNConv

    from lightning_scalegnn import planner
    from lightning_scalegnn.batch.sharded_batch import ShardedBatch
    from lightning_scalegnn.comm.grid import Grid, GridShape, World
    from lightning_scalegnn.graph.in_memory import MemoryGraph
    from lightning_scalegnn.layers.edges import Edges
    from lightning_scalegnn.ops.tiled.spmm import multiply
    from lightning_scalegnn.paging import Offloader
    from lightning_scalegnn.sampling.local_batch import GridRank
    from lightning_scalegnn.sampling.sample import Sample

    data, ranks, shape = graphs.load(path), math.prod(axes), GridShape(*axes)
    graph, model = MemoryGraph(Data(**data)), planner.Model.of(models.ResidualGCN(*models.sizes(data), GCNConv))
    cluster = planner.Cluster.of("cpu", ranks, ranks, math.inf)
    budget = int(planner.estimate(shape, planner.Workload.of(graph), model, cluster).memory / 10)
    world = World(torch.device("cpu"), distributed=ranks > 1)
    grid = Grid(world, shape, offloader := Offloader.of(budget, world.device, tempfile.gettempdir()))
    batch = ShardedBatch(Sample(graph).local_batch(GridRank.of(grid)), grid).data()
    block = Edges(batch.edge_index, None, batch.x.rows, batch.x.rows).pattern()
    multiply(block, batch.x.new_zeros(graph.num_nodes, models.WIDTH).to_local())
    own = torch.tensor([batch.x.rows.size, block.matrix.nnz, offloader.moved["source rows"]], dtype=torch.float64)
    figures = {"budget": budget, "moved": own[2], "share": (own * ranks / world.everyone.all_reduce(own)).max()}
    if ranks == 1:
        [[tiling]], indptr, indices = block.tilings.values(), block.matrix.indptr.numpy(), block.matrix.indices.numpy()
        cuts = indptr[np.linspace(0, graph.num_nodes, len(tiling.chunks) + 1).astype(int)]
        figures["unordered"] = sum(np.count_nonzero(np.bincount(run)) for run in np.split(indices, cuts[1:-1]))
        figures["afresh"] = _afresh(indptr, indices, budget // (4 * models.WIDTH))
    return {name: Measurement(float(value)) for name, value in figures.items()}


def _afresh(indptr: np.ndarray, indices: np.ndarray, room: int) -> int:
    """Each chunk takes targets until they and their neighbours fill the whole budget, and fetches all of those."""
    seen, moved, held, chunk = np.full(len(indptr) - 1, -1), 0, 0, 0
    for row in range(len(seen)):
        neighbours = np.unique(indices[indptr[row] : indptr[row + 1]])
        if held + 1 + np.count_nonzero(seen[neighbours] != chunk) > room:
            held, chunk = 0, chunk + 1
        new = np.count_nonzero(seen[neighbours] != chunk)
        seen[neighbours], moved, held = chunk, moved + new, held + 1 + new
    return moved
