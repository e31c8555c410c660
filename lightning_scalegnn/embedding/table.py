"""One table: this rank's rows, and the ways in which a step reads all of them. Reading is collective over all ranks."""

import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import scalegnn_kernels as kernels
from lightning_scalegnn.batch.nodes import NodeLayout
from lightning_scalegnn.comm import Grid, collectives
from lightning_scalegnn.embedding.requests import Request, distinct
from lightning_scalegnn.embedding.rows import TableLayout, layout_on
from lightning_scalegnn.embedding.spread import SpreadTensor
from lightning_scalegnn.lazy import before_write
from lightning_scalegnn.ops.executor import executor_of
from lightning_scalegnn.tensor import Layout, Route, ShardedTensor, mirror
from lightning_scalegnn.utils.brackets import no_model
from lightning_scalegnn.utils.callsite import callsite
from lightning_scalegnn.utils.device import upload

_FILLED_AT_ONCE = 1 << 20  # values


class CurrentBatch(NamedTuple):
    """What a table needs to know of the latest batch. Before the first, it is only a grid."""

    grid: Grid
    nodes: Sequence[NodeLayout] = ()  # one for each type
    ahead: Request | None = None  # its ids, if they were exchanged while the step before ran

    def like(self) -> Layout:
        """A layout from which to derive others on the batch's grid."""
        return self.nodes[0] if self.nodes else self.grid.memo.get("no nodes", lambda: TableLayout(self.grid, 0))


class Fetched(NamedTuple):
    rows: Tensor
    places: Tensor  # of the ids among them
    padding: int | None  # the place of the padding row


