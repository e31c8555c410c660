"""Turns samples, and batches from the user's own loader, into sharded batches."""

import copy
import pickle
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.data import BaseData

from lightning_scalegnn.batch.sharded_batch import Prepared, Shares
from lightning_scalegnn.comm.grid import Grid
from lightning_scalegnn.comm.group import Group
from lightning_scalegnn.embedding.requests import Request, distinct
from lightning_scalegnn.embedding.rows import TableLayout
from lightning_scalegnn.embedding.weight import TableWeight
from lightning_scalegnn.graph.in_memory import refuse_sparse_tensor
from lightning_scalegnn.graph.typed import in_memory
from lightning_scalegnn.loader import SampleLoader, WalkLoader
from lightning_scalegnn.planner import Workload
from lightning_scalegnn.sampling.sample import AnySample, whole_sample
from lightning_scalegnn.sampling.walks import Starts
from lightning_scalegnn.strategy.grids import GridPool
from lightning_scalegnn.strategy.report import Report
from lightning_scalegnn.tensor.layout import Runs
from lightning_scalegnn.tensor.redistribute import shard, whole
from lightning_scalegnn.tensor.sharded import ShardedTensor
from lightning_scalegnn.tensor.sparse import ShardedAdjacency
from lightning_scalegnn.utils.prefetch import one_ahead

_WHOLE_GRAPHS = 3  # The latest are kept, or a DataModule that rebuilds its graph would leave a copy for each epoch.


