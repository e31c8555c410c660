"""Neighbours on a GPU: a whole epoch of three `SAGEConv`s, on a graph with the full size of ogbn-products.

The peer is the same model in PyG, trimmed by hand. Its batches are already on the GPU, so it pays nothing for sampling.
"""

import functools
import itertools
import os
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

from torch_geometric.data import Data

from benchmarks import lightning_runs, models, neighbours, on_gpu, step
from benchmarks.harness import Options, print_rows
from lightning_scalegnn import ScaleGNNDataModule, ScaleGNNStrategy, release_graphs

SECONDS = 120  # for the table
TARGET = 1.2  # seconds for an epoch, with the whole graph on the GPU
READY_BATCHES = 16  # The peer goes round so many, since an epoch's would not fit.
FEW_SEEDS = 3  # in a batch of a small graph
_KEPT = ("x", "edge_index", "y", "batch_size", "num_sampled_nodes", "num_sampled_edges")


class Case(NamedTuple):
    """A row. With little room, the GPU keeps the edges and about a quarter of the features."""

    name: str
    is_shared: bool = True
    has_little_room: bool = False
    may_pin: bool = True


CASES = [
    Case("all on the GPU"),
    Case("little room, pinned", has_little_room=True),
    Case("little room, gathered by the host", has_little_room=True, may_pin=False),
    Case("all on the GPU, no shared neighbours", is_shared=False),
]


def run(options: Options) -> None:
    print("\nChecking that both sides compute the same, which compiles their kernels.", flush=True)
    small = on_gpu.generated(min(on_gpu.CHECKED_NODES, options.gpu_nodes), options.torch_device).cpu()
    batches = _datamodule(small, FEW_SEEDS, is_shared=True)
    on_gpu.require_same([step.first_losses(side(batches, options)) for side in (_with_scalegnn, _with_pyg)])

    data = on_gpu.generated(options.gpu_nodes, options.torch_device).cpu()
    seeds = FEW_SEEDS if options.is_rehearsal else neighbours.SEEDS
    print(
        f"\n## Neighbours: an epoch over {int(data.train_mask.sum()):,} of {data.num_nodes:,} nodes, "
        f"in batches of {seeds:,} seeds with {neighbours.FAN_OUTS}"
    )
    heading = [
        "s an epoch (the GPU works)",
        f"scalegnn (target: under {TARGET})",
        "PyG on ready batches",
        "PyG / first",
    ]
    print_rows(heading, _rows(data, seeds, options), SECONDS)
    release_graphs()


def _rows(data: Data, seeds: int, options: Options) -> Iterator[list[str]]:
    for is_shared, cases in itertools.groupby(CASES, key=lambda case: case.is_shared):
        batches = _datamodule(data, seeds, is_shared)
        steps = len(batches.train_dataloader())
        warm = min(steps, READY_BATCHES)
        peer = on_gpu.timed(functools.partial(_with_pyg(batches, options), models.DROPOUT), warm, steps, options)
        for case in cases:
            release_graphs()
            train = functools.partial(_with_scalegnn(batches, options), models.DROPOUT)
            with mock.patch.dict(os.environ, _environment(case, data)):
                ours = on_gpu.timed(train, steps, steps, options)  # The second epoch counts, with its start.
            yield [case.name, ours.cell(steps, 2), peer.cell(steps, 2), f"{peer.seconds / ours.seconds:.2f}"]


def _environment(case: Case, data: Data) -> dict[str, str]:
    variables = {}
    if case.has_little_room:
        # An edge has its source and a mark for repeats, and a node the bound of its row and its place in the cache.
        variables["SCALEGNN_RESIDENT"] = str(5 * data.num_edges + 12 * data.num_nodes + data.x.nbytes // 4)
    if not case.may_pin:
        variables["SCALEGNN_PINNED"] = "0"
    return variables


def _datamodule(data: Data, seeds: int, is_shared: bool) -> ScaleGNNDataModule:
    return ScaleGNNDataModule(data, seeds, num_neighbors=neighbours.FAN_OUTS, shared_neighbors=is_shared)


def _with_scalegnn(batches: ScaleGNNDataModule, options: Options) -> step.Train:
    def train(dropout: float, after_step: models.AfterStep) -> None:
        module = lightning_runs.SeedClassifier(neighbours.sage(dropout))
        on_gpu.fit(module, batches, ScaleGNNStrategy(), options, after_step)

    return train


def _with_pyg(batches: ScaleGNNDataModule, options: Options) -> step.Train:
    """On the first of our own batches, so that both sides have neighbourhoods of one size."""
    device = options.torch_device

    def train(dropout: float, after_step: models.AfterStep) -> None:
        first = itertools.islice(batches.train_dataloader(), READY_BATCHES)
        ready = [Data(**{name: batch[name] for name in _KEPT}).to(device) for batch in first]
        neighbours.train_on_seeds(neighbours.sage(dropout).to(device), ready, True, after_step)

    return train
