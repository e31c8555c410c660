"""Where a rank's node and edge data lives under a budget, and how it reaches the device.

Everything here takes and returns plain tensors. The two forms differ only in what their slow memory is.
"""

import math
import mmap
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TypeVar

import torch
from torch import Tensor
from tqdm.auto import tqdm

import scalegnn_kernels as kernels
from lightning_scalegnn.paging import scratch
from lightning_scalegnn.paging.pinned import PinnedBuffers
from lightning_scalegnn.utils.device import can_pin, default_stream, on_stream
from lightning_scalegnn.utils.heap import Heap
from lightning_scalegnn.utils.prefetch import one_ahead
from scalegnn_kernels.buffers import entries_from, idle_bytes

S = TypeVar("S")
T = TypeVar("T")
Rows = slice | Tensor  # a run of rows, or a list of them on the host
Combine = Callable[[Tensor, Tensor, Tensor], object]  # writes values into rows of a tensor

# Shares of the budget. A product holds its targets' sums and two pieces of sources. Row-wise work holds two chunks,
# and temporaries of a few times their size.
TARGETS, PIECE, _CHUNK, _WORK = 0.42, 0.12, 0.12, 0.85
_HOLES = 0.15
_LEAST_HOLES = 8 << 20  # bytes
_LEAST_WINDOW = 2 << 20  # bytes
_LARGEST_FILE_CHUNK = 64 << 20  # Beyond the processor's cache, larger chunks are slower.
_WORK_TENSORS = 5  # No operation needs more room than this many copies of the largest tensor.
_ROW_COPIES = 32  # A chunk's share must hold about three rows: a result and two operands.
_QUIET_SECONDS, _SWEEP_SECONDS = 5, 0.001


def least_budget(row_bytes: int) -> int:
    return _ROW_COPIES * row_bytes


