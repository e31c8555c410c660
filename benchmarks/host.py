"""Host: a step of the model at width 8 on about 40 nodes, on one thread, so that only Python counts."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from benchmarks import graphs, models, step
from benchmarks.harness import Options, Side, compare
from benchmarks.measure import Measurement
from benchmarks.products_like import CLASSES, FEATURES

NODES, WIDTH, STEPS = 160, 8, 1000
SEEDS, FAN_OUTS = 6, [2, 2, 2]


def run(options: Options) -> None:
    sides = [Side("Lightning and PyG", measure, {"stock": True}, threads=1), Side("scalegnn", measure, threads=1)]
    title = "Host: a step of the model at width 8 on about 40 nodes"
    compare(title, sides, options, tolerance=step.TOLERANCE, against_best=False, path=graphs.synthetic(NODES))


def measure(path: str, stock: bool = False) -> dict[str, Measurement]:
    graph = graphs.load(path)
    check = step.first_losses(on_samples(graph, stock, share=1))
    cases = {"uniform samples": Measurement(_milliseconds(on_samples(graph, stock)), check)}
    check = step.first_losses(on_neighbourhoods(graph, stock))
    cases["neighbourhoods"] = Measurement(_milliseconds(on_neighbourhoods(graph, stock)), check)
    return cases


def on_samples(graph: dict[str, Tensor], stock: bool, share: float = step.SHARE) -> step.Train:
    from torch_geometric.data import Data

    from benchmarks.lightning_runs import Classifier, datamodule

    batches = map(Data(**graph).subgraph, step.samples(NODES, share)) if stock else datamodule(graph, share)
    return _trainer(Classifier, batches, stock)


def on_neighbourhoods(graph: dict[str, Tensor], stock: bool) -> step.Train:
    """PyG has no sampler without an add-on, so its side gets this project's batches, as an ordinary loader's."""
    from torch_geometric.data import Data

    from benchmarks.lightning_runs import SeedClassifier
    from lightning_scalegnn import ScaleGNNDataModule

    data = Data(graph["x"], graph["edge_index"], y=graph["y"])
    nodes = graph["y"] >= 0
    datamodule = ScaleGNNDataModule(data, SEEDS, num_neighbors=FAN_OUTS, input_train_nodes=nodes)
    return _trainer(SeedClassifier, datamodule, stock)


def _trainer(module: type, batches: Iterable[Any], stock: bool) -> step.Train:
    from torch_geometric.nn import GCNConv

    from benchmarks.lightning_runs import fit

    def train(dropout: float, after_step: models.AfterStep) -> None:
        net = models.with_fixed_weights(models.ResidualGCN(FEATURES, CLASSES, GCNConv, WIDTH, dropout))
        fit(module(net), batches, after_step, "auto" if stock else {})

    return train


def _milliseconds(train: step.Train) -> float:
    step.per_step(train, 8)
    return 1000 * step.per_step(train, STEPS)
