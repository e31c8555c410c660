"""The processes that train for Time to accuracy. They never evaluate: they send their weights, with the time."""

import functools
import itertools
import math
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import graphs, models
from benchmarks.measure import describe_process, now
from benchmarks.models import AfterStep, Batch

SNAPSHOTS_PER_DOUBLING = 8  # of the time, which is so known to within 9%
CLUSTER_NODES = 200


class Setting(NamedTuple):
    batch: float  # seed nodes for NeighborLoader; for the others, a share of the graph's nodes
    lr: float
    fan_out: tuple[int, ...] = ()
    edges: bool = True

    def __str__(self) -> str:
        batch = self.batch if self.fan_out else f"N/{1 / self.batch:g}"
        return f"batch {batch}, lr {self.lr}" + (f", fan-out {list(self.fan_out)}" if self.fan_out else "")


class Snapshot(NamedTuple):
    seconds: float
    steps: int
    weights: dict[str, np.ndarray]


class Recorder:
    """Keeps the weights at geometrically spaced times. It stops the clock for that, and while it awaits orders."""

    def __init__(self, pipe: Connection, spent: float) -> None:
        self._pipe, self._spent, self._pause_at = pipe, spent, pipe.recv()
        self._steps, self._next_snapshot = 0, 0.0
        self._snapshots: list[Snapshot] = []

    def start(self) -> None:
        self._zero = now() - self._spent

    def after_step(self, net: nn.Module, _: Tensor) -> bool:
        seconds = now() - self._zero
        self._steps += 1
        if seconds >= min(self._next_snapshot, self._pause_at):
            weights = {name: value.numpy().copy() for name, value in net.state_dict().items()}
            self._snapshots.append(Snapshot(seconds, self._steps, weights))
            self._next_snapshot = self._spent + (seconds - self._spent) * 2 ** (1 / SNAPSHOTS_PER_DOUBLING)
        if seconds >= self._pause_at:
            self._pipe.send(self._snapshots)
            self._snapshots, self._pause_at = [], self._pipe.recv()
        self._zero = now() - seconds
        return self._pause_at is None


class Trainee:
    """Holds a graph, and trains on it with any setting."""

    spent = 0.0  # seconds that count towards every run
    normalize = True  # whether the layers normalise, or the batches come so

    def __init__(self, graph: dict[str, Tensor]) -> None:
        self.graph = graph

    def net(self, kind: type[models.ResidualGCN] = models.ResidualGCN) -> nn.Module:
        from torch_geometric.nn import GCNConv

        return kind(*models.sizes(self.graph), functools.partial(GCNConv, normalize=self.normalize))

    def train(self, net: nn.Module, setting: Setting, seed: int, start: Callable[[], None], after: AfterStep) -> None:
        raise NotImplementedError


class WithScaleGNN(Trainee):
    def __init__(self, graph: dict[str, Tensor]) -> None:
        from benchmarks import lightning_runs

        super().__init__(graph)
        self._runs = lightning_runs

    def train(self, net: nn.Module, setting: Setting, seed: int, start: Callable[[], None], after: AfterStep) -> None:
        runs = self._runs
        samples = runs.datamodule(self.graph if setting.edges else runs.without_edges(self.graph), setting.batch, seed)
        runs.fit(runs.Classifier(net, setting.lr), samples, after, {}, on_start=start)


class TrimmedGCN(models.ResidualGCN):
    """Each layer computes only the rows that the next one reads, as with PyG's `trim_to_layer`."""

    def forward(self, x: Tensor, blocks: list[Any]) -> Tensor:
        x = self.first(x)
        for conv, norm, block in zip(self.convs, self.norms, blocks, strict=True):
            x = x[: block.size(0)] + F.dropout(F.relu(norm(conv(x, block))), self.dropout, self.training)
        return self.last(x)


