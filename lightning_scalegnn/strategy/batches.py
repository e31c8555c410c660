"""Turns samples, and batches from the user's own loader, into sharded batches."""

import copy
import pickle
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.data.data import BaseData

from lightning_scalegnn.comm.grid import Grid
from lightning_scalegnn.comm.group import Group
from lightning_scalegnn.comm.phases import PHASES
from lightning_scalegnn.graph.in_memory import MemoryGraph, refuse_sparse_tensor
from lightning_scalegnn.graph.sample import Sample
from lightning_scalegnn.loader import SampleLoader
from lightning_scalegnn.planner import Workload
from lightning_scalegnn.prefetch import one_ahead
from lightning_scalegnn.strategy.mesh import Mesh
from lightning_scalegnn.strategy.report import Report
from lightning_scalegnn.tensor.batch import Prepared, Shares
from lightning_scalegnn.tensor.moves import shard, whole
from lightning_scalegnn.tensor.sharded import ShardedTensor
from lightning_scalegnn.tensor.sparse import ShardedAdjacency

_WHOLE_GRAPHS = 3  # The latest are kept, or a DataModule that rebuilds its graph would leave a copy for each epoch.


class Batches:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._whole_graphs: dict[Any, Shares] = {}

    def start_run(self, dtype: torch.dtype | None, report: Report) -> None:
        self._dtype, self._report = dtype, report
        self._grids: dict[bool, Grid] = {}

    def end_run(self) -> None:
        self._whole_graphs.clear()

    def grid(self, training: bool, workload: Callable[[], Workload]) -> Grid:
        """The workload is looked at once for each run."""
        if training not in self._grids:
            self._grids[training] = self._mesh.grid(work := workload())
            self._report.grid(self._grids[training], work, self._mesh.reason(work) if training else "")
        return self._grids[training]

    def of_samples(self, training: bool, loader: SampleLoader, samples: Iterator[Sample]) -> Iterator[Data]:
        grid = self.grid(training, partial(loader.workload, training))
        if training:
            self._report.samples(loader)
        prepared: Iterator[Prepared] = (Prepared.of(sample, grid) for sample in samples)
        if grid.world.overlap and len(loader) > 1:
            prepared = one_ahead(prepared, "sampler")
        while True:
            with PHASES("sample"):
                upcoming = next(prepared, None)
                if upcoming is None:
                    return
                batch = self._batch(upcoming, grid)
            yield batch

    @torch.inference_mode(False)
    def _batch(self, prepared: Prepared, grid: Grid) -> Data:
        sample = prepared.sample
        grid.memo.next_batch()
        # The whole graph is cut once, and in id order it serves training and evaluation alike.
        key = grid, sample.graph, sample.seeds
        shares = self._whole_graphs.pop(key, None) if sample.is_whole else None
        shares = shares or Shares(prepared, grid, self._dtype)
        if sample.is_whole:
            self._whole_graphs = dict([*self._whole_graphs.items(), (key, shares)][-_WHOLE_GRAPHS:])
        return shares.batch()

    @torch.inference_mode(False)
    def of_users_loader(self, batch: Any, training: bool) -> Any:
        """Each `Data` in the batch is sharded. Anything else stays whole, which is exact but not shared."""
        if _contains_shards(batch):
            return batch
        replica = self._mesh.replica(training)
        batch = _leaders(batch, replica)
        grids: list[Grid] = []

        def sharded(data: Data) -> Data:
            if not _is_one_graph(data):
                return data
            graph = MemoryGraph(data, check_attributes=False)
            sample = Sample(graph)
            grids.append(grid := self.grid(training, partial(Workload.of, graph, None, training, is_new=True)))
            if len(grids) == 1:
                grid.memo.next_batch()
            if training:
                self._report.users_batch(graph.num_nodes, grid.shape)
            out = copy.copy(data)
            for name, value in Shares(Prepared.of(sample, grid), grid, self._dtype).values().items():
                if isinstance(data[name], Tensor) and data[name].requires_grad:
                    is_sharded = isinstance(value, ShardedTensor)
                    value = shard(data[name].to(grid.device), value.rows, value.row_dim) if is_sharded else data[name]
                out[name] = value
            return out

        batch = apply_to_collection(batch, Data, sharded)
        if not grids and replica.size > 1:
            self._report.whole_batch(batch)
        return batch


def _contains_shards(batch: Any) -> bool:
    found: list[Any] = []
    apply_to_collection(batch, (BaseData, Tensor), found.append, allow_frozen=True)
    values = [value for item in found for value in ([item] if isinstance(item, Tensor) else item.to_dict().values())]
    return any(isinstance(value, ShardedTensor | ShardedAdjacency) for value in values)


def _is_one_graph(data: Data) -> bool:
    """Not so a pair of graphs or a bipartite one, whose ids run over several sets of rows."""
    for name, value in data:
        refuse_sparse_tensor(name, value)
    if not isinstance(data.get("x", data.get("pos", data.get("n_id"))), Tensor) or data.num_nodes == 0:
        return False
    if any(getattr(value, "layout", torch.strided) != torch.strided for name, value in data if name != "adj_t"):
        return False
    if "adj_t" in data:
        return "edge_index" not in data and data.adj_t.shape[:2] == (data.num_nodes,) * 2
    return "edge_index" not in data or data.edge_index.numel() == 0 or int(data.edge_index.max()) < data.num_nodes


def _leaders(batch: Any, replica: Group) -> Any:
    """The first rank's batch. Loaders with workers, or with generators of their own, give each rank another."""
    if replica.size == 1:
        return batch
    fingerprint = _fingerprint(batch)
    highest, lowest = replica.all_reduce_ints([fingerprint, -fingerprint], "max")
    return batch if highest == -lowest else replica.broadcast_object(batch)


def _fingerprint(value: Any, checksum: int = 0) -> int:
    if isinstance(value, BaseData):
        value = value.to_dict()
    if isinstance(value, Tensor):
        if value.layout != torch.strided:
            sparse = value.to_sparse_coo().coalesce()
            return _fingerprint([sparse.indices(), sparse.values()], checksum)
        plain = value.as_tensor() if hasattr(value, "as_tensor") else value
        data = plain.detach().cpu().flatten().clone().view(torch.uint8).numpy()
        return zlib.crc32(data.data, zlib.crc32(repr(value.shape).encode(), checksum))
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            checksum = _fingerprint(item, checksum)
        return checksum
    return zlib.crc32(pickle.dumps(value), checksum)


def made_whole(value: Any) -> Any:
    """A step's output, with every sharded tensor in it gathered."""

    def convert(item: Any) -> Any:
        if isinstance(item, BaseData):
            return copy.copy(item).apply(convert)
        if isinstance(item, ShardedAdjacency):
            return item.whole()
        return whole(item) if isinstance(item, ShardedTensor) else item

    return apply_to_collection(value, (BaseData, Tensor), convert) if _contains_shards(value) else value
