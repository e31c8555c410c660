"""Turns samples, and batches from the user's own loader, into sharded batches."""

import copy
import io
import pickle
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import is_dataclass, replace
from functools import cache, partial
from types import FunctionType, MethodType
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.data.data import BaseData
from torch_geometric.typing import SparseTensor

from lightning_scalegnn.batch.local_attribute import Dtype
from lightning_scalegnn.batch.ordinary import Batch, Values, store_of
from lightning_scalegnn.batch.sharded_batch import ShardedBatch, sharded_windows
from lightning_scalegnn.comm import Grid, Group
from lightning_scalegnn.comm.ledger import DIFFERENT_WRITES
from lightning_scalegnn.embedding.requests import Request, distinct
from lightning_scalegnn.embedding.table import CurrentBatch
from lightning_scalegnn.embedding.weight import TableWeight
from lightning_scalegnn.graph import AnyGraph, Kind, stores
from lightning_scalegnn.graph.attributes import SPLIT_MASKS
from lightning_scalegnn.graph.typed import in_memory
from lightning_scalegnn.loaders.loader import Loader, workload_of
from lightning_scalegnn.planner import Workload
from lightning_scalegnn.sampling import (
    GridRank,
    LocalBatch,
    NeighbourSampler,
    Sample,
    Sampler,
    UniformSampler,
    WalkSampler,
)
from lightning_scalegnn.sampling.neighbours import as_given
from lightning_scalegnn.sampling.relations import times_name
from lightning_scalegnn.sampling.writes import PIECES_BEFORE_A_PASS, Writes
from lightning_scalegnn.session import own_splits
from lightning_scalegnn.session.feed import Feed, Prepared
from lightning_scalegnn.session.grids import GridPool
from lightning_scalegnn.session.report import Report
from lightning_scalegnn.session.tensors import PlainTensors
from lightning_scalegnn.tensor import ShardedAdjacency, ShardedTensor, shard, whole
from lightning_scalegnn.tensor.sparse_rows import ShardedSparse
from lightning_scalegnn.tensor.sparse_tensor import layout_of_entries, whole_sparse_tensor
from lightning_scalegnn.utils import nested
from lightning_scalegnn.utils.brackets import no_model
from lightning_scalegnn.utils.callsite import Callsite
from scalegnn_kernels import mix

T = TypeVar("T")

_NOTHING = nullcontext()
_WHOLE_GRAPHS = 3  # The latest are kept, or a DataModule that rebuilds its graph would leave a copy for each epoch.


class _WholeGraph(NamedTuple):
    """What tells batches of a whole graph apart."""

    grid: Grid
    graph: AnyGraph
    seeds: str | None
    extras: int  # their id, which stays theirs because the batch keeps them alive


