"""Product: A·H and its backward, for the normalised adjacency A. Every side keeps A and its transpose ready."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks import graphs
from benchmarks.harness import Options, Side, compare
from benchmarks.measure import Measurement, fingerprint, time_calls

WIDTHS = [16, 64, 100, 256]

Multiply = Callable[[Tensor], Tensor]


def run(options: Options) -> None:
    paths = {
        "synthetic sample": graphs.synthetic_sample(options.nodes),
        "synthetic graph": graphs.synthetic(options.nodes),
    } | graphs.real(options.data, "tolokers", "PubMed")
    sides = [
        Side("scalegnn", measure, {"library": "scalegnn"}),
        Side("torch" if options.device == "cpu" else "cuSPARSE", measure, {"library": "torch"}),
    ]
    cpu_peers = [
        Side("torch, reduce", measure, {"library": "torch, reduce"}),
        Side("torch_sparse", measure, {"library": "torch_sparse"}, needs="sparse"),
        Side("DGL", measure, {"library": "dgl"}, needs="dgl"),
    ]
    sides += cpu_peers if options.device == "cpu" else []
    compare("Product: forward and backward, by graph and width", sides, options, paths=paths, device=options.device)


def measure(library: str, paths: dict[str, str], device: str) -> dict[str, Measurement]:
    cases = {}
    for name, path in paths.items():
        edge_index, size = graphs.load_edges(path)
        col, row = edge_index.to(device)
        factor = _degree_factors(row, size)
        multiply = LIBRARIES[library](row, col, factor[row] * factor[col], size)
        for width in WIDTHS:
            rng = np.random.default_rng(0)
            h, grad = (torch.from_numpy(rng.random((size, width), np.float32)).sub_(0.5).to(device) for _ in range(2))
            time, results = time_calls(functools.partial(_both_ways, multiply, h, grad), seconds=0.15, calls=1)
            cases[f"{name}, {width}"] = Measurement(time, fingerprint(*results))
    return cases


def _degree_factors(row: Tensor, size: int) -> Tensor:
    return row.bincount(minlength=size).clamp(min=1).float().rsqrt()


def _both_ways(multiply: Multiply, h: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    out = multiply(h.requires_grad_())
    return out, torch.autograd.grad(out, h, grad)[0]


class _WithTranspose(torch.autograd.Function):
    """A peer's product with a ready transpose. Their own backward passes transpose or permute in every call."""

    @staticmethod
    def forward(ctx: Any, multiply: Multiply, multiply_transposed: Multiply, h: Tensor) -> Tensor:
        ctx.multiply_transposed = multiply_transposed
        return multiply(h.detach())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor]:
        return None, None, ctx.multiply_transposed(grad)


def _peer(prepare: Callable[..., Multiply], row: Tensor, col: Tensor, values: Tensor, size: int) -> Multiply:
    def sort_and_prepare(row: Tensor, col: Tensor) -> Multiply:
        order = torch.from_numpy((row * size + col).cpu().numpy().argsort())  # several times faster than torch's
        return prepare(row[order], col[order], values[order], size)

    return functools.partial(_WithTranspose.apply, sort_and_prepare(row, col), sort_and_prepare(col, row))


def _scalegnn(row: Tensor, col: Tensor, values: Tensor, size: int) -> Multiply:
    from scalegnn_kernels import Csr, spmm

    pattern, order = Csr.from_coo(row, col, (size, size))
    return functools.partial(spmm, pattern.with_values(values[order]))


def _torch(row: Tensor, col: Tensor, values: Tensor, size: int, reduce: tuple[str, ...] = ()) -> Multiply:
    # MKL works on int32, and would otherwise convert the indices in every call.
    indptr = torch.searchsorted(row, torch.arange(size + 1, device=row.device), out_int32=True)
    matrix = torch.sparse_csr_tensor(indptr, col.int(), values, (size, size))
    return lambda h: torch.sparse.mm(matrix, h, *reduce)


def _torch_sparse(row: Tensor, col: Tensor, values: Tensor, size: int) -> Multiply:
    from torch_sparse import SparseTensor

    return SparseTensor(row=row, col=col, value=values, sparse_sizes=(size, size), is_sorted=True).matmul


def _dgl(row: Tensor, col: Tensor, values: Tensor, size: int) -> Multiply:
    """As DGL's own `GraphConv`, which scales the rows: its plain sum has a faster kernel than its weighted one."""
    import dgl

    def prepare(row: Tensor, col: Tensor, *_: Any) -> Multiply:
        graph = dgl.graph((col, row), num_nodes=size, idtype=torch.int32).formats("csc")
        return lambda h: dgl.ops.copy_u_sum(graph, h * factor).mul_(factor)

    factor = _degree_factors(row, size)[:, None]
    return _peer(prepare, row, col, values, size)


LIBRARIES = {
    "scalegnn": _scalegnn,
    "torch": functools.partial(_peer, _torch),
    "torch, reduce": functools.partial(_peer, functools.partial(_torch, reduce=("sum",))),
    "torch_sparse": functools.partial(_peer, _torch_sparse),
    "dgl": _dgl,
}
