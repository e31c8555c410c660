"""What a run keeps on a rank's device, so that a sample costs the host nothing, and what it leaves to the next run."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from lightning_scalegnn.graph import AnyGraph, Graph, Kind, stores
from lightning_scalegnn.sampling.holdings import Held, HeldKey, Holdings
from lightning_scalegnn.sampling.partition import NodePartition
from lightning_scalegnn.sampling.resident_rows import (
    PinnedRows,
    Pinning,
    ResidentRows,
    WantedRows,
    WholeRows,
    moved_in,
)
from lightning_scalegnn.utils import device as devices
from lightning_scalegnn.utils.prefetch import wait_for_worker
from scalegnn_kernels import Csr, cut_block, sorting, symmetry
from scalegnn_kernels.cut.cutter import Cutter

T = TypeVar("T")

_GRAPHS = 4  # those of the stages, and a second training loader's
_GROWTH = 1.25  # Less of a gain in room is not worth moving in again.
_NO_PINNING = Pinning()


class _Earlier(NamedTuple):
    """What earlier runs have left, and the most room that any of them had."""

    contents: dict[HeldKey, Held]
    room: float
    pinned_room: float


class Residence:
    """One run's use of a device. Each thing moves in when it is first needed, if it fits into the room that is left.

    A thing with an *owner*, such as a graph, stays for later runs while that lives. To them it is a *leftover* until
    they ask for it, and it makes way for whatever they need.

    Args:
        lasting: Where things with an owner are held. By default they are this object's alone.

    Attributes:
        streamed: For each thing that did not fit whole, the share of it that did.
        pinned: Those of them whose rest the device reads from pinned memory.
        drawn_ahead: For training and for evaluation, the next sample's slots and each rank's number of them.
    """

    def __init__(
        self, device: torch.device, room: float, pinning: Pinning = _NO_PINNING, lasting: Holdings | None = None
    ) -> None:
        self.device = device
        self.room = room
        self.streamed: dict[str, float] = {}
        self.pinned: set[str] = set()
        self.drawn_ahead: dict[bool, dict[Hashable, tuple[Tensor, list[int]]]] = {}
        self._pinning = pinning
        self._lasting = lasting or Holdings(device)
        self._earlier = _Earlier(self._lasting.contents(), self._lasting.most_room, self._lasting.most_pinned_room)
        self._own = Holdings(device)
        self._asked: set[HeldKey] = set()
        self._new_graphs = 0

    @classmethod
    def of_run(cls, device: torch.device, room: float, pinning: Pinning) -> Self:
        """With what this process's earlier runs have left, as far as it fits."""
        lasting = Holdings.of_process(device)
        residence = cls(device, room, pinning, lasting)
        if lasting.contents():
            # The last run may have ended while its next batch was being cut, from the same tables.
            wait_for_worker("sampler")
            devices.finish_all_streams(device)
            lasting.drop(lasting.refused())
            if lasting.pinned_bytes > pinning.room:
                lasting.drop(address for address, held in lasting.contents().items() if held.pinned_bytes)
            residence.shrink_to(room)
        return residence

    # Room

    @property
    def used(self) -> int:
        return self._lasting.nbytes + self._own.nbytes

    def admit(self, graph: AnyGraph, training: bool) -> None:
        """Before a pass over a loader. A DataModule may build a new graph for each epoch, and a script for each run."""
        lasting = self._lasting
        parts = stores(graph).values()
        with lasting.lock:
            if not any(part in lasting.graphs for part in parts):
                self.drop_leftovers()  # Their graph may be garbage that has yet to be collected.
                if self._new_graphs >= _GRAPHS or self.used > self.room / 2:
                    self._clear()  # The graphs that are still in use will move in again.
                self._new_graphs += 1
            if training:
                self._drop_outgrown()
            lasting.graphs.update(parts)
            lasting.most_room = max(lasting.most_room, self.room)
            lasting.most_pinned_room = max(lasting.most_pinned_room, self._pinning.room)

    def _drop_outgrown(self) -> None:
        """Once: what earlier runs could not fit whole, if this one has room for a quicker form of it."""
        earlier = self._earlier
        has_more_room = self.room > _GROWTH * earlier.room
        may_pin_more = self._pinning.room > _GROWTH * earlier.pinned_room
        while earlier.contents:
            address, held = earlier.contents.popitem()
            if held.share < 1 and (has_more_room or (may_pin_more and not held.pinned_bytes)):
                self._lasting.drop([address])

    def shrink_to(self, room: float) -> None:
        """Make way for a larger step."""
        with self._lasting.lock:
            self.room = room
            if room >= self._lasting.fitted_room:  # A block's `order` may overfill the same room in every run.
                return
            self._lasting.fitted_room = room
            self.make_way(0)
            self._drop_latest(list(self._lasting.contents()), room)
            if self.used > room:
                self._clear()

    def make_way(self, nbytes: float) -> None:
        """Drop leftovers until so much of the room is free, or none is left."""
        with self._lasting.lock:
            self._drop_latest(list(self._leftovers()), self.room - nbytes)

    def drop_leftovers(self) -> None:
        with self._lasting.lock:
            self._lasting.drop(self._leftovers())

    def _leftovers(self) -> dict[HeldKey, Held]:
        return {address: held for address, held in self._lasting.contents().items() if address not in self._asked}

    def _could_fit(self, nbytes: int) -> bool:
        return self.used - sum(held.nbytes for held in self._leftovers().values()) + nbytes <= self.room

    def _drop_latest(self, addresses: list[HeldKey], most_used: float) -> None:
        """The adjacency moves in first, since no other bytes save the host as much work. So it is the last to go."""
        while addresses and self.used > most_used:
            self._lasting.drop([addresses.pop()])

    def _clear(self) -> None:
        self._lasting.clear()
        self._own.clear()
        self._asked = set()
        self._new_graphs = 0
        self.drawn_ahead = {}

    # Moving in

    def once(self, key: Hashable, make: Callable[[], T], version: int = 0) -> T:
        """Something small, for this run. What has another `version` moves in again."""
        return self.held(None, key, version, lambda: Held(make()))

    def whole(
        self, key: Hashable, name: str, nbytes: int, make: Callable[[], T], version: int = 0, owner: object = None
    ) -> T | None:
        """`None` if there is no room for all of it. Neither the key nor the result may refer to the `owner`."""
        return self.held(owner, key, version, lambda: self._if_it_fits(name, nbytes, make))

    def copy_of(self, tensor: Tensor, name: str) -> Tensor | None:
        """Of a host tensor that never changes, for as long as that lives. `None` if there is no room for it."""
        return self.whole("copy", name, tensor.nbytes, lambda: self.uploaded(tensor), owner=tensor)

    def uploaded(self, tensor: Tensor) -> Tensor:
        return devices.upload(tensor, self.device, may_wait=True)

    def held(self, owner: object, key: Hashable, version: int, move_in: Callable[[], Held]) -> Any:
        """The value of what is held under this key, after `move_in` if nothing of this version is."""
        holdings = self._own if owner is None else self._lasting
        address = HeldKey(id(owner), key)
        held = holdings.get(address, version)
        if held is not None and address in self._asked:
            return held.value
        with self._lasting.lock, torch.inference_mode(False):
            held = holdings.get(address, version)
            if held is None:
                holdings.drop([address])
                held = move_in()
                devices.finish_stream(self.device)  # Both streams will read it.
                holdings.put(address, version, held, owner)
                if held.nbytes:
                    self._lasting.fitted_room = self.room
            self._asked.add(address)
            if held.pinned_bytes:
                self.pinned.add(held.name)
            if held.share < 1:
                self.streamed[held.name] = held.share
        return held.value

    def _if_it_fits(self, name: str, nbytes: int, make: Callable[[], object]) -> Held:
        if not self._could_fit(nbytes):
            return Held(None, name=name, share=0.0)
        self.make_way(nbytes)
        return Held(make(), nbytes)

    # The parts of a graph

    def rows(self, graph: Graph, name: str, slots: range) -> ResidentRows:
        """Of a node attribute."""

        def locate() -> Tensor:
            return graph.node_rows(torch.arange(slots.start, slots.stop, device="cpu"))

        return self.attribute(slots, WantedRows(graph, name, slots, locate))

    def edge_values(self, graph: Graph, name: str) -> WholeRows | PinnedRows | None:
        """An edge attribute, by the whole adjacency's entries. `None` leaves it to the host."""

        def locate() -> Tensor:
            return graph.edge_rows(torch.arange(graph.num_edges, device="cpu"))

        return self.attribute("entries", WantedRows(graph, name, range(graph.num_edges), locate))

    def attribute(self, key: Hashable, wanted: WantedRows) -> Any:
        """Some rows of an attribute, which `key` tells from its others."""
        graph = wanted.graph

        def move_in() -> Held:
            # Any room is of use to a node attribute, which caches as many rows as it can.
            if graph.attributes[wanted.name].kind is Kind.NODE or self._could_fit(wanted.nbytes):
                self.make_way(wanted.nbytes)
            pinning = self._pinning._replace(room=self._pinning.room - self._lasting.pinned_bytes)
            return moved_in(wanted, self.device, self.room - self.used, pinning)

        return self.held(graph, ("attribute", wanted.name, key), graph.version_of(wanted.name), move_in)

    def edge_ids(self, graph: Graph) -> Tensor | None:
        return self.copy_of(graph.edge_ids, "the edges' ids")

    def block(self, graph: Graph, targets: NodePartition, sources: NodePartition) -> "ResidentBlock | None":
        span = _Span(targets.target_range, tuple(sources.source_ranges))
        cutters = self.held(graph, span, 0, lambda: self._block(graph, span))
        return None if cutters is None else ResidentBlock(self, graph, span, cutters)

    def _block(self, graph: Graph, span: "_Span") -> Held:
        """Each pass over the edges comes only once it is known that its result may fit."""
        name = "the adjacency"
        nbytes = 12 * sum(map(len, (span.rows, *span.columns)))  # for the bounds of the rows, and the cutters' tables
        if not self._could_fit(nbytes):
            return Held(None, name=name, share=0.0)
        matrix, _ = _host_block(graph, span, with_entries=False)
        nbytes += matrix.indices.nbytes
        may_be_symmetric = span.columns == (span.rows,) and self._could_fit(nbytes)
        is_symmetric = may_be_symmetric and symmetry.is_symmetric(matrix.indptr, matrix.indices, matrix.num_cols)

        def make() -> _Cutters:
            block = Csr(self.uploaded(matrix.indptr), self.uploaded(matrix.indices), matrix.num_cols)
            if is_symmetric:
                return _Cutters(Cutter(block), Cutter(block), is_symmetric)
            indptr, indices = sorting.transpose_without_order(matrix.indptr, matrix.indices, matrix.num_cols)
            transposed = Csr(self.uploaded(indptr), self.uploaded(indices), matrix.shape[0])
            return _Cutters(Cutter(block), Cutter(transposed), is_symmetric)

        return self._if_it_fits(name, nbytes if is_symmetric else nbytes + matrix.indices.nbytes, make)


