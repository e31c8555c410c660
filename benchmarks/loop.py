"""Loop: Neighbours' step in a plain loop under Fabric, with the drop-in `NeighborLoader`; and a whole-graph call."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import graphs, models, neighbours, step
from benchmarks.harness import Options, Side, compare
from benchmarks.measure import Measurement, fingerprint, now, peak_memory, reset_peak_memory


def run(options: Options) -> None:
    arguments = {"path": graphs.synthetic(options.nodes), "tiny": graphs.tiny()}
    sides = [
        Side("Fabric", train),
        Side("the Trainer", train, {"uses_trainer": True}),
        Side("Fabric, shared neighbours", train, {"shared_neighbors": True}),
        Side("PyG", neighbours.train, {"library": "pyg"}, "sparse"),
        Side("PyG with trim_to_layer", neighbours.train, {"library": "pyg", "trims": True}, "sparse"),
    ]
    compare("Loop: a step", sides, options, "", step.TOLERANCE, against_best=False, **arguments)
    sides = [
        Side("Fabric", score, {"way": "fabric"}),
        Side("Trainer.predict", score, {"way": "trainer"}),
        Side("PyG with torch_sparse", score, {"way": "torch_sparse"}, "sparse"),
    ]
    compare("Loop: all nodes' scores, from a `Data`", sides, options, "", against_best=False, **arguments)


def train(path: str, tiny: str, uses_trainer: bool = False, **options: Any) -> dict[str, Measurement]:
    from benchmarks.lightning_runs import SeedClassifier, fit
    from lightning_scalegnn import NeighborLoader

    def trainer_on(path: str, seeds: int, fan_outs: list[int]) -> step.Train:
        graph = graphs.load(path)
        loader = NeighborLoader(_data(graph), fan_outs, graph["train_mask"], batch_size=seeds, shuffle=True, **options)

        def run(dropout: float, after_step: models.AfterStep) -> None:
            if uses_trainer:
                fit(SeedClassifier(neighbours.sage(dropout)), loader, after_step, {})
            else:
                _train_under_fabric(neighbours.sage(dropout), loader, after_step)

        return run

    return neighbours.measure_steps(trainer_on, path, tiny)


def _train_under_fabric(net: nn.Module, loader: Any, after_step: models.AfterStep) -> None:
    fabric = _launched()
    model, optimizer = fabric.setup(net, torch.optim.Adam(net.parameters(), models.LEARNING_RATE))
    for batch in models.forever(fabric.setup_dataloaders(loader)):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(batch.x, batch.edge_index)[: batch.batch_size], batch.y[: batch.batch_size])
        fabric.backward(loss)
        optimizer.step()
        if after_step(loss):
            break
    fabric.strategy.teardown()


def score(path: str, tiny: str, way: str) -> dict[str, Measurement]:
    """Each way starts from a `Data`, and so indexes the graph."""
    scores_of = WAYS[way]
    net = neighbours.sage(models.DROPOUT).eval()
    scores_of(net, _data(graphs.load(tiny)))  # compiles
    data = _data(graphs.load(path))
    loaded = reset_peak_memory()
    start = now()
    scores = scores_of(net, data)
    milliseconds = 1000 * (now() - start)
    added = peak_memory() - loaded
    return {"ms": Measurement(milliseconds, fingerprint(scores)), step.TRAINING_MEMORY: Measurement(added)}


@torch.no_grad()
def _scores_under_fabric(net: nn.Module, data: Any) -> Tensor:
    fabric = _launched()
    model = fabric.setup(net)
    graph = fabric.strategy.batch_to_device(data)
    scores = model(graph.x, graph.edge_index).numpy()
    fabric.strategy.teardown()
    return torch.from_numpy(scores)


def _scores_from_trainer(net: nn.Module, data: Any) -> Tensor:
    from benchmarks.lightning_runs import Classifier, trainer
    from lightning_scalegnn import ScaleGNNDataModule

    [scores] = trainer({}).predict(Classifier(net), ScaleGNNDataModule(data))
    return torch.from_numpy(scores.numpy())


@torch.no_grad()
def _scores_with_torch_sparse(net: nn.Module, data: Any) -> Tensor:
    """With an `edge_index`, PyG would hold a message for each edge: 12 GB."""
    from torch_sparse import SparseTensor

    source, target = data.edge_index
    return net(data.x, SparseTensor(row=target, col=source, sparse_sizes=(data.num_nodes, data.num_nodes)))


WAYS: dict[str, Callable[[nn.Module, Any], Tensor]] = {
    "fabric": _scores_under_fabric,
    "trainer": _scores_from_trainer,
    "torch_sparse": _scores_with_torch_sparse,
}


def _data(graph: dict[str, Tensor]) -> Any:
    from torch_geometric.data import Data

    return Data(graph["x"], graph["edge_index"], y=graph["y"])


def _launched() -> Any:
    from lightning import Fabric

    from lightning_scalegnn import ScaleGNNFabricStrategy

    fabric = Fabric(accelerator="cpu", devices=1, strategy=ScaleGNNFabricStrategy())
    fabric.launch()
    return fabric
