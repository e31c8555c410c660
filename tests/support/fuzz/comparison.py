"""Runs programs on ranks, compares them with their reference, and shortens those that differ."""

import math
import random
import re
import warnings
from collections import Counter
from contextlib import nullcontext
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch_geometric.data import Data

from lightning_scalegnn import ScaleGNNDataModule, lazy
from lightning_scalegnn.batch.ordinary import ordinary_batch
from lightning_scalegnn.batch.sharded_batch import ShardedBatch
from lightning_scalegnn.comm import Grid, GridShape
from lightning_scalegnn.embedding.optimizer import empty_rows, fill
from lightning_scalegnn.embedding.rows import TableLayout
from lightning_scalegnn.embedding.table import CurrentBatch, EmbeddingTable
from lightning_scalegnn.embedding.weight import TableWeight
from lightning_scalegnn.graph import slots_of
from lightning_scalegnn.graph.typed import in_memory
from lightning_scalegnn.layers.adapt import adapted
from lightning_scalegnn.sampling import GridRank, Sample
from lightning_scalegnn.sampling.subset import Draw, Members, Subset
from lightning_scalegnn.tensor import ShardedTensor, blanks
from support import ranks, simulated_ranks
from support.fuzz.programs import ODD_FLAGS, execute, generate
from support.fuzz.scope import graph, new_net, scope, variables
from support.shards import make_grid, small_chunks
from support.thresholds import lowered

_AT_ONCE = 25  # programs in one call to the ranks
_MOST_FAULTS = 8  # Shortening one takes seconds.

# The errors that may end a program which torch runs. docs/layers.md lists each.
REFUSALS = [
    "CheckpointError: torch.utils.checkpoint",
    "Call `register_hook` before selecting rows",
    "changes the shape of a sharded tensor in place",
    "cannot change the shape or dtype of a sharded tensor",
    "cannot give one replica's gradient of the table",
    "is assigned other rows of its own memory",
    "is assigned to an ordinary tensor's `.data`",
    "more than one element of the written-to tensor refers to a single memory location",
    "one replica's tensor is written to a table",
    "needs one replica's gradient",
]
# What follows from a listed difference: a slice that is taken under `no_grad` has `requires_grad=False`.
NEEDS_THE_FLAG = ["doesn't require gradient", "has requires_grad=False", "does not require grad"]


class Setting(NamedTuple):
    axes: tuple = (1, 1, 1)
    replicas: int = 1  # They all run the same batch.
    budget: int | None = None
    tables: bool = False
    typed: bool = False
    sampled: bool = False  # The batch is then the odd nodes of a graph twice as large.
    random: bool = False
    simulated: bool = False
    trimmed: bool = False  # The batch is then a neighbourhood whose seeds are all nodes.


class Lowered(Setting):
    """The ranks run with every size threshold lowered."""


def _sample(data, is_sampled):
    if not is_sampled:
        return Sample(in_memory(data))
    ends = torch.stack([2 * data.edge_index, 2 * data.edge_index + 1], -1).flatten(1)
    large = Data(**{name: ends if name == "edge_index" else value.repeat_interleave(2, 0) for name, value in data})
    pool = Members(slots_of(2 * torch.arange(data.num_nodes) + 1, large.num_nodes).sort().values.numpy())
    return Sample(in_memory(large), {None: Subset(Draw(pool, 0, 0, pool.size))})


def _local_batch(setting, shape, noise, rank):
    data = graph(shape, setting.typed, noise)
    if not setting.trimmed:
        return _sample(data, setting.sampled).local_batch(rank)
    options = {"num_neighbors": [-1], "eval_num_neighbors": [-1], "input_val_nodes": torch.arange(shape[0])}
    return ScaleGNNDataModule(data, shape[0], **options).val_dataloader().source.local_batch(0, 0, 0, rank)


def _plain_graph(setting, shape, noise=0.0):
    if setting.trimmed:  # The sampler puts the edges in another order.
        return ordinary_batch(_local_batch(setting, shape, noise, GridRank()))
    return graph(shape, setting.typed, noise)


@cache
def _grids(axes, replicas, budget, simulated):
    """The batches' grid and the tables'."""
    device = torch.accelerator.current_accelerator().type + ":0" if simulated else "cpu"
    everyone = make_grid((math.prod(axes) * replicas, 1, 1), budget, device=device)
    return Grid(everyone.world, GridShape(*axes, replicas), everyone.offloader), everyone