class _Span(NamedTuple):
    """The slots of a block's targets and sources."""

    rows: range
    columns: Sequence[range]


class _Cutters(NamedTuple):
    of_block: Cutter
    of_transpose: Cutter
    is_symmetric: bool


class ResidentBlock:
    """A rank's block of the whole graph, and its transpose. Rows and columns are numbered from 0, without gaps."""

    def __init__(self, residence: Residence, graph: Graph, span: _Span, cutters: _Cutters) -> None:
        self._residence = residence
        self._graph = graph
        self._span = span
        self.name = graph, span  # A key that held the block itself would keep it on the device.
        self.cutter = cutters.of_block
        self.transposed = cutters.of_transpose
        self.is_symmetric = cutters.is_symmetric
        self.nnz = self.cutter.graph.nnz

    def order(self) -> Tensor:
        """The position in the block of each of the transpose's entries. Only weights and their like need it."""

        def move_in() -> Held:
            matrix, _ = _host_block(self._graph, self._span, with_entries=False)
            indptr, indices, order = sorting.transpose(matrix.indptr, matrix.indices, matrix.num_cols)
            if self.is_symmetric:  # Transposing twice sorts the block, and puts each entry opposite its reverse.
                _, _, back = sorting.transpose(indptr, indices, matrix.num_cols)
                order = torch.empty_like(order).index_copy_(0, order[back].long(), order)
            self._residence.make_way(order.nbytes)
            return Held(self._residence.uploaded(order), order.nbytes)

        return self._residence.held(self._graph, ("order", self._span), 0, move_in)

    def edge_values(self, name: str) -> WholeRows | PinnedRows | None:
        """An edge attribute, by the block's entries. `None` leaves it to the host."""
        graph = self._graph
        is_whole = self.cutter.graph.shape == graph.adjacency.shape
        wanted = WantedRows(graph, name, range(self.nnz), lambda: graph.edge_rows(self._entries()), is_whole)
        return self._residence.attribute(self._span, wanted)

    def edge_ids(self) -> Tensor | None:
        ids = self._graph.edge_ids

        def make() -> Tensor:
            return self._residence.uploaded(ids[self._entries()])

        nbytes = self.nnz * ids.itemsize
        return self._residence.whole(("ids", self._span), "the edges' ids", nbytes, make, owner=self._graph)

    def _entries(self) -> Tensor:
        _, entries = _host_block(self._graph, self._span, with_entries=True)
        assert entries is not None
        return entries


def _host_block(graph: Graph, span: _Span, with_entries: bool) -> tuple[Csr, Tensor | None]:
    targets, *sources = (torch.arange(run.start, run.stop, device="cpu") for run in (span.rows, *span.columns))
    return cut_block(graph.adjacency, targets, torch.cat(sources), with_entries)
