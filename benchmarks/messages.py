"""Messages: a whole-graph step of three layers whose messages are no plain sum, on a random graph."""

import functools

import torch
from torch import Tensor, nn

from benchmarks import models, step
from benchmarks.harness import Options, Side, compare
from benchmarks.measure import Measurement, peak_memory, reset_peak_memory

NODES, DEGREE, WIDTH, EDGE_FEATURES, CLASSES, STEPS = 20_000, 30, 96, 8, 10, 2
LAYERS = ["edge MLP", "max", "GINEConv", "PNAConv"]


def run(options: Options) -> None:
    sides = [Side("scalegnn", measure), Side("Lightning and PyG", measure, {"strategy": "auto"})]
    for layer in LAYERS:
        title = f"Messages: {layer} on a synthetic graph of {NODES:,} nodes of degree {DEGREE}, width {WIDTH}"
        compare(title, sides, options, "", step.TOLERANCE, against_best=False, layer=layer)


def measure(layer: str, strategy: str | None = None) -> dict[str, Measurement]:
    """The run on a small graph compiles, and has several chunks of edges. Its memory is not taken off."""
    check = step.first_losses(trainer_on(NODES // 25, layer, strategy))
    train = trainer_on(NODES, layer, strategy)
    before = reset_peak_memory()
    seconds = step.per_step(train, STEPS)
    return {step.TIME: Measurement(1000 * seconds, check), step.MEMORY: Measurement(peak_memory() - before)}


def trainer_on(nodes: int, layer: str, strategy: str | None) -> step.Train:
    from torch_geometric.data import Data

    from benchmarks import lightning_runs as runs

    class Classifier(runs.Classifier):
        def training_step(self, batch: Data, _: int) -> Tensor:
            return nn.functional.cross_entropy(self.net(batch.x, batch.edge_index, batch.edge_attr), batch.y)

    generator = torch.Generator().manual_seed(0)
    randn, randint = (functools.partial(draw, generator=generator) for draw in (torch.randn, torch.randint))
    graph = {"x": randn(nodes, WIDTH), "edge_index": randint(nodes, (2, DEGREE * nodes))}
    graph |= {"edge_attr": randn(DEGREE * nodes, EDGE_FEATURES), "y": randint(CLASSES, (nodes,))}
    batches = models.forever([Data(**graph)]) if strategy else runs.datamodule(graph, 1)
    return lambda _, after: runs.fit(Classifier(models.with_fixed_weights(Net(layer))), batches, after, strategy or {})


class Net(nn.Module):
    def __init__(self, layer: str) -> None:
        super().__init__()
        self.convs, self.last = nn.ModuleList(_conv(layer) for _ in range(models.LAYERS)), nn.Linear(WIDTH, CLASSES)
        self.reads_edges = layer == "GINEConv"

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor) -> Tensor:
        for conv in self.convs:
            x = (conv(x, edge_index, edge_attr) if self.reads_edges else conv(x, edge_index)).relu()
        return self.last(x)


def _conv(layer: str) -> nn.Module:
    import torch_geometric.nn as gnn

    class EdgeMLP(gnn.MessagePassing):
        def __init__(self) -> None:
            super().__init__("mean")
            self.mlp = _mlp(2 * WIDTH)

        def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
            return self.propagate(edge_index, x=x)

        def message(self, x_i: Tensor, x_j: Tensor) -> Tensor:
            return self.mlp(torch.cat([x_j, x_i], -1))

    if layer == "edge MLP":
        return EdgeMLP()
    if layer == "max":
        return gnn.SAGEConv(WIDTH, WIDTH, aggr="max")
    if layer == "GINEConv":
        return gnn.GINEConv(_mlp(WIDTH), edge_dim=EDGE_FEATURES, aggr="mean")
    scalers, degrees = ["identity", "amplification", "attenuation"], torch.tensor([DEGREE]).bincount()
    return gnn.PNAConv(WIDTH, WIDTH, ["mean", "min", "max", "std"], scalers, degrees)


def _mlp(inputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))