class Batches:
    """Makes the sharded batches of one run."""

    def __init__(self, pool: GridPool, dtype: Dtype, report: Report, tensors: PlainTensors | None = None) -> None:
        self._pool, self._dtype, self._report, self._tensors = pool, dtype, report, tensors
        self._whole_graphs: dict[_WholeGraph, ShardedBatch] = {}
        self._feed: tuple[Feed, Grid] | None = None  # of the latest training loader
        self.writes = Writes()
        pool.world.ledger.writes = self.writes.digest
        self._own_splits: dict[bool, Callsite] = {}  # in training or not
        self._seeded: dict[bool, list[object]] = {True: [], False: []}  # likewise, the loaders that asked for a seed

    def note_split(self, training: bool, site: Callsite | None) -> None:
        """Where the user's loader splits its data by rank, if it does."""
        if site is not None:
            self._own_splits[training] = site

    def forget_graphs(self) -> None:
        self._whole_graphs.clear()
        self._feed = None

    def of_loader(self, training: bool, table_sizes: Collection[int], loader: Loader, first: int) -> Iterator[Batch]:
        pool = self._pool
        loader.agree(pool.world.everyone, first, partial(self._seed_for, training))
        source = loader.source
        if len(loader) == 0:
            return
        if isinstance(source, UniformSampler):
            grid = self._grid(training, partial(workload_of, source, training), may_tile=not training)
            if training:
                self._report.samples(source)
        elif isinstance(source, NeighbourSampler):
            grid = self._grid(training, workload := cache(partial(workload_of, source, training)))
            if training:
                self._report.neighbourhoods(source, grid.shape, lambda: pool.most_replicas(workload()))
            elif not loader.is_drop_in:  # Its advice is on the DataModule's options.
                self._report.neighbourhoods(source, grid.shape, None)
        else:
            grid = pool.flat_grid(training)
        if pool.residence is not None:
            pool.residence.admit(source.graph, training)
        owners = pool.world.size if table_sizes and grid.data.size > 1 else 0
        rank = replace(GridRank.of(grid, pool.residence), trains=training, table_owners=owners)
        # The sampler's thread also tells the other ranks of the walks' table which rows the batch will need.
        num_ids = source.num_ids if isinstance(source, WalkSampler) and source.num_ids in table_sizes else None
        aside = None if num_ids is None else pool.world.aside()

        def with_request(local: LocalBatch) -> Prepared:
            if num_ids is None or aside is None:
                return Prepared(local)
            ids, _ = distinct(torch.cat([windows.ids.view(-1) for windows in local.windows]), num_ids)
            return Prepared(local, Request.of(ids.cpu(), num_ids, aside))

        is_worth_it = len(loader) > 1 or (rank.residence is not None and source.schedule.batch_size is not None)
        steering = _steering(source)
        # Ranks that share a batch must not miss any write, since one of them may have made it alone.
        copied = {"x", *steering} if grid.replica.size == 1 else None
        last = len(loader) - 1

        def feed_from(step: int) -> Feed:
            upcoming = map(with_request, loader.local_batches(step, rank))
            feed = Feed(upcoming, len(loader) - step, grid, grid.run.overlap and is_worth_it)
            if training:
                self._feed = feed, grid
            return feed

        feed = feed_from(first)

        def next_batch(step: int) -> Batch:
            """From the values that the user's tensors have now."""
            nonlocal feed
            with grid.run.phases("sample"), _outside_inference_mode():
                prepared, written = self._take(feed, source.graph, grid, copied, step == first, step == last)
                if written:
                    self._whole_graphs.clear()
                if written and not steering.isdisjoint(written) and not prepared.local.windows:
                    feed.peek()  # The thread must be done with the old feed.
                    feed = feed_from(step)
                    prepared = feed.take()
                batch = self._batch(prepared, grid, training, is_stale=bool(written))
                self._report.residence(rank.residence)
                return batch

        for step in range(first, len(loader)):
            yield next_batch(step)

    def _seed_for(self, training: bool, loader: object) -> int:
        """The run's seed is `torch.initial_seed()` and is in its checkpoints, so a resumed run derives the same."""
        loaders = self._seeded[training]
        if loader not in loaders:
            loaders.append(loader)
        return mix(self._pool.world.run.random.seed, training, loaders.index(loader)) >> 1

    @torch.inference_mode(False)
    def upcoming(self) -> ShardedBatch | None:
        """The next training batch, if the thread has made it and its sizes have yet to travel. All ranks agree."""
        if self._feed is None or self._pool.replica(training=True).size == 1:
            return None
        feed, grid = self._feed
        with grid.run.phases("sample"):
            if (prepared := feed.peek()) is None or prepared.sharded or prepared.local.is_whole:
                return None
            feed.upcoming = prepared._replace(sharded=(batch := ShardedBatch(prepared.local, grid, self._dtype)))
        return batch

    def of_users_loader(self, batch: object, training: bool, is_held: bool) -> object:
        """Each graph in the batch is sharded. Unless plain tensors are too, they stay whole: exact, but not shared."""
        if self._tensors is not None:
            self._tensors.forget()
        if _contains_shards(batch):
            return batch
        return self._sharded(batch, training, is_held)

    @torch.inference_mode(False)
    def _sharded(self, batch: object, training: bool, is_held: bool) -> object:
        if training and self._pool.residence is not None:
            self._pool.residence.drop_leftovers()  # Nothing tells how large this loader's batches will be.
        replica = self._pool.replica(training)
        batch = _leaders(batch, replica, self._own_splits.get(training), keeps_views=self._tensors is not None)
        grids: list[Grid] = []

        def sharded(data: Data | HeteroData) -> Data | HeteroData:
            if not _is_one_graph(data):
                return data
            graph = in_memory(data, check=False)
            grids.append(grid := self._grid(training, partial(Workload.of, graph, None, training, is_new=True)))
            if len(grids) == 1:
                grid.memo.next_batch()
            if training:
                self._report.users_batch(graph.num_nodes, grid.shape)
            is_trimmed = grid.replica.size == 1 and grid.offloader is None and _has_seeds_first(data)
            local = as_given(graph) if is_trimmed else Sample(graph).local_batch(GridRank.of(grid))
            batch = ShardedBatch(local, grid, self._dtype)
            self._pool.current[training] = CurrentBatch(grid, batch.node_layouts)
            return _with_values(data, batch.values(), grid, is_held)

        batch = nested.mapped(batch, _is_graph, sharded)
        is_split = bool(grids)
        if not is_split and self._tensors is not None:
            grid = self._pool.grid(self._pool.flat_grid(training).shape, self._pool.offloader)
            grid.memo.next_batch()
            self._pool.current[training] = CurrentBatch(grid)
            batch, is_split = self._tensors.sharded(batch, grid)
        if not is_split and replica.size > 1:
            self._report.whole_batch(batch, self._tensors is not None)
        return batch

    def _grid(self, training: bool, workload: Callable[[], Workload], may_tile: bool = False) -> Grid:
        """The first workload of a run settles the shape. Under a budget, each settles whether it is offloaded."""
        pool = self._pool
        if training in pool.shapes and pool.offloader is None and not may_tile:
            return pool.grid(pool.shapes[training])
        grid = pool.planned_grid(work := workload())
        self._report.grid(grid, work, partial(pool.reason, work))
        return grid

    def _take(
        self, feed: Feed, graph: AnyGraph, grid: Grid, copied: Collection[str] | None, is_first: bool, is_last: bool
    ) -> tuple[Prepared, list[str]]:
        """The next batch, and the attributes that were written to since the last one."""
        is_on_device = grid.device.type != "cpu"
        if is_on_device:
            written = self.writes.look(graph, PIECES_BEFORE_A_PASS if is_first else 1)
        prepared = feed.take()
        is_whole = prepared.local.is_whole and not prepared.local.windows
        if is_whole and not is_on_device:
            written = self.writes.look(graph)
        elif not is_on_device:  # Its samples are cut from the user's own tensors, at most one step ahead.
            written = self.writes.look(graph, PIECES_BEFORE_A_PASS if is_first or is_last else 0, copied)
        if written:
            grid.world.ledger.writes = self.writes.digest  # The ranks compare it with the rest of the step's marks.
        # A rank that has written would cut the whole graph again, and so must not be alone.
        if is_whole and not grid.replica.agree(self.writes.digest):
            raise RuntimeError(DIFFERENT_WRITES)
        return prepared, written

    def _batch(self, prepared: Prepared, grid: Grid, training: bool, is_stale: bool) -> Batch:
        """`is_stale`: whether the graph was written to after the batch was made."""
        local, request, batch = prepared
        grid.memo.next_batch()
        if local.windows:
            self._pool.current[training] = CurrentBatch(grid, ahead=request and request.to(grid.device))
            return sharded_windows(local, grid)
        if local.is_whole:
            batch = self._whole_graph(local, grid)
        elif batch is None:
            batch = ShardedBatch(local, grid, self._dtype)
        if is_stale:
            batch.read_features_again()
        self._pool.current[training] = CurrentBatch(grid, batch.node_layouts)
        return batch.data(local.pairs)

    def _whole_graph(self, local: LocalBatch, grid: Grid) -> ShardedBatch:
        """It is cut once, and in id order it serves training and evaluation alike."""
        key = _WholeGraph(grid, local.graph, local.seeds, id(local.extras) if local.extras else 0)
        batch = self._whole_graphs.pop(key, None) or ShardedBatch(local, grid, self._dtype)
        self._whole_graphs[key] = batch
        if len(self._whole_graphs) > _WHOLE_GRAPHS:
            del self._whole_graphs[next(iter(self._whole_graphs))]
        return batch


