"""Shapes: each kernel's share of the card's bandwidth, by width and degree, in several shapes and in torch's form."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.harness import Options, print_rows
from benchmarks.measure import time_calls
from scalegnn_kernels import Csr, attention, fused, gpu, maxima, product, randomness
from scalegnn_kernels.attention import Operands, Settings, Upstream
from scalegnn_kernels.fused.reference import Stages
from scalegnn_kernels.gpu.tiles import TILES, WarpTile

SECONDS = 150  # for the table
TARGET = 0.6  # of the bandwidth, at the first degree
DEGREES = (15, 5, 50)
WIDTHS = (256, 16, 100, 47)
HEADS = {256: 4, 16: 2, 100: 4, 47: 1}
SHAPES = (*TILES, WarpTile(warps=2), WarpTile(warps=8))


class Job(NamedTuple):
    """One call of a kernel, and the bytes that it must move: each gathered row once for each entry."""

    kernel: Callable[..., Any]
    reference: Callable[..., Any]
    arguments: tuple[Any, ...]
    nbytes: int


def run(options: Options) -> None:
    print("\n## Shapes: fp32, on synthetic matrices whose rows have Poisson lengths and uniform columns")
    if options.is_rehearsal:
        # With more entries than columns, torch's form needs no sparse tensor, which the simulated device lacks.
        sweep(12, options.torch_device, DEGREES[:1], (16,), **options.timing)
    else:
        sweep(options.gpu_nodes, options.torch_device, DEGREES, WIDTHS, seconds=0.02)


def sweep(
    num_nodes: int, device: torch.device, degrees: tuple[int, ...], widths: tuple[int, ...], **timing: Any
) -> None:
    """A quarter of the nodes are rows, and all are columns, so that few gathered rows are found in a cache."""
    source = torch.zeros(num_nodes, max(widths), device=device)
    bandwidth = 2 * source.nbytes / time_calls(source.clone, **timing)[0]
    print(f"\nA copy moves {bandwidth / 1e6:,.0f} GB/s. At degree {DEGREES[0]} the target is {TARGET:.0%} of that.")

    def row(name: str, width: int, degree: int | str, job: Job) -> list[str]:
        times = [time_calls(partial(job.kernel, *job.arguments, tile=tile), **timing)[0] for tile in SHAPES]
        in_torch = time_calls(partial(job.reference, *job.arguments), **timing | {"calls": 1})[0]
        shares = (f"{job.nbytes / time / bandwidth:.0%}" for time in (*times, in_torch))
        return [name, str(width), str(degree), f"{min(times):.3f}", *shares]

    def rows() -> Iterator[list[str]]:
        for degree, width in itertools.product(degrees, widths):
            dense = torch.randn(num_nodes, width, device=device)
            for name, job in _sparse_jobs(_matrix(num_nodes // 4, num_nodes, degree, device), dense):
                yield row(name, width, degree, job)
            for name, job in _dense_jobs(dense[: num_nodes // 4]) if degree == degrees[0] else ():
                yield row(name, width, "", job)

    print_rows(["kernel", "width", "degree", "best ms", *map(str, SHAPES), "torch"], rows(), SECONDS)


def _matrix(num_rows: int, num_cols: int, degree: int, device: torch.device) -> Csr:
    rows = torch.randint(num_rows, (num_rows * degree,), device=device)
    columns = torch.randint(num_cols, rows.shape, device=device)
    return Csr.from_coo(rows, columns, (num_rows, num_cols))[0]


def _sparse_jobs(matrix: Csr, dense: Tensor) -> Iterator[tuple[str, Job]]:
    num_rows, num_cols = matrix.shape
    pattern = matrix.indptr, matrix.indices
    row_bytes = dense[0].nbytes
    nbytes = (matrix.nnz + num_rows) * row_bytes + matrix.indices.nbytes
    arguments: tuple[Any, ...] = (dense, *pattern, dense.new_ones(matrix.nnz), None, None)
    yield "product", Job(gpu.product.multiply, product.reference.multiply_in_torch, arguments, nbytes)
    yield "maxima", Job(gpu.maxima.row_maxima, maxima.reference.maxima_in_torch, (dense, *pattern), nbytes)

    values = dense.view(num_cols, HEADS[dense.size(1)], -1)
    keys = values[:, :, :1].contiguous()
    operands = Operands(torch.randn_like(keys[:num_rows]), keys, values, torch.ones_like(keys[0]))
    arguments = (*pattern, operands, Settings())
    yield "GAT", Job(gpu.attention.forward, attention.reference.forward_in_torch, arguments, nbytes)

    out, lse, _ = gpu.attention.forward(*arguments)
    transposed = matrix.t()
    upstream = Upstream(out, lse, torch.zeros_like(lse))
    arguments = (*pattern, (transposed.indptr, transposed.indices, None), operands, Settings(), upstream)
    nbytes = 2 * nbytes + (2 * num_cols - num_rows) * row_bytes  # The columns' pass reads and writes their values.
    yield "GAT, backward", Job(gpu.attention.backward, attention.reference.backward_in_torch, arguments, nbytes)


def _dense_jobs(x: Tensor) -> Iterator[tuple[str, Job]]:
    other = torch.randn_like(x)
    keys = torch.arange(len(x), device=x.device)
    vectors = [torch.randn_like(x[0]) for _ in range(3)]
    stages = Stages("layer", activation="relu", p=0.3, keys=keys)
    arguments: tuple[Any, ...] = (x, vectors, other, stages)
    yield "fused pass", Job(gpu.fused.forward, fused.reference.forward_in_torch, arguments, 3 * x.nbytes)
    arguments = (other, x, vectors, stages, [True] * 4)
    yield "fused pass, backward", Job(gpu.fused.backward, fused.reference.backward_in_torch, arguments, 3 * x.nbytes)
    yield "dropout", Job(gpu.randomness.drop, randomness.reference.drop_in_torch, (x, 0.3, 1, keys), 2 * x.nbytes)