def _key(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


class Offloader(ABC):
    """A tensor stays in fast memory if it leaves room to work; that is each rank's own affair.

    Attributes:
        moved: For reports and tests: the `bytes` that visited fast memory, and the `source rows` that products fetched.
    """

    def __init__(self, budget: int, device: torch.device) -> None:
        self.budget, self.device, self.shows_progress = budget, device, False
        self.moved: Counter[str] = Counter()
        self.warned_of: set[str] = set()
        self._resident: dict[int, int] = {}  # bytes, by storage
        self._largest = 0

    @staticmethod
    def of(budget: int, device: torch.device, folder: str) -> "Offloader":
        return FileOffloader(budget, folder) if device.type == "cpu" else HostOffloader(budget, device)

    @property
    def largest_chunk(self) -> float:
        return math.inf

    @property
    def chunk_bytes(self) -> int:
        return int(min(_CHUNK * self.budget, self.largest_chunk))

    def has_room(self, nbytes: int) -> bool:
        return nbytes <= self._room(max(self._largest, nbytes))

    def is_cached_in(self, memory: float) -> bool:
        """Whether slow memory is nearly as fast as fast memory, on a rank that has so many bytes."""
        return False

    def _room(self, largest: int) -> float:
        return self.budget - sum(self._resident.copy().values()) - min(_WORK * self.budget, _WORK_TENSORS * largest)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        nbytes = math.prod(shape) * dtype.itemsize
        self._largest = max(self._largest, nbytes)
        if nbytes and not self.has_room(nbytes):
            return self._slow_empty(shape, dtype)
        return self._counted(kernels.empty(shape, dtype, self.device))

    def keep(self, tensor: Tensor) -> Tensor:
        """`tensor` if it may stay where it is, or else a copy in slow memory."""
        nbytes = tensor.untyped_storage().nbytes()
        if self.is_slow(tensor) or _key(tensor) in self._resident or tensor.numel() == 0:
            return tensor
        self._largest = max(self._largest, nbytes)
        if self.has_room(nbytes) or nbytes < tensor.nbytes:  # A copy of an expanded view would be larger.
            return self._counted(tensor)
        copy = self._slow_empty(tensor.shape, tensor.dtype)
        self.store(copy, tensor)
        self.flush(copy)
        return copy

    def joined(self, runs: Iterable[Sequence[Tensor]], dims: Sequence[int]) -> list[Tensor]:
        """Several host tensors, each joined along its dim from runs that are made one at a time."""
        outs = []
        with self._sweeping():
            stowed = [[self.stow(part) for part in run] for run in runs]
            for parts, dim in zip(zip(*stowed, strict=True), dims, strict=True):
                shape = [*parts[0].shape[:dim], sum(part.size(dim) for part in parts), *parts[0].shape[dim + 1 :]]
                outs.append(parts[0] if len(parts) == 1 else self.host_empty(shape, parts[0].dtype))
                for part, place in zip(parts, outs[-1].split([part.size(dim) for part in parts], dim), strict=True):
                    self.release(place.copy_(part), part)
        return outs

    def gather(self, tensor: Tensor, rows: Rows) -> Tensor:
        """`tensor[rows]`, in fast memory."""
        if isinstance(rows, slice):
            return self.load(tensor[rows])
        if not self.is_slow(tensor):
            return tensor.index_select(0, rows.to(tensor.device))
        out = self._staging((len(rows), *tensor.shape[1:]), tensor.dtype)
        for which in self._windows(tensor, rows):
            if isinstance(which, slice):
                torch.index_select(tensor, 0, rows[which], out=out[which])
            else:
                out.index_copy_(0, which, tensor.index_select(0, rows[which]))
        if out.device == self.device:  # Otherwise `load` counts it.
            self.moved["bytes"] += out.nbytes
        return self.load(out)

    def update(self, tensor: Tensor, rows: Tensor, values: Tensor, combine: Combine) -> None:
        """Call `combine(tensor, rows, values)`, such as an `index_add_`, where `tensor` lives."""
        rows, values = rows.to(tensor.device), values.to(tensor.device)
        for which in self._windows(tensor, rows) if self.is_slow(tensor) else [slice(None)]:
            combine(tensor, rows[which], values[which])

    def put(self, tensor: Tensor, rows: Rows, values: Tensor, add: bool = False) -> None:
        """`tensor[rows] = values`, or `+=`."""
        if not isinstance(rows, slice):
            write: Callable[..., Tensor] = Tensor.index_add_ if add else Tensor.index_copy_
            self.update(tensor, rows.long(), values.to(tensor.dtype), lambda out, at, new: write(out, 0, at, new))
            return
        step = max(1, self.chunk_bytes // max(1, values[:1].nbytes))
        for place, new in zip(tensor[rows].split(step), values.split(step), strict=True):
            self.store(place, self.load(place).add_(new) if add else new)
            self.release(place)

    def visits(self, what: str, items: Sequence[S], load: Callable[[S], T], ahead: bool = True) -> Iterator[T]:
        """`load` of each item. A thread loads the next while the caller works on this one."""
        start = time.monotonic()
        loads = one_ahead(map(self._aside(load), items), what) if ahead and len(items) > 1 else map(load, items)
        with ExitStack() as stack:
            bar = None
            for done, visit in enumerate(loads):
                if self.shows_progress and bar is None and time.monotonic() - start > _QUIET_SECONDS:
                    bar = tqdm(desc=what, total=len(items), initial=done, unit="chunk", leave=False)
                    stack.enter_context(bar)
                yield visit
                if bar is not None:
                    bar.update()

    @contextmanager
    def streaming(self) -> Iterator[None]:
        """Around passes over whole edge arrays on the host, which are not cut into chunks."""
        with entries_from(self.host_empty), self._sweeping():
            yield

    def make_room(self) -> None:
        """Before work whose buffers have other sizes than those that lie idle. New ones cost page faults."""
        work_fills_budget = _WORK_TENSORS * self._largest > _WORK * self.budget
        if work_fills_budget or idle_bytes() > self._room(self._largest):
            self._give_back()

    def _give_back(self) -> None:
        kernels.release_buffers()

    def stow(self, tensor: Tensor) -> Tensor:
        """`keep`, for a tensor that stays on the host."""
        return self.keep(tensor)

    def host_empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self.empty(shape, dtype)

    def flush(self, *tensors: Tensor | None) -> None:
        """At the end of an operation: `release`, and wait for the writes."""
        self.release(*tensors)

    @abstractmethod
    def release(self, *tensors: Tensor | None) -> None:
        """What was loaded of these, or stored in them, may leave fast memory."""

    @abstractmethod
    def is_slow(self, tensor: Tensor) -> bool: ...

    @abstractmethod
    def load(self, view: Tensor) -> Tensor:
        """Its values in fast memory, until `release`. It may be the view itself."""

    @abstractmethod
    def store(self, view: Tensor, values: Tensor) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _slow_empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor: ...

    def _windows(self, tensor: Tensor, rows: Tensor) -> Iterator[Rows]:
        """The parts of `rows` that may be touched at once."""
        yield slice(None)

    def _aside(self, load: Callable[[S], T]) -> Callable[[S], T]:
        return load

    def _sweeping(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _staging(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return kernels.empty(shape, dtype, "cpu")

    def _counted(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        self._resident[storage._cdata] = storage.nbytes()
        weakref.finalize(storage, self._resident.pop, storage._cdata, None).atexit = False
        return tensor


class FileOffloader(Offloader):
    """For a CPU. A chunk visits memory by being mapped, so nothing is copied, and the system writes behind."""

    @property
    def largest_chunk(self) -> float:
        return _LARGEST_FILE_CHUNK

    def __init__(self, budget: int, folder: str) -> None:
        super().__init__(budget, torch.device("cpu"))
        self._scratch, self._is_sweeping = scratch.Scratch(folder), False
        self._in_files: set[int] = set()
        self._heap = Heap()

    def is_slow(self, tensor: Tensor) -> bool:
        return _key(tensor) in self._in_files

    def is_cached_in(self, memory: float) -> bool:
        """The system keeps the files' pages while it has room. Without a known limit, it may have none."""
        return 2 * (self.budget + sum(file.touched for file in self._scratch.files())) <= memory < math.inf

    def load(self, view: Tensor) -> Tensor:
        if self.is_slow(view) and view.numel():
            self.moved["bytes"] += view.nbytes
            if view.is_contiguous() and threading.current_thread() is not threading.main_thread():
                view.view(-1)[:: 16 * mmap.PAGESIZE // view.itemsize].clone()  # The wait for the disk is here.
        return view

    def store(self, view: Tensor, values: Tensor) -> None:
        if values is not view:
            view.copy_(values)

    def release(self, *tensors: Tensor | None) -> None:
        for tensor in tensors:
            if tensor is not None and self.is_slow(tensor):
                storage = tensor.untyped_storage()
                scratch.unmap(storage.data_ptr(), storage.nbytes())
        self._heap.trim_if_grown(max(_HOLES * self.budget, _LEAST_HOLES))

    def _give_back(self) -> None:
        super()._give_back()
        self._heap.trim()

    def close(self) -> None:
        self._scratch.close()

    @contextmanager
    def _sweeping(self) -> Iterator[None]:
        """A thread unmaps the pages behind the pass."""
        if self._is_sweeping:
            yield
            return
        over = threading.Event()

        def sweep() -> None:
            is_over = False
            while not is_over:
                is_over = over.wait(_SWEEP_SECONDS)
                for file in self._scratch.files():
                    file.unmap()

        sweeper, self._is_sweeping = threading.Thread(target=sweep, name="scalegnn-sweeper", daemon=True), True
        sweeper.start()
        try:
            yield
        finally:
            over.set()
            sweeper.join()
            self._is_sweeping = False

    def _slow_empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        tensor = self._scratch.empty(shape, dtype)
        self._in_files.add(_key(tensor))
        weakref.finalize(tensor.untyped_storage(), self._in_files.discard, _key(tensor)).atexit = False
        return tensor

    def _windows(self, tensor: Tensor, rows: Tensor) -> Iterator[Rows]:
        if len(rows) == 0:
            return
        # Pages are mapped in runs of megabytes, so a narrower window would save nothing.
        window = max(self.chunk_bytes, _LEAST_WINDOW) // max(1, tensor.stride(0) * tensor.itemsize) + 1
        ordered, order = (rows, None) if bool((rows[1:] >= rows[:-1]).all()) else rows.sort(stable=True)
        start = 0
        while start < len(rows):
            end = int(torch.searchsorted(ordered, min(int(ordered[start]) + window - 1, int(ordered[-1])), right=True))
            yield slice(start, end) if order is None else order[start:end]
            self.release(tensor)
            start = end


class HostOffloader(Offloader):
    """For a GPU. Chunks come from pinned memory on one stream and return on another."""

    def __init__(self, budget: int, device: torch.device) -> None:
        super().__init__(budget, device)
        self._incoming, self._outgoing = torch.Stream(device), torch.Stream(device)
        self._default = default_stream(device)
        self._buffers = PinnedBuffers(device)

    def is_slow(self, tensor: Tensor) -> bool:
        return tensor.is_cpu

    def load(self, view: Tensor) -> Tensor:
        copy = view.to(self.device, non_blocking=True)
        if copy is not view:
            self.moved["bytes"] += view.nbytes
            copy.record_stream(self._default)
        return copy

    def store(self, view: Tensor, values: Tensor) -> None:
        if not self.is_slow(view) or values.is_cpu:
            self._before_host_writes(view)
            view.copy_(values)
            return
        self._outgoing.synchronize()  # So at most one result waits to leave.
        self._outgoing.wait_stream(torch.accelerator.current_stream(self.device))
        with on_stream(self._outgoing):
            view.copy_(values, non_blocking=True)
        values.record_stream(self._outgoing)

    def put(self, tensor: Tensor, rows: Rows, values: Tensor, add: bool = False) -> None:
        if add:  # An earlier sum for these rows may still be on its way.
            self._outgoing.synchronize()
        super().put(tensor, rows, values, add)

    def update(self, tensor: Tensor, rows: Tensor, values: Tensor, combine: Combine) -> None:
        self._before_host_writes(tensor)
        super().update(tensor, rows, values, combine)

    def _before_host_writes(self, tensor: Tensor) -> None:
        """A copy from it may still be queued, or one to it."""
        if self.is_slow(tensor):
            torch.accelerator.current_stream(self.device).synchronize()
            self._outgoing.synchronize()

    def _staging(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """From torch, which reuses a block without waiting for the device."""
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=can_pin(self.device))

    def release(self, *tensors: Tensor | None) -> None:
        """A copy on the device ends with its last reference."""

    def flush(self, *tensors: Tensor | None) -> None:
        self._outgoing.synchronize()

    def close(self) -> None:
        self.flush()
        self._buffers.close()

    def stow(self, tensor: Tensor) -> Tensor:
        return self._buffers.pinned(tensor)

    def host_empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self._slow_empty(shape, dtype)

    def _slow_empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self._buffers.empty(shape, dtype)

    def _aside(self, load: Callable[[S], T]) -> Callable[[S], T]:
        computing = torch.accelerator.current_stream(self.device)

        def load_aside(item: S) -> T:
            computing.synchronize()  # The chunk before the current one is then done, so two are on the device.
            with on_stream(self._incoming):
                visit = load(item)
            self._incoming.synchronize()
            return visit

        return load_aside