class WithNeighborLoader(Trainee):
    normalize = False

    def __init__(self, graph: dict[str, Tensor]) -> None:
        from torch_geometric.data import Data
        from torch_geometric.typing import WITH_PYG_LIB

        if not WITH_PYG_LIB:
            raise ImportError("its environment has no pyg-lib")
        super().__init__(graph)
        self._data = Data(graph["x"], graph["edge_index"], y=graph["y"]).sort(sort_by_row=False)

    def net(self, kind: type[models.ResidualGCN] = TrimmedGCN) -> nn.Module:
        return super().net(kind)

    def train(self, net: nn.Module, setting: Setting, seed: int, start: Callable[[], None], after: AfterStep) -> None:
        from torch_geometric.loader import NeighborLoader

        options = {"batch_size": setting.batch, "shuffle": True, "is_sorted": True}
        loader = NeighborLoader(self._data, list(setting.fan_out), self.graph["train_mask"], **options)
        start()
        models.train(net, map(self._trimmed, models.forever(loader)), after, setting.lr)

    @staticmethod
    def _trimmed(data: Any) -> Batch:
        from torch_sparse import SparseTensor

        indptr, columns, values = _normalised(data).csr()
        blocks = []
        for inputs, outputs in itertools.pairwise(np.cumsum(data.num_sampled_nodes)[::-1].tolist()):
            entries = slice(int(indptr[outputs]))
            parts = {"rowptr": indptr[: outputs + 1], "col": columns[entries], "value": values[entries]}
            blocks.append(SparseTensor(**parts, sparse_sizes=(outputs, inputs), is_sorted=True, trust_data=True))
        return Batch(data.x, blocks, data.y[: data.batch_size], torch.ones(data.batch_size, dtype=torch.bool))


class WithClusterLoader(Trainee):
    normalize = False

    def __init__(self, graph: dict[str, Tensor]) -> None:
        from torch_geometric.data import Data
        from torch_geometric.loader import ClusterData

        super().__init__(graph)
        data = Data(graph["x"], graph["edge_index"], y=graph["y"], train_mask=graph["train_mask"])
        start = now()
        self._clusters = ClusterData(data, math.ceil(data.num_nodes / CLUSTER_NODES), log=False)
        self.spent = now() - start

    def train(self, net: nn.Module, setting: Setting, seed: int, start: Callable[[], None], after: AfterStep) -> None:
        from torch_geometric.loader import ClusterLoader

        loader = ClusterLoader(self._clusters, batch_size=math.ceil(setting.batch * len(self._clusters)), shuffle=True)
        labelled = (data for data in models.forever(loader) if data.train_mask.any())
        start()
        models.train(net, (Batch(d.x, _normalised(d), d.y, d.train_mask) for d in labelled), after, setting.lr)


TRAINEES = {"scalegnn": WithScaleGNN, "NeighborLoader": WithNeighborLoader, "ClusterLoader": WithClusterLoader}


def serve(name: str, path: str, descriptor: int) -> dict[str, Any]:
    """Takes a setting and a seed, then the times at which to pause, then `None`; and so on for the next run."""
    pipe = Connection(descriptor)
    warnings.simplefilter("ignore")  # The search tries settings that the libraries advise against.
    try:
        trainee = TRAINEES[name](graphs.load(path))
    except ImportError as error:  # METIS or pyg-lib
        pipe.send((None, str(error)))
        return {}
    trainee.net()  # imports PyG, whose version is reported
    pipe.send((trainee.spent, describe_process()))
    warm = set()
    while True:
        setting, seed = pipe.recv()
        if (kind := setting._replace(lr=0)) not in warm:
            trainee.train(trainee.net(), setting, seed, lambda: None, lambda _: True)  # compiles
            warm.add(kind)
        torch.manual_seed(seed)
        net, recorder = trainee.net(), Recorder(pipe, trainee.spent)
        trainee.train(net, setting, seed, recorder.start, functools.partial(recorder.after_step, net))


def _normalised(data: Any) -> Any:
    """PyG's fastest form of a batch's edges: a `SparseTensor`, normalised once for all layers."""
    from torch_geometric.nn.conv.gcn_conv import gcn_norm
    from torch_sparse import SparseTensor

    source, target = data.edge_index
    return gcn_norm(SparseTensor(row=target, col=source, sparse_sizes=(data.num_nodes,) * 2, trust_data=True))
