"""What a rank keeps on its device for a whole run, so that a sample costs the host nothing."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from lightning_scalegnn.graph import AnyGraph, Graph
from lightning_scalegnn.sampling.partition import NodePartition
from lightning_scalegnn.utils import device as devices
from scalegnn_kernels import Csr, cut_block
from scalegnn_kernels.cut.cutter import Cutter

T = TypeVar("T")

_UPLOADED_AT_ONCE = 64 << 20  # bytes
_GRAPHS = 4  # those of the stages, and a second training loader's
_SHARE_OF_ONE = 0.95  # An attribute that cannot fit leaves the rest of the room to the labels and their like.


class _Kept(NamedTuple):
    value: object
    version: int
    nbytes: int


class Residence:
    """Each thing moves in when it is first needed, if it fits into the room that is left.

    Attributes:
        streamed: For each thing that did not fit whole, the share of it that did.
        drawn_ahead: For training and for evaluation, the next sample's slots and each rank's number of them.
    """

    def __init__(self, device: torch.device, room: float) -> None:
        self.device, self.room, self.used = device, room, 0
        self.streamed: dict[str, float] = {}
        self.drawn_ahead: dict[bool, dict[Hashable, tuple[Tensor, list[int]]]] = {}
        self._kept: dict[Hashable, _Kept] = {}
        self._graphs: list[AnyGraph] = []
        self._lock = threading.RLock()  # The sampler's thread and the training thread both ask.

    def once(self, key: Hashable, make: Callable[[], T], version: int = 0) -> T:
        """What has another `version` moves in again."""
        if (kept := self._kept.get(key)) is None or kept.version != version:
            with self._lock, torch.inference_mode(False):
                if (kept := self._kept.get(key)) is not None and kept.version != version:
                    devices.finish_all_streams(self.device)  # The other stream may still be reading.
                    self.used, kept = self.used - self._kept.pop(key).nbytes, None
                if kept is None:
                    before, made = self.used, make()
                    devices.finish_stream(self.device)  # Both streams will read it.
                    self._kept[key] = kept = _Kept(made, version, self.used - before)
        return cast(T, kept.value)

    def whole(self, key: Hashable, name: str, nbytes: int, make: Callable[[], T], version: int = 0) -> T | None:
        """`None` if there is no room for all of it."""

        def move_in() -> T | None:
            if self.used + nbytes > self.room:
                self.streamed[name] = 0.0
                return None
            self.used += nbytes
            return make()

        return self.once(key, move_in, version)

    def shrink_to(self, room: float) -> None:
        """Make way for a larger step."""
        with self._lock:
            if self.used > room:
                self._clear()
            self.room = room

    def admit(self, graph: AnyGraph) -> None:
        """A DataModule may build a new graph for each epoch. Those that are still in use will move in again."""
        with self._lock:
            if graph not in self._graphs:
                if len(self._graphs) >= _GRAPHS or self.used > self.room / 2:
                    self._clear()
                    self._graphs = []
                self._graphs.append(graph)

    def _clear(self) -> None:
        devices.finish_all_streams(self.device)
        self._kept, self.drawn_ahead, self.used = {}, {}, 0

    def rows(self, graph: Graph, name: str, slots: range) -> "ResidentRows":
        """Of a node attribute."""
        return self.once((graph, name, slots), lambda: ResidentRows(self, graph, name, slots), graph.version_of(name))

    def edge_values(self, graph: Graph, name: str) -> Tensor | None:
        """An edge attribute in the order of the whole adjacency's entries, if there is room for it."""

        def move_in() -> Tensor:
            return _uploaded(graph, name, graph.edge_rows(torch.arange(graph.num_edges, device="cpu")), self.device)

        return self.whole(
            (graph, name), f"`{name}`", graph.attributes[name].value.nbytes, move_in, graph.version_of(name)
        )

    def edge_ids(self, graph: Graph) -> Tensor | None:
        ids = graph.edge_ids
        return self.whole((graph, "ids"), "the edges' ids", ids.nbytes, lambda: ids.to(self.device))

    def block(self, graph: Graph, targets: NodePartition, sources: NodePartition) -> "ResidentBlock | None":
        rows, columns = targets.target_range, tuple(sources.source_ranges)

        def move_in() -> ResidentBlock | None:
            matrix, _ = _host_block(graph, rows, columns, with_entries=False)
            nbytes = 2 * matrix.indices.nbytes + 12 * sum(matrix.shape)  # with its transpose, and the cutters' tables
            make = lambda: ResidentBlock(self, graph, rows, columns, matrix)  # noqa: E731
            return self.whole((graph, rows, columns), "the adjacency", nbytes, make)

        return self.once(("block", graph, rows, columns), move_in)


