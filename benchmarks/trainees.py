"""The processes that train for Time to accuracy. They never evaluate: they send their weights, with the time."""

import functools
import itertools
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import graphs, models, neighbours
from benchmarks.measure import describe_process, now
from benchmarks.models import AfterStep, Batch

SNAPSHOTS_PER_DOUBLING = 8  # of the time, which is so known to within 9%
WIDTH = 128


class Setting(NamedTuple):
    batch: float  # seeds; or with no fan-out, a share of the graph's nodes
    lr: float
    fan_out: tuple[int, ...] = ()

    def __str__(self) -> str:
        batch = self.batch if self.fan_out else f"N/{1 / self.batch:g}"
        return f"batch {batch}, lr {self.lr}" + (f", fan-out {list(self.fan_out)}" if self.fan_out else "")


class Snapshot(NamedTuple):
    seconds: float
    steps: int
    weights: dict[str, np.ndarray]


class Recorder:
    """Keeps the weights at geometrically spaced times. It stops the clock for that, and while it awaits orders."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._pause_at = pipe, pipe.recv()
        self._steps, self._next_snapshot = 0, 0.0
        self._snapshots: list[Snapshot] = []
        # Processor time leaves out what a shared machine takes away, and counts a sampler's thread too.
        self._clock = time.process_time if torch.get_num_threads() == 1 else now

    def start(self) -> None:
        self._zero = self._clock()

    def after_step(self, net: nn.Module, _: Tensor) -> bool:
        seconds = self._clock() - self._zero
        self._steps += 1
        if seconds >= min(self._next_snapshot, self._pause_at):
            weights = {name: value.numpy().copy() for name, value in net.state_dict().items()}
            self._snapshots.append(Snapshot(seconds, self._steps, weights))
            self._next_snapshot = seconds * 2 ** (1 / SNAPSHOTS_PER_DOUBLING)
        if seconds >= self._pause_at:
            self._pipe.send(self._snapshots)
            self._snapshots, self._pause_at = [], self._pipe.recv()
        self._zero = self._clock() - seconds
        return self._pause_at is None


class TrimmedNet(models.ResidualGCN):
    """Each layer computes only the rows that the next one reads, as with PyG's `trim_to_layer`."""

    def forward(self, x: Tensor, blocks: list[Any]) -> Tensor:
        x = self.first(x)
        for conv, norm, block in zip(self.convs, self.norms, blocks, strict=True):
            kept = x[: block.size(0)]
            x = kept + F.dropout(F.relu(norm(conv((x, kept), block))), self.dropout, self.training)
        return self.last(x)


def residual_sage(graph: dict[str, Tensor], trimmed: bool = False) -> nn.Module:
    from torch_geometric.nn import SAGEConv

    return (TrimmedNet if trimmed else models.ResidualGCN)(*models.sizes(graph), SAGEConv, WIDTH)


def with_scalegnn(
    graph: dict[str, Tensor], net: nn.Module, setting: Setting, seed: int, start: Callable[[], None], after: AfterStep
) -> None:
    from benchmarks import lightning_runs as runs

    if setting.fan_out:
        module = runs.SeedClassifier(net, setting.lr)
        batches = neighbours.loader(graph, "scalegnn", int(setting.batch), list(setting.fan_out), seed=seed)
    else:
        module, batches = runs.Classifier(net, setting.lr), runs.datamodule(graph, setting.batch, seed)
    runs.fit(module, batches, after, {}, on_start=start)


def with_pyg(
    graph: dict[str, Tensor], net: nn.Module, setting: Setting, seed: int, start: Callable[[], None], after: AfterStep
) -> None:
    batches = neighbours.loader(graph, "pyg", int(setting.batch), list(setting.fan_out))
    start()
    if isinstance(net, TrimmedNet):
        models.train(net, map(_trimmed, models.forever(batches)), after, setting.lr)
    else:
        neighbours.train_on_seeds(net, batches, False, after, setting.lr)


def serve(path: str, descriptor: int, peer: bool, trimmed: bool) -> dict[str, Any]:
    """Takes a setting and a seed, then the times at which to pause, then `None`; and so on for the next run."""
    pipe, graph = Connection(descriptor), graphs.load(path)
    warnings.simplefilter("ignore")  # The search tries settings that the libraries advise against.
    train, net = (with_pyg if peer else with_scalegnn), functools.partial(residual_sage, graph, trimmed)
    if trimmed:
        _check_trimming(graphs.load(graphs.tiny()))
    warm = set()
    pipe.send("ready")
    while True:
        setting, seed = pipe.recv()
        if (kind := setting._replace(lr=0)) not in warm:
            steps = itertools.count(1)
            train(graph, net(), setting, seed, lambda: None, lambda _, steps=steps: next(steps) == 3)  # compiles
            warm.add(kind)
        torch.manual_seed(seed)
        model, recorder = net(), Recorder(pipe)
        train(graph, model, setting, seed, recorder.start, functools.partial(recorder.after_step, model))
        pipe.send(describe_process())


def _trimmed(data: Any) -> Batch:
    """PyG's fastest form of a batch's edges: a `SparseTensor` for each layer. The loader sorts them by target."""
    from torch_sparse import SparseTensor

    nodes, edges = (np.cumsum(data[f"num_sampled_{kind}"])[::-1].tolist() for kind in ("nodes", "edges"))
    blocks = []
    for (inputs, outputs), entries in zip(itertools.pairwise(nodes), edges, strict=True):
        source, target = data.edge_index[:, :entries]
        parts = {"row": target.contiguous(), "col": source.contiguous(), "sparse_sizes": (outputs, inputs)}
        blocks.append(SparseTensor(**parts, is_sorted=True, trust_data=True))
    return Batch(data.x, blocks, data.y[: data.batch_size], torch.ones(data.batch_size, dtype=torch.bool))


@torch.no_grad()
def _check_trimming(graph: dict[str, Tensor]) -> None:
    data = next(iter(neighbours.loader(graph, "pyg", 8, [3, 2, 2])))
    whole, trimmed = (models.with_fixed_weights(residual_sage(graph, trims)).eval() for trims in (False, True))
    expected = whole(data.x, data.edge_index)[: data.batch_size]
    torch.testing.assert_close(trimmed(*_trimmed(data)[:2]), expected, rtol=1e-4, atol=1e-4)
