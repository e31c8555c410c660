"""Sample: cutting the block of a quarter of the nodes out of the graph, adding self-loops, and normalising as GCN does.

Every side starts from the graph in its own format, without features, and ends with a weighted block in that format.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks import graphs
from benchmarks.harness import Options, Side, compare
from benchmarks.measure import Measurement, fingerprint, time_calls

CASE = "synthetic graph"


def run(options: Options) -> None:
    sides = [
        Side("scalegnn", with_scalegnn),
        Side("PyG", with_pyg),
        Side("torch_sparse", with_torch_sparse, needs="sparse"),
        Side("DGL", with_dgl, needs="dgl"),
    ]
    compare("Sample: the normalised block", sides, options, path=graphs.synthetic(options.nodes))


def with_scalegnn(path: str) -> dict[str, Measurement]:
    from scalegnn_kernels import Csr, cut_block

    (source, target), size = graphs.load_edges(path)
    graph, _ = Csr.from_coo(target, source, (size, size))

    def cut(ids: Tensor) -> Csr:
        block = cut_block(graph, ids, ids)[0].with_diagonal(0, 0, torch.ones(len(ids)))
        factor = block.row_sums().rsqrt()
        return block.scaled(factor, factor)

    return _measure(cut, size, lambda block: (block.row_indices(), block.indices, block.values))


def with_pyg(path: str) -> dict[str, Measurement]:
    from torch_geometric.data import Data
    from torch_geometric.nn.conv.gcn_conv import gcn_norm

    edge_index, size = graphs.load_edges(path)
    graph = Data(edge_index=edge_index, num_nodes=size)

    def cut(ids: Tensor) -> tuple[Tensor, Tensor]:
        return gcn_norm(graph.subgraph(ids).edge_index, num_nodes=len(ids))

    return _measure(cut, size, lambda block: (block[0][1], block[0][0], block[1]))


def with_torch_sparse(path: str) -> dict[str, Measurement]:
    from torch_geometric.nn.conv.gcn_conv import gcn_norm
    from torch_sparse import SparseTensor

    (source, target), size = graphs.load_edges(path)
    graph = SparseTensor(row=target, col=source, sparse_sizes=(size, size))
    return _measure(lambda ids: gcn_norm(graph.saint_subgraph(ids)[0]), size, SparseTensor.coo)


def with_dgl(path: str) -> dict[str, Measurement]:
    import dgl

    (source, target), size = graphs.load_edges(path)
    graph = dgl.graph((source, target), num_nodes=size, idtype=torch.int32).formats("csr")

    def cut(ids: Tensor) -> tuple[Any, Tensor]:
        block = dgl.node_subgraph(graph, ids.int(), store_ids=False)
        block = dgl.add_self_loop(block.formats(["coo", "csr", "csc"]))
        # DGL's GraphConv scales the features by these factors, and so needs no weight for each edge.
        return block, block.in_degrees().float().rsqrt()

    def coordinates(result: tuple[Any, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        (col, row), factor = result[0].edges(), result[1]
        return row, col, factor[row] * factor[col]

    return _measure(cut, size, coordinates)


def _measure(
    cut: Callable[[Tensor], Any], size: int, coordinates: Callable[[Any], tuple[Tensor, ...]]
) -> dict[str, Measurement]:
    ids = graphs.sample_ids(size)
    time, block = time_calls(lambda: cut(ids), seconds=1)
    row, col, values = coordinates(block)
    probe = torch.from_numpy(np.random.default_rng(0).standard_normal(len(ids)))
    product = torch.zeros_like(probe).index_add(0, row, values * probe[col])
    return {CASE: Measurement(time, fingerprint(product[:, None]))}