def _outside_inference_mode() -> AbstractContextManager[object]:
    """A batch's caches may serve training later, which inference tensors cannot."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else _NOTHING


def _steering(source: Sampler) -> set[str]:
    """The attributes by which a sample is drawn, ordered or counted."""
    names = set(SPLIT_MASKS)
    if isinstance(source, NeighbourSampler):
        for graph in stores(source.graph).values():
            found = [times_name(graph, source.shape.time_attr, kind) for kind in (Kind.NODE, Kind.EDGE)]
            names.update(name for name in (*found, source.shape.weight_attr) if name is not None)
    return names


def _with_values(data: Data | HeteroData, values: Values, grid: Grid, is_held: bool) -> Data | HeteroData:
    """A copy. An attribute that needs a gradient is sharded from the user's own tensor, so that it gets one.

    A graph that serves many steps keeps such a leaf itself, since an optimizer would leave a shard of it behind.
    """
    out = copy.copy(data)
    for key, attributes in values.items():
        store = store_of(out, key)
        for name, value in attributes.items():
            given = store[name]
            if isinstance(given, SparseTensor) and given.requires_grad():
                store[name] = given.to(grid.device)
            elif not (isinstance(given, Tensor) and given.requires_grad):
                store[name] = value
            elif is_held and given.is_leaf:
                store[name] = given.to(grid.device)
            elif isinstance(value, ShardedTensor):
                store[name] = shard(given.to(grid.device), value.rows, value.row_dim)
    return out


def _contains_shards(batch: object) -> bool:
    if isinstance(batch, Data) and isinstance(batch._store._mapping.get("n_id"), ShardedTensor):
        return True
    for _, leaf in nested.leaves(batch, _is_graph_or_tensor):
        if isinstance(leaf, ShardedSparse | ShardedTensor | ShardedAdjacency) or layout_of_entries(leaf) is not None:
            return True
        if isinstance(leaf, BaseData) and _contains_shards(leaf.to_dict()):
            return True
    return False


def _is_graph_or_tensor(value: object) -> bool:
    return isinstance(value, BaseData | Tensor | SparseTensor)


def _is_graph(value: object) -> bool:
    return isinstance(value, Data | HeteroData)


def _has_seeds_first(data: Data | HeteroData) -> bool:
    """As a batch of `NeighborLoader` or `LinkNeighborLoader` has. A wrong guess costs only time."""
    return any(name in store for store in data.stores for name in ("input_id", "batch_size", "num_sampled_nodes"))


def _is_one_graph(data: Data | HeteroData) -> bool:
    """Not so a pair of graphs or a bipartite `Data`, whose ids run over several sets of rows."""
    if isinstance(data, HeteroData):
        sizes = {kind: store.num_nodes for kind, store in data.node_items()}
        are_known = None not in sizes.values() and all({kind[0], kind[2]} <= sizes.keys() for kind in data.edge_types)
        return are_known and any(sizes.values())
    if any(isinstance(value, SparseTensor) for name, value in data if name != "adj_t"):
        return False
    if not isinstance(data.get("x", data.get("pos", data.get("n_id"))), Tensor) or data.num_nodes == 0:
        return False
    if any(getattr(value, "layout", torch.strided) != torch.strided for name, value in data if name != "adj_t"):
        return False
    if "adj_t" in data:
        return "edge_index" not in data and (data.adj_t.size(0), data.adj_t.size(1)) == (data.num_nodes,) * 2
    return "edge_index" not in data or data.edge_index.numel() == 0 or int(data.edge_index.max()) < data.num_nodes


def _leaders(batch: object, replica: Group, own_split: Callsite | None, keeps_views: bool) -> object:
    """The first rank's batch. Loaders with workers, or with generators of their own, give each rank another."""
    if replica.size == 1 or is_same_on(replica, batch):
        return batch
    if own_split is not None:
        raise own_splits.refusal(own_split, replica.size)
    if not keeps_views:
        return replica.broadcast_object(batch)
    saved = io.BytesIO()
    if replica.rank == 0:
        torch.save(batch, saved)  # Unlike a pickle, it knows which tensors share memory.
    return torch.load(io.BytesIO(replica.broadcast_object(saved.getvalue())), weights_only=False)