def _sharded(setting, program, backward, noise=0.0, is_eager=False):
    grid, everyone = _grids(setting.axes, setting.replicas, setting.budget, setting.simulated)
    grid.memo.clear()
    everyone.memo.clear()
    net = new_net(program.shape, grid.device)
    batch = ShardedBatch(_local_batch(setting, program.shape, noise, GridRank.of(grid)), grid)
    if setting.tables:
        rows, weight = TableLayout(everyone, program.shape[0]), net.emb.weight
        local = nn.Parameter(fill(empty_rows(rows, weight.shape[1:], weight.dtype), rows, weight))
        table = EmbeddingTable("emb", local, rows, lambda: CurrentBatch(grid, batch.node_layouts))
        net.emb._parameters["weight"] = TableWeight(table)
    torch.default_generator.manual_seed(1)
    grid.run.random.start_batch((0, 0))

    def next_batch():
        grid.memo.next_batch()
        return batch.data()

    def evaluate():
        for tensor in variables(names).values():
            if is_eager and isinstance(tensor, ShardedTensor):
                tensor.to_local()

    def look_at(tensor):
        if type(tensor) is ShardedTensor and tensor.is_floating_point() and grid.replica.rank == 0:
            tensor.detach().isfinite().to_local()
        return tensor

    def finish_step():
        lazy.finish_step(grid.world)
        blanks.start_adopting(grid.run)

    grid.run.adopted = []
    names = scope(net, next_batch) | {"look_at": look_at, "finish_step": finish_step}
    with adapted(net), small_chunks(128), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "The Triton kernel")
        return execute(names, program.lines, backward, after_line=evaluate)


def _plain(setting, program, backward, noise=0.0):
    names = scope(new_net(program.shape), _plain_graph(setting, program.shape, noise).clone)
    return execute(names, program.lines, backward, is_plain=True)


def _reference(setting, program, noise=0.0):
    """The results, and whether they include a backward pass."""
    results, backward = _plain(setting, program, True, noise), True
    if results.get("error", (None, None))[1] == "<backward>":
        results, backward = _plain(setting, program, False, noise), False
    if setting.random and "error" not in results:
        odd_flags = {ODD_FLAGS: None} if ODD_FLAGS in results else {}
        alone = setting._replace(axes=(1, 1, 1), replicas=1, budget=None, simulated=False)
        eager = _sharded(alone, program, backward, noise, is_eager=True)
        results = {name: value for name, value in eager.items() if name in results or name == "error"}
        results |= odd_flags
    return results, backward


def _all_sharded(setting, jobs):
    switch = lowered() if isinstance(setting, Lowered) else nullcontext()
    with switch, simulated_ranks.quick_permutations() if setting.simulated else nullcontext():
        return [_sharded(setting, *job) for job in jobs]


def _on_ranks(setting, jobs):
    """For each job, each rank's results."""
    run = simulated_ranks.run if setting.simulated else ranks.run
    try:
        size = math.prod(setting.axes) * setting.replicas
        return list(zip(*run(size, _all_sharded, setting, jobs), strict=True))
    except (ranks.RankError, EOFError, OSError) as error:
        if len(jobs) == 1:
            return [[{"error": (f"The ranks failed: {str(error)[-300:]}", None, [])}]]
        return [results for job in jobs for results in _on_ranks(setting, [job])]


def _difference(expected, got):
    for name, (dtype, value) in (item for item in expected.items() if item[0] != ODD_FLAGS):
        if name not in got:
            return f"{name} is missing"
        if (dtype, value.shape) != (got[name][0], got[name][1].shape):
            return f"{name} is {got[name][0]} {got[name][1].shape}, not {dtype} {value.shape}"
        if np.isfinite(value).all():
            are_close = np.abs(got[name][1] - value) <= 2e-3 * np.abs(value).max(initial=1)
            if not are_close.all():
                return f"{name} holds {got[name][1][~are_close][:3]}, not {value[~are_close][:3]}"
    return None


def _misleads_torch(setting, program, expected):
    """Whether torch's own checkpoint is wrong, as it is if an input has since come to need a gradient."""
    if setting.random or "use_reentrant=False" not in str(program) or "requires_grad_" not in str(program):
        return False
    names = scope(new_net(program.shape), _plain_graph(setting, program.shape).clone)
    names["checkpoint"] = lambda function, *args, use_reentrant: function(*args)
    direct = execute(names, program.lines, True, is_plain=True)
    return "error" not in direct and _difference(expected, direct) is not None


