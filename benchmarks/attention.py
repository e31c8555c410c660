"""Attention: one layer on the sample, forward and backward. Every side keeps its form of the graph ready."""

import dataclasses
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks import graphs
from benchmarks.harness import Options, Side, compare
from benchmarks.measure import Measurement, fingerprint, peak_memory, reset_peak_memory, time_calls
from benchmarks.models import ATTENTION_WIDTH as WIDTH
from benchmarks.models import HEADS

LAYERS = ["GATConv", "GATv2Conv", "TransformerConv"]
# The weights that DGL has under other names.
_PYG_NAMES = {
    "fc": "lin",
    "attn_l": "att_src",
    "attn_r": "att_dst",
    "fc_src": "lin_l",
    "fc_dst": "lin_r",
    "attn": "att",
}

# Runs the layer both ways. What it returns gives the output and the input's gradient, as ordinary tensors.
Pass = Callable[[], Callable[[], list[Tensor]]]


def run(options: Options) -> None:
    paths = {"path": graphs.synthetic_sample(options.nodes), "tiny": graphs.tiny(), "device": options.device}
    for layer in LAYERS:
        sides = [Side("scalegnn", measure, {"library": "scalegnn"}), Side("PyG", measure, {"library": "pyg"})]
        if layer != "TransformerConv" and options.device == "cpu":
            sides.append(Side("DGL", measure, {"library": "dgl"}, needs="dgl"))
        title = f"Attention: {layer} on the synthetic sample, width {WIDTH}, {HEADS} heads"
        compare(title, sides, options, unit="", tolerance=1e-3, against_best=False, layer=layer, **paths)


def measure(library: str, layer: str, path: str, tiny: str, device: str) -> dict[str, Measurement]:
    """The memory is what the passes add to the inputs, with anything that they cache."""
    _prepare(library, layer, tiny, device)()
    both_ways = _prepare(library, layer, path, device)
    before = reset_peak_memory()
    time, results = time_calls(both_ways)
    memory = peak_memory() - before
    return {"ms": Measurement(time, fingerprint(*results())), "MB": Measurement(memory)}


def _prepare(library: str, name: str, path: str, device: str) -> Pass:
    return passes(library, name, *graphs.load_edges(path), device)


def passes(library: str, name: str, edge_index: Tensor, size: int, device: str) -> Pass:
    """Of the layer `name`, on a graph of so many nodes whose edges are on the host."""
    rng = np.random.default_rng(0)
    x, grad = (torch.from_numpy(rng.standard_normal((size, WIDTH), np.float32)) for _ in range(2))
    work = {"scalegnn": _scalegnn, "pyg": _pyg, "dgl": _dgl}[library](name, x, grad, edge_index, device)

    def both_ways() -> Callable[[], list[Tensor]]:
        with work.context():
            out = work.layer(work.x)
            results = out.detach(), torch.autograd.grad(out, [work.x, *work.weights], work.grad)[0]
        return lambda: [torch.from_numpy(result.cpu().numpy()) for result in results]

    return both_ways


@dataclasses.dataclass
class _Work:
    layer: Callable[[Tensor], Tensor]
    weights: list[Tensor]
    x: Tensor
    grad: Tensor
    context: Callable[[], Any] = nullcontext


def _pyg(name: str, x: Tensor, grad: Tensor, edge_index: Tensor, device: str) -> _Work:
    layer, edge_index = _pyg_layer(name).to(device), edge_index.to(device)
    return _Work(
        lambda x: layer(x, edge_index), list(layer.parameters()), x.to(device).requires_grad_(), grad.to(device)
    )


def _scalegnn(name: str, x: Tensor, grad: Tensor, edge_index: Tensor, device: str) -> _Work:
    from torch_geometric.data import Data

    from lightning_scalegnn.batch.sharded_batch import ShardedBatch
    from lightning_scalegnn.comm.grid import Grid, GridShape, World
    from lightning_scalegnn.graph.in_memory import MemoryGraph
    from lightning_scalegnn.layers.adapt import adapted
    from lightning_scalegnn.sampling.local_batch import GridRank
    from lightning_scalegnn.sampling.sample import Sample

    layer, grid = _pyg_layer(name).to(device), Grid(World(torch.device(device), distributed=False), GridShape())
    batch = ShardedBatch(
        Sample(MemoryGraph(Data(x, edge_index, grad=grad))).local_batch(GridRank.of(grid)), grid
    ).data()
    inputs = batch.x.requires_grad_(), batch["grad"].clone()
    return _Work(lambda x: layer(x, batch.edge_index), list(layer.parameters()), *inputs, lambda: adapted(layer))


def _dgl(name: str, x: Tensor, grad: Tensor, edge_index: Tensor, device: str) -> _Work:
    import dgl

    graph = dgl.add_self_loop(dgl.graph(tuple(edge_index.int()), num_nodes=len(x)))
    graph.create_formats_()
    layer = _with_fixed_weights(getattr(dgl.nn, name)(WIDTH, WIDTH // HEADS, HEADS, allow_zero_in_degree=True))
    return _Work(lambda x: layer(graph, x).flatten(1), list(layer.parameters()), x.requires_grad_(), grad)


def _pyg_layer(name: str) -> nn.Module:
    import torch_geometric.nn as gnn

    return _with_fixed_weights(getattr(gnn, name)(WIDTH, WIDTH // HEADS, HEADS))


@torch.no_grad()
def _with_fixed_weights(layer: nn.Module) -> nn.Module:
    for name, parameter in layer.named_parameters():
        owner = name.partition(".")[0]
        values = np.random.default_rng(list(_PYG_NAMES.get(owner, owner).encode())).standard_normal(parameter.shape)
        parameter.copy_(torch.from_numpy(values) * (parameter.ndim > 1) / parameter.size(-1) ** 0.5)
    return layer
