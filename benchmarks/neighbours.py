"""Neighbours: a batch of 1,024 seeds with [15, 10, 5], features included; and a whole step of three `SAGEConv`s."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import graphs, models, step
from benchmarks.harness import Options, Side, compare
from benchmarks.measure import Measurement, now, peak_memory, reset_peak_memory
from benchmarks.products_like import CLASSES, FEATURES

SEEDS, FAN_OUTS, BATCHES, STEPS = 1024, [15, 10, 5], 16, 8


def run(options: Options) -> None:
    arguments = {"path": graphs.synthetic(options.nodes), "tiny": graphs.tiny()}
    sides = [Side("scalegnn", batch), Side("scalegnn, not shared", batch, {"shared_neighbors": False})]
    sides += [
        Side("NeighborLoader", batch, {"library": "pyg"}, "sparse"),
        Side("DGL", batch, {"library": "dgl"}, "dgl"),
    ]
    compare("Neighbours: a batch", sides, options, "", against_best=False, **arguments)
    sides = [Side("scalegnn", train), Side("PyG", train, {"library": "pyg"}, "sparse")]
    sides.append(Side("PyG with trim_to_layer", train, {"library": "pyg", "trims": True}, "sparse"))
    compare("Neighbours: a step", sides, options, "", step.TOLERANCE, against_best=False, **arguments)


def loader(graph: dict[str, Tensor], library: str, seeds: int, fan_outs: list[int], **options: Any) -> Any:
    from torch_geometric.data import Data

    data = Data(graph["x"], graph["edge_index"], y=graph["y"])
    options |= {"num_neighbors": fan_outs, "batch_size": seeds}
    if library == "scalegnn":
        from lightning_scalegnn import ScaleGNNDataModule

        return ScaleGNNDataModule(data, input_train_nodes=graph["train_mask"], **options).train_dataloader()
    from torch_geometric.loader import NeighborLoader
    from torch_geometric.typing import WITH_PYG_LIB

    if not WITH_PYG_LIB:
        raise ImportError("its environment has no pyg-lib")
    data = data.sort(sort_by_row=False)
    return NeighborLoader(data, input_nodes=graph["train_mask"], shuffle=True, is_sorted=True, **options)


def batch(path: str, tiny: str, library: str = "scalegnn", **options: Any) -> dict[str, Measurement]:
    """With all neighbours, every side must read the same features."""

    def features(path: str, seeds: int, fan_outs: list[int]) -> Iterator[Tensor]:
        graph = graphs.load(path)
        if library == "dgl":
            return _with_dgl(graph, seeds, fan_outs)
        return (data.x for data in models.forever(loader(graph, library, seeds, fan_outs, **options)))

    check, batches = [float(next(features(tiny, 600, [-1])).square().sum())], features(path, SEEDS, FAN_OUTS)
    for _ in itertools.islice(batches, 3):
        pass
    start = now()
    nodes = sum(map(len, itertools.islice(batches, BATCHES)))
    return {"ms": Measurement(1000 * (now() - start) / BATCHES, check), "nodes": Measurement(nodes / BATCHES)}


def _with_dgl(graph: dict[str, Tensor], seeds: int, fan_outs: list[int]) -> Iterator[Tensor]:
    import dgl

    whole = dgl.graph(tuple(graph["edge_index"]), num_nodes=len(graph["y"])).formats("csc")
    sampler, train = dgl.dataloading.NeighborSampler(fan_outs[::-1]), graph["train_mask"].nonzero()[:, 0]
    while True:
        for ids in train[torch.randperm(len(train))].split(seeds):
            yield graph["x"].index_select(0, sampler.sample_blocks(whole, ids)[0])


def train(path: str, tiny: str, library: str = "scalegnn", trims: bool = False) -> dict[str, Measurement]:
    def trainer_on(path: str, seeds: int, fan_outs: list[int]) -> step.Train:
        batches = loader(graphs.load(path), library, seeds, fan_outs)

        def run(dropout: float, after_step: models.AfterStep) -> None:
            net = sage(dropout)
            if library == "scalegnn":
                from benchmarks.lightning_runs import SeedClassifier, fit

                fit(SeedClassifier(net), batches, after_step, {})
            else:
                train_on_seeds(net, batches, trims, after_step)

        return run

    return measure_steps(trainer_on, path, tiny)


def sage(dropout: float) -> torch.nn.Module:
    from torch_geometric.nn import GraphSAGE

    return models.with_fixed_weights(GraphSAGE(FEATURES, models.WIDTH, models.LAYERS, CLASSES, dropout))


def measure_steps(
    trainer_on: Callable[[str, int, list[int]], step.Train], path: str, tiny: str
) -> dict[str, Measurement]:
    """`trainer_on` takes a graph's path, the seeds of a batch and the fan-outs."""
    check = step.first_losses(trainer_on(tiny, 600, [-1] * models.LAYERS))
    step.per_step(trainer_on(tiny, 8, FAN_OUTS), 2)
    on_graph = trainer_on(path, SEEDS, FAN_OUTS)
    loaded = reset_peak_memory()
    seconds = step.per_step(on_graph, STEPS)
    return {"ms": Measurement(1000 * seconds, check), step.TRAINING_MEMORY: Measurement(peak_memory() - loaded)}


def train_on_seeds(
    net: torch.nn.Module, batches: Any, trims: bool, after_step: models.AfterStep, lr: float = models.LEARNING_RATE
) -> None:
    """PyG's own loop."""
    optimizer = torch.optim.Adam(net.parameters(), lr)
    for data in models.forever(batches):
        hops = {f"num_sampled_{kind}_per_hop": data[f"num_sampled_{kind}"] for kind in ("nodes", "edges") if trims}
        optimizer.zero_grad()
        loss = F.cross_entropy(net(data.x, data.edge_index, **hops)[: data.batch_size], data.y[: data.batch_size])
        loss.backward()
        optimizer.step()
        if after_step(loss):
            return