def is_same_on(ranks: Group, batch: object) -> bool:
    """Collective. Whether each of them has loaded this batch."""
    return ranks.agree(_fingerprint(batch))


def _fingerprint(value: object, checksum: int = 0, around: tuple[int, ...] = ()) -> int:
    """`around` has the ids of the objects that hold `value`, which may refer back to them."""
    if isinstance(value, BaseData):
        value = value.to_dict()
    if isinstance(value, SparseTensor):
        value = [*value.coo(), value.sparse_sizes()]
    if isinstance(value, Tensor):
        if value.layout != torch.strided:
            sparse = value.to_sparse_coo().coalesce()
            return _fingerprint([sparse.indices(), sparse.values()], checksum)
        plain = value.as_tensor() if hasattr(value, "as_tensor") else value
        data = plain.detach().cpu().flatten().clone().view(torch.uint8).numpy()
        return zlib.crc32(data.data, zlib.crc32(repr(value.shape).encode(), checksum))
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            checksum = _fingerprint(item, checksum, around)
        return checksum
    if id(value) in around:
        return checksum
    if isinstance(value, FunctionType):  # A lambda has no pickle.
        return zlib.crc32(value.__qualname__.encode(), checksum)
    if isinstance(value, MethodType) and id(value.__self__) in around:
        return _fingerprint(value.__func__, checksum)
    if isinstance(value, partial):
        return _fingerprint([value.func, value.args, value.keywords], checksum, around)
    # A tensor's pickle holds its address, which differs between ranks.
    if _is_pickled_by_parts(type(value)) and (parts := nested.parts_of(value)) is not None:
        return _fingerprint(parts, zlib.crc32(type(value).__qualname__.encode(), checksum), (*around, id(value)))
    return zlib.crc32(pickle.dumps(value), checksum)


def _is_pickled_by_parts(kind: type) -> bool:
    """A class that pickles itself may leave out parts that cannot be pickled."""
    has_own_state = kind.__getstate__ is not object.__getstate__ and not is_dataclass(kind)
    return not has_own_state and kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__


def made_whole(value: T) -> T:
    """A step's output, with every sharded tensor in it gathered."""
    return nested.mapped(value, _is_graph_or_tensor, _gathered, by_name=True) if _contains_shards(value) else value


@no_model
def _gathered(item: object) -> object:
    if isinstance(item, BaseData):
        return copy.copy(item).apply(made_whole)
    if isinstance(item, SparseTensor):
        return whole_sparse_tensor(item)
    if isinstance(item, TableWeight):
        return whole(item.detach())  # type: ignore[arg-type]
    if isinstance(item, ShardedAdjacency | ShardedSparse):
        return item.whole()
    return whole(item) if isinstance(item, ShardedTensor) else item