class Batches:
    def __init__(self, pool: GridPool) -> None:
        self._pool = pool
        self._whole_graphs: dict[Any, Shares] = {}
        self._grids: dict[bool, Grid] = {}
        self.ahead: Request | None = None  # the current walks' ids, already exchanged

    def start_run(self, dtype: torch.dtype | None, report: Report) -> None:
        self._dtype, self._report, self._grids = dtype, report, {}

    def end_run(self) -> None:
        self._whole_graphs.clear()
        self._grids, self.ahead = {}, None

    def current_grid(self, training: bool) -> Grid:
        return self._grids.get(training) or self._pool.flat_grid(training)

    def grid(self, training: bool, workload: Callable[[], Workload]) -> Grid:
        """The first workload of a run settles the shape. Under a budget, each settles whether it is offloaded."""
        if training not in self._grids or self._pool.offloader is not None:
            self._grids[training] = self._pool.grid(work := workload())
            self._report.grid(self._grids[training], work, partial(self._pool.reason, work))
        return self._grids[training]

    def of_samples(self, training: bool, loader: SampleLoader, samples: Iterator[AnySample]) -> Iterator[Any]:
        grid = self.grid(training, partial(loader.workload, training))
        if training:
            self._report.samples(loader)
        prepared: Iterator[Prepared] = (Prepared.of(sample, grid) for sample in samples)
        if grid.run.overlap and len(loader) > 1:
            prepared = one_ahead(prepared, "sampler")
        while True:
            with grid.run.phases("sample"):
                upcoming = next(prepared, None)
                if upcoming is None:
                    return
                batch = self._batch(upcoming, grid)
            yield batch

    def of_walks(self, has_table: bool, loader: WalkLoader, batches: Iterator[Starts]) -> Iterator[Any]:
        """A thread walks for the next batch, and tells the table's other ranks which rows that will need."""
        grid, num_ids = self._pool.flat_grid(training=True), loader.schedule.num_ids
        group = self._pool.world.aside() if has_table else None

        def prepare(starts: Starts) -> tuple[Starts, tuple[Tensor, Tensor], Request | None]:
            windows = starts.windows(grid.replica.rank, grid.replica.size)
            if group is None:
                return starts, windows, None
            ids, _ = distinct(torch.cat([part.view(-1) for part in windows]), num_ids)
            return starts, windows, Request.of(ids, num_ids, group)

        prepared = one_ahead(map(prepare, batches), "sampler") if grid.run.overlap else map(prepare, batches)
        while True:
            with grid.run.phases("sample"), torch.inference_mode(False):
                if (upcoming := next(prepared, None)) is None:
                    return
                starts, windows, request = upcoming
                grid.memo.next_batch()
                grid.batch_nodes, self.ahead, root = [], request and request.to(grid.device), TableLayout(grid, 0)
                counts = np.diff(starts.bounds(grid.replica.size))
                layouts = (Runs((counts * each).tolist(), root) for each in starts.windows_per_start())
                batch = [ShardedTensor(part.to(grid.device), rows) for part, rows in zip(windows, layouts, strict=True)]
            yield tuple(batch)

    @torch.inference_mode(False)
    def _batch(self, prepared: Prepared, grid: Grid) -> Any:
        sample = prepared.sample
        grid.memo.next_batch()
        self.ahead = None
        # The whole graph is cut once, and in id order it serves training and evaluation alike.
        key = grid, sample.graph, *(nodes.seeds for nodes in sample.node_sets.values())
        shares = self._whole_graphs.pop(key, None) if sample.is_whole else None
        shares = shares or Shares(prepared, grid, self._dtype)
        if sample.is_whole:
            self._whole_graphs = dict([*self._whole_graphs.items(), (key, shares)][-_WHOLE_GRAPHS:])
        return shares.batch(sample.pairs)

    @torch.inference_mode(False)
    def of_users_loader(self, batch: Any, training: bool) -> Any:
        """Each graph in the batch is sharded. Anything else stays whole, which is exact but not shared."""
        if _contains_shards(batch):
            return batch
        replica = self._pool.replica(training)
        batch = _leaders(batch, replica)
        grids: list[Grid] = []

        def sharded(data: Data | HeteroData) -> Data | HeteroData:
            if not _is_one_graph(data):
                return data
            graph = in_memory(data, check=False)
            grids.append(grid := self.grid(training, partial(Workload.of, graph, None, training, is_new=True)))
            if len(grids) == 1:
                grid.memo.next_batch()
            if training:
                self._report.users_batch(graph.num_nodes, grid.shape)
            out = copy.copy(data)
            for kind, values in Shares(Prepared.of(whole_sample(graph), grid), grid, self._dtype).values().items():
                store = out if kind is None else out[kind]
                for name, value in values.items():
                    if isinstance(given := store[name], Tensor) and given.requires_grad:
                        is_sharded = isinstance(value, ShardedTensor)
                        value = shard(given.to(grid.device), value.rows, value.row_dim) if is_sharded else given
                    store[name] = value
            return out

        batch = apply_to_collection(batch, (Data, HeteroData), sharded)
        if not grids and replica.size > 1:
            self._report.whole_batch(batch)
        return batch


def _contains_shards(batch: Any) -> bool:
    found: list[Any] = []
    apply_to_collection(batch, (BaseData, Tensor), found.append, allow_frozen=True)
    values = tree_leaves([item if isinstance(item, Tensor) else item.to_dict() for item in found])
    return any(isinstance(value, ShardedTensor | ShardedAdjacency | TableWeight) for value in values)


def _is_one_graph(data: Data | HeteroData) -> bool:
    """Not so a pair of graphs or a bipartite `Data`, whose ids run over several sets of rows."""
    if isinstance(data, HeteroData):
        sizes = {kind: store.num_nodes for kind, store in data.node_items()}
        are_known = None not in sizes.values() and all({kind[0], kind[2]} <= sizes.keys() for kind in data.edge_types)
        return are_known and any(sizes.values())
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
    if replica.size == 1 or replica.agree(_fingerprint(batch)):
        return batch
    return replica.broadcast_object(batch)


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
        if isinstance(item, TableWeight):
            return whole(item.detach())  # type: ignore[arg-type]
        if isinstance(item, ShardedAdjacency):
            return item.whole()
        return whole(item) if isinstance(item, ShardedTensor) else item

    return apply_to_collection(value, (BaseData, Tensor), convert) if _contains_shards(value) else value
