"""Host: a step of the model at width 8 on 40 nodes, on one thread, so that only Python counts."""

from benchmarks import graphs, models, step
from benchmarks.harness import Options, Side, compare
from benchmarks.measure import Measurement
from benchmarks.products_like import CLASSES, FEATURES

NODES, WIDTH, STEPS = 160, 8, 400


def run(options: Options) -> None:
    sides = [Side("Lightning and PyG", measure, {"stock": True}, threads=1), Side("scalegnn", measure, threads=1)]
    title = "Host: a step of the model at width 8 on 40 nodes"
    compare(title, sides, options, tolerance=step.TOLERANCE, against_best=False, path=graphs.synthetic(NODES))


def measure(path: str, stock: bool = False) -> dict[str, Measurement]:
    from torch_geometric.data import Data
    from torch_geometric.nn import GCNConv

    from benchmarks.lightning_runs import Classifier, datamodule, fit

    data = Data(**(graph := graphs.load(path)))

    def trainer_on(share: float) -> step.Train:
        def train(dropout: float, after_step: models.AfterStep) -> None:
            net = models.with_fixed_weights(models.ResidualGCN(FEATURES, CLASSES, GCNConv, WIDTH, dropout))
            batches = map(data.subgraph, step.samples(NODES, share)) if stock else datamodule(graph, share)
            fit(Classifier(net), batches, after_step, "auto" if stock else {})

        return train

    check = step.first_losses(trainer_on(1))
    step.per_step(trainer_on(step.SHARE), 8)
    return {"a step": Measurement(1000 * step.per_step(trainer_on(step.SHARE), STEPS), check)}
