"""Attention on a GPU: one layer, forward and backward, on a quarter of a graph with the full size of ogbn-products."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks import attention, on_gpu
from benchmarks.harness import Options, print_rows
from benchmarks.measure import fingerprint, peak_memory, reset_peak_memory, time_calls

SECONDS = 60  # for the table
TOLERANCE = 1e-3


class Figures(NamedTuple):
    """One side's. They are NaN, and there is nothing to check, if the device ran out of memory."""

    milliseconds: float
    megabytes: float
    check: list[float]

    def cell(self) -> str:
        return f"{self.milliseconds:.2f} ({self.megabytes:,.0f})" if self.check else "out of memory"


def run(options: Options) -> None:
    edge_index, size = _sample(options)
    print(
        f"\n## Attention: a sample of {size:,} nodes and {edge_index.size(1):,} edges, "
        f"width {attention.WIDTH}, {attention.HEADS} heads"
    )

    def row(layer: str) -> list[str]:
        ours, peer = (_measured(library, layer, edge_index, size, options) for library in ("scalegnn", "pyg"))
        if ours.check and peer.check:
            on_gpu.require_same([ours.check, peer.check], TOLERANCE)
        return [layer, ours.cell(), peer.cell(), f"{peer.milliseconds / ours.milliseconds:.2f}"]

    print_rows(["ms (MB beside the inputs)", "scalegnn", "PyG", "PyG / first"], map(row, attention.LAYERS), SECONDS)


def _sample(options: Options) -> tuple[Tensor, int]:
    """Its edges, on the host, and its number of nodes. Ids say nothing of a node, so every fourth is a fair sample."""
    edges = on_gpu.generated(options.gpu_nodes, options.torch_device).edge_index
    return (edges[:, (edges % 4 == 0).all(0)] // 4).cpu(), math.ceil(options.gpu_nodes / 4)


def _measured(library: str, layer: str, edge_index: Tensor, size: int, options: Options) -> Figures:
    try:
        both_ways = attention.passes(library, layer, edge_index, size, str(options.torch_device))
        before = reset_peak_memory()
        milliseconds, results = time_calls(both_ways, **options.timing)
        return Figures(milliseconds, peak_memory() - before, fingerprint(*results()))
    except torch.OutOfMemoryError:
        return Figures(math.nan, math.nan, [])