class ResidentRows:
    """A node attribute's rows for a range of slots. If not all fit, the most used do, and the others are streamed."""

    def __init__(self, residence: Residence, graph: Graph, name: str, slots: range) -> None:
        _, value, self._dim = graph.attributes[name]
        self._graph, self._name, self._first = graph, name, slots.start
        row_bytes = value.nbytes // max(1, value.size(self._dim))
        kept = torch.arange(slots.start, slots.stop, device="cpu")
        self._places: Tensor | None = None  # of each slot's row among those that are kept, or -1
        if row_bytes and len(slots) * row_bytes > (room := residence.room - residence.used):
            kept = _most_used(graph, kept, max(0, int(_SHARE_OF_ONE * room) // row_bytes))
            self._places = torch.full((len(slots),), -1, device="cpu")
            self._places[kept - slots.start] = torch.arange(len(kept), device="cpu")
            residence.streamed[f"`{name}`"] = len(kept) / max(1, len(slots))
        self._values = _uploaded(graph, name, graph.node_rows(kept), residence.device)
        residence.used += self._values.nbytes

    def take(self, slots: Tensor, on_host: Callable[[], Tensor]) -> Tensor:
        """The rows at `slots`, which are on the device. `on_host` returns the same slots, without asking the device."""
        graph, values, dim = self._graph, self._values, self._dim
        if self._places is None:
            return graph.widened(values.index_select(dim, slots - self._first if self._first else slots))
        wanted = on_host()
        places = self._places[wanted - self._first]
        missing = (places < 0).nonzero()[:, 0]
        rows = graph.take_as_held(self._name, graph.node_rows(wanted[missing]), devices.can_pin(values.device))
        out = rows.to(values.device, non_blocking=True)
        if len(missing) < len(wanted):
            kept = values.index_select(dim, devices.upload(places.clamp_(min=0), values.device))
            out = kept.index_copy_(dim, devices.upload(missing, values.device), out)
        return graph.widened(out)


class ResidentBlock:
    """A rank's block of the whole graph, and its transpose. Rows and columns are numbered from 0, without gaps."""

    def __init__(self, residence: Residence, graph: Graph, rows: range, columns: Sequence[range], matrix: Csr) -> None:
        self._residence, self._graph, self._rows, self._columns = residence, graph, rows, columns
        self.name = graph, rows, columns  # A key that held the block itself would keep it on the device.
        self.nnz, transposed = matrix.nnz, _fresh(matrix).t()
        self.is_symmetric = list(columns) == [rows] and _equal(transposed, transposed.t())
        self.cutter = Cutter(_fresh(matrix).to(residence.device))
        self.transposed = Cutter(self.cutter.graph if self.is_symmetric else _fresh(transposed).to(residence.device))
        residence.used -= matrix.indices.nbytes * self.is_symmetric

    def order(self) -> Tensor:
        """The position in the block of each of the transpose's entries. Only weights and their like need it."""

        def move_in() -> Tensor:
            matrix = _fresh(_host_block(self._graph, self._rows, self._columns, with_entries=False)[0])
            order = matrix.pattern.order()
            if self.is_symmetric:  # Transposing twice sorts the block, and puts each entry opposite its reverse.
                order = torch.empty_like(order).index_copy_(0, order[matrix.pattern.t().order()].long(), order)
            self._residence.used += order.nbytes
            return order.to(self._residence.device)

        return self._residence.once((self.name, "order"), move_in)

    def edge_values(self, name: str) -> Tensor | None:
        """An edge attribute in the order of the block's entries, if there is room for it."""
        graph, (_, value, dim) = self._graph, self._graph.attributes[name]
        key, nbytes = (self.name, name), self.nnz * (value.nbytes // max(1, value.size(dim)))
        make = lambda: _uploaded(graph, name, graph.edge_rows(self._entries()), self._residence.device)  # noqa: E731
        return self._residence.whole(key, f"`{name}`", nbytes, make, graph.version_of(name))

    def edge_ids(self) -> Tensor | None:
        ids, residence = self._graph.edge_ids, self._residence
        make = lambda: ids[self._entries()].to(residence.device)  # noqa: E731
        return residence.whole((self.name, "ids"), "the edges' ids", self.nnz * ids.itemsize, make)

    def _entries(self) -> Tensor:
        entries = _host_block(self._graph, self._rows, self._columns, with_entries=True)[1]
        assert entries is not None
        return entries


def _host_block(graph: Graph, rows: range, columns: Sequence[range], with_entries: bool) -> tuple[Csr, Tensor | None]:
    targets, *sources = (torch.arange(run.start, run.stop, device="cpu") for run in (rows, *columns))
    return cut_block(graph.adjacency, targets, torch.cat(sources), with_entries)


def _fresh(matrix: Csr) -> Csr:
    """Without its caches, and with none that could stay behind on the graph's own adjacency."""
    return Csr(matrix.indptr, matrix.indices, matrix.num_cols)


def _equal(one: Csr, other: Csr) -> bool:
    return torch.equal(one.indptr, other.indptr) and torch.equal(one.indices, other.indices)


def _most_used(graph: Graph, slots: Tensor, count: int) -> Tensor:
    """Ascending. `train_fraction` draws the training nodes more often, and drawn pairs those with many edges."""
    uses = graph.adjacency.indptr[slots + 1] - graph.adjacency.indptr[slots]
    if graph.node_mask("train_mask") is not None:
        uses += (graph.num_edges + 1) * graph.take("train_mask", graph.node_rows(slots))
    return slots[uses.argsort(descending=True, stable=True)[:count].sort().values]


def _uploaded(graph: Graph, name: str, rows: Tensor, device: torch.device) -> Tensor:
    """In pieces, so that the host needs no second copy."""
    _, value, dim = graph.attributes[name]
    out = torch.empty((*value.shape[:dim], len(rows), *value.shape[dim + 1 :]), dtype=value.dtype, device=device)
    step = max(1, _UPLOADED_AT_ONCE * len(rows) // max(1, out.nbytes))
    for piece, place in zip(rows.split(step), out.split(step, dim), strict=True):
        place.copy_(graph.take_as_held(name, piece))
    return out
