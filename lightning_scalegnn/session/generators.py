"""Keeps the global random generators equal on the ranks that share a batch."""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from lightning_scalegnn.comm import Group
from lightning_scalegnn.utils.device import generator
from lightning_scalegnn.utils.randomness import draw_ticket


class Generators:
    """Python's, NumPy's, torch's and the device's. A module may draw an ordinary tensor from any of them."""

    def __init__(self, device: torch.device) -> None:
        self._torch = {"torch": torch.default_generator}
        if (own := generator(device)) is not None:
            self._torch[device.type] = own  # Checkpoints hold its state under this key.

    def state(self) -> dict[str, Any]:
        """Only tensors and plain values, which `weights_only=True` loads."""
        _, keys, *rest = np.random.get_state()
        numpy = [torch.from_numpy(np.asarray(keys, np.int64)), *rest]
        return {"python": random.getstate(), "numpy": numpy} | {name: g.get_state() for name, g in self._torch.items()}

    def restore(self, state: dict[str, Any]) -> None:
        keys, position, has_gauss, gauss = state["numpy"]
        random.setstate(state["python"])
        np.random.set_state(("MT19937", keys.cpu().numpy().astype(np.uint32), position, has_gauss, gauss))
        for name in self._torch.keys() & state.keys():
            self._torch[name].set_state(state[name].cpu())

    def seed(self, seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        for each in self._torch.values():
            each.manual_seed(seed)

    def align(self, group: Group) -> None:
        """Take the first rank's state if any differs, as it does after a draw on one rank alone."""
        if group.size == 1:
            return
        if not group.agree(repr(self.checksum())):
            self.restore(group.broadcast_object(self.state()))

    def checksum(self) -> tuple[int, int]:
        """Of torch's generator for the host, and of all the others."""
        _, keys, *rest = np.random.get_state()
        others = zlib.crc32(np.asarray(keys).data, zlib.crc32(repr((hash(random.getstate()[1]), rest)).encode()))
        for each in list(self._torch.values())[1:]:
            others = zlib.crc32(each.get_state().numpy().data, others)
        return _checksum(torch.default_generator), others

    @contextmanager
    def borrowed(self, seed: int) -> Iterator[None]:
        state = self.state()
        self.seed(seed)
        try:
            yield
        finally:
            self.restore(state)


def _checksum(generator: torch.Generator) -> int:
    return zlib.crc32(generator.get_state().numpy().data)


class Draws:
    """Spares training steps the collective of `Generators.align` for as long as no rank draws from a generator.

    Attributes:
        are_expected: Whether the next step aligns the generators first. All ranks set it alike.
        were_seen: Whether this rank has ever been seen to draw.
    """

    def __init__(self, generators: Generators) -> None:
        self._generators, self._replay = generators, torch.Generator()
        self.are_expected, self.were_seen = True, False
        self.settle()

    def settle(self) -> int:
        """Take note of a state that this package has set. Returns its checksum."""
        self._replay.set_state(torch.get_rng_state())
        self._last = self._generators.checksum()
        return self._last[0] ^ self._last[1]

    def look(self, tickets: int = 0) -> bool:
        """Whether anything was drawn since the last look, apart from so many tickets."""
        for _ in range(tickets):
            draw_ticket(self._replay)
        expected = _checksum(self._replay) if tickets else self._last[0], self._last[1]
        self.settle()
        self.were_seen |= self._last != expected
        return self._last != expected
