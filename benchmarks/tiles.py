"""Tiles: the time of each Triton kernel that has one shape, with its tile as it is and with others."""

from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

import scalegnn_kernels as kernels
from benchmarks import models, on_gpu
from benchmarks.harness import Options, print_rows
from benchmarks.measure import time_calls
from scalegnn_kernels import normalising
from scalegnn_kernels.cut.cutter import Cutter

SECONDS = 60  # for the table
# By operation: the settings to try in place of those in its `gpu.py`.
SWEEPS: dict[str, list[dict[str, Any]]] = {
    "cut": [{"_OPTIONS": {"ENTRIES": entries, "num_warps": 1}} for entries in (32, 64, 256)],
    "normalising": [{"_OPTIONS": {"ROWS": rows, "ENTRIES": 256 // rows, "num_warps": 2}} for rows in (4, 16, 32)],
    "moments": [{"_OPTIONS": {"ROWS": rows, "COLUMNS": 2048 // rows}} for rows in (16, 64)],
    "permutation": [{"_TILE": 128}, {"_TILE": 1024}],
    "randomness": [{"_TILE": 128}, {"_TILE": 1024}],
}


def run(options: Options) -> None:
    print("\n## Tiles: on a quarter of the synthetic graph")
    num_nodes = 8 if options.is_rehearsal else options.gpu_nodes  # The interpreter runs programs one by one.
    width = 8 if options.is_rehearsal else models.WIDTH
    sweep(calls(num_nodes, options.torch_device, width), **options.timing)


def calls(num_nodes: int, device: torch.device, width: int = models.WIDTH) -> dict[str, Callable[[], Any]]:
    edges = on_gpu.generated(num_nodes, device).edge_index
    cutter = Cutter(kernels.Csr.from_coo(edges[1], edges[0], (num_nodes, num_nodes))[0])
    ids = torch.arange(0, num_nodes, 4, device=device)

    def cut() -> kernels.Csr:
        started = cutter.start(ids, ids)
        return started.finish(int(started.indptr[-1]))[0].matrix(None)

    block, loops = cut(), normalising.Loops(0, 0, len(ids), 1.0, False)
    h = torch.randn(len(ids), width, device=device)

    def normalise() -> kernels.Csr:
        degrees, weights = normalising.degrees(block, loops)
        return normalising.normalised(block, loops, weights, degrees, degrees)

    return {
        "cut": cut,
        "normalising": normalise,
        "moments": lambda: kernels.column_moments(h),
        "permutation": lambda: kernels.permute(ids, num_nodes, 0),
        "randomness": lambda: kernels.uniform(0, ids, 2),
    }


def sweep(kernels: dict[str, Callable[[], Any]], **timing: Any) -> None:
    def rows() -> Iterator[list[str]]:
        for name, call in kernels.items():
            own = time_calls(call, **timing)[0]
            yield [name, f"{own:.3f}", "1.00"]
            for setting in SWEEPS[name]:
                with mock.patch.multiple(f"scalegnn_kernels.{name}.gpu", **setting):
                    time = time_calls(call, **timing)[0]
                yield [f"{name}, {setting}", f"{time:.3f}", f"{time / own:.2f}"]

    print_rows(["kernel and setting", "ms", "/ as it is"], rows(), SECONDS)
