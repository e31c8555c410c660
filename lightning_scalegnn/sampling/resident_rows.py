"""How a device gets an attribute's rows: from its own memory, from the host's pinned memory, or through the host."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from lightning_scalegnn.graph import Graph, Kind
from lightning_scalegnn.graph.stored import StoredGraph
from lightning_scalegnn.sampling.holdings import Held
from lightning_scalegnn.utils import device as devices
from lightning_scalegnn.utils import page_locks
from lightning_scalegnn.utils.page_locks import PageLock
from scalegnn_kernels.gather import SplitRows
from scalegnn_kernels.jit import index_dtype

_SHARE_OF_ONE = 0.95  # An attribute that cannot fit leaves the rest of the room to the labels and their like.


class Pinning(NamedTuple):
    """How much of the host's memory a rank may lock, and how many ranks the host has."""

    room: float = 0
    ranks: int = 1


@dataclass(frozen=True)
class WantedRows:
    """The rows of an attribute that a rank may be asked for.

    Attributes:
        numbers: By which it is asked: slots, or the entries of a block.
        locate: Returns where the attribute holds each.
        are_the_graphs: Whether the numbers are the whole graph's slots or entries.
    """

    graph: Graph
    name: str
    numbers: range
    locate: Callable[[], Tensor]
    are_the_graphs: bool = True

    @cached_property
    def rows(self) -> Tensor:
        return self.locate()

    @property
    def label(self) -> str:
        return f"`{self.name}`"

    @property
    def dim(self) -> int:
        return self.graph.attributes[self.name].dim

    @property
    def row_bytes(self) -> int:
        value = self.graph.attributes[self.name].value
        return value.nbytes // max(1, value.size(self.dim))

    @property
    def nbytes(self) -> int:
        return len(self.numbers) * self.row_bytes

    @property
    def widens(self) -> bool:
        """Whether the module gets float32 for 16 bits."""
        dtype = self.graph.attributes[self.name].value.dtype
        return self.graph.widened(torch.empty(0, dtype=dtype, device="cpu")).dtype != dtype

    def file(self) -> Tensor | None:
        """A store's map, if it has each row at its number."""
        graph = self.graph
        if not (isinstance(graph, StoredGraph) and self.are_the_graphs and self.dim == 0):
            return None
        stored = graph.store.attributes.get(self.name)
        return stored.value if stored is not None and stored.value is graph.tensor(self.name) else None


class WholeRows:
    """All are on the device."""

    def __init__(self, wanted: WantedRows, device: torch.device) -> None:
        self._values = _uploaded(wanted.graph, wanted.name, wanted.rows, device, may_wait=True)
        self._dim = wanted.dim
        self._first = wanted.numbers.start
        self._widens = wanted.widens

    def take(self, numbers: Tensor, on_host: Callable[[], Tensor] | None = None) -> Tensor:
        values = self._values.index_select(self._dim, numbers - self._first if self._first else numbers)
        return values.float() if self._widens else values


class PinnedRows:
    """The most used are on the device, which reads the others from the host's memory in the same launch."""

    def __init__(self, rows: SplitRows, dim: int, lock: PageLock) -> None:
        self._rows = rows
        self._dim = dim
        self._lock = lock

    def take(self, numbers: Tensor, on_host: Callable[[], Tensor] | None = None) -> Tensor:
        values = self._rows.take(numbers)
        return values.movedim(0, self._dim).contiguous() if self._dim else values


class GatheredRows:
    """The most used nodes' rows are on the device, and the host gathers the others for each sample."""

    def __init__(self, wanted: WantedRows, count: int, device: torch.device) -> None:
        self._graph = weakref.ref(wanted.graph)
        self._name = wanted.name
        self._dim = wanted.dim
        self._first = wanted.numbers.start
        self._places = torch.full((len(wanted.numbers),), -1, device="cpu")  # among the cached rows
        cached = torch.empty(0, dtype=torch.long, device="cpu")
        if count:
            is_cached = _most_used(wanted, count)
            self._places[is_cached] = torch.arange(count, device="cpu")
            cached = wanted.rows[is_cached]
        self._values = _uploaded(wanted.graph, wanted.name, cached, device, may_wait=True)

    def take(self, slots: Tensor, on_host: Callable[[], Tensor]) -> Tensor:
        """The rows at `slots`, which are on the device. `on_host` returns the same slots."""
        graph = self._graph()
        assert graph is not None
        device = self._values.device
        wanted = on_host()
        places = self._places[wanted - self._first]
        missing = (places < 0).nonzero()[:, 0]
        out = _uploaded(graph, self._name, graph.node_rows(wanted[missing]), device)
        if len(missing) < len(wanted):
            cached = self._values.index_select(self._dim, devices.upload(places.clamp_(min=0), device))
            out = cached.index_copy_(self._dim, devices.upload(missing, device), out)
        return graph.widened(out)


ResidentRows: TypeAlias = WholeRows | PinnedRows | GatheredRows


