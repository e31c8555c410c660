"""The copies that a device holds. Each goes with the host's object that it was made from, and keeps none alive."""

import os
import sys
import threading
import weakref
from collections.abc import Hashable, Iterable
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from lightning_scalegnn.graph import Graph
from lightning_scalegnn.utils import device as devices
from lightning_scalegnn.utils.prefetch import wait_for_worker


class Held(NamedTuple):
    """One thing that has moved in, as far as it could.

    Attributes:
        value: `None` if there was no room. It must not refer to its owner.
        nbytes: On the device.
        pinned_bytes: This rank's share of the host's memory that is locked for it.
        name: What a report calls it, if `share` is below 1.
        share: How much of it is on the device.
    """

    value: Any
    nbytes: int = 0
    pinned_bytes: float = 0
    name: str = ""
    share: float = 1.0


class HeldKey(NamedTuple):
    """What a held thing is found by."""

    owner: int  # its id
    key: Hashable


class _Entry(NamedTuple):
    held: Held
    version: int
    watch: weakref.ref | None  # on the owner


class Holdings:
    """Things on one device, in the order in which they moved in.

    Attributes:
        lock: Held while something moves in. The sampler's thread and the training thread both ask.
        graphs: Those that runs have drawn from since the device was last cleared.
        most_room: That any of these runs had.
        most_pinned_room: The same for the host's pinned memory.
        fitted_room: The room into which the present things were last fitted.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.lock = threading.RLock()
        self.graphs: weakref.WeakSet[Graph] = weakref.WeakSet()
        self.most_room = 0.0
        self.most_pinned_room = 0.0
        self.fitted_room = 0.0
        self.process = os.getpid()
        self._entries: dict[HeldKey, _Entry] = {}
        _ALL.add(self)

    @staticmethod
    def of_process(device: torch.device) -> "Holdings":
        """Those that all runs share."""
        return _of_process(device, os.getpid())

    @property
    def nbytes(self) -> int:
        return sum(entry.held.nbytes for entry in self._entries.copy().values())

    @property
    def pinned_bytes(self) -> float:
        return sum(entry.held.pinned_bytes for entry in self._entries.copy().values())

    def contents(self) -> dict[HeldKey, Held]:
        """Without their values, so that dropping one frees it. An owner may die at any time, in any thread."""
        return {address: entry.held._replace(value=None) for address, entry in self._entries.copy().items()}

    def refused(self) -> list[HeldKey]:
        return [address for address, entry in self._entries.copy().items() if entry.held.value is None]

    def get(self, address: HeldKey, version: int) -> Held | None:
        entry = self._entries.get(address)
        return entry.held if entry is not None and entry.version == version else None

    def put(self, address: HeldKey, version: int, held: Held, owner: object) -> None:
        watch = None if owner is None else weakref.ref(owner, partial(_orphaned, weakref.ref(self), address))
        self._entries[address] = _Entry(held, version, watch)

    def drop(self, addresses: Iterable[HeldKey]) -> None:
        dropped = [self._entries.pop(address, None) for address in addresses]
        if any(entry is not None for entry in dropped):
            devices.finish_all_streams(self.device)  # A kernel on either stream may still be reading them.

    def clear(self) -> None:
        with self.lock:
            self.drop(self._entries.copy())
            self.graphs.clear()
            self.most_room = 0.0
            self.most_pinned_room = 0.0


_ALL: weakref.WeakSet[Holdings] = weakref.WeakSet()


@cache
def _of_process(device: torch.device, process: int) -> Holdings:
    """A forked child cannot use its parent's."""
    return Holdings(device)


def _orphaned(holdings: "weakref.ref[Holdings]", address: HeldKey, _: object) -> None:
    found = holdings()
    if found is not None and not sys.is_finalizing() and found.process == os.getpid():
        found.drop([address])


def release_graphs() -> None:
    """Free what this process keeps of graphs on its devices, and the host's memory that is pinned for them.

    A graph otherwise stays there for the next run, until its DataModule or loader is gone. It moves in again when it is
    next needed. This does not communicate, so any rank may call it.
    """
    all_holdings = [holdings for holdings in _ALL if holdings.process == os.getpid()]
    if all_holdings:
        wait_for_worker("sampler")  # It may still be making a batch that no step took.
    for holdings in all_holdings:
        holdings.clear()
    for device in {holdings.device for holdings in all_holdings}:
        devices.release_idle_memory(device)
