"""Collectives over one set of ranks, on plain tensors and without gradients."""

import time
import zlib
from collections.abc import Callable, Sequence
from typing import Literal, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import scalegnn_kernels as kernels
from lightning_scalegnn.comm.channel import Channel, Wait, as_bytes
from lightning_scalegnn.paging import Offloader, loaded

T = TypeVar("T")
Finish = Callable[[], Tensor]  # waits for a collective that was started, and returns its result
Reduction = Literal["sum", "max", "min"]

_SMALL_BYTES = 1 << 20  # Up to this size, all ranks' terms are gathered along a tree, whose messages can carry a tag.
_NATIVE = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32 if dtype.is_floating_point else torch.int32)


def _after(wait: Wait, result: T) -> T:
    wait()
    return result


class Group(Channel):
    """Ranks that run collectives together. A group of one rank never communicates or copies."""

    offloader: Offloader | None = None

    def start_all_to_all(self, rows: Tensor, send_counts: Sequence[int], receive_counts: Sequence[int]) -> Finish:
        """Deal out consecutive runs of `rows`, one to each rank, and join those that arrive."""
        return self._start_join(rows.split(list(send_counts)), receive_counts, "all-to-all")

    def start_all_gather(self, rows: Tensor, counts: Sequence[int]) -> Finish:
        """Every rank's rows, in rank order."""
        joined = kernels.empty((sum(counts), *rows.shape[1:]), rows.dtype, rows.device)
        receives = joined.split(list(counts))
        own = receives[self.rank].copy_(rows.detach())  # Sending from here packs a slice of columns only once.
        wait = self.start_exchange([own] * self.size, receives, "all-gather")
        return lambda: _after(wait, joined)

    def start_reduce_scatter(self, rows: Tensor, counts: Sequence[int], dtype: torch.dtype) -> Finish:
        """The sum over ranks of this rank's run of `rows`. It is rounded once, to `dtype`, not at each hop."""
        sends = rows.split(list(counts))
        own = sends[self.rank]
        parts = [own if r == self.rank else kernels.empty(own.shape, own.dtype, own.device) for r in range(self.size)]
        wait = self.start_exchange(sends, parts, "reduce-scatter")

        def finish() -> Tensor:
            wait()
            total = parts.pop(self.rank - 1).to(sum_dtype(dtype))  # A received buffer, so it may be overwritten.
            for part in parts:
                total += part
            return total.to(dtype)

        return finish

    def start_rows_to_columns(self, rows: Tensor, counts: Sequence[int], widths: Sequence[int]) -> Finish:
        """From this rank's whole rows to its slice of the columns of every rank's rows."""
        return self._start_join(rows.split(list(widths), 1), counts, "all-to-all")

    def start_columns_to_rows(self, columns: Tensor, counts: Sequence[int], widths: Sequence[int]) -> Finish:
        """The inverse of `start_rows_to_columns`."""
        sends, like = columns.split(list(counts)), (columns.dtype, columns.device)
        size = counts[self.rank]
        slices = [sends[r] if r == self.rank else kernels.empty((size, widths[r]), *like) for r in range(self.size)]
        wait = self.start_exchange(sends, slices, "all-to-all")
        return lambda: torch.cat(_after(wait, slices), 1, out=kernels.empty((size, sum(widths)), *like))

    def all_to_all(self, rows: Tensor, send_counts: Sequence[int], receive_counts: Sequence[int]) -> Tensor:
        return rows if self.size == 1 else self.start_all_to_all(rows, send_counts, receive_counts)()

    def all_gather(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        return loaded(rows) if self.size == 1 else self.start_all_gather(loaded(rows), counts)()

    def reduce_scatter(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        return rows if self.size == 1 else self.start_reduce_scatter(loaded(rows), counts, rows.dtype)()

    def all_reduce(self, tensor: Tensor, op: Reduction = "sum") -> Tensor:
        """A new tensor, with the same bits on every rank."""
        tensor = loaded(tensor)
        if self.size == 1:
            return tensor
        if tensor.is_cpu and tensor.nbytes * self.size <= _SMALL_BYTES:
            parts = self._gather_small(tensor, "all-reduce")
            return parts.sum(0, dtype=tensor.dtype) if op == "sum" else getattr(parts, f"a{op}")(0)
        total = tensor.to(sum_dtype(tensor.dtype), copy=True, memory_format=torch.contiguous_format)
        self.start_all_reduce(total, op)()
        return total.to(tensor.dtype)

    def start_all_reduce(self, tensor: Tensor, op: Reduction = "sum") -> Wait:
        """Start to reduce a contiguous tensor in place. Returns the wait."""
        self._announce("all-reduce", is_tagged=False)
        self.ledger.bytes_sent[self.name] += 2 * tensor.nbytes * (self.size - 1) // self.size
        work = self._attempt("all-reduce", dist.all_reduce, tensor, _NATIVE[op], self.handle, async_op=True)
        return lambda: self._wait([work], "all-reduce")

    def barrier(self) -> None:
        if self.size > 1:
            self._announce("barrier", is_tagged=False)
            self._await("barrier", dist.all_reduce, torch.zeros(1, device="cpu"), _NATIVE["sum"], self.handle)

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        """Overwrite `tensor` with that of rank `source`."""
        if self.size > 1:
            self.start_broadcast(buffer := tensor.detach().contiguous(), source)()
            if not tensor.is_contiguous():
                tensor.detach().copy_(buffer)

    def start_broadcast(self, tensor: Tensor, source: int = 0) -> Wait:
        """The same for a contiguous tensor. Returns the wait."""
        self._announce("broadcast", is_tagged=False)
        self.ledger.bytes_sent[self.name] += tensor.nbytes * (self.size - 1) * (self.rank == source)
        options = {"group": self.handle, "group_src": self._in_handle[source], "async_op": True}
        work = self._attempt("broadcast", dist.broadcast, as_bytes(tensor), **options)
        return lambda: self._wait([work], "broadcast")

    def broadcast_object(self, value: T, source: int = 0) -> T:
        if self.size == 1:
            return value
        self._announce("broadcast", is_tagged=False)
        box = [value]
        host = torch.device("cpu")
        self._await("broadcast", dist.broadcast_object_list, box, self.members[source], self.handle, host)
        return box[0]

    def all_gather_object(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            self._announce("all-gather", is_tagged=False)
            self._await("all-gather", dist.all_gather_object, values, value, self.handle)
        return [values[place] for place in self._in_handle]

    def all_gather_int(self, value: int) -> list[int]:
        return [int(value)] if self.size == 1 else self.all_gather_ints([value])[:, 0].tolist()

    def all_gather_ints(self, values: Sequence[int] | np.ndarray) -> np.ndarray:
        """`[ranks, len(values)]`, in int64 unless `values` is an array. No device takes part, or waits."""
        own = values if isinstance(values, np.ndarray) else np.array(values, np.int64)
        return own[None] if self.size == 1 else self._gather_small(torch.from_numpy(own), "all-gather").numpy()

    def all_reduce_ints(self, values: Sequence[int], op: Reduction = "sum") -> list[int]:
        return list(values) if self.size == 1 else getattr(self.all_gather_ints(values), op)(0).tolist()

    def agree(self, value: int | str) -> bool:
        """Whether every rank has this value. A text is compared by its checksum."""
        number = value if isinstance(value, int) else zlib.crc32(value.encode())
        return len(set(self.all_gather_int(number))) == 1

    def least_seconds(self, collective: Callable[[], object]) -> float:
        """What `collective` takes the slowest rank, at the better of two tries. The first opens the connections."""
        times = []
        for _ in range(2):
            self.all_reduce_ints([0])
            start = time.perf_counter_ns()
            collective()
            times.append(time.perf_counter_ns() - start)
        return min(self.all_reduce_ints(times, "max")) / 1e9

    def ask(
        self, rows: Tensor, bounds: Sequence[int], asked: list[int] | None = None
    ) -> tuple[list[int], list[int], Tensor]:
        """Name ascending `rows` to their owners, where rank r owns those from `bounds[r]` on.

        Returns how many this rank asks of each, how many each asks of this rank, and which of its own those are. If
        the first of these is given, the host need not wait for a device.
        """
        asked = asked or torch.searchsorted(rows, rows.new_tensor(bounds)).diff().tolist()
        served = self.transpose_counts(asked)
        return asked, served, self.all_to_all(rows, asked, served) - bounds[self.rank]

    def transpose_counts(self, send_counts: Sequence[int]) -> list[int]:
        """How many rows each rank will send here, given how many this one sends to each."""
        ones = [1] * self.size
        return self.all_to_all(torch.tensor(send_counts, device="cpu"), ones, ones).tolist()

    def _start_join(self, sends: Sequence[Tensor], counts: Sequence[int], what: str) -> Finish:
        own = sends[self.rank].detach()
        joined = kernels.empty((sum(counts), *own.shape[1:]), own.dtype, own.device)
        receives = joined.split(list(counts))
        wait = self.start_exchange(sends, receives, what)
        receives[self.rank].copy_(own)
        return lambda: _after(wait, joined)

    def _gather_small(self, tensor: Tensor, what: str) -> Tensor:
        """All ranks' host tensors of one shape, stacked. Each round doubles what a rank has (Bruck's algorithm)."""
        tag, size, rank = self._announce(what), self.size, self.rank
        held = torch.empty((size, *tensor.shape), dtype=tensor.dtype, device="cpu")
        held[0], count = tensor.detach(), 1
        while count < size:
            new = min(count, size - count)
            outgoing, incoming = {(rank - count) % size: held[:new]}, {(rank + count) % size: held[count : count + new]}
            self._post_to(outgoing, incoming, what, tag)()
            count += new
        return held.roll(rank, 0) if rank else held
