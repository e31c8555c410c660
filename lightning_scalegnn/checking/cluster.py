"""What `scalegnn doctor` does on a job's own ranks: it times the links, and checks the collectives and two steps."""

import copy
import socket
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import lightning.pytorch
import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import Tensor
from torch_geometric.data import Data

from lightning_scalegnn.comm import Grid, Group, World
from lightning_scalegnn.datasets import synthetic
from lightning_scalegnn.loaders.datamodule import ScaleGNNDataModule
from lightning_scalegnn.utils.device import model_name

TOLERANCE = 1e-3
_PROBE_BYTES, _PINGS, _STEPS, _RATE = 4 << 20, 20, 2, 0.1


class _Net(torch.nn.Module):
    """Not PyG's `Sequential`, which may run the `forward` of another instance in the same process."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.first, self.norm = gnn.GCNConv(width, 32), torch.nn.LayerNorm(32)
        self.last = gnn.GATConv(32, classes, 2, concat=False)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.last(self.norm(self.first(x, edge_index)).tanh(), edge_index)


class Examination(lightning.pytorch.LightningModule):
    """Two steps of a small model. When they end, `finish` gets the findings on every rank."""

    def __init__(self, finish: Callable[[dict[str, Any]], None]) -> None:
        super().__init__()
        self.finish, self.data = finish, synthetic()
        self.net = _Net(self.data.x.size(1), int(self.data.y.max()) + 1)

    def train_dataloader(self) -> Iterable[Data]:
        return ScaleGNNDataModule(self.data).train_dataloader()

    def on_fit_start(self) -> None:
        self._plain = [copy.deepcopy(self.net)]  # in a list, so that it is no submodule

    def training_step(self, batch: Data, _: int) -> Tensor:
        return _loss(self.net, batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), _RATE)

    def on_train_end(self) -> None:
        strategy: Any = self.trainer.strategy
        grid = strategy._pool.current_batch(training=True).grid
        self.finish(survey(grid) | {"difference": max(grid.world.everyone.all_gather_object(self._difference()))})

    def _difference(self) -> float:
        """From plain PyG on this rank's device, relative to how far the weights moved."""
        [plain], batch = self._plain, copy.copy(self.data).to(self.device)
        before, optimizer = _weights(plain), torch.optim.SGD(plain.parameters(), _RATE)
        for _ in range(_STEPS):
            optimizer.zero_grad()
            _loss(plain, batch).backward()
            optimizer.step()
        gap, moved = (_weights(self.net) - _weights(plain)).norm(), (_weights(plain) - before).norm()
        return float((gap / moved).nan_to_num(1e9))


def _loss(net: torch.nn.Module, batch: Data) -> Tensor:
    return F.cross_entropy(net(batch.x, batch.edge_index)[batch.train_mask], batch.y[batch.train_mask])


def _weights(net: torch.nn.Module) -> Tensor:
    return torch.nn.utils.parameters_to_vector(net.parameters()).detach()


def survey(grid: Grid) -> dict[str, Any]:
    world, device, hosts = grid.world, grid.device, grid.world.hosts
    groups = [group for group in (grid.x, grid.y, grid.z, grid.data, world.gradients) if group.size > 1]
    name = f"CPU, {torch.get_num_threads()} threads" if device.type == "cpu" else model_name(device)
    axes = {group.name: _timed(group, world) for group in groups}
    wrong = [f"{what} over '{group.name}'" for group in groups for what in _wrong_collectives(group, device)]
    rates = {"latency": max((axis["latency"] for axis in axes.values()), default=0)}
    if hosts.ranks_per_host > 1 and world.size == hosts.ranks_per_host * len(set(hosts.of_rank)):
        host = world.group("host", np.reshape(hosts.by_host, (-1, hosts.ranks_per_host)))
        rates["local_bandwidth"] = _timed(host, world)["bandwidth"]
    if world.size > hosts.ranks_per_host:
        rates["bandwidth"] = hosts.measure_bandwidth(world.everyone, device)
    return {
        "ranks": world.everyone.all_gather_object((socket.gethostname(), f"{device} ({name})")),
        "backend": dist.get_backend() if world.size > 1 else "none",
        "grid": str(grid.shape),
        "two_levels": world.is_hierarchical,
        "axes": axes,
        "wrong": sorted({what for each in world.everyone.all_gather_object(wrong) for what in each}),
        "rates": {name: rate for name, rate in rates.items() if rate},
    }


def _timed(group: Group, world: World) -> dict[str, float]:
    """Of the slowest rank, while all groups along the axis send at once."""

    def seconds(nbytes: int, repeats: int) -> float:
        probe = torch.zeros(nbytes * group.size, dtype=torch.uint8, device=world.device)
        counts, times = [nbytes] * group.size, []
        for _ in range(repeats):
            start = time.perf_counter()
            group.all_to_all(probe, counts, counts)[-1].item()  # A GPU too has then finished.
            times.append(time.perf_counter() - start)
        return max(world.everyone.all_gather_object(statistics.median(times)))

    each, spans = _PROBE_BYTES // group.size, len({world.hosts.of_rank[member] for member in group.members})
    latency, bandwidth = seconds(1, _PINGS), each * (group.size - 1) / seconds(each, 3)
    return {"size": group.size, "hosts": spans, "latency": latency, "bandwidth": bandwidth}


def _wrong_collectives(group: Group, device: torch.device) -> Iterator[str]:
    """With uneven and empty runs, small and large, in whole numbers that every dtype sums exactly."""
    ranks, rank = range(group.size), group.rank
    for dtype, scale in ((torch.float32, 1), (torch.bfloat16, 1), (torch.int64, 1), (torch.float32, 100_000)):
        counts = [other % 3 * scale for other in ranks]

        def values(owner: int, length: int, dtype: torch.dtype = dtype) -> Tensor:
            return ((torch.arange(length, device=device) + owner) % (2 + owner) == 0).to(dtype) * (owner < 128)

        everyones = torch.stack([values(other, sum(counts)) for other in ranks])
        own, total, copied = everyones[rank], everyones.sum(0, dtype=dtype), everyones[rank].clone()
        group.broadcast(copied, group.size - 1)
        joined = torch.cat([everyones[other, : counts[other]] for other in ranks])
        received = everyones.split(counts, 1)[rank].flatten()
        results = {
            "all-reduce": (group.all_reduce(own), total),
            "maximum": (group.all_reduce(own, "max"), everyones.amax(0)),
            "reduce-scatter": (group.reduce_scatter(own, counts), total.split(counts)[rank]),
            "all-gather": (group.all_gather(own[: counts[rank]], counts), joined),
            "all-to-all": (group.all_to_all(own, counts, [counts[rank]] * group.size), received),
            "broadcast": (copied, everyones[-1]),
        }
        yield from (f"{what} of {dtype}" for what, pair in results.items() if not torch.equal(*pair))
