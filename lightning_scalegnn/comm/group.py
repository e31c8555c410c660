"""Collectives over one set of ranks, on plain tensors and without gradients."""

import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import scalegnn_kernels as kernels
from lightning_scalegnn.comm import mailbox as shm
from lightning_scalegnn.comm.mailbox import Mailbox
from lightning_scalegnn.paging import Offloader, loaded
from lightning_scalegnn.utils.callsite import callsite
from lightning_scalegnn.utils.profiling import Phases

T = TypeVar("T")
Finish = Callable[[], Tensor]  # waits for a collective that was started, and returns its result
Parcels = dict[int, Tensor]  # by peer
Reduction = Literal["sum", "max", "min"]

# Up to these sizes one hop to every peer beats Gloo's ring, and its messages can carry a tag.
_DIRECT_RANKS, _DIRECT_BYTES = 32, 1 << 20
_NATIVE = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
_CALL_BYTES = 512

OUT_OF_STEP_ADVICE = (
    "Code that runs on some ranks only, such as under `if self.global_rank == 0`, must not reduce, mask or gather "
    "a batch's tensors, and neither must `logger.experiment`, which works on rank 0 alone: compute the value on "
    "every rank, with `.numpy()` for a whole tensor, then use it on one."
)


class CollectiveError(RuntimeError):
    """A collective could not finish: a rank failed, or the ranks fell out of step."""


@dataclass
class Ledger:
    """What this rank has communicated, over all its groups."""

    bytes_sent: Counter[str] = field(default_factory=Counter)
    calls: Counter[str] = field(default_factory=Counter)
    digest: int = 0  # of the collectives so far, in order; equal on ranks that are in step
    checked_by: "Group | None" = None  # if set, its ranks compare each collective's line before they run it
    phases: Phases = field(default_factory=Phases)
    explain: Callable[[], str | None] = lambda: None  # another rank's error, if one is known


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32 if dtype.is_floating_point else torch.int32)


def _after(wait: Callable[[], None], result: T) -> T:
    wait()
    return result


