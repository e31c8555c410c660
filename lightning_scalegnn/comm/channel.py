"""Messages between the members of a group: each is recorded, tagged with the user's line, and explained if it fails."""

import zlib
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import scalegnn_kernels as kernels
from lightning_scalegnn.comm import mailbox as shm
from lightning_scalegnn.comm.journal import JOURNAL, Journal, Stream
from lightning_scalegnn.comm.ledger import OUT_OF_STEP_ADVICE, CollectiveError, Ledger
from lightning_scalegnn.comm.mailbox import Mailbox
from lightning_scalegnn.comm.process_groups import backend_of
from lightning_scalegnn.utils.callsite import Callsite, callsite
from lightning_scalegnn.utils.profiling import unrecorded

Parcels = dict[int, Tensor]  # by peer
Wait = Callable[[], None]

_CALL_BYTES = 512
_FROM_ANY_LINE = ("barrier", "broadcast")  # Code often calls these in both branches of `if rank == 0`.


def packed(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_contiguous() else kernels.empty(tensor.shape, tensor.dtype, tensor.device).copy_(tensor)


def as_bytes(tensor: Tensor) -> Tensor:
    """Of a contiguous tensor. NCCL refuses some dtypes, such as int16."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


@lru_cache(4096)
def _described(what: str, group: str, site: Callsite) -> tuple[bytes, int]:
    place = "" if what in _FROM_ANY_LINE else f" at {site.portable}"
    call = f"{what} over '{group}'{place}".encode()
    return call, zlib.crc32(call) >> 1 | 1


class Channel:
    """Every member makes each call, with no rows too.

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
        self._phase = f"axis {name}"
        self._stream = Stream(getattr(handle, "group_name", ""), name)
        # A background thread's group is not in the process's journal.
        self._journal = JOURNAL if self._stream.group in JOURNAL.groups else Journal()
        # Gloo cannot send from a CUDA device's memory.
        self._stages_cuda = handle is not None and backend_of(handle, "cuda") == "gloo"
        self._peers = [(rank + shift) % size for shift in range(1, size)]  # Each rank starts with another one.
        self._mailbox: Mailbox | None = None
        self.shares_memory = size == 1

    def use(self, mailbox: Mailbox) -> None:
        """Reach the members that are on this host through shared memory."""
        self._mailbox = mailbox
        self._is_near = [mailbox.reaches(member) for member in self.members]
        self.shares_memory = all(self._is_near[peer] for peer in self._peers)

    def start_exchange(self, sends: Sequence[Tensor], receives: Sequence[Tensor], what: str) -> Wait:
        """Start to send `sends[r]` to each other rank r and to fill `receives[r]`. Returns the wait.

        The buffers in `receives` are contiguous; this rank's own entries are ignored.
        """
        return self._post(sends, receives, what, self._announce(what))

    def check_call(self, call: bytes) -> None:
        calls = torch.zeros((self.size, _CALL_BYTES), dtype=torch.uint8, device="cpu")
        calls[self.rank, : len(call)] = torch.tensor(list(call), device="cpu")
        self._post([calls[self.rank]] * self.size, calls.unbind(), "roll call", tag=0)()
        ranks: dict[str, list[int]] = {}
        for rank, row in enumerate(calls.tolist()):
            ranks.setdefault(bytes(row).rstrip(b"\0").decode(), []).append(rank)
        if len(ranks) > 1:
            places = "; ".join(f"ranks {members} reached the {call}" for call, members in ranks.items())
            raise CollectiveError(f"The ranks fell out of step: {places}. {OUT_OF_STEP_ADVICE}")

    def _announce(self, what: str, is_tagged: bool = True) -> int:
        """Record a collective, and return a tag that only the same call on another rank shares.

        Gloo matches messages by tag, so a rank that is out of step gets no data rather than the wrong data.
        Its own collectives take no tag.
        """
        ledger, site = self.ledger, callsite()
        call, tag = _described(what, self.name, site)
        self._journal.enter(self._stream, what, site, is_tagged)
        ledger.calls[self.name] += 1
        if ledger.is_in_step:
            ledger.digest = zlib.crc32(call, ledger.digest)
            # torch switches forward-mode gradients off inside an `autograd.Function`, whose backward is an adjoint.
            if ledger.replica is not None and not torch._C._is_fwd_grad_enabled():
                ledger.links_replicas |= not ledger.replica.issuperset(self.members)
        if ledger.check_call is not None:
            ledger.check_call(call)
        return tag

    def _post(self, sends: Sequence[Tensor], receives: Sequence[Tensor], what: str, tag: int) -> Wait:
        outgoing = {peer: sends[peer].detach() for peer in self._peers}
        return self._post_to(outgoing, {peer: receives[peer].detach() for peer in reversed(self._peers)}, what, tag)

    def _post_to(self, outgoing: Parcels, incoming: Parcels, what: str, tag: int) -> Wait:
        self.ledger.bytes_sent[self.name] += sum([tensor.nbytes for tensor in outgoing.values()])
        if self._mailbox is not None:
            return self._post_nearby(self._mailbox, outgoing, incoming, what, tag)
        return self._send(outgoing, incoming, what, tag)

    def _post_nearby(self, mailbox: Mailbox, outgoing: Parcels, incoming: Parcels, what: str, tag: int) -> Wait:
        """A large tensor for a rank of this host is left in the mailbox, and its offset is sent instead."""
        left, awaited = (
            {peer: t for peer, t in parcels.items() if t.is_cpu and t.nbytes >= shm.MIN_BYTES and self._is_near[peer]}
            for parcels in (outgoing, incoming)
        )
        if not left and not awaited:
            mailbox.collect_receipts()  # Every step ends with a small collective, so none outlives its step.
            return self._send(outgoing, incoming, what, tag)
        with self.ledger.phases(self._phase):
            distinct = {tensor.data_ptr(): tensor for tensor in left.values()}  # An all-gather has one for all.
            offsets = {address: torch.tensor([mailbox.write(t)], device="cpu") for address, t in distinct.items()}
        notes = {peer: torch.empty(1, dtype=torch.long, device="cpu") for peer in awaited}
        wait = self._send(outgoing | {p: offsets[t.data_ptr()] for p, t in left.items()}, incoming | notes, what, tag)

        def finish() -> None:
            wait()
            with self.ledger.phases(self._phase):
                for peer, tensor in awaited.items():
                    mailbox.read(self.members[peer], int(notes[peer]), tensor)
            receipts = {peer: torch.empty(1, dtype=torch.long, device="cpu") for peer in left}
            mailbox.expect(self._send(notes, receipts, what, tag - 1), len(offsets))

        return finish

    def _send(self, outgoing: Parcels, incoming: Parcels, what: str, tag: int) -> Wait:
        staged = {}
        if self._stages_cuda:
            staged = {peer: torch.empty_like(t, device="cpu") for peer, t in incoming.items() if t.is_cuda}
            outgoing = {peer: tensor.cpu() if tensor.is_cuda else tensor for peer, tensor in outgoing.items()}
        receives, sends = (
            [(packed(tensor), self._in_handle[peer]) for peer, tensor in parcels.items() if tensor.numel()]
            for parcels in (incoming | staged, outgoing)
        )
        works = self._attempt(what, self._start_messages, receives, sends, tag)

        def wait() -> None:
            self._wait(works, what)
            receives.clear()  # These kept the buffers alive until now.
            sends.clear()
            for peer, tensor in staged.items():
                incoming[peer].copy_(tensor)

        return wait

    def _start_messages(self, receives: list[tuple[Tensor, int]], sends: list[tuple[Tensor, int]], tag: int) -> Any:
        handle = self.handle
        if all(tensor.is_cpu for tensor, _ in (receives or sends)[:1]):
            with unrecorded():
                works = [handle.recv([tensor], peer, tag) for tensor, peer in receives]
                return works + [handle.send([tensor], peer, tag) for tensor, peer in sends]
        operations = [
            dist.P2POp(direction, as_bytes(tensor), None, handle, tag, peer)
            for direction, parcels in ((dist.irecv, receives), (dist.isend, sends))
            for tensor, peer in parcels
        ]
        return dist.batch_isend_irecv(operations)  # NCCL would run single sends one after the other, and deadlock.

    def _wait(self, works: Sequence[Any], what: str) -> None:
        with self.ledger.phases("waiting"):
            self._await(what, lambda: [work.wait() for work in works])

    def _await(self, what: str, call: Callable[..., Any], *args: object) -> None:
        """Make a call that blocks until the other members have joined."""
        journal = self._journal
        journal.wait_for(self._stream)
        journal.is_waiting = True
        try:
            self._attempt(what, call, *args)
        finally:
            journal.is_waiting = False

    def _attempt(self, what: str, call: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        try:
            with self.ledger.phases(self._phase):
                return call(*args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            cause = JOURNAL.verdict or self.ledger.explain() or "Another rank has stopped, or a link is down."
            raise CollectiveError(f"The {what} over '{self.name}' at {callsite()} did not finish. {cause}") from error