def _calls_hooks_once(setting, program, got):
    """A listed difference: a reentrant checkpoint calls no hook with a part of a parameter's gradient."""
    if "_hook" not in str(program):
        return False
    lines = [line.replace("use_reentrant=True", "use_reentrant=False") for line in program.lines]
    once, _ = _reference(setting, program._replace(lines=lines))
    return "error" not in once and _difference(once, got) is None


def _uses_what_forward_saw(setting, program, got):
    """A listed difference: a write to memory that was shared by `.data =` does not change a gradient."""
    if ".data = " not in str(program):
        return False
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        unchanged, _ = _reference(setting, program)
    return "error" not in unchanged and _difference(unchanged, got) is None


def _copies_into_table(setting, program, got):
    """A listed difference: a sharded table takes a copy of its new `.data`."""
    if not setting.tables or ".data = " not in str(program):
        return False
    copied = r"\1.data = (\2).clone() if \1 is emb.weight else \2"
    lines = [re.sub(r"([\w.]+)\.data = ([^;]+)", copied, line) for line in program.lines]
    with_copy, _ = _reference(setting, program._replace(lines=lines))
    return "error" not in with_copy and _difference(with_copy, got) is None


_LISTED = [_calls_hooks_once, _uses_what_forward_saw, _copies_into_table]


def _verdict(setting, program, expected, of_ranks):
    """A word, and for a fault what it is."""
    for got in of_ranks:
        if "error" in got:
            allowed = REFUSALS + NEEDS_THE_FLAG * (ODD_FLAGS in expected)
            is_refused = all(any(text in each.get("error", [""])[0] for text in allowed) for each in of_ranks)
            return ("refused", None) if is_refused else ("error", got["error"])
        if difference := _difference(expected, got):
            if ODD_FLAGS in expected and "use_reentrant=True" in str(program):  # It asks for the flag.
                return "refused", None
            if _misleads_torch(setting, program, expected):
                return "invalid", None
            if any(explains(setting, program, got) for explains in _LISTED):
                return "listed", None
            # At a tie or a threshold, rounding alone decides.
            noisy, _ = _reference(setting, program, noise=1e-5)
            return ("unstable", None) if "error" in noisy or _difference(expected, noisy) else ("wrong", difference)
    return "same", None


def verdicts(setting, programs):
    with warnings.catch_warnings(action="ignore"):
        references = [_reference(setting, program) for program in programs]
        valid = [number for number, (expected, _) in enumerate(references) if "error" not in expected]
        results = _on_ranks(setting, [(programs[number], references[number][1]) for number in valid])
        found = {n: _verdict(setting, programs[n], references[n][0], r) for n, r in zip(valid, results, strict=True)}
    return [found.get(number, ("invalid", None)) for number in range(len(programs))]


def _shortened(setting, program, verdict):
    def kind(verdict):
        return verdict[0], verdict[0] == "error" and re.sub(r"\d+", "", verdict[1][0])[:50]

    for _ in range(2):
        for number in reversed(range(len(program.lines))):
            shorter = program._replace(lines=program.lines[:number] + program.lines[number + 1 :])
            if kind(found := verdicts(setting, [shorter])[0]) == kind(verdict):
                program, verdict = shorter, found
    return f"{verdict[0]} {program} -> {verdict[1]}"


def fuzz(setting, seed, count):
    """How many programs got each verdict, how many did with other sizes, and the faults in their shortest form.

    The second run of each program comes right after its first, so it finds that one's plans in the cache.
    """
    counts, again, faults = Counter(), Counter(), []
    for first in range(0, count, _AT_ONCE):
        rngs = [random.Random(f"{seed} {setting} {number}") for number in range(first, min(first + _AT_ONCE, count))]
        with warnings.catch_warnings(action="ignore"):
            programs = [generate(rng, setting.typed, setting.random) for rng in rngs]
        programs = [each for program in programs for each in (program, program.with_other_sizes())]
        for number, (program, verdict) in enumerate(zip(programs, verdicts(setting, programs), strict=True)):
            (again if number % 2 else counts)[verdict[0]] += 1
            if verdict[1] is not None:
                faults.append(_shortened(setting, program, verdict))
                print(faults[-1], flush=True)
            if len(faults) == _MOST_FAULTS:
                return counts, again, faults
    return counts, again, faults