def _packed(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_contiguous() else kernels.empty(tensor.shape, tensor.dtype, tensor.device).copy_(tensor)


class Group:
    """Ranks that run collectives together. Every member calls each method, with no rows too.

    A group of one rank never communicates or copies.

    Args:
        members: Their global ranks, in this group's order.
        rank: This one's place among them.
    """

    def __init__(
        self, name: str, members: Sequence[int] = (0,), rank: int = 0, handle: Any = None, ledger: Ledger | None = None
    ) -> None:
        size = len(members)
        self.name, self.members, self.size, self.rank, self.handle = name, list(members), size, rank, handle
        self._in_handle: list[int] = np.argsort(members).argsort().tolist()  # torch numbers a group's ranks ascending.
        self.ledger = ledger or Ledger()
        self._is_gloo = handle is not None and dist.get_backend(handle) == "gloo"
        self._peers = [(rank + shift) % size for shift in range(1, size)]  # Each rank starts with another one.
        self._mailbox: Mailbox | None = None
        self.shares_memory = size == 1
        self.offloader: Offloader | None = None

    def use(self, mailbox: Mailbox) -> None:
        """Reach the members that are on this host through shared memory."""
        self._mailbox = mailbox
        self._is_near = [mailbox.reaches(member) for member in self.members]
        self.shares_memory = all(self._is_near[peer] for peer in self._peers)

    def start_exchange(self, sends: Sequence[Tensor], receives: Sequence[Tensor], what: str) -> Callable[[], None]:
        """Start to send `sends[r]` to each other rank r and to fill `receives[r]`. Returns the wait.

        The buffers in `receives` are contiguous; this rank's own entries are ignored.
        """
        return self._post(sends, receives, what, self._announce(what))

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
        if tensor.is_cpu and self.size <= _DIRECT_RANKS and tensor.nbytes * self.size <= _DIRECT_BYTES:
            parts = self._start_join([tensor.unsqueeze(0)] * self.size, [1] * self.size, "all-reduce")()
            return parts.sum(0, dtype=tensor.dtype) if op == "sum" else getattr(parts, f"a{op}")(0)
        total = tensor.to(sum_dtype(tensor.dtype), copy=True, memory_format=torch.contiguous_format)
        self.start_all_reduce(total, op)()
        return total.to(tensor.dtype)

    def start_all_reduce(self, tensor: Tensor, op: Reduction = "sum") -> Callable[[], None]:
        """Start to reduce a contiguous tensor in place. Returns the wait."""
        self._announce("all-reduce")
        self.ledger.bytes_sent[self.name] += 2 * tensor.nbytes * (self.size - 1) // self.size
        with self._explained("all-reduce"):
            work = dist.all_reduce(tensor, _NATIVE[op], self.handle, async_op=True)
        return lambda: self._wait([work], "all-reduce")

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        """Overwrite `tensor` with that of rank `source`."""
        if self.size > 1:
            self.start_broadcast(buffer := tensor.detach().contiguous(), source)()
            if not tensor.is_contiguous():
                tensor.detach().copy_(buffer)

    def start_broadcast(self, tensor: Tensor, source: int = 0) -> Callable[[], None]:
        """The same for a contiguous tensor. Returns the wait."""
        self._announce("broadcast")
        self.ledger.bytes_sent[self.name] += tensor.nbytes * (self.size - 1) * (self.rank == source)
        with self._explained("broadcast"):
            data = tensor.view(-1).view(torch.uint8)
            work = dist.broadcast(data, group=self.handle, group_src=self._in_handle[source], async_op=True)
        return lambda: self._wait([work], "broadcast")

    def broadcast_object(self, value: T, source: int = 0) -> T:
        if self.size == 1:
            return value
        self._announce("broadcast")
        box = [value]
        with self._explained("broadcast"):
            dist.broadcast_object_list(box, self.members[source], self.handle, torch.device("cpu"))
        return box[0]

    def all_gather_object(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            self._announce("all-gather")
            with self._explained("all-gather"):
                dist.all_gather_object(values, value, self.handle)
        return [values[place] for place in self._in_handle]

    def all_gather_int(self, value: int) -> list[int]:
        return self.all_gather(torch.tensor([value], device="cpu"), [1] * self.size).tolist()

    def all_reduce_ints(self, values: Sequence[int], op: Reduction = "sum") -> list[int]:
        """Host values stay on the host, so no device waits for them."""
        if self.size == 1:
            return list(values)
        return self.all_reduce(torch.tensor(values, dtype=torch.int64, device="cpu"), op).tolist()

    def agree(self, value: int | str) -> bool:
        """Whether every rank has this value. A text is compared by its checksum."""
        number = value if isinstance(value, int) else zlib.crc32(value.encode())
        highest, lowest = self.all_reduce_ints([number, -number], "max")
        return highest == -lowest

    def least_seconds(self, collective: Callable[[], object]) -> float:
        """What `collective` takes the slowest rank, at the better of two tries. The first opens the connections."""
        times = []
        for _ in range(2):
            self.all_reduce_ints([0])
            start = time.perf_counter_ns()
            collective()
            times.append(time.perf_counter_ns() - start)
        return min(self.all_reduce_ints(times, "max")) / 1e9

    def ask(self, rows: Tensor, bounds: Sequence[int]) -> tuple[list[int], list[int], Tensor]:
        """Name ascending `rows` to their owners, where rank r owns those from `bounds[r]` on.

        Returns how many this rank asks of each, how many each asks of this rank, and which of its own those are.
        """
        asked = torch.searchsorted(rows, rows.new_tensor(bounds)).diff().tolist()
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

    def _announce(self, what: str) -> int:
        """Record a collective, and return a tag that only the same call on another rank shares.

        Gloo matches messages by tag, so a rank that is out of step gets no data rather than the wrong data.
        """
        site = callsite()
        call = f"{what} over '{self.name}' at {site.portable}".encode()
        self.ledger.calls[self.name] += 1
        self.ledger.digest = zlib.crc32(call, self.ledger.digest)
        if self.ledger.checked_by is not None:
            self.ledger.checked_by._check_call(call)
        return zlib.crc32(call) >> 1 | 1

    def _check_call(self, call: bytes) -> None:
        calls = torch.zeros((self.size, _CALL_BYTES), dtype=torch.uint8, device="cpu")
        calls[self.rank, : len(call)] = torch.tensor(list(call), device="cpu")
        self._post([calls[self.rank]] * self.size, calls.unbind(), "roll call", tag=0)()
        ranks: dict[str, list[int]] = {}
        for rank, row in enumerate(calls.tolist()):
            ranks.setdefault(bytes(row).rstrip(b"\0").decode(), []).append(rank)
        if len(ranks) > 1:
            places = "; ".join(f"ranks {members} reached the {call}" for call, members in ranks.items())
            raise CollectiveError(f"The ranks fell out of step: {places}. {OUT_OF_STEP_ADVICE}")

    def _post(self, sends: Sequence[Tensor], receives: Sequence[Tensor], what: str, tag: int) -> Callable[[], None]:
        outgoing = {peer: sends[peer].detach() for peer in self._peers}
        incoming = {peer: receives[peer].detach() for peer in reversed(self._peers)}
        self.ledger.bytes_sent[self.name] += sum(tensor.nbytes for tensor in outgoing.values())
        if self._mailbox is not None:
            return self._post_nearby(self._mailbox, outgoing, incoming, what, tag)
        return self._send(outgoing, incoming, what, tag)

    def _post_nearby(
        self, mailbox: Mailbox, outgoing: Parcels, incoming: Parcels, what: str, tag: int
    ) -> Callable[[], None]:
        """A large tensor for a rank of this host is left in the mailbox, and its offset is sent instead."""
        left, awaited = (
            {peer: t for peer, t in parcels.items() if t.is_cpu and t.nbytes >= shm.MIN_BYTES and self._is_near[peer]}
            for parcels in (outgoing, incoming)
        )
        if not left and not awaited:
            mailbox.collect_receipts()  # Every step ends with a small collective, so none outlives its step.
            return self._send(outgoing, incoming, what, tag)
        with self.ledger.phases(f"axis {self.name}"):
            distinct = {tensor.data_ptr(): tensor for tensor in left.values()}  # An all-gather has one for all.
            offsets = {address: torch.tensor([mailbox.write(t)], device="cpu") for address, t in distinct.items()}
        notes = {peer: torch.empty(1, dtype=torch.long, device="cpu") for peer in awaited}
        wait = self._send(outgoing | {p: offsets[t.data_ptr()] for p, t in left.items()}, incoming | notes, what, tag)

        def finish() -> None:
            wait()
            with self.ledger.phases(f"axis {self.name}"):
                for peer, tensor in awaited.items():
                    mailbox.read(self.members[peer], int(notes[peer]), tensor)
            receipts = {peer: torch.empty(1, dtype=torch.long, device="cpu") for peer in left}
            mailbox.expect(self._send(notes, receipts, what, tag - 1), len(offsets))

        return finish

    def _send(self, outgoing: Parcels, incoming: Parcels, what: str, tag: int) -> Callable[[], None]:
        staged = {}
        if self._is_gloo:  # It cannot send from a CUDA device's memory.
            staged = {peer: torch.empty_like(t, device="cpu") for peer, t in incoming.items() if t.is_cuda}
            outgoing = {peer: tensor.cpu() if tensor.is_cuda else tensor for peer, tensor in outgoing.items()}
        operations = [
            dist.P2POp(direction, _packed(tensor), None, self.handle, tag, self._in_handle[peer])
            for direction, parcels in ((dist.irecv, incoming | staged), (dist.isend, outgoing))
            for peer, tensor in parcels.items()
            if tensor.numel()
        ]
        with self._explained(what):
            works = dist.batch_isend_irecv(operations) if operations else []

        def wait() -> None:
            self._wait(works, what)
            operations.clear()  # It kept the buffers alive until now.
            for peer, tensor in staged.items():
                incoming[peer].copy_(tensor)

        return wait

    def _wait(self, works: Sequence[Any], what: str) -> None:
        with self.ledger.phases("waiting"), self._explained(what):
            for work in works:
                work.wait()

    @contextmanager
    def _explained(self, what: str) -> Iterator[None]:
        try:
            with self.ledger.phases(f"axis {self.name}"):
                yield
        except RuntimeError as error:
            cause = self.ledger.explain() or (
                f"Another rank has stopped, a link is down, or the ranks fell out of step. {OUT_OF_STEP_ADVICE} "
                "`lightning_scalegnn.check` names such a line."
            )
            raise CollectiveError(f"The {what} over '{self.name}' at {callsite()} did not finish. {cause}") from error