def moved_in(wanted: WantedRows, device: torch.device, room: float, pinning: Pinning) -> Held:
    """The quickest form that there is room for. An edge attribute may have none, and is then left to the host."""
    if wanted.nbytes <= max(0, room):
        return Held(WholeRows(wanted, device), wanted.nbytes)
    is_of_nodes = wanted.graph.attributes[wanted.name].kind is Kind.NODE
    cache_bytes = max(0, int(_SHARE_OF_ONE * room)) if is_of_nodes else 0
    if page_locks.can_lock(device) and (held := _pinned(wanted, device, cache_bytes, pinning)) is not None:
        return held
    if not is_of_nodes:
        return Held(None, name=wanted.label, share=0.0)
    count = cache_bytes // wanted.row_bytes
    rows = GatheredRows(wanted, count, device)
    return Held(rows, count * wanted.row_bytes, name=wanted.label, share=count / len(wanted.numbers))


def _pinned(wanted: WantedRows, device: torch.device, cache_bytes: int, pinning: Pinning) -> Held | None:
    """`None` if the host cannot lock the rows that the device has no room for."""
    total = len(wanted.numbers)
    dtype = index_dtype(total)
    count = max(0, cache_bytes - total * dtype.itemsize) // wanted.row_bytes  # The table of places needs room too.
    copy_bytes = (total - count) * wanted.row_bytes

    # A store's pages are shared by the host's ranks, whereas each would have a copy of its own.
    file = wanted.file()
    lock = None
    if file is not None and file.nbytes / pinning.ranks <= min(copy_bytes, pinning.room):
        lock = page_locks.lock_file(file, device)
    if lock is None and copy_bytes > pinning.room:
        return None
    is_cached = _most_used(wanted, count) if count else None
    is_in_place = lock is not None
    if lock is None:
        lock = _locked_copy(wanted, wanted.rows if is_cached is None else wanted.rows[~is_cached], device)
    if lock is None:
        return None

    first = wanted.numbers.start
    on_host = lock.tensor[first:] if is_in_place else lock.tensor
    cached = None
    places = None
    if is_cached is not None:
        cached = _with_rows_first(wanted, count, device)
        _fill_rows_first(cached, wanted, wanted.rows[is_cached])
        places = devices.upload(_places(is_cached, is_in_place).to(dtype), device, may_wait=True)
    rows = PinnedRows(SplitRows(on_host, cached, places, first, wanted.widens), wanted.dim, lock)
    nbytes = sum(tensor.nbytes for tensor in (cached, places) if tensor is not None)
    pinned_bytes = lock.tensor.nbytes / (pinning.ranks if is_in_place else 1)
    return Held(rows, nbytes, pinned_bytes, wanted.label, count / total)


def _places(is_cached: Tensor, is_in_place: bool) -> Tensor:
    """As `SplitRows` takes them. A copy has only the rows that the cache lacks, and a file has all."""
    cached_so_far = is_cached.cumsum(0)
    host_rows = torch.arange(len(is_cached), device="cpu")
    if not is_in_place:
        host_rows -= cached_so_far
    return torch.where(is_cached, cached_so_far - 1, -1 - host_rows)


def _locked_copy(wanted: WantedRows, rows: Tensor, device: torch.device) -> PageLock | None:
    model = _with_rows_first(wanted, len(rows), torch.device("meta"))
    pages = None
    with suppress(OSError):  # The system has no such memory.
        pages = page_locks.new_pages(model.nbytes)
    if pages is None:
        return None
    copy = torch.frombuffer(pages, dtype=model.dtype).view(model.shape)
    _fill_rows_first(copy, wanted, rows)  # All cores fault its pages in, which the driver would do on one.
    return page_locks.lock(copy, device)


def _with_rows_first(wanted: WantedRows, count: int, device: torch.device) -> Tensor:
    """An empty tensor for so many rows."""
    value = wanted.graph.attributes[wanted.name].value
    return torch.empty((count, *value.movedim(wanted.dim, 0).shape[1:]), dtype=value.dtype, device=device)


def _fill_rows_first(out: Tensor, wanted: WantedRows, rows: Tensor) -> None:
    def piece_at(run: slice) -> Tensor:
        piece = wanted.graph.take_as_held(wanted.name, rows[run], devices.can_pin(out.device))
        return piece.movedim(wanted.dim, 0).contiguous()

    devices.fill_in_pieces(out, 0, piece_at, may_wait=not out.is_cpu)


def _uploaded(graph: Graph, name: str, rows: Tensor, device: torch.device, may_wait: bool = False) -> Tensor:
    """In pieces, so that the host needs no second copy."""
    _, value, dim = graph.attributes[name]
    out = torch.empty((*value.shape[:dim], len(rows), *value.shape[dim + 1 :]), dtype=value.dtype, device=device)
    is_pinned = devices.can_pin(device)
    devices.fill_in_pieces(out, dim, lambda run: graph.take_as_held(name, rows[run], is_pinned), may_wait)
    return out


def _most_used(wanted: WantedRows, count: int) -> Tensor:
    """A mask of so many nodes. `train_fraction` favours the training nodes, and drawn pairs those with many edges."""
    graph = wanted.graph
    uses = graph.adjacency.indptr[wanted.numbers.start : wanted.numbers.stop + 1].diff()
    if graph.node_mask("train_mask") is not None:
        uses += (graph.num_edges + 1) * graph.take("train_mask", wanted.rows)
    least = int(np.partition(uses.numpy(), -count)[-count])
    is_chosen = uses > least
    ties = (uses == least).nonzero()[:, 0]
    is_chosen[ties[: count - int(is_chosen.count_nonzero())]] = True
    return is_chosen
