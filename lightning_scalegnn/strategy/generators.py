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
        state = self.state()
        checksum = zlib.crc32(repr((hash(state["python"][1]), state["numpy"][1:])).encode())
        for tensor in (state["numpy"][0], *(state[name] for name in self._torch)):
            checksum = zlib.crc32(tensor.numpy().data, checksum)
        if not group.agree(checksum):
            self.restore(group.broadcast_object(state))

    @contextmanager
    def borrowed(self, seed: int) -> Iterator[None]:
        state = self.state()
        self.seed(seed)
        try:
            yield
        finally:
            self.restore(state)
