"""Small graph: a whole-graph step of the two-layer GCN on Cora, where overheads are most of the time."""

import functools
import itertools

from benchmarks import graphs, models, step
from benchmarks.harness import Options, Side, compare
from benchmarks.measure import Measurement

STEPS = 100
# The usual model spends most of a stock step on the dropout of its 1,433 inputs, which would hide any overhead.
INPUT_DROPOUTS = {"Cora": 0.5, "Cora, no dropout of the input": 0.0}


def run(options: Options) -> None:
    sides = [Side("scalegnn", measure, {"stock": False}), Side("Lightning and PyG", measure, {"stock": True})]
    for path in graphs.real(options.data, "Cora").values():
        compare("Small graph: a step of the two-layer GCN", sides, options, tolerance=step.TOLERANCE, path=path)


def measure(path: str, stock: bool) -> dict[str, Measurement]:
    from torch_geometric.data import Data
    from torch_geometric.nn import GCNConv

    from benchmarks.lightning_runs import Classifier, datamodule, fit

    graph = graphs.load(path)
    # Stock Lightning gets the same `Data` in every step, with no loader to copy it and no epochs to start.
    batches, strategy = (itertools.repeat(Data(**graph)), "auto") if stock else (datamodule(graph, 1), {})

    def train(input_dropout: float, dropout: float, after_step: models.AfterStep) -> None:
        conv = functools.partial(GCNConv, cached=True)
        net = models.TwoLayerGCN(*models.sizes(graph), conv, dropouts=(input_dropout, 0.5 if dropout else 0))
        fit(Classifier(models.with_fixed_weights(net), lr=0.01, weight_decay=5e-4), batches, after_step, strategy)

    check = step.first_losses(functools.partial(train, 0))
    return {
        case: Measurement(1000 * step.per_step(functools.partial(train, dropout), STEPS), check)
        for case, dropout in INPUT_DROPOUTS.items()
    }
