"""Product: A·H and its backward, for the normalised adjacency A. Every side keeps A and its transpose ready."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from benchmarks import graphs
from benchmarks.harness import Options, Side, compare
from benchmarks.measure import Measurement, fingerprint, time_calls

WIDTHS = [16, 64, 100, 256]

# Maps H and the gradient of A·H to A·H and the gradient of H.
Pass = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def run(options: Options) -> None:
    paths = {
        "synthetic sample": graphs.synthetic_sample(options.nodes),
        "synthetic graph": graphs.synthetic(options.nodes),
    } | graphs.real(options.data, "tolokers", "PubMed")
    sides = [
        Side("scalegnn", measure, {"library": "scalegnn"}),
        Side("torch", measure, {"library": "torch"}),
        Side("torch, reduce", measure, {"library": "torch, reduce"}),
        Side("torch_sparse", measure, {"library": "torch_sparse"}, needs="sparse"),
        Side("DGL", measure, {"library": "dgl"}, needs="dgl"),
    ]
    compare("Product: forward and backward, by graph and width", sides, options, paths=paths)


def measure(library: str, paths: dict[str, str]) -> dict[str, Measurement]:
    cases = {}
    for name, path in paths.items():
        edge_index, size = graphs.load_edges(path)
        col, row = edge_index[:, (edge_index[1] * size + edge_index[0]).argsort()]
        factor = row.bincount(minlength=size).clamp(min=1).float().rsqrt()
        both_ways = LIBRARIES[library](row, col, factor[row] * factor[col], size)
        for width in WIDTHS:
            rng = np.random.default_rng(0)
            h, grad = (torch.from_numpy(rng.random((size, width), np.float32)) - 0.5 for _ in range(2))
            time, results = time_calls(functools.partial(both_ways, h, grad))
            cases[f"{name}, {width}"] = Measurement(time, fingerprint(*results))
    return cases


def _through_autograd(multiply: Callable[[Tensor], Tensor]) -> Pass:
    def both_ways(h: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        out = multiply(h.requires_grad_())
        return out, torch.autograd.grad(out, h, grad)[0]

    return both_ways


def _scalegnn(row: Tensor, col: Tensor, values: Tensor, size: int) -> Pass:
    from scalegnn_kernels import Csr, spmm

    pattern, order = Csr.from_coo(row, col, (size, size))
    return _through_autograd(functools.partial(spmm, pattern.with_values(values[order])))


def _torch(row: Tensor, col: Tensor, values: Tensor, size: int, reduce: tuple[str, ...] = ()) -> Pass:
    def compress(*coordinates: Tensor) -> Tensor:
        csr = torch.sparse_coo_tensor(torch.stack(coordinates), values, (size, size)).coalesce().to_sparse_csr()
        # MKL works on int32, and would otherwise convert the indices in every call.
        return torch.sparse_csr_tensor(csr.crow_indices().int(), csr.col_indices().int(), csr.values(), csr.shape)

    # Torch's own backward would transpose every time.
    matrix, transposed = compress(row, col), compress(col, row)
    return lambda h, grad: (torch.sparse.mm(matrix, h, *reduce), torch.sparse.mm(transposed, grad, *reduce))


def _torch_sparse(row: Tensor, col: Tensor, values: Tensor, size: int) -> Pass:
    from torch_sparse import SparseTensor

    matrix = SparseTensor(row=row, col=col, value=values, sparse_sizes=(size, size), is_sorted=True)
    transposed = matrix.t()  # faster than its own backward, which permutes the values every time
    return lambda h, grad: (matrix @ h, transposed @ grad)


def _dgl(row: Tensor, col: Tensor, values: Tensor, size: int) -> Pass:
    import dgl

    def prepare(source: Tensor, target: Tensor) -> Callable[[Tensor], Tensor]:
        # With edges sorted by target, the weights are read in order.
        order = (target * size + source).argsort()
        graph = dgl.graph((source[order], target[order]), num_nodes=size, idtype=torch.int32).formats("csc")
        weights = values[order, None]
        return lambda h: dgl.ops.u_mul_e_sum(graph, h, weights)

    forward, backward = prepare(col, row), prepare(row, col)
    return lambda h, grad: (forward(h), backward(grad))


LIBRARIES = {
    "scalegnn": _scalegnn,
    "torch": _torch,
    "torch, reduce": functools.partial(_torch, reduce=("sum",)),
    "torch_sparse": _torch_sparse,
    "dgl": _dgl,
}
