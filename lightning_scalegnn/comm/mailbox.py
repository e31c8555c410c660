"""Large messages between CPU ranks of one host go through shared memory: Gloo's loopback costs far more than a copy.

Each rank writes to an anonymous file of its own, which its neighbours read. The file has no name, so it is private to
the user and gone when the processes end. Only a message's offset travels over the process group.
"""

import mmap
import os
import secrets
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

MIN_BYTES = 1 << 18  # Below this, the extra round of acknowledgements costs more than it saves.
_ALIGNMENT = 64


class Address(NamedTuple):
    host: str
    path: str
    token: bytes  # The file starts with it, which shows that `path` means the same file to a neighbour.


class Mailbox:
    """Raises `OSError` or `AttributeError` on a system that has no such files."""

    def __init__(self, host: str) -> None:
        self._own = os.memfd_create("scalegnn")
        self._files = {-1: self._own}  # by global rank, and this rank's own
        weakref.finalize(self, _close_all, self._files)
        self.address = Address(host, f"/proc/{os.getpid()}/fd/{self._own}", secrets.token_bytes(_ALIGNMENT))
        os.write(self._own, self.address.token)
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._end, self._unread = _ALIGNMENT, 0
        self._receipts: list[tuple[Callable[[], None], int]] = []

    def connect(self, addresses: list[Address | None]) -> bool:
        """Open the files of this host's other ranks. Returns whether all of them could be."""
        for rank, address in enumerate(addresses):
            if address is not None and address != self.address and address.host == self.address.host:
                try:
                    self._files[rank] = os.open(address.path, os.O_RDONLY)
                    if os.pread(self._files[rank], _ALIGNMENT, 0) != address.token:
                        return False
                except OSError:
                    return False
        return True

    def reaches(self, rank: int) -> bool:
        return rank in self._files

    def write(self, tensor: Tensor) -> int:
        """Returns the offset. The space is in use until `expect` has been given its readers' receipts."""
        self.collect_receipts()
        offset = self._end
        self._end += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        self._unread += 1
        if self._end > len(self._memory):
            os.ftruncate(self._own, 2 * self._end)  # Pages cost nothing until they are written.
            self._memory = torch.frombuffer(mmap.mmap(self._own, 0), dtype=torch.uint8)
        self._memory[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
        return offset

    def read(self, rank: int, offset: int, tensor: Tensor) -> None:
        rest = tensor.view(-1).view(torch.uint8).numpy().data
        while rest:
            count = os.preadv(self._files[rank], [rest], offset)
            if count == 0:
                raise RuntimeError(f"The message from rank {rank} is shorter than expected.")
            rest, offset = rest[count:], offset + count

    def expect(self, receipts: Callable[[], None], messages: int) -> None:
        """The wait for the receipts is put off until the space is wanted, when they have usually arrived."""
        self._receipts.append((receipts, messages))

    def collect_receipts(self) -> None:
        while self._receipts:
            wait, messages = self._receipts.pop(0)
            wait()
            self._unread -= messages
        if self._unread == 0:
            self._end = _ALIGNMENT

    def release(self) -> None:
        """Give the memory back between runs. After a failed one, the space that it left in use stays."""
        if self._unread == 0:
            self._memory = self._memory.new_empty(0)
            os.ftruncate(self._own, _ALIGNMENT)


def _close_all(files: dict[int, int]) -> None:
    for file in files.values():
        with suppress(OSError):
            os.close(file)