class EmbeddingTable:
    """`local` is this rank's rows, as the optimizer sees them, and `rows` their layout on a grid of all ranks."""

    def __init__(self, name: str, local: Tensor, rows: TableLayout, batch: Callable[[], CurrentBatch]) -> None:
        self.name, self.local, self.rows, self.batch = name, local, rows, batch
        rows.tensor_class, rows.of_batch = SpreadTensor, lambda: batch().like()
        self._fills = 0
        self.mirrors: list[mirror.Mirror] = []  # of the weight and all its views
        self._fetched_ahead: tuple[object, Tensor, Tensor] | None = None

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.rows.length, *self.local.shape[1:]))

    @no_model
    def on_replica(self) -> ShardedTensor:
        """All rows, sharded like the batch's nodes if there is one for each. Differentiable, and a view."""
        mirror.update(self.mirrors)
        (grid, nodes, _), length, like = self.batch(), self.rows.length, self.batch().like()
        found = next((n for n in nodes if n.length == length and _is_laid_out_as_a_table(n)), None)
        if any(n.graph.num_nodes == length and not n.partition.is_in_id_order for n in nodes):
            found = None  # The table may be of that type, whose rows the batch has numbered anew.
        layout = found or layout_on(grid, length, like)
        is_spread = grid.replica.members != self.rows.group.members
        if is_spread:
            self._start_read(is_whole=True)
        request = grid.memo.get(("own rows", self), self._share_of_replica) if is_spread else None

        def read(local: Tensor) -> Tensor:
            return layout.executor.place(local if request is None else self._fetch(request, None, None))

        def write(local: Tensor, copy: Tensor) -> None:
            local.copy_(copy if request is None else Route(layout, self.rows.positions()).fetch(copy))

        rows = read(self.local)
        if rows is not self.local:
            mirror.add(self.mirrors, mirror.Mirror(self.local, rows, read, write, self.rows.group))
        view = ShardedTensor(rows if rows is self.local else rows[...], layout)
        view.mirrors = self.mirrors
        return view

    def update_views(self) -> None:
        """After a write to `local` itself, such as an optimizer's. Collective."""
        mirror.sweep(self.mirrors)
        mirror.update(self.mirrors)

    def look_up(self, ids: Tensor, sparse: bool, padding: int | None = None, wrap: bool = False) -> Fetched:
        """The rows that this rank's flat `ids` name. Each travels once."""
        (grid, _, ahead), length = self.batch(), self.rows.length
        ids = self.rows.executor.plain(ids).to(grid.device, torch.long)
        lowest, highest = torch.stack(ids.aminmax()).tolist() if len(ids) else (0, -1)
        is_valid = highest < length and lowest >= (-length if wrap else 0)
        named, where = distinct(ids % max(length, 1) if lowest < 0 else ids, length) if is_valid else (ids, ids)
        places = ahead.find(named) if is_valid and ahead is not None and ahead.num_rows == length else None
        lowest, highest, is_new = self._start_read(lowest, highest, is_new=places is None)
        if highest >= length or lowest < (-length if wrap else 0):
            raise IndexError(
                f"The id {highest if highest >= length else lowest} is beyond the table `{self.name}`, whose ids run "
                f"from 0 to {length - 1}. Give the table more rows, or hash the ids into it."
            )
        request = Request.of(named, length, self.rows.group) if is_new or ahead is None else ahead
        places = request.places if places is None or request is not ahead else places
        rows, used = self._rows_for(request, request is ahead, sparse, padding)
        if torch.is_grad_enabled():
            used[places] = True
        padding_place = None
        if padding is not None and len(found := (named == padding).nonzero()[:, 0]):
            padding_place = int(places[found])
        return Fetched(executor_of(grid).place(rows), places.index_select(0, where), padding_place)

    def has_rows_of(self, nodes: NodeLayout) -> bool:
        """Whether `rows_of` serves. To ask other ranks, it needs the nodes in the order of their slots."""
        may_ask = not nodes.partition.is_in_hop_order or nodes.group.members == self.rows.group.members
        return may_ask and nodes.graph.num_nodes == len(self)

    def rows_of(self, nodes: NodeLayout, sparse: bool, padding: int | None) -> Tensor:
        """For a table with a row for each of the graph's nodes: those of this rank's nodes. The host does not wait."""
        grid, group, partition, length = nodes.grid, self.rows.group, nodes.partition, self.rows.length
        slots = upload(partition.own_slots, grid.device)
        if grid.replica.members == group.members:  # The rank has those rows itself.
            counts = [len(slots) * (rank == group.rank) for rank in range(group.size)]
            request = Request(length, nodes.keys, slots, counts, counts, slots - self.rows.own.start)
        else:  # Another replica may come by way of `look_up`, so these are its collectives.
            self._start_read(0, length - 1)
            request = Request.of_slots(slots, nodes.keys, length, group, partition.own_counts_among(group.size))
        used = slots.new_ones(len(slots), dtype=torch.bool) if sparse else None
        return executor_of(grid).place(self._fetch(request, used, padding, is_local=request.asked is request.served))

    @torch.no_grad()
    def fill(self, draw: Callable[[Tensor], object]) -> None:
        """`draw` fills fixed runs of slots, each from its own seed, so the values do not depend on the ranks."""
        before_write(self.local)
        self._fills += 1
        own, step = self.rows.own, max(1, _FILLED_AT_ONCE // max(1, self.shape[1:].numel()))
        seed = self.rows.grid.run.random.seed
        with torch.random.fork_rng([]):
            for start in range(own.start // step * step, own.stop, step):
                torch.default_generator.manual_seed(kernels.mix(seed, *self.name.encode(), self._fills, start) >> 1)
                run = torch.empty((min(step, len(self) - start), *self.shape[1:]), dtype=self.local.dtype, device="cpu")
                draw(run)
                first, end = max(start, own.start), min(start + step, own.stop)
                self.local[first - own.start : end - own.start] = run[first - start : end - start].to(self.local.device)
        torch.autograd.graph.increment_version(self.local)  # also on a rank without rows
        mirror.update(self.mirrors)

    def __len__(self) -> int:
        return self.rows.length

    def forget_rows(self) -> None:
        self._fetched_ahead = None

    def _start_read(
        self, lowest: int = 0, highest: int = 0, is_new: bool = True, is_whole: bool = False
    ) -> tuple[int, int, bool]:
        """The lowest and highest id of any rank, and whether any has ids that it did not send ahead. Collective."""
        kind = 2 * zlib.crc32(self.name.encode()) + is_whole
        below, highest, any_is_new, *kinds = self.rows.group.all_reduce_ints(
            [~lowest, highest, is_new, kind, ~kind], "max"
        )
        if kinds != [kind, ~kind]:  # A rank would serve its rows of one table to a rank that wants another's.
            raise RuntimeError(
                f"At {callsite()}, this replica reads the table `{self.name}` while another reads a different one, or "
                "in a different way. All replicas share a table's rows, so make the same lookups in the same order "
                "on each, if need be with no ids, or pass `shard_tables=False`."
            )
        return ~below, highest, bool(any_is_new)

    def _share_of_replica(self) -> Request:
        return Request.of(TableLayout(self.batch().grid, len(self)).keys.sort().values, len(self), self.rows.group)

    def _rows_for(self, request: Request, is_ahead: bool, sparse: bool, padding: int | None) -> tuple[Tensor, Tensor]:
        """The rows, and the mask in which lookups note those that they use. A step's lookups share those of `ahead`."""
        key = request, self.local._version, torch.is_grad_enabled(), sparse, padding
        if is_ahead and self._fetched_ahead is not None and self._fetched_ahead[0] == key:
            return self._fetched_ahead[1:]
        used = torch.zeros(len(request.ids), dtype=torch.bool, device=request.ids.device)
        rows = self._fetch(request, used if sparse else None, padding)
        self._fetched_ahead = (key, rows, used) if is_ahead else self._fetched_ahead
        return rows, used

    def _fetch(self, request: Request, used: Tensor | None, padding: int | None, is_local: bool = False) -> Tensor:
        """With `used`, the gradient is sparse, and lists just those rows: an optimizer moves each that it lists.

        Args:
            is_local: Whether every rank asks only itself, and uses all that it asks for.
        """
        group, shape, replicas = self.rows.group, self.local.shape, self.batch().grid.shape.data
        executor = self.rows.executor
        padded = None if padding is None else int(self.rows.places(torch.tensor([padding]))) - self.rows.own.start

        def take(local: Tensor) -> Tensor:
            return local.index_select(0, request.rows)

        def spread(grad: Tensor) -> Tensor:
            # Like all gradients, a table's is the mean over the replicas.
            rows, grad = request.rows, grad / replicas if replicas > 1 else grad
            if used is not None and is_local and padded is None:
                return torch.sparse_coo_tensor(rows[None], executor.plain(grad), shape, check_invariants=False)
            if used is not None:
                kept = used if is_local else group.all_to_all(used, request.asked, request.served)
                kept = (kept if padded is None else kept & (rows != padded)).nonzero()[:, 0]
                values = executor.plain(grad)
                if len(kept) < len(rows):
                    values = values.index_select(0, kept)
                return torch.sparse_coo_tensor(rows[kept][None], values, shape, check_invariants=False)
            out = executor.scratch(shape, grad.dtype).zero_()
            out.index_add_(0, rows, executor.place(grad))
            if padded is not None and 0 <= padded < len(out):
                out[padded] = 0
            return out

        served = collectives.linear_map(self.local, take, spread)
        return served if is_local else collectives.all_to_all(served, group, request.served, request.asked)


def _is_laid_out_as_a_table(nodes: NodeLayout) -> bool:
    return nodes.partition.is_in_id_order and not nodes.partition.is_in_hop_order
